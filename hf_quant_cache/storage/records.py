"""All that sequences hold of one layer's keys, or of its values, in a shape that does not depend on pages."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from ..ops import Store
from ..ops.arguments import Pair
from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS
from ..ops.tokens import Tokens, centres_of, exact_of, live_slots, read_tokens, write_tokens
from .policy import PAGE_TOKENS, Policy, pages_for
from .sequences import Sequences


class Scaled(NamedTuple):
    codes: Tensor  # [batch, heads, rows, width]
    scales: Tensor  # float32 [batch, heads, rows]


class Record(NamedTuple):
    """The newest positions, with zeros where a sequence has no token. Centred formats have the other two parts."""

    tokens: Tokens
    centres: Scaled | None = None  # A row for each page that holds any of a sequence's tokens, and then zeros.
    exact: Scaled | None = None  # The slots of `exact_slots`.


def with_room(policy: Policy, shifts: list[int], device: torch.device, origin: int, length: int) -> Sequences:
    """Sequences without a layer, with pages of their own for the positions from `origin` to `length`."""
    policy.check_room(length)
    sequences = Sequences(policy, shifts, device, origin)
    sequences.recorded_from = 0
    sequences.reserve(length - origin)
    sequences.length, sequences.recorded_from = length, None
    return sequences


def exact_slots(firsts: list[int], recent_from: list[int], device: torch.device) -> Tensor:
    """`[batch, FIRST_TOKENS + RECENT_TOKENS]`."""
    parts = ((firsts, FIRST_TOKENS), (recent_from, RECENT_TOKENS))
    return torch.cat([torch.tensor(starts)[:, None] + torch.arange(count) for starts, count in parts], 1).to(device)


def read_record(sequences: Sequences, layer: int, side_index: int, origin: int) -> Record:
    length = sequences.length_of(layer)
    with sequences.opened(layer) as (store, exact):
        side, slots = store.layout.sides[side_index], live_slots(store, sequences.context_between(origin, length))
        codes, words = read_tokens(store, side, slots)
        if any(sequences.shifts):  # Whatever page stood in for the missing tokens is someone else's.
            codes.view(torch.int8).mul_(slots.live[:, None, :, None])
            words = None if words is None else words * slots.live[:, None]
        if exact is None:
            return Record(Tokens(codes, words))
        pages, has_page = _pages(sequences, origin, length)
        centres = [part[pages].where(has_page[..., None, None], 0).transpose(1, 2) for part in centres_of(store, side)]
    ends = sequences.slots(length)
    held = exact_slots(sequences.exact.firsts, sequences.exact.oldest_recent(ends), sequences.device)
    recents = exact.recents.take_along_dim(held[:, None, FIRST_TOKENS:, None] % RECENT_TOKENS, 2)
    is_held = ((held >= 0) & (held < held.new_tensor(ends)[:, None]))[:, None, :, None]
    rows = exact_of(torch.cat([exact.firsts, recents], 2).where(is_held, 0), side)
    return Record(
        Tokens(codes, words), *(Scaled(each[..., : side.width], scales[..., 0]) for each, scales in (centres, rows))
    )


def write_record(sequences: Sequences, layer: int, side_index: int, record: Record) -> None:
    """The sequences already have their length, their marks and pages of their own."""
    length = sequences.length
    origin = length - record.tokens.codes.shape[2]
    with sequences.opened(layer, writes=True) as (store, exact):
        side = store.layout.sides[side_index]
        write_tokens(store, side, live_slots(store, sequences.context_between(origin, length)), record.tokens)
        if exact is None or record.centres is None or record.exact is None:
            return
        padding, (pages, has_page) = (0, side.padded_width - side.width), _pages(sequences, origin, length)
        centres, rows = ((pad(codes, padding), scales[..., None]) for codes, scales in (record.centres, record.exact))
        for target, source in zip(centres_of(store, side), centres, strict=True):
            target[pages[has_page]] = source.transpose(1, 2)[has_page]
        held = exact_slots(
            [0] * sequences.batch, sequences.exact.oldest_recent(sequences.slots(length)), store.pages.device
        )
        order = (held[:, FIRST_TOKENS:] % RECENT_TOKENS).argsort(1)[:, None, :, None]
        for firsts, recents, source in zip(
            exact_of(exact.firsts, side), exact_of(exact.recents, side), rows, strict=True
        ):
            firsts.copy_(source[:, :, :FIRST_TOKENS])
            recents.copy_(source[:, :, FIRST_TOKENS:].take_along_dim(order, 2))


def holding(
    policy: Policy,
    layer: int,
    store: Store,
    states: Pair,
    old: Sequences | None,
    origin: int,
    kept_sides: Iterable[int],
) -> Sequences:
    """Sequences for one layer, with `states` in place of what `old` holds from `origin` on.

    The `kept_sides`, 0 for keys and 1 for values, are among those states. They keep their codes.
    """
    (batch, _, tokens, _), length = states[0].shape, 0 if old is None else old.length_of(layer)
    if origin and policy.window and not length - policy.first_seen(length) <= tokens <= length:
        raise ValueError(f"A sliding layer that has seen {length} tokens cannot hold just these {tokens}.")
    alike = old if old is not None and (batch, tokens) == (old.batch, length - origin) else None
    start = length - tokens if origin and (alike is not None or policy.window) else 0
    new = with_room(policy, [0] * batch if alike is None else alike.shifts, store.pages.device, start, start + tokens)
    new.add_layer(layer, store)
    new.evicted = 0 if alike is None else alike.evicted
    if alike is not None:
        new.exact.mark(list(map(max, alike.exact.firsts, new.exact.firsts)), new.exact.recent_from)
    context = new.context_between(start, new.length)._replace(exact=new.exact.layers[layer])
    ops.write(new.pool.stores[layer], context, *states)
    for side in kept_sides:
        assert alike is not None
        recent_from = alike.exact.oldest_recent(alike.slots(length))
        new.exact.mark(alike.exact.firsts, recent_from)
        write_record(new, layer, side, read_record(alike, layer, side, origin))
        # The other side has no exact tokens before these.
        new.exact.mark(alike.exact.firsts, list(map(max, recent_from, new.slots(origin))))
    return new


def page_counts(sequences: Sequences, origin: int, length: int) -> list[int]:
    """For each sequence, of the pages that hold the positions between."""
    ends = zip(sequences.slots(origin), sequences.slots(length), strict=True)
    return [pages_for(end) - start // PAGE_TOKENS if start < end else 0 for start, end in ends]


def _pages(sequences: Sequences, origin: int, length: int) -> tuple[Tensor, Tensor]:
    """`[batch, pages]` each: those pages, and which of them a sequence has."""
    table, counts = sequences.table.tensor, page_counts(sequences, origin, length)
    offsets = torch.arange(max(counts, default=0), device=table.device)
    pages = offsets.new_tensor(sequences.slots(origin))[:, None] // PAGE_TOKENS + offsets
    has_page = offsets < offsets.new_tensor(counts)[:, None]
    return table.gather(1, pages % table.shape[1]).where(has_page, 0), has_page
