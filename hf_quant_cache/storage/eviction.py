"""Frees pages by dropping tokens. A sequence keeps its first page of real tokens and its newest ones.

The tokens that stay keep their positions. The first page moves up to lie just before them, as the mask sees it.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from .. import ops
from ..ops.layout import RECENT_TOKENS
from .exact import ExactTokens
from .lowering import from_slots, read_finite
from .policy import PAGE_TOKENS
from .pool import Pool
from .sequences import Sequences
from .table import NO_PAGE


def most_evictable(sequences: Sequences) -> int:
    """In pages. The last whole one stays, so the recent tokens do."""
    is_plain = sequences.policy.is_evictable and not sequences.waiting and set(sequences.shifts) == {sequences.evicted}
    return max((sequences.length - sequences.evicted) // PAGE_TOKENS - 2, 0) * is_plain


def pages_freed(evictions: Mapping[Sequences, int]) -> Counter[Pool]:
    """By evicting so many from each. What a fork still names is not freed."""
    references, freed = {each.pool: each.pool.references.copy() for each in evictions}, Counter[Pool]()
    for sequences, count in evictions.items():
        before, after = sequences.table.entries, _entries_after(sequences, count)
        np.subtract.at(references[sequences.pool], before[before != NO_PAGE], 1)
        np.add.at(references[sequences.pool], after[after != NO_PAGE], 1)
        freed[sequences.pool] -= int(np.count_nonzero(after[:, 0] == NO_PAGE))
    freed.update(
        {pool: int(np.count_nonzero(pool.references) - np.count_nonzero(left)) for pool, left in references.items()}
    )
    return freed


@torch.inference_mode(False)
@torch.no_grad()
def evict(sequences: Sequences, count: int) -> None:
    sequences.before_change()
    exact, tokens, pool = sequences.exact, count * PAGE_TOKENS, sequences.pool
    entries = _entries_after(sequences, count)
    # After padding, the first real tokens lie across two pages. They are rounded once more, into one.
    is_repacked, first_tokens = entries[:, 0] == NO_PAGE, {}
    none_recent = ExactTokens(exact.firsts, [sequences.length] * sequences.batch, sequences.device).marks
    for layer in sequences.layers if is_repacked.any() else ():
        with sequences.opened(layer) as (store, rows):
            context = from_slots(sequences, exact.firsts, PAGE_TOKENS)
            first_tokens[layer] = read_finite(store, context._replace(exact=rows and rows._replace(marks=none_recent)))
    with pool.lock:
        pool.assign(sequences.table, entries, 0)
        pool.fit(int(is_repacked.sum()))
        entries = sequences.table.entries.copy()
        entries[is_repacked, 0] = pool.free_pages(int(is_repacked.sum()))
        pool.assign(sequences.table, entries, 0)
        sequences.table.upload()
    exact.mark([max(first - tokens, 0) for first in exact.firsts], [max(at - tokens, 0) for at in exact.recent_from])
    for layer, rows in exact.layers.items():
        if rows is not None:
            rows.recents.copy_(rows.recents.roll(-tokens % RECENT_TOKENS, 2))
        if layer in first_tokens:
            _write_first_page(sequences, layer, first_tokens[layer], np.where(is_repacked, entries[:, 0], NO_PAGE))
    sequences.evicted = sequences.oldest = sequences.evicted + tokens
    sequences.shift([sequences.evicted] * sequences.batch)


def _entries_after(sequences: Sequences, count: int) -> np.ndarray:
    """Without a first page where one has to be made."""
    entries = sequences.table.between(0, sequences.table.entries.shape[1])
    kept = entries[:, count:].copy()
    for row, first in enumerate(sequences.exact.firsts):
        if first < count * PAGE_TOKENS:  # Otherwise only padding goes.
            kept[row, 0] = NO_PAGE if first % PAGE_TOKENS else entries[row, first // PAGE_TOKENS]
    return kept


def _write_first_page(sequences: Sequences, layer: int, states: ops.arguments.Pair, pages: np.ndarray) -> None:
    table = torch.tensor(pages[:, None], dtype=torch.int32, device=sequences.device)
    with sequences.opened(layer, writes=True) as (store, rows):
        scratch = rows and rows._replace(firsts=rows.firsts.clone(), recents=rows.recents.clone())
        marks = scratch and scratch._replace(marks=scratch.marks.index_fill(1, table.new_ones(1).long(), 0))
        ops.write(store, ops.Context(table, PAGE_TOKENS, PAGE_TOKENS, 0, PAGE_TOKENS, marks), *states)
