"""Which models run on pages, on which route, and how far. A test tries every architecture."""

import inspect
import math
from collections.abc import Collection
from typing import NoReturn

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching.cache import ATTN_TYPE_TO_ALLOCATOR, group_layers_by_attn_type

from ..integration import cutting
from ..integration.virtual_tokens import learns_prompts


def check_architecture(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or not model.can_generate():
        refuse(model, "it is not a decoder-only model of text")
    if others := set(getattr(config, "layer_types", None) or ()) - ATTN_TYPE_TO_ALLOCATOR.keys():
        refuse(model, f"transformers' continuous batching takes no layers of type {', '.join(sorted(others))}")
    if not any(each._can_set_attn_implementation() for each in _decoders(model)):
        refuse(model, "its attention cannot be replaced")
    if cutting.why_not_cut(model):
        refuse(model, "it computes something else when its prompt comes in several steps")
    if learns_prompts(model):
        refuse(model, "PEFT puts its virtual tokens before a whole batch, and not before each request")
    if model.device.type == "meta":
        refuse(model, "its first weights are offloaded, and transformers' continuous batching runs where those are")


def check_cached_layers(model: PreTrainedModel, cached: Collection[int]) -> None:
    config = model.config.get_text_config()
    if len(cached) + (getattr(config, "num_kv_shared_layers", None) or 0) != config.num_hidden_layers:
        refuse(model, "some of its layers neither keep keys and values nor borrow them")


def refuse(model: PreTrainedModel, cause: str) -> NoReturn:
    raise ValueError(
        f"{type(model).__name__} cannot run on quantized pages: {cause}. "
        "Use `generate` for it, or serve it without --continuous-batching."
    )


def needs_float_history(config: PreTrainedConfig) -> bool:
    """DiffLlama pairs each head's keys with other heads' values, and Doge computes its mask from the values."""
    return config.model_type in ("diffllama", "doge")


def position_limit(model: PreTrainedModel) -> tuple[float, str]:
    """The length past which a request would get a wrong answer or spoil the others of its batch, and why."""
    config, limits = model.config.get_text_config(), [(math.inf, "")]
    if not getattr(config, "rope_parameters", None):
        limits.append((getattr(config, "max_position_embeddings", math.inf), "The model has no more positions."))
    if (limit := cutting._frequency_limit(config)) is not None:
        kind = "dynamic" if limit[1] else "longrope"
        cause = f"Past that, {kind} RoPE would change for the whole batch. Do without continuous batching."
        limits.append((limit[0], cause))
    if "sliding_attention" in group_layers_by_attn_type(config) and not any(map(_masks_a_window, _decoders(model))):
        limits.append((config.sliding_window, "That is the config's `sliding_window`, which the model's masks ignore."))
    return min(limits)


def _decoders(model: PreTrainedModel) -> list[type[PreTrainedModel]]:
    config = model.config.get_text_config()
    return [type(each) for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is config]


def _masks_a_window(decoder: type[PreTrainedModel]) -> bool:
    """A Llama's config may name one, though its prompts see everything."""
    codes = [inspect.unwrap(vars(base)["forward"]).__code__ for base in decoder.__mro__ if "forward" in vars(base)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return any("sliding" in name for code in codes for name in code.co_names)
