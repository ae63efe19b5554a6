"""How attention's splits end: each leaves a partial result, and the last one merges them into the output."""

import triton
import triton.language as tl

from .conversion import round_to
from .rotation import unrotate
from .softmax import LOG2_E, NO_SCORE


@triton.jit
def store_output(
    output: tl.tensor,
    sinks: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    weight: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Finish the softmax of `rows`, whose outputs are `total` `[rows, value span]` over `weight`, times 2^`top`."""
    query_head, is_row = head * T.group + rows // steps, rows < T.group * steps
    if sinks is not None:
        sink = tl.load(sinks + query_head, mask=is_row, other=0.0).to(tl.float32) * LOG2_E
        weight += tl.exp2(sink - top)
    total = unrotate(total / tl.where(weight == 0, 1.0, weight)[:, None], L.values.rotation)
    channels = tl.arange(0, L.values.span)[None, :]
    targets = (sequence.to(tl.int64) * steps + rows % steps) * (L.heads * T.group) + query_head
    total = round_to(total, output.dtype.element_ty).to(output.dtype.element_ty)
    tl.store(
        output + targets[:, None] * L.values.width + channels, total, is_row[:, None] & (channels < L.values.width)
    )


@triton.jit
def partial_pointers(partials: tl.tensor, slots: tl.tensor, slot_count: tl.tensor, SPAN: tl.constexpr) -> tl.tuple:
    """The scratch holds every slot's output, then every slot's maximum, then every slot's sum."""
    tops = partials + slot_count * SPAN + slots
    return partials + tl.expand_dims(slots, -1) * SPAN, tops, tops + slot_count


@triton.jit
def merge_splits(
    partials: tl.tensor,
    first_slot: tl.tensor,
    slot_count: tl.tensor,
    splits: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    ROWS: tl.constexpr = T.live_rows
    SPAN: tl.constexpr = L.values.span
    rows = tl.arange(0, ROWS)
    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, SPAN), tl.float32)
    for first in tl.range(0, splits, T.merge_splits, num_stages=1):
        split = (first + tl.arange(0, T.merge_splits))[:, None]
        slots = first_slot + tl.minimum(split, splits - 1) * T.live_rows + rows[None, :]  # [splits, rows]
        outputs, tops, weights = partial_pointers(partials, slots, slot_count, L.values.span)
        # Other multiprocessors wrote these, so this one's L1 cache must not answer.
        totals = tl.load(outputs + tl.arange(0, L.values.span)[None, None, :], cache_modifier=".cg")
        tops, weights = tl.load(tops, cache_modifier=".cg"), tl.load(weights, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(tops, 0))
        decay, shares = tl.exp2(top - new_top), tl.where(split < splits, tl.exp2(tops - new_top[None, :]), 0.0)
        weight = weight * decay + tl.sum(weights * shares, 0)
        total = total * decay[:, None] + tl.sum(totals * shares[:, :, None], 0)
        top = new_top
    return total, top, weight
