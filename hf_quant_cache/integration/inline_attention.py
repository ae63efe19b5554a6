"""Fuses attention that a model writes out itself: `softmax(scale * query @ keys.mT + bias) @ values`.

Each operation of that formula returns another stand-in, and the last product runs the kernel. Any other operation gets
the real tensor, so a model that computes something else is only slower.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..cache.history import LazyStates, shared_history
from ..formats import MODEL_DTYPES
from ..ops import Scoring
from . import steps
from .conventions import HIDDEN

aten = torch.ops.aten
# In inference mode these arrive whole.
_COMPOSITES = {aten.dropout, aten.einsum, aten.matmul, aten.max, aten.softmax, aten.to, aten.type_as}
_COMPOSITES |= {aten.flatten, aten.mT, aten.reshape, aten.unflatten}


class _Matrices(LazyStates):
    """All the keys or all the values, with the batch and the heads regrouped, or transposed."""

    whole: LazyStates
    cast: list[Tensor] | None  # A cast is a copy, which its views share once it has been made.

    def _plain(self) -> Tensor:
        if self.cast == []:
            self.cast.append(self.whole._plain().to(self.dtype))
        return (self.cast[0] if self.cast else self.whole._plain()).as_strided(self.shape, self.stride())


@dataclass
class _Formula:
    """Views of one tensor of scores share it, so that they see each other's writes."""

    keys: LazyStates
    query: Tensor  # [batch, heads, steps, width]
    scale: float
    bias: Tensor | None = None  # float32, in the formula's shape.
    is_softmax: bool = False
    result: Tensor | None = None  # Once something has needed it.

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.query.shape[:3], self.keys.shape[2]


class _Scores(LazyStates):
    """Contiguous scores or weights, in any shape."""

    formula: _Formula
    is_writable = True

    def _plain(self) -> Tensor:
        formula = self.formula
        if formula.result is None:
            scores = formula.query.float() @ formula.keys._plain().float().mT * formula.scale
            scores = scores if formula.bias is None else scores + formula.bias
            formula.result = (scores.softmax(3) if formula.is_softmax else scores).to(self.dtype).contiguous()
        return formula.result.view(self.shape)


def defer(operation: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The operation's result, if it is part of the formula."""
    call = steps.current()
    if call is None or call.wants_weights:
        return None
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args):
        return None
    if not all(_is_open(each) for each in args if isinstance(each, LazyStates)):
        return None
    if rule := _RULES.get(operation):
        return rule(operation, *args, **kwargs)
    result = operation.decompose(*args, **kwargs) if operation.overloadpacket in _COMPOSITES else NotImplemented
    return None if result is NotImplemented else result


def _is_open(tensor: LazyStates) -> bool:
    if isinstance(tensor, _Scores):
        return tensor.formula.result is None
    return _whole(tensor).quantized_source[0].states is None and not getattr(tensor, "cast", None)


def _whole(states: LazyStates) -> LazyStates:
    return states.whole if isinstance(states, _Matrices) else states


def _matrices(like: LazyStates, layout: Tensor, dtype: torch.dtype) -> Tensor:
    result: Any = Tensor._make_wrapper_subclass(
        _Matrices, layout.shape, layout.stride(), dtype=dtype, device=like.device
    )
    result.whole, result.cast = _whole(like), getattr(like, "cast", None) if dtype == like.dtype else []
    result.is_writable = result.cast is not None
    return result


def _scores(formula: _Formula, shape: tuple[int, ...], dtype: torch.dtype) -> _Scores:
    result: Any = Tensor._make_wrapper_subclass(_Scores, shape, dtype=dtype, device=formula.keys.device)
    result.formula = formula
    return result


def _orientation(layout: Tensor, whole: LazyStates) -> bool | None:
    """Whether each head's matrix is transposed, or None if the heads are not whole and in their order."""
    axes = [(size, stride) for size, stride in zip(layout.shape, layout.stride(), strict=True) if size != 1]
    tokens, width = whole.shape[2:]
    stride = tokens * width
    for size, its_stride in reversed(axes[:-2]):
        if its_stride != stride:
            return None
        stride *= size
    if stride != whole.numel() or layout.storage_offset():
        return None
    upright = [(tokens, width), (width, 1)]
    return axes[-2:] != upright if axes[-2:] in (upright, upright[::-1]) else None


def _view(operation: Any, tensor: LazyStates, *args: Any, **kwargs: Any) -> Tensor | None:
    layout = operation(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"), *args, **kwargs)
    if isinstance(tensor, _Scores):
        is_whole = layout.is_contiguous() and layout.numel() == tensor.numel()
        return _scores(tensor.formula, layout.shape, tensor.dtype) if is_whole else None
    return None if _orientation(layout, _whole(tensor)) is None else _matrices(tensor, layout, tensor.dtype)


def _cast(_: Any, tensor: LazyStates, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
    dtype = dtype or tensor.dtype
    if dtype not in MODEL_DTYPES or device not in (None, tensor.device):
        return None
    if isinstance(tensor, _Scores):
        return _scores(replace(tensor.formula), tensor.shape, dtype)
    is_first_cast = tensor.dtype == _whole(tensor).dtype != dtype
    return _matrices(tensor, tensor, dtype) if is_first_cast and not options.get("memory_format") else None


def _product(_: Any, left: Tensor, right: Tensor) -> Tensor | None:
    if isinstance(right, _Scores) or not isinstance(right, LazyStates) or left.ndim != 3 or right.ndim != 3:
        return None
    whole = _whole(right)
    (batch, heads, tokens, width), side = whole.shape, whole.quantized_source[1]
    fits = left.shape[0] == right.shape[0] == batch * heads and left.shape[2] == right.shape[1]
    if not fits or left.dtype != right.dtype or _orientation(right, whole) != (side == 0):
        return None
    if side == 0:
        if isinstance(left, LazyStates):
            return None
        formula = _Formula(whole, left.reshape(batch, heads, left.shape[1], width).clone(), 1.0)
        return _scores(formula, (*left.shape[:2], tokens), left.dtype)
    if not isinstance(left, _Scores) or not left.formula.is_softmax:
        return None
    formula, history = left.formula, shared_history(left.formula.keys, whole)
    if history is None:
        return None
    output = history.attend(formula.query, Scoring(formula.scale, mask=formula.bias))
    if isinstance(output, str):
        steps.note_dequantizing(output)
        return None
    return output.transpose(1, 2).flatten(0, 1).to(left.dtype).contiguous()


def _product_and_bias(
    _: Any, bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor | None:
    if isinstance(bias, LazyStates) or isinstance(left, LazyStates) or alpha <= 0:
        return None
    if not isinstance(scores := _product(_, left, right), _Scores):
        return None
    scores.formula.scale = float(alpha)
    return _add(aten.add_.Tensor, scores, bias.float() * beta) if beta else scores


def _are_scores(tensor: Any) -> bool:
    return isinstance(tensor, _Scores) and not tensor.formula.is_softmax


def _spread(operand: Any, scores: _Scores) -> Tensor | None:
    """A plain tensor that broadcasts to the scores, in the shape of their formula."""
    if not isinstance(operand, Tensor) or isinstance(operand, LazyStates) or operand.ndim > scores.ndim:
        return None
    if any(size not in (1, full) for size, full in zip(operand.shape[::-1], scores.shape[::-1], strict=False)):
        return None
    return operand.to(scores.device).expand(scores.shape).reshape(scores.formula.shape)


def _changed(operation: Any, scores: _Scores, dtype: torch.dtype | None = None, **changes: Any) -> Tensor:
    if not operation._schema.is_mutable:
        return _scores(replace(scores.formula, **changes), scores.shape, dtype or scores.dtype)
    vars(scores.formula).update(changes)
    return scores


def _add(operation: Any, scores: Any, term: Any, alpha: Any = 1) -> Tensor | None:
    if _are_scores(term) and not operation._schema.is_mutable:
        scores, term = term, scores
    if not _are_scores(scores) or alpha != 1 or (spread := _spread(term, scores)) is None:
        return None
    bias = spread.to(torch.float32, copy=True) if scores.formula.bias is None else scores.formula.bias + spread.float()
    dtype = torch.promote_types(scores.dtype, term.dtype) if term.ndim else scores.dtype
    return _changed(operation, scores, dtype, bias=bias) if dtype in MODEL_DTYPES else None


def _scale(operation: Any, scores: Any, number: Any) -> Tensor | None:
    if not _are_scores(scores) or not isinstance(number, int | float) or not 0 < number < math.inf:
        return None
    formula, factor = scores.formula, 1 / number if operation.overloadpacket in (aten.div, aten.div_) else number
    bias = None if formula.bias is None else formula.bias * factor
    return _changed(operation, scores, scale=formula.scale * factor, bias=bias)


def _hiding_value(value: Any) -> float | None:
    is_number = isinstance(value, int | float) or (type(value) is Tensor and value.ndim == 0)
    return number if is_number and (number := float(value)) <= HIDDEN else None


def _hide(operation: Any, scores: Any, is_hidden: Tensor, value: Any) -> Tensor | None:
    if not _are_scores(scores) or (value := _hiding_value(value)) is None:
        return None
    if (spread := _spread(is_hidden, scores)) is None:
        return None
    bias = spread.new_zeros((), dtype=torch.float32) if scores.formula.bias is None else scores.formula.bias
    return _changed(operation, scores, bias=bias.where(~spread, value))


def _keep(operation: Any, is_kept: Tensor, scores: Any, value: Any) -> Tensor | None:
    return None if isinstance(is_kept, LazyStates) else _hide(operation, scores, ~is_kept, value)


def _floor(operation: Any, scores: Any, value: Any) -> Tensor | None:
    if not _are_scores(scores) or (value := _hiding_value(value)) is None or scores.formula.bias is None:
        return None
    return _changed(operation, scores, bias=scores.formula.bias.clamp(min=value))


def _softmax(operation: Any, scores: Any, axis: int, to_float32: bool) -> Tensor | None:
    if not _are_scores(scores) or scores.shape[axis] != scores.formula.shape[3] or scores.stride(axis) != 1:
        return None
    return _changed(operation, scores, torch.float32 if to_float32 else None, is_softmax=True)


_RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default), _view),
    **dict.fromkeys((aten.expand.default, aten.unsqueeze.default, aten.transpose.int, aten.permute.default), _view),
    **dict.fromkeys((aten._to_copy.default, aten.clone.default), _cast),
    **dict.fromkeys((aten.add.Tensor, aten.add_.Tensor), _add),
    **dict.fromkeys((aten.mul.Tensor, aten.mul_.Tensor, aten.div.Tensor, aten.div_.Tensor), _scale),
    **dict.fromkeys((aten.masked_fill.Scalar, aten.masked_fill_.Scalar, aten.masked_fill.Tensor), _hide),
    aten.bmm.default: _product,
    aten.baddbmm.default: _product_and_bias,
    aten.where.self: _keep,
    aten.maximum.default: _floor,
    aten._softmax.default: _softmax,
}
