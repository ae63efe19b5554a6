"""One layer's keys and values as one step sees them, and the kernel's way to them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..ops import Context, Scoring, Store
from ..ops.arguments import POSITION_LIMIT, Pair
from ..ops.dispatch import attention_problem
from .lazy_states import NoGradient, lazy_pair


@dataclass
class Ledger:
    """The part of a layer's state that the histories which it gave out share with it."""

    fused_calls: int = 0
    dequantized_calls: int = 0
    # int64 [2], the same two counts for compiled and captured steps, which run no Python.
    device_calls: Tensor | None = None
    changes: int = 0  # Steps, crops and the like.
    is_in_step: bool = False  # Whether a model is running, which attends at once and leaves its states alone.
    was_fused: bool = False  # Whether the kernel read the latest step.
    # The shapes, dtypes and devices of the latest step's states, if another such step would need no checks.
    repeatable: tuple[Any, ...] | None = None
    # The latest step's `ops.write`, while it waits for the kernel that attends, which saves a launch.
    pending: tuple[Store, Context, Tensor, Tensor] | None = None

    def calls(self) -> tuple[int, int]:
        """All fused calls, and all dequantized ones."""
        fused, dequantized = (0, 0) if self.device_calls is None else self.device_calls.tolist()
        return self.fused_calls + fused, self.dequantized_calls + dequantized

    def note_change(self) -> None:
        self.changes += 1
        self.repeatable = None

    def end_step(self) -> None:
        self.is_in_step = False
        self.commit()

    def commit(self) -> None:
        if self.pending is not None:
            ops.write(*self.pending)
            self.pending = None


class History:
    """The stored tokens of `context`, and after them the step's `own` if it is a long one.

    `table` keeps the pages from being reused. Without one they are overwritten in place, by the layer's next change.
    """

    _states: Pair | None = None
    _counted_as_dequantized = False
    gradient_source: Tensor | None = None  # Something in the history that a backward pass should reach.

    def __init__(
        self,
        store: Store,
        context: Context,
        ledger: Ledger,
        table: object,
        own: Pair | None = None,
        in_graph: bool = False,
    ) -> None:
        self.store, self.context, self.ledger, self.own = store, context, ledger, own
        self._table, self._in_graph = table, in_graph
        self._changes = 0 if torch.compiler.is_compiling() else ledger.changes

    def views(self) -> Pair:
        """Stand-ins for the keys and values `[batch, heads, columns, dim]`."""
        if not torch.compiler.is_compiling():
            keys, values = lazy_pair(self)
            return self._guarded(keys), self._guarded(values)
        # A compiler is lazy by itself: it drops this call when attention takes the codes instead.
        keys, values = self._read()
        states = keys.detach(), values.detach()  # Dynamo sets attributes only on an operation's sole result.
        for side, tensor in enumerate(states):
            tensor.quantized_source = (self, side)  # type: ignore[attr-defined]
        self._count(fused=0, dequantized=1)
        self._counted_as_dequantized = True
        return states

    def plain(self) -> Pair:
        keys, values = self.dequantized()
        return self._guarded(keys), self._guarded(values)

    def dequantized(self) -> Pair:
        if self._states is None:
            self._states = self._read()
            self._count(fused=0, dequantized=1)
        return self._states

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor | str:
        """The kernel's answer, or the reason why it has none."""
        if problem := attention_problem(self.store, self.context, query, scoring):
            return problem
        if self.own is not None and self.own[0].shape[2] != query.shape[2]:
            return "A long step has more or fewer queries than keys."
        ledger, rows, options, has_gradients = self.ledger, query, scoring, torch.is_grad_enabled()
        if has_gradients:
            sinks, mask = (None if tensor is None else tensor.detach() for tensor in (scoring.sinks, scoring.mask))
            rows, options = query.detach(), scoring._replace(sinks=sinks, mask=mask)
        if self._in_graph or torch.compiler.is_compiling() or self._changes != ledger.changes:
            output = ops.attend(self.store, self._current_context(), rows, options, None, self.own)
            self._count(fused=1, dequantized=-1 if self._counted_as_dequantized else 0)
            self._counted_as_dequantized = False
        else:
            output = ops.attend(
                self.store, self.context, rows, options, ledger.pending and ledger.pending[2:], self.own
            )
            ledger.pending, ledger.was_fused = None, True
            ledger.fused_calls += 1
        return self._guarded(output, query, scoring.mask, scoring.sinks) if has_gradients else output

    def _read(self) -> Pair:
        context = self._current_context()
        states = ops.read(self.store, context)
        if self.own is None:
            return states
        columns = context.length - context.origin + torch.arange(self.own[0].shape[2], device=states[0].device)
        columns = columns.clamp(max=context.columns - 1)  # A graph may have run past the end.
        keys, values = (side.index_copy_(2, columns, own) for side, own in zip(states, self.own, strict=True))
        return keys, values

    def _current_context(self) -> Context:
        if torch.compiler.is_compiling():
            return self.context
        self.ledger.commit()
        if self._changes == self.ledger.changes:
            return self.context
        if self._table is None:
            raise ValueError(
                "These keys and values came from an earlier `update()`, and the cache has overwritten them since. "
                "Clone them before the next step, or read `layer.keys` and `layer.values`."
            )
        if (exact := self.context.exact) is None:
            return self.context
        marks = exact.marks.clone()
        marks[:, 1] = POSITION_LIMIT  # Newer tokens have the recent rows now, so ours are read from their codes.
        return self.context._replace(exact=exact._replace(marks=marks))

    def _guarded(self, result: Tensor, *inputs: Tensor | None) -> Tensor:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            for source in (self.gradient_source, *inputs):
                if source is not None and source.requires_grad:
                    return NoGradient.apply(source, [result])
        return result

    def _count(self, fused: int, dequantized: int) -> None:
        if not self._in_graph:
            self.ledger.fused_calls += fused
            self.ledger.dequantized_calls += dequantized
        elif self.ledger.device_calls is not None:
            for counter, count in zip(self.ledger.device_calls, (fused, dequantized), strict=True):
                if count:
                    counter.add_(count)


def shared_history(keys: Any, values: Any) -> History | None:
    """The history that `keys` and `values` stand for, if they are an untouched pair."""
    key_source, value_source = getattr(keys, "quantized_source", None), getattr(values, "quantized_source", None)
    if key_source is None or value_source is None:
        return None
    (history, key_side), (other, value_side) = key_source, value_source
    if key_side != 0 or value_side != 1 or history._states is not None:
        return None
    if history is other:
        return history
    # Cross-attention reads `layer.keys` and `layer.values` one by one.
    ours, theirs = history.context, other.context
    is_alike = (
        ours.origin == theirs.origin and ours.columns == theirs.columns and ours.block_table is theirs.block_table
    )
    return history if is_alike else None
