"""From stored bytes to float16.

Left to itself the compiler converts one element at a time, slower than memory delivers. So codes are moved into the
bits of a float16, and on NVIDIA (`S.is_packed`) four at a time.
"""

import triton
import triton.language as tl

from .addressing import load_plane, plane_pointers

# Four codes in $2 become two pairs of float16 in $0 and $1.
# int8: a byte under the exponent of 1024 is 1024 + byte, and flipping the sign bit makes the byte code + 128.
_INT8_PTX = tl.constexpr("""{ .reg .b32 u, a, b, c; xor.b32 u, $2, 0x80808080; mov.b32 c, 0x64806480;
prmt.b32 a, u, 0x64, 0x4140; prmt.b32 b, u, 0x64, 0x4342; sub.f16x2 $0, a, c; sub.f16x2 $1, b, c; }""")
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


@triton.constexpr_function
def _field_ptx(mask: int, exponent: int, bias: int) -> str:
    """`(byte & mask | exponent) - bias`, of which the last two are the bits of a float16."""
    return (
        f"{{ .reg .b32 a, b, e, c; mov.b32 e, {exponent * 0x10001}; mov.b32 c, {bias * 0x10001}; "
        "prmt.b32 a, $2, 0, 0x4140; prmt.b32 b, $2, 0, 0x4342; "
        f"lop3.b32 a, a, {mask * 0x10001}, e, 0xEA; lop3.b32 b, b, {mask * 0x10001}, e, 0xEA; "
        "sub.f16x2 $0, a, c; sub.f16x2 $1, b, c; }"
    )


@triton.jit
def _packed(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], dtype=tl.float16, is_pure=True, pack=4)


@triton.jit
def plain_halves(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`x`, hiding that it was once bytes. The compiler would lay it out for those, and load it half as fast."""
    if S.is_packed:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], dtype=tl.float16, is_pure=False, pack=2)
    return x


@triton.jit
def _fields(
    plane: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr, STRIDE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """What the fields of BITS bits at SHIFT, SHIFT + STRIDE, ... of each byte add to their codes, in that order."""
    if STRIDE < 8:
        even, odd = _fields(plane, BITS, SHIFT, 2 * STRIDE, S), _fields(plane, BITS, SHIFT + STRIDE, 2 * STRIDE, S)
        half = tl.interleave(even, odd)
    else:
        # Under the exponent that gives its lowest bit the right worth, a field needs no shift.
        MASK: tl.constexpr = ((1 << BITS) - 1) << SHIFT
        EXPONENT: tl.constexpr = (25 - SHIFT + S.bits % BITS) << 10
        # Codes are stored less the lowest one, which is the top bit of the first plane.
        BIAS: tl.constexpr = EXPONENT | (1 << (SHIFT + BITS - 1) if 2 * BITS > S.bits else 0)
        if S.is_packed:
            half = _packed(plane, _field_ptx(MASK, EXPONENT, BIAS))
        else:
            bias = tl.full((), BIAS, tl.uint16).to(tl.float16, bitcast=True)
            half = ((plane.to(tl.uint16) & MASK) | EXPONENT).to(tl.float16, bitcast=True) - bias
    return half


@triton.jit
def int8_as_half(codes: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.is_packed:
        half = _packed(codes, _INT8_PTX)
    else:
        half = (codes.to(tl.uint8).to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
    return half


@triton.jit
def fp8_as_half(codes: tl.tensor, FINITE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if not S.is_packed:
        wide = codes.to(tl.uint16)
        if S.exponent_bits == 4:
            half = ((wide + (wide & 0x80)) << 7).to(tl.float16, bitcast=True)
        else:
            if FINITE:
                wide = tl.where((wide & 0x7C) == 0x7C, wide & 0x80, wide)
            half = (wide << 8).to(tl.float16, bitcast=True)
    elif S.exponent_bits == 5:
        half = _packed(codes, _E5M2_FINITE_PTX if FINITE else _E5M2_PTX)
    elif S.half_unit == 1:
        half = _packed(codes, _E4M3_FINITE_PTX if FINITE else _E4M3_PTX)
    else:
        half = _packed(codes, _E4M3_BITS_PTX)
    return half


@triton.jit
def _as_half(high: tl.tensor, low: tl.tensor, FINITE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """A code's planes as float16 `[tokens, span]` in units of `S.half_unit`. `low` is None if it has but one.

    With FINITE, bytes that are no code read as finite too.
    """
    if not S.is_integer:
        half = fp8_as_half(high, FINITE, S)
    elif S.bits == 8:
        half = int8_as_half(high, S)
    else:
        half = _fields(high, S.high_bits, 0, S.high_bits, S)
        if S.low_bits:
            half += _fields(low, S.low_bits, 0, S.low_bits, S)
    return half


@triton.jit
def load_codes(pages: tl.tensor, slots: tl.tensor, FINITE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`_as_half` of the tiles that start at `slots`."""
    low = load_plane(pages, slots, S.low_bits, S) if S.low_bits else None
    return _as_half(load_plane(pages, slots, S.high_bits, S), low, FINITE, S)


@triton.jit
def _token_plane(
    pages: tl.tensor, slots: tl.tensor, BITS: tl.constexpr, IS_RUN: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    pointers, exists = plane_pointers(pages, slots, BITS, S)
    if S.is_value and IS_RUN:  # Each thread gets only four tokens: it will have to work out the scale of each.
        pointers = tl.max_contiguous(pointers, (4, 1))
    return tl.load(pointers) if S.padded_width == S.span else tl.load(pointers, exists, 0)


@triton.jit
def load_token_codes(
    pages: tl.tensor, slots: tl.tensor, FINITE: tl.constexpr, IS_RUN: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`_as_half` of the tokens in `slots`, which may lie anywhere unless they are a run of whole tiles."""
    low = _token_plane(pages, slots, S.low_bits, IS_RUN, S) if S.low_bits else None
    return _as_half(_token_plane(pages, slots, S.high_bits, IS_RUN, S), low, FINITE, S)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def as_strands(x: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """`[rows, span]` as a tuple of `S.strands`, each with the channels that have the same place in their bytes."""
    strands = (x,)
    if S.strands > 1:
        even, odd = _halves(x)
        strands = (even, odd)  # type: ignore[assignment]
    if S.strands > 2:
        first, third = _halves(even)
        second, fourth = _halves(odd)
        strands = (first, second, third, fourth)  # type: ignore[assignment]
    return strands


@triton.jit
def join_strands(strands: tl.tuple) -> tl.tensor:
    if len(strands) == 4:
        x = tl.interleave(tl.interleave(strands[0], strands[2]), tl.interleave(strands[1], strands[3]))
    else:
        x = tl.interleave(strands[0], strands[1]) if len(strands) == 2 else strands[0]
    return x


@triton.jit
def load_strands(pages: tl.tensor, slots: tl.tensor, FINITE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """`as_strands(load_codes(...))`. Interleaving the codes would take them through shared memory once more."""
    strands = ()
    if S.strands == 1:
        strands += (load_codes(pages, slots, FINITE, S),)  # type: ignore[assignment]
    else:
        STRANDS: tl.constexpr = S.strands
        plane = load_plane(pages, slots, S.bits, S)
        for strand in tl.static_range(STRANDS):
            strands += (_fields(plane, S.bits, strand * S.bits, 8, S),)  # type: ignore[assignment]
    return strands


@triton.jit
def unpack_token_scales(words: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The scale and the zero point. The latter avoids the slow integer-to-float instruction."""
    MAGIC: tl.constexpr = 0x4B000080 - ((8 - S.bits) << 23)
    zero = ((words & 255) ^ MAGIC).to(tl.float32, bitcast=True) - 8388736.0 / S.zero_steps
    return (words & 0x7FFFFF00).to(tl.float32, bitcast=True), zero
