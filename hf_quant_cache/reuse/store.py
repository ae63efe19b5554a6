"""The store that users hold: it finds the longest usable prefix of a text, and keeps what a cache has added to it."""

import copy
import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self

import torch

from ..cache import CompressedTensorsCache
from ..cache.forecast import size_in_bytes
from ..storage import PAGE_TOKENS, Policy
from . import folder, memory, parts
from .folder import Folder
from .memory import Memory, Part, size_of
from .parts import GROWING, START, STATES, Source
from .prefix import Name, Prefix

SHORTEST = 8  # Fewer tokens, such as the mark that begins every text, are not worth a prompt's exact logits.


@dataclass(frozen=True)
class PromptStats:
    hits: int  # Prompts of which a part was reused.
    reused_tokens: int
    memory_bytes: int
    disk_bytes: int


class Found(NamedTuple):
    known: int  # Tokens that the store has, usable or not.
    length: int  # Tokens to go on from.
    parts: dict[str, list[tuple[int, Part]]]  # By kind and in order, each with the count of tokens that it holds.


class PromptStore:
    """Given to `generate` as `prompt_store`, it spares each call the tokens that an earlier one has read.

    Args:
        max_memory: the most host memory to take, as bytes or as "2GiB".
        folder: also keep prompts there, for other processes and later runs. They reveal their text.
        max_disk: the most to take in that folder.
    """

    def __init__(
        self,
        max_memory: int | str = "2GiB",
        folder: str | os.PathLike[str] | None = None,
        max_disk: int | str = "20GiB",
    ) -> None:
        self._memory, disk = Memory(size_in_bytes("`max_memory`", max_memory)), size_in_bytes("`max_disk`", max_disk)
        self._folder = None if folder is None else Folder(Path(folder).expanduser(), disk)
        self._lock, self._salt, self._counts = threading.Lock(), b"", [Counter[str]()]
        self._max_memory = self._memory.limit

    def stats(self) -> PromptStats:
        counts, disk = self._counts[-1], 0 if self._folder is None else self._folder.bytes
        return PromptStats(counts["hits"], counts["tokens"], self._memory.bytes, disk)

    def _apart(self, secret: bytes) -> Self:
        """A view that shares the limits, finds only what was stored under this secret, and counts its own hits too."""
        view = copy.copy(self)
        view._salt, view._counts = hashlib.sha256(secret).digest(), [*self._counts, Counter()]
        return view

    @property
    def _reused_tokens(self) -> int:
        """Without the listing of the folder that `stats` makes."""
        return self._counts[-1]["tokens"]

    def _stay_within(self, size: int) -> None:
        """For a store that shares a budget: the most memory that it may take from now on."""
        with self._lock:
            self._memory.limit = min(max(size, 0), self._max_memory)
            self._memory.shrink_to(self._memory.limit)

    def _prefix(self, conditions: str, tokens: bytes, page_tokens: int = PAGE_TOKENS) -> Prefix:
        return Prefix(hashlib.sha256(self._salt + conditions.encode()).digest(), tokens, page_tokens)

    def _restore(
        self, cache: CompressedTensorsCache, device: torch.device, prefix: Prefix, may_end: Callable[[int], bool]
    ) -> tuple[int, int]:
        """Fill an empty cache. Returns with how many tokens, and how many the store knows, usable or not."""
        known, length, found = self._fetch(prefix, parts.kinds_of(cache), bool(cache._layers_with_states), may_end)
        if not length:
            return 0, known
        start, states = found[START][0][1], found[STATES][0][1] if STATES in found else None
        if not parts.restore(cache, device, length, start, found, states):
            return 0, 0
        with self._lock:
            for counts in self._counts:
                counts.update(hits=1, tokens=length)
        return length, known

    def _fetch(
        self, prefix: Prefix, kinds: dict[str, Policy], has_states: bool, may_end: Callable[[int], bool]
    ) -> Found:
        while True:
            known, length, names = self._find(prefix, kinds, has_states, may_end)
            found: dict[str, list[tuple[int, Part]]] = {}
            for name in names:
                if (part := self._get(name)) is None:  # It is damaged, or has just been evicted.
                    break
                found.setdefault(name.part, []).append((name.length, part))
            else:
                self._touch(names)
                return Found(known, length, found)

    def _keep(self, prefix: Prefix, row: Source, reused: int, states: Part | None = None) -> None:
        """The row's first tokens, which are those of `prefix`. The files of all but the `reused` are written anew."""
        if (length := len(prefix)) < SHORTEST:
            return
        whole = {prefix.name(START, 0, SHORTEST): row.start()}
        whole |= {prefix.name_at(STATES, length): states} if states else {}
        pages = {
            prefix.name(kind, page, length): page
            for page in range(prefix.pages_for(length))
            for kind in row.kinds
            if page >= row.first_page[kind]
        }
        size = sum(map(size_of, whole.values())) + sum(row.page_bytes[name.part] for name in pages)
        names = sorted([*whole, *pages], key=lambda name: pages.get(name, -1 if name.part == START else length))
        to_memory = size + len(names) * memory.OVERHEAD <= self._memory.limit
        disk = self._folder if self._folder and size + len(names) * folder.OVERHEAD <= self._folder.limit else None
        self._touch(names)  # So that its new pages do not evict its old ones.
        with self._lock:
            for_memory = {name for name in names if to_memory and not self._is_in_memory(name)}
        is_new = {name: pages[name] * prefix.page_tokens + name.length > reused for name in pages} | {
            name: not reused or name.part == STATES for name in whole
        }
        for_disk = {name for name in names if disk is not None and (is_new[name] or name not in disk)}
        wanted = [name for name in names if name in for_memory or name in for_disk]
        for name, part in _copied(row, wanted, whole, pages):
            with self._lock:
                if name in for_memory:
                    if name in pages:
                        self._memory.drop_start_of(name)
                    self._memory.put(name, part)
            if disk is not None and name in for_disk and not disk.put(name, part):
                disk = None
        self._touch(names)

    def _find(
        self, prefix: Prefix, kinds: dict[str, Policy], has_states: bool, may_end: Callable[[int], bool]
    ) -> tuple[int, int, list[Name]]:
        """How many tokens are known, the most that a cache can go on from, and the parts that it needs for that."""
        page_tokens, start = prefix.page_tokens, prefix.name(START, 0, SHORTEST)
        nearest = cache(partial(self._nearest, prefix))
        if len(prefix) < SHORTEST or not self._has(start):
            return 0, 0, []
        known = 0
        while known % page_tokens == 0 and known < len(prefix) and (count := nearest(GROWING, known // page_tokens)[0]):
            known += count
        for length in filter(may_end, range(known, SHORTEST - 1, -1)):
            states = [prefix.name_at(STATES, length)] * has_states
            needed = (
                (kind, page)
                for kind, policy in reversed(kinds.items())
                for page in range(min(policy.first_seen(length), length - 1) // page_tokens, prefix.pages_for(length))
            )
            if all(map(self._has, states)):
                names = []
                for kind, page in needed:
                    count, name = nearest(kind, page)
                    if count < min(length - page * page_tokens, page_tokens):
                        break
                    names.append((page, name))
                else:
                    return known, length, [start, *(name for _, name in sorted(names)), *states]
        return known, 0, []

    def _nearest(self, prefix: Prefix, part: str, page: int) -> tuple[int, Name]:
        """A file's name hides its tokens, so one is found only if all of them match."""
        with self._lock:
            best = self._memory.nearest(wanted := prefix.name(part, page, len(prefix)))
        for count in range(wanted.length, best[0], -1) if self._folder is not None else ():
            if (name := prefix.name(part, page, page * prefix.page_tokens + count)) in self._folder:  # type: ignore[operator]
                return count, name
        return best

    def _is_in_memory(self, name: Name) -> bool:
        """A page also is if a longer one begins with it."""
        return name in self._memory or (name.part != STATES and self._memory.nearest(name)[0] == name.length)

    def _has(self, name: Name) -> bool:
        return name in self._memory or (self._folder is not None and name in self._folder)

    def _get(self, name: Name) -> Part | None:
        return self._memory.get(name) or (self._folder.get(name) if self._folder and name in self._folder else None)

    def _touch(self, names: Sequence[Name]) -> None:
        """A text's last pages go before its first, without which they are of no use."""
        with self._lock:
            for name in reversed(names):
                self._memory.touch(
                    name if name in self._memory or name.part == STATES else self._memory.nearest(name)[1]
                )
        if self._folder is not None:
            self._folder.touch(names)


def _copied(
    row: Source, names: list[Name], whole: dict[Name, Part], pages: dict[Name, int]
) -> Iterator[tuple[Name, Part]]:
    """A few pages at a time."""
    by_kind = {
        kind: row.pages(kind, [(pages[name], name.length) for name in names if name.part == kind]) for kind in row.kinds
    }
    return ((name, whole[name] if name in whole else next(by_kind[name.part])) for name in names)
