/* The two operands of a product. One vector of codes is `PARTS` vectors of numbers, in whatever order is cheapest to
 * make. `arrange` puts as many activations in the same order. */
#ifndef HQC_LINEAR_OPERANDS_H
#define HQC_LINEAR_OPERANDS_H

#include "rounding.h"

#ifdef HQC_BFLOAT16_PRODUCTS
/* Every e4m3 value is a bfloat16, so this loses nothing and does twice the work of floats in an instruction. */
enum { PARTS = 2 };

/* The bfloat16 of a code without its sign, `unit` times too small. It has no subnormals, so those take a table. */
#define BFLOAT_OF(code) \
    ((code) >= 8   ? ((code) << 4) + (112 << 7) \
     : (code) >= 4 ? ((code) << 5) + (111 << 7) \
     : (code) >= 2 ? ((code) << 6) + (110 << 7) \
                   : (code) * (110 << 7))
#define FOUR(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#define SIXTEEN(f, i) FOUR(f, i), FOUR(f, i + 4), FOUR(f, i + 8), FOUR(f, i + 12)
#define SIXTY_FOUR(f, i) \
    { SIXTEEN(f, i), SIXTEEN(f, i + 16), SIXTEEN(f, i + 32), SIXTEEN(f, i + 48) }
#define LOW_BYTE(code) (BFLOAT_OF(code) & 255)
#define HIGH_BYTE(code) (BFLOAT_OF(code) >> 8)
static const Bytes LOW_BYTES[] = {SIXTY_FOUR(LOW_BYTE, 0), SIXTY_FOUR(LOW_BYTE, 64)};
static const Bytes HIGH_BYTES[] = {SIXTY_FOUR(HIGH_BYTE, 0), SIXTY_FOUR(HIGH_BYTE, 64)};

INLINE __m512i look_up(const Bytes table[2], Bytes codes) {
    return _mm512_permutex2var_epi8((__m512i)table[0], (__m512i)codes, (__m512i)table[1]);
}

INLINE void decode(Floats parts[PARTS], Bytes codes) {
    const __m512i low = look_up(LOW_BYTES, codes), high = look_up(HIGH_BYTES, codes) | (__m512i)(codes & 0x80);
    parts[0] = (Floats)_mm512_unpacklo_epi8(low, high), parts[1] = (Floats)_mm512_unpackhi_epi8(low, high);
}

INLINE void arrange(Floats parts[PARTS], const Floats x[4]) {
    const __m512i first = (__m512i)pack_shorts((Ints)x[0] >> 16, (Ints)x[1] >> 16);
    const __m512i second = (__m512i)pack_shorts((Ints)x[2] >> 16, (Ints)x[3] >> 16);
    parts[0] = (Floats)_mm512_shuffle_i32x4(first, second, 0x88);
    parts[1] = (Floats)_mm512_shuffle_i32x4(first, second, 0xDD);
}

INLINE Floats add_products(Floats sums, Floats a, Floats b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

#else
enum { PARTS = 4 };

/* Even codes and odd ones become float16 where they lie, which is cheaper than spreading them out. */
INLINE void decode(Floats parts[PARTS], Bytes codes) {
    FOR_UNROLLED (int odd = 0; odd < 2; odd++) {
        const Shorts halves = (Shorts)((UnsignedShorts)codes << (odd ? 0 : 8)) >> 1 & (int16_t)HALF_MASK;
        FOR_UNROLLED (int upper = 0; upper < 2; upper++) parts[2 * odd + upper] = from_half(half_of(halves, upper));
    }
}

#define EVEN(i) (2 * (i))
#define ODD(i) (2 * (i) + 1)
INLINE void arrange(Floats parts[PARTS], const Floats x[4]) {
    parts[0] = SHUFFLE(x[0], x[1], EVEN), parts[1] = SHUFFLE(x[2], x[3], EVEN);
    parts[2] = SHUFFLE(x[0], x[1], ODD), parts[3] = SHUFFLE(x[2], x[3], ODD);
}

INLINE Floats add_products(Floats sums, Floats a, Floats b) { return multiply_add(a, b, sums); }
#endif

#endif
