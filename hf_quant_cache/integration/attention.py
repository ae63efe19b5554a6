"""Attention functions that recognise our keys and values and run the fused kernel on their codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..cache.history import shared_history
from ..cache.layer import MAX_FUSED_STEP
from ..cache.prompts import report_attention
from ..ops.dispatch import attention_problem
from ..ops.reference import float_attention
from .patch import Patch

NAME = "hf_quant_cache"

# Arguments that models pass on, and that leave the result of attention with a mask as it is.
_WITHOUT_EFFECT = frozenset(
    {
        "cache_position",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)

Attention = Callable[..., tuple[Tensor, Tensor | None]]


def _fused(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None,
    /,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> Tensor | None:
    """The kernel's answer, or None for a call that it does not implement."""
    history = shared_history(key, value)
    if history is None:
        report_attention(key, value, mask)
        return None
    if dropout or query.shape[-2] > MAX_FUSED_STEP or _is_implicitly_causal(module, query, mask, is_causal):
        return None
    for name, argument in others.items():
        if argument is not None and argument is not False and name not in _WITHOUT_EFFECT:
            return None
    mask = _with_bias(mask, position_bias)
    if attention_problem(history.store, history.span, query, mask, sinks):
        return None
    if not (query.requires_grad and torch.is_grad_enabled()):
        return history.attend(query, mask, scaling, softcap, sinks)
    with torch.no_grad():
        output = history.attend(query, mask, scaling, softcap, sinks)
    return output if torch.compiler.is_compiling() else _NoGradient.apply(output, query)


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run with gradients enabled, and stops a backward pass that would silently be wrong."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, query: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ValueError("Attention over a quantized cache has no gradient. Train with `use_cache=False`.")


def _is_implicitly_causal(module: nn.Module, query: Tensor, mask: Tensor | None, is_causal: bool | None) -> bool:
    """SDPA's rule: several steps without a mask are causal, counted from the first key."""
    if mask is not None or query.shape[-2] == 1:
        return False
    return getattr(module, "is_causal", True) if is_causal is None else is_causal


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _guard(sdpa: Attention) -> Attention:
    def guarded_sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) + ("attention_mask" in kwargs) == 1:
            # Softcap and sinks are not SDPA's to compute, so here they count as unknown arguments.
            others = dict(kwargs)
            mask = args[0] if args else others.pop("attention_mask")
            output = _fused(module, query, key, value, mask, None, None, **others)
            if output is not None:
                return output, None
        return sdpa(module, query, key, value, *args, **kwargs)

    return guarded_sdpa


def attention_with_softcap_and_sinks(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`attn_implementation="hf_quant_cache"`: SDPA that also knows softcap and sinks. It works with any cache."""
    output = _fused(module, query, key, value, attention_mask, softcap, s_aux, **kwargs)
    if output is not None:
        return output, None
    if softcap is None and s_aux is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("dropout"):
        raise ValueError(f'attn_implementation="{NAME}" has no dropout with softcap or sinks. Train with "eager".')
    if _is_implicitly_causal(module, query, attention_mask, kwargs.get("is_causal")):
        attention_mask = query.new_ones((query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    mask = _with_bias(attention_mask, kwargs.get("position_bias"))
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    return float_attention(query, key, value, mask, scale, softcap or 0.0, s_aux), None


def explicit_mask(*args: Any, allow_is_causal_skip: bool = True, **kwargs: Any) -> Tensor | None:
    """SDPA's mask, never left out for several steps: models count on implied causality only under SDPA's name."""
    return sdpa_mask(*args, allow_is_causal_skip=allow_is_causal_skip and kwargs.get("q_length") == 1, **kwargs)


def register_name() -> None:
    AttentionInterface.register(NAME, attention_with_softcap_and_sinks)
    AttentionMaskInterface.register(NAME, explicit_mask)  # Without one, padded batches get no mask at all.


def unregister_name() -> None:
    for interface in (AttentionInterface, AttentionMaskInterface):
        interface._global_mapping.pop(NAME, None)


SDPA_GUARD = Patch(
    lambda: AttentionInterface._global_mapping["sdpa"],
    lambda function: AttentionInterface.register("sdpa", function),
    _guard,
)
