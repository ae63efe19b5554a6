/* Attention's two matrix products, as one routine: a few rows of weights times a panel. The weights are queries for a
 * panel of keys, and probabilities for one of values. */
#ifndef HQC_PRODUCTS_H
#define HQC_PRODUCTS_H

#include "panels.h"
#include "prefetch.h"

enum { MAX_ROWS = 4, QUAD = 4 }; /* Steps come in quads. */

typedef enum {
    FLOAT_PRODUCTS,  /* Float weights, and a panel of floats. */
    HALF_PRODUCTS,   /* Float weights, and fp8 codes as float16. */
    BFLOAT_PRODUCTS, /* Weights rounded to bfloat16, and e4m3 codes, which that holds exactly. */
    SHORT_PRODUCTS,  /* Weights rounded to 16 bits, and integer codes: twice the work of floats in an instruction. */
    SPLIT_PRODUCTS,  /* The same weights as a low and a high byte, so that codes need no widening. */
    DIFFERENCE_PRODUCTS, /* Where weights must be unsigned bytes: a signed one is `128 * a - 127 * b`. */
    BYTE_PRODUCTS,       /* Weights rounded to 8 bits, and narrow codes: twice that again. */
} Products;

INLINE bool rounds_weights(Products kind) { return kind >= SHORT_PRODUCTS; }
INLINE bool splits_weights(Products kind) { return kind == SPLIT_PRODUCTS || kind == DIFFERENCE_PRODUCTS; }

/* Two signed bytes reach this far, and no sum overflows: it times 128 * MAX_WIDTH is below 2^31. */
enum { LARGEST_SHORT = 127 * 256 + 127, LARGEST_DIFFERENCE = 127 * 128 };

#ifndef HQC_BYTE_PRODUCTS
enum { HAS_NARROW_BYTE_SUMS = false };
#endif

/* A narrow sum takes the first two weights of each step, or the last two. Given lane sums of weights that all have
 * one sign, every lane gets the total of its kind. */
INLINE Floats narrow_totals(Floats sums) {
    if (!HAS_NARROW_BYTE_SUMS) return splat(0);
    sums += across(sums, 1);
    return sums + across(sums, 4);
}

/* What 1 stands for in rows of `count` weights, up to `largest`, whose `narrow_totals` are up to `total`. */
INLINE Floats weight_units(Products kind, int bits, int count, Floats largest, Floats total) {
    if (kind == FLOAT_PRODUCTS || kind == HALF_PRODUCTS) return splat(1);
    const float share = kind == BFLOAT_PRODUCTS       ? 1
                        : kind == BYTE_PRODUCTS       ? 1.0f / 127
                        : kind == DIFFERENCE_PRODUCTS ? 1.0f / LARGEST_DIFFERENCE
                                                      : 1.0f / LARGEST_SHORT;
    const Floats units = greater(splat(0x1p-110f), largest) * share;
    if (kind != BYTE_PRODUCTS || !HAS_NARROW_BYTE_SUMS) return units;
    /* Half of the weights are in each sum, and each may be rounded up by a half. */
    const int room = INT16_MAX / ((1 << bits) - 1) - count / 4 - 1;
    return greater(total * (1.0f / room), units);
}

#define EVEN_FIRST(i) ((i) / 4 * 4 + (i) % 2 * 2 + (i) % 4 / 2)

/* A step's four weights become two words: the even ones and the odd ones, or the low bytes and the high ones. */
INLINE Shorts arrange_shorts(const Products kind, Ints a, Ints b) {
#ifdef HQC_SPLIT_PRODUCTS
    const Shorts whole = pack_shorts(a, b);
    if (kind == DIFFERENCE_PRODUCTS) {
        const Shorts low = (whole & 127) | (whole >> 8 & 128), high = ((whole - low) >> 7) + low;
        return (Shorts)even_bytes_first((Bytes)((UnsignedShorts)low | (UnsignedShorts)high << 8));
    }
    if (kind == SPLIT_PRODUCTS)
        return (Shorts)even_bytes_first(
            (Bytes)(HAS_UNSIGNED_WEIGHTS ? (UnsignedShorts)whole : ((UnsignedShorts)whole + 128) ^ 128));
#endif
    return pack_shorts(SHUFFLE(a, a, EVEN_FIRST), SHUFFLE(b, b, EVEN_FIRST));
}

/* Stores the two vectors of weights from `index` on, and leaves them as they were rounded. */
INLINE void store_weights(const Products kind, void *weights, int index, Floats x[2]) {
    Ints integers[2];
    FOR_UNROLLED (int i = 0; i < 2; i++) {
        if (rounds_weights(kind)) integers[i] = nearest_integer(x[i]), x[i] = CONVERT(integers[i], Floats);
        else if (kind == FLOAT_PRODUCTS) STORE((float *)weights + index + i * LANES, x[i]);
        else if (kind == HALF_PRODUCTS) STORE((float *)weights + index + i * LANES, SHUFFLE(x[i], x[i], EVEN_FIRST));
    }
#ifdef HQC_BFLOAT_PRODUCTS
    if (kind == BFLOAT_PRODUCTS) STORE((int16_t *)weights + index, to_bfloats(x[0], x[1]));
#endif
    if (kind == SHORT_PRODUCTS || splits_weights(kind))
        STORE((int16_t *)weights + index, arrange_shorts(kind, integers[0], integers[1]));
    if (kind == BYTE_PRODUCTS) store_bytes((int8_t *)weights + index, integers[0], integers[1]);
}

typedef struct {
    uint32_t *panel;
    int first_column, columns, steps; /* The panel holds these columns. */
    const void *weights[MAX_ROWS];
    /* Row `r` times column `n`, times `units[r]`, plus `offsets[r]`, goes to `targets[r][n]` or is added to it. */
    float *targets[MAX_ROWS], units[MAX_ROWS], offsets[MAX_ROWS];
    bool adds;
    Upcoming *upcoming;
} Product;

/* Keeps the compiler from reordering a long sum, which would need more registers than there are. */
#if defined(__x86_64__)
#define PIN(x) __asm__("" : "+v"(x))
#elif defined(__aarch64__)
#define PIN(x) __asm__("" : "+w"(x))
#else
#define PIN(x)
#endif

INLINE void multiply_floats(const int rows, Floats sums[][2], const uint32_t *strip, const Product *product) {
    FOR_UNROLLED (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (int quad = 0; quad < product->steps; quad += QUAD)
        FOR_UNROLLED (int step = quad; step < quad + QUAD; step++, strip += STRIP)
            FOR_UNROLLED (int r = 0; r < rows; r++) {
                const Floats weight = splat(((const float *)product->weights[r])[step]);
                FOR_UNROLLED (int v = 0; v < 2; v++)
                    sums[r][v] = multiply_add(LOAD(Floats, strip + v * LANES), weight, sums[r][v]);
            }
}

#define EVEN_LANES(i) (2 * (i))
#define ODD_LANES(i) (2 * (i) + 1)
typedef uint64_t Pairs __attribute__((vector_size(VECTOR)));

/* Each column has two lanes until the end, since that is how float16 widens. */
INLINE void multiply_halves(const int rows, Floats sums[][2], const uint32_t *strip, const Product *product,
                            Upcoming *upcoming) {
    FOR_UNROLLED (int v = 0; v < 2; v++) {
        Floats pairs[MAX_ROWS][2] = {{{0}}};
        for (int octet = 0; octet < product->steps; octet += 2 * QUAD) {
            fetch(upcoming, LANES / 4);
            FOR_UNROLLED (int step = octet; step < octet + 2 * QUAD; step++) {
                const Halves *halves = (const Halves *)(strip + (ptrdiff_t)step * STRIP + v * LANES);
                const Floats x[] = {from_half(LOAD(Halves, halves)), from_half(LOAD(Halves, halves + 1))};
                FOR_UNROLLED (int r = 0; r < rows; r++) {
                    const Floats weights =
                        (Floats)(LOAD(uint64_t, (const uint64_t *)product->weights[r] + step) + (Pairs){0});
                    FOR_UNROLLED (int h = 0; h < 2; h++) pairs[r][h] = multiply_add(x[h], weights, pairs[r][h]);
                }
            }
        }
        FOR_UNROLLED (int r = 0; r < rows; r++)
            sums[r][v] = SHUFFLE(pairs[r][0], pairs[r][1], EVEN_LANES) + SHUFFLE(pairs[r][0], pairs[r][1], ODD_LANES);
    }
}

/* The sums of a few rows over one strip of codes, in up to two parts: see `close_totals`. */
typedef struct {
    Ints parts[MAX_ROWS][2][2];
} Totals;

/* Adds one step of a strip. `phase` is a constant, equal to `step` modulo `QUAD`. Bit `v` of `raised` says that
 * `codes[v]` are 16 times too large: of byte products, those go to the second part. */
INLINE void add_step(const Products kind, const int rows, Totals *totals, const Words codes[2], const Product *product,
                     ptrdiff_t step, const int phase, const int raised, Upcoming *upcoming) {
    const int parts = kind == BYTE_PRODUCTS ? 1 : 2;
    if (phase % QUAD == 0) fetch(upcoming, parts * LANES / 4);
    FOR_UNROLLED (int part = 0; part < parts; part++) {
        Shorts widened[2]; /* The even codes, then the odd ones. */
        FOR_UNROLLED (int v = 0; v < 2; v++) widened[v] = (Shorts)((UnsignedShorts)codes[v] << 8 * !part) >> 8;
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            const Words weights =
                splat_word(LOAD(uint32_t, (const uint32_t *)product->weights[r] + parts * step + part));
            FOR_UNROLLED (int v = 0; v < 2; v++) {
                Ints *total = &totals->parts[r][v][splits_weights(kind) ? part : raised >> v & 1], sum = *total;
                if (kind == SHORT_PRODUCTS) sum = add_short_products(sum, widened[v], (Shorts)weights);
#ifdef HQC_SPLIT_PRODUCTS
                else if (splits_weights(kind) && HAS_UNSIGNED_WEIGHTS) sum = add_byte_products(sum, weights, codes[v]);
#endif
#ifdef HQC_BYTE_PRODUCTS
                else sum = add_byte_products(sum, codes[v], weights);
#endif
                PIN(sum);
                *total = sum;
            }
        }
    }
}

#ifdef HQC_BFLOAT_PRODUCTS
/* The same for `e4m3_as_bfloats` of each vector. A column has two lanes, in one of the parts. */
INLINE void add_bfloat_step(const int rows, Totals *totals, const Words codes[2][2], const Product *product,
                            ptrdiff_t step, const int phase, Upcoming *upcoming) {
    if (phase % QUAD == 0) fetch(upcoming, LANES / 2);
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        const Words weights = (Words)(LOAD(uint64_t, (const uint64_t *)product->weights[r] + step) + (Pairs){0});
        FOR_UNROLLED (int v = 0; v < 2; v++)
            FOR_UNROLLED (int part = 0; part < 2; part++)
                totals->parts[r][v][part] =
                    (Ints)add_bfloat_products((Floats)totals->parts[r][v][part], codes[v][part], weights);
    }
}

INLINE void multiply_bfloats(const int rows, Totals *totals, const uint32_t *strip, const Product *product,
                             Upcoming *upcoming) {
    for (ptrdiff_t quad = 0; quad < product->steps / 2; quad += QUAD)
        FOR_UNROLLED (int k = 0; k < QUAD; k++, strip += 2 * STRIP) {
            Words codes[2][2];
            FOR_UNROLLED (int i = 0; i < 4; i++) codes[i % 2][i / 2] = LOAD(Words, strip + i * LANES);
            add_bfloat_step(rows, totals, codes, product, quad + k, k, upcoming);
        }
}
#endif

#define EVEN_OF_PIECES(i) ((i) / 4 * 4 + (i) % 2 * 2 + (i) % 4 / 2 * LANES)
#define ODD_OF_PIECES(i) (EVEN_OF_PIECES(i) + 1)

INLINE Words join_parts(const Products kind, Words first, Words second) {
    if (kind == SPLIT_PRODUCTS) return first + (second << 8);
    if (kind == DIFFERENCE_PRODUCTS) return first + ((second - first) << 7);
#ifdef HQC_BYTE_PRODUCTS
    if (kind == BYTE_PRODUCTS) return (Words)(widen_byte_sums((Ints)first) + ((Ints)second >> 4));
#endif
    return first;
}

INLINE void close_totals(const Products kind, const int rows, Floats sums[][2], const Totals *totals) {
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < 2; v++) {
            const Words first = (Words)totals->parts[r][v][0], second = (Words)totals->parts[r][v][1];
            sums[r][v] = kind != BFLOAT_PRODUCTS ? CONVERT((Ints)join_parts(kind, first, second), Floats)
                                                 : (Floats)SHUFFLE(first, second, EVEN_OF_PIECES) +
                                                       (Floats)SHUFFLE(first, second, ODD_OF_PIECES);
        }
}

INLINE void multiply_integers(const Products kind, const int rows, Floats sums[][2], const uint32_t *strip,
                              const Product *product, Upcoming *upcoming) {
    Totals totals = {0};
#ifdef HQC_BFLOAT_PRODUCTS
    if (kind == BFLOAT_PRODUCTS) multiply_bfloats(rows, &totals, strip, product, upcoming);
#endif
    for (ptrdiff_t quad = 0; kind != BFLOAT_PRODUCTS && quad < product->steps; quad += QUAD)
        FOR_UNROLLED (int k = 0; k < QUAD; k++, strip += STRIP)
            add_step(kind, rows, &totals, (Words[]){LOAD(Words, strip), LOAD(Words, strip + LANES)}, product, quad + k,
                     k, 0, upcoming);
    close_totals(kind, rows, sums, &totals);
}

INLINE void store_sums(const int rows, Floats sums[][2], const Product *product, int column) {
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < 2; v++) {
            float *target = product->targets[r] + column + v * LANES;
            const Floats x = multiply_add(sums[r][v], splat(product->units[r]), splat(product->offsets[r]));
            STORE(target, product->adds ? x + LOAD(Floats, target) : x);
        }
}

INLINE void multiply_rows(const Products kind, const int rows, Product *restrict product) {
    Upcoming upcoming = *product->upcoming;
    for (int column = 0; column < product->columns; column += STRIP) {
        const uint32_t *strip = product->panel + column * product->steps;
        Floats sums[MAX_ROWS][2];
        if (kind == FLOAT_PRODUCTS) multiply_floats(rows, sums, strip, product);
        else if (kind == HALF_PRODUCTS) multiply_halves(rows, sums, strip, product, &upcoming);
        else multiply_integers(kind, rows, sums, strip, product, &upcoming);
        store_sums(rows, sums, product, product->first_column + column);
    }
    *product->upcoming = upcoming;
}

/* What integer codes take where weights of one byte are too coarse. Only those of keys can be negative. */
INLINE Products fine_products(bool is_value) {
#ifdef HQC_SPLIT_PRODUCTS
    return is_value || !HAS_UNSIGNED_WEIGHTS ? SPLIT_PRODUCTS : DIFFERENCE_PRODUCTS;
#endif
    return SHORT_PRODUCTS;
}

/* The kinds that this build has. */
#if defined(HQC_AVX512)
#define FOR_EACH_OWN_KIND(action) \
    action(BFLOAT_PRODUCTS) action(SPLIT_PRODUCTS) action(DIFFERENCE_PRODUCTS) action(BYTE_PRODUCTS)
#elif defined(HQC_BYTE_PRODUCTS)
#define FOR_EACH_OWN_KIND(action) action(fine_products(false)) action(BYTE_PRODUCTS)
#else
#define FOR_EACH_OWN_KIND(action) action(SHORT_PRODUCTS)
#endif
#define FOR_EACH_KIND(action) action(FLOAT_PRODUCTS) action(HALF_PRODUCTS) FOR_EACH_OWN_KIND(action)
#define FOR_EACH_ROW_COUNT(action) action(1) action(2) action(3) action(4)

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
