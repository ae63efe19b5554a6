/* Four rows times keys of 8 bits, with AVX-512. Their products fill a vector, so that no codes are transposed: each 16
 * bytes of a token go to all four pieces of one, and a piece of the other factor holds one row's weights. */
#ifndef HQC_BROADCAST_KEYS_H
#define HQC_BROADCAST_KEYS_H

#include "products.h"

/* Lane `4 * r + i` of the result is the sum of piece `r` of `x[i]`. */
INLINE Words sum_pieces(const Words x[4]) {
    const Words a = SHUFFLE(x[0], x[1], LOW_WORDS) + SHUFFLE(x[0], x[1], HIGH_WORDS);
    const Words b = SHUFFLE(x[2], x[3], LOW_WORDS) + SHUFFLE(x[2], x[3], HIGH_WORDS);
    return SHUFFLE(a, b, LOW_PAIRS) + SHUFFLE(a, b, HIGH_PAIRS);
}

/* Half a tile's tokens, times `weights` [width / 16][2]. Each of `sums` gets `sum_pieces` of four tokens. */
INLINE void multiply_eight_keys(Words sums[2], const uint8_t *codes, ptrdiff_t width, const Words *weights,
                                Upcoming *upcoming) {
    Ints parts[8][2] = {{{0}}};
    for (const uint8_t *end = codes + width; codes < end; codes += 32, weights += 4) {
        __asm__("" : "+r"(codes)); /* As in `load_across_lines`. */
        fetch(upcoming, 4);
        FOR_UNROLLED (int piece = 0; piece < 2; piece++)
            FOR_UNROLLED (int token = 0; token < 8; token++) {
                const Words x = (Words)_mm512_broadcast_i32x4(LOAD(__m128i, codes + token * width + 16 * piece));
                FOR_UNROLLED (int part = 0; part < 2; part++) {
                    Ints sum = add_byte_products(parts[token][part], weights[2 * piece + part], x);
                    PIN(sum);
                    parts[token][part] = sum;
                }
            }
    }
    Words totals[8];
    FOR_UNROLLED (int token = 0; token < 8; token++)
        totals[token] = join_parts(DIFFERENCE_PRODUCTS, (Words)parts[token][0], (Words)parts[token][1]);
    FOR_UNROLLED (int i = 0; i < 2; i++) sums[i] = sum_pieces(totals + 4 * i);
}

/* The weights are those of `DIFFERENCE_PRODUCTS`. */
INLINE void multiply_broadcast_keys(Product *product, const uint8_t *const *tiles, int count, int width) {
    Upcoming upcoming = *product->upcoming;
    Words weights[MAX_WIDTH / 16 * 2];
    for (int i = 0; i < width / 16; i++) {
        Words pairs[2];
        FOR_UNROLLED (int half = 0; half < 2; half++) {
            const __m256i *const *rows = (const __m256i *const *)product->weights + 2 * half;
            pairs[half] = (Words)_mm512_inserti64x4(_mm512_castsi256_si512(LOAD(__m256i, rows[0] + i)),
                                                    LOAD(__m256i, rows[1] + i), 1);
        }
        weights[2 * i] = SHUFFLE(pairs[0], pairs[1], EVEN_LANES),
                    weights[2 * i + 1] = SHUFFLE(pairs[0], pairs[1], ODD_LANES);
    }
    for (int t = 0; t < count; t++) {
        Words sums[MAX_ROWS];
        FOR_UNROLLED (int half = 0; half < 2; half++)
            multiply_eight_keys(sums + 2 * half, tiles[t] + half * 8 * width, width, weights, &upcoming);
        transpose_pieces(sums);
        FOR_UNROLLED (int r = 0; r < MAX_ROWS; r++)
            STORE(product->targets[r] + t * TILE, CONVERT((Ints)sums[r], Floats) * product->units[r]);
    }
    *product->upcoming = upcoming;
}

#endif
