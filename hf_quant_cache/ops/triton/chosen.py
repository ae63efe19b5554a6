"""Attention that may see only a list of columns. Its blocks are stretches of that list, not of the context."""

import triton
import triton.language as tl

from .addressing import FIRST_TOKENS, Head, find_pages, is_first
from .softmax import Rows

_SEARCHED_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _positions(h: Head, rows: Rows, first: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Of COUNT entries, and whether each is in view. Those that are not get position 0."""
    entries = first + tl.arange(0, COUNT)
    columns = tl.load(rows.chosen + entries, entries < rows.chosen_count, -1)
    is_seen = (columns >= rows.start - h.origin) & (columns < rows.stop - h.origin)
    return tl.where(is_seen, columns + h.origin, 0), is_seen


@triton.jit
def chosen_block(h: Head, rows: Rows, first: tl.tensor, BLOCK: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """The positions, pointers to the pages, the slots, and which tokens are read from their codes. All `[tokens]`."""
    positions, is_live = _positions(h, rows, first, BLOCK)
    offsets, found = find_pages(h, positions, L)
    is_live &= found & (positions < rows.exact_from)
    if L.is_centred:
        is_live &= ~is_first(h, positions)
    return positions, h.pages + offsets, positions % L.page_tokens, is_live


@triton.jit
def chosen_exact_tokens(h: Head, rows: Rows) -> tl.tensor:
    """A bit for each exact token that is chosen: the firsts, then the recents from `rows.exact_from`."""
    bits = tl.zeros((_SEARCHED_AT_ONCE,), tl.int32)
    for first in tl.range(0, rows.chosen_count, _SEARCHED_AT_ONCE, num_stages=1):
        positions, is_seen = _positions(h, rows, first, _SEARCHED_AT_ONCE)
        is_recent = positions >= rows.exact_from
        index = tl.where(is_recent, positions - rows.exact_from + FIRST_TOKENS, positions - h.first)
        bits |= tl.where(is_seen & (is_recent | is_first(h, positions)), 1 << (index & 31), 0)
    return tl.sum(bits)  # The columns are distinct.
