"""Where one head of one sequence keeps its tokens: `Context` and `Layout`, for a kernel.

Throughout the kernels, `L` holds the facts of a layout, `S` those of its keys or values, and `T` the tiling.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import arguments, layout

TILE = tl.constexpr(layout.TILE)
FIRST_TOKENS = tl.constexpr(layout.FIRST_TOKENS)
RECENT_TOKENS = tl.constexpr(layout.RECENT_TOKENS)
EXACT_TOKENS = tl.constexpr(layout.FIRST_TOKENS + layout.RECENT_TOKENS)
POSITION_LIMIT = tl.constexpr(arguments.POSITION_LIMIT)


class Head(NamedTuple):
    """Pointers are to this head's own part. What a layout lacks has a stand-in that is never read.

    Its positions are slots: the sequence's shift has been taken off, so `length` and `origin` may be negative.
    """

    pages: tl.tensor
    page_stride: tl.tensor
    page_count: tl.tensor
    table: tl.tensor
    entries: tl.tensor
    constants: tl.tensor
    firsts: tl.tensor
    recents: tl.tensor
    first: tl.tensor
    recent_from: tl.tensor
    length: tl.tensor
    origin: tl.tensor


@triton.jit
def open_head(memory: tl.tuple, counts: tl.tuple, sequence: tl.tensor, head: tl.tensor, L: tl.constexpr) -> Head:
    pages, constants, firsts, recents, marks = memory[0]
    page_stride, firsts_stride, table, lengths, lengths_stride, shifts = memory[1]
    page_count, firsts_count, recents_count, entries, length, origin = counts
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + sequence * lengths_stride), 0), POSITION_LIMIT).to(tl.int32)
    if shifts is not None:
        shift = tl.minimum(tl.maximum(tl.load(shifts + sequence), 0), POSITION_LIMIT)
        length, origin = length - shift, origin - shift
    table += sequence.to(tl.int64) * entries
    own_constants = table if constants is None else constants + head * L.constants_width
    if L.is_centred:
        marks += 4 * sequence
        first, recent_from = tl.load(marks), tl.load(marks + 1)
        in_firsts = tl.minimum(tl.maximum(tl.load(marks + 2), 0), firsts_count - 1).to(tl.int64)
        in_recents = tl.minimum(tl.maximum(tl.load(marks + 3), 0), recents_count - 1).to(tl.int64)
        own_firsts = firsts + in_firsts * firsts_stride + head * (FIRST_TOKENS * L.exact_width)
        own_recents = recents + (in_recents * L.heads + head) * (RECENT_TOKENS * L.exact_width)
    else:
        own_firsts, own_recents, first, recent_from = table, table, length, length
    pages += head.to(tl.int64) * L.page_bytes
    return Head(
        pages,
        page_stride + tl.zeros((), tl.int64),
        page_count,
        table,
        entries,
        own_constants,
        own_firsts,
        own_recents,
        first,
        recent_from,
        length,
        origin,
    )


@triton.jit
def load_index(pointers: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """int32, where other loads wait for it. Seeing that, NVIDIA's compiler would give it half of a loop's stages."""
    if L.keys.is_packed:
        PTX: tl.constexpr = "ld.global.b32 $0, [$1];"
        index = tl.inline_asm_elementwise(PTX, "=r,l", [pointers.to(tl.int64)], dtype=tl.int32, is_pure=True, pack=1)
    else:
        index = tl.load(pointers)
    return index


@triton.jit
def find_pages(h: Head, positions: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """The offsets from `h.pages` of the pages of `positions`, and whether they exist. Every offset can be read."""
    page = load_index(h.table + (positions.to(tl.uint32) // L.page_tokens % h.entries.to(tl.uint32)).to(tl.int32), L)
    found = (page >= 0) & (page < h.page_count)
    return tl.where(found, page, 0).to(tl.int64) * h.page_stride, found


@triton.jit
def locate(h: Head, first: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """Pointers to the pages, the slots, and whether the pages exist, for every STEP-th of COUNT positions.

    `first` is a multiple of COUNT.
    """
    steps = tl.arange(0, COUNT // STEP) * STEP
    if L.page_tokens % COUNT == 0:
        offset, found = find_pages(h, first, L)
        slots = steps if L.page_tokens == COUNT else (first // COUNT % (L.page_tokens // COUNT)) * COUNT + steps
        pages, found = tl.broadcast_to(h.pages + offset, steps.shape), steps < tl.where(found, COUNT, 0)
    else:
        offsets, found = find_pages(h, first + steps, L)
        pages, slots = h.pages + offsets, (first + steps) % L.page_tokens
    return pages, slots, found


@triton.jit
def plane_pointers(pages: tl.tensor, slots: tl.tensor, BITS: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """`[tokens, bytes]` pointers to the plane of BITS bits, and which of the bytes exist."""
    BYTES: tl.constexpr = S.padded_width * BITS // 8
    START: tl.constexpr = S.codes_at + TILE * (S.padded_width * (S.bits - S.bits % (2 * BITS)) // 8)
    columns = tl.arange(0, S.span * BITS // 8)[None, :]
    tiles = pages + (START + slots // TILE * (TILE * S.row_bytes))
    if S.is_value:
        pointers = (tiles + slots % TILE)[:, None] + columns * TILE
    else:
        pointers = (tiles + slots % TILE * BYTES)[:, None] + columns
    return pointers, columns < BYTES


@triton.jit
def load_plane(pages: tl.tensor, slots: tl.tensor, BITS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """uint8 `[tokens, bytes]`, of the whole tiles that start at `slots`.

    They are read in memory order: token by token, a warp would ask for scraps of the values.
    """
    BYTES: tl.constexpr = S.padded_width * BITS // 8
    SPAN: tl.constexpr = S.span * BITS // 8
    START: tl.constexpr = S.codes_at + TILE * (S.padded_width * (S.bits - S.bits % (2 * BITS)) // 8)
    TILES: tl.constexpr = slots.shape[0]
    offsets = tl.arange(0, TILE * SPAN)[None, :]
    if S.is_value or BYTES == SPAN:
        exists = offsets < TILE * BYTES
    else:
        offsets, exists = offsets // SPAN * BYTES + offsets % SPAN, offsets % SPAN < BYTES
    pointers = (pages + (START + slots // TILE * (TILE * S.row_bytes)))[:, None] + offsets
    flat = tl.load(pointers) if BYTES == SPAN else tl.load(pointers, mask=exists, other=0)
    if S.is_value:
        flat = tl.permute(tl.reshape(flat, (TILES, SPAN, TILE)), (0, 2, 1))
    return tl.reshape(flat, (TILES * TILE, SPAN))


@triton.jit
def word_pointers(pages: tl.tensor, slots: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (pages + S.words_at).to(tl.pointer_type(tl.int32)) + slots


@triton.jit
def centre_pointers(page: tl.tensor, L: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """To one page's centre `[1, span]`, and to its scale. Several pages `[tokens]` give a line for each."""
    centre = (page + S.centre_at).to(tl.pointer_type(tl.float16 if L.has_half_centres else tl.int8))
    if len(page.shape) > 0:
        centre = centre[:, None]
    return centre + tl.arange(0, S.span)[None, :], (page + S.centre_scale_at).to(tl.pointer_type(tl.float32))


@triton.jit
def load_centre(page: tl.tensor, L: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The codes `[1, span]` and their scale."""
    codes, scale = centre_pointers(page, L, S)
    return tl.load(codes, mask=tl.arange(0, S.span)[None, :] < S.padded_width, other=0), tl.load(scale)


@triton.jit
def is_first(h: Head, positions: tl.tensor) -> tl.tensor:
    return (positions - h.first).to(tl.uint32) < FIRST_TOKENS


@triton.jit
def first_rows(h: Head, positions: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return h.firsts + ((positions - h.first) & (FIRST_TOKENS - 1)) * L.exact_width


@triton.jit
def recent_rows(h: Head, positions: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return h.recents + tl.maximum(positions, 0) % RECENT_TOKENS * L.exact_width


@triton.jit
def load_exact(rows: tl.tensor, is_wanted: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """int16 `[tokens, span]` and their scales `[tokens]`. Both are zero where not wanted."""
    channels = tl.arange(0, S.span)[None, :]
    codes = tl.load(rows[:, None] + (S.exact_at + channels), is_wanted[:, None] & (channels < S.padded_width), 0)
    return codes, tl.load((rows + S.exact_scale_at).to(tl.pointer_type(tl.float32)), is_wanted, 0.0)


@triton.jit
def load_either_exact(
    h: Head, positions: tl.tensor, in_firsts: tl.tensor, in_recents: tl.tensor, L: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """`load_exact` for positions of which none is wanted from both places."""
    # As numbers: on AMD, Triton 3.6 cannot choose between pointers into two tensors.
    addresses = tl.where(in_firsts, first_rows(h, positions, L).to(tl.int64), recent_rows(h, positions, L).to(tl.int64))
    rows = tl.multiple_of(addresses.to(tl.pointer_type(tl.int16)), 16)
    return load_exact(rows, in_firsts | in_recents, S)


@triton.jit
def state_rows(states: tl.tuple, sequence: tl.tensor, heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Pointers to rows of a tensor `[batch, heads, tokens, width]` that comes with its first three strides."""
    strides = states[1]
    start = states[0] + sequence.to(tl.int64) * strides[0]
    return start + (heads.to(tl.int64) * strides[1] + tokens.to(tl.int64) * strides[2])


@triton.jit
def load_rows(rows: tl.tensor, is_wanted: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """float32 `[tokens, span]`, zero past the width and where not wanted."""
    channels = tl.arange(0, S.span)[None, :]
    return tl.load(rows[:, None] + channels, is_wanted[:, None] & (channels < S.width), 0.0).to(tl.float32)
