"""A batch of sequences of one length, in one layer's pages."""

import contextlib
import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..ops import Context, Exact, Store
from ..ops.allocation import empty_exact, moved
from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS, TILE
from .pool import NO_PAGE, BlockTable, Pool

PAGE_TOKENS = 64
SHORT_STEP = TILE  # Up to this many tokens are stored first and then read, as in decoding.
CROP_ROOM = 96  # How far a sliding layer can be rolled back at least.
_UNSHARED = contextlib.nullcontext()


def window_start(length: int, window: int | None) -> int:
    """The first position that a step after `length` tokens can see."""
    return 0 if window is None else max(length - window + 1, 0)


class Sequences:
    """They take pages as they grow, and give them back as they are cropped or their `window` moves on."""

    counter: Tensor | None = None  # These two are for `FixedSequences`.
    wraps = False

    def __init__(self, store: Store, batch: int, window: int | None, start: int = 0) -> None:
        """Empty ones, whose first token will have the position `start`."""
        device = store.pages.device
        self.pool, self.window = Pool(store), window
        self.pool.holders = 1
        self.table = BlockTable(torch.full((batch, 1), NO_PAGE, dtype=torch.int32, device=device), start // PAGE_TOKENS)
        self.length = self.oldest = start  # Positions before `oldest` have been forgotten.
        self.firsts, self.recent_from = [start] * batch, start  # See `Exact`.
        with torch.inference_mode(False):
            self.exact = empty_exact(store.layout, self._marks(device))
        self._writable_until = 0  # The pages up to this position exist, and nobody else has them.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state
        self.pool.holders += 1
        self.pool.tables.add(self.table)

    def __del__(self) -> None:
        """A fork gives its pages back at once, unless the pool is in use just now."""
        pool = self.__dict__.pop("pool", None)
        if pool is None or pool.holders < 2:
            return
        del self.table
        if pool.lock.acquire(blocking=False):
            pool.shrink()
            pool.lock.release()
        pool.holders -= 1

    @property
    def batch(self) -> int:
        return len(self.firsts)

    @property
    def store(self) -> Store:
        return self.pool.store

    @property
    def is_shared(self) -> bool:
        return self.pool.holders > 1

    def locked(self) -> AbstractContextManager[Any]:
        """Hold this to use `store` with `table`, or to change anything: a fork in another thread may move the pages."""
        return self.pool.lock if self.pool.holders > 1 else _UNSHARED

    def context(self, length: int | Tensor, window: int, origin: int, columns: int) -> Context:
        return Context(self.table.tensor, length, window, origin, columns, self.exact)

    def context_from(self, origin: int) -> Context:
        return self.context(self.length, self.length - origin, origin, self.length - origin)

    # A step: `reserve`, then `advance`, then a write.

    def is_ready_for(self, tokens: int) -> bool:
        """Whether a step of so many needs no `reserve`."""
        return self.length + tokens <= self._writable_until

    def reserve(self, tokens: int, keep_from: int | None = None) -> None:
        """Take the pages for `tokens` more. Those that the window has left go, unless they come after `keep_from`.

        If memory runs out, nothing has changed.
        """
        if self.is_ready_for(tokens):
            return
        start, end = self.length, self.length + tokens
        needed_now, needed_after = (
            max(min(window_start(length, self.window), end if keep_from is None else keep_from) - CROP_ROOM, 0)
            for length in (start, end)
        )
        first, stop = max(needed_now // PAGE_TOKENS, self.table.first), max(-(-end // PAGE_TOKENS), 1)
        columns = slice(max(start, needed_after) // PAGE_TOKENS - first, stop - first)
        self.pool.fit(int(self.pool.lacks_own_page(self._entries(first, stop), columns, self._others()).sum()))
        entries = self.pool.make_private(self._entries(first, stop), columns, self._others(), self.table.entries)
        drops_many, self.table = first > self.table.first + 1, self.pool.new_table(entries, first)
        # After a long step, the next one sees to the pages that it has left behind.
        self._writable_until = stop * PAGE_TOKENS if self.window is None or tokens <= SHORT_STEP else end
        self.oldest = max(self.oldest, first * PAGE_TOKENS)
        if drops_many:
            self.pool.shrink()

    def advance(self, tokens: int) -> None:
        """Count the tokens that are about to be written."""
        self.length += tokens
        if self.window is not None and tokens > SHORT_STEP:  # It may have skipped pages.
            missing = np.flatnonzero(
                self.table.entries[0, : -(-self.length // PAGE_TOKENS) - self.table.first] == NO_PAGE
            )
            self.oldest = max(self.oldest, (self.table.first + int(missing.max(initial=-1)) + 1) * PAGE_TOKENS)

    def append(self, keys: Tensor, values: Tensor, keep_from: int | None = None) -> None:
        self.reserve(keys.shape[2], keep_from)
        self.advance(keys.shape[2])
        ops.write(self.store, self.context_from(0)._replace(counter=self.counter), keys, values)

    def append_prompt(self, keys: Tensor, values: Tensor, keep_from: int | None = None) -> None:
        """The first tokens. Neighbours with the same ones, as `generate` makes for beams, share one copy."""
        is_repeat = [False] * self.batch
        if self.batch > 1 and keys.shape[2] > SHORT_STEP and self.counter is None:
            is_repeat[1:] = (keys[1:, :, -1] == keys[:-1, :, -1]).flatten(1).all(1).tolist()
        for row in np.flatnonzero(is_repeat):
            is_same = all(torch.equal(side[row], side[row - 1]) for side in (keys, values))
            is_repeat[row] = is_same and self.firsts[row] == self.firsts[row - 1]
        if not any(is_repeat):
            self.append(keys, values, keep_from)
            return
        distinct = [row for row, repeats in enumerate(is_repeat) if not repeats]
        self.select(distinct)
        try:
            self.append(keys[distinct], values[distinct], keep_from)
        finally:
            self.select((np.cumsum(np.logical_not(is_repeat)) - 1).tolist())

    def skip_padding(self, firsts: Sequence[int] | Tensor) -> None:
        """Say where the first real token is, for each sequence that has had none so far."""
        if isinstance(firsts, Tensor) and torch.compiler.is_compiling():  # The host learns it in `catch_up`.
            if self.exact is not None:
                old, length = self.exact.marks[:, 0], self.length if self.counter is None else self.counter
                old.copy_(old.where(old < length, firsts.to(old.device).clamp(min=length)))
            return
        firsts = firsts.tolist() if isinstance(firsts, Tensor) else firsts
        known = [
            old if old < self.length else max(new, self.length) for old, new in zip(self.firsts, firsts, strict=True)
        ]
        self.mark(known, self.recent_from)

    def mark(self, firsts: list[int], recent_from: int) -> None:
        if (firsts, recent_from) != (self.firsts, self.recent_from):
            self.firsts, self.recent_from = firsts, recent_from
            if self.exact is not None:
                self._set_exact(self.exact._replace(marks=self._marks(self.exact.marks.device)))

    # Between steps. None of these touches a code.

    @torch.inference_mode(False)  # The cache may be used outside of it later.
    def crop(self, length: int) -> None:
        recent_from = min(max(self.recent_from, self.length - RECENT_TOKENS), length)
        if self.exact is not None and length < max(self.firsts, default=0) + FIRST_TOKENS:
            self._set_exact(self.exact._replace(firsts=self.exact.firsts.clone()))  # A reader may hold the old ones.
        self.length, self.oldest = length, min(self.oldest, length)
        self.mark([min(first, length) for first in self.firsts], recent_from)
        self._take_rows(range(self.batch))

    @torch.inference_mode(False)
    def select(self, rows: Sequence[int]) -> None:
        """Sequences that are chosen twice share their pages."""
        self.firsts = [self.firsts[row] for row in rows]
        if self.exact is not None:
            device = self.exact.marks.device
            index = torch.tensor(rows, dtype=torch.int64, device=device)
            self._set_exact(Exact(self.exact.firsts[index], self.exact.recents[index], self._marks(device)))
        self._take_rows(rows)

    @torch.inference_mode(False)
    def fork(self) -> Self:
        with self.pool.lock:
            twin = copy.copy(self)
            twin.table = self.pool.new_table(self.table.entries, self.table.first)
            twin.exact = self.exact and Exact(*(tensor.clone() for tensor in self.exact))
            self._writable_until = twin._writable_until = 0
        return twin

    @torch.inference_mode(False)
    def move(self, device: torch.device, keep_backend: bool = False) -> None:
        """`keep_backend` is for pages that only wait there, and that no kernel reads."""
        if self.store.pages.device != device:
            self.pool.store = moved(self.store, device, keep_backend)
        self.table.tensor = self.table.tensor.to(device)
        self.exact = self.exact and Exact(*(tensor.to(device) for tensor in self.exact))
        self.counter = None if self.counter is None else self.counter.to(device)

    def tensors(self) -> list[Tensor]:
        parts = (self.store.pages, self.store.constants, self.table.tensor, self.counter, *(self.exact or ()))
        return [tensor for tensor in parts if tensor is not None]

    def used_bytes(self, origin: int) -> int:
        """Of the tokens from `origin` on. A page that several sequences share counts once."""
        if origin >= self.length:
            return 0
        layout, entries = self.store.layout, self.table.entries
        pages = np.arange(origin // PAGE_TOKENS, -(-self.length // PAGE_TOKENS))
        tokens = np.minimum((pages + 1) * PAGE_TOKENS, self.length) - np.maximum(pages * PAGE_TOKENS, origin)
        ordered = np.sort(entries[:, (pages - self.table.first) % entries.shape[1]], 0)
        copies = (np.diff(ordered, axis=0, prepend=NO_PAGE) != 0).sum(0)
        per_head = copies @ (tokens * layout.token_bytes + layout.centre_bytes) + self.batch * layout.exact_bytes
        return int(per_head) * layout.heads

    # What `FixedSequences` does in place.

    def _take_rows(self, rows: Sequence[int]) -> None:
        """Keep these rows of the table, and only the pages that hold tokens."""
        first = min(self.table.first, self.length // PAGE_TOKENS)
        entries = self._entries(first, max(-(-self.length // PAGE_TOKENS), first + 1))[list(rows)]
        is_reordering = entries.shape == self.table.entries.shape
        self.table, self._writable_until = self.pool.new_table(entries, first), 0
        if not is_reordering:  # Beams will ask for their pages again at once.
            self.pool.shrink()

    def _set_exact(self, exact: Exact) -> None:
        self.exact = exact

    def _entries(self, first: int, stop: int) -> np.ndarray:
        """The table's columns for the logical pages `[first, stop)`."""
        entries = np.full((len(self.table.entries), stop - first), NO_PAGE, np.int32)
        low, high = max(first, self.table.first), min(stop, self.table.first + self.table.entries.shape[1])
        if low < high:
            entries[:, low - first : high - first] = self.table.entries[
                :, low - self.table.first : high - self.table.first
            ]
        return entries

    def _others(self) -> list[np.ndarray]:
        return [table.entries for table in self.pool.tables if table is not self.table]

    def _marks(self, device: torch.device) -> Tensor:
        marks = [[first, self.recent_from, row, row] for row, first in enumerate(self.firsts)]
        return torch.tensor(marks, dtype=torch.int32, device=device).view(-1, 4)
