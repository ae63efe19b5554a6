"""The way from an attention function to the kernel."""

from torch import Tensor

from .. import ops
from ..cache.history import shared_history
from .conventions import Scoring


def is_quantized(keys: Tensor, values: Tensor) -> bool:
    """Whether these stand for a layer's codes, and nothing has dequantized them yet."""
    return shared_history(keys, values) is not None


def attend(query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor | str:
    """The kernel's answer for a quantized pair, or the reason why it has none."""
    history = shared_history(keys, values)
    assert history is not None
    mask, scale, softcap, sinks, causal_window = scoring
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return history.attend(query, ops.Scoring(float(scale), float(softcap or 0), sinks, mask, causal_window))
