"""Quantize and append, and dequantize: each for keys and values together, and both in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..store import Span, Store, batch_size, empty_history, with_contiguous_rows
from .addressing import TILE, code_pointers, live_range, load_codes, locate_tiles, scale_pointers
from .conversion import (
    INT4,
    codes_as_half,
    extremes,
    fit_token_scales,
    half_unit,
    radius,
    round_to,
    stretch_int4_scales,
    to_codes,
    unpack_token_scales,
)
from .launch import (
    PLACE_UNSPECIALIZED,
    Call,
    Device,
    describe,
    launch_options,
    layout_of,
    place_arguments,
    place_variant,
    strides_of,
)
from .overlay import RECENT_TOKENS, is_first, load_centre, load_rows, recent_rows, row_pointers
from .rotation import rotate, unrotate


@triton.jit
def store_tokens(
    codes: tl.tensor,
    scales: tl.tensor,
    states: tl.tensor,  # [tokens] pointers to rows
    centre: tl.tensor,  # Or None.
    location: tl.tuple,
    is_new: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Quantize tokens and store them. Returns their codes before rounding, `[tokens, span]`."""
    base, tiles, slots, head = location
    channels = tl.arange(0, S.span)[None, :]
    DTYPE: tl.constexpr = states.dtype.element_ty
    x = tl.load(states[:, None] + channels, is_new[:, None] & (channels < S.width), 0.0).to(tl.float32)
    if scales.dtype.element_ty == tl.int32:
        x = rotate(x * (1.0 / S.rotation), S.rotation)
        low, high = extremes(x)
        if centre is not None:
            centred_low, centred_high = extremes(x - centre)
            is_centred = radius(centred_low, centred_high) < radius(low, high)
            x = tl.where(is_centred[:, None], x - centre, x)
            low, high = tl.where(is_centred, centred_low, low), tl.where(is_centred, centred_high, high)
        words = fit_token_scales(low, high, S.code)
        if centre is not None:
            words |= is_centred.to(tl.int32) << 31
        scale, zero = unpack_token_scales(words, S.code)
        unrounded = tl.div_rn(x, scale[:, None]) + zero[:, None]
        exact = unrounded
        if S.code == INT4:
            words = stretch_int4_scales(words, unrounded)
            exact = tl.div_rn(x, unpack_token_scales(words, S.code)[0][:, None]) + zero[:, None]
        tl.store(scale_pointers(scales, base, tiles, slots), words, mask=is_new)
    else:
        scale, zero = tl.load(scales + 2 * head), tl.load(scales + 2 * head + 1)
        unrounded = round_to(round_to(tl.div_rn(x, scale), DTYPE) + zero, DTYPE)
        exact = unrounded
    is_number = (channels < S.width) & (unrounded == unrounded)
    is_stored = is_new[:, None] & (tl.arange(0, S.byte_span)[None, :] < S.row_bytes)
    new_codes = to_codes(tl.where(is_number, unrounded, 0.0), S.code)
    tl.store(code_pointers(codes, base, tiles, slots, S), new_codes, mask=is_stored)
    return tl.where(is_number, exact, 0.0)


@triton.jit
def _dequantize(
    x: tl.tensor, scales: tl.tensor, centre: tl.tensor, location: tl.tuple, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The states that float32 codes `[tokens, span]` stand for."""
    base, tiles, slots, head = location
    if scales.dtype.element_ty == tl.int32:
        words = tl.load(scale_pointers(scales, base, tiles, slots))[:, None]
        scale, zero = unpack_token_scales(words, S.code)
        x = (x - zero) * scale
        if centre is not None:
            x = tl.where(words < 0, x + centre, x)
        x = unrotate(x, S.rotation)
        LARGEST: tl.constexpr = (
            65504.0 if DTYPE == tl.float16 else 3.3895313892515355e38 if DTYPE == tl.bfloat16 else 3.4028234663852886e38
        )
        x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays.
    else:
        x = round_to(x - tl.load(scales + 2 * head + 1), DTYPE) * tl.load(scales + 2 * head)
    return round_to(x, DTYPE)


@triton.jit
def _transfer_side(
    codes: tl.tensor,
    scales: tl.tensor,
    overlay: tl.tensor,
    marks: tl.tensor,
    new_states: tl.tensor,
    new_offsets: tl.tensor,  # [tokens]
    history: tl.tensor,
    history_rows: tl.tensor,  # [tokens]
    location: tl.tuple,
    block: tl.tuple,
    L: tl.constexpr,
    S: tl.constexpr,
) -> None:
    index, positions, end, steps, has_new, is_live, is_column = block
    channels = tl.arange(0, S.span)[None, :]
    centre = None if overlay is None else load_centre(overlay, index, L, S)
    if overlay is not None:
        first, recent_from = tl.load(marks + 2 * index), tl.load(marks + 2 * index + 1)
        if new_states is not None:
            # Another program may have stored this already, but a second application changes nothing.
            moved = tl.maximum(tl.minimum(recent_from, end - steps), end - RECENT_TOKENS)
            recent_from = tl.where(steps > 0, moved, recent_from)
    if new_states is not None:  # noqa: SIM102 - one condition is settled at compile time, the other at run time.
        if has_new:
            is_new = is_live & (positions >= end - steps)
            unrounded = store_tokens(codes, scales, new_states + new_offsets, centre, location, is_new, S)
            if overlay is not None:
                is_stored = is_new[:, None] & (channels < S.padded_width)
                pointers = row_pointers(overlay, index, positions - first, L, S)
                tl.store(pointers, unrounded, mask=is_stored & is_first(positions, first)[:, None])
                pointers = row_pointers(overlay, index, recent_rows(positions), L, S)
                tl.store(pointers, unrounded, mask=is_stored & (positions >= recent_from)[:, None])
                tl.store(marks + 2 * index + 1 + 0 * positions, recent_from, mask=is_new & (positions == end - 1))
    if history is not None:
        tl.debug_barrier()  # Other threads of this program wrote the codes that this one reads.
        halves = codes_as_half(load_codes(codes, location[0], location[1], location[2], S), S.code, S.conversion, False)
        if overlay is not None:
            is_exact = is_live & ((positions >= recent_from) | is_first(positions, first))
            rows = tl.where(positions >= recent_from, recent_rows(positions), positions - first)
            halves = tl.where(is_exact[:, None], load_rows(overlay, index, rows, is_exact, L, S), halves)
        x = halves.to(tl.float32) * half_unit(S.code, S.conversion)
        x = tl.where(is_live[:, None], _dequantize(x, scales, centre, location, history.dtype.element_ty, S), 0.0)
        targets = history + history_rows[:, None] * S.width + channels
        tl.store(targets, x.to(history.dtype.element_ty), mask=is_column[:, None] & (channels < S.width))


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
    overlay: tl.tensor,
    marks: tl.tensor,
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
    KEYS: tl.constexpr = L.keys
    VALUES: tl.constexpr = L.values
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

    step = (positions - first_new).to(tl.int64)
    has_new = (first + BLOCK > first_new) & (first < stop)
    is_column = (positions >= origin) & (positions < origin + columns)
    rows = sequence_and_head.to(tl.int64) * columns + (positions - origin)

    for side in tl.static_range(2):
        if tl.program_id(1) == side:
            _transfer_side(
                value_codes if side else key_codes,
                value_scales if side else key_scales,
                overlay,
                marks,
                new_values if side else new_keys,
                sequence * (value_batch_stride if side else key_batch_stride)
                + head * (value_head_stride if side else key_head_stride)
                + step * (value_step_stride if side else key_step_stride),
                value_history if side else key_history,
                rows,
                (base, tiles, slots, head),
                (sequence_and_head, positions, end, steps, has_new, is_live, is_column),
                L,
                VALUES if side else KEYS,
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
    widest = max(layout.keys.span, layout.values.span)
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
        launch_options(warps, fuses_multiply_add=False),
        (layout, block, *place_variant(store, span), store.dtype, keys is None, history[0] is None),
    )


def _with_strides(states: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    if states is None:
        return None, 0, 0, 0
    states = with_contiguous_rows(states)
    batch_stride, head_stride, step_stride, _ = states.stride()
    return states, batch_stride, head_stride, step_stride
