"""Conversions between codes and floats.

Rounding is spelled out in integer operations: not every GPU converts fp8, and Triton's interpreter rounds wrongly.
"""

import triton
import triton.language as tl

from ... import formats

INT8 = tl.constexpr(formats.INT8.kernel_id)
INT4 = tl.constexpr(formats.INT4.kernel_id)
E4M3 = tl.constexpr(formats.E4M3.kernel_id)
E5M2 = tl.constexpr(formats.E5M2.kernel_id)
E4M3_FNUZ = tl.constexpr(formats.E4M3_FNUZ.kernel_id)

# How codes become float16. Left to itself the compiler converts one element at a time, slower than memory delivers.
PLAIN_BITS = tl.constexpr(0)  # Any target.
PACKED_BITS = tl.constexpr(1)  # NVIDIA: the same bit operations, four codes at a time.
PACKED_FP8 = tl.constexpr(2)  # NVIDIA from sm_89, which converts e4m3 in hardware.

INT4_SPAN = tl.constexpr(formats.INT4_SPAN)
# Adding this leaves a float's nearest integer, ties to even, in its low bits.
ROUNDER = tl.constexpr(12582912.0)

# Four codes in $2 become two pairs of float16 in $0 and $1.
# int8: a byte under the exponent of 1024 is 1024 + byte, and flipping the sign bit makes the byte code + 128.
_INT8_PTX = tl.constexpr("""{ .reg .b32 u, a, b, c; xor.b32 u, $2, 0x80808080; mov.b32 c, 0x64806480;
prmt.b32 a, u, 0x64, 0x4140; prmt.b32 b, u, 0x64, 0x4342; sub.f16x2 $0, a, c; sub.f16x2 $1, b, c; }""")
_LOW_NIBBLE_PTX = tl.constexpr("""{ .reg .b32 u, a, b, c; lop3.b32 u, $2, 0x0F0F0F0F, 0x08080808, 0x6A;
mov.b32 c, 0x64086408; prmt.b32 a, u, 0x64, 0x4140; prmt.b32 b, u, 0x64, 0x4342;
sub.f16x2 $0, a, c; sub.f16x2 $1, b, c; }""")
# Under the exponent of 64, whose last place is a sixteenth, a high nibble needs no shift.
_HIGH_NIBBLE_PTX = tl.constexpr("""{ .reg .b32 u, a, b, c; lop3.b32 u, $2, 0xF0F0F0F0, 0x80808080, 0x6A;
mov.b32 c, 0x54805480; prmt.b32 a, u, 0x54, 0x4140; prmt.b32 b, u, 0x54, 0x4342;
sub.f16x2 $0, a, c; sub.f16x2 $1, b, c; }""")
_E4M3_BITS_PTX = tl.constexpr("""{ .reg .b32 a, b; prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2;
shl.b32 a, a, 7; shl.b32 b, b, 7; and.b32 $0, a, 0xBF80BF80; and.b32 $1, b, 0xBF80BF80; }""")
_E4M3_PTX = tl.constexpr("""{ .reg .b16 a, b; mov.b32 {a, b}, $2;
cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }""")
_E4M3_FINITE_PTX = tl.constexpr("""{ .reg .b16 a, b; .reg .b32 x, y, top; mov.b32 {a, b}, $2; mov.b32 top, 0x5F005F00;
cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b; min.f16x2 $0, x, top; min.f16x2 $1, y, top; }""")
_E5M2_PTX = tl.constexpr("{ prmt.b32 $0, $2, 0, 0x1404; prmt.b32 $1, $2, 0, 0x3424; }")
_E5M2_FINITE_PTX = tl.constexpr("""{ .reg .b32 a, b, top, low; mov.b32 top, 0x7B007B00; mov.b32 low, 0xFB00FB00;
prmt.b32 a, $2, 0, 0x1404; prmt.b32 b, $2, 0, 0x3424; min.f16x2 a, a, top; min.f16x2 b, b, top;
max.f16x2 $0, a, low; max.f16x2 $1, b, low; }""")


@triton.jit
def _packed(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], dtype=tl.float16, is_pure=True, pack=4)


@triton.jit
def codes_as_half(codes: tl.tensor, TYPE: tl.constexpr, METHOD: tl.constexpr, FINITE: tl.constexpr) -> tl.tensor:
    """uint8 `[tokens, bytes]` as float16 `[tokens, channels]`, in units of `half_unit`.

    With FINITE, bytes that are no code read as finite too.
    """
    if TYPE == INT4:
        if METHOD == PLAIN_BITS:
            wide = codes.to(tl.uint16)
            low = ((wide & 0x0F) ^ 0x6408).to(tl.float16, bitcast=True) - 1032.0
            high = ((wide & 0xF0) ^ 0x5480).to(tl.float16, bitcast=True) - 72.0
        else:
            low, high = _packed(codes, _LOW_NIBBLE_PTX), _packed(codes, _HIGH_NIBBLE_PTX)
        half = tl.interleave(low, high)
    elif METHOD == PLAIN_BITS:
        wide = codes.to(tl.uint16)
        if TYPE == INT8:
            half = (wide ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
        elif TYPE != E5M2:
            half = ((wide + (wide & 0x80)) << 7).to(tl.float16, bitcast=True)
        else:
            if FINITE:
                wide = tl.where((wide & 0x7C) == 0x7C, wide & 0x80, wide)
            half = (wide << 8).to(tl.float16, bitcast=True)
    elif TYPE == INT8:
        half = _packed(codes, _INT8_PTX)
    elif TYPE == E4M3_FNUZ or (TYPE == E4M3 and METHOD == PACKED_BITS):
        half = _packed(codes, _E4M3_BITS_PTX)
    elif TYPE == E4M3:
        half = _packed(codes, _E4M3_FINITE_PTX if FINITE else _E4M3_PTX)
    else:
        half = _packed(codes, _E5M2_FINITE_PTX if FINITE else _E5M2_PTX)
    return half


@triton.jit
def half_unit(TYPE: tl.constexpr, METHOD: tl.constexpr) -> float:
    """Shifted into a float16, which has one more exponent bit, an e4m3 code is 256 times too small, or fnuz's 128."""
    return 128.0 if TYPE == E4M3_FNUZ else 256.0 if TYPE == E4M3 and METHOD != PACKED_FP8 else 1.0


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
def to_codes(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """float32 `[tokens, channels]` without NaN to uint8 `[tokens, bytes]`, saturating."""
    if TYPE == INT4:
        nibbles = (tl.minimum(tl.maximum(x, -8.0), 7.0) + ROUNDER).to(tl.uint32, bitcast=True) & 15
        shifts = 4 * tl.arange(0, 2).to(tl.uint32)[None, None, :]
        bits = tl.sum(tl.reshape(nibbles, (x.shape[0], x.shape[1] // 2, 2)) << shifts, 2)
    elif TYPE == INT8:
        bits = (tl.minimum(tl.maximum(x, -128.0), 127.0) + ROUNDER).to(tl.uint32, bitcast=True)
    else:
        DROPPED: tl.constexpr = 21 if TYPE == E5M2 else 20
        BIAS: tl.constexpr = 15 if TYPE == E5M2 else 7 if TYPE == E4M3 else 8
        SMALLEST_NORMAL: tl.constexpr = 2.0 ** (1 - BIAS)
        magnitude = tl.minimum(tl.abs(x), 57344.0 if TYPE == E5M2 else 448.0 if TYPE == E4M3 else 224.0)
        raw = magnitude.to(tl.uint32, bitcast=True)
        normal = (raw + ((1 << (DROPPED - 1)) - 1) + ((raw >> DROPPED) & 1) - ((127 - BIAS) << 23)) >> DROPPED
        subnormal = (magnitude * ((1 << (23 - DROPPED)) / SMALLEST_NORMAL) + ROUNDER).to(tl.uint32, bitcast=True)
        bits = tl.where(magnitude < SMALLEST_NORMAL, subnormal, normal)
        signed = bits | ((x.to(tl.uint32, bitcast=True) >> 24) & 0x80)
        bits = tl.where((bits & 0x7F) == 0, bits, signed) if TYPE == E4M3_FNUZ else signed  # Its -0 would be NaN.
    return bits.to(tl.uint8)


@triton.jit
def extremes(x: tl.tensor) -> tl.tuple:
    """Of each row, with zero between them. The highest is infinite if the row is not finite."""
    high = tl.max(tl.where(tl.abs(x) < float("inf"), x, float("inf")), 1)
    return tl.minimum(tl.min(x, 1), 0.0), tl.maximum(high, 0.0)


@triton.jit
def radius(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return high * 0.5 - low * 0.5


@triton.jit
def fit_token_scales(low: tl.tensor, high: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """`formats.fit_token_scales` from the tokens' `extremes`, packed into int32 `[tokens]`."""
    if TYPE == INT4:
        low, high = low * INT4_SPAN, high * INT4_SPAN
    if (TYPE == INT8) | (TYPE == INT4):
        scale = radius(low, high) * (2.0 / 255 if TYPE == INT8 else 2.0 / 15)
    else:
        scale = tl.maximum(high, -low) * (1.0 / 57344 if TYPE == E5M2 else 1.0 / 448 if TYPE == E4M3 else 1.0 / 224)
    words = (tl.maximum(scale, 2.0**-80).to(tl.int32, bitcast=True) + 256) & -256
    if (TYPE == INT8) | (TYPE == INT4):
        zero = -128.0 - tl.div_rn(low, words.to(tl.float32, bitcast=True)) * (1.0 if TYPE == INT8 else 16.0)
        words |= (zero + ROUNDER).to(tl.int32, bitcast=True) & 255
    return tl.where(high < float("inf"), words, 0x7FC00000)


@triton.jit
def stretch_int4_scales(words: tl.tensor, unrounded: tl.tensor) -> tl.tensor:
    """The last step of `formats.quantize_tokens`, given the codes `[tokens, span]` that `words` lead to."""
    scale, zero = unpack_token_scales(words, INT4)
    rounded = (tl.minimum(tl.maximum(unrounded, -8.0), 7.0) + ROUNDER) - ROUNDER
    exact = ((unrounded - zero[:, None]) * 64.0 + ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000
    rounded = ((rounded - zero[:, None]) * 64.0 + ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000
    squares, products = tl.maximum(tl.sum(exact * exact, 1), 1), tl.maximum(tl.sum(exact * rounded, 1), 1)
    ratio = tl.minimum(tl.maximum(tl.div_rn(squares.to(tl.float32), products.to(tl.float32)), 0.5), 2.0)
    stretched = (words ^ scale.to(tl.int32, bitcast=True)) | ((scale * ratio).to(tl.int32, bitcast=True) & 0x7FFFFF00)
    return tl.where(scale == scale, stretched, words)


@triton.jit
def unpack_token_scales(words: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """The scale and the zero point. The latter avoids the slow integer-to-float instruction."""
    if TYPE == INT4:
        zero = ((words & 255) ^ 0x49000080).to(tl.float32, bitcast=True) - 524296.0
    else:
        zero = ((words & 255) ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0
    return (words & 0x7FFFFF00).to(tl.float32, bitcast=True), zero
