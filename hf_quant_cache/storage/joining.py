"""New sequences from the rows of others: a fork, a stack of forks, or some layers that go their own way."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from ..ops.allocation import moved
from .exact import ExactTokens
from .fixed import FixedSequences
from .sequences import HOST, Sequences
from .table import NO_PAGE, BlockTable


def joined(sources: Sequence[Sequences], layers: Sequence[int], device: torch.device | None = None) -> Sequences:
    """The rows of all `sources` in these layers, with the shorter ones shifted to end with the longest.

    They name the same pages wherever the pool is the same. With a `device` they get a pool of their own there.
    """
    first, lengths = sources[0], [source.length_of(layers[0]) for source in sources]
    length, is_shared = max(lengths), device is None and not isinstance(first, FixedSequences)
    shifts = [shift + length - own for source, own in zip(sources, lengths, strict=True) for shift in source.shifts]
    result = Sequences(first.policy, shifts, first.device if device is None else device)
    result.length, result.recorded_from, result.is_offloaded = length, first.recorded_from, first.is_offloaded
    result.evicted = first.evicted
    home = HOST if first.is_offloaded else result.device
    result.exact = ExactTokens.joined([source.exact for source in sources], layers, result.device, home)
    if is_shared:
        result.pool = first.pool
    else:
        for layer in layers:
            store = first.pool.stores[layer]
            store = moved(store._replace(pages=store.pages[:0]), result.device)
            result.pool.add_layer(layer, moved(store, home, keep_backend=True))

    parts = []
    try:
        for source, own in zip(sources, lengths, strict=True):
            oldest = source.oldest if own == source.length else source.oldest_before_step
            result.oldest = max(result.oldest, oldest and oldest + length - own)
            parts.append(_borrowed(source, own, oldest, result))
        with result.pool.lock:
            start = min(part.first or 0 for part in parts)
            stop = max((part.first or 0) + part.entries.shape[1] for part in parts)
            result.pool.assign(result.table, np.concatenate([part.between(start, stop) for part in parts]), start)
            result.table.upload()
            if is_shared:
                result.share()
    finally:
        with result.pool.lock:
            for part in parts:
                result.pool.release(part)
    return result


def _borrowed(source: Sequences, length: int, oldest: int, target: Sequences) -> BlockTable:
    """A table in the target's pool for the source's tokens. The pages of another pool are copied."""
    pool, part = target.pool, BlockTable(target.table.tensor[:0])
    with ExitStack() as locks:
        for each in sorted({pool, source.pool}, key=id):
            locks.enter_context(each.lock)
        entries, first = source.held_pages(length, oldest)
        if source.pool is pool:
            source.share()
        else:
            pages, places = np.unique(entries[entries != NO_PAGE], return_inverse=True)
            pool.fit(len(pages))
            copies = pool.free_pages(len(pages))
            pool.copy(pages, copies, source.pool)
            entries[entries != NO_PAGE] = copies[places]
        pool.assign(part, entries, first)
    return part
