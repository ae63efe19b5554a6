"""From states to pages."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import formats
from ..arguments import Context, Exact, Store
from ..layout import FIRST_TOKENS, RECENT_TOKENS, Side
from ..tokens import Slots, Tokens, centres_of, exact_of, find_slots, lengths_of, put, shifts_of, write_tokens
from .reading import balance_of, exact_states, marks_of, static_scales


@torch.no_grad()
def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    count, page_tokens = keys.shape[2], store.layout.page_tokens
    if not count:
        return
    shifts = shifts_of(context)
    end = lengths_of(context) - shifts  # From here on, each sequence's positions count from its own slot 0.
    start = end - count
    # Whole pages, from the one that takes the first new token.
    offsets = torch.arange((count + 2 * page_tokens - 2) // page_tokens * page_tokens, device=end.device)
    positions = start // page_tokens * page_tokens + offsets
    is_written = (positions < end) & (end + shifts <= context.origin + context.columns)
    is_new = is_written & (positions >= start) & (positions >= 0)
    fits_table = positions // page_tokens > (end - 1) // page_tokens - context.block_table.shape[1]
    slots = find_slots(store, context, positions + shifts, is_written & fits_table)
    for side, states in zip(store.layout.sides, (keys, values), strict=True):
        states = _rotated(store, side, states).take_along_dim(
            (positions - start).clamp(0, count - 1)[:, None, :, None], 2
        )
        if context.exact is None:
            write_tokens(store, side, slots._replace(live=slots.live & is_new), _quantize(store, side, states))
        else:
            _write_centred(store, side, context.exact, slots, positions, start, states)
            _write_exact(side, context.exact, positions, is_new, end, states)


@torch.no_grad()
def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    slots, page_tokens = slots[None], store.layout.page_tokens
    live = (slots >= 0) & (slots < len(store.pages) * page_tokens)
    where = Slots((slots // page_tokens).where(live, 0), slots % page_tokens, live)
    for side, states in zip(store.layout.sides, (keys, values), strict=True):
        write_tokens(store, side, where, _quantize(store, side, _rotated(store, side, states.transpose(0, 1)[None])))


def _rotated(store: Store, side: Side, states: Tensor) -> Tensor:
    if not side.is_dynamic:
        return states
    return formats.rotate(
        states.float() * balance_of(store, side) if side.is_balanced else states.float(), side.rotation
    )


def _quantize(store: Store, side: Side, states: Tensor, is_centred: Tensor | None = None) -> Tokens:
    if not side.is_dynamic:
        return Tokens(formats.encode(states, *static_scales(store, side, states.dtype), side.code_type), None)
    codes, scale, zero = formats.quantize_tokens(states, side.code_type)
    return Tokens(codes, formats.pack_token_scales(scale, zero, side.code_type, is_centred)[..., 0])


def _write_centred(
    store: Store, side: Side, exact: Exact, slots: Slots, positions: Tensor, start: Tensor, states: Tensor
) -> None:
    """Fit the centre of each page whose earlier tokens are all still exact, and quantize those anew with the new ones.

    So a page's centre is the mean of all its tokens if they come at once, and of its first `RECENT_TOKENS` if they
    come one by one. Padding and the first tokens are unlike the rest: they neither count nor are centred.
    """
    page_tokens = store.layout.page_tokens
    first, recent_from, _, recents = marks_of(exact)
    is_ordinary = positions >= first + FIRST_TOKENS
    oldest = (positions // page_tokens * page_tokens).maximum(first + FIRST_TOKENS)
    is_fitted = (oldest >= start) | ((oldest >= recent_from) & (oldest > start - RECENT_TOKENS))
    earlier = exact_states(exact.recents, side, recents, positions % RECENT_TOKENS)
    states = states.where((positions >= start)[:, None, :, None], earlier)

    is_finite = states.isfinite().all(-1, keepdim=True)
    counts = is_finite & states.any(-1, keepdim=True) & (slots.live & is_ordinary)[:, None, :, None]
    # Divided first, so that the sum cannot overflow. Its order is each backend's own.
    sums = (states * (1 / 64)).where(counts, 0.0).unflatten(2, (-1, page_tokens)).sum(3)
    means = sums * (64 / counts.unflatten(2, (-1, page_tokens)).sum(3).clamp(min=1))
    codes, scale = formats.quantize_symmetric(pad(means, (0, side.padded_width - side.width)), torch.int8)
    centres, scales = centres_of(store, side)
    pages, is_stored = slots.page[:, ::page_tokens], (slots.live & is_fitted)[:, ::page_tokens]
    put(centres, (pages,), codes.to(centres.dtype), is_stored)
    put(scales, (pages,), scale, is_stored)

    centred = states - (centres[slots.page, :, : side.width].float() * scales[slots.page]).transpose(1, 2)
    is_centred = formats.is_narrower(centred, states) & is_finite & is_ordinary[:, None, :, None]
    live = slots.live & ((positions >= start) | (is_fitted & is_ordinary))
    tokens = _quantize(store, side, centred.where(is_centred, states), is_centred)
    write_tokens(store, side, slots._replace(live=live), tokens)


def _write_exact(side: Side, exact: Exact, positions: Tensor, is_new: Tensor, end: Tensor, states: Tensor) -> None:
    first, _, firsts, recents = marks_of(exact)
    steps = torch.arange(RECENT_TOKENS, device=end.device)
    oldest, newest = first + steps[:FIRST_TOKENS], end - 1 - steps
    for rows, index, kept, row in (
        (exact.firsts, firsts, oldest, oldest - first),
        (exact.recents, recents, newest, newest % RECENT_TOKENS),
    ):
        token = (kept - positions[:, :1]).clamp(0, positions.shape[1] - 1)
        is_stored = is_new.gather(1, token) & (positions.gather(1, token) == kept)
        chosen = pad(states.take_along_dim(token[:, None, :, None], 2), (0, side.padded_width - side.width))
        for target, source in zip(exact_of(rows, side), formats.quantize_symmetric(chosen, torch.int16), strict=True):
            put(target, (index, row), source, is_stored)
