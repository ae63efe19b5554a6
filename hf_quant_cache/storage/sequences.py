"""The one owner of a batch of sequences: their length, pages and exact tokens, for all the layers that are in step."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..ops import Context, Exact, Store
from ..ops.allocation import moved
from ..ops.arguments import NO_WINDOW, Pair
from .exact import ExactTokens
from .policy import PAGE_TOKENS, Policy, pages_for
from .pool import Pool
from .step import SHORT_STEP, Step, plan_step
from .table import NO_PAGE, BlockTable, must_copy

HOST = torch.device("cpu")


class Undo(NamedTuple):
    """What a step overwrites."""

    serial: int
    length: int
    marks: tuple[list[int], list[int]]
    restore: Callable[[], None]


class _Reach(NamedTuple):
    """The pages of a step. Counts are `[batch, 1]`."""

    pages: np.ndarray  # Their numbers within a sequence.
    low: np.ndarray  # The first that each sequence keeps.
    is_written: np.ndarray  # bool [batch, pages]
    skipped_to: np.ndarray  # If not 0, the step is so long that the window keeps only its pages from this one on.


class Sequences:
    """They take pages as they grow, and give them back as they are cropped or their window moves on."""

    step: Step | None = None  # The latest, until it is closed.
    undo: Undo | None = None
    recorded_from: int | None = None  # While the past is recorded, the first position that must be kept.
    repeats: list[bool] | None = None  # In the first step, which rows equal the one before.
    evicted = 0  # So many tokens have been dropped, after the first page. Every sequence has that shift.
    budget: Any = None
    is_offloaded = has_run_in_graph = False
    _writable_until = 0  # The pages up to this position exist, and nobody else has them.
    _finalizer: Any = None

    def __init__(self, policy: Policy, shifts: Sequence[int], device: torch.device, start: int = 0) -> None:
        """Empty ones without a layer. Their first token will have the position `start`."""
        self.policy, self.device, self.pool = policy, device, Pool()
        self.length = self.oldest = self.oldest_before_step = start  # Positions before `oldest` have been forgotten.
        self.shift(shifts)
        self.exact = ExactTokens(self.slots(start), self.slots(start), device)
        with torch.inference_mode(False):
            self.table = BlockTable(torch.full((len(shifts), 1), NO_PAGE, dtype=torch.int32, device=device))
        self.serial = 0  # Counts steps and other changes.
        self.waiting: set[int] = set()  # The layers that have yet to run the step.
        self.pending: dict[int, Pair] = {}  # New tokens that the kernel will store as it attends, which saves a launch.
        self.readers: list[weakref.ref[Any]] = []  # Each is asked to `keep()` its tokens before they are overwritten.
        self.marked: set[int] = set()  # The layers whose tensors CUDA graphs know to stay where they are.
        self.checked: dict[int, tuple[Any, ...]] = {}  # For each layer, the kind of states that is known to fit.

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        step = self.step if self.waiting else None
        return vars(self) | {
            "readers": [],
            "undo": None,
            "marked": set(),
            "_finalizer": None,
            "step": step and _replanned(step),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _writable_until=0)
        self.share()
        self.join(self.budget)

    def join(self, budget: Any) -> None:
        self.budget = budget
        if budget is not None:
            budget.members.add(self)

    @property
    def batch(self) -> int:
        return len(self.shifts)

    @property
    def layers(self) -> list[int]:
        return list(self.exact.layers)

    def add_layer(self, layer: int, like: Store) -> None:
        self.pool.add_layer(layer, like)
        self.exact.add_layer(layer, like.layout)

    def shift(self, shifts: Sequence[int]) -> None:
        self.shifts = list(shifts)
        with torch.inference_mode(False):
            self._shifts = torch.tensor(shifts, dtype=torch.int32, device=self.device) if any(shifts) else None

    def slots(self, length: int) -> list[int]:
        """How many each sequence fills in a batch of this length."""
        return [max(length - shift, 0) for shift in self.shifts]

    def length_of(self, layer: int) -> int:
        return self.length - self.step.tokens if self.step is not None and layer in self.waiting else self.length

    def first_seen(self, length: int) -> int:
        return max(self.policy.first_seen(length), self.evicted)

    def context(self, length: int | Tensor, window: int | None, origin: int, columns: int) -> Context:
        return Context(self.table.tensor, length, window or NO_WINDOW, origin, columns, shifts=self._shifts)

    def context_between(self, origin: int, length: int) -> Context:
        return self.context(length, max(length - origin, 1), origin, length - origin)

    # A step. The first layer to come begins it, and it is closed when the model's call ends or anything else happens.

    def begin(self, tokens: int, can_undo: bool = False, in_graph: bool = False) -> None:
        """If memory runs out, nothing has changed."""
        self.close()
        self.policy.check_room(self.length + tokens)
        if can_undo and self.undo is None:
            marks = self.exact.firsts, self.exact.recent_from
            self.undo = Undo(self.serial, self.length, marks, self._backup(tokens))
        self.readers, self.oldest_before_step = list(filter(_IS_ALIVE, self.readers)), self.oldest
        if self.needs_pages(tokens):
            self.reserve(tokens)
        columns, origin = self.policy.mask(self.length, tokens, self.evicted)
        step = plan_step(
            self.context(self.length + tokens, self.policy.window, origin, columns), tokens, not self.length
        )
        self.step, self.waiting, self.length = step, set(self.exact.layers), self.length + tokens
        self.serial += 1
        if step.is_first and self.repeats:  # The step writes each prompt once, and its repeats name the same pages.
            self._take_rows([row - _run(self.repeats[: row + 1]) for row in range(self.batch)])

    def close(self) -> None:
        """Every layer has run the step."""
        if self.pending:
            self.flush()
        self.step = None

    def flush(self) -> None:
        for layer in list(self.pending):
            self.write(layer, *self.pending[layer])
            del self.pending[layer]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        assert self.step is not None
        with self.opened(layer, writes=True) as (store, exact):
            ops.write(store, self.step.written._replace(exact=exact), keys, values)

    @contextmanager
    def opened(self, layer: int, writes: bool = False) -> Iterator[tuple[Store, Exact | None]]:
        """A layer's pages and exact tokens on their device, where no fork can move them meanwhile."""
        with self.pool.lock:
            store, exact = self.pool.stores[layer], self.exact.layers[layer]
            if not self.is_offloaded and store.pages.device == self.device:
                yield store, exact
                return
            yield (visitors := _moved(store, exact, self.device))
            if writes:
                self.pool.stores[layer], exact = _moved(*visitors, HOST)
                self.exact.put(layer, exact)

    def copy_before_writing(self, layer: int) -> tuple[Store | None, Exact | None]:
        """What a long step's write replaces, of all that it reads."""
        exact = self.exact.layers[layer]
        return None, exact and exact._replace(
            firsts=exact.firsts.to(self.device), recents=exact.recents.to(self.device, copy=True)
        )

    def move_layer(self, layer: int, device: torch.device) -> None:
        """To wait on the host, or back."""
        self.flush()
        with self.pool.lock:
            store, exact = self.pool.stores[layer], self.exact.layers[layer]
            self.pool.stores[layer], exact = _moved(store, exact, device)
            self.exact.put(layer, exact)
        self.is_offloaded |= device != self.device

    def take_back(self) -> None:
        """Undo the steps since `undo` was made. Under a window only one can be, since the next frees pages."""
        undo, self.undo = self.undo, None
        if undo is None or self.serial == undo.serial or (self.serial > undo.serial + 1 and self.policy.window):
            return
        self.pending, self.waiting = {}, set()
        self.step = None
        for reader in filter(None, map(_IS_ALIVE, self.readers)):
            reader.was_taken_back = reader.serial > undo.serial
        undo.restore()
        self.length, self.oldest = undo.length, self.oldest_before_step
        self.exact.mark(*undo.marks)
        self.before_change()
        self._take_rows(range(self.batch))

    def needs_pages(self, tokens: int) -> bool:
        return self.length + tokens > self._writable_until

    def pages_wanted(self, tokens: int) -> int:
        """How many more the pool must have for such a step, after `free_passed`."""
        reach = self._reach(tokens)
        return int(must_copy(self._entries_in(reach)[reach.is_written], self.pool.references).sum())

    def free_passed(self) -> None:
        """The pages that the window has left."""
        if self.policy.first_kept(self.length, self.recorded_from):
            self._keep_readers()
            with self.pool.lock:
                self._hold(self._reach(0))
                self.table.upload()

    def reserve(self, tokens: int) -> None:
        """Take the pages for `tokens` more, and free those that the window has left."""
        reach, pool, table = self._reach(tokens), self.pool, self.table
        if self.policy.first_kept(self.length, self.recorded_from):
            self._keep_readers()
        with pool.lock:
            try:
                self._hold(reach)
                pool.fit(int(must_copy(self._entries_in(reach)[reach.is_written], pool.references).sum()))
                # Fitting may have renumbered them.
                pool.assign(table, self._made_private(self._entries_in(reach), reach.is_written), int(reach.pages[0]))
            finally:
                table.upload()
        self.oldest = max(self.oldest, self._position_of(reach.skipped_to))
        # After a long step, the next one frees the pages that it has left behind.
        is_settled, end = self.policy.window is None or tokens <= SHORT_STEP, self.length + tokens
        ends = pages_for(self._slots(end))[:, 0] * PAGE_TOKENS + self.shifts
        self._writable_until = int(ends.min()) if is_settled else end

    def _hold(self, reach: "_Reach") -> None:
        self.pool.assign(self.table, self._entries_in(reach), int(reach.pages[0]))
        self.oldest = self.oldest_before_step = max(self.oldest, self._position_of(reach.low))

    def _reach(self, tokens: int) -> "_Reach":
        start, end = self._slots(self.length), self.length + tokens
        # Pages are freed only as one opens, so a length takes as many of them however it was reached.
        opened = (position // PAGE_TOKENS * PAGE_TOKENS for position in (self.length, max(end - 1, 0)))
        kept_now, kept_after = (self.policy.first_kept(position, self.recorded_from) for position in opened)
        low, skipped_to = (self._slots(each) // PAGE_TOKENS for each in (max(kept_now, self.oldest), kept_after))
        stop = pages_for(self._slots(end))
        pages = np.arange(low.min(), max(stop.max(), low.min() + 1))
        is_written = (
            (pages >= start // PAGE_TOKENS) & (pages < stop) & ((pages >= skipped_to) | (pages * PAGE_TOKENS < start))
        )
        if self.repeats and not self.length:
            is_written[self.repeats] = False
        return _Reach(pages, low, is_written, np.where(skipped_to * PAGE_TOKENS > start, skipped_to, 0))

    def _entries_in(self, reach: "_Reach") -> np.ndarray:
        return np.where(reach.pages >= reach.low, self.table.between(reach.pages[0], reach.pages[-1] + 1), NO_PAGE)

    def skip_padding(self, firsts: Sequence[int] | Tensor) -> None:
        """Say at which position the first real token is, for each sequence that has had none so far."""
        firsts = firsts.tolist() if isinstance(firsts, Tensor) else firsts
        known = zip(self.exact.firsts, self.slots(self.length), firsts, self.shifts, strict=True)
        marks = [old if old < end else max(new - shift, end) for old, end, new, shift in known]
        self.exact.mark(marks, self.exact.recent_from)

    def lacks_real_tokens(self) -> bool:
        """Whether a sequence may have had nothing but padding so far."""
        return any(map(int.__ge__, self.exact.firsts, self.slots(self.length)))

    # Between steps. None of these touches a code.

    def catch_up(self) -> None:
        """Only `FixedSequences` can be ahead of the host."""

    def crop(self, length: int) -> None:
        self.before_change()
        self.exact.crop(self.slots(self.length), self.slots(length))
        self.length, self.oldest, self.evicted = length, min(self.oldest, length), min(self.evicted, length)
        if max(self.shifts, default=0) > length:
            self.shift([min(shift, length) for shift in self.shifts])
        self._take_rows(range(self.batch))

    def select(self, rows: Sequence[int]) -> None:
        """Sequences that are chosen twice share their pages."""
        self.before_change()
        self.exact.select(rows)
        self._take_rows(rows)

    def share(self) -> None:
        """From now on others may name the pages too. If these sequences are dropped, they give theirs up."""
        self._writable_until = 0
        if self.table not in self.pool.tables:
            self.pool.retain(self.table)
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, self.pool.abandon, self.table)
            self._finalizer.atexit = False

    def release(self) -> None:
        self.pending = {}
        self.before_change()
        with self.pool.lock:
            self.pool.release(self.table)
            self.pool.fit()
        if self.budget is not None:
            self.budget.members.discard(self)

    def drop_layer(self, layer: int) -> None:
        self.flush()
        self._keep_readers()
        self.exact.remove(layer)
        self.waiting.discard(layer)
        with self.pool.lock:
            if len(self.pool.tables) <= 1:  # Otherwise a fork may have it still.
                del self.pool.stores[layer]

    def held_pages(self, length: int, oldest: int) -> tuple[np.ndarray, int]:
        """The entries, in order, of the pages with the tokens between these positions, and the first one's number."""
        low, stop = self._slots(oldest) // PAGE_TOKENS, pages_for(self._slots(length))
        first = int(low.min()) if low.size else 0
        pages = np.arange(first, max(int(stop.max(initial=0)), first + 1))
        return np.where((pages >= low) & (pages < stop), self.table.between(first, first + len(pages)), NO_PAGE), first

    def tensors(self, layers: Sequence[int] | None = None) -> list[Tensor]:
        own = [self.table.tensor, self.exact.marks, self._shifts]
        for layer in self.layers if layers is None else layers:
            store, exact = self.pool.stores[layer], self.exact.layers[layer]
            own += [store.pages, store.constants, *(exact or ())[:2]]
        return [tensor for tensor in own if tensor is not None]

    def before_rewriting(self, layer: int) -> None:
        """The layer's pages are about to get another format, perhaps amid a step."""
        self.flush()
        self._keep_readers(layer)
        self.marked.discard(layer)

    def before_change(self) -> None:
        self._keep_readers()
        self.close()
        self.serial, self.checked, self._writable_until = self.serial + 1, {}, 0

    def _keep_readers(self, layer: int | None = None) -> None:
        for reader in filter(None, map(_IS_ALIVE, self.readers)):
            if layer in (None, reader.layer):
                reader.keep()
        self.readers = [] if layer is None else self.readers

    def _take_rows(self, rows: Sequence[int]) -> None:
        """Keep these rows of the table, and only the pages that hold tokens."""
        with self.pool.lock:
            entries, first = self.held_pages(self.length, self.oldest)
            is_reordering = len(rows) == self.batch and entries.shape == self.table.entries.shape
            self.pool.assign(self.table, entries[list(rows)], first)
            self.table.upload()
            if not is_reordering:  # Beams will ask for their pages again at once.
                self.pool.fit()
        if any(self.shifts) or len(rows) != self.batch:
            self.shift([self.shifts[row] for row in rows])
        self._writable_until = 0

    def _made_private(self, entries: np.ndarray, is_written: np.ndarray) -> np.ndarray:
        """With a new page, or a copy, wherever one that is to be written is missing or shared."""
        pages = entries[is_written]
        is_new = must_copy(pages, self.pool.references)
        sources, targets = pages[is_new], self.pool.free_pages(int(is_new.sum()))
        self.pool.copy(sources[sources != NO_PAGE], targets[sources != NO_PAGE])
        pages[is_new] = targets
        entries[is_written] = pages
        return entries

    def _backup(self, tokens: int) -> Callable[[], None]:
        """A way to bring back what a step overwrites."""
        return self.exact.backup(self.length - self.shifts[0] if tokens == 1 and len(set(self.shifts)) == 1 else None)

    def _slots(self, position: int) -> np.ndarray:
        """`[batch, 1]`."""
        return np.maximum(position - np.array(self.shifts, np.int64), 0)[:, None]

    def _position_of(self, pages: np.ndarray) -> int:
        """The latest at which one of these pages `[batch, 1]` starts. A sequence's very first page does not count."""
        return int(np.where(pages[:, 0] > 0, pages[:, 0] * PAGE_TOKENS + self.shifts, 0).max(initial=0))


_IS_ALIVE = weakref.ref.__call__


def _run(flags: Sequence[bool]) -> int:
    """How many at the end are set."""
    return list(reversed(flags)).index(False)


def _replanned(step: Step) -> Step:
    return step._replace(launches=None)


@torch.inference_mode(False)
def _moved(store: Store, exact: Exact | None, device: torch.device) -> tuple[Store, Exact | None]:
    if store.pages.device == device:
        return store, exact
    rows = exact and exact._replace(firsts=exact.firsts.to(device), recents=exact.recents.to(device))
    return moved(store, device, keep_backend=True), rows
