/* Attention's two matrix products, as one routine: a few rows of weights times a panel. The weights are queries for a
 * panel of keys, and probabilities for one of values. */
#ifndef HQC_PRODUCTS_H
#define HQC_PRODUCTS_H

#include "panels.h"

enum { MAX_ROWS = 4, QUAD = 4 }; /* Steps come in quads. */

typedef enum {
    FLOAT_PRODUCTS, /* Float weights, and a panel of floats. */
    E4M3_PRODUCTS,  /* Float weights, and fp8 codes. */
    E5M2_PRODUCTS,
    SHORT_PRODUCTS, /* Weights rounded to 16 bits, and integer codes: twice the work of floats in an instruction. */
} Products;

INLINE bool rounds_weights(Products kind) { return kind >= SHORT_PRODUCTS; }
INLINE int step_bytes(Products kind) { return kind == FLOAT_PRODUCTS ? 4 : kind == SHORT_PRODUCTS ? 8 : 16; }

/* What 1 stands for in weights up to `largest`. No sum overflows: 32767 * 128 * MAX_WIDTH < 2^31. */
INLINE float weight_unit(Products kind, float largest) {
    return rounds_weights(kind) ? (largest > 0x1p-110f ? largest : 0x1p-110f) * (1.0f / 32767) : 1;
}

#define EVEN_FIRST(i) ((i) / 4 * 4 + (i) % 2 * 2 + (i) % 4 / 2)

/* Stores the two vectors of weights from `index` on, and leaves them as they were rounded. Of a word's four codes,
 * the products take the even ones first. */
INLINE void store_weights(const Products kind, void *weights, int index, Floats x[2]) {
    Ints integers[2];
    UNROLL for (int i = 0; i < 2; i++) {
        if (rounds_weights(kind)) integers[i] = (Ints)nearest_integer(x[i]), x[i] = round_to_even(x[i]);
        else STORE((float *)weights + index + i * LANES, kind == FLOAT_PRODUCTS ? x[i] : SHUFFLE(x[i], x[i], EVEN_FIRST));
    }
    if (kind == SHORT_PRODUCTS)
        STORE((int16_t *)weights + index, pack_shorts(SHUFFLE(integers[0], integers[0], EVEN_FIRST),
                                                      SHUFFLE(integers[1], integers[1], EVEN_FIRST)));
}

/* Into the second-level cache: the first has too few slots for misses, and would lose the lines in use. */
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

/* Codes that will be needed next. One piece is fetched with each quad, so that memory works while the core does. */
typedef struct {
    const uint8_t *const *next, *const *end;
    int lines; /* In a piece. */
} Upcoming;

INLINE void fetch_piece(Upcoming *upcoming) {
    if (upcoming->next == upcoming->end) return;
    const uint8_t *piece = *upcoming->next++;
    prefetch(piece);
    if (upcoming->lines > 1) prefetch(piece + CACHE_LINE);
    if (upcoming->lines > 2) prefetch(piece + 2 * CACHE_LINE), prefetch(piece + 3 * CACHE_LINE);
}

typedef struct {
    const uint32_t *panel;
    int columns, steps;
    const void *weights[MAX_ROWS];
    /* Row `r` times column `n`, times `units[r]`, plus `offsets[r]`, goes to `targets[r][n]` or is added to it. */
    float *targets[MAX_ROWS], units[MAX_ROWS], offsets[MAX_ROWS];
    bool adds;
    Upcoming upcoming;
} Product;

INLINE Words word_at(const void *weights, int index) {
    return splat_word(LOAD(uint32_t, (const char *)weights + 4 * (ptrdiff_t)index));
}

/* Keeps the compiler from reordering a long sum, which would need more registers than there are. */
#if defined(__x86_64__)
#define PIN(x) __asm__("" : "+v"(x))
#elif defined(__aarch64__)
#define PIN(x) __asm__("" : "+w"(x))
#else
#define PIN(x)
#endif

INLINE void multiply_floats(const int rows, Floats sums[][2], const uint32_t *strip, const Product *product) {
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (int quad = 0; quad < product->steps; quad += QUAD)
        UNROLL for (int step = quad; step < quad + QUAD; step++, strip += STRIP)
            UNROLL for (int r = 0; r < rows; r++) {
                const Floats weight = splat(((const float *)product->weights[r])[step]);
                UNROLL for (int v = 0; v < 2; v++)
                    sums[r][v] = multiply_add(LOAD(Floats, strip + v * LANES), weight, sums[r][v]);
            }
}

#define EVEN_LANES(i) (2 * (i))
#define ODD_LANES(i) (2 * (i) + 1)
typedef double Doubles __attribute__((vector_size(VECTOR)));

/* Each column has two lanes until the end, since that is how float16 widens. */
INLINE void multiply_fp8(const int rows, const int exponent_bits, Floats sums[][2], const uint32_t *strip,
                         const Product *product, Upcoming *upcoming) {
    UNROLL for (int v = 0; v < 2; v++) {
        Floats pairs[MAX_ROWS][2] = {{{0}}};
        for (int quad = 0; quad < product->steps; quad += QUAD) {
            if (quad / QUAD % 2 == v || quad + QUAD == product->steps) fetch_piece(upcoming);
            UNROLL for (int step = quad; step < quad + QUAD; step++)
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    const UnsignedShorts codes = LOAD(UnsignedShorts, strip + step * STRIP + v * LANES);
                    const Shorts halves = fp8_as_halves((Shorts)(odd ? codes : codes << 8), exponent_bits);
                    const Floats x[] = {from_half(half_of(halves, 0)), from_half(half_of(halves, 1))};
                    UNROLL for (int r = 0; r < rows; r++) {
                        const double two = LOAD(double, (const float *)product->weights[r] + 4 * step + 2 * odd);
                        const Floats weights = (Floats)(two - (Doubles){0});
                        UNROLL for (int h = 0; h < 2; h++) pairs[r][h] = multiply_add(x[h], weights, pairs[r][h]);
                    }
                }
        }
        UNROLL for (int r = 0; r < rows; r++)
            sums[r][v] = SHUFFLE(pairs[r][0], pairs[r][1], EVEN_LANES) + SHUFFLE(pairs[r][0], pairs[r][1], ODD_LANES);
    }
}

INLINE void multiply_shorts(const int rows, Floats sums[][2], const uint32_t *strip, const Product *product,
                            Upcoming *upcoming) {
    Ints totals[MAX_ROWS][2] = {{{0}}};
    for (int quad = 0; quad < product->steps; quad += QUAD) {
        fetch_piece(upcoming);
        UNROLL for (int step = quad; step < quad + QUAD; step++, strip += STRIP)
            UNROLL for (int odd = 0; odd < 2; odd++) {
                Shorts codes[2];
                UNROLL for (int v = 0; v < 2; v++) {
                    const UnsignedShorts bytes = LOAD(UnsignedShorts, strip + v * LANES);
                    codes[v] = (Shorts)(odd ? bytes : bytes << 8) >> 8;
                }
                UNROLL for (int r = 0; r < rows; r++) {
                    const Shorts weights = (Shorts)word_at(product->weights[r], 2 * step + odd);
                    UNROLL for (int v = 0; v < 2; v++) {
                        totals[r][v] = add_short_products(totals[r][v], codes[v], weights);
                        PIN(totals[r][v]);
                    }
                }
            }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2; v++) sums[r][v] = CONVERT(totals[r][v], Floats);
}

INLINE void multiply_rows(const Products kind, const int rows, Product *restrict product) {
    Upcoming upcoming = product->upcoming;
    for (int column = 0; column < product->columns; column += STRIP) {
        const uint32_t *strip = product->panel + column * product->steps;
        Floats sums[MAX_ROWS][2];
        if (kind == FLOAT_PRODUCTS) multiply_floats(rows, sums, strip, product);
        else if (kind == SHORT_PRODUCTS) multiply_shorts(rows, sums, strip, product, &upcoming);
        else multiply_fp8(rows, kind == E4M3_PRODUCTS ? 4 : 5, sums, strip, product, &upcoming);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 2; v++) {
                float *target = product->targets[r] + column + v * LANES;
                const Floats x = multiply_add(sums[r][v], splat(product->units[r]), splat(product->offsets[r]));
                STORE(target, product->adds ? x + LOAD(Floats, target) : x);
            }
    }
    product->upcoming = upcoming;
}

#define FOR_EACH_KIND(action) action(FLOAT_PRODUCTS) action(E4M3_PRODUCTS) action(E5M2_PRODUCTS) action(SHORT_PRODUCTS)

static void multiply(Products kind, int rows, Product *product) {
#define MULTIPLY(KIND) \
    if (kind == KIND) { \
        if (rows == 1) multiply_rows(KIND, 1, product); \
        else if (rows == 2) multiply_rows(KIND, 2, product); \
        else if (rows == 3) multiply_rows(KIND, 3, product); \
        else multiply_rows(KIND, 4, product); \
    }
    FOR_EACH_KIND(MULTIPLY)
#undef MULTIPLY
}

#endif
