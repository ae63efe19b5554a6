/* See `vectors_portable.h` for what each of these does, and `vectors_avx2.h` for the byte products. */

INLINE Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}
INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Words greater_words(Words a, Words b) { return (Words)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints nearest_integer(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE bool any(Ints condition) { return _mm512_movepi32_mask((__m512i)condition); }

INLINE Words load_pieces(const uint8_t *first, ptrdiff_t stride) {
    __m512i pieces = _mm512_broadcast_i32x4(LOAD(__m128i, first));
    FOR_UNROLLED (int i = 1; i < 4; i++)
        pieces = _mm512_mask_broadcast_i32x4(pieces, 15 << 4 * i, LOAD(__m128i, first + i * stride));
    return (Words)pieces;
}
INLINE Ints load_bytes(const void *bytes) { return (Ints)_mm512_cvtepi8_epi32(LOAD(__m128i, bytes)); }
INLINE Ints load_shorts(const void *shorts) { return (Ints)_mm512_cvtepi16_epi32(LOAD(__m256i, shorts)); }
INLINE Shorts widen_bytes(const void *bytes) { return (Shorts)_mm512_cvtepi8_epi16(LOAD(__m256i, bytes)); }
INLINE Shorts pack_shorts(Ints a, Ints b) {
    const __m512i order = {0, 2, 4, 6, 1, 3, 5, 7};
    return (Shorts)_mm512_permutexvar_epi64(order, _mm512_packs_epi32((__m512i)a, (__m512i)b));
}
INLINE void store_bytes(void *target, Ints a, Ints b) {
    STORE(target, _mm512_cvtsepi16_epi8((__m512i)pack_shorts(a, b)));
}
INLINE Words pick_bytes(Words x, uint32_t picks) {
    return (Words)_mm512_shuffle_epi8((__m512i)x, (__m512i)(LANE_INDEX % 4 * 0x04040404 + picks));
}
INLINE Words zip_bytes(Words a, Words b, int upper) {
    return (Words)(upper ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
}
/* Lane `i` becomes lane `indices[i]` of `a` followed by `b`. */
INLINE Words pick_words(Words a, Words b, Words indices) {
    return (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)indices, (__m512i)b);
}

INLINE Floats from_half(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
INLINE Halves to_half(Floats x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Halves half_of(Shorts x, int upper) {
    return (Halves)(upper ? _mm512_extracti64x4_epi64((__m512i)x, 1) : _mm512_castsi512_si256((__m512i)x));
}

INLINE Ints add_short_products(Ints sums, Shorts a, Shorts b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

#define HQC_BYTE_PRODUCTS
enum { HAS_NARROW_BYTE_SUMS = false };
INLINE Ints add_byte_products(Ints sums, Words levels, Words weights) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)levels, (__m512i)weights);
}
INLINE Ints widen_byte_sums(Ints sums) { return sums; }

/* One factor of a byte product is unsigned. Codes of 8 bits are not, so their weights are. */
#define HQC_SPLIT_PRODUCTS
enum { HAS_UNSIGNED_WEIGHTS = true };
INLINE Bytes even_bytes_first(Bytes x) {
    return (Bytes)_mm512_shuffle_epi8((__m512i)x, _mm512_set4_epi32(0x0F0D0B09, 0x0E0C0A08, 0x07050301, 0x06040200));
}

/* These are for processors with `has_bfloat_products`. As assembly they need no build of their own. */
#define HQC_BFLOAT_PRODUCTS
/* Only AMD's are known to be faster than their products of floats. */
INLINE bool has_bfloat_products(void) {
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}
/* Adds to each lane the products of its two bfloat16 numbers. */
INLINE Floats add_bfloat_products(Floats sums, Words a, Words b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
INLINE Words to_bfloats(Floats a, Floats b) {
    Words both;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(a), "v"(b));
    return both;
}
/* Each byte becomes the entry of `table` that its lower 7 bits name. */
INLINE Words look_up_bytes(Words bytes, const Bytes table[2]) {
    __asm__("vpermi2b %2, %1, %0" : "+v"(bytes) : "v"(table[0]), "vm"(table[1]));
    return bytes;
}
