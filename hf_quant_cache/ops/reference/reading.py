"""From pages back to states."""

import torch
from torch import Tensor

from ... import formats
from ..arguments import Context, Exact, Store
from ..layout import FIRST_TOKENS, RECENT_TOKENS, Side
from ..tokens import centres_of, column_positions, exact_of, lengths_of, live_slots, read_tokens, shifts_of


def read(store: Store, context: Context, wanted: tuple[bool, bool]) -> tuple[Tensor | None, Tensor | None]:
    keys, values = (
        read_side(store, context, side, store.layout.dtype) if is_wanted else None
        for side, is_wanted in zip(store.layout.sides, wanted, strict=True)
    )
    return keys, values


def read_side(store: Store, context: Context, side: Side, dtype: torch.dtype) -> Tensor:
    slots = live_slots(store, context)
    codes, words = read_tokens(store, side, slots)
    if words is None:
        return formats.decode(codes, *static_scales(store, side, dtype)).where(slots.live[:, None, :, None], 0.0)
    states = formats.decode(codes, *formats.unpack_token_scales(words[..., None], side.code_type))
    if context.exact is not None:
        centres, scales = centres_of(store, side)
        centres = (centres[..., : side.width].float() * scales)[slots.page].transpose(1, 2)
        states = (states + centres).where(words[..., None] < 0, states)
        states = _with_exact_tokens(states, context, context.exact, side)
    states = formats.unrotate(states, side.rotation)
    if side.is_balanced:
        states = states / balance_of(store, side)
    largest = torch.finfo(dtype).max  # The code nearest to the largest float may lie just above it.
    return states.clamp(-largest, largest).to(dtype).where(slots.live[:, None, :, None], 0.0)


def static_scales(store: Store, side: Side, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scales and the zero points, each `[heads, 1, 1]`."""
    assert store.constants is not None
    constants = store.constants.to(dtype)[:, :, None, None]
    return constants[:, side.constants_at], constants[:, side.constants_at + 1]


def balance_of(store: Store, side: Side) -> Tensor:
    """`[heads, 1, width]`."""
    assert store.constants is not None
    return store.constants[:, None, side.constants_at : side.constants_at + side.width]


def marks_of(exact: Exact) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four marks, each int64 `[batch, 1]`."""
    first, recent_from, firsts, recents = exact.marks.long()[..., None].unbind(1)
    return first, recent_from, firsts.clamp(0, len(exact.firsts) - 1), recents.clamp(0, len(exact.recents) - 1)


def exact_states(rows: Tensor, side: Side, index: Tensor, row: Tensor) -> Tensor:
    """float32 `[batch, heads, tokens, width]`, from the rows at `index` `[batch, 1]` and `row` `[batch, tokens]`."""
    codes, scales = exact_of(rows[index[:, 0]], side)
    return (codes[..., : side.width] * scales).take_along_dim(row[:, None, :, None], 2)


def _with_exact_tokens(states: Tensor, context: Context, exact: Exact, side: Side) -> Tensor:
    first, recent_from, firsts, recents = marks_of(exact)
    slots, end = column_positions(context) - shifts_of(context), lengths_of(context) - shifts_of(context)
    is_first = (slots >= first) & (slots < first + FIRST_TOKENS)
    is_recent = slots >= recent_from.maximum(end - RECENT_TOKENS)
    for rows, index, row, is_exact in (
        (exact.firsts, firsts, (slots - first) % FIRST_TOKENS, is_first),
        (exact.recents, recents, slots % RECENT_TOKENS, is_recent),
    ):
        states = exact_states(rows, side, index, row).where(is_exact[:, None, :, None], states)
    return states
