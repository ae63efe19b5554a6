"""How attention's splits end. They merge up a tree: of each `T.fan_in`, the last to finish goes on with their sum."""

import triton
import triton.language as tl

from .softmax import NO_SCORE


@triton.jit
def _partial_pointers(partials: tl.tensor, split: tl.tensor, SPAN: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """To the three parts of a split's state."""
    rows = tl.arange(0, T.rows)
    partials += split * (T.rows * (SPAN + 2))
    tops = partials + T.rows * SPAN + rows
    return tops, partials + (rows[:, None] * SPAN + tl.arange(0, SPAN)[None, :]), tops + T.rows


@triton.jit
def _merge(
    partials: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    is_row: tl.tensor,
    SPAN: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """The sum of `count` states. Other multiprocessors wrote them, so this one's L1 cache must not answer."""
    top, weight = tl.full((T.rows,), NO_SCORE, tl.float32), tl.zeros((T.rows,), tl.float32)
    total = tl.zeros((T.rows, SPAN), tl.float32)
    for member in tl.range(0, count, num_stages=1, loop_unroll_factor=T.merge_unroll):
        tops, totals, weights = _partial_pointers(partials, first + member * stride, SPAN, T)
        own_top = tl.load(tops, is_row, NO_SCORE, cache_modifier=".cg")
        new_top = tl.maximum(top, own_top)
        decay, share = tl.exp2(top - new_top), tl.exp2(own_top - new_top)
        top, weight = new_top, tl.fma(tl.load(weights, is_row, 0.0, cache_modifier=".cg"), share, weight * decay)
        own_total = tl.load(totals, is_row[:, None], 0.0, cache_modifier=".cg")
        total = tl.fma(own_total, share[:, None], total * decay[:, None])
    return top, total, weight


@triton.jit
def merge_splits(
    state: tl.tuple,
    partials: tl.tensor,
    tickets: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    is_row: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """Whether this program was the last of all, and if so the state of all the splits."""
    top, total, weight = state
    SPAN: tl.constexpr = total.shape[1]
    stride, is_last = tl.full((), 1, tl.int32), tl.full((), True, tl.int1)
    first_ticket = tl.zeros((), tl.int32)  # Of a level. AMD's compiler fails on a pointer that a `while` advances.
    while is_last & (splits > 1):
        tops, totals, weights = _partial_pointers(partials, split * stride, SPAN, T)
        tl.store(tops, top, is_row)
        tl.store(totals, total, is_row[:, None])
        tl.store(weights, weight, is_row)
        split //= T.fan_in
        members = tl.minimum(splits - split * T.fan_in, T.fan_in)
        tl.debug_barrier()  # All threads have stored before one of them takes the ticket.
        is_last = tl.atomic_add(tickets + first_ticket + split, 1, sem="acq_rel") == members - 1
        if is_last:
            tl.store(tickets + first_ticket + split, 0)
        top, total, weight = _merge(
            partials, split * T.fan_in * stride, stride, tl.where(is_last, members, 0), is_row, SPAN, T
        )
        tl.debug_barrier()  # All threads have loaded before the sum takes the first member's place.
        splits = tl.cdiv(splits, T.fan_in)
        first_ticket += splits
        stride *= T.fan_in
    return is_last, (top, total, weight)
