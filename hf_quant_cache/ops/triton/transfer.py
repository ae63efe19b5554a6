"""Quantize and append, and dequantize: each for keys and values together, and both in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..store import Span, Store, batch_size, empty_history, with_contiguous_rows
from .addressing import TILE, code_pointers, live_range, load_codes, locate_tiles, scale_pointers
from .conversion import codes_as_half, fit_token_scales, half_unit, round_to, to_codes, unpack_token_scales
from .launch import PLACE_UNSPECIALIZED, Call, Device, describe, layout_of, place_arguments, place_variant, strides_of


@triton.jit
def _quantize(
    states: tl.tensor,
    scales: tl.tensor,
    token_scales: tl.tensor,
    is_new: tl.tensor,
    head: tl.tensor,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """`[tokens, width]` states in units of their codes. Dynamic scales are stored on the way."""
    x = states.to(tl.float32)
    if scales.dtype.element_ty == tl.int32:
        words = fit_token_scales(x, TYPE)
        tl.store(token_scales, words, mask=is_new)
        scale, zero = unpack_token_scales(words)
        x = tl.div_rn(x, scale[:, None]) + zero[:, None]
    else:
        scale, zero = tl.load(scales + 2 * head), tl.load(scales + 2 * head + 1)
        x = round_to(round_to(tl.div_rn(x, scale), states.dtype) + zero, states.dtype)
    return x


@triton.jit
def _dequantize(
    x: tl.tensor, scales: tl.tensor, token_scales: tl.tensor, head: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """The states that float32 codes `[tokens, width]` stand for."""
    if scales.dtype.element_ty == tl.int32:
        scale, zero = unpack_token_scales(tl.load(token_scales))
        x = (x - zero[:, None]) * scale[:, None]
        LARGEST: tl.constexpr = (
            65504.0 if DTYPE == tl.float16 else 3.3895313892515355e38 if DTYPE == tl.bfloat16 else 3.4028234663852886e38
        )
        x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays.
    else:
        x = round_to(x - tl.load(scales + 2 * head + 1), DTYPE) * tl.load(scales + 2 * head)
    return round_to(x, DTYPE)


@triton.jit
def transfer_side(
    codes: tl.tensor,
    scales: tl.tensor,
    new_states: tl.tensor,
    new_offsets: tl.tensor,  # [tokens]
    history: tl.tensor,
    history_rows: tl.tensor,  # [tokens]
    location: tl.tuple,
    masks: tl.tuple,
    TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    IS_VALUE: tl.constexpr,
    CONVERSION: tl.constexpr,
) -> None:
    base, tiles, slots, head = location
    has_new, is_new, is_column, is_live = masks
    token_scales = scale_pointers(scales, base, tiles, slots)
    channels = tl.arange(0, SPAN)[None, :]
    if new_states is not None:  # noqa: SIM102 - one condition is settled at compile time, the other at run time.
        if has_new:
            states = tl.load(new_states + new_offsets[:, None] + channels, is_new[:, None] & (channels < WIDTH), 0.0)
            units = _quantize(states, scales, token_scales, is_new, head, TYPE)
            tl.store(
                code_pointers(codes, base, tiles, slots, WIDTH, SPAN, IS_VALUE),
                to_codes(tl.where(channels < WIDTH, units, 0.0), TYPE),
                mask=is_new[:, None] & (channels < (WIDTH + TILE - 1) // TILE * TILE),
            )
    if history is not None:
        tl.debug_barrier()  # Other threads of this program wrote the codes that this one reads.
        halves = codes_as_half(load_codes(codes, base, tiles, slots, WIDTH, SPAN, IS_VALUE), TYPE, CONVERSION, False)
        x = halves.to(tl.float32) * half_unit(TYPE, CONVERSION)
        x = tl.where(is_live[:, None], _dequantize(x, scales, token_scales, head, history.dtype.element_ty), 0.0)
        targets = history + history_rows[:, None] * WIDTH + channels
        tl.store(targets, x.to(history.dtype.element_ty), mask=is_column[:, None] & (channels < WIDTH))


@triton.jit(
    do_not_specialize=[
        *PLACE_UNSPECIALIZED,
        "new_keys",
        *strides_of("key"),
        "new_values",
        *strides_of("value"),
        "steps",
        "blocks",
    ]
)
def transfer_kernel(
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    end: tl.tensor,
    ends: tl.tensor,
    ends_step: tl.tensor,
    reach: tl.tensor,
    origin: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    page_tiles: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    new_keys: tl.tensor,  # [batch, heads, steps, key width], or None
    key_batch_stride: tl.int64,
    key_head_stride: tl.int64,
    key_step_stride: tl.int64,
    new_values: tl.tensor,
    value_batch_stride: tl.int64,
    value_head_stride: tl.int64,
    value_step_stride: tl.int64,
    key_history: tl.tensor,  # [batch, heads, columns, key width], or None
    value_history: tl.tensor,
    steps: tl.tensor,
    blocks: tl.tensor,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program has one block of one head's keys or values, so it reads back only what it wrote itself."""
    sequence_and_head = tl.program_id(0) // blocks
    sequence, head = sequence_and_head // L.heads, sequence_and_head % L.heads
    end, start, stop = live_range(end, ends, ends_step, sequence, reach, origin, columns)
    first_new = end - steps
    lowest = tl.maximum(first_new, 0) if key_history is None else origin
    first = (lowest // BLOCK + tl.program_id(0) % blocks) * BLOCK
    ring_tile = first // TILE % page_tiles
    tiles, slots = tl.arange(0, BLOCK) // TILE, tl.arange(0, BLOCK) % TILE
    if BLOCK < TILE:
        slots += first % TILE
    base, tiles, found = locate_tiles(first, ring_tile, tiles, sequence, head, pages, page_tiles, table, table_width, L)
    positions = first + tl.arange(0, BLOCK)
    is_live = found & (positions >= start) & (positions < stop)

    is_new, step = is_live & (positions >= first_new), (positions - first_new).to(tl.int64)
    has_new = (first + BLOCK > first_new) & (first < stop)
    is_column = (positions >= origin) & (positions < origin + columns)
    rows = sequence_and_head.to(tl.int64) * columns + (positions - origin)

    for side in tl.static_range(2):
        if tl.program_id(1) == side:
            transfer_side(
                value_codes if side else key_codes,
                value_scales if side else key_scales,
                new_values if side else new_keys,
                sequence * (value_batch_stride if side else key_batch_stride)
                + head * (value_head_stride if side else key_head_stride)
                + step * (value_step_stride if side else key_step_stride),
                value_history if side else key_history,
                rows,
                (base, tiles, slots, head),
                (has_new, is_new, is_column, is_live),
                L.value_type if side else L.key_type,
                L.value_width if side else L.key_width,
                L.value_span if side else L.key_span,
                side,
                L.conversion,
            )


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
    if history[0] is None and steps <= 16:  # A decode step waits for one token's arithmetic, not for bandwidth.
        block, warps = 1, 1 if widest <= 128 else 4
    else:
        block, warps = 16, (256 if widest > 256 else 128) // device.warp_threads
    blocks = tokens and (tokens + 2 * block - 2) // block  # The first token may be anywhere in its block.
    new = (*_with_strides(keys), *_with_strides(values))
    return Call(
        transfer_kernel,
        (batch_size(store, span) * layout.heads * blocks, 2, 1),
        (*place_arguments(store, span), *new, *history, steps, blocks, layout, block),
        # A fused multiply-add would change the codes.
        {"num_warps": warps, "enable_fp_fusion": False},
        (layout, block, *place_variant(store, span), store.dtype, keys is None, history[0] is None),
    )


def _with_strides(states: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    if states is None:
        return None, 0, 0, 0
    states = with_contiguous_rows(states)
    batch_stride, head_stride, step_stride, _ = states.stride()
    return states, batch_stride, head_stride, step_stride
