"""What each change of a cache asks of its budget, and what happens at the floor: an error, or eviction."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence

from . import eviction
from .budget import Budget, Demand, Holding, entries_for
from .policy import pages_for
from .pool import Pool
from .sequences import Sequences

Forecast = Callable[[int], Sequence[Holding]]  # The layers that do not exist yet, after so many tokens.


class CacheFullError(ValueError):
    """`max_cache_memory` cannot hold what was asked for."""


def for_step(
    budget: Budget, owners: Sequence[Sequences], tokens: int, forecast: Forecast | None = None, may_evict: bool = True
) -> None:
    """Raises before anything has changed."""

    def demand(count: int) -> Demand:
        pages = Counter[Pool]()
        for sequences in owners:
            pages[sequences.pool] += sequences.pages_wanted(count)
        layers = () if forecast is None else forecast(count)
        rows = sum(sequences.batch for sequences in owners) + 2 * max((each.rows for each in layers), default=0)
        return Demand(pages, {}, layers, entries_for(rows, count))

    for sequences in owners:
        sequences.free_passed()
    if not _made_room(budget, demand(tokens), may_evict):
        length = max((each.length for each in owners), default=0)
        room = bisect_left(range(1, tokens), True, key=lambda count: not budget.fits(demand(count)))
        raise _full(budget, demand(tokens), f"{length + tokens:,} tokens need", f"It holds {length + room:,} tokens. ")


def for_rows(
    budget: Budget, rows: dict[Sequences, int], copies: Sequence[Sequences] = (), may_evict: bool = True
) -> None:
    """More sequences over the same pages, and more with pages of their own."""
    pages = {each.pool: count * each.policy.fixed_pages for each, count in rows.items() if each.policy.limit}
    entries = sum(count * (each.table.tensor.shape[1] + entries_for(1, 0)) for each, count in rows.items())
    entries += sum(entries_for(each.batch, each.length) for each in copies)
    layers = [holding for each in copies for holding in _holdings_of(each)]
    for_demand(budget, Demand(pages, rows, layers, entries), may_evict=may_evict)


def for_demand(budget: Budget, demand: Demand, tokens: int | None = None, may_evict: bool = False) -> None:
    if not _made_room(budget, demand, may_evict):
        raise _full(budget, demand, "its sequences need" if tokens is None else f"{tokens:,} tokens need at least", "")


def _made_room(budget: Budget, demand: Demand, may_evict: bool) -> bool:
    """Forks hold each other's pages, so all of them evict, the longest first."""

    def evictions(kept: int) -> dict[Sequences, int]:
        return {sequences: most - kept for sequences, most in evictable.items() if most > kept}

    def is_too_many(kept: int) -> bool:
        pages = Counter(demand.pages)
        pages.subtract(eviction.pages_freed(evictions(kept)))
        return not budget.fits(demand._replace(pages=pages))

    with budget.lock:
        if budget.fits(demand):
            budget.make_room(demand)
            return True
        evictable = {each: eviction.most_evictable(each) for each in budget.members if budget.evicts and may_evict}
        if is_too_many(0):
            return False
        kept = bisect_left(range(1, max(evictable.values())), True, key=is_too_many)
        for sequences, count in evictions(kept).items():
            eviction.evict(sequences, count)
        budget.make_room(demand, to_the_floor=True)
        return True


def _holdings_of(sequences: Sequences) -> list[Holding]:
    """Of a copy."""
    pages = sequences.batch * (
        sequences.policy.fixed_pages if sequences.policy.limit else pages_for(sequences.length - sequences.oldest) + 1
    )
    stores, is_crossing = sequences.pool.stores, sequences.policy.is_cross_attention
    return [Holding((layer, is_crossing), stores[layer].layout, pages, sequences.batch) for layer in sequences.layers]


def _full(budget: Budget, demand: Demand, subject: str, room: str) -> CacheFullError:
    needed = budget.least_bytes(demand)
    remedies = [
        "raise `max_cache_memory`",
        *['pass `min_dtype="int2"`'] * (budget.floor > 2),
        *["pass `evict=True` to drop old tokens"] * (not budget.evicts),
    ]
    return CacheFullError(
        f"The cache's budget is {describe_bytes(budget.limit)}, and {subject} "
        f"{describe_bytes(needed)} even in int{budget.floor}. {room}To go on, {', or '.join(remedies)}."
    )


def describe_bytes(count: int) -> str:
    unit, size = next(
        ((unit, size) for unit, size in (("GiB", 2**30), ("MiB", 2**20)) if count >= size), ("KiB", 2**10)
    )
    return f"{count / size:,.1f} {unit} ({count:,} bytes)"
