"""Quantize and append, and dequantize: each for keys and values together, and both in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..store import Span, Store, batch_size, empty_history, with_contiguous_rows
from .addressing import TILE, code_pointers, live_range, load_codes, locate_block, scale_pointers
from .launch import PLACE_NUMBERS, Call, Device, describe, layout_of, place_arguments
from .conversion import codes_as_half, fit_token_scales, half_unit, round_to, to_codes, unpack_token_scales


@triton.jit
def _append(
    rows,  # [tokens] pointers to the states
    is_new,
    codes,
    scales,
    base,
    tiles,
    head,
    TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    IS_VALUE: tl.constexpr,
):
    channels = tl.arange(0, SPAN)[None, :]
    states = tl.load(rows[:, None] + channels, mask=is_new[:, None] & (channels < WIDTH), other=0.0)
    x = states.to(tl.float32)
    if scales.dtype.element_ty == tl.int32:
        words = fit_token_scales(x, TYPE)
        tl.store(scale_pointers(scales, base, tiles), words, mask=is_new)
        scale, zero = unpack_token_scales(words)
        x = tl.div_rn(x, scale[:, None]) + zero[:, None]
    else:
        scale, zero = tl.load(scales + 2 * head), tl.load(scales + 2 * head + 1)
        x = round_to(round_to(tl.div_rn(x, scale), states.dtype) + zero, states.dtype)
    tl.store(
        code_pointers(codes, base, tiles, WIDTH, SPAN, IS_VALUE),
        to_codes(tl.where(channels < WIDTH, x, 0.0), TYPE),
        mask=is_new[:, None] & (channels < (WIDTH + TILE - 1) // TILE * TILE),
    )


@triton.jit
def _dequantize(
    history,
    rows,  # [tokens] row numbers in the history
    is_column,
    is_live,
    codes,
    scales,
    base,
    tiles,
    head,
    TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    IS_VALUE: tl.constexpr,
    CONVERSION: tl.constexpr,
):
    DTYPE: tl.constexpr = history.dtype.element_ty
    half = codes_as_half(load_codes(codes, base, tiles, WIDTH, SPAN, IS_VALUE), TYPE, CONVERSION, False)
    x = half.to(tl.float32) * half_unit(TYPE, CONVERSION)
    if scales.dtype.element_ty == tl.int32:
        scale, zero = unpack_token_scales(tl.load(scale_pointers(scales, base, tiles)))
        x = (x - zero[:, None]) * scale[:, None]
        LARGEST: tl.constexpr = (
            65504.0 if DTYPE == tl.float16 else 3.3895313892515355e38 if DTYPE == tl.bfloat16 else 3.4028234663852886e38
        )
        x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays.
    else:
        x = round_to(x - tl.load(scales + 2 * head + 1), DTYPE) * tl.load(scales + 2 * head)
    x = tl.where(is_live[:, None], round_to(x, DTYPE), 0.0).to(DTYPE)
    channels = tl.arange(0, SPAN)[None, :]
    tl.store(history + rows[:, None] * WIDTH + channels, x, mask=is_column[:, None] & (channels < WIDTH))


@triton.jit(do_not_specialize=[*PLACE_NUMBERS, "steps", "blocks"])
def transfer_kernel(
    key_codes,
    key_scales,
    value_codes,
    value_scales,
    end,
    ends,
    ends_step,
    reach,
    origin,
    columns,
    pages,
    page_tiles,
    table,
    table_width,
    new_keys,  # [batch, heads, steps, key width], or None
    key_batch_stride,
    key_head_stride,
    key_step_stride,
    new_values,
    value_batch_stride,
    value_head_stride,
    value_step_stride,
    key_history,  # [batch, heads, columns, key width], or None
    value_history,
    steps,
    blocks,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program has one block of one head, so a token is written and read back by the same program."""
    sequence_and_head = tl.program_id(0) // blocks
    sequence, head = sequence_and_head // L.heads, sequence_and_head % L.heads
    end, start, stop = live_range(end, ends, ends_step, sequence, reach, origin, columns)
    first_new = end - steps
    lowest = tl.maximum(first_new, 0) if key_history is None else origin
    first = (lowest // BLOCK + tl.program_id(0) % blocks) * BLOCK
    ring_tile = first // TILE % page_tiles
    base, tiles, found = locate_block(
        first, ring_tile, sequence, head, pages, page_tiles, table, table_width, L.heads, BLOCK, L.page_tiles
    )
    positions = first + tl.arange(0, BLOCK)
    is_live = found & (positions >= start) & (positions < stop)

    if new_keys is not None:  # noqa: SIM102 - one condition is settled at compile time, the other at run time.
        if (first + BLOCK > first_new) & (first < stop):
            is_new, step = is_live & (positions >= first_new), (positions - first_new).to(tl.int64)
            b, h = sequence.to(tl.int64), head.to(tl.int64)
            keys = new_keys + b * key_batch_stride + h * key_head_stride + step * key_step_stride
            values = new_values + b * value_batch_stride + h * value_head_stride + step * value_step_stride
            _append(keys, is_new, key_codes, key_scales, base, tiles, head, L.key_type, L.key_width, L.key_span, False)
            _append(
                values, is_new, value_codes, value_scales, base, tiles, head,
                L.value_type, L.value_width, L.value_span, True,
            )  # fmt: skip
    if key_history is not None:
        tl.debug_barrier()  # Other threads of this program wrote the codes that this one reads.
        is_column = (positions >= origin) & (positions < origin + columns)
        rows = sequence_and_head.to(tl.int64) * columns + (positions - origin)
        _dequantize(
            key_history, rows, is_column, is_live, key_codes, key_scales, base, tiles, head,
            L.key_type, L.key_width, L.key_span, False, L.conversion,
        )  # fmt: skip
        _dequantize(
            value_history, rows, is_column, is_live, value_codes, value_scales, base, tiles, head,
            L.value_type, L.value_width, L.value_span, True, L.conversion,
        )  # fmt: skip


def append(store: Store, span: Span, keys: Tensor, values: Tensor) -> None:
    transfer_call(describe(store.device), store, span, keys, values, (None, None)).run(store.device)


def dequantize(store: Store, span: Span, keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor]:
    history = empty_history(store, span)
    transfer_call(describe(store.device), store, span, keys, values, history).run(store.device)
    return history


def transfer_call(
    device: Device,
    store: Store,
    span: Span,
    keys: Tensor | None,
    values: Tensor | None,
    history: tuple[Tensor | None, Tensor | None],
) -> Call:
    layout = layout_of(store, span, device)
    widest = max(layout.key_span, layout.value_span)
    steps = 0 if keys is None else keys.shape[2]
    tokens = steps if history[0] is None else span.columns
    block = 16 if history[0] is None or widest > 128 else 32
    blocks = tokens and (tokens + 2 * block - 2) // block  # The first token may be anywhere in its block.
    new = (*_with_strides(keys), *_with_strides(values))
    return Call(
        transfer_kernel,
        (batch_size(store, span) * layout.heads * blocks, 1, 1),
        (*place_arguments(store, span), *new, *history, steps, blocks, layout, block),
        # A fused multiply-add would change the codes.
        {"num_warps": 8 if widest > 256 else 4, "enable_fp_fusion": False},
    )


def _with_strides(states: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    if states is None:
        return None, 0, 0, 0
    states = with_contiguous_rows(states)
    batch_stride, head_stride, step_stride, _ = states.stride()
    return states, batch_stride, head_stride, step_stride
