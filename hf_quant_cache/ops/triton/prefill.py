"""Many query rows over the codes. Arithmetic bounds this, so each block is dequantized once for all the rows."""

import triton
import triton.language as tl

from .addressing import FIRST_TOKENS, TILE, Head, find_pages, load_rows, locate, state_rows, word_pointers
from .chosen import chosen_block
from .decode import centre_as_half, is_coded
from .softmax import HEADROOM, NO_SCORE, Query, Rows, add_tokens, exponent_of, normalised, power_below, restrict
from .unpacking import load_codes, load_token_codes, plain_halves, unpack_token_scales


@triton.jit
def _per_token(numbers: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """float16 `[tokens, 1]`. In wide heads a thread has parts of many tokens, and would work these out for each."""
    numbers = numbers.to(tl.float16)
    if S.span > 128:
        numbers = plain_halves(numbers, S)
    return numbers[:, None]


@triton.jit
def _shared_centre(h: Head, first: tl.tensor, L: tl.constexpr, S: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """`centre_as_half` for a block that lies in one page."""
    page = h.pages + find_pages(h, first, L)[0]
    centre, scale = centre_as_half(page, L, S)
    if S.span > 128:  # One line would leave a thread only a few bytes, and the whole block would be laid out so.
        lines = centre_as_half(tl.broadcast_to(page, (4,)), L, S)[0]
        centre = tl.reshape(tl.broadcast_to(lines[None], (T.block // 4, 4, S.span)), (T.block, S.span))
    return centre, scale


@triton.jit
def _dequantize(
    h: Head, first: tl.tensor, tokens: tl.tuple, L: tl.constexpr, S: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """A block as float16 `[tokens, span]`, and the power of two that it counts in. Static scales are left out."""
    IS_SCORED: tl.constexpr = T.is_latent or not S.is_value
    IS_SUMMED: tl.constexpr = S.is_value != T.is_latent
    _, pages, slots, is_live = tokens
    if S.is_value or T.has_chosen:
        x = load_token_codes(pages, slots, IS_SUMMED, not T.has_chosen, S)
    else:
        tile_pages, tile_slots, _ = locate(h, first, T.block, TILE, L)
        x = load_codes(tile_pages, tile_slots, IS_SUMMED, S)
    if S.is_dynamic:
        words = tl.load(word_pointers(pages, slots, S))
        scale, zero = unpack_token_scales(words, S)
        largest = scale * ((S.highest - S.lowest) / 2**13)  # The unit puts the largest element below 2^15.
        if L.is_centred:
            centre, centre_scale = centre_as_half(pages, L, S) if T.has_chosen else _shared_centre(h, first, L, S, T)
            if L.has_half_centres:
                centre, power = normalised(centre.to(tl.float32))
                centre_scale *= power if T.has_chosen else tl.max(power)
            largest += tl.where(words < 0, centre_scale / 64, 0.0)
        largest = tl.where(largest < float("inf"), largest, float("inf") if IS_SUMMED else 0.0)
        largest = tl.max(tl.where(is_live, largest, 0.0))
        unit, inverse = power_below(largest)
        scale *= inverse
        if IS_SUMMED:
            # A weight of zero hides only finite values. So all become finite, and the unit carries a live one's NaN.
            scale = tl.where(scale < 2**14 / (S.highest - S.lowest), scale, 0.0)
            unit = tl.where(largest < float("inf"), unit, largest - largest)
        if S.is_integer:
            x -= _per_token(zero, S)
        x *= _per_token(scale * S.half_unit, S)
        if L.is_centred:
            centre_scale *= inverse
            centre_scale = tl.where(centre_scale < 128, centre_scale, 0.0)  # Else no live token has it.
            high = centre_scale.to(tl.float16)
            if IS_SCORED:  # A large offset's score would magnify the rounding of its scale.
                low = (centre_scale - high.to(tl.float32)).to(tl.float16)
                x = tl.fma(_per_token(tl.where(words < 0, low, 0.0), S), centre, x)
            x = tl.fma(_per_token(tl.where(words < 0, high, 0.0), S), centre, x)
    else:
        x -= (tl.load(h.constants + S.constants_at + 1) / S.half_unit).to(tl.float16)
        unit = tl.full((), S.half_unit, tl.float32)
    return plain_halves(x, S), unit


@triton.jit
def _has_gaps(h: Head, rows: Rows, first: tl.tensor, BLOCK: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Whether `is_coded` may be false somewhere in a block that lies in one page."""
    is_cut = (first < rows.start) | (first + BLOCK > tl.minimum(rows.stop, rows.exact_from))
    if L.is_centred:
        is_cut |= first < h.first + FIRST_TOKENS
    return is_cut | (find_pages(h, first, L)[1] == 0)


@triton.jit
def prefill_blocks(
    h: Head,
    rows: Rows,
    q: Query,
    first_block: tl.tensor,
    blocks: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """As `decode_blocks`."""
    BLOCK: tl.constexpr = T.block
    top, weight = tl.full((T.rows,), NO_SCORE, tl.float32), tl.zeros((T.rows,), tl.float32)
    total = tl.zeros((T.rows, T.output.span), tl.float32)
    for block in tl.range(first_block, first_block + blocks, num_stages=T.stages):
        first = block * BLOCK
        if T.has_chosen:
            tokens = chosen_block(h, rows, first, BLOCK, L)
        else:
            pages, slots, _ = locate(h, first, BLOCK, 1, L)
            tokens = first + tl.arange(0, BLOCK), pages, slots, is_coded(h, rows, first, BLOCK, L)
        positions, is_live = tokens[0], tokens[3]
        keys, key_unit = _dequantize(h, first, tokens, L, L.keys, T)
        scores = tl.dot(q.main, tl.trans(keys)) * (q.scale * key_unit)[:, None]
        if T.is_latent:
            rotary, rotary_unit = _dequantize(h, first, tokens, L, L.values, T)
            scores = tl.fma(tl.dot(q.rotary, tl.trans(rotary)), (q.rotary_scale * rotary_unit)[:, None], scores)
        if T.has_mask or T.has_softcap or T.is_history_causal or T.has_chosen or L.page_tokens % BLOCK != 0:
            run = None if T.has_chosen else first
            scores, _ = restrict(scores, is_live[None, :], positions[None, :], run, rows, T.is_history_causal, T)
        elif _has_gaps(h, rows, first, BLOCK, L):
            scores = tl.where(is_live[None, :], scores, float("-inf"))
        if T.is_latent:
            values, value_unit = keys, key_unit
        else:
            values, value_unit = _dequantize(h, first, tokens, L, L.values, T)
        # As in `weigh`, but one exponent serves all the tokens, and so goes into the subtraction.
        exponent = exponent_of(value_unit.to(tl.int32, bitcast=True)) + (value_unit - value_unit)
        new_top = tl.maximum(top, tl.max(scores, 1) + (exponent - HEADROOM))
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores - (new_top - exponent)[:, None])
        top, weight = new_top, tl.fma(weight, decay, tl.sum(weights, 1) * tl.exp2(-exponent))
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
    return top, total, weight


@triton.jit
def add_own_tokens(
    state: tl.tuple,
    rows: Rows,
    q: Query,  # Not rotated.
    own: tl.tuple,  # Keys and values, the sequence, the head, and the position of the first token.
    start: tl.tensor,
    stop: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """`state` after positions `[start, stop)` of the step's own tokens, which have no codes."""
    keys, values, sequence, head, first_own = own
    for first in tl.range(start, stop, T.float_block, num_stages=1, disable_licm=True):
        positions = first + tl.arange(0, T.float_block)
        is_own, tokens = positions < stop, positions - first_own
        k, key_scales = normalised(load_rows(state_rows(keys, sequence, head, tokens), is_own, L.keys))
        v, value_scales = normalised(load_rows(state_rows(values, sequence, head, tokens), is_own, L.values))
        scores = tl.dot(q.main, tl.trans(k)) * q.scale[:, None] * key_scales[None, :]
        if T.is_latent:
            scores += tl.dot(q.rotary, tl.trans(v)) * q.rotary_scale[:, None] * value_scales[None, :]
        scores, is_seen = restrict(scores, is_own[None, :], positions[None, :], first, rows, T.is_causal, T)
        if T.is_latent:
            state = add_tokens(state, scores, is_seen, k, key_scales, T)
        else:
            state = add_tokens(state, scores, is_seen, v, value_scales, T)
    return state
