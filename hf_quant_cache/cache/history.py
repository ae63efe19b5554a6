"""What `update()` returns: keys and values that are dequantized only if something other than our kernel reads them."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import ops
from ..ops import Span, Store
from ..ops.dispatch import attend_unchecked


@dataclass
class Ledger:
    """The part of a layer's state that the histories which it gave out share with it."""

    fused_calls: int = 0
    dequantized_calls: int = 0
    overwrites: int = 0  # How often slots that held tokens were written again.
    # int64 [2], the same two counts for compiled and captured steps, which run no Python.
    device_calls: Tensor | None = None

    def calls(self) -> tuple[int, int]:
        """All fused calls, and all dequantized ones."""
        fused, dequantized = (0, 0) if self.device_calls is None else self.device_calls.tolist()
        return self.fused_calls + fused, self.dequantized_calls + dequantized


class History:
    """One layer's keys and values, as one step sees them."""

    def __init__(self, store: Store, span: Span, ledger: Ledger, in_graph: bool = False) -> None:
        self.store, self.span, self.ledger, self.in_graph = store, span, ledger, in_graph
        self._overwrites = 0 if torch.compiler.is_compiling() else ledger.overwrites
        self._states: tuple[Tensor, Tensor] | None = None
        self._counted_as_dequantized = False

    def views(self) -> tuple[Tensor, Tensor]:
        """Stand-ins for the keys and values `[batch, heads, tokens, dim]`."""
        if not torch.compiler.is_compiling():
            return LazyStates(self, 0), LazyStates(self, 1)
        # A compiler is lazy by itself: it drops this call when attention takes the codes instead.
        keys, values = ops.dequantize(self.store, self.span)
        states = keys.detach(), values.detach()  # Dynamo sets attributes only on an operation's sole result.
        for side, tensor in enumerate(states):
            tensor.quantized_source = (self, side)  # type: ignore[attr-defined]
        self._count(fused=0, dequantized=1)
        self._counted_as_dequantized = True
        return states

    def dequantized(self, new: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if self._states is None:
            self._check_fresh()
            self._states = ops.dequantize(self.store, self.span, new)
            self._count(fused=0, dequantized=1)
        return self._states

    def attend(
        self, query: Tensor, mask: Tensor | None, scale: float | None, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        self._check_fresh()
        output = attend_unchecked(self.store, self.span, query, mask, scale, softcap, sinks)
        self._count(fused=1, dequantized=-1 if self._counted_as_dequantized else 0)
        self._counted_as_dequantized = False
        return output

    def _count(self, fused: int, dequantized: int) -> None:
        if not self.in_graph:
            self.ledger.fused_calls += fused
            self.ledger.dequantized_calls += dequantized
        elif self.ledger.device_calls is not None:
            for counter, count in zip(self.ledger.device_calls, (fused, dequantized), strict=True):
                if count:
                    counter.add_(count)

    def _check_fresh(self) -> None:
        if not torch.compiler.is_compiling() and self._overwrites != self.ledger.overwrites:
            raise ValueError(
                "These keys and values came from an earlier `update()`, and the cache has overwritten them since. "
                "Clone them before the next step, or read `layer.keys` and `layer.values`."
            )


def shared_history(keys: Tensor, values: Tensor) -> History | None:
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
    same_span = history.span.origin == other.span.origin and history.span.columns == other.span.columns
    return history if same_span and history.store.keys.codes is other.store.keys.codes else None


class LazyStates(Tensor):
    """A read-only tensor that dequantizes its history at the first operation on it."""

    quantized_source: tuple[History, int]  # And 0 for its keys or 1 for its values.

    # Otherwise even `.shape` goes through Python.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, history: History, side: int) -> "LazyStates":
        store = history.store
        plane = store.values if side else store.keys
        batch, heads, _, _ = plane.codes.shape
        shape = (batch, heads, history.span.columns, plane.width)
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=store.dtype, device=plane.codes.device)
        view.quantized_source = (history, side)
        return view

    def __init__(self, history: History, side: int) -> None:
        pass

    def _plain(self) -> Tensor:
        history, side = self.quantized_source
        return history.dequantized()[side]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for index, parameter in enumerate(func._schema.arguments):
                given = args[index] if index < len(args) else kwargs.get(parameter.name)
                is_written = parameter.alias_info is not None and parameter.alias_info.is_write
                if is_written and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                    _refuse_write()
        args, kwargs = tree_map_only(cls, cls._plain, (args, kwargs))
        return func(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_write()

    # These read memory without going through the dispatcher.

    def data_ptr(self) -> int:
        return self._plain().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> list:
        return self._plain().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


def _refuse_write() -> NoReturn:
    raise ValueError("Keys and values from a quantized cache are read-only: a write would not reach it. Clone them.")
