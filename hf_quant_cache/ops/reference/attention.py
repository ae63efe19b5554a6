"""Attention over dequantized states."""

import torch
from torch import Tensor

from ..arguments import Context, Exact, Memo, Pair, Scoring, Store
from ..layout import Side
from ..tokens import column_positions, lengths_of, live_slots, shifts_of
from .reading import read_side, static_scales
from .writing import write

_SCORES_AT_ONCE = 1 << 24  # A long step over a long context would otherwise take gigabytes.


def attend(
    store: Store,
    context: Context,
    exact: Exact | None,
    query: Tensor,
    scoring: Scoring,
    new: Pair | None,
    own: Pair | None,
    return_lse: bool,
    memo: Memo,
) -> Tensor | tuple[Tensor, Tensor]:
    context = context._replace(exact=exact)
    if new is not None:
        write(store, context, *new)
    keys, values = (read_side(store, context, side, torch.float32) for side in store.layout.sides)
    return attend_to_states(store, context, (keys, values), query, scoring, own, return_lse)


def attend_to_states(
    store: Store, context: Context, states: Pair, query: Tensor, scoring: Scoring, own: Pair | None, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """`states` are what the context reads as."""
    keys, values = (side.float() for side in states)
    is_seen, positions, end = live_slots(store, context).live, column_positions(context), lengths_of(context)
    if own is not None:
        index, end = positions - end, end + own[0].shape[2]
        is_own = (index >= 0) & (positions < end) & (positions >= shifts_of(context))
        index = index.where(is_own, 0)[:, None, :, None]
        keys, values = (
            given.take_along_dim(index, 2).where(is_own[:, None, :, None], stored)
            for given, stored in zip(own, (keys, values), strict=True)
        )
        is_seen = is_seen | is_own
    if scoring.is_latent:
        keys, values = torch.cat([keys, values], 3), keys
    is_seen = is_seen[:, None, None]  # [batch, heads | 1, query length | 1, columns]
    if scoring.chosen is not None:
        is_seen = is_seen & _as_mask(scoring.chosen, context.columns, query.shape[1])
    if scoring.causal_window:
        ages = (end + torch.arange(-query.shape[2], 0, device=end.device))[:, :, None] - positions[:, None]
        is_seen = is_seen & ((ages >= 0) & (ages < scoring.causal_window))[:, None]
    if (mask := scoring.mask) is not None:
        is_seen = is_seen & mask if mask.dtype == torch.bool else mask.where(is_seen, -torch.inf)
    rows = query.float()
    if scoring.qk_scale is not None:
        rows = rows * _over_static_scale(scoring.qk_scale, store, store.layout.keys)[:, None]
    steps = max(_SCORES_AT_ONCE // max(len(rows) * rows.shape[1] * context.columns, 1), 1)
    parts = zip(rows.split(steps, 2), is_seen.expand(-1, -1, rows.shape[2], -1).split(steps, 2), strict=True)
    options = scoring.scale, scoring.softcap, scoring.sinks
    outputs, lses = zip(*(_attention_and_lse(part, keys, values, seen, *options) for part, seen in parts), strict=True)
    output, lse = torch.cat(outputs, 1), torch.cat(lses, 2)
    if scoring.v_scale is not None:
        output = output * _over_static_scale(scoring.v_scale, store, store.layout.values)
    return (output.to(query.dtype), lse.transpose(1, 2).contiguous()) if return_lse else output.to(query.dtype)


def float_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    """`ops.attend` over float `keys` and `values` `[batch, kv_heads, tokens, dim]`."""
    return _attention_and_lse(query, keys, values, mask, scale, softcap, sinks)[0]


def _attention_and_lse(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, softcap: float, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, heads, query_length, _ = query.shape
    scores = query.reshape(batch, keys.shape[1], -1, query.shape[3]) @ keys.mT
    scores = scores.view(batch, heads, query_length, -1).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(1, heads, 1, 1))
    # A row that sees nothing gets zeros, as from SDPA.
    weights = (scores - total.masked_fill(total == -torch.inf, 0.0)).exp().to(values.dtype)
    output = weights.view(batch, keys.shape[1], -1, keys.shape[2]) @ values
    return output.view(batch, heads, query_length, -1).transpose(1, 2).contiguous(), total[..., 0]


def _as_mask(chosen: Tensor, columns: int, heads: int) -> Tensor:
    places = chosen.where((chosen >= 0) & (chosen < columns), columns).long()
    mask = chosen.new_zeros(*chosen.shape[:3], columns + 1, dtype=torch.bool).scatter_(3, places, True)
    return mask[..., :columns].repeat_interleave(heads // chosen.shape[1], 1)


def _over_static_scale(scales: Tensor, store: Store, side: Side) -> Tensor:
    """`[query_heads, 1]`: what turns the static scale of each query head's KV head into its own."""
    return (scales.view(store.layout.heads, -1) / static_scales(store, side, torch.float32)[0][:, 0]).view(-1, 1)
