"""Where a block of token positions is stored: `Span` and `Plane`, for a kernel."""

import triton
import triton.language as tl

from .. import store

TILE = tl.constexpr(store.TILE)
POSITION_LIMIT = tl.constexpr(store.POSITION_LIMIT)


@triton.jit
def live_range(
    end: tl.tensor,
    ends: tl.tensor,
    ends_step: tl.tensor,
    sequence: tl.tensor,
    reach: tl.tensor,
    origin: tl.tensor,
    columns: tl.tensor,
) -> tl.tuple:
    """The sequence's end, and its first and one past its last live position. All are int32."""
    if ends is not None:
        end = tl.minimum(tl.maximum(tl.load(ends + sequence * ends_step), 0), POSITION_LIMIT).to(tl.int32)
    return end, tl.maximum(end - reach, origin), tl.minimum(end, origin + columns)


@triton.jit
def locate_tiles(
    first: tl.tensor,
    ring_tile: tl.tensor,
    tiles: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    pages: tl.tensor,
    page_tiles: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    L: tl.constexpr,
) -> tl.tuple:
    """The `tiles[t]`-th tile from position `first` is tile `base + tiles[t]` of `[pages, heads, tiles]`, if `found[t]`.

    `ring_tile` is the tile of `first` within a ring, whose seam they must not cross. Every returned tile can be read.
    """
    if table is None:
        base = (sequence * L.heads + head).to(tl.int64) * page_tiles + ring_tile
        found = tl.full(tiles.shape, True, tl.int1)
    else:
        tiles += first // TILE
        entry = tiles // L.page_tiles
        row = table + sequence.to(tl.int64) * table_width
        page = tl.load(row + tl.minimum(entry, table_width - 1))
        found = (entry < table_width) & (page >= 0) & (page < pages)
        base = head.to(tl.int64) * L.page_tiles
        tiles = tl.where(found, page, 0).to(tl.int64) * (L.heads * L.page_tiles) + tiles % L.page_tiles
    return base, tiles, found


@triton.jit
def code_pointers(
    codes: tl.tensor,
    base: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    IS_VALUE: tl.constexpr,
) -> tl.tensor:
    """`[tokens, SPAN]` pointers to a block's codes. SPAN is WIDTH, rounded up to a power of two."""
    PADDED: tl.constexpr = (WIDTH + TILE - 1) // TILE * TILE
    channels = tl.arange(0, SPAN)
    if IS_VALUE:
        offsets = (tiles * (TILE * PADDED) + slots)[:, None] + channels[None, :] * TILE
    else:
        offsets = (tiles * (TILE * PADDED) + slots * PADDED)[:, None] + channels[None, :]
    return codes + base * (TILE * PADDED) + offsets


@triton.jit
def load_codes(
    codes: tl.tensor,
    base: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    IS_VALUE: tl.constexpr,
) -> tl.tensor:
    PADDED: tl.constexpr = (WIDTH + TILE - 1) // TILE * TILE
    pointers = code_pointers(codes, base, tiles, slots, WIDTH, SPAN, IS_VALUE)
    if PADDED == SPAN:
        block = tl.load(pointers)
    else:
        block = tl.load(pointers, mask=tl.arange(0, SPAN)[None, :] < PADDED, other=0)
    return block


@triton.jit
def load_value_tiles(
    codes: tl.tensor, base: tl.tensor, tiles: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Whole value tiles as `[SPAN, tokens]`, read in memory order: by token, a warp would ask for scraps of lines."""
    SIZE: tl.constexpr = (WIDTH + TILE - 1) // TILE * TILE * TILE
    offsets = tl.arange(0, SPAN * TILE)[None, :]
    pointers = codes + base * SIZE + (tiles[:, None] * SIZE + offsets)
    flat = tl.load(pointers) if SIZE == SPAN * TILE else tl.load(pointers, mask=offsets < SIZE, other=0)
    COUNT: tl.constexpr = tiles.shape[0]
    return tl.reshape(tl.permute(tl.reshape(flat, (COUNT, SPAN, TILE)), (1, 0, 2)), (SPAN, COUNT * TILE))


@triton.jit
def scale_pointers(scales: tl.tensor, base: tl.tensor, tiles: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return scales + base * TILE + (tiles * TILE + slots)
