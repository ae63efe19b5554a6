"""The models and the caches that the benchmark compares."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
    QuantizedCache,
    StaticCache,
)

from ..cache import CompressedTensorsCache
from ..config import DYNAMIC_FORMATS
from ..config import CompressedTensorsQuantizedCacheConfig as Config

# Llama shapes with random weights, which need no download. Speed does not depend on the values.
_SHAPE_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "head_dim",
)  # fmt: skip
RANDOM_MODELS = {
    "random-llama-3.1-8b": (128256, 4096, 14336, 32, 32, 8, 128),
    "random-attention": (64, 64, 64, 1, 32, 8, 128),  # One layer with the same heads, and next to no weights.
    "random-toy": (64, 64, 64, 1, 2, 1, 32),
}


class Contender(NamedTuple):
    build: Callable[[PreTrainedConfig, int], Cache]  # From the model's config and the most tokens that it will hold.
    is_compiled: bool = False


def _ours(dtype: str, is_fixed: bool = False, is_compiled: bool = False, **options: Any) -> Contender:
    def build(config: PreTrainedConfig, tokens: int) -> Cache:
        return CompressedTensorsCache(Config._dynamic_format(dtype, config), tokens if is_fixed else None, **options)

    return Contender(build, is_compiled)


CONTENDERS = {
    **{dtype: _ours(dtype) for dtype in DYNAMIC_FORMATS},
    **{f"{dtype}-fixed": _ours(dtype, is_fixed=True) for dtype in DYNAMIC_FORMATS},
    **{f"{dtype}-compiled": _ours(dtype, is_fixed=True, is_compiled=True) for dtype in DYNAMIC_FORMATS},
    "int8-unfused": _ours("int8", fused_attention=False),
    "dynamic": Contender(lambda config, tokens: DynamicCache(config=config)),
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
    return Contender(lambda config, tokens: CompressedTensorsCache(saved))


def is_installed(name: str, config: PreTrainedConfig) -> bool:
    """Whether transformers can build this cache for this model."""
    try:
        contender_named(name).build(config, 1)
    except (ImportError, ValueError):
        return False
    return True


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    if name in RANDOM_MODELS:
        config = LlamaConfig(**dict(zip(_SHAPE_FIELDS, RANDOM_MODELS[name], strict=True)))
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_safetensors=True).to(device)
    return model.eval().requires_grad_(False)
