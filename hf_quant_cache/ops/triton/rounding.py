"""The rounding rule of `formats.py`, bit for bit, for float32 `[tokens, span]`.

It is spelled out in integer operations: not every GPU converts fp8, and Triton's interpreter rounds wrongly.
"""

import triton
import triton.language as tl

from ... import formats
from .unpacking import unpack_token_scales

SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_DYNAMIC_SCALE)
# Adding this leaves a float's nearest integer, ties to even, in its low bits.
_ROUNDER = tl.constexpr(12582912.0)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """int32, for magnitudes below 2^22."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 `x`, rounded to what DTYPE can hold."""
    if DTYPE == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    else:
        x = x.to(DTYPE).to(tl.float32)
    return x


@triton.jit
def to_codes(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`x` without NaN as the bits that are stored, saturating."""
    if S.is_integer:
        bits = _nearest(tl.minimum(tl.maximum(x, S.lowest), S.highest)) + (0 if S.bits == 8 else 1 << (S.bits - 1))
    else:
        DROPPED: tl.constexpr = 16 + S.exponent_bits
        SMALLEST_NORMAL: tl.constexpr = 2.0 ** (1 - S.exponent_bias)
        magnitude = tl.minimum(tl.abs(x), S.highest)
        raw = magnitude.to(tl.int32, bitcast=True)
        rebiased = raw - ((127 - S.exponent_bias) << 23)
        normal = (rebiased + ((1 << (DROPPED - 1)) - 1) + ((raw >> DROPPED) & 1)) >> DROPPED
        subnormal = _nearest(magnitude * ((1 << (23 - DROPPED)) / SMALLEST_NORMAL))
        bits = tl.where(magnitude < SMALLEST_NORMAL, subnormal, normal)
        signed = bits | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)
        bits = signed if S.has_negative_zero else tl.where(bits == 0, bits, signed)
    return bits


@triton.jit
def pack_plane(codes: tl.tensor, BITS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """uint8 `[tokens, bytes]`: one plane of `to_codes`."""
    if BITS < 8:
        fields = (codes >> (S.bits % BITS)) & ((1 << BITS) - 1)
        fields = tl.reshape(fields, (codes.shape[0], S.span * BITS // 8, 8 // BITS))
        codes = tl.sum(fields << (BITS * tl.arange(0, 8 // BITS))[None, None, :], 2)
    return codes.to(tl.uint8)


@triton.jit
def largest_magnitude(x: tl.tensor) -> tl.tensor:
    """Of each row, or infinity if the row is not finite."""
    return tl.max(tl.where(tl.abs(x) < float("inf"), tl.abs(x), float("inf")), 1)


@triton.jit
def extremes(x: tl.tensor) -> tl.tuple:
    """Of each row, with zero between them. The highest is infinite if the row is not finite."""
    high = tl.max(tl.where(tl.abs(x) < float("inf"), x, float("inf")), 1)
    return tl.minimum(tl.min(x, 1), 0.0), tl.maximum(high, 0.0)


@triton.jit
def radius(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return high * 0.5 - low * 0.5


@triton.jit
def quantize_tokens(x: tl.tensor, low: tl.tensor, high: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The codes before rounding and the words `[tokens]`, given the tokens' `extremes`."""
    low, high = low * S.share, high * S.share
    scale = (radius(low, high) if S.is_integer else tl.maximum(high, -low)) * (2 / (S.highest - S.lowest))
    words = (tl.maximum(scale, SMALLEST_SCALE).to(tl.int32, bitcast=True) + 256) & -256
    if S.is_integer:
        words |= _nearest((S.lowest - tl.div_rn(low, words.to(tl.float32, bitcast=True))) * S.zero_steps) & 255
    words = tl.where(high < float("inf"), words, _NAN_BITS)
    scale, zero = unpack_token_scales(words, S)
    unrounded = tl.div_rn(x, scale[:, None]) + zero[:, None]
    if S.share != 1:
        UNIT: tl.constexpr = 1024 >> S.bits
        rounded = (tl.minimum(tl.maximum(unrounded, S.lowest), S.highest) + _ROUNDER) - _ROUNDER
        exact, rounded = _nearest((unrounded - zero[:, None]) * UNIT), _nearest((rounded - zero[:, None]) * UNIT)
        squares, products = tl.maximum(tl.sum(exact * exact, 1), 1), tl.maximum(tl.sum(exact * rounded, 1), 1)
        ratio = tl.minimum(tl.maximum(tl.div_rn(squares.to(tl.float32), products.to(tl.float32)), 0.5), 2.0)
        stretched = (words & 255) | ((scale * ratio).to(tl.int32, bitcast=True) & 0x7FFFFF00)
        words = tl.where(scale == scale, stretched, words)
    return unrounded, words


@triton.jit
def quantize_symmetric(x: tl.tensor, HIGHEST: tl.constexpr) -> tl.tuple:
    """int32 codes, and scales `[tokens]`."""
    largest = largest_magnitude(x)
    is_finite, scale = largest < float("inf"), tl.maximum(largest * (1 / HIGHEST), SMALLEST_SCALE)
    codes = tl.where(is_finite[:, None], _nearest(tl.div_rn(x, scale[:, None])), 0)
    return codes, tl.where(is_finite, scale.to(tl.int32, bitcast=True), _NAN_BITS).to(tl.float32, bitcast=True)
