/* From a rotated row to its codes. The arithmetic is that of `formats.py`, step by step. */
#ifndef HQC_QUANTIZE_H
#define HQC_QUANTIZE_H

#include "pages.h"

static const float SMALLEST_SCALE = 0x1p-80f;

/* A row's least and greatest value, with zero between them. Both are NaN if the row is not finite. */
typedef struct {
    float low, high;
} Extremes;

INLINE Extremes extremes_of(const float *row, int width) {
    Floats lows = splat(0), highs = splat(0);
    Words poison = {0};
    for (int i = 0; i < width; i += 2 * LANES) {
        const Floats a = LOAD(Floats, row + i), b = LOAD(Floats, row + i + LANES);
        lows = lesser(lesser(a, b), lows), highs = greater(greater(a, b), highs);
        poison |= (Words)(a - a) | (Words)(b - b);
    }
    return any(poison != 0) ? (Extremes){NAN, NAN} : (Extremes){-lane_max(-lows), lane_max(highs)};
}

INLINE float radius_of(Extremes range) { return range.high * 0.5f - range.low * 0.5f; }
INLINE float magnitude_of(Extremes range) { return range.high > -range.low ? range.high : -range.low; }
INLINE Floats nan_to_zero(Floats x) { return keep(x == x, x); }

/* A row's scale and zero point, packed into one word. */
INLINE uint32_t fit_token_scale(Extremes range, const Side *side) {
    if (range.low != range.low) return 0x7FC00000;
    range.low *= side->span, range.high *= side->span;
    float scale = (side->exponent_bits ? magnitude_of(range) : radius_of(range)) * (2 / (side->highest - side->lowest));
    scale = scale > SMALLEST_SCALE ? scale : SMALLEST_SCALE;
    const uint32_t word = (LOAD(uint32_t, &scale) + 256) & SCALE_BITS;
    if (side->exponent_bits) return word;
    const float zero = (side->lowest - range.low / LOAD(float, &word)) * (256 >> side->bits) + ROUNDER;
    return word | (LOAD(uint32_t, &zero) & 255);
}

/* `x` is finite and within the type's range. The codes come as signed bytes. */
INLINE Ints to_fp8(Floats x, const Side *side) {
    const int dropped_bits = 16 + side->exponent_bits, bias = side->exponent_bias;
    const float smallest_normal = 2.0f / (1 << bias);
    const Floats magnitude = absolute(x);
    const Words bits = (Words)magnitude, tie_to_even = (1u << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1);
    const Words normal = (bits + tie_to_even - ((uint32_t)(127 - bias) << 23)) >> dropped_bits;
    const Floats subnormal = magnitude * ((1 << (23 - dropped_bits)) / smallest_normal) + ROUNDER;
    const Ints code = (Ints)choose(magnitude < smallest_normal, subnormal, (Floats)normal) & 0x7F;
    const Ints sign = (Ints)x >> 31 & -128;
    return code | (bias == 8 ? sign & (code != 0) : sign); /* The -0 of `E4M3_FNUZ` would be NaN. */
}

/* Narrow codes come as levels. Each step is rounded to `element`. */
INLINE void encode(uint8_t *restrict codes, const float *row, const Side *side, float scale, float zero,
                   const Element element, const bool is_fp8) {
    const float lowest = side->lowest, highest = side->highest, level = level_of_zero(side);
    for (int i = 0; i < side->padded_width; i += 2 * LANES) {
        Ints pair[2];
        FOR_UNROLLED (int j = 0; j < 2; j++) {
            Floats x = round_to(element, round_to(element, LOAD(Floats, row + i + j * LANES) / scale) + zero);
            x = clamp(nan_to_zero(x), lowest, highest);
            pair[j] = is_fp8 ? to_fp8(x, side) : nearest_integer(x) + (int)level;
        }
        store_bytes(codes + i, pair[0], pair[1]);
    }
}

/* `encode` for a finite row whose extremes are clipped. Returns the bits of the scale that makes up for that. */
INLINE uint32_t encode_and_stretch(uint8_t *restrict codes, const float *row, const Side *side, float scale,
                                   float zero) {
    const float lowest = side->lowest, highest = side->highest, unit = 1024 >> side->bits;
    const int level = (int)level_of_zero(side), shift = 10 - side->bits, zero_in_units = (int)(zero * unit);
    Ints squares = {0}, products = {0};
    for (int i = 0; i < side->padded_width; i += 2 * LANES) {
        Ints levels[2], exact[2], rounded[2];
        FOR_UNROLLED (int j = 0; j < 2; j++) {
            const Floats x = LOAD(Floats, row + i + j * LANES) / scale + zero;
            const Ints code = nearest_integer(clamp(x, lowest, highest));
            levels[j] = code + level;
            exact[j] = nearest_integer((x - zero) * unit), rounded[j] = (Ints)((Words)code << shift) - zero_in_units;
        }
        store_bytes(codes + i, levels[0], levels[1]);
        const Shorts exacts = pack_shorts(exact[0], exact[1]);
        squares = add_short_products(squares, exacts, exacts);
        products = add_short_products(products, exacts, pack_shorts(rounded[0], rounded[1]));
    }
    int64_t square = 0, product = 0;
    for (int lane = 0; lane < LANES; lane++) square += squares[lane], product += products[lane];
    const float ratio = (float)max64(square, 1) / (float)max64(product, 1);
    const float stretched = scale * (ratio < 0.5f ? 0.5f : ratio > 2 ? 2 : ratio);
    return LOAD(uint32_t, &stretched) & SCALE_BITS;
}

/* Stores `bits` of each level, from bit `shift` up, as one token's line of a plane. */
INLINE void store_plane(uint8_t *restrict plane, const uint8_t *restrict levels, const Side *side, int slot,
                        const int bits, const int shift) {
    const int fields = 8 / bits, bytes = side->padded_width / fields;
    uint8_t packed[MAX_WIDTH];
    for (int i = 0; bits < 8 && i < bytes; i++) {
        uint8_t byte = 0;
        FOR_UNROLLED (int f = 0; f < fields; f++)
            byte |= (levels[i * fields + f] >> shift & ((1 << bits) - 1)) << f * bits;
        packed[i] = byte;
    }
    const uint8_t *line = bits < 8 ? packed : levels;
    if (!side->is_value) memcpy(plane + slot * bytes, line, bytes);
    else
        for (int i = 0; i < bytes; i += 4)
            FOR_UNROLLED (int j = i; j < i + 4; j++) plane[j * TILE + slot] = line[j];
}

static void store_codes(uint8_t *record, int slot, uint8_t *codes, const Side *side) {
    uint8_t *tile = record + tile_offset(side, slot);
    for (int i = side->width; i < side->padded_width; i++) codes[i] = (uint8_t)level_of_zero(side);
#define STORE_PLANES(BITS) \
    if (side->bits == BITS) { \
        if (BITS > 1) store_plane(tile, codes, side, slot % TILE, main_bits(BITS), BITS & 1); \
        if (BITS & 1) store_plane(tile + 2 * side->padded_width * main_bits(BITS), codes, side, slot % TILE, 1, 0); \
    }
    FOR_EACH_BIT_WIDTH(STORE_PLANES)
#undef STORE_PLANES
}

static void store_static_token(uint8_t *record, int slot, const float *row, const Side *side, const float *constants,
                               Element element) {
    uint8_t codes[MAX_WIDTH];
#define ENCODE(ELEMENT) \
    if (element == ELEMENT) encode(codes, row, side, constants[0], constants[1], ELEMENT, side->exponent_bits);
    FOR_EACH_FLOAT_ELEMENT(ENCODE)
#undef ENCODE
    store_codes(record, slot, codes, side);
}

/* `range` is that of `row`. The token is centred if there is a `centre`, and that narrows it. */
static void store_dynamic_token(uint8_t *record, int slot, const float *row, Extremes range, const Side *side,
                                const float *centre) {
    float centred[MAX_WIDTH];
    uint8_t codes[MAX_WIDTH];
    uint32_t flag = 0;
    if (centre) {
        for (int i = 0; i < side->padded_width; i += LANES)
            STORE(centred + i, LOAD(Floats, row + i) - LOAD(Floats, centre + i));
        const Extremes narrower = extremes_of(centred, side->padded_width);
        if (radius_of(narrower) < radius_of(range)) row = centred, range = narrower, flag = CENTRED_BIT;
    }
    const uint32_t word = fit_token_scale(range, side);
    uint32_t scale_bits = word & SCALE_BITS;
    const float scale = LOAD(float, &scale_bits), zero = (int8_t)word * zero_unit(side);
    if (side->exponent_bits) encode(codes, row, side, scale, zero, ELEMENT_F32, true);
    else if (side->span == 1 || scale != scale) encode(codes, row, side, scale, zero, ELEMENT_F32, false);
    else scale_bits = encode_and_stretch(codes, row, side, scale, zero);
    STORE(record + side->words_at + 4 * slot, flag | scale_bits | (word & 255));
    store_codes(record, slot, codes, side);
}

/* `quantize_symmetric`: rounds `row` in place, and returns its scale. */
static float round_symmetric(float *row, int width, float highest) {
    float scale = magnitude_of(extremes_of(row, width)) * (1 / highest);
    scale = scale != scale ? NAN : scale > SMALLEST_SCALE ? scale : SMALLEST_SCALE;
    for (int i = 0; i < width; i += LANES) STORE(row + i, round_to_even(nan_to_zero(LOAD(Floats, row + i) / scale)));
    return scale;
}

INLINE Ints load_integers(const float *row) { return CONVERT(LOAD(Floats, row), Ints); }

static void store_centre(uint8_t *record, float *mean, const Layout *layout, const Side *side) {
    uint8_t *codes = record + side->centre_at;
    STORE(record + side->centre_scale_at, round_symmetric(mean, side->padded_width, INT8_MAX));
    if (layout->centre_size == 2) store_row((char *)codes, mean, ELEMENT_F16, side->padded_width);
    else
        for (int i = 0; i < side->padded_width; i += 2 * LANES)
            store_bytes(codes + i, load_integers(mean + i), load_integers(mean + i + LANES));
}

static void store_exact(int16_t *exact, float *row, const Side *side) {
    STORE(exact + side->exact_scale_at, round_symmetric(row, side->padded_width, INT16_MAX));
    for (int i = 0; i < side->padded_width; i += 2 * LANES)
        STORE(exact + side->exact_at + i, pack_shorts(load_integers(row + i), load_integers(row + i + LANES)));
}

#endif
