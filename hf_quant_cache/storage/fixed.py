"""Sequences that take all their pages at once, for `torch.compile` and CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..ops import Exact, Store
from .policy import CROP_ROOM, PAGE_TOKENS, Policy, pages_for
from .sequences import Sequences
from .step import plan_step
from .table import NO_PAGE, BlockTable

INTERRUPTED = "A compiled step on this cache was interrupted between two layers. Call `reset()`."
_FULL = "The cache is full: a compiled or captured step does not fit its max_cache_len."


class FixedSequences(Sequences):
    """No tensor moves while the batch keeps its size, and a step needs no bookkeeping on the host.

    So every page that a step could write is private beforehand. A compiler can trace the making of these, and steps.
    """

    def __init__(self, policy: Policy, shifts: Sequence[int], device: torch.device) -> None:
        super().__init__(policy, shifts, device)
        self.limit, self.step, self.is_step_in_graph, self.has_run_in_graph = policy.limit or 0, None, False, False
        self.was_captured = False  # By the caller's own CUDA graph, which cannot follow a tensor that moves.
        self._is_empty = True  # A graph that read the length would be compiled again for each.
        self.wraps = policy.fixed_pages * PAGE_TOKENS < self.limit
        with torch.inference_mode(False):
            # int64 [], the length as graphs see it: when the latest step began, and when one was last finished.
            self.begun, self.finished = (torch.zeros((), dtype=torch.int64, device=device) for _ in range(2))
        self._list_own_pages()

    @classmethod
    def copy_of(cls, source: Sequences) -> Self:
        fixed = cls(source.policy, source.shifts, source.device)
        fixed.length, fixed.oldest, fixed.recorded_from = source.length, source.oldest, source.recorded_from
        fixed.exact.firsts, fixed.exact.recent_from = source.exact.firsts, source.exact.recent_from
        fixed.exact.marks.copy_(source.exact.marks)
        table, width = source.table.tensor, source.policy.fixed_pages
        count = min(width, table.shape[1])
        stops = torch.tensor([[pages_for(slots)] for slots in source.slots(source.length)], device=source.device)
        pages = stops - count + torch.arange(count, device=source.device)  # [batch, count], each sequence's newest.
        sources = table.gather(1, pages % table.shape[1]).clamp(min=0).flatten()
        targets = fixed.table.tensor.gather(1, pages % width).flatten()
        for layer, exact in source.exact.layers.items():
            fixed.add_layer(layer, store := source.pool.stores[layer])
            if len(store.pages):
                fixed.pool.stores[layer].pages[targets] = store.pages[sources]
            for own, other in zip((fixed.exact.layers[layer] or ())[:2], (exact or ())[:2], strict=True):
                own.copy_(other)
        fixed._tell_the_device()
        return fixed

    def share(self) -> None:
        """Sharing the pool would make it grow, and so move under a graph. Forks get copies."""

    def begin(self, tokens: int, can_undo: bool = False, in_graph: bool = False) -> None:
        if not in_graph:
            self.catch_up()
            if self.wraps and self.needs_pages(tokens):
                self._keep_readers()
            super().begin(tokens, can_undo)
            self._tell_the_device()
            if tokens <= CROP_ROOM:  # Such a step's pages are not restored.
                self.oldest_before_step = self.oldest
            return
        self.close()
        torch._assert_async(self.begun == self.finished, INTERRUPTED)
        torch._assert_async(self.begun + tokens <= self.limit, _FULL)
        is_first, self._is_empty = self._is_empty, False
        context = self.context(self.begun.add_(tokens), self.policy.window, 0, self.limit)
        self.step, self.waiting = plan_step(context, tokens, is_first), set(self.exact.layers)
        self.has_run_in_graph = self.is_step_in_graph = True
        self.was_captured |= not torch.compiler.is_compiling()

    def close(self) -> None:
        if self.is_step_in_graph:
            self.finished.copy_(self.begun)
            self.is_step_in_graph = False
        super().close()

    @contextmanager
    def opened(self, layer: int, writes: bool = False) -> Iterator[tuple[Store, Exact | None]]:
        yield self.pool.stores[layer], self.exact.layers[layer]

    def length_on_device(self, layer: int) -> Tensor:
        return self.begun - self.step.tokens if self.step is not None and layer in self.waiting else self.begun.clone()

    def catch_up(self) -> None:
        """Learn how far graphs have come."""
        if not self.has_run_in_graph:
            return
        begun, finished = torch.stack([self.begun, self.finished]).tolist()
        if begun != finished and not self.is_step_in_graph:
            raise ValueError(INTERRUPTED if begun <= self.limit else f"{_FULL} Call `reset()`.")
        if begun != self.length:
            self.length, self.serial, self.exact.firsts = begun, self.serial + 1, self.exact.marks[:, 0].tolist()
            self._forget_lapped()

    def take_back_graph(self) -> bool:
        """The recent tokens are then read from their codes. Returns whether the window is whole."""
        self.step, self.waiting, self.is_step_in_graph = None, set(), False
        finished = int(self.finished)
        self.finished.copy_(self.begun)
        self.catch_up()
        oldest = self.oldest
        self.crop(finished)
        return self.policy.first_seen(finished) >= oldest

    def pages_wanted(self, tokens: int) -> int:
        return 0

    def free_passed(self) -> None:
        """Its ring goes over them."""

    def reserve(self, tokens: int) -> None:
        """It has all its pages."""
        self._writable_until = min(
            shift + pages_for(slots) * PAGE_TOKENS
            for shift, slots in zip(self.shifts, self.slots(self.length + tokens), strict=True)
        )

    def skip_padding(self, firsts: Sequence[int] | Tensor) -> None:
        if not (isinstance(firsts, Tensor) and torch.compiler.is_compiling()):
            return super().skip_padding(firsts)
        shifts, old = 0 if self._shifts is None else self._shifts, self.exact.marks[:, 0]
        end = self.begun - shifts
        old.copy_(old.where(old < end, (firsts.to(old.device) - shifts).maximum(end)))  # The host learns it later.

    def shift(self, shifts: Sequence[int]) -> None:
        old = vars(self).get("_shifts")
        super().shift(shifts)
        if old is not None and len(old) == len(shifts):
            self._shifts = old.zero_() if self._shifts is None else old.copy_(self._shifts)

    def empty(self) -> None:
        """Whatever a graph has left."""
        self.pending, self.waiting = {}, set()
        self.crop(0)
        self.exact.marks[:, :2] = 0
        self.has_run_in_graph = self.was_captured

    def select(self, rows: Sequence[int]) -> None:
        self.before_change()
        self.exact.select(rows, in_place=len(rows) == self.batch)
        self._take_rows(rows)

    def release(self) -> None:
        self.before_change()
        if self.budget is not None:
            self.budget.members.discard(self)

    def tensors(self, layers: Sequence[int] | None = None) -> list[Tensor]:
        return [*super().tensors(layers), self.begun, self.finished]

    def copy_before_writing(self, layer: int) -> tuple[Store | None, Exact | None]:
        store = self.pool.stores[layer]
        return store._replace(pages=store.pages.clone()) if self.wraps else None, super().copy_before_writing(layer)[1]

    def _take_rows(self, rows: Sequence[int]) -> None:
        entries = self.table.entries[list(rows)]
        self.shift([self.shifts[row] for row in rows])
        if entries.shape != self.table.entries.shape:
            index = torch.from_numpy(entries.ravel()).to(self.device)
            with torch.inference_mode(False):
                self.pool.stores = {n: each._replace(pages=each.pages[index]) for n, each in self.pool.stores.items()}
            self._list_own_pages()
        else:
            pages, slots = np.arange(entries.shape[1]), self._slots(self.length)
            if not self.wraps or not self.length:
                entries[pages >= pages_for(slots)] = NO_PAGE  # Nothing in them is worth a copy.
            self.pool.references = np.bincount(entries[entries != NO_PAGE], minlength=self.pool.capacity)
            self.table.entries = self._made_private(entries, (pages >= slots // PAGE_TOKENS) | self.wraps)
            self.table.upload(in_place=True)
        self._tell_the_device()

    def _backup(self, tokens: int) -> Callable[[], None]:
        restore_recents, laps = super()._backup(tokens), self.wraps and tokens > CROP_ROOM and self.length
        pages = {layer: store.pages.clone() for layer, store in self.pool.stores.items()} if laps else {}

        def restore() -> None:
            restore_recents()
            for layer in pages.keys() & self.pool.stores.keys():
                self.pool.stores[layer].pages.copy_(pages[layer])

        return restore

    def _list_own_pages(self) -> None:
        self.pool.capacity = self.batch * self.policy.fixed_pages
        with torch.inference_mode(False):
            pages = torch.arange(self.pool.capacity, dtype=torch.int32, device=self.device)
            self.table = BlockTable(pages.view(self.batch, -1), first=None)

    def _tell_the_device(self) -> None:
        self._is_empty = not self.length
        self._forget_lapped()
        self.begun.fill_(self.length)
        self.finished.fill_(self.length)

    def _forget_lapped(self) -> None:
        for shift, slots in zip(self.shifts, self.slots(self.length), strict=True) if self.wraps else ():
            if (lapped := pages_for(slots) - self.policy.fixed_pages) > 0:
                self.oldest = max(self.oldest, shift + lapped * PAGE_TOKENS)
