/* Unpacking tiles of codes, a strip at a time: into a panel for several teams of rows, or straight into the products of
 * a lone team, which lets the processor unpack and multiply at once. */
#ifndef HQC_CODE_PANELS_H
#define HQC_CODE_PANELS_H

#include "products.h"
#ifdef HQC_AVX512
#include "broadcast_keys.h"
#endif

/* The constants of one variant. With no rows, the codes go into a panel. */
typedef struct {
    int bits, exponent_bits;
    Products kind;
    int rows;
} Variant;

/* Where levels are unsigned and registers many, the upper codes of 4 bits need no shift. */
INLINE bool is_raised(const Variant variant, const int field) {
    return LANES == 16 && variant.rows && variant.bits == 4 && field;
}

/* One code from each byte of `main`. With odd bits, `low` has the bytes of the second plane that go with them,
 * and `low_bit` marks the bit in each that goes with field 0. */
INLINE Words unpack(const Variant variant, Words main, Words low, Words low_bit, const int field) {
    const int bits = variant.bits;
    if (bits == 8) return main;
    if (is_raised(variant, field)) return main & 0xF0F0F0F0;
    const int shift = field * main_bits(bits) - (bits & 1);
    const uint32_t mask = ((1u << main_bits(bits)) - 1) * 0x01010101 << (bits & 1);
    const Words levels = (shift < 0 ? main << 1 : main >> shift) & mask, bit = low_bit << field;
    return bits & 1 ? (Words)((Bytes)levels - (Bytes)((Bytes)(low & bit) == (Bytes)bit)) : levels;
}

#ifdef HQC_BFLOAT_PRODUCTS
/* The bfloat16 that equals `fp8_as_halves` of a code without a sign. Shifts alone would lose the subnormal ones. */
#define BFLOAT_OF(c) \
    ((c) >= 8 ? 0x3800 + ((c) << 4) : (c) >= 4 ? 0x3780 + ((c) << 5) : (c) >= 2 ? 0x3700 + ((c) << 6) : (c)*0x3700)
#define FOUR_BYTES(c, shift) \
    BFLOAT_OF(c) >> shift & 255, BFLOAT_OF(c + 1) >> shift & 255, BFLOAT_OF(c + 2) >> shift & 255, \
        BFLOAT_OF(c + 3) >> shift & 255
#define LOW_0(i) FOUR_BYTES(4 * i, 0)
#define LOW_1(i) FOUR_BYTES(4 * i + 64, 0)
#define HIGH_0(i) FOUR_BYTES(4 * i, 8)
#define HIGH_1(i) FOUR_BYTES(4 * i + 64, 8)

/* Of each 16 codes, the first 8 go to `bfloats[0]`. */
INLINE void e4m3_as_bfloats(Words bfloats[2], Words codes) {
    static const Bytes LOW[] = {{PER_LANE(LOW_0)}, {PER_LANE(LOW_1)}},
                       HIGH[] = {{PER_LANE(HIGH_0)}, {PER_LANE(HIGH_1)}};
    const Words low = look_up_bytes(codes, LOW), high = look_up_bytes(codes, HIGH) | (codes & 0x80808080);
    FOR_UNROLLED (int i = 0; i < 2; i++) bfloats[i] = zip_bytes(low, high, i);
}
#endif

/* How many steps four codes take. */
INLINE int steps_per_word(int exponent_bits) { return exponent_bits ? 2 : 1; }

typedef struct {
    uint32_t *strip;
    const Product *product;
    Totals totals;
    Upcoming upcoming;
} Sink;

/* Takes four codes of each column. Of fp8 codes, the even ones come first. */
INLINE void take_codes(const Variant variant, Sink *sink, const Words codes[2], ptrdiff_t step, const int phase,
                       const int raised) {
#ifdef HQC_BFLOAT_PRODUCTS
    if (variant.kind == BFLOAT_PRODUCTS) {
        Words bfloats[2][2];
        FOR_UNROLLED (int v = 0; v < 2; v++) e4m3_as_bfloats(bfloats[v], codes[v]);
        if (variant.rows)
            return add_bfloat_step(variant.rows, &sink->totals, bfloats, sink->product, step, phase, &sink->upcoming);
        FOR_UNROLLED (int i = 0; i < 4; i++) STORE(sink->strip + 2 * step * STRIP + i * LANES, bfloats[i % 2][i / 2]);
        return;
    }
#endif
    if (variant.rows)
        return add_step(variant.kind, variant.rows, &sink->totals, codes, sink->product, step, phase, raised,
                        &sink->upcoming);
    FOR_UNROLLED (int v = 0; v < 2; v++) {
        uint32_t *target = sink->strip + step * steps_per_word(variant.exponent_bits) * STRIP + v * LANES;
        if (!variant.exponent_bits) {
            STORE(target, codes[v]);
            continue;
        }
        STORE(target, fp8_as_halves((Shorts)((UnsignedShorts)codes[v] << 8), variant.exponent_bits));
        STORE(target + STRIP, fp8_as_halves((Shorts)codes[v], variant.exponent_bits));
    }
}

/* The strip of tokens from `column` on. The channels come in the order of `channel_at` with runs of 4. */
INLINE void unpack_keys(const Variant variant, Sink *sink, const uint8_t *const *tiles, unsigned width,
                        unsigned column) {
    const int bits = variant.bits, fields = fields_of(bits);
    const ptrdiff_t main_bytes = width / fields, low_bytes = width / 8;
    /* A word of the main plane goes with `fields / 2` bytes of the low one. */
    const Words low_bit = splat_word(fields == 2 ? 0x40100401 : 0x10011001);
    const uint8_t *lines[2];
    Words lows[2][MAX_WIDTH / 32];
    FOR_UNROLLED (int v = 0; v < 2; v++) {
        const unsigned token = column + v * LANES;
        const uint8_t *tile = tiles[token / TILE], *low_plane = tile + TILE * width * main_bits(bits) / 8;
        lines[v] = tile + token % TILE * main_bytes;
        for (int at = 0; bits & 1 && at < low_bytes; at += 16)
            load_across_lines(lows[v] + at / 4, low_plane + token % TILE * low_bytes + at, low_bytes);
    }
    for (ptrdiff_t quad = 0; 4 * quad < main_bytes; quad += 4) {
        Words main[2][4] = {{{0}}};
        FOR_UNROLLED (int v = 0; v < 2; v++)
            if (bits > 1) load_across_lines(main[v], lines[v] + 4 * quad, main_bytes);
        FOR_UNROLLED (int k = 0; k < 4; k++) {
            if (fields == 4 && k == 2 && 4 * quad + 8 == main_bytes) break;
            const uint32_t picks = fields == 2 ? k * 0x01010101 : k % 2 * 0x02020202 + 0x01010000;
            Words low[2] = {{0}}, codes[2];
            FOR_UNROLLED (int v = 0; v < 2; v++)
                if (bits & 1) low[v] = pick_bytes(lows[v][(size_t)quad * fields / 8 + k * fields / 8], picks);
            FOR_UNROLLED (int field = 0; field < fields; field++) {
                FOR_UNROLLED (int v = 0; v < 2; v++) codes[v] = unpack(variant, main[v][k], low[v], low_bit, field);
                take_codes(variant, sink, codes, (quad + k) * fields + field, k * fields + field,
                           3 * is_raised(variant, field));
            }
        }
    }
}

/* Narrow values are unpacked from this many lines at a time, which give no more channels than the narrowest head has.
 */
INLINE int run_of(int bits) { return fields_of(bits) <= 2 || LANES < 8 ? LANES : 8; }

#define WORD_OF_EACH(i, k) ((i) / 4 * 4 + (k) + (i) % 4 / 2 * LANES)
#define WORD_0(i) WORD_OF_EACH(i, 0)
#define WORD_1(i) WORD_OF_EACH(i, 1)
#define WORD_2(i) WORD_OF_EACH(i, 2)
#define WORD_3(i) WORD_OF_EACH(i, 3)
#define LOW_HALVES(i) ((i) + (i) / 8 * 8)
#define HIGH_HALVES(i) (LOW_HALVES(i) + 8)

/* Lane `i` of `x[k]` becomes word `k` of line `i % run / sharing` of a tile of values. */
INLINE void load_value_lines(Words x[4], const uint8_t *lines, const int run, const int sharing) {
#ifdef HQC_AVX512
    Words parts[4] = {{0}};
    for (int i = 0; i * 4 * sharing < run; i++)
        memcpy(&parts[i], lines + i * VECTOR, min64(VECTOR, run / sharing * TILE));
    FOR_UNROLLED (int k = 0; k < 4; k++) {
        if (run / sharing < LANES) {
            x[k] = pick_words(parts[0], parts[1], LANE_INDEX % run / sharing * 4 + k);
        } else if (k % 2 == 0) {
            const Words two_words = LANE_INDEX % 8 * 4 + LANE_INDEX / 8 + k;
            const Words a = pick_words(parts[0], parts[1], two_words), b = pick_words(parts[2], parts[3], two_words);
            x[k] = SHUFFLE(a, b, LOW_HALVES), x[k + 1] = SHUFFLE(a, b, HIGH_HALVES);
        }
    }
#else
    if (sharing == 1) return load_across_lines(x, lines, TILE);
    const Floats a = (Floats)load_pieces(lines, 4 / sharing * TILE);
    const Floats b = (Floats)load_pieces(lines + 2 / sharing * TILE, 4 / sharing * TILE);
    x[0] = (Words)SHUFFLE(a, b, WORD_0), x[1] = (Words)SHUFFLE(a, b, WORD_1);
    x[2] = (Words)SHUFFLE(a, b, WORD_2), x[3] = (Words)SHUFFLE(a, b, WORD_3);
#endif
}

/* The strip of channels from `column` on. They come in the order of `channel_at` with runs of `run_of`. */
INLINE void unpack_values(const Variant variant, Sink *sink, const uint8_t *const *tiles, int count, unsigned width,
                          unsigned column) {
    const int bits = variant.bits, fields = fields_of(bits), run = run_of(bits);
    const int sharing = 8 / fields; /* A line of the low plane goes with this many of the main one. */
    const unsigned main_lines = width * main_bits(bits) / 8, first_line = column / (run * fields) * run;
    const Words lane_field = LANE_INDEX / run + (run * fields > STRIP ? column / run % fields : 0);
    const Words low_bit = splat_word(0x01010101) << (LANE_INDEX % sharing * fields + lane_field);
    for (ptrdiff_t t = 0; t < count; t++) {
        Words main[2][4] = {{{0}}}, low[2][4] = {{{0}}}, codes[2];
        FOR_UNROLLED (int v = 0; v < 2; v++) {
            const size_t line = first_line + v * LANES / (run * fields) * run;
            if (bits > 1) load_value_lines(main[v], tiles[t] + line * TILE, run, 1);
            if (bits & 1) load_value_lines(low[v], tiles[t] + (main_lines + line / sharing) * TILE, run, sharing);
        }
        FOR_UNROLLED (int k = 0; k < 4; k++) {
            FOR_UNROLLED (int v = 0; v < 2; v++)
                codes[v] = unpack(variant, main[v][k] >> lane_field * main_bits(bits), low[v][k], low_bit,
                                  v * LANES / run % fields);
            take_codes(variant, sink, codes, 4 * t + k, k, 2 * is_raised(variant, 1));
        }
    }
}

INLINE void unpack_strips(const Variant variant, Product *restrict product, const uint8_t *const *tiles, int count,
                          int width, bool is_value) {
    Sink sink = {.product = product, .upcoming = *product->upcoming};
    for (int at = 0; at < product->columns; at += STRIP) {
        const int column = product->first_column + at;
        if (variant.rows) sink.totals = (Totals){0};
        else sink.strip = product->panel + at * product->steps;
        if (is_value) unpack_values(variant, &sink, tiles, count, width, column);
        else unpack_keys(variant, &sink, tiles, width, column);
        Floats sums[MAX_ROWS][2];
        close_totals(variant.kind, variant.rows, sums, &sink.totals);
        store_sums(variant.rows, sums, product, column);
    }
    *product->upcoming = sink.upcoming;
}

/* Fills the panel with the product's columns of `count` tiles. */
static void unpack_tiles(Products kind, Product *product, const uint8_t *const *tiles, int count, const Side *side) {
#ifdef HQC_BFLOAT_PRODUCTS
    if (kind == BFLOAT_PRODUCTS)
        return unpack_strips((Variant){8, 4, BFLOAT_PRODUCTS}, product, tiles, count, side->padded_width,
                             side->is_value);
#endif
    if (side->exponent_bits == 4)
        return unpack_strips((Variant){8, 4}, product, tiles, count, side->padded_width, side->is_value);
    if (side->exponent_bits == 5)
        return unpack_strips((Variant){8, 5}, product, tiles, count, side->padded_width, side->is_value);
#define UNPACK(BITS) \
    if (side->bits == BITS) unpack_strips((Variant){BITS}, product, tiles, count, side->padded_width, side->is_value);
    FOR_EACH_BIT_WIDTH(UNPACK)
#undef UNPACK
}

enum { DIRECT_ROWS = LANES == 16 ? 4 : 3 }; /* The most whose sums fit the registers beside the codes being unpacked. */

/* Multiplies the product's columns of `count` tiles without a panel. */
typedef void DirectProduct(Product *product, const uint8_t *const *tiles, int count, int width);

/* Each variant is compiled apart, so there is one only for the products that a long context takes. */
INLINE Products direct_kind(int bits, int exponent_bits, bool is_value) {
    if (exponent_bits) return BFLOAT_PRODUCTS;
#ifdef HQC_BYTE_PRODUCTS
    if (bits < 8) return BYTE_PRODUCTS;
#endif
    return fine_products(is_value);
}

INLINE void multiply_directly(const Variant variant, Product *product, const uint8_t *const *tiles, int count,
                              int width, const bool is_value) {
#ifdef HQC_AVX512
    if (variant.kind == DIFFERENCE_PRODUCTS && variant.rows == MAX_ROWS)
        return multiply_broadcast_keys(product, tiles, count, width);
#endif
    if (variant.rows <= DIRECT_ROWS) unpack_strips(variant, product, tiles, count, width, is_value);
}

#define DEFINE_DIRECT(BITS, EXPONENT_BITS, IS_VALUE, ROWS) \
    static void direct_##BITS##EXPONENT_BITS##IS_VALUE##ROWS(Product *product, const uint8_t *const *tiles, int count, \
                                                             int width) { \
        const Variant variant = {BITS, EXPONENT_BITS, direct_kind(BITS, EXPONENT_BITS, IS_VALUE), ROWS}; \
        multiply_directly(variant, product, tiles, count, width, IS_VALUE); \
    }
#define NAME_DIRECT(BITS, EXPONENT_BITS, IS_VALUE, ROWS) direct_##BITS##EXPONENT_BITS##IS_VALUE##ROWS,
#define FOR_EACH_SIDE_AND_ROWS(action, ...) \
    action(__VA_ARGS__, 0, 1) action(__VA_ARGS__, 0, 2) action(__VA_ARGS__, 0, 3) action(__VA_ARGS__, 0, 4) \
        action(__VA_ARGS__, 1, 1) action(__VA_ARGS__, 1, 2) action(__VA_ARGS__, 1, 3) action(__VA_ARGS__, 1, 4)
#define DEFINE_INTEGER(BITS) FOR_EACH_SIDE_AND_ROWS(DEFINE_DIRECT, BITS, 0)
FOR_EACH_BIT_WIDTH(DEFINE_INTEGER)
#ifdef HQC_BFLOAT_PRODUCTS
FOR_EACH_SIDE_AND_ROWS(DEFINE_DIRECT, 8, 4)
#endif

/* For 1 to `DIRECT_ROWS` rows in turn, or NULL if these products need a panel. */
static DirectProduct *const *direct_products(Products kind, const Side *side) {
    if (kind != direct_kind(side->bits, side->exponent_bits, side->is_value)) return NULL;
#define CHOOSE(BITS, EXPONENT_BITS) \
    if (side->bits == BITS && side->exponent_bits == EXPONENT_BITS) { \
        static DirectProduct *const products[] = {FOR_EACH_SIDE_AND_ROWS(NAME_DIRECT, BITS, EXPONENT_BITS)}; \
        return products + side->is_value * MAX_ROWS; \
    }
#define CHOOSE_INTEGER(BITS) CHOOSE(BITS, 0)
    FOR_EACH_BIT_WIDTH(CHOOSE_INTEGER)
#ifdef HQC_BFLOAT_PRODUCTS
    CHOOSE(8, 4)
#endif
    return NULL;
}

static void clear_fp8_values(uint32_t *panel, int token, int steps, int columns) {
    for (int column = 0; column < columns; column++)
        column_of(panel, column, steps)[(token / 4 * 2 + token % 2) * STRIP] &= token & 2 ? 0xFFFF : 0xFFFF0000;
}

#endif
