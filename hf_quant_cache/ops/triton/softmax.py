"""One block of tokens' part in a running softmax. Scores are in powers of two."""

from typing import NamedTuple

import triton
import triton.language as tl

from .masks import mask_entries
from .rounding import SMALLEST_SCALE

LOG2_E = tl.constexpr(1.4426950408889634)
# Weights go up to 2^HEADROOM rather than 1, which keeps the small ones normal in float16.
HEADROOM = tl.constexpr(12.0)
# Stands for minus infinity in a running maximum, where `-inf - -inf` would be NaN.
NO_SCORE = tl.constexpr(-3.0e38)


class Rows(NamedTuple):
    """A program's query rows, and what decides which tokens they see. Vectors are `[rows]`."""

    positions: tl.tensor
    mask: tl.tensor  # Pointers to the entries for position 0: one for each row, or one for all.
    origin: tl.tensor  # The position of the mask's first column...
    columns: tl.tensor  # ...and how many it has.
    causal_window: tl.tensor
    softcap: tl.tensor
    start: tl.tensor  # No row sees a stored token outside `[start, stop)`.
    stop: tl.tensor
    exact_from: tl.tensor  # The position from which tokens are read from the recents.
    chosen: tl.tensor  # With `T.has_chosen`, a pointer to the only columns that these rows may see...
    chosen_count: tl.tensor  # ...and how many there are.


class Query(NamedTuple):
    """float16 `[rows, span]`, each with what turns its products into scores `[rows]`."""

    main: tl.tensor
    scale: tl.tensor
    rotary: tl.tensor  # With `T.is_latent`, the part that meets the values' side. Else a stand-in.
    rotary_scale: tl.tensor


@triton.jit
def _soft_cap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    x = scores * (1 / cap)
    decay, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
    # Near zero, `1 - decay` would lose the digits that `cap` then magnifies.
    near = scores * (1 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))))
    far = (1 - decay) / (1 + decay) * cap
    return tl.where(tl.abs(x) < 0.25, near, tl.where(x < 0, -far, far))


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, where `left` has one line for each query row. `total` may be None.

    A matrix instruction takes 16 lines on its left and only 8 on its right, so a few rows go on the right.
    """
    if T.is_long:
        result = tl.dot(left, right, total)
    else:
        result = tl.trans(tl.dot(tl.trans(right), tl.trans(left), None if total is None else tl.trans(total)))
    return result


@triton.jit
def power_below(x: tl.tensor) -> tl.tuple:
    """The largest power of two up to `x`, which is not negative, and its inverse. Both are finite whatever `x` is."""
    bits = tl.minimum(tl.maximum(x, SMALLEST_SCALE).to(tl.int32, bitcast=True) & 0x7F800000, 253 << 23)
    return bits.to(tl.float32, bitcast=True), ((254 << 23) - bits).to(tl.float32, bitcast=True)


@triton.jit
def exponent_of(bits: tl.tensor) -> tl.tensor:
    """Of the float32 with these bits, as a float32."""
    return (((bits >> 23) & 255) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + 127)


@triton.jit
def normalised(x: tl.tensor) -> tl.tuple:
    """float32 `[rows, width]` as float16 and a power of two for each row: bfloat16 states may not fit float16."""
    power, inverse = power_below(tl.max(tl.abs(x), 1))
    return (x * inverse[:, None]).to(tl.float16), power


@triton.jit
def restrict(
    scores: tl.tensor,
    is_seen: tl.tensor,
    positions: tl.tensor,
    first: tl.tensor,
    rows: Rows,
    IS_CAUSAL: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Cap and mask `scores` `[rows, tokens]`, and say which count.

    `is_seen` and `positions` are `[1, tokens]`. The latter count up from `first`, unless that is None.
    """
    if T.has_softcap:
        scores = _soft_cap(scores, rows.softcap) * LOG2_E
    if T.has_mask:
        entries = mask_entries(rows.mask, positions, first, rows.origin, rows.columns, T)
        if entries.dtype.is_floating():
            bias = entries.to(tl.float32) * LOG2_E
            scores += bias
            is_seen &= bias != float("-inf")
        else:
            is_seen &= entries != 0
    if IS_CAUSAL:
        is_seen &= (rows.positions[:, None] - positions).to(tl.uint32) < rows.causal_window.to(tl.uint32)
    return tl.where(is_seen, scores, float("-inf")), is_seen


@triton.jit
def weigh(top: tl.tensor, scores: tl.tensor, exponents: tl.tensor) -> tl.tuple:
    """The new running maximum, what earlier sums must be multiplied by, and the weights of `scores`.

    The maximum is that of probability times value scale, whose `exponents` are `[1, tokens]` or None: that product is
    what becomes float16.
    """
    new_top = tl.maximum(top, tl.max(scores if exponents is None else scores + exponents, 1) - HEADROOM)
    return new_top, tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])


@triton.jit
def add_tokens(
    state: tl.tuple, scores: tl.tensor, is_seen: tl.tensor, values: tl.tensor, scales: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """`state` after float16 `values` `[tokens, span]`, which are to be multiplied by `scales` `[tokens]`.

    A state is the running maximum `[rows]`, the weighted sum of values `[rows, span]` and the sum of weights `[rows]`.
    """
    top, total, weight = state
    top, decay, weights = weigh(top, scores, exponent_of(scales.to(tl.int32, bitcast=True))[None, :])
    scaled = (weights * tl.where(is_seen, scales[None, :], 0.0)).to(tl.float16)
    return top, product(scaled, values, total * decay[:, None], T), weight * decay + tl.sum(weights, 1)


@triton.jit
def log_sum_exp(top: tl.tensor, weight: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """The natural one, of a state and one more score."""
    tokens = top + tl.log2(weight)
    base = tl.maximum(tl.maximum(tokens, sink), NO_SCORE)
    return (base + tl.log2(tl.exp2(tokens - base) + tl.exp2(sink - base))) * (1 / LOG2_E)
