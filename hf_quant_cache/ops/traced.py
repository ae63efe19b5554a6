"""The operations as custom ops, for `torch.compile`. Eager calls skip these: the dispatcher costs tens of µs."""

from typing import Any

import torch
from torch import Tensor

from .arguments import Context, Exact, Pair, Scoring, Store, empty_states, output_width
from .layout import LAYOUTS
from .loading import kernels
from .plan import attend_or_raise

# A custom op takes no tuples of mixed kinds, so every op starts with a flattened store and context.
_FLAT = (
    "Tensor{}[] memory, Tensor table, Tensor? shifts, Tensor? constants, Tensor? marks, Tensor? length, "
    "SymInt[] numbers, str backend"
)
_FLAT_COUNT = _FLAT.count(",") + 1
_SCORING = (
    "float scale, float softcap, Tensor? sinks, Tensor? mask, SymInt causal_window, bool is_latent, Tensor? chosen"
)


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
    context = Context(table, length, window, origin, columns, exact, shifts)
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


def _attention(name: str, return_lse: bool) -> Any:
    def run(*arguments: Any) -> Any:
        query, *scoring, keys, values = arguments[_FLAT_COUNT:]
        own = None if keys is None else (keys, values)
        return attend_or_raise(*_unflatten(arguments), query, Scoring(*scoring), None, own, return_lse)

    def empty(*arguments: Any) -> Any:
        (query, *scoring, _, _), layout = arguments[_FLAT_COUNT:], _unflatten(arguments)[0].layout
        batch, heads, steps, _ = query.shape
        output = query.new_empty(batch, steps, heads, output_width(layout, Scoring(*scoring).is_latent))
        return (output, query.new_empty(batch, steps, heads, dtype=torch.float32)) if return_lse else output

    schema = f"({_FLAT.format('')}, Tensor query, {_SCORING}, Tensor? own_keys, Tensor? own_values)"
    results = "(Tensor, Tensor)" if return_lse else "Tensor"
    operation = torch.library.custom_op(
        f"hf_quant_cache::{name}", run, mutates_args=[], schema=f"{schema} -> {results}"
    )
    operation.register_fake(empty)
    return operation


write = torch.library.custom_op(
    "hf_quant_cache::write",
    _write,
    mutates_args=["memory"],
    schema=f"({_FLAT.format('(a!)')}, Tensor keys, Tensor values) -> ()",
)
read = torch.library.custom_op(
    "hf_quant_cache::read", _read, mutates_args=[], schema=f"({_FLAT.format('')}) -> (Tensor, Tensor)"
)
read.register_fake(_empty_pair)
attend, attend_with_lse = _attention("attend", False), _attention("attend_with_lse", True)
