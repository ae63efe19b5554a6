"""The operations on the C kernels."""

import importlib
from functools import cache

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..arguments import Context, Exact, Memo, Pair, Scoring, Store, empty_states, with_contiguous_rows
from ..layout import Layout, Side

# After torch, so that both share one OpenMP runtime and its threads.
_kernels = importlib.import_module(f"{__name__}._kernels")


def instruction_set() -> str:
    """The build that this processor runs: "avx512", "avx2", "dotprod" or "portable"."""
    return _kernels.build_name()


def threading() -> str:
    """What the kernels' threads are: torch's own "OpenMP" ones, or "pthreads" where the compiler lacks that."""
    return _kernels.threading


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    _kernels.write(_context(store, context, context.exact), _capsule(keys), _capsule(values))


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    _kernels.scatter(_store(store), _capsule(slots), _capsule(keys[None]), _capsule(values[None]))


def read(store: Store, context: Context, wanted: tuple[bool, bool]) -> tuple[Tensor | None, Tensor | None]:
    keys = empty_states(store, context, store.layout.keys) if wanted[0] else None
    values = empty_states(store, context, store.layout.values) if wanted[1] else None
    _kernels.read(_context(store, context, context.exact), _capsule(keys), _capsule(values))
    return keys, values


def attend(
    store: Store,
    context: Context,
    exact: Exact | None,
    query: Tensor,
    scoring: Scoring,
    new: Pair | None,
    own: Pair | None,
    return_lse: bool,
    memo: Memo,
) -> Tensor | tuple[Tensor, Tensor]:
    layout, pages, constants, _ = store
    scale, softcap, sinks, mask, causal_window, is_latent, chosen, qk_scale, v_scale = scoring
    batch, heads, steps, _ = query.shape
    output = query.new_empty(batch, steps, heads, (layout.keys if is_latent else layout.values).width)
    lse = query.new_empty(batch, steps, heads, dtype=torch.float32) if return_lse else None
    keys, values = new or own or (None, None)
    sinks = None if sinks is None else sinks.float()
    tensors = query, output, lse, keys, values, mask, sinks, qk_scale, v_scale, chosen
    if memo.of_step is None:
        capsules = [None if tensor is None else to_dlpack(tensor) for tensor in tensors]
        numbers = scale, softcap, causal_window, own is not None, is_latent
        memo.of_step = _kernels.plan(_context(store, context, exact), *capsules, *numbers)
    _kernels.attend(memo.of_step, torch.get_num_threads(), pages, constants, *(exact or (None, None, None)), *tensors)
    return output if lse is None else (output, lse)


def _capsule(tensor: Tensor | None) -> object:
    return None if tensor is None else to_dlpack(with_contiguous_rows(tensor))


def _store(store: Store) -> tuple:
    constants = None if store.constants is None else to_dlpack(store.constants)
    return _layout(store.layout), to_dlpack(store.pages), constants, torch.get_num_threads()


def _context(store: Store, context: Context, exact: Exact | None) -> tuple:
    table, length, window, origin, columns, _, shifts = context
    return (
        *_store(store),
        to_dlpack(table),
        to_dlpack(length) if isinstance(length, Tensor) else int(length),
        window,
        origin,
        columns,
        exact and tuple(map(to_dlpack, exact)),
        None if shifts is None else to_dlpack(shifts),
    )


@cache
def _layout(layout: Layout) -> object:
    return _kernels.layout(*_describe(layout))


def _describe(layout: Layout) -> tuple:
    centre_size = layout.centre_dtype.itemsize if layout.centre_dtype else 0
    sizes = layout.heads, layout.page_tokens, layout.page_bytes, layout.exact_width, centre_size
    return *map(_side, layout.sides), *sizes


def _side(side: Side) -> tuple:
    code = side.code_type
    in_page = side.codes_at, side.words_at, side.centre_at, side.centre_scale_at
    return (
        (code.bits, code.exponent_bits, code.exponent_bias, code.lowest, code.highest, code.span),
        (side.width, side.padded_width, side.rotation, side.is_dynamic, side.is_balanced),
        (*in_page, side.exact_at, side.exact_scale_at, side.constants_at),
    )
