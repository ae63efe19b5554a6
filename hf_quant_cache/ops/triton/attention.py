"""Split decode attention over the codes, in one launch.

A program has one split of one KV head's context, and packs the query rows that share the head into its matrix
products. The last program of a head to finish merges the splits.
"""

import triton
import triton.language as tl

from .addressing import TILE, live_range, load_codes, load_value_tiles, locate_tiles, scale_pointers
from .conversion import INT8, codes_as_half, half_unit, round_to, unpack_token_scales
from .launch import PLACE_UNSPECIALIZED, strides_of

LOG2_E = tl.constexpr(1.4426950408889634)
# Weights go up to 2^HEADROOM rather than 1, which keeps the small ones normal in float16.
HEADROOM = tl.constexpr(12.0)
# Stands for minus infinity in a running maximum, where `-inf - -inf` would be NaN.
NO_SCORE = tl.constexpr(-3.0e38)


@triton.jit
def _normalised(query: tl.tensor) -> tl.tuple:
    """float32 `[rows, width]` as float16 and a power of two per row: a bfloat16 query may not fit float16."""
    exponent = (tl.max(tl.abs(query), 1).to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.minimum(tl.maximum(exponent, 1), 253)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return (query * inverse[:, None]).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _soft_cap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    x = scores * (1 / cap)
    decay, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
    # Near zero, `1 - decay` would lose the digits that `cap` then magnifies.
    near = scores * (1 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))))
    far = (1 - decay) / (1 + decay) * cap
    return tl.where(tl.abs(x) < 0.25, near, tl.where(x < 0, -far, far))


@triton.jit
def _store_output(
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
    total = total / tl.where(weight == 0, 1.0, weight)[:, None]
    channels = tl.arange(0, L.value_span)[None, :]
    targets = (sequence.to(tl.int64) * steps + rows % steps) * (L.heads * T.group) + query_head
    total = round_to(total, output.dtype.element_ty).to(output.dtype.element_ty)
    tl.store(output + targets[:, None] * L.value_width + channels, total, is_row[:, None] & (channels < L.value_width))


@triton.jit
def _partial_pointers(partials: tl.tensor, slots: tl.tensor, slot_count: tl.tensor, SPAN: tl.constexpr) -> tl.tuple:
    """The scratch holds every slot's output, then every slot's maximum, then every slot's sum."""
    tops = partials + slot_count * SPAN + slots
    return partials + tl.expand_dims(slots, -1) * SPAN, tops, tops + slot_count


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    first_slot: tl.tensor,
    slot_count: tl.tensor,
    splits: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    ROWS: tl.constexpr = T.live_rows
    SPAN: tl.constexpr = L.value_span
    rows = tl.arange(0, ROWS)
    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, SPAN), tl.float32)
    for first in tl.range(0, splits, T.merge_splits, num_stages=1):
        split = (first + tl.arange(0, T.merge_splits))[:, None]
        slots = first_slot + tl.minimum(split, splits - 1) * T.live_rows + rows[None, :]  # [splits, rows]
        outputs, tops, weights = _partial_pointers(partials, slots, slot_count, L.value_span)
        # Other multiprocessors wrote these, so this one's L1 cache must not answer.
        totals = tl.load(outputs + tl.arange(0, L.value_span)[None, None, :], cache_modifier=".cg")
        tops, weights = tl.load(tops, cache_modifier=".cg"), tl.load(weights, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(tops, 0))
        decay, shares = tl.exp2(top - new_top), tl.where(split < splits, tl.exp2(tops - new_top[None, :]), 0.0)
        weight = weight * decay + tl.sum(weights * shares, 0)
        total = total * decay[:, None] + tl.sum(totals * shares[:, :, None], 0)
        top = new_top
    return total, top, weight


@triton.jit(
    do_not_specialize=[
        *PLACE_UNSPECIALIZED,
        *("query", *strides_of("query"), "mask", *strides_of("mask"), "sinks", "qk_scale", "v_scale"),
    ]
)
def attention_kernel(
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    end: tl.tensor,
    ends: tl.tensor,
    ends_step: tl.tensor,
    reach: tl.tensor,
    origin: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    page_tiles: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    query: tl.tensor,  # [batch, heads * group, steps, key width]
    query_batch_stride: tl.int64,
    query_head_stride: tl.int64,
    query_step_stride: tl.int64,
    mask: tl.tensor,  # [batch, heads * group, steps, columns] through strides that may be 0, or None
    mask_batch_stride: tl.int64,
    mask_head_stride: tl.int64,
    mask_step_stride: tl.int64,
    sinks: tl.tensor,
    qk_scale: tl.tensor,  # [heads * group] in place of the keys' static scales, or None
    v_scale: tl.tensor,
    output: tl.tensor,  # [batch, steps, heads * group, value width]
    partials: tl.tensor,
    tickets: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = T.rows
    BLOCK: tl.constexpr = T.block
    VALUE_SPAN: tl.constexpr = L.value_span
    KEYS_DYNAMIC: tl.constexpr = key_scales.dtype.element_ty == tl.int32
    VALUES_DYNAMIC: tl.constexpr = value_scales.dtype.element_ty == tl.int32
    program, split = tl.program_id(0), tl.program_id(1)
    row_blocks = tl.cdiv(T.group * steps, ROWS)
    sequence, head = program // row_blocks // L.heads, program // row_blocks % L.heads
    first_row = program % row_blocks * ROWS

    # The grid is fixed for a CUDA graph's sake; the length decides how many of its splits have work.
    _, start, stop = live_range(end, ends, ends_step, sequence, reach, origin, columns)
    blocks = tl.where(start < stop, tl.cdiv(stop, BLOCK) - start // BLOCK, 0)
    split_blocks = tl.maximum(tl.cdiv(blocks, tl.num_programs(1)), T.min_blocks)
    splits = tl.maximum(tl.cdiv(blocks, split_blocks), 1)
    if split >= splits:
        return
    first_block = start // BLOCK + split * split_blocks
    first_ring_tile = first_block * (BLOCK // TILE) % page_tiles

    # Row `r` is step `r % steps` of the `r // steps`-th query head of the group. Spare rows repeat the last one.
    rows = first_row + tl.arange(0, ROWS)
    source_rows = tl.minimum(rows, T.group * steps - 1)
    query_head, step = (head * T.group + source_rows // steps).to(tl.int64), (source_rows % steps).to(tl.int64)
    channels = tl.arange(0, L.key_span)[None, :]
    query += sequence.to(tl.int64) * query_batch_stride
    query_rows = query + query_head * query_head_stride + step * query_step_stride
    q = tl.load(query_rows[:, None] + channels, mask=channels < L.key_width, other=0.0)
    q, row_scale = _normalised(q.to(tl.float32))
    key_unit, value_unit = half_unit(L.key_type, L.conversion), half_unit(L.value_type, L.conversion)
    row_scale *= scale * key_unit * (LOG2_E if softcap is None else 1.0)
    if qk_scale is not None:
        row_scale *= tl.load(qk_scale + query_head)
    elif not KEYS_DYNAMIC:
        row_scale *= tl.load(key_scales + 2 * head)
    # What one unit of the keys' zero point takes from each row's score.
    row_offset = tl.sum(q.to(tl.float32), 1) * row_scale / key_unit
    if not KEYS_DYNAMIC:
        row_offset *= tl.load(key_scales + 2 * head + 1)
    if mask is not None:
        mask += sequence.to(tl.int64) * mask_batch_stride - origin
        if T.mask_has_rows:
            mask = (mask + query_head * mask_head_stride + step * mask_step_stride)[:, None]

    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS, VALUE_SPAN), tl.float32)
    # Summed over tokens only after the loop: each such sum makes the warps wait for each other.
    probabilities = tl.zeros((ROWS, BLOCK), tl.float32)
    zero_terms = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in tl.range(0, tl.minimum(split_blocks, blocks - split * split_blocks), num_stages=T.stages):
        first = (first_block + index) * BLOCK
        ring_tile = first_ring_tile + index * (BLOCK // TILE)
        ring_tile -= tl.where(ring_tile >= page_tiles, page_tiles, 0)
        tiles, slots = tl.arange(0, BLOCK) // TILE, tl.arange(0, BLOCK) % TILE
        base, tiles, found = locate_tiles(
            first, ring_tile, tiles, sequence, head, pages, page_tiles, table, table_width, L
        )
        whole_tiles = locate_tiles(
            first, ring_tile, tl.arange(0, BLOCK // TILE), sequence, head, pages, page_tiles, table, table_width, L
        )[1]
        # Loads are unmasked, so slots without a token give any finite values; their weights are zero.
        keys = load_codes(key_codes, base, tiles, slots, L.key_width, L.key_span, False)
        values = load_value_tiles(value_codes, base, whole_tiles, L.value_width, VALUE_SPAN)
        positions = (first + tl.arange(0, BLOCK))[None, :]
        is_seen = found[None, :] & (positions >= start) & (positions < stop)

        # The codes are the left operand of both products: that side takes 16 lines, the other only 8 query rows.
        scores = tl.trans(tl.dot(codes_as_half(keys, L.key_type, L.conversion, False), tl.trans(q)))
        scores *= row_scale[:, None]
        if KEYS_DYNAMIC:
            key_scale, key_zero = unpack_token_scales(tl.load(scale_pointers(key_scales, base, tiles, slots))[None, :])
            if L.key_type == INT8:
                scores -= row_offset[:, None] * key_zero
            scores *= key_scale
        else:
            scores -= row_offset[:, None]
        if softcap is not None:
            scores = _soft_cap(scores, softcap) * LOG2_E
        if mask is not None:
            entries = tl.load(mask + positions, mask=is_seen, other=0)
            if entries.dtype.is_floating():
                bias = entries.to(tl.float32) * LOG2_E
                scores += bias
                is_seen &= bias != float("-inf")
            else:
                is_seen = entries != 0
        scores = tl.where(is_seen, scores, float("-inf"))

        # The running maximum is that of probability times value scale, since that product is what becomes float16.
        if VALUES_DYNAMIC:
            words = tl.load(scale_pointers(value_scales, base, tiles, slots))[None, :]
            value_scale, value_zero = unpack_token_scales(words)
            exponent = (((words >> 23) & 255) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + 127)
            new_top = tl.maximum(top, tl.max(scores + exponent, 1) - HEADROOM)
        else:
            new_top = tl.maximum(top, tl.max(scores, 1) - HEADROOM)
        decay, weights = tl.exp2(top - new_top)[:, None], tl.exp2(scores - new_top[:, None])
        top = new_top
        probabilities = probabilities * decay + weights
        if VALUES_DYNAMIC:
            weights *= tl.where(is_seen, value_scale, 0.0)
            if L.value_type == INT8:
                zero_terms = zero_terms * decay + weights * value_zero
        value_halves = codes_as_half(values, L.value_type, L.conversion, True)
        total = tl.trans(tl.dot(value_halves, tl.trans(weights.to(tl.float16)), tl.trans(total * decay)))

    weight = tl.sum(probabilities, 1)
    total *= value_unit
    if not VALUES_DYNAMIC:
        total -= weight[:, None] * tl.load(value_scales + 2 * head + 1)
        if v_scale is not None:
            total *= tl.load(v_scale + query_head)[:, None]
        else:
            total *= tl.load(value_scales + 2 * head)
    elif L.value_type == INT8:
        total -= tl.sum(zero_terms, 1)[:, None]
    if splits == 1:
        _store_output(output, sinks, sequence, head, rows, steps, total, top, weight, L, T)
        return

    slot_count = tl.num_programs(0) * tl.num_programs(1) * T.live_rows
    first_slot = program * tl.num_programs(1) * T.live_rows
    is_live = tl.arange(0, ROWS) < T.live_rows
    own_slots = first_slot + split * T.live_rows + tl.arange(0, ROWS)
    outputs, tops, weights_out = _partial_pointers(partials, own_slots, slot_count, VALUE_SPAN)
    tl.store(outputs + tl.arange(0, VALUE_SPAN)[None, :], total, mask=is_live[:, None])
    tl.store(tops, top, mask=is_live)
    tl.store(weights_out, weight, mask=is_live)
    tl.debug_barrier()  # All threads have stored before one of them takes the ticket.
    if tl.atomic_add(tickets + program, 1, sem="acq_rel") == splits - 1:
        tl.store(tickets + program, 0)
        merged, merged_top, merged_weight = _merge_splits(partials, first_slot, slot_count, splits, L, T)
        live_rows = first_row + tl.arange(0, T.live_rows)
        _store_output(output, sinks, sequence, head, live_rows, steps, merged, merged_top, merged_weight, L, T)
