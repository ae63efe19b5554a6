"""The pages of all layers of one kind. A page's number means the same tokens in each of them."""

import threading
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops import Store
from ..ops.allocation import empty_pages
from .table import NO_PAGE, BlockTable


class Pool:
    """It grows and shrinks with the pages in use. Forks share one, so hold `lock` to use or change it.

    Each layer's `Store` names the format of its pages. Nothing else remembers that, so it can be changed in use.
    """

    most: int | None = None  # Under a budget, how far spare pages may go.

    def __init__(self) -> None:
        self.stores: dict[int, Store] = {}
        self.capacity = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"stores": self.stores, "capacity": self.capacity}  # The tables that are copied with it sign up again.

    # These are made late, so that a compiler can trace the constructor.

    @cached_property
    def lock(self) -> threading.Lock:
        return threading.Lock()

    @cached_property
    def references(self) -> np.ndarray:
        """For each page, how many entries of the `tables` name it."""
        return np.zeros(self.capacity, np.int32)

    @cached_property
    def tables(self) -> set[BlockTable]:
        return set()

    @cached_property
    def _abandoned(self) -> list[BlockTable]:
        return []

    def add_layer(self, layer: int, like: Store) -> None:
        self.stores[layer] = like._replace(pages=_allocate(like, self.capacity))

    # The books.

    def assign(self, table: BlockTable, entries: np.ndarray, first: int) -> None:
        """The table names these pages, in order from its `first`, and no others."""
        self.release(table)
        table.set(entries, first)
        self.retain(table)

    def retain(self, table: BlockTable) -> None:
        self.tables.add(table)
        np.add.at(self.references, table.entries[table.entries != NO_PAGE], np.int32(1))

    def release(self, table: BlockTable) -> None:
        if table in self.tables:
            self.tables.remove(table)
            np.subtract.at(self.references, table.entries[table.entries != NO_PAGE], np.int32(1))

    def abandon(self, table: BlockTable) -> None:
        """For a cache that was dropped. That can happen anywhere, so a pool in use sees to it at its next change."""
        self._abandoned.append(table)
        if self.lock.acquire(blocking=False):
            try:
                self.fit()
            finally:
                self.lock.release()

    def pages_in_use(self) -> int:
        while self._abandoned:
            self.release(self._abandoned.pop())
        return int(np.count_nonzero(self.references))

    def free_pages(self, count: int) -> np.ndarray:
        """After `fit(count)`."""
        return np.flatnonzero(self.references == 0)[:count].astype(np.int32)

    # The bytes.

    def fit(self, more: int = 0, grows: bool = True) -> None:
        """Have room for `more` pages and little else. This may renumber pages. If memory runs out, none has changed."""
        needed = self.pages_in_use() + more
        # Doubling would erase the saving; a sixteenth still copies each token only 16 times on average.
        most = max(2 * needed if self.most is None else self.most, needed)
        capacity = min(needed + needed // 16, most)
        if needed > self.capacity and grows:
            self._resize(capacity)
            self.references, self.capacity = np.pad(self.references, (0, capacity - self.capacity)), capacity
        elif self.capacity > min(needed + needed * 3 // 32, most) and self.tables:
            with suppress(torch.OutOfMemoryError):  # The copies need room too. Without it, the spare pages stay.
                self._pack(capacity)
                self._resize(capacity)

    def copy(self, sources: np.ndarray, targets: np.ndarray, origin: "Pool | None" = None) -> None:
        """In every layer, from these pages or from those of `origin`."""
        if not len(sources):
            return
        indices = _Indices(np.stack([sources, targets]))
        for layer, store in self.stores.items():
            old, new = (store if origin is None else origin.stores[layer]).pages, store.pages
            new.index_copy_(0, indices[new.device][1], old.index_select(0, indices[old.device][0]).to(new.device))

    def _pack(self, capacity: int) -> None:
        """Move the pages past `capacity` into the gaps before it."""
        sources = capacity + np.flatnonzero(self.references[capacity:])
        targets = self.free_pages(len(sources))
        self.copy(sources, targets)
        numbers = np.append(np.arange(self.capacity, dtype=np.int32), np.int32(NO_PAGE))
        numbers[sources], self.references[targets] = targets, self.references[sources]
        for table in self.tables if len(sources) else ():
            if table.entries.max(initial=NO_PAGE) >= capacity:
                table.entries = numbers[table.entries]
                table.upload(in_place=True)  # A step in another thread may have planned with it.
        self.references, self.capacity = self.references[:capacity].copy(), capacity

    def _resize(self, capacity: int) -> None:
        """One layer at a time, so that only one is held twice."""
        kept = min(capacity, self.capacity)
        for layer, store in self.stores.items():
            pages = _allocate(store, capacity)
            pages[:kept] = store.pages[:kept]
            self.stores[layer] = store._replace(pages=pages)


class _Indices(dict[torch.device, Tensor]):
    """One upload for all the layers on a device."""

    def __init__(self, numbers: np.ndarray) -> None:
        self._numbers = torch.from_numpy(numbers.astype(np.int64))

    def __missing__(self, device: torch.device) -> Tensor:
        return self.setdefault(device, self._numbers.to(device, non_blocking=True))


def _allocate(like: Store, count: int) -> Tensor:
    layout, device = like.layout, like.pages.device
    try:
        with torch.inference_mode(False):  # The cache may be used outside of it later.
            return empty_pages(layout, count, device)
    except RuntimeError as error:  # On a CPU it has no class of its own.
        size = count * layout.heads * layout.page_bytes / 2**20
        raise torch.OutOfMemoryError(
            f"There is no memory on {device} for {size:,.0f} MiB of the KV cache's pages. "
            "Use fewer bits, a shorter context or a smaller batch."
        ) from error
