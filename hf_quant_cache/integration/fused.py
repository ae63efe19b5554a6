"""The way from an attention function to the kernel."""

from typing import Any

import torch
from torch import Tensor

from ..cache.history import shared_history
from ..cache.layer import MAX_FUSED_STEP
from ..cache.prompts import report_attention
from ..ops.dispatch import attention_problem
from .conventions import Scoring


def is_quantized(keys: Tensor, values: Tensor, mask: Any = None) -> bool:
    """Whether these stand for a layer's codes, and nothing has dequantized them yet."""
    if shared_history(keys, values) is not None:
        return True
    if mask is None or isinstance(mask, Tensor):
        report_attention(keys, values, mask)
    return False


def attend(query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor | str:
    """The kernel's answer for a quantized pair, or the reason why it has none."""
    history = shared_history(keys, values)
    assert history is not None
    mask, scale, softcap, sinks = scoring
    if query.shape[-2] > MAX_FUSED_STEP:
        return f"A step has more than {MAX_FUSED_STEP} tokens."
    if problem := attention_problem(history.store, history.span, query, mask, sinks):
        return problem
    if not (query.requires_grad and torch.is_grad_enabled()):
        return history.attend(query, mask, scale, softcap, sinks)
    with torch.no_grad():
        output = history.attend(query, mask, scale, softcap, sinks)
    return output if torch.compiler.is_compiling() else _NoGradient.apply(output, query)


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run with gradients enabled, and stops a backward pass that would silently be wrong."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, query: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ValueError("Attention over a quantized cache has no gradient. Train with `use_cache=False`.")
