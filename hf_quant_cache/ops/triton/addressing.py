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
def code_pointers(codes: tl.tensor, base: tl.tensor, tiles: tl.tensor, slots: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[tokens, byte span]` pointers to a block's codes."""
    columns = tl.arange(0, S.byte_span)
    if S.is_value:
        offsets = (tiles * (TILE * S.row_bytes) + slots)[:, None] + columns[None, :] * TILE
    else:
        offsets = (tiles * (TILE * S.row_bytes) + slots * S.row_bytes)[:, None] + columns[None, :]
    return codes + base * (TILE * S.row_bytes) + offsets


@triton.jit
def load_codes(codes: tl.tensor, base: tl.tensor, tiles: tl.tensor, slots: tl.tensor, S: tl.constexpr) -> tl.tensor:
    pointers = code_pointers(codes, base, tiles, slots, S)
    if S.row_bytes == S.byte_span:
        block = tl.load(pointers)
    else:
        block = tl.load(pointers, mask=tl.arange(0, S.byte_span)[None, :] < S.row_bytes, other=0)
    return block


@triton.jit
def load_value_tiles(codes: tl.tensor, base: tl.tensor, tiles: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Whole value tiles as `[tokens, byte span]`, read in memory order: by token, a warp would ask for scraps."""
    SIZE: tl.constexpr = S.row_bytes * TILE
    SPAN: tl.constexpr = S.byte_span
    COUNT: tl.constexpr = tiles.shape[0]
    offsets = tl.arange(0, SPAN * TILE)[None, :]
    pointers = codes + base * SIZE + (tiles[:, None] * SIZE + offsets)
    flat = tl.load(pointers) if S.row_bytes == SPAN else tl.load(pointers, mask=offsets < SIZE, other=0)
    return tl.reshape(tl.permute(tl.reshape(flat, (COUNT, SPAN, TILE)), (0, 2, 1)), (COUNT * TILE, SPAN))


@triton.jit
def scale_pointers(scales: tl.tensor, base: tl.tensor, tiles: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return scales + base * TILE + (tiles * TILE + slots)
