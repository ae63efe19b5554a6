"""All that sequences hold of their keys, or of their values, in a shape that does not depend on pages."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.arguments import Pair
from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS, Side
from ..ops.tokens import Tokens, centres_of, exact_of, live_slots, read_tokens, write_tokens
from .sequences import PAGE_TOKENS, Sequences, window_start


class Scaled(NamedTuple):
    codes: Tensor  # [batch, heads, rows, width]
    scales: Tensor  # float32 [batch, heads, rows]


class Record(NamedTuple):
    """The newest tokens. Centred formats have the other two parts."""

    tokens: Tokens
    centres: Scaled | None = None  # A row for each page that holds any of the tokens.
    exact: Scaled | None = None  # The positions of `exact_positions`; zero where the sequence has no such token.


def exact_positions(firsts: Tensor, recent_from: int) -> Tensor:
    """`[batch, FIRST_TOKENS + RECENT_TOKENS]`, given each sequence's first position `[batch]`."""
    recent = recent_from + torch.arange(RECENT_TOKENS, device=firsts.device)
    return torch.cat(
        [firsts[:, None] + torch.arange(FIRST_TOKENS, device=firsts.device), recent.expand(len(firsts), -1)], 1
    )


def oldest_recent(sequences: Sequences) -> int:
    return max(sequences.recent_from, sequences.length - RECENT_TOKENS)


def read_record(sequences: Sequences, side: Side, origin: int) -> Record:
    store, exact = sequences.store, sequences.exact
    tokens = read_tokens(store, side, live_slots(store, sequences.context_from(origin)))
    if exact is None:
        return Record(tokens)
    centres = [part[_pages(sequences, origin)].transpose(1, 2) for part in centres_of(store, side)]
    positions = exact_positions(exact.marks[:, 0], oldest_recent(sequences))
    is_held = ((positions >= 0) & (positions < sequences.length))[:, None, :, None]
    rows = torch.cat([exact.firsts, exact.recents.roll(-oldest_recent(sequences), 2)], 2).where(is_held, 0)
    return Record(
        tokens, *(Scaled(codes[..., : side.width], scales[..., 0]) for codes, scales in (centres, exact_of(rows, side)))
    )


def write_record(sequences: Sequences, side: Side, record: Record) -> None:
    """The sequences already have their length, their marks and pages of their own."""
    store, exact, origin = sequences.store, sequences.exact, sequences.length - record.tokens.codes.shape[2]
    write_tokens(store, side, live_slots(store, sequences.context_from(origin)), record.tokens)
    if exact is None or record.centres is None or record.exact is None:
        return
    padding = (0, side.padded_width - side.width)
    centres, rows = ((pad(codes, padding), scales[..., None]) for codes, scales in (record.centres, record.exact))
    for target, source in zip(centres_of(store, side), centres, strict=True):
        target[_pages(sequences, origin)] = source.transpose(1, 2)
    for firsts, recents, source in zip(exact_of(exact.firsts, side), exact_of(exact.recents, side), rows, strict=True):
        firsts.copy_(source[:, :, :FIRST_TOKENS])
        recents.copy_(source[:, :, FIRST_TOKENS:].roll(oldest_recent(sequences), 2))


def replaced(old: Sequences, origin: int, empty: Sequences, states: Pair, kept_sides: Iterable[int]) -> Sequences:
    """Sequences like `empty`, with `states` in place of what `old` holds from `origin` on.

    The `kept_sides`, 0 for keys and 1 for values, are among those states. They keep their codes.
    """
    tokens = states[0].shape[2]
    if origin and not old.length - window_start(old.length, old.window) <= tokens <= old.length:
        raise ValueError(f"A sliding layer that has seen {old.length} tokens cannot hold just these {tokens}.")
    store = old.store._replace(pages=old.pool.allocate(0)) if kept_sides else empty.store
    new = Sequences(store, empty.batch, old.window, old.length - tokens if origin else 0)
    if (empty.batch, tokens) == (old.batch, old.length - origin):
        new.skip_padding(old.firsts)
    new.append(*states, keep_from=0)
    for side in (store.layout.sides[index] for index in kept_sides):
        new.mark(old.firsts, oldest_recent(old))
        write_record(new, side, read_record(old, side, origin))
        new.mark(old.firsts, max(oldest_recent(old), origin))  # The other side has no exact tokens before these.
    return new


def page_count(origin: int, length: int) -> int:
    return -(-length // PAGE_TOKENS) - origin // PAGE_TOKENS if origin < length else 0


def _pages(sequences: Sequences, origin: int) -> Tensor:
    """`[batch, pages]`."""
    table = sequences.table.tensor
    pages = origin // PAGE_TOKENS + torch.arange(page_count(origin, sequences.length), device=table.device)
    return table[:, pages % table.shape[1]]
