/* See `vectors_portable.h` for what each of these does. */

INLINE Floats choose(Ints condition, Floats yes, Floats no) { return _mm256_blendv_ps(no, yes, (Floats)condition); }
INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Words greater_words(Words a, Words b) { return (Words)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints nearest_integer(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE bool any(Ints condition) { return _mm256_movemask_ps((Floats)condition); }

INLINE Words load_pieces(const uint8_t *first, ptrdiff_t stride) {
    return (Words)_mm256_inserti128_si256(_mm256_castsi128_si256(LOAD(__m128i, first)), LOAD(__m128i, first + stride),
                                          1);
}
INLINE Ints load_bytes(const void *bytes) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes)); }
INLINE Ints load_shorts(const void *shorts) { return (Ints)_mm256_cvtepi16_epi32(LOAD(__m128i, shorts)); }
INLINE Shorts widen_bytes(const void *bytes) { return (Shorts)_mm256_cvtepi8_epi16(LOAD(__m128i, bytes)); }
INLINE Shorts pack_shorts(Ints a, Ints b) {
    return (Shorts)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)a, (__m256i)b), 0xD8);
}
INLINE void store_bytes(void *target, Ints a, Ints b) {
    const __m256i shorts = (__m256i)pack_shorts(a, b);
    STORE(target, _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)));
}
INLINE Words pick_bytes(Words x, uint32_t picks) {
    return (Words)_mm256_shuffle_epi8((__m256i)x, (__m256i)(LANE_INDEX % 4 * 0x04040404 + picks));
}
INLINE Words zip_bytes(Words a, Words b, int upper) {
    return (Words)(upper ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}

INLINE Floats from_half(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Halves to_half(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Halves half_of(Shorts x, int upper) {
    return (Halves)(upper ? _mm256_extracti128_si256((__m256i)x, 1) : _mm256_castsi256_si128((__m256i)x));
}

INLINE Ints add_short_products(Ints sums, Shorts a, Shorts b) {
    return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

/* `add_byte_products` adds to each lane the products of its four levels and four signed weights. Where the sums are
 * narrow, a lane holds two of 16 bits until `widen_byte_sums`. */
#define HQC_BYTE_PRODUCTS
enum { HAS_NARROW_BYTE_SUMS = true };
INLINE Ints add_byte_products(Ints sums, Words levels, Words weights) {
    return (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)levels, (__m256i)weights));
}
INLINE Ints widen_byte_sums(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
