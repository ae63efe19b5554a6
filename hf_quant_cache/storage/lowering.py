"""Rewrites one layer's pages in fewer bits. Each page is rewritten once, however many sequences share it."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .. import formats, ops
from ..ops import Context, Exact, Store
from ..ops.allocation import empty_exact, empty_pages, moved
from ..ops.arguments import Pair
from ..ops.backends import choose_backend
from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS, Layout, SideFormat, layout_of
from ..ops.tokens import exact_of
from .exact import ExactTokens
from .policy import PAGE_TOKENS
from .sequences import Sequences
from .table import NO_PAGE

_FLOAT_BYTES = 2 * 2**20  # At a time, of keys and values on their way.


@cache
def lowered(layout: Layout, bits: int | None) -> Layout:
    """With dynamic integers of at most so many bits. Sides that have fewer keep theirs, and balancing stays."""
    if bits is None or all(side.code_type.bits <= bits for side in layout.sides):
        return layout
    sides = [
        SideFormat(
            formats.LAYER_TYPES[f"int{min(bits, side.code_type.bits)}"],
            side.width,
            side.rotation if layout.centre_dtype else formats.rotation_size(side.width),
            is_dynamic=True,
            is_balanced=side.is_balanced,
        )
        for side in layout.sides
    ]
    return layout_of(sides[0], sides[1], layout.heads, layout.page_tokens, layout.dtype, torch.int8)


def empty_lowered(like: Store, bits: int | None, pages: int = 0) -> Store:
    if (layout := lowered(like.layout, bits)) is like.layout:
        return like
    constants, device = like.constants if layout.keys.is_balanced else None, like.pages.device
    return Store(layout, empty_pages(layout, pages, device), constants, choose_backend(device))


@torch.inference_mode(False)
@torch.no_grad()
def lower(holders: Sequence[Sequences], layer: int, bits: int) -> None:
    """`holders` are all the sequences that have this layer in one pool. If memory runs out, nothing has changed."""
    pool, device = holders[0].pool, holders[0].device
    for sequences in holders:
        sequences.catch_up()
        sequences.before_rewriting(layer)
    with pool.lock:
        home, old = pool.stores[layer].pages.device, moved(pool.stores[layer], device)
        new = empty_lowered(old, bits, pool.capacity)
        filled, firsts = _contents(holders, layer, pool.capacity)
        per_page = PAGE_TOKENS * old.layout.heads * sum(side.width for side in old.layout.sides) * 4
        for count in np.unique(filled[filled > 0]).tolist():
            alike = np.flatnonzero(filled == count)
            for pages in np.array_split(alike, -(-len(alike) * per_page // _FLOAT_BYTES)):
                _rewrite(old, new, pages, count, firsts[pages])
        rows = [_exact_rows(sequences, layer, old, new) for sequences in holders]
        pool.stores[layer] = moved(new, home, keep_backend=True)
        for sequences, exact in zip(holders, rows, strict=True):
            sequences.exact.put(layer, exact._replace(firsts=exact.firsts.to(home), recents=exact.recents.to(home)))


def _contents(holders: Sequence[Sequences], layer: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """For each page, how many of its slots are filled, and the slot from which its sequence's first tokens lie."""
    filled, firsts = np.zeros(capacity, np.int64), np.full(capacity, -FIRST_TOKENS, np.int64)
    for sequences in holders:
        length = sequences.length_of(layer)
        entries, first = sequences.held_pages(length, min(sequences.oldest, sequences.oldest_before_step))
        starts, is_held = (first + np.arange(entries.shape[1])) * PAGE_TOKENS, entries != NO_PAGE
        for target, slots in ((filled, sequences.slots(length)), (firsts, sequences.exact.firsts)):
            offsets = np.minimum(np.array(slots)[:, None] - starts, PAGE_TOKENS)
            np.maximum.at(target, entries[is_held], offsets[is_held])
    return filled, firsts


def _rewrite(old: Store, new: Store, pages: np.ndarray, count: int, firsts: np.ndarray) -> None:
    """Each page passes for a sequence of its own, so that the kernels do the work."""
    if not len(pages):
        return
    device, batch = old.pages.device, len(pages)
    table = torch.tensor(pages[:, None], dtype=torch.int32, device=device)
    context = Context(table, count, count, 0, count)
    none_exact = ExactTokens([-FIRST_TOKENS] * batch, [count] * batch, device).marks
    states = ops.read(old, context._replace(exact=empty_exact(old.layout, none_exact)))
    marks = ExactTokens(firsts.tolist(), [0] * batch, device).marks
    ops.write(new, context._replace(exact=empty_exact(new.layout, marks)), *states)


def _exact_rows(sequences: Sequences, layer: int, old: Store, new: Store) -> Exact:
    rows, before = empty_exact(new.layout, sequences.exact.marks), sequences.exact.layers[layer]
    assert rows is not None
    if before is not None:
        for target, source in zip(rows[:2], before[:2], strict=True):
            for new_side, old_side in zip(new.layout.sides, old.layout.sides, strict=True):
                (codes, scales), (old_codes, old_scales) = exact_of(target, new_side), exact_of(source, old_side)
                codes[..., : new_side.width] = old_codes[..., : new_side.width]
                scales.copy_(old_scales)
        return rows
    # Static scales and fp8 keep none, so their codes are the best there is.
    recents = [slots - RECENT_TOKENS for slots in sequences.slots(sequences.length_of(layer))]
    for starts, count in ((sequences.exact.firsts, FIRST_TOKENS), (recents, RECENT_TOKENS)):
        context = from_slots(sequences, starts, count)
        no_pages = torch.full_like(context.block_table, NO_PAGE)
        ops.write(new, context._replace(block_table=no_pages, exact=rows), *read_finite(old, context))
    return rows


def from_slots(sequences: Sequences, starts: Sequence[int], count: int) -> Context:
    """So many tokens of each sequence, from a slot of its own."""
    origin = max(0, *starts)
    shifts: Tensor = torch.tensor([origin - start for start in starts], dtype=torch.int32, device=sequences.device)
    return Context(sequences.table.tensor, origin + count, count, origin, count, shifts=shifts)


def read_finite(store: Store, context: Context) -> Pair:
    """Slots past a sequence's end may hold any bytes."""
    keys, values = ops.read(store, context)
    return keys.nan_to_num_(0, 0, 0), values.nan_to_num_(0, 0, 0)
