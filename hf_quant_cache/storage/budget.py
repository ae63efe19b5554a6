"""One limit on the memory of a cache and all its forks. Layers step down to fewer bits to stay within it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakSet

from ..ops import Store
from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS, Layout
from .fixed import FixedSequences
from .lowering import empty_lowered, lower, lowered
from .policy import pages_for
from .pool import Pool
from .sequences import Sequences

RUNGS = (4, 3, 2)  # Bits.

Key = tuple[int, bool]  # A layer, and whether it attends to an encoder.


class Holding(NamedTuple):
    """What one layer takes."""

    key: Key
    layout: Layout
    pages: int
    rows: int  # Sequences, each with its exact tokens.

    def bytes_in(self, bits: int | None) -> int:
        layout = lowered(self.layout, bits)
        exact = (FIRST_TOKENS + RECENT_TOKENS) * layout.exact_width * 2 if layout.centre_dtype else 0
        constants = 4 * sum(side.width if side.is_balanced else 2 * (not side.is_dynamic) for side in layout.sides)
        return layout.heads * (self.pages * layout.page_bytes + self.rows * exact + constants)


class Demand(NamedTuple):
    """What is about to be taken, beside all that is held."""

    pages: Mapping[Pool, int] = {}
    rows: Mapping[Sequences, int] = {}
    layers: Sequence[Holding] = ()  # In pools that do not exist yet.
    entries: int = 0  # Of block tables.


class Budget:
    """Hold `lock` from asking for room until it is taken."""

    on_demand: Callable[[int], None] | None = None  # Told how many bytes will be needed, before they are taken.

    def __init__(self, limit: int, floor: int, evicts: bool, sensitivity: Sequence[float] = ()) -> None:
        self.limit, self.floor, self.evicts, self.sensitivity = limit, floor, evicts, sensitivity
        self.bits: dict[Key, int] = {}  # Of the layers that have stepped down.
        self.expected: dict[Key, Holding] = {}  # Layers that the running prompt has yet to reach.

    def __getstate__(self) -> dict[str, Any]:
        """The sequences that are copied with it sign up again."""
        return {name: value for name, value in vars(self).items() if name not in ("members", "lock")}

    @cached_property
    def members(self) -> WeakSet[Sequences]:
        return WeakSet()

    @cached_property
    def lock(self) -> threading.RLock:
        return threading.RLock()

    def allocated(self) -> int:
        storages = (tensor.untyped_storage() for sequences in list(self.members) for tensor in sequences.tensors())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def start_anew(self) -> None:
        """With nothing held, every layer has its configured format again."""
        if not any(sequences.length for sequences in self.members):
            self.bits = {}

    def store_for(self, key: Key, like: Store) -> Store:
        return empty_lowered(like, self.bits.get(key))

    def fits(self, demand: Demand) -> bool:
        return self.least_bytes(demand) <= self.limit

    def least_bytes(self, demand: Demand) -> int:
        """With every layer at the floor."""
        holdings, tables, _ = self._holdings(demand)
        return tables + sum(self._least(each) for each in holdings.values())

    def make_room(self, demand: Demand, to_the_floor: bool = False) -> None:
        """Step down as little as will do, or to the floor, and limit the spare pages to what is left."""
        holdings, tables, needed = self._holdings(demand)
        bits = {key: self.bits.get(key) for key in holdings}
        total = tables + sum(_bytes(holdings[key], bits[key]) for key in holdings)
        for rung in (rung for rung in RUNGS if rung >= self.floor):
            savings = {key: _bytes(each, bits[key]) - _bytes(each, rung) for key, each in holdings.items()}
            for key in self._least_sensitive_first(savings) if to_the_floor or total > self.limit else ():
                if (to_the_floor or total > self.limit) and savings[key] > 0:
                    bits[key], total = rung, total - savings[key]
        if self.on_demand is not None:
            self.on_demand(total)
        by_pages = sum(_bytes([each._replace(rows=0) for each in holdings[key]], bits[key]) for key in holdings)
        share = max(self.limit - total, 0) / max(by_pages, 1)
        for pool, count in needed.items():
            pool.most = count + int(count * share)
            if pool.capacity > pool.most and pool.tables:
                with pool.lock:
                    pool.fit(demand.pages.get(pool, 0), grows=False)
        for key, rung_now in bits.items():
            if rung_now is not None and rung_now != self.bits.get(key):
                self._lower(key, rung_now)

    def _lower(self, key: Key, bits: int) -> None:
        (layer, is_crossing), by_pool = key, defaultdict(list)
        for sequences in self.members:
            if layer in sequences.exact.layers and sequences.policy.is_cross_attention == is_crossing:
                by_pool[sequences.pool].append(sequences)
        for pool, holders in by_pool.items():
            if lowered(pool.stores[layer].layout, bits) is not pool.stores[layer].layout:
                lower(holders, layer, bits)
        self.bits[key] = bits

    def _least_sensitive_first(self, savings: Mapping[Key, int]) -> list[Key]:
        """For each byte saved. Where nothing was measured, the last layers go first."""

        def cost(key: Key) -> tuple[float, int]:
            is_measured = not key[1] and key[0] < len(self.sensitivity)
            return (self.sensitivity[key[0]] if is_measured else 1.0) / max(savings[key], 1), -key[0]

        return sorted(savings, key=cost)

    def _least(self, holdings: list[Holding]) -> int:
        choices = (self.bits.get(holdings[0].key), *(rung for rung in RUNGS if rung >= self.floor))
        return min(_bytes(holdings, bits) for bits in choices)

    def _holdings(self, demand: Demand) -> tuple[dict[Key, list[Holding]], int, dict[Pool, int]]:
        """By layer; the bytes of the tables; and the pages that each pool needs."""
        rows: dict[Pool, int] = defaultdict(int)
        needed, is_crossing, entries = dict[Pool, int](), dict[Pool, bool](), demand.entries
        for sequences in list(self.members):
            pool, batch = sequences.pool, sequences.batch + demand.rows.get(sequences, 0)
            rows[pool], is_crossing[pool] = rows[pool] + batch, sequences.policy.is_cross_attention
            entries += batch * (sequences.table.tensor.shape[1] + _ENTRIES_PER_ROW)
            if pool not in needed:
                held = pool.capacity if isinstance(sequences, FixedSequences) else pool.pages_in_use()
                needed[pool] = held + demand.pages.get(pool, 0)
        holdings = defaultdict(list)
        for pool, count in needed.items():
            for layer, store in pool.stores.items():
                holdings[layer, is_crossing[pool]].append(
                    Holding((layer, is_crossing[pool]), store.layout, count, rows[pool])
                )
        coming = {each.key for each in demand.layers}
        for each in (*demand.layers, *(each for key, each in self.expected.items() if key not in coming)):
            holdings[each.key].append(each)
        return holdings, 4 * entries, needed


_ENTRIES_PER_ROW = 10  # As much as its marks, its shift, a fixed cache's counters and a table's next page take.


def entries_for(rows: int, tokens: int) -> int:
    return rows * (pages_for(tokens) + _ENTRIES_PER_ROW)


def _bytes(holdings: Iterable[Holding], bits: int | None) -> int:
    return sum(each.bytes_in(bits) for each in holdings)
