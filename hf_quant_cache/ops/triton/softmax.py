"""One block of tokens' part in a running softmax. Scores are in powers of two."""

import triton
import triton.language as tl

from .conversion import INT4, INT8, unpack_token_scales

LOG2_E = tl.constexpr(1.4426950408889634)
# Weights go up to 2^HEADROOM rather than 1, which keeps the small ones normal in float16.
HEADROOM = tl.constexpr(12.0)
# Stands for minus infinity in a running maximum, where `-inf - -inf` would be NaN.
NO_SCORE = tl.constexpr(-3.0e38)


@triton.jit
def _soft_cap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    x = scores * (1 / cap)
    decay, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
    # Near zero, `1 - decay` would lose the digits that `cap` then magnifies.
    near = scores * (1 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))))
    far = (1 - decay) / (1 + decay) * cap
    return tl.where(tl.abs(x) < 0.25, near, tl.where(x < 0, -far, far))


@triton.jit
def score_block(
    keys: tl.tensor,  # float16 [tokens, span]
    words: tl.tensor,  # [1, tokens], or None with static scales
    query: tl.tuple,
    is_seen: tl.tensor,  # [1, tokens]
    mask: tl.tensor,  # Pointers to the rows' entries for position 0, or None
    positions: tl.tensor,
    softcap: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The scores `[rows, tokens]`, and which of them count."""
    q, row_scale, row_offset, centre_score = query
    # The codes are the left operand of both products: that side takes 16 lines, the other only 8 query rows.
    scores = tl.trans(tl.dot(keys, tl.trans(q))) * row_scale[:, None]
    if words is not None:
        scale, zero = unpack_token_scales(words, S.code)
        if S.code == INT8 or S.code == INT4:
            scores = (scores - row_offset[:, None] * zero) * scale + tl.where(words < 0, centre_score[:, None], 0.0)
        else:
            scores *= scale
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
    return tl.where(is_seen, scores, float("-inf")), is_seen


@triton.jit
def add_block(
    state: tl.tuple, scores: tl.tensor, is_seen: tl.tensor, values: tl.tensor, words: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """`state` with the float16 `values` `[tokens, span]` added, whose scale `words` are `[1, tokens]` or None.

    Its last three parts are summed over tokens only at the end: each such sum makes the threads wait for each other.
    """
    top, total, probabilities, zero_terms, centred = state
    # The running maximum is that of probability times value scale, since that product is what becomes float16.
    if words is not None:
        exponent = (((words >> 23) & 255) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + 127)
        new_top = tl.maximum(top, tl.max(scores + exponent, 1) - HEADROOM)
    else:
        new_top = tl.maximum(top, tl.max(scores, 1) - HEADROOM)
    decay, weights = tl.exp2(top - new_top)[:, None], tl.exp2(scores - new_top[:, None])
    probabilities = probabilities * decay + weights
    if words is not None:
        scale, zero = unpack_token_scales(words, S.code)
        centred = centred * decay + tl.where(words < 0, weights, 0.0)
        weights *= tl.where(is_seen, scale, 0.0)
        zero_terms = zero_terms * decay + weights * zero
    total = tl.trans(tl.dot(tl.trans(values), tl.trans(weights.to(tl.float16)), tl.trans(total * decay)))
    return new_top, total, probabilities, zero_terms, centred
