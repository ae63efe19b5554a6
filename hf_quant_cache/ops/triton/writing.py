"""From states to pages: `reference/writing.py`, a few tokens at a time."""

import triton
import triton.language as tl

from .addressing import (
    EXACT_TOKENS,
    FIRST_TOKENS,
    RECENT_TOKENS,
    Head,
    centre_pointers,
    find_pages,
    first_rows,
    is_first,
    load_centre,
    load_exact,
    load_rows,
    open_head,
    plane_pointers,
    recent_rows,
    state_rows,
    word_pointers,
)
from .launch import kernel
from .rotation import rotate
from .rounding import (
    extremes,
    largest_magnitude,
    pack_plane,
    quantize_symmetric,
    quantize_tokens,
    radius,
    round_to,
    to_codes,
)


@triton.jit
def _store_codes(pages: tl.tensor, slots: tl.tensor, is_stored: tl.tensor, x: tl.tensor, S: tl.constexpr) -> None:
    """`x` `[tokens, span]` are codes before rounding."""
    codes = to_codes(tl.where((tl.arange(0, S.span)[None, :] < S.width) & (x == x), x, 0.0), S)
    pointers, exists = plane_pointers(pages, slots, S.high_bits, S)
    tl.store(pointers, pack_plane(codes, S.high_bits, S), is_stored[:, None] & exists)
    if S.low_bits:
        low_pointers, low_exists = plane_pointers(pages, slots, S.low_bits, S)
        tl.store(low_pointers, pack_plane(codes, S.low_bits, S), is_stored[:, None] & low_exists)


@triton.jit
def _store_uncentred(
    pages: tl.tensor, slots: tl.tensor, is_stored: tl.tensor, rows: tl.tensor, constants: tl.tensor, S: tl.constexpr
) -> None:
    """`rows` `[tokens]` point to the states."""
    x = load_rows(rows, is_stored, S)
    if S.is_dynamic:
        x = rotate(x, constants, S)
        low, high = extremes(x)
        x, words = quantize_tokens(x, low, high, S)
        tl.store(word_pointers(pages, slots, S), words, is_stored)
    else:
        scale, zero = tl.load(constants + S.constants_at), tl.load(constants + S.constants_at + 1)
        x = round_to(round_to(tl.div_rn(x, scale), rows.dtype.element_ty) + zero, rows.dtype.element_ty)
    _store_codes(pages, slots, is_stored, x, S)


@triton.jit
def _new_rows(new: tl.tuple, positions: tl.tensor) -> tl.tensor:
    """`new` is one head's new states: a pointer, the stride of a token, and the first one's position."""
    return new[0] + (positions - new[2]).to(tl.int64) * new[1]


@triton.jit
def _rotated_tokens(
    h: Head, new: tl.tuple, positions: tl.tensor, is_wanted: tl.tensor, L: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """New tokens, and earlier ones from the recents."""
    is_new = positions >= new[2]
    x = rotate(load_rows(_new_rows(new, positions), is_wanted & is_new, S), h.constants, S)
    codes, scales = load_exact(recent_rows(h, positions, L), is_wanted & ~is_new, S)
    return tl.where(is_new[:, None], x, codes.to(tl.float32) * scales[:, None])


@triton.jit
def _fit_centre(
    h: Head,
    new: tl.tuple,
    page: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    CHUNK: tl.constexpr,
    L: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Store the mean of positions `[start, stop)` as the centre of `page`."""
    sums, counts = tl.zeros((CHUNK, S.span), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for first in tl.range(start, stop, CHUNK, num_stages=1):
        positions = first + tl.arange(0, CHUNK)
        x = _rotated_tokens(h, new, positions, positions < stop, L, S)
        largest = largest_magnitude(x)
        is_counted = (largest > 0) & (largest < float("inf"))
        sums += tl.where(is_counted[:, None], x * (1 / 64), 0.0)
        counts += is_counted.to(tl.float32)
    codes, scale = quantize_symmetric(tl.sum(sums, 0, keep_dims=True) * (64 / tl.maximum(tl.sum(counts), 1.0)), 127)
    code_pointers, scale_pointer = centre_pointers(page, L, S)
    tl.store(code_pointers, codes.to(code_pointers.dtype.element_ty), tl.arange(0, S.span)[None, :] < S.padded_width)
    tl.store(scale_pointer + tl.arange(0, 1), scale)


@triton.jit
def write_codes(h: Head, new: tl.tuple, part: tl.tensor, CHUNK: tl.constexpr, L: tl.constexpr, S: tl.constexpr) -> None:
    """Quantize the new tokens in the `part`-th stretch of `L.part_tokens` that has any. With centres that is a page."""
    start = new[2]
    part_start = (tl.maximum(start, 0) // L.part_tokens + part) * L.part_tokens
    lowest, stop = tl.maximum(start, part_start), tl.minimum(h.length, part_start + L.part_tokens)
    offset, found = find_pages(h, part_start, L)
    fits_table = part_start // L.page_tokens > (h.length - 1) // L.page_tokens - h.entries
    if found & fits_table & (lowest < stop):
        page = h.pages + offset
        if L.is_centred:
            oldest = tl.maximum(part_start, h.first + FIRST_TOKENS)
            if (oldest >= start) | ((oldest >= h.recent_from) & (oldest > start - RECENT_TOKENS)):
                _fit_centre(h, new, page, oldest, stop, CHUNK, L, S)
                lowest = tl.minimum(lowest, oldest)
            tl.debug_barrier()  # Other threads stored the centre.
            centre_codes, centre_scale = load_centre(page, L, S)
            centre = centre_codes.to(tl.float32) * centre_scale
        for first in tl.range(lowest, stop, CHUNK, num_stages=1):
            positions = first + tl.arange(0, CHUNK)
            slots, is_stored = positions % L.page_tokens, positions < stop
            if L.is_centred:
                x = _rotated_tokens(h, new, positions, is_stored, L, S)
                low, high = extremes(x)
                centred_low, centred_high = extremes(x - centre)
                is_centred = (radius(centred_low, centred_high) < radius(low, high)) & (positions >= oldest)
                x = tl.where(is_centred[:, None], x - centre, x)
                low, high = tl.where(is_centred, centred_low, low), tl.where(is_centred, centred_high, high)
                x, words = quantize_tokens(x, low, high, S)
                tl.store(word_pointers(page, slots, S), words | (is_centred.to(tl.int32) << 31), is_stored)
                _store_codes(page, slots, is_stored, x, S)
            else:
                _store_uncentred(page, slots, is_stored, _new_rows(new, positions), h.constants, S)


@triton.jit
def _store_exact(rows: tl.tensor, is_stored: tl.tensor, codes: tl.tensor, scales: tl.tensor, S: tl.constexpr) -> None:
    channels = tl.arange(0, S.span)[None, :]
    tl.store(rows[:, None] + (S.exact_at + channels), codes, is_stored[:, None] & (channels < S.padded_width))
    tl.store((rows + S.exact_scale_at).to(tl.pointer_type(tl.float32)), scales, is_stored)


@triton.jit
def write_exact(h: Head, new: tl.tuple, positions: tl.tensor, L: tl.constexpr, S: tl.constexpr) -> None:
    """Keep those of `positions` that are new, and among the first or the recent ones."""
    is_new = (positions >= tl.maximum(new[2], 0)) & (positions < h.length)
    codes, scales = quantize_symmetric(rotate(load_rows(_new_rows(new, positions), is_new, S), h.constants, S), 32767)
    codes = codes.to(tl.int16)
    _store_exact(first_rows(h, positions, L), is_new & is_first(h, positions), codes, scales, S)
    _store_exact(recent_rows(h, positions, L), is_new & (positions >= h.length - RECENT_TOKENS), codes, scales, S)


@triton.jit
def new_states(states: tl.tuple, sequence: tl.tensor, head: tl.tensor, start: tl.tensor) -> tl.tuple:
    """See `_new_rows`."""
    return state_rows(states, sequence, head, start * 0), states[1][2] + tl.zeros((), tl.int64), start


@triton.jit
def _write_side(h: Head, new: tl.tuple, part: tl.tensor, CHUNK: tl.constexpr, L: tl.constexpr, S: tl.constexpr) -> None:
    write_codes(h, new, part, CHUNK, L, S)
    if L.is_centred:  # noqa: SIM102 - one condition is settled at compile time, the other at run time.
        # Only the first page is fitted to earlier recents, so its program alone may overwrite them.
        if part == 0:
            tl.debug_barrier()
            for first in tl.range(0, tl.minimum(EXACT_TOKENS, FIRST_TOKENS + h.length - new[2]), CHUNK, num_stages=1):
                rows = first + tl.arange(0, CHUNK)
                newest_first = h.length - 1 - (rows - FIRST_TOKENS)
                write_exact(h, new, tl.where(rows < FIRST_TOKENS, h.first + rows, newest_first), L, S)


@kernel
def write_kernel(
    memory: tl.tuple,
    keys: tl.tuple,  # [batch, heads, tokens, width]
    values: tl.tuple,
    page_count: tl.int32,
    firsts_count: tl.int32,
    recents_count: tl.int32,
    entries: tl.int32,
    length: tl.int32,
    origin: tl.int32,
    columns: tl.int32,
    tokens: tl.int32,
    parts: tl.int32,
    L: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A program has one part of one head's keys or values."""
    part, owner = tl.program_id(0) % parts, tl.program_id(0) // parts
    sequence, head = owner // L.heads, owner % L.heads
    h = open_head(memory, (page_count, firsts_count, recents_count, entries, length, origin), sequence, head, L)
    if h.length <= h.origin + columns:
        if tl.program_id(1) == 0:
            _write_side(h, new_states(keys, sequence, head, h.length - tokens), part, T.chunk, L, L.keys)
        else:
            _write_side(h, new_states(values, sequence, head, h.length - tokens), part, T.chunk, L, L.values)


@kernel
def scatter_kernel(
    memory: tl.tuple,
    keys: tl.tuple,  # [1, heads, tokens, width]
    values: tl.tuple,
    page_count: tl.int32,
    tokens: tl.int32,
    L: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A program has a few tokens of one head's keys or values."""
    pages, page_stride, constants, slots = memory
    token, head = tl.program_id(0) * T.chunk + tl.arange(0, T.chunk), tl.program_id(1)
    slot = tl.load(slots + token, mask=token < tokens, other=-1)
    is_stored = (slot >= 0) & (slot // L.page_tokens < page_count)
    slot = tl.where(is_stored, slot, 0)
    own_pages = pages + (head.to(tl.int64) * L.page_bytes + slot // L.page_tokens * page_stride)
    own_constants = slots if constants is None else constants + head * L.constants_width
    in_page = (slot % L.page_tokens).to(tl.int32)
    if tl.program_id(2) == 0:
        _store_uncentred(own_pages, in_page, is_stored, state_rows(keys, head * 0, head, token), own_constants, L.keys)
    else:
        rows = state_rows(values, head * 0, head, token)
        _store_uncentred(own_pages, in_page, is_stored, rows, own_constants, L.values)
