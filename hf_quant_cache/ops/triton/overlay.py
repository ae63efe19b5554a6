"""`Overlay`, for a kernel."""

import triton
import triton.language as tl

from .. import store

FIRST_TOKENS = tl.constexpr(store.FIRST_TOKENS)
RECENT_TOKENS = tl.constexpr(store.RECENT_TOKENS)
CENTRE_ROW = tl.constexpr(store.CENTRE_ROW)


@triton.jit
def row_pointers(overlay: tl.tensor, index: tl.tensor, rows: tl.tensor, L: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`[rows, span]`, on one side of head `index` of all `[pages, heads]`."""
    STRIDE: tl.constexpr = L.keys.padded_width + L.values.padded_width
    overlay += index.to(tl.int64) * ((CENTRE_ROW + 1) * STRIDE) + (L.keys.padded_width if S.is_value else 0)
    return overlay + (rows[:, None] * STRIDE + tl.arange(0, S.span)[None, :])


@triton.jit
def load_rows(
    overlay: tl.tensor, index: tl.tensor, rows: tl.tensor, is_wanted: tl.tensor, L: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    is_wanted = is_wanted[:, None] & (tl.arange(0, S.span)[None, :] < S.padded_width)
    return tl.load(row_pointers(overlay, index, rows, L, S), mask=is_wanted, other=0.0)


@triton.jit
def load_centre(overlay: tl.tensor, index: tl.tensor, L: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """float32 `[1, span]`."""
    row = tl.full((1,), CENTRE_ROW, tl.int32)
    return load_rows(overlay, index, row, row == CENTRE_ROW, L, S).to(tl.float32)


@triton.jit
def is_first(positions: tl.tensor, first: tl.tensor) -> tl.tensor:
    return (positions - first).to(tl.uint32) < FIRST_TOKENS


@triton.jit
def recent_rows(positions: tl.tensor) -> tl.tensor:
    return positions % RECENT_TOKENS + FIRST_TOKENS


@triton.jit
def positions_of(rows: tl.tensor, first: tl.tensor, recent_from: tl.tensor) -> tl.tensor:
    """The position that each row holds unless it is past the end, or -1. None comes twice."""
    early = tl.where(first + rows < recent_from, first + rows, -1)
    recent = recent_from + (rows - FIRST_TOKENS + RECENT_TOKENS - recent_from % RECENT_TOKENS) % RECENT_TOKENS
    return tl.where(rows < FIRST_TOKENS, early, tl.where(rows < CENTRE_ROW, recent, -1))
