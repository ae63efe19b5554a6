/* Eight-lane vectors. Only what a compiler cannot find by itself has an AVX2 version. */
#ifndef HQC_VECTORS_H
#define HQC_VECTORS_H

#include <math.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
enum { LANES = 8 };
#ifdef HQC_AVX512
enum { REGISTERS = 32 };
#else
enum { REGISTERS = 16 };
#endif

typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int16_t Shorts __attribute__((vector_size(32)));
typedef uint16_t EightHalves __attribute__((vector_size(16)));
typedef int8_t SixteenBytes __attribute__((vector_size(16)));
typedef uint8_t EightBytes __attribute__((vector_size(8)));

#define LOAD(Type, address) \
    __extension__({ \
        Type loaded_; \
        memcpy(&loaded_, (address), sizeof loaded_); \
        loaded_; \
    })
#define STORE(address, vector) \
    do { \
        __typeof__(vector) stored_ = (vector); \
        memcpy((address), &stored_, sizeof stored_); \
    } while (0)
#define CONVERT __builtin_convertvector

INLINE Floats splat(float x) { return (Floats){x, x, x, x, x, x, x, x}; }
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }

/* Adding this leaves a float's nearest integer, ties to even, in its low bits. */
static const float ROUNDER = 12582912.0f;
INLINE Floats round_to_even(Floats x) { return (x + ROUNDER) - ROUNDER; }

#ifdef HQC_AVX2

INLINE Floats choose(Ints condition, Floats yes, Floats no) { return _mm256_blendv_ps(no, yes, (Floats)condition); }
/* These two return `b` where either is NaN. */
INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints multiply_add_pairs(Shorts a, Shorts b, Ints sums) {
#ifdef HQC_AVX512
    return (Ints)_mm256_dpwssd_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
    return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}
INLINE Shorts widen_signed(const uint8_t *bytes) { return (Shorts)_mm256_cvtepi8_epi16(LOAD(__m128i, bytes)); }
INLINE Ints load_signed(const uint8_t *bytes) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}
INLINE Floats from_half(EightHalves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE EightHalves to_half(Floats x) { return (EightHalves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE EightHalves half_of(Shorts x, int upper) {
    return (EightHalves)(upper ? _mm256_extracti128_si256((__m256i)x, 1) : _mm256_castsi256_si128((__m256i)x));
}

/* The lane sums of four vectors. Unpacking is faster than `hadd`, which is microcoded on AMD. */
INLINE void store_four_sums(float *sums, Floats a, Floats b, Floats c, Floats d) {
    Floats ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    Floats cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    Floats all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}

INLINE void store_four_integer_sums(float *sums, Ints a, Ints b, Ints c, Ints d) {
    __m256i w = (__m256i)a, x = (__m256i)b, y = (__m256i)c, z = (__m256i)d;
    __m256i ab = _mm256_add_epi32(_mm256_unpacklo_epi32(w, x), _mm256_unpackhi_epi32(w, x));
    __m256i cd = _mm256_add_epi32(_mm256_unpacklo_epi32(y, z), _mm256_unpackhi_epi32(y, z));
    __m256i all = _mm256_add_epi32(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
    _mm_storeu_ps(sums, _mm_cvtepi32_ps(_mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1))));
}

#else

INLINE Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}
INLINE Floats greater(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats lesser(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Ints multiply_add_pairs(Shorts a, Shorts b, Ints sums) {
    Ints even_a = (Ints)((Words)a << 16) >> 16, even_b = (Ints)((Words)b << 16) >> 16;
    return sums + even_a * even_b + ((Ints)a >> 16) * ((Ints)b >> 16);
}
INLINE Shorts widen_signed(const uint8_t *bytes) { return CONVERT(LOAD(SixteenBytes, bytes), Shorts); }
INLINE Ints load_signed(const uint8_t *bytes) { return (Ints)(CONVERT(LOAD(EightBytes, bytes), Words) << 24) >> 24; }

INLINE Floats from_half(EightHalves halves) {
    Words bits = CONVERT(halves, Words), magnitude = bits & 0x7FFF;
    Floats normal = (Floats)((magnitude << 13) + ((127 - 15) << 23));
    Floats value = choose((Ints)magnitude < 0x400, CONVERT((Ints)magnitude, Floats) * 0x1p-24f, normal);
    Words special = (Words)((Ints)magnitude >= 0x7C00) & 0x7F800000;
    return (Floats)((Words)value | special | (bits & 0x8000) << 16);
}

INLINE EightHalves to_half(Floats x) {
    Floats magnitude = absolute(x);
    Words bits = (Words)magnitude;
    Words normal = (bits + 0xFFF + (bits >> 13 & 1) - ((127 - 15) << 23)) >> 13;
    Words subnormal = (Words)(magnitude + 0.5f) & 0x7FF; /* Floats near 0.5 are 2^-24 apart. */
    Floats code = choose(magnitude < 0x1p-14f, (Floats)subnormal, (Floats)normal);
    code = choose(magnitude >= 65520.0f, (Floats)((Words){0} + 0x7C00), code);
    code = choose(magnitude != magnitude, (Floats)((Words){0} + 0x7E00), code);
    return CONVERT((Words)code | ((Words)x >> 16 & 0x8000), EightHalves);
}

INLINE EightHalves half_of(Shorts x, int upper) { return LOAD(EightHalves, (const char *)&x + 16 * upper); }

#define LANE_SUM(x) ((((x)[0] + (x)[4]) + ((x)[2] + (x)[6])) + (((x)[1] + (x)[5]) + ((x)[3] + (x)[7])))

INLINE void store_four_sums(float *sums, Floats a, Floats b, Floats c, Floats d) {
    sums[0] = LANE_SUM(a), sums[1] = LANE_SUM(b), sums[2] = LANE_SUM(c), sums[3] = LANE_SUM(d);
}

INLINE void store_four_integer_sums(float *sums, Ints a, Ints b, Ints c, Ints d) {
    sums[0] = LANE_SUM(a), sums[1] = LANE_SUM(b), sums[2] = LANE_SUM(c), sums[3] = LANE_SUM(d);
}

#endif

INLINE float lane_sum(Floats x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

/* Of lanes that are not NaN. */
INLINE float lane_max(Floats x) {
    float most = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

/* NaN stays NaN. */
INLINE Floats clamp(Floats x, float lowest, float highest) { return greater(splat(lowest), lesser(splat(highest), x)); }

/* 2^x for x <= 0, to 3e-6 relative. Exactly 0 below 2^-60, so that no later product is subnormal, which is slow. */
INLINE Floats exp2_nonpositive(Floats x) {
    Floats shifted = x + ROUNDER, fraction = x - (shifted - ROUNDER);
    Floats series = splat(1.3333558e-3f); /* Taylor: ln(2)^k / k! */
    series = multiply_add(series, fraction, splat(9.6181291e-3f));
    series = multiply_add(series, fraction, splat(5.5504109e-2f));
    series = multiply_add(series, fraction, splat(2.4022651e-1f));
    series = multiply_add(series, fraction, splat(6.9314718e-1f));
    series = multiply_add(series, fraction, splat(1.0f));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return (Floats)((Ints)(series * power) & ~(x < -60.0f));
}

#endif
