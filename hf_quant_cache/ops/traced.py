"""The operations as custom ops, for `torch.compile`. Eager calls skip these: the dispatcher costs tens of µs."""

from typing import Any

import torch
from torch import Tensor

from .arguments import Context, Exact, Pair, Scoring, Store, empty_attention_output, empty_states
from .backends import kernels
from .layout import LAYOUTS

# A custom op takes no tuples of mixed kinds, so every op starts with a flattened store and context.
_FLAT = (
    "Tensor{}[] memory, Tensor table, Tensor? shifts, Tensor? constants, Tensor? marks, Tensor? length, "
    "SymInt[] numbers, str backend"
)
_FLAT_COUNT = _FLAT.count(",") + 1
_SCORING = "float scale, float softcap, Tensor? sinks, Tensor? mask, SymInt causal_window"


def flatten(store: Store, context: Context) -> tuple[Any, ...]:
    length_tensor, length = (context.length, 0) if isinstance(context.length, Tensor) else (None, context.length)
    numbers = [store.layout.index, length, context.window, context.origin, context.columns]
    exact = context.exact
    memory, marks = (
        ([store.pages], None) if exact is None else ([store.pages, exact.firsts, exact.recents], exact.marks)
    )
    return memory, context.block_table, context.shifts, store.constants, marks, length_tensor, numbers, store.backend


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Store, Context]:
    memory, table, shifts, constants, marks, length_tensor, numbers, backend = arguments[:_FLAT_COUNT]
    layout, length, window, origin, columns = numbers
    exact = None if marks is None else Exact(memory[1], memory[2], marks)
    length = length if length_tensor is None else length_tensor
    context = Context(table, length, window, origin, columns, exact, shifts=shifts)
    return Store(LAYOUTS[int(layout)], memory[0], constants, backend), context


def _write(*arguments: Any) -> None:
    store, context = _unflatten(arguments)
    kernels(store.backend).write(store, context, *arguments[_FLAT_COUNT:])


def _read(*arguments: Any) -> Pair:
    store, context = _unflatten(arguments)
    return kernels(store.backend).read(store, context, (True, True))


def _empty_pair(*arguments: Any) -> Pair:
    store, context = _unflatten(arguments)
    return empty_states(store, context, store.layout.keys), empty_states(store, context, store.layout.values)


def _attend(*arguments: Any) -> Tensor:
    store, context = _unflatten(arguments)
    query, *scoring, keys, values = arguments[_FLAT_COUNT:]
    own = None if keys is None else (keys, values)
    return kernels(store.backend).attend(store, context, query, Scoring(*scoring), None, own)


write = torch.library.custom_op(
    "hf_quant_cache::write",
    _write,
    mutates_args=["memory"],
    schema=f"({_FLAT.format('(a!)')}, Tensor keys, Tensor values) -> ()",
)
read = torch.library.custom_op(
    "hf_quant_cache::read", _read, mutates_args=[], schema=f"({_FLAT.format('')}) -> (Tensor, Tensor)"
)
attend = torch.library.custom_op(
    "hf_quant_cache::attend",
    _attend,
    mutates_args=[],
    schema=f"({_FLAT.format('')}, Tensor query, {_SCORING}, Tensor? own_keys, Tensor? own_values) -> Tensor",
)
read.register_fake(_empty_pair)
attend.register_fake(lambda *arguments: empty_attention_output(_unflatten(arguments)[0], arguments[_FLAT_COUNT]))
