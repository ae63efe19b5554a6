"""From pages back to states, bit for bit as in `reference/reading.py`."""

import triton
import triton.language as tl

from .addressing import (
    RECENT_TOKENS,
    TILE,
    Head,
    find_pages,
    is_first,
    load_centre,
    load_either_exact,
    locate,
    open_head,
    word_pointers,
)
from .launch import kernel
from .rotation import unrotate
from .rounding import round_to
from .unpacking import load_codes, unpack_token_scales


@triton.jit
def _read_side(
    h: Head, output: tl.tensor, first: tl.tensor, view: tl.tuple, BLOCK: tl.constexpr, L: tl.constexpr, S: tl.constexpr
) -> None:
    first_row, window, columns = view
    DTYPE: tl.constexpr = output.dtype.element_ty
    positions = first + tl.arange(0, BLOCK)
    first = tl.maximum(first, 0)  # A block before slot 0 reads that one, and drops it.
    pages, slots, found = locate(h, first, BLOCK, 1, L)
    tile_pages, tile_slots, _ = locate(h, first, BLOCK, TILE, L)
    x = load_codes(tile_pages, tile_slots, False, S).to(tl.float32) * S.half_unit
    if S.is_dynamic:
        words = tl.load(word_pointers(pages, slots, S))[:, None]
        scale, zero = unpack_token_scales(words, S)
        x = (x - zero) * scale
        if L.is_centred:
            centre, centre_scale = load_centre(h.pages + find_pages(h, first, L)[0], L, S)
            x = tl.where(words < 0, x + centre.to(tl.float32) * centre_scale, x)
            in_recents = positions >= tl.maximum(h.recent_from, h.length - RECENT_TOKENS)
            in_firsts = is_first(h, positions) & ~in_recents
            exact, exact_scales = load_either_exact(h, positions, in_firsts, in_recents, L, S)
            x = tl.where((in_firsts | in_recents)[:, None], exact.to(tl.float32) * exact_scales[:, None], x)
        x = unrotate(x, h.constants, S)
        LARGEST: tl.constexpr = (
            65504.0 if DTYPE == tl.float16 else 3.3895313892515355e38 if DTYPE == tl.bfloat16 else 3.4028234663852886e38
        )
        x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays.
    else:
        x = round_to(x - tl.load(h.constants + S.constants_at + 1), DTYPE) * tl.load(h.constants + S.constants_at)
    is_live = found & (positions >= tl.maximum(h.length - window, 0)) & (positions < h.length)
    x = tl.where(is_live[:, None], round_to(x, DTYPE), 0.0).to(DTYPE)
    column, channels = (positions - h.origin)[:, None], tl.arange(0, S.span)[None, :]
    is_stored = (column >= 0) & (column < columns) & (channels < S.width)
    tl.store(output + (first_row + column) * S.width + channels, x, is_stored)


@kernel
def read_kernel(
    memory: tl.tuple,
    outputs: tl.tuple,  # Contiguous keys and values [batch, heads, columns, width]; None if not wanted.
    page_count: tl.int32,
    firsts_count: tl.int32,
    recents_count: tl.int32,
    entries: tl.int32,
    length: tl.int32,
    origin: tl.int32,
    window: tl.int32,
    columns: tl.int32,
    blocks: tl.int32,
    L: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A program has one block of one head's keys or values."""
    keys, values = outputs
    owner = tl.program_id(0) // blocks
    counts = (page_count, firsts_count, recents_count, entries, length, origin)
    h = open_head(memory, counts, owner // L.heads, owner % L.heads, L)
    first = (h.origin & -T.block) + tl.program_id(0) % blocks * T.block
    view = (owner.to(tl.int64) * columns, window, columns)
    if tl.program_id(1) == 0:
        if keys is not None:
            _read_side(h, keys, first, view, T.block, L, L.keys)
    elif values is not None:
        _read_side(h, values, first, view, T.block, L, L.values)
