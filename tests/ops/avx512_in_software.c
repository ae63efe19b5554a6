/* The AVX-512 build for a processor that has only AVX2. SIMDe computes each of its intrinsics in plain C. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE /* Halves the time to compile. */
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <stdlib.h>

/* SIMDe 0.7 has these conversions only at half the width. */
#define BY_HALVES(Result, convert, Half, x, ...) \
    ({ \
        const __auto_type whole = (x); \
        Half halves[2]; \
        memcpy(halves, &whole, sizeof whole); \
        const __typeof__(convert(halves[0], ##__VA_ARGS__)) converted[] = {convert(halves[0], ##__VA_ARGS__), \
                                                                           convert(halves[1], ##__VA_ARGS__)}; \
        LOAD(Result, converted); \
    })
#define _mm512_cvtps_epi32(x) BY_HALVES(__m512i, _mm256_cvtps_epi32, __m256, x)
#define _mm512_cvtepi8_epi32(x) BY_HALVES(__m512i, widen_eight_bytes, int64_t, x)
#define widen_eight_bytes(x) _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(x))
#define _mm512_cvtepi16_epi32(x) BY_HALVES(__m512i, _mm256_cvtepi16_epi32, __m128i, x)
#define _mm512_cvtph_ps(x) BY_HALVES(__m512, _mm256_cvtph_ps, __m128i, x)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) BY_HALVES(__m256i, _mm256_cvtps_ph, __m256, x, rounding)

#define __asm__(...) /* The kernels only pin sums to registers with it, and no register is this wide. */
#define __builtin_cpu_is(name) 0 /* Which leaves out the products of bfloat16, whose instructions are assembly. */
#define HQC_TARGET "avx2,fma,f16c"
#include "build_avx512.c"
