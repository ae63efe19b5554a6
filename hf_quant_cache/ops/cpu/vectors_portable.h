/* The operations that `vectors.h` needs of each instruction set, in the compiler's own vectors. */

typedef int8_t LaneBytes __attribute__((vector_size(LANES)));
typedef int8_t HalfBytes __attribute__((vector_size(2 * LANES)));
typedef int16_t LaneShorts __attribute__((vector_size(2 * LANES)));

INLINE Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}
/* These two return `b` where either is NaN. */
INLINE Floats greater(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats lesser(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Words greater_words(Words a, Words b) { return (Words)choose(a > b, (Floats)a, (Floats)b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
/* Ties go to even, and NaN to any integer. */
INLINE Ints nearest_integer(Floats x) { return (Ints)((Words)(x + ROUNDER) - (Words)splat(ROUNDER)); }
INLINE bool any(Ints condition) { return condition[0] | condition[1] | condition[2] | condition[3]; }

/* As many pieces of 16 bytes as a vector holds, `stride` apart. */
INLINE Words load_pieces(const uint8_t *first, ptrdiff_t stride) { return LOAD(Words, first); }
/* These five take signed numbers, which must fit. */
INLINE Ints load_bytes(const void *bytes) { return CONVERT(LOAD(LaneBytes, bytes), Ints); }
INLINE Ints load_shorts(const void *shorts) { return CONVERT(LOAD(LaneShorts, shorts), Ints); }
INLINE Shorts widen_bytes(const void *bytes) { return CONVERT(LOAD(HalfBytes, bytes), Shorts); }
INLINE Shorts pack_shorts(Ints a, Ints b) {
    const LaneShorts both[] = {CONVERT(a, LaneShorts), CONVERT(b, LaneShorts)};
    return LOAD(Shorts, both);
}
INLINE void store_bytes(void *target, Ints a, Ints b) {
    const LaneBytes both[] = {CONVERT(a, LaneBytes), CONVERT(b, LaneBytes)};
    memcpy(target, both, sizeof both);
}
/* Byte `i` of each word becomes the byte of that word which byte `i` of `picks` names. */
INLINE Words pick_bytes(Words x, uint32_t picks) {
    Words picked = {0};
    FOR_UNROLLED (int i = 0; i < 32; i += 8) picked |= (x >> 8 * (picks >> i & 3) & 255) << i;
    return picked;
}
/* Interleaves the lower or the upper eight bytes of each piece of 16. */
INLINE Words zip_bytes(Words a, Words b, int upper) {
#define ZIPPED(i) i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19
#ifdef __clang__
#define ZIP(i) __builtin_shufflevector((Bytes)a, (Bytes)b, ZIPPED(i), ZIPPED(i + 4))
#else
#define ZIP(i) __builtin_shuffle((Bytes)a, (Bytes)b, (Bytes){ZIPPED(i), ZIPPED(i + 4)})
#endif
    return (Words)(upper ? ZIP(8) : ZIP(0));
}

INLINE Floats from_half(Halves halves) {
    Words bits = CONVERT(halves, Words), magnitude = bits & 0x7FFF;
    Floats normal = (Floats)((magnitude << 13) + ((127 - 15) << 23));
    Floats value = choose((Ints)magnitude < 0x400, CONVERT((Ints)magnitude, Floats) * 0x1p-24f, normal);
    Words special = (Words)((Ints)magnitude >= 0x7C00) & 0x7F800000;
    return (Floats)((Words)value | special | (bits & 0x8000) << 16);
}

INLINE Halves to_half(Floats x) {
    Floats magnitude = absolute(x);
    Words bits = (Words)magnitude;
    Words normal = (bits + 0xFFF + (bits >> 13 & 1) - ((127 - 15) << 23)) >> 13;
    Words subnormal = (Words)(magnitude + 0.5f) & 0x7FF; /* Floats near 0.5 are 2^-24 apart. */
    Floats code = choose(magnitude < 0x1p-14f, (Floats)subnormal, (Floats)normal);
    code = choose(magnitude >= 65520.0f, (Floats)((Words){0} + 0x7C00), code);
    code = choose(magnitude != magnitude, (Floats)((Words){0} + 0x7E00), code);
    return CONVERT((Words)code | ((Words)x >> 16 & 0x8000), Halves);
}

INLINE Halves half_of(Shorts x, int upper) { return LOAD(Halves, (const char *)&x + sizeof(Halves) * upper); }

/* Adds to each lane the products of its two shorts. */
INLINE Ints add_short_products(Ints sums, Shorts a, Shorts b) {
#ifdef __SSE2__
    return sums + (Ints)__builtin_ia32_pmaddwd128(a, b);
#else
    const Ints even_a = (Ints)((Words)a << 16) >> 16, even_b = (Ints)((Words)b << 16) >> 16;
    return sums + even_a * even_b + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}
