/* Vectors as wide as a register: 64 bytes with AVX-512, 32 with AVX2, else 16. The compiler's own operators do most of
 * the work, and a file for each instruction set defines the same few operations that it cannot find by itself. */
#ifndef HQC_VECTORS_H
#define HQC_VECTORS_H

#include <math.h>
#include <string.h>

#include "kernels.h"
#include "parallel.h"

#define INLINE static inline __attribute__((always_inline))
#define FOR_UNROLLED _Pragma("GCC unroll 16") for

/* `PER_LANE(f)` lists `f(0)`, `f(1)` and so on. */
#if defined(HQC_AVX512)
enum { LANES = 16 };
#define PER_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(HQC_AVX2)
enum { LANES = 8 };
#define PER_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
enum { LANES = 4 };
#define PER_LANE(f) f(0), f(1), f(2), f(3)
#endif
enum { VECTOR = 4 * LANES };

typedef float Floats __attribute__((vector_size(VECTOR)));
typedef int32_t Ints __attribute__((vector_size(VECTOR)));
typedef uint32_t Words __attribute__((vector_size(VECTOR)));
typedef int16_t Shorts __attribute__((vector_size(VECTOR)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(VECTOR)));
typedef uint8_t Bytes __attribute__((vector_size(VECTOR)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES))); /* 16 bits for each lane. */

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

/* Lane `i` becomes lane `f(i)` of `a` followed by `b`. */
#ifdef __clang__
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, PER_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (Ints){PER_LANE(f)})
#endif

#define ITSELF(i) (i)
static const Words LANE_INDEX = {PER_LANE(ITSELF)};

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t round_up(int64_t number, int64_t step) { return (number + step - 1) / step * step; }

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Words splat_word(uint32_t x) { return x + (Words){0}; }
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }
INLINE Floats keep(Ints condition, Floats x) { return (Floats)(condition & (Ints)x); }

/* Adding this leaves a float's nearest integer, ties to even, in its low bits. */
static const float ROUNDER = 12582912.0f;
INLINE Floats round_to_even(Floats x) { return (x + ROUNDER) - ROUNDER; }

#if defined(HQC_AVX512)
#include "vectors_avx512.h"
#elif defined(HQC_AVX2)
#include "vectors_avx2.h"
#elif defined(__aarch64__)
#include "vectors_neon.h"
#else
#include "vectors_portable.h"
#endif

#define ACROSS_1(i) ((i) ^ 1)
#define ACROSS_2(i) ((i) ^ 2)
#define ACROSS_4(i) (((i) ^ 4) % LANES)
#define ACROSS_8(i) (((i) ^ 8) % LANES)
/* Each lane's partner at a distance of 1, 2, 4 or 8. */
INLINE Floats across(Floats x, int distance) {
    if (distance < 4) return distance == 1 ? SHUFFLE(x, x, ACROSS_1) : SHUFFLE(x, x, ACROSS_2);
    return distance == 4 ? SHUFFLE(x, x, ACROSS_4) : SHUFFLE(x, x, ACROSS_8);
}

INLINE float lane_sum(Floats x) {
    FOR_UNROLLED (int distance = LANES / 2; distance; distance /= 2) x += across(x, distance);
    return x[0];
}

/* No lane may be NaN. */
INLINE float lane_max(Floats x) {
    FOR_UNROLLED (int distance = LANES / 2; distance; distance /= 2) x = greater(x, across(x, distance));
    return x[0];
}

/* Transposes 4 x 4 words within each 16 bytes. */
#define LOW_WORDS(i) ((i) / 4 * 4 + (i) % 4 / 2 + (i) % 2 * LANES)
#define HIGH_WORDS(i) (LOW_WORDS(i) + 2)
#define LOW_PAIRS(i) ((i) / 4 * 4 + (i) % 2 + (i) % 4 / 2 * LANES)
#define HIGH_PAIRS(i) (LOW_PAIRS(i) + 2)
INLINE void transpose_words(Words x[4]) {
    const Words a = SHUFFLE(x[0], x[1], LOW_WORDS), b = SHUFFLE(x[0], x[1], HIGH_WORDS);
    const Words c = SHUFFLE(x[2], x[3], LOW_WORDS), d = SHUFFLE(x[2], x[3], HIGH_WORDS);
    x[0] = SHUFFLE(a, c, LOW_PAIRS), x[1] = SHUFFLE(a, c, HIGH_PAIRS);
    x[2] = SHUFFLE(b, d, LOW_PAIRS), x[3] = SHUFFLE(b, d, HIGH_PAIRS);
}

/* Transposes the pieces of 16 bytes of as many vectors as one has pieces. */
#define EVEN_PIECES(i) ((i) + (i) / 4 * 4)
#define ODD_PIECES(i) (EVEN_PIECES(i) + 4)
INLINE void transpose_pieces(Words *x) {
    enum { PIECES = LANES / 4 };
    FOR_UNROLLED (int round = 1; round < PIECES; round *= 2) {
        Words y[PIECES];
        FOR_UNROLLED (int i = 0; i < PIECES / 2; i++) {
            y[i] = SHUFFLE(x[2 * i], x[2 * i + 1], EVEN_PIECES);
            y[i + PIECES / 2] = SHUFFLE(x[2 * i], x[2 * i + 1], ODD_PIECES);
        }
        FOR_UNROLLED (int i = 0; i < PIECES; i++) x[i] = y[i];
    }
}

/* Lane `i` of `x[k]` becomes word `k` of the line at `lines + i * stride`. */
INLINE void load_across_lines(Words x[4], const uint8_t *lines, ptrdiff_t stride) {
    FOR_UNROLLED (int i = 0; i < 4; i++, lines += stride) {
        /* Else a loop around this keeps a pointer for every line, most of them on the stack. */
        if (!__builtin_constant_p(stride)) __asm__("" : "+r"(lines));
        x[i] = load_pieces(lines, 4 * stride);
    }
    transpose_words(x);
}

/* NaN stays NaN. */
INLINE Floats clamp(Floats x, float lowest, float highest) { return greater(splat(lowest), lesser(splat(highest), x)); }

/* Weights below this power of two do not count, so that no later product is subnormal, which is slow. */
static const float LEAST_EXPONENT = -60;

/* 2^x for `LEAST_EXPONENT <= x < 128`, to 4e-6 relative. Each step waits for the last, so several vectors take turns.
 */
INLINE void exp2_in_range(Floats *x, const int count) {
    static const float TERMS[] = {9.5828e-3f, 5.59064e-2f, 2.4024099e-1f, 6.9312419e-1f, 1}; /* Of least error. */
    Floats shifted[4], series[4];
    FOR_UNROLLED (int i = 0; i < count; i++) shifted[i] = x[i] + (ROUNDER + 127), series[i] = splat(TERMS[0]);
    FOR_UNROLLED (int i = 0; i < count; i++) x[i] -= shifted[i] - (ROUNDER + 127);
    FOR_UNROLLED (int term = 1; term < 5; term++)
        FOR_UNROLLED (int i = 0; i < count; i++) series[i] = multiply_add(series[i], x[i], splat(TERMS[term]));
    FOR_UNROLLED (int i = 0; i < count; i++) x[i] = series[i] * (Floats)((Words)shifted[i] << 23);
}

INLINE Floats exp2_nonpositive(Floats x) {
    const Ints is_too_small = x < LEAST_EXPONENT;
    exp2_in_range(&x, 1);
    return keep(~is_too_small, x);
}

#endif
