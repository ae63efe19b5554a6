"""The models and the caches that the benchmark compares."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
    QuantizedCache,
    StaticCache,
)

from ..cache import CompressedTensorsCache
from ..config import DYNAMIC_FORMATS
from ..config import CompressedTensorsQuantizedCacheConfig as Config


def _shape(*sizes: int, kind: str = "llama", **others: Any) -> dict[str, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), sizes, strict=True), model_type=kind, **others)


# Random weights need no download, and speed does not depend on their values.
RANDOM_MODELS = {
    "random-llama-3.1-8b": _shape(128256, 4096, 14336, 32, 32, 8, head_dim=128),
    "random-llama-2b": _shape(32064, 4096, 14336, 8, 32, 8, head_dim=128),  # A quarter of it, which compiles sooner.
    "random-attention": _shape(64, 64, 64, 1, 32, 8, head_dim=128),  # One layer of those heads, and next to no weights.
    # One attention layer of DeepSeek V2 Lite, with its projections.
    "random-latent": _shape(64, 2048, 64, 1, 16, 16, kind="deepseek_v3", q_lora_rank=None, first_k_dense_replace=1),
    "random-toy": _shape(64, 64, 64, 1, 2, 1, head_dim=32),
}


class Contender(NamedTuple):
    build: Callable[[PreTrainedConfig, int], Cache]  # From the model's config and the most tokens that it will hold.
    is_compiled: bool = False
    is_ours: bool = False
    uses_cudnn: bool = True


def _ours(dtype: str, is_fixed: bool = False, is_compiled: bool = False, **options: Any) -> Contender:
    def build(config: PreTrainedConfig, tokens: int) -> Cache:
        return CompressedTensorsCache(Config.dynamic(dtype, config), tokens if is_fixed else None, **options)

    return Contender(build, is_compiled, is_ours=True)


CONTENDERS = {
    **{dtype: _ours(dtype) for dtype in DYNAMIC_FORMATS},
    **{f"{dtype}-fixed": _ours(dtype, is_fixed=True) for dtype in DYNAMIC_FORMATS},
    **{f"{dtype}-compiled": _ours(dtype, is_fixed=True, is_compiled=True) for dtype in DYNAMIC_FORMATS},
    "int8-unfused": _ours("int8", fused_attention=False),
    "dynamic": Contender(lambda config, tokens: DynamicCache(config=config)),
    # cuDNN's SDPA may plan anew for each length, which would flatter every other cache.
    "dynamic-no-cudnn": Contender(lambda config, tokens: DynamicCache(config=config), uses_cudnn=False),
    "static": Contender(StaticCache),
    "static-compiled": Contender(StaticCache, is_compiled=True),
    "transformers-fp8": Contender(lambda config, tokens: QuantizedCache("fp8", config)),
    "hqq": Contender(lambda config, tokens: QuantizedCache("hqq", config, nbits=8, axis_key=1, axis_value=1)),
    "quanto": Contender(lambda config, tokens: QuantizedCache("quanto", config, nbits=4)),
}


def contender_named(name: str) -> Contender:
    """One of the table, or a folder with a saved config."""
    if name in CONTENDERS:
        return CONTENDERS[name]
    if not Path(name).is_dir():
        raise ValueError(f"{name!r} is neither a folder with a saved config nor one of {', '.join(CONTENDERS)}.")
    saved = Config.from_pretrained(name)
    return Contender(lambda config, tokens: CompressedTensorsCache(saved), is_ours=True)


def is_installed(name: str, config: PreTrainedConfig) -> bool:
    """Whether transformers can build this cache for this model. If one of ours cannot be built, that is an error."""
    contender = contender_named(name)
    try:
        contender.build(config, 1)
    except (ImportError, ValueError):
        if contender.is_ours:
            raise
        return False
    return True


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    if name in RANDOM_MODELS:
        config = AutoConfig.for_model(**RANDOM_MODELS[name])
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_safetensors=True).to(device)
    return model.eval().requires_grad_(False)
