"""The operations on the C kernels."""

import importlib
from functools import cache

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..arguments import Context, Pair, Scoring, Store, empty_attention_output, empty_states, with_contiguous_rows
from ..layout import Layout, Side

# After torch, so that both share one OpenMP runtime and its threads.
_kernels = importlib.import_module(f"{__name__}._kernels")


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    _kernels.write(_context(store, context), (_capsule(keys), _capsule(values)))


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    _kernels.scatter(_store(store), _capsule(slots), _capsule(keys[None]), _capsule(values[None]))


def read(store: Store, context: Context, wanted: tuple[bool, bool]) -> tuple[Tensor | None, Tensor | None]:
    keys = empty_states(store, context, store.layout.keys) if wanted[0] else None
    values = empty_states(store, context, store.layout.values) if wanted[1] else None
    _kernels.read(_context(store, context), _capsule(keys), _capsule(values))
    return keys, values


def attend(
    store: Store, context: Context, query: Tensor, scoring: Scoring, new: Pair | None, own: Pair | None
) -> Tensor:
    output = empty_attention_output(store, query)
    scale, softcap, sinks, mask, causal_window, qk_scale, v_scale = scoring
    _kernels.attend(
        _context(store, context),
        _capsule(query),
        to_dlpack(output),
        scale,
        softcap,
        None if sinks is None else _capsule(sinks.float()),
        _capsule(mask),
        causal_window,
        _capsule(qk_scale),
        _capsule(v_scale),
        new and (_capsule(new[0]), _capsule(new[1])),
        own and (_capsule(own[0]), _capsule(own[1])),
    )
    return output


def _capsule(tensor: Tensor | None) -> object:
    return None if tensor is None else to_dlpack(with_contiguous_rows(tensor))


def _store(store: Store) -> tuple:
    return _layout(store.layout), to_dlpack(store.pages), _capsule(store.constants), torch.get_num_threads()


def _context(store: Store, context: Context) -> tuple:
    table, length, window, origin, columns, exact, counter, shifts = context
    return (
        *_store(store),
        to_dlpack(table),
        length if type(length) is int else to_dlpack(torch.as_tensor(length)),
        window,
        origin,
        columns,
        exact and tuple(map(to_dlpack, exact)),
        None if counter is None else to_dlpack(counter),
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
