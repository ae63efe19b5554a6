/* Attention's two matrix products, as one routine.
 *
 * Both multiply a few rows of weights with lines of codes that come in contiguous 16-byte pieces: queries with each
 * token's key, and probabilities with each channel of the values. A piece is converted once for all the rows.
 */
#ifndef HQC_PRODUCTS_H
#define HQC_PRODUCTS_H

#include "elements.h"

enum { MAX_ROWS = 4, LINES_AT_ONCE = 4, CACHE_LINE = 64 };

/* Into the second-level cache: the first has too few slots for misses, and would lose the lines in use. */
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

/* For integer codes a row is rounded to int16, whose multiply-add does twice the work of float's. */
typedef struct {
    union {
        int16_t integers[MAX_WIDTH];
        float floats[MAX_WIDTH];
    };
    float unit; /* What 1 in a product stands for. */
} __attribute__((aligned(CACHE_LINE))) Weights;

/* Fills `weights` from `row`, and rounds `row` to match. `largest` is its greatest magnitude. */
INLINE void set_weights(Weights *weights, float *row, int count, float largest, CodeType type) {
    if (!is_integer(type)) {
        memcpy(weights->floats, row, count * sizeof(float));
        weights->unit = half_to_code_factor(type);
        return;
    }
    /* No sum overflows: 32767 * 128 * MAX_WIDTH < 2^31. */
    const float unit = (largest > 0x1p-110f ? largest : 0x1p-110f) * (1.0f / 32767), inverse = 1 / unit;
    for (int i = 0; i < count; i += LANES) {
        Floats shifted = multiply_add(LOAD(Floats, row + i), splat(inverse), splat(ROUNDER));
        STORE(weights->integers + i, CONVERT((Words)shifted, EightHalves));
        STORE(row + i, (shifted - ROUNDER) * unit);
    }
    weights->unit = unit;
}

/* The order in which `multiply` meets an int4 key's channels: of each 32, the low nibbles and then the high ones. */
INLINE void order_by_nibble(Weights *weights, int count) {
    for (int16_t *group = weights->integers, old[2 * TILE]; group < weights->integers + count; group += 2 * TILE) {
        memcpy(old, group, sizeof old);
        for (int i = 0; i < TILE; i++) group[i] = old[2 * i], group[TILE + i] = old[2 * i + 1];
    }
}

/* Piece `p` of line `n` is at `pieces[p] + n * line_stride`. The two nibbles of int4 bytes count as two pieces of a
 * key's line, and as two lines of the values. */
typedef struct {
    const uint8_t *const *pieces;
    int piece_count, line_count, line_stride;
    bool are_values;
} Lines;

INLINE Shorts load_piece(const uint8_t *codes, CodeType type, int nibble) {
    if (type == CODE_INT4) return nibble ? widen_signed(codes) >> 4 : widen_signed(codes) * 4096 >> 12;
    return type == CODE_INT8 ? widen_signed(codes) : fp8_as_halves(codes, type);
}

INLINE void multiply_rows(const int rows, const CodeType type, const bool are_values, float *products,
                          int product_stride, const Weights *weights, Lines lines, const uint8_t *const *upcoming) {
    const int pieces_per_load = type == CODE_INT4 && !are_values ? 2 : 1;
    const int lines_per_load = type == CODE_INT4 && are_values ? 2 : 1;
    for (int line = 0; line < lines.line_count; line += LINES_AT_ONCE) {
        Ints integer_sums[MAX_ROWS][LINES_AT_ONCE];
        Floats float_sums[MAX_ROWS][LINES_AT_ONCE];
        /* Sixteen registers do not hold the sums of four rows and four lines. */
        const bool is_crowded = REGISTERS == 16 && (rows == MAX_ROWS || (rows == 3 && type != CODE_INT8));
        const int lines_per_pass = is_crowded ? 2 : LINES_AT_ONCE, stored_line = line / lines_per_load;
#pragma GCC unroll 2
        for (int first = 0; first < LINES_AT_ONCE; first += lines_per_pass) {
#pragma GCC unroll 4
            for (int n = first; n < first + lines_per_pass; n++)
#pragma GCC unroll 4
                for (int r = 0; r < rows; r++) integer_sums[r][n] = (Ints){0}, float_sums[r][n] = (Floats){0};
            for (int p = 0; p < lines.piece_count; p++) {
                const uint8_t *piece = lines.pieces[p] + stored_line * lines.line_stride;
                if (first == 0) prefetch(upcoming[p] + stored_line * TILE);
#pragma GCC unroll 2
                for (int part = 0; part < pieces_per_load; part++)
#pragma GCC unroll 4
                    for (int n = first; n < first + lines_per_pass; n++) {
                        const int at = (p * pieces_per_load + part) * TILE, nibble = part + n % lines_per_load;
                        const Shorts wide = load_piece(piece + n / lines_per_load * lines.line_stride, type, nibble);
                        const Floats low = from_half(half_of(wide, 0)), high = from_half(half_of(wide, 1));
#pragma GCC unroll 4
                        for (int r = 0; r < rows; r++) {
                            if (is_integer(type)) {
                                const Shorts row = LOAD(Shorts, weights[r].integers + at);
                                integer_sums[r][n] = multiply_add_pairs(wide, row, integer_sums[r][n]);
                            } else {
                                const float *row = weights[r].floats + at;
                                float_sums[r][n] = multiply_add(low, LOAD(Floats, row), float_sums[r][n]);
                                float_sums[r][n] = multiply_add(high, LOAD(Floats, row + LANES), float_sums[r][n]);
                            }
                        }
                    }
            }
        }
#pragma GCC unroll 4
        for (int r = 0; r < rows; r++) {
            float *target = products + r * product_stride + line;
            const Ints *i = integer_sums[r];
            const Floats *f = float_sums[r];
            if (is_integer(type)) store_four_integer_sums(target, i[0], i[1], i[2], i[3]);
            else store_four_sums(target, f[0], f[1], f[2], f[3]);
        }
    }
}

/* `products[r * product_stride + n]` becomes row `r` times line `n`, in that row's unit.
 *
 * For every piece `p` and every fourth line `n`, the cache line at `upcoming[p] + n * TILE` is prefetched: the
 * hardware neither follows the walk across value tiles nor runs far enough ahead.
 */
static void multiply(int rows, CodeType type, float *products, int product_stride, const Weights *weights, Lines lines,
                     const uint8_t *const *upcoming) {
#define FOR_ROWS(ROWS, TYPE, VALUES) \
    if (rows == ROWS) multiply_rows(ROWS, TYPE, VALUES, products, product_stride, weights, lines, upcoming);
#define FOR_TYPE(TYPE, VALUES) \
    if (type == TYPE && (TYPE != CODE_INT4 || lines.are_values == VALUES)) { \
        FOR_ROWS(1, TYPE, VALUES) \
        FOR_ROWS(2, TYPE, VALUES) \
        FOR_ROWS(3, TYPE, VALUES) \
        FOR_ROWS(4, TYPE, VALUES) \
    }
    FOR_TYPE(CODE_INT8, false)
    FOR_TYPE(CODE_E4M3, false)
    FOR_TYPE(CODE_E5M2, false)
    FOR_TYPE(CODE_INT4, false)
    FOR_TYPE(CODE_INT4, true)
#undef FOR_TYPE
#undef FOR_ROWS
}

#endif
