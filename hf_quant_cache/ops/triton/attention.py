"""Split decode attention over the codes, in one launch.

A program has one split of one KV head's context, and packs the query rows that share the head into its matrix
products. The last program of a head to finish merges the splits.
"""

import triton
import triton.language as tl

from .addressing import TILE, live_range, load_codes, load_value_tiles, locate_tiles, scale_pointers
from .conversion import INT4, INT8, codes_as_half, half_unit
from .launch import PLACE_UNSPECIALIZED, strides_of
from .overlay import CENTRE_ROW, is_first, load_centre, load_rows, positions_of
from .rotation import rotate
from .softmax import LOG2_E, NO_SCORE, add_block, score_block
from .splits import merge_splits, partial_pointers, store_output


@triton.jit
def _normalised(query: tl.tensor) -> tl.tuple:
    """float32 `[rows, width]` as float16 and a power of two per row: a bfloat16 query may not fit float16."""
    exponent = (tl.max(tl.abs(query), 1).to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.minimum(tl.maximum(exponent, 1), 253)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return (query * inverse[:, None]).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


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
    overlay: tl.tensor,
    marks: tl.tensor,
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
    KEYS: tl.constexpr = L.keys
    VALUES: tl.constexpr = L.values
    ROWS: tl.constexpr = T.rows
    BLOCK: tl.constexpr = T.block
    VALUE_SPAN: tl.constexpr = VALUES.span
    KEYS_DYNAMIC: tl.constexpr = key_scales.dtype.element_ty == tl.int32
    VALUES_DYNAMIC: tl.constexpr = value_scales.dtype.element_ty == tl.int32
    program, split = tl.program_id(0), tl.program_id(1)
    row_blocks = tl.cdiv(T.group * steps, ROWS)
    sequence, head = program // row_blocks // L.heads, program // row_blocks % L.heads
    first_row = program % row_blocks * ROWS

    # The grid is fixed for a CUDA graph's sake; the length decides how many of its splits have work.
    _, start, stop = live_range(end, ends, ends_step, sequence, reach, origin, columns)
    blocks = tl.where(start < stop, tl.cdiv(stop, BLOCK) - start // BLOCK, 0)
    work = blocks + (0 if overlay is None else T.min_blocks)  # The last split takes the exact tokens as well.
    split_blocks = tl.maximum(tl.cdiv(work, tl.num_programs(1)), T.min_blocks)
    splits = tl.maximum(tl.cdiv(work, split_blocks), 1)
    if split >= splits:
        return
    first_block = start // BLOCK + split * split_blocks
    first_ring_tile = first_block * (BLOCK // TILE) % page_tiles

    # Row `r` is step `r % steps` of the `r // steps`-th query head of the group. Spare rows repeat the last one.
    rows = first_row + tl.arange(0, ROWS)
    source_rows = tl.minimum(rows, T.group * steps - 1)
    query_head, step = (head * T.group + source_rows // steps).to(tl.int64), (source_rows % steps).to(tl.int64)
    channels = tl.arange(0, KEYS.span)[None, :]
    query += sequence.to(tl.int64) * query_batch_stride
    query_rows = query + query_head * query_head_stride + step * query_step_stride
    q = tl.load(query_rows[:, None] + channels, mask=channels < KEYS.width, other=0.0)
    rotated = rotate(q.to(tl.float32), KEYS.rotation)
    q, row_scale = _normalised(rotated)
    key_unit, value_unit = half_unit(KEYS.code, KEYS.conversion), half_unit(VALUES.code, KEYS.conversion)
    score_unit = scale * (LOG2_E if softcap is None else 1.0)
    row_scale *= score_unit * key_unit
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

    centre_score = tl.zeros((ROWS,), tl.float32)
    rounded_stop = stop
    if overlay is not None:
        own = sequence * L.heads + head
        first_exact, recent_from = tl.load(marks + 2 * own), tl.load(marks + 2 * own + 1)
        rounded_stop = tl.minimum(stop, recent_from)
        centre_score = tl.sum(rotated * load_centre(overlay, own, L, KEYS), 1) * score_unit
        value_centre = load_centre(overlay, own, L, VALUES)
    queries = (q, row_scale, row_offset, centre_score)

    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    state = (tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS, VALUE_SPAN), tl.float32), sums, sums, sums)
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
        keys = load_codes(key_codes, base, tiles, slots, KEYS)
        values = load_value_tiles(value_codes, base, whole_tiles, VALUES)
        key_words = tl.load(scale_pointers(key_scales, base, tiles, slots))[None, :] if KEYS_DYNAMIC else None
        value_words = tl.load(scale_pointers(value_scales, base, tiles, slots))[None, :] if VALUES_DYNAMIC else None
        positions = (first + tl.arange(0, BLOCK))[None, :]
        is_live = found[None, :] & (positions >= start) & (positions < rounded_stop)
        if overlay is not None:
            is_live &= ~is_first(positions, first_exact)

        keys = codes_as_half(keys, KEYS.code, KEYS.conversion, False)
        scores, is_seen = score_block(keys, key_words, queries, is_live, mask, positions, softcap, KEYS)
        values = codes_as_half(values, VALUES.code, VALUES.conversion, True)
        state = add_block(state, scores, is_seen, values, value_words, VALUES)

    if overlay is not None:  # noqa: SIM102 - one condition is settled at compile time, the other at run time.
        if split == splits - 1:
            exact = tl.arange(0, BLOCK)
            exact_keys = load_rows(overlay, own, exact, exact < CENTRE_ROW, L, KEYS)
            exact_values = load_rows(overlay, own, exact, exact < CENTRE_ROW, L, VALUES)
            held = positions_of(exact, first_exact, recent_from)[None, :]
            is_held = (held >= start) & (held < stop)
            word = own.to(tl.int64) * page_tiles * TILE + tl.maximum(held, 0) % (page_tiles * TILE)
            exact_words = tl.load(key_scales + word), tl.load(value_scales + word)
            exact_scores, counts = score_block(exact_keys, exact_words[0], queries, is_held, mask, held, softcap, KEYS)
            state = add_block(state, exact_scores, counts, exact_values, exact_words[1], VALUES)

    top, total, probabilities, zero_terms, centred = state
    weight = tl.sum(probabilities, 1)
    total *= value_unit
    if not VALUES_DYNAMIC:
        total -= weight[:, None] * tl.load(value_scales + 2 * head + 1)
        if v_scale is not None:
            total *= tl.load(v_scale + query_head)[:, None]
        else:
            total *= tl.load(value_scales + 2 * head)
    elif VALUES.code == INT8 or VALUES.code == INT4:
        total -= tl.sum(zero_terms, 1)[:, None]
    if overlay is not None:
        total += tl.sum(centred, 1)[:, None] * value_centre
    if splits == 1:
        store_output(output, sinks, sequence, head, rows, steps, total, top, weight, L, T)
        return

    slot_count = tl.num_programs(0) * tl.num_programs(1) * T.live_rows
    first_slot = program * tl.num_programs(1) * T.live_rows
    is_row = tl.arange(0, ROWS) < T.live_rows
    own_slots = first_slot + split * T.live_rows + tl.arange(0, ROWS)
    outputs, tops, weights_out = partial_pointers(partials, own_slots, slot_count, VALUE_SPAN)
    tl.store(outputs + tl.arange(0, VALUE_SPAN)[None, :], total, mask=is_row[:, None])
    tl.store(tops, top, mask=is_row)
    tl.store(weights_out, weight, mask=is_row)
    tl.debug_barrier()  # All threads have stored before one of them takes the ticket.
    if tl.atomic_add(tickets + program, 1, sem="acq_rel") == splits - 1:
        tl.store(tickets + program, 0)
        merged, merged_top, merged_weight = merge_splits(partials, first_slot, slot_count, splits, L, T)
        live_rows = first_row + tl.arange(0, T.live_rows)
        store_output(output, sinks, sequence, head, live_rows, steps, merged, merged_top, merged_weight, L, T)
