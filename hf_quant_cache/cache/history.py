"""What `update()` returns: keys and values that attention reads as codes, and anything else dequantizes."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import ops
from ..ops import Context, Exact, Scoring, Store
from ..ops.arguments import POSITION_LIMIT, Pair
from ..ops.dispatch import attention_problem
from ..storage import SHORT_STEP, Sequences, Step

_is_compiling, _make_wrapper = torch.compiler.is_compiling, Tensor._make_wrapper_subclass


class Routes:
    """How one layer's steps were read."""

    fused = dequantized = 0
    on_device: Tensor | None = None  # int64 [2], the same for compiled and captured steps, which run no Python.
    is_fused = True  # As far as is known. Only then does a write wait for the kernel.

    def counts(self) -> tuple[int, int]:
        fused, dequantized = (0, 0) if self.on_device is None else self.on_device.tolist()
        return self.fused + fused, self.dequantized + dequantized


class Source(Protocol):
    """What a pair of stand-ins stands for."""

    step: Step
    states: Pair | None

    def dequantized(self) -> Pair: ...
    def attend(self, query: Tensor, scoring: Scoring) -> Tensor | str: ...


class History:
    """One layer's tokens as one step sees them. It stays right whatever the cache does next."""

    states: Pair | None = None  # Once dequantized.
    own: Pair | None = None  # A long step's tokens, which follow the stored ones...
    before: tuple[Store | None, Exact | None] = (None, None)  # ...and a copy of what storing them has replaced.
    gradient_source: Tensor | None = None  # Something in the history that a backward pass should reach.
    in_graph = was_taken_back = False
    _is_counted = False

    def __init__(self, sequences: Sequences, layer: int, step: Step, routes: Routes, serial: int) -> None:
        self.sequences, self.layer, self.step, self.routes, self.serial = sequences, layer, step, routes, serial

    def views(self, key_shape: tuple[int, ...], value_shape: tuple[int, ...], dtype: torch.dtype) -> Pair:
        """Stand-ins for the keys and values `[batch, heads, columns, dim]`."""
        if _is_compiling():  # A compiler is lazy by itself: it drops this call when attention takes the codes instead.
            keys, values = (side.detach() for side in self._read())  # Dynamo marks only an operation's sole result.
            self._count(fused=0, dequantized=1)
            self._is_counted = True
            keys.quantized_source, values.quantized_source = (self, 0), (self, 1)  # type: ignore[attr-defined]
        else:
            keys, values = stand_ins(self, key_shape, value_shape, dtype, self.sequences.device)
        return (keys, values) if self.gradient_source is None else (self.guarded(keys), self.guarded(values))

    def plain(self) -> Pair:
        keys, values = self.dequantized()
        return self.guarded(keys), self.guarded(values)

    def dequantized(self) -> Pair:
        if _is_compiling() and not self.in_graph:
            return _outside_graph(self.dequantized)
        if self.states is None:
            self.states = self._read()
        if not self._is_counted:
            self._count(fused=0, dequantized=1)
            self._is_counted = True
        return self.states

    def keep(self) -> None:
        """Its pages are about to change."""
        if self.states is None and not self.was_taken_back:
            self.states = self._read()

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor | str:
        """The kernel's answer, or the reason why it has none."""
        if _is_compiling() and not self.in_graph:
            return _outside_graph(self.attend, query, scoring)
        sequences, layer, launches = self.sequences, self.layer, self.step.launches
        is_plain = not (self.in_graph or self.own or torch.is_grad_enabled() or sequences.is_offloaded)
        if is_plain and launches is not None and self.serial == sequences.serial:
            with sequences.pool.lock:
                store, exact = sequences.pool.stores[layer], sequences.exact.layers[layer]
                output = launches.attend(store, exact, query, scoring, sequences.pending.get(layer))
            if type(output) is not str:
                sequences.pending.pop(layer, None)
                self.routes.fused += 1
            return output
        if self.own is not None and self.in_graph:
            scoring = scoring._replace(chosen=None)
        if self.own is not None and (self.own[0].shape[2] != query.shape[2] or scoring.chosen is not None):
            if scoring.chosen is None and (query.shape[2] > SHORT_STEP or self.in_graph):
                return "A long step has more or fewer queries than keys."
            # The step's own tokens are stored by now. So they can be chosen, and a layer that borrows keys can run for
            # the last ones alone.
            stored = self.step.written._replace(
                window=min(self.step.read.window + query.shape[2], self.step.read.columns)
            )
            last = History(sequences, layer, Step(0, False, False, stored, stored, None), self.routes, self.serial)
            last.gradient_source = self.gradient_source
            return last.attend(query, scoring)
        rows, options = query, scoring
        if torch.is_grad_enabled():
            sinks, mask = (None if tensor is None else tensor.detach() for tensor in (scoring.sinks, scoring.mask))
            rows, options = query.detach(), scoring._replace(sinks=sinks, mask=mask)
        output = self._with_pages(_attend, rows, options, self.own)
        if isinstance(output, str):
            return output
        self._count(fused=1, dequantized=-1 if self._is_counted else 0)
        self._is_counted = False
        return self.guarded(output, query, scoring.mask, scoring.sinks)

    def _read(self) -> Pair:
        states, context = self._with_pages(ops.read), self.step.read
        if self.own is None:
            return states
        columns = context.length - context.origin + torch.arange(self.own[0].shape[2], device=states[0].device)
        columns = columns.clamp(max=context.columns - 1)  # A graph may have run past the end.
        keys, values = (side.index_copy_(2, columns, own) for side, own in zip(states, self.own, strict=True))
        return keys, values

    def _with_pages(self, operation: Any, *arguments: Any) -> Any:
        sequences, context = self.sequences, self.step.read
        if self.in_graph:
            store, exact = sequences.pool.stores[self.layer], sequences.exact.layers[self.layer]
            return operation(self.before[0] or store, context._replace(exact=self.before[1] or exact), *arguments)
        if self.was_taken_back:
            raise ValueError("These keys and values belong to a step that failed, and was taken back.")
        sequences.flush()
        with sequences.opened(self.layer) as (store, exact):
            exact = self.before[1] or exact
            if self.serial != sequences.serial:
                context = context._replace(block_table=sequences.table.tensor)
                if exact is not None:  # Newer tokens have the recent rows now, so ours are read from their codes.
                    exact = exact._replace(
                        marks=exact.marks.index_fill(1, exact.marks.new_ones(1).long(), POSITION_LIMIT)
                    )
            return operation(self.before[0] or store, context._replace(exact=exact), *arguments)

    def guarded(self, result: Tensor, *inputs: Tensor | None) -> Tensor:
        """The result, with a backward pass that raises if any of its inputs needs a gradient."""
        if torch.is_grad_enabled() and not _is_compiling():
            for source in (self.gradient_source, *inputs):
                if source is not None and source.requires_grad:
                    return _NoGradient.apply(source, [result])
        return result

    def _count(self, fused: int, dequantized: int) -> None:
        routes = self.routes
        if not self.in_graph:
            routes.fused, routes.dequantized = routes.fused + fused, routes.dequantized + dequantized
            routes.is_fused = fused > 0
        elif routes.on_device is not None:
            for counter, count in zip(routes.on_device, (fused, dequantized), strict=True):
                if count:
                    counter.add_(count)


@torch.compiler.disable
def _outside_graph(method: Callable[..., Any], *arguments: Any) -> Any:
    """A step that began on the host stays there: a graph would not store its waiting tokens, nor see later changes."""
    return method(*arguments)


def stand_ins(
    source: Source, key_shape: tuple[int, ...], value_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Pair:
    # Keywords would take a fifth longer.
    keys: Any = _make_wrapper(LazyStates, key_shape, None, None, None, dtype, torch.strided, device)
    values: Any = _make_wrapper(LazyStates, value_shape, None, None, None, dtype, torch.strided, device)
    keys.quantized_source, values.quantized_source = (source, 0), (source, 1)
    return keys, values


def _attend(store: Store, context: Context, query: Tensor, scoring: Scoring, own: Pair | None) -> Tensor | str:
    return attention_problem(store, context, query, scoring) or ops.attend(store, context, query, scoring, None, own)


def shared_history(keys: Any, values: Any) -> Source | None:
    """The history that `keys` and `values` stand for, if they are an untouched pair."""
    key_source, value_source = getattr(keys, "quantized_source", None), getattr(values, "quantized_source", None)
    if key_source is None or value_source is None:
        return None
    (history, key_side), (other, value_side) = key_source, value_source
    if key_side != 0 or value_side != 1 or history.states is not None:
        return None
    # Cross-attention reads `layer.keys` and `layer.values` one by one.
    is_alike = history is other or (
        type(history) is type(other) is History
        and history.sequences is other.sequences
        and (history.layer, history.serial) == (other.layer, other.serial)
    )
    return history if is_alike else None


class LazyStates(Tensor):
    """A read-only tensor that dequantizes its history at the first operation on it."""

    quantized_source: tuple[Source, int]  # And 0 for its keys or 1 for its values.
    is_writable = False
    # Gets each operation first, and may answer it without dequantizing.
    defer: ClassVar[Callable[[Any, Any, dict[str, Any]], Tensor | None] | None] = None

    # Otherwise even `.shape` goes through Python.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _plain(self) -> Tensor:
        history, side = self.quantized_source
        return history.dequantized()[side]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if LazyStates.defer is not None and (result := LazyStates.defer(func, args, kwargs)) is not None:
            return result
        if func._schema.is_mutable:
            for index, parameter in enumerate(func._schema.arguments):
                given = args[index] if index < len(args) else kwargs.get(parameter.name)
                is_written = parameter.alias_info is not None and parameter.alias_info.is_write
                lazy = [leaf for leaf in tree_leaves(given) if is_written and isinstance(leaf, LazyStates)]
                if any(not leaf.is_writable or torch.Tag.inplace_view in func.tags for leaf in lazy):
                    _refuse_write()
        args, kwargs = tree_map_only(LazyStates, lambda each: each._plain(), (args, kwargs))
        return func(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.is_writable:
            _refuse_write()
        self._plain()[index] = value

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


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run with gradients enabled, and stops a backward pass that would silently be wrong."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]  # In a list, so that autograd takes it for a new tensor and leaves its class alone.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ValueError("Attention over a quantized cache has no gradient. Train with `use_cache=False`.")
