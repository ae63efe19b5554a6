"""One layer's pages, and who refers to them.

A page's reference count is the number of entries that name it in the block tables that are alive. It is counted when
it is needed rather than kept, so no page can leak or be freed twice.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ..ops import Store
from ..ops.allocation import empty_pages

NO_PAGE = -1


class BlockTable:
    """Which page holds each sequence's `first`-th and later ones. A change makes a new table: readers keep the old."""

    def __init__(self, tensor: Tensor, first: int = 0) -> None:
        self.tensor, self.first = tensor, first  # As `Context.block_table` wants it: a ring.

    @cached_property
    def entries(self) -> np.ndarray:
        """int32 `[batch, pages]`, on the host and in order."""
        return np.roll(self.tensor.cpu().numpy(), -self.first, 1)

    def fill(self, entries: np.ndarray, device: torch.device) -> "BlockTable":
        ring = np.roll(entries, self.first, 1) if self.first else entries
        self.entries, self.tensor = (
            entries,
            torch.tensor(ring, dtype=torch.int32, device="cpu").to(device, non_blocking=True),
        )
        return self


class Pool:
    """It grows and shrinks with the pages in use. Forks share one, and take `lock` to change it."""

    holders = 0

    def __init__(self, store: Store) -> None:
        self.store = store

    def __getstate__(self) -> dict[str, Any]:
        return {"store": self.store}  # Those who are copied with it sign up again.

    @cached_property
    def lock(self) -> threading.Lock:
        return threading.Lock()

    @cached_property
    def tables(self) -> WeakSet[BlockTable]:
        return WeakSet()

    def new_table(self, entries: np.ndarray, first: int) -> BlockTable:
        table = BlockTable(self.store.pages, first).fill(entries, self.store.pages.device)
        self.tables.add(table)
        return table

    def references(self, tables: Iterable[np.ndarray]) -> np.ndarray:
        """For each page, how many of the entries name it."""
        entries = np.concatenate([np.empty(0, np.int32), *(table.ravel() for table in tables)])
        return np.bincount(entries[entries != NO_PAGE], minlength=len(self.store.pages))

    def make_private(
        self, entries: np.ndarray, columns: slice, others: list[np.ndarray], kept: np.ndarray
    ) -> np.ndarray:
        """`entries`, where each of the `columns` names a page that nobody else does: a new one, or a copy.

        `others` are the entries of everyone else. The pages in `kept` are not handed out.
        """
        is_wanted = self.lacks_own_page(entries, columns, others)
        sources = entries[:, columns][is_wanted]
        targets = np.flatnonzero(self.references([entries, kept, *others]) == 0)[: len(sources)]
        if (is_copied := sources != NO_PAGE).any():
            pages = self.store.pages
            source, target = torch.tensor(np.stack([sources, targets])[:, is_copied], device=pages.device)
            pages.index_copy_(0, target, pages.index_select(0, source))
        entries = entries.copy()
        entries[:, columns][is_wanted] = targets
        return entries

    def lacks_own_page(self, entries: np.ndarray, columns: slice, others: list[np.ndarray]) -> np.ndarray:
        """bool `[batch, columns]`. Of rows that share a page with each other alone, the first keeps it."""
        pages = entries[:, columns]
        if pages.max(initial=NO_PAGE) == NO_PAGE:  # As for each new page in decoding.
            return pages == NO_PAGE
        is_first = np.zeros(pages.size, bool)
        is_first[np.unique(pages, return_index=True)[1]] = True
        is_shared = np.append(self.references(others) > 0, True)  # The last one answers for NO_PAGE.
        return is_shared[pages] | ~is_first.reshape(pages.shape)

    def fit(self, more: int = 0) -> None:
        """Have room for `more` pages and little else. This may move and renumber all pages; on failure it does not."""
        tables = list(self.tables)
        used = np.flatnonzero(self.references(table.entries for table in tables))
        old, needed = self.store.pages, len(used) + more
        # Doubling would erase the saving; a sixteenth still copies each token only 16 times on average.
        if needed <= len(old) <= needed + needed * 3 // 32:
            return
        pages = self.allocate(needed + needed // 16)
        torch.index_select(old, 0, torch.tensor(used, device=old.device), out=pages[: len(used)])
        numbers = np.full(len(old) + 1, NO_PAGE, np.int32)
        numbers[used] = np.arange(len(used))
        renumbered = [vars(BlockTable(old, table.first).fill(numbers[table.entries], old.device)) for table in tables]
        self.store = self.store._replace(pages=pages)
        for table, fields in zip(tables, renumbered, strict=True):
            vars(table).update(fields)

    def shrink(self) -> None:
        with suppress(torch.OutOfMemoryError):  # The copy needs room too. Without it, the spare pages stay.
            self.fit()

    def allocate(self, count: int) -> Tensor:
        layout, device = self.store.layout, self.store.pages.device
        try:
            with torch.inference_mode(False):  # The cache may be used outside of it later.
                return empty_pages(layout, count, device)
        except RuntimeError as error:  # On a CPU it has no class of its own.
            size = count * layout.heads * layout.page_bytes / 2**20
            raise torch.OutOfMemoryError(
                f"There is no memory on {device} for {size:,.0f} MiB of the KV cache's pages. "
                "Use fewer bits, a shorter context or a smaller batch."
            ) from error
