"""A few query rows over the codes. Memory bounds this, so scales go on the scores and weights, not on the codes."""

import triton
import triton.language as tl

from .addressing import TILE, Head, find_pages, is_first, load_centre, locate, word_pointers
from .softmax import NO_SCORE, Query, Rows, exponent_of, product, restrict, weigh
from .unpacking import as_strands, int8_as_half, join_strands, load_strands, unpack_token_scales


@triton.jit
def centre_as_half(page: tl.tensor, L: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Finite codes `[1, span]` whatever the page holds, and their scale."""
    codes, scale = load_centre(page, L, S)
    half = tl.where(tl.abs(codes) < float("inf"), codes, 0.0) if L.has_half_centres else int8_as_half(codes, S)
    return half, scale


@triton.jit
def is_coded(h: Head, rows: Rows, first: tl.tensor, BLOCK: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Which tokens of a block are read from their codes."""
    positions = first + tl.arange(0, BLOCK)
    found = find_pages(h, first if L.page_tokens % BLOCK == 0 else positions, L)[1]
    count = tl.where(found, tl.maximum(tl.minimum(rows.stop, rows.exact_from) - rows.start, 0), 0)
    is_live = (positions - rows.start).to(tl.uint32) < count.to(tl.uint32)
    return is_live & ~is_first(h, positions) if L.is_centred else is_live


@triton.jit
def _score(q: tl.tuple, keys: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """`[rows, tokens]`, from strands. Keys of one line stand for every token."""
    scores = tl.zeros((T.rows, T.block), tl.float32)
    for strand in tl.static_range(len(q)):
        scores = product(q[strand], tl.trans(tl.broadcast_to(keys[strand], (T.block, q[0].shape[1]))), scores, T)
    return scores


@triton.jit
def _add(totals: tl.tuple, weights: tl.tensor, values: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """The strands of `totals + weights @ values`. Values of one line stand for every token."""
    weights = weights.to(tl.float16)
    sums = ()
    for strand in tl.static_range(len(totals)):
        lines = tl.broadcast_to(values[strand], (T.block, totals[0].shape[1]))
        sums += (product(weights, lines, totals[strand], T),)  # type: ignore[assignment]
    return sums


@triton.jit
def decode_blocks(
    h: Head,
    rows: Rows,
    query: Query,
    first_block: tl.tensor,
    blocks: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """The state after `blocks` blocks. Static value scales are left to the caller."""
    K: tl.constexpr = L.keys
    V: tl.constexpr = L.values
    BLOCK: tl.constexpr = T.block
    q, row_scale = query.main, query.scale[:, None]
    row_offset = -tl.sum(q.to(tl.float32), 1)[:, None] * row_scale  # What one unit of a key's zero point adds.
    if not K.is_dynamic:
        row_offset *= tl.load(h.constants + K.constants_at + 1)
    top, totals = tl.full((T.rows,), NO_SCORE, tl.float32), as_strands(tl.zeros((T.rows, V.span), tl.float32), V)
    queries = as_strands(q, K)
    # These are summed over tokens only at the end: each such sum makes the threads wait for each other.
    probabilities, zero_terms = tl.zeros((T.rows, BLOCK), tl.float32), tl.zeros((T.rows, BLOCK), tl.float32)
    for block in tl.range(first_block, first_block + blocks, num_stages=T.stages):
        first = block * BLOCK
        pages, slots, _ = locate(h, first, BLOCK, 1, L)
        tile_pages, tile_slots, _ = locate(h, first, BLOCK, TILE, L)
        positions = (first + tl.arange(0, BLOCK))[None, :]
        # Loads are unmasked, so slots without a token give any finite values; their weights are zero.
        scores = _score(queries, load_strands(tile_pages, tile_slots, False, K), T)
        values = load_strands(tile_pages, tile_slots, True, V)
        if K.is_dynamic:
            key_words = tl.load(word_pointers(pages, slots, K))[None, :]
            key_scale, key_zero = unpack_token_scales(key_words, K)
            if K.is_integer:
                scores = tl.fma(scores, row_scale, row_offset * key_zero) * key_scale
            else:
                scores = scores * (row_scale * K.half_unit) * key_scale
        else:
            scores = tl.fma(scores, row_scale * K.half_unit, row_offset)
        if L.is_centred:
            # The matrix units have time to spare, and repeating a centre for each token saves sums across threads.
            page = h.pages + find_pages(h, first, L)[0]
            key_centre, key_centre_scale = centre_as_half(page, L, K)
            value_centre, value_centre_scale = centre_as_half(page, L, V)
            centre_scores = _score(queries, as_strands(key_centre, K), T)
            scores = tl.fma(centre_scores * row_scale, tl.where(key_words < 0, key_centre_scale, 0.0), scores)
        is_live = is_coded(h, rows, first, BLOCK, L)[None, :]
        scores, is_seen = restrict(scores, is_live, positions, first, rows, T.is_history_causal, T)

        if V.is_dynamic:
            words = tl.load(word_pointers(pages, slots, V))[None, :]
            scale, zero = unpack_token_scales(words, V)
            largest = scale
            if L.is_centred:
                centre_scale = tl.where(words < 0, value_centre_scale, 0.0)
                largest = tl.maximum(scale, centre_scale)
            top, decay, weights = weigh(top, scores, exponent_of(largest.to(tl.int32, bitcast=True)))
        else:
            top, decay, weights = weigh(top, scores, None)
        decay = decay[:, None]
        probabilities = tl.fma(probabilities, decay, weights)
        totals = [total * decay for total in totals]
        if L.is_centred:
            totals = _add(totals, weights * tl.where(is_seen, centre_scale, 0.0), as_strands(value_centre, V), T)
        if V.is_dynamic:
            weights *= tl.where(is_seen, scale, 0.0)
            if V.is_integer:
                zero_terms = tl.fma(weights, zero, zero_terms * decay)
        totals = _add(totals, weights, values, T)

    weight = tl.sum(probabilities, 1)
    offset = tl.sum(zero_terms, 1) if V.is_dynamic else weight * tl.load(h.constants + V.constants_at + 1)
    return top, join_strands(totals) * V.half_unit - offset[:, None], weight
