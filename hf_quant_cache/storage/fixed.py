"""Sequences that take all their pages at once, for `torch.compile` and CUDA graphs."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .. import ops
from ..ops import Exact, Store
from ..ops.arguments import Pair
from .pool import NO_PAGE, BlockTable
from .sequences import CROP_ROOM, PAGE_TOKENS, Sequences


class FixedSequences(Sequences):
    """No tensor moves while the batch keeps its size, and a step needs no bookkeeping on the host.

    So every page that a step could write is private beforehand. Under a window, the block table is a ring that wraps.
    """

    counter: Tensor  # int64 [], the length as a graph sees it. Past the limit, steps count and write nothing.

    def __init__(self, source: Sequences, limit: int) -> None:
        """A copy of `source` with room for `limit` tokens. A compiler can trace this."""
        with torch.inference_mode(False):
            super().__init__(source.store, source.batch, source.window)
            self.limit, self.has_run_in_graph = limit, False
            self.counter = self.table.tensor.new_zeros((), dtype=torch.int64)
            self._allocate_pages()
        self.copy_from(source)

    def copy_from(self, source: Sequences) -> None:
        """Take the tokens of as many sequences of the same layout."""
        batch, entries = self.table.tensor.shape
        device = self.counter.device
        self.table.tensor.copy_(torch.arange(batch * entries, device=device).view(batch, entries))
        self.table = BlockTable(self.table.tensor)
        self.firsts, self.recent_from, self.length = source.firsts, source.recent_from, source.length
        self.oldest = source.oldest
        self.counter.fill_(source.length)
        if source.exact is not None:
            self._set_exact(source.exact)
        stop = -(-source.length // PAGE_TOKENS)
        if source.length > source.oldest:
            pages = torch.arange(max(source.oldest // PAGE_TOKENS, stop - entries), stop, device=device)
            held = source.store.pages[source.table.tensor[:, pages % source.table.tensor.shape[1]]]
            self.store.pages.view(batch, entries, *held.shape[2:])[:, pages % entries] = held
        self.advance(0)

    def is_like(self, other: Sequences) -> bool:
        ours, theirs = self.store, other.store
        return ours.layout is theirs.layout and ours.pages.device == theirs.pages.device and self.batch == other.batch

    def catch_up(self) -> None:
        """Learn how far graphs have come."""
        if self.has_run_in_graph:
            self.length = int(self.counter)
            self.firsts = self.firsts if self.exact is None else self.exact.marks[:, 0].tolist()
            self.advance(0)

    def is_ready_for(self, tokens: int) -> bool:
        return not self.has_run_in_graph and self.length + tokens <= self.limit

    def reserve(self, tokens: int, keep_from: int | None = None) -> None:
        """It has all its pages."""

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self.oldest = max(self.oldest, (-(-self.length // PAGE_TOKENS) - self.table.tensor.shape[1]) * PAGE_TOKENS)

    def crop(self, length: int) -> None:
        super().crop(length)
        self.counter.fill_(length)

    @torch.inference_mode(False)
    def fork(self) -> Self:
        """Sharing the pool would make it grow, and so move under a captured graph."""
        return copy.deepcopy(self)

    def _take_rows(self, rows: Sequence[int]) -> None:
        entries, old_pages = self.table.entries[list(rows)], self.store.pages
        if not self.wraps or not self.length:
            entries[:, -(-self.length // PAGE_TOKENS) :] = NO_PAGE  # Nothing in them is worth a copy.
        if len(entries) != len(self.table.entries):
            held = torch.tensor(entries.clip(min=0).ravel(), device=old_pages.device)
            self._allocate_pages()
            torch.index_select(old_pages, 0, held, out=self.store.pages)
        else:
            writable = slice(0 if self.wraps else self.length // PAGE_TOKENS, None)
            entries = self.pool.make_private(entries, writable, [], entries)
            self.table.tensor.copy_(torch.from_numpy(entries))
            self.table.entries = entries

    def _set_exact(self, exact: Exact) -> None:
        assert self.exact is not None
        if exact.marks.shape != self.exact.marks.shape:
            with torch.inference_mode(False):
                self.exact = Exact(*(torch.empty_like(tensor) for tensor in exact))
        for old, new in zip(self.exact, exact, strict=True):
            old.copy_(new)

    def _allocate_pages(self) -> None:
        entries = -(-self.limit // self.store.layout.page_tokens)
        if self.window is not None:
            entries = min(entries, -(-(self.window + CROP_ROOM) // PAGE_TOKENS) + 1)
        self.wraps = entries * self.store.layout.page_tokens < self.limit
        self.pool.store = self.store._replace(pages=self.pool.allocate(self.batch * entries))
        with torch.inference_mode(False):
            in_order = torch.arange(self.batch * entries, dtype=torch.int32, device=self.counter.device)
            self.table = BlockTable(in_order.view(self.batch, entries))


def round_trip(like: Store, keys: Tensor, values: Tensor) -> Pair:
    """The states, as they would read from pages like those of `like`."""
    batch, _, tokens, _ = keys.shape
    scratch = FixedSequences(Sequences(like, batch, None), max(tokens, 1))
    context = scratch.context(tokens, tokens, 0, tokens)
    ops.write(scratch.store, context, keys, values)
    return ops.read(scratch.store, context)
