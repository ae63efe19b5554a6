"""Where a block of token positions is stored: `Span` and `Plane`, for a kernel."""

import triton
import triton.language as tl

from .. import store

TILE = tl.constexpr(store.TILE)
POSITION_LIMIT = tl.constexpr(store.POSITION_LIMIT)


@triton.jit
def live_range(end, ends, ends_step, sequence, reach, origin, columns):
    """The sequence's end, and its first and one past its last live position. All are int32."""
    if ends is not None:
        end = tl.minimum(tl.maximum(tl.load(ends + sequence * ends_step), 0), POSITION_LIMIT).to(tl.int32)
    return end, tl.maximum(end - reach, origin), tl.minimum(end, origin + columns)


@triton.jit
def locate_block(
    first,
    ring_tile,
    sequence,
    head,
    pages,
    page_tiles,
    table,
    table_width,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE_TILES: tl.constexpr,
):
    """Position `first + t` is slot `slots[t]` of tile `base + tiles[t]` of all `[pages, heads, tiles]`, if `found[t]`.

    `first` is a multiple of BLOCK, and `ring_tile` is its tile within a ring. Every returned tile can be read.
    """
    tiles, slots = tl.arange(0, BLOCK) // TILE, tl.arange(0, BLOCK) % TILE
    if BLOCK < TILE:
        slots += first % TILE
    if table is None:
        base = (sequence * HEADS + head).to(tl.int64) * page_tiles + ring_tile
        found = tl.full((BLOCK,), True, tl.int1)
    else:
        tiles += first // TILE
        entry = tiles // PAGE_TILES
        row = table + sequence.to(tl.int64) * table_width
        page = tl.load(row + tl.minimum(entry, table_width - 1))
        found = (entry < table_width) & (page >= 0) & (page < pages)
        base = head.to(tl.int64) * PAGE_TILES
        tiles = tl.where(found, page, 0).to(tl.int64) * (HEADS * PAGE_TILES) + tiles % PAGE_TILES
    return base, tiles, slots, found


@triton.jit
def code_pointers(codes, base, tiles, slots, WIDTH: tl.constexpr, SPAN: tl.constexpr, IS_VALUE: tl.constexpr):
    """`[tokens, SPAN]` pointers to a block's codes. SPAN is WIDTH, rounded up to a power of two."""
    PADDED: tl.constexpr = (WIDTH + TILE - 1) // TILE * TILE
    channels = tl.arange(0, SPAN)
    if IS_VALUE:
        offsets = (tiles * (TILE * PADDED) + slots)[:, None] + channels[None, :] * TILE
    else:
        offsets = (tiles * (TILE * PADDED) + slots * PADDED)[:, None] + channels[None, :]
    return codes + base * (TILE * PADDED) + offsets


@triton.jit
def load_codes(codes, base, tiles, slots, WIDTH: tl.constexpr, SPAN: tl.constexpr, IS_VALUE: tl.constexpr):
    PADDED: tl.constexpr = (WIDTH + TILE - 1) // TILE * TILE
    pointers = code_pointers(codes, base, tiles, slots, WIDTH, SPAN, IS_VALUE)
    if PADDED == SPAN:
        block = tl.load(pointers)
    else:
        block = tl.load(pointers, mask=tl.arange(0, SPAN)[None, :] < PADDED, other=0)
    return block


@triton.jit
def scale_pointers(scales, base, tiles, slots):
    return scales + base * TILE + (tiles * TILE + slots)
