"""Sends attention over our keys and values to the fused kernel, whichever function the model asked for."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..cache.history import shared_history
from ..ops import Scoring
from ..ops.reference import float_attention
from . import conventions, steps
from .conventions import Attention, Keywords
from .eager_check import agrees_with_kernel
from .keywords import is_read_by
from .sparse import with_chosen_tokens

NAME = "hf_quant_cache"

Convention = Callable[[Attention, nn.Module, Tensor, int, Any, Keywords], Scoring | str]


_guards: list[Attention] = []


def _fused_or_else(function: Attention, convention: Convention, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel's answer where that is what `function` would compute, and otherwise the function's own."""
    if len(args) == 5:
        (module, query, keys, values, mask), keywords = args, kwargs
    elif len(args) == 4 and "attention_mask" in kwargs:
        (module, query, keys, values), keywords = args, dict(kwargs)
        mask = keywords.pop("attention_mask")
    else:
        return function(*args, **kwargs)
    if (history := shared_history(keys, values)) is not None:
        scoring = convention(function, module, query, history.step.read.columns, mask, keywords)
        if convention is conventions.eager and not isinstance(scoring, str):
            scoring = _objection_to_skipping(function, module, query, values, mask, keywords) or scoring
        if not isinstance(scoring, str) and ("indices" in keywords or "block_indices" in keywords):
            scoring = with_chosen_tokens(scoring, module, keywords)
        output = scoring if isinstance(scoring, str) else history.attend(query, scoring)
        if not isinstance(output, str):
            return output, None
        steps.note_dequantizing(output)
        if not torch.compiler.is_compiling():
            history.dequantized()  # Or views of the keys would be stand-ins too, which other kernels cannot read.
    return function(*args, **kwargs)


def _objection_to_skipping(
    eager: Attention, module: nn.Module, query: Tensor, values: Tensor, mask: Tensor | None, keywords: Keywords
) -> str | None:
    step = steps.current()
    if step.wants_weights if step else getattr(getattr(module, "config", None), "output_attentions", False):
        return "`output_attentions` needs the weights, which the kernel does not keep."
    if not agrees_with_kernel(eager, module, query, values, mask, keywords):
        return f"The attention function of {type(module).__name__} computes something that the kernel does not."
    return None


def _run_foreign(function: Attention, /, *args: Any, **kwargs: Any) -> Any:
    """Another library's function may keep state or record its calls, so it always runs. It may well call ours."""
    if len(args) < 4 or torch.compiler.is_compiling() or shared_history(args[2], args[3]) is None:
        return function(*args, **kwargs)
    output = function(*args, **kwargs)
    if args[1].shape[2] == 1 and shared_history(args[2], args[3]) is None:
        code = getattr(function, "__code__", None)  # Wrappers copy names, but not this.
        reason = (
            f"Attention runs through {f'a function in {code.co_filename}' if code else type(function).__name__}, "
            f'which needs float keys and values. If that only wraps SDPA, pass `attn_implementation="{NAME}"`.'
        )
        warnings.warn(f"The quantized cache is dequantized at every step, not fused. {reason}", stacklevel=2)
        if (step := steps.current()) is not None:
            step.was_warned_of = True
    return output


def attention_with_softcap_and_sinks(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`attn_implementation="hf_quant_cache"`: SDPA that also knows softcap and sinks. It works with any cache."""
    return _fused_or_else(_on_floats, conventions.named, *args, **kwargs)


def _on_floats(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    if unknown := [name for name in conventions.unknown_keywords(keywords) if isinstance(keywords[name], Tensor)]:
        raise ValueError(f'attn_implementation="{NAME}" does not implement `{unknown[0]}`. Use the default attention.')
    if all(keywords.get(name) is None for name in ("softcap", "s_aux", "sinks")):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **keywords)
    if keywords.get("dropout"):
        raise ValueError(f'attn_implementation="{NAME}" has no dropout with softcap or sinks. Train with "eager".')
    scoring = conventions.scoring(
        query, key.shape[2], _explicit(module, query, key, attention_mask, keywords), keywords
    )
    if isinstance(scoring, str):
        raise ValueError(f'attn_implementation="{NAME}" cannot be used. {scoring}')
    return float_attention(query, key, value, scoring.mask, scoring.scale, scoring.softcap, scoring.sinks), None


def _named_or_own(eager: Attention, function: Attention, /, *args: Any, **keywords: Any) -> Any:
    """Under our name, a keyword that we do not know goes to the model's own function, with the mask that it expects."""
    unknown = conventions.unknown_keywords(keywords)
    if len(args) < 4 or not any(isinstance(keywords[name], Tensor) or is_read_by(eager, name) for name in unknown):
        return function(*args, **keywords)
    module, query, key, value = args[:4]
    mask = _explicit(module, query, key, args[4] if len(args) > 4 else keywords.pop("attention_mask", None), keywords)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return _fused_or_else(eager, conventions.eager, module, query, key, value, mask, **keywords)


def _explicit(module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, keywords: Keywords) -> Tensor | None:
    if conventions.is_implicitly_causal(module, query, mask, keywords):
        return query.new_ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    return mask


def explicit_mask(*args: Any, allow_is_causal_skip: bool = True, **kwargs: Any) -> Tensor | None:
    """SDPA's mask, never left out for several steps: models count on implied causality only under SDPA's name."""
    return sdpa_mask(*args, allow_is_causal_skip=allow_is_causal_skip and kwargs.get("q_length") == 1, **kwargs)


def guard(sdpa: Attention) -> Attention:
    def guarded_sdpa(*args: Any, **kwargs: Any) -> Any:
        if sdpa is not sdpa_attention_forward:
            return _run_foreign(sdpa, *args, **kwargs)
        return _fused_or_else(sdpa, conventions.sdpa, *args, **kwargs)

    _guards.append(guarded_sdpa)
    return guarded_sdpa


def choose_route(get_interface: Callable[..., Attention]) -> Callable[..., Attention]:
    def get_fusing_interface(interface: AttentionInterface, attn_implementation: str, default: Attention) -> Attention:
        function = get_interface(interface, attn_implementation, default)
        if function in _guards or function is None:
            return function
        if attn_implementation == NAME and default is not None:
            return partial(_named_or_own, default, function)
        if function is sdpa_attention_forward:
            return partial(_fused_or_else, function, conventions.sdpa)
        if function is flash_attention_forward:
            return partial(_fused_or_else, function, conventions.flash)
        if function is flex_attention_forward:
            return partial(_fused_or_else, function, conventions.flex)
        if function is default:
            return partial(_fused_or_else, function, conventions.eager)
        return partial(_run_foreign, function)

    return get_fusing_interface
