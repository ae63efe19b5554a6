/* From the codes of a tile, or of one token, to rotated rows of floats. */
#ifndef HQC_DECODE_H
#define HQC_DECODE_H

#include "transposing.h"

/* The fields of a vector of channels, from a token's line of a plane of 4, 2 or 1 bits. */
INLINE Words load_fields(const uint8_t *line, int channel, const int bits) {
    const uint8_t *words = line + channel * bits / 32 * 4;
    Words packed = splat_word(LOAD(uint32_t, words));
    if (LANES * bits > 32)
        packed = (Words)choose(LANE_INDEX * bits < 32, (Floats)packed, (Floats)splat_word(LOAD(uint32_t, words + 4)));
    return packed >> (LANE_INDEX + channel) * bits % 32 & ((1 << bits) - 1);
}

/* Where token 0 has its line in each plane, and how far apart the tokens' lines are. */
typedef struct {
    const uint8_t *main, *low;
    int main_stride, low_stride;
} Lines;

INLINE Floats load_levels(Lines lines, int channel, const Side *side, const int bits, const int exponent_bits) {
    if (exponent_bits) {
        const Shorts codes = (Shorts)((UnsignedShorts)widen_bytes(lines.main + channel / (2 * LANES) * 2 * LANES) << 8);
        return from_half(half_of(fp8_as_halves(codes, exponent_bits), channel / LANES % 2)) * half_to_code_factor(side);
    }
    if (bits == 8) return CONVERT(load_bytes(lines.main + channel), Floats);
    const Words levels = bits > 1 ? load_fields(lines.main, channel, main_bits(bits)) : (Words){0};
    return CONVERT((Ints)(bits & 1 ? levels + levels + load_fields(lines.low, channel, 1) : levels), Floats);
}

/* A tile's scales and zero points, and each token's centre. */
typedef struct {
    float scales[TILE], zeros[TILE];
    int32_t is_centred[TILE];
    const float *centre;
} TileScales;

static const float NO_CENTRE[MAX_WIDTH];

INLINE void decode_rows_of(float *restrict row, int count, Lines lines, const Side *restrict side,
                           const TileScales *restrict tile, const int bits, const int exponent_bits) {
    const int width = side->padded_width, block = bits == 8 && LANES < 16 ? 16 : 32;
    for (int slot = 0; slot < count; slot++, lines.main += lines.main_stride, lines.low += lines.low_stride) {
        const float *centre = tile->centre && tile->is_centred[slot] ? tile->centre : NO_CENTRE;
        const Floats scale = splat(tile->scales[slot]), zero = splat(tile->zeros[slot]);
        for (size_t at = 0; at < (size_t)width; at += block, row += block) {
            const Lines part = {lines.main + at * main_bits(bits) / 8, lines.low + at / 8};
            FOR_UNROLLED (int i = 0; i < block; i += LANES)
                STORE(row + i,
                      (load_levels(part, i, side, bits, exponent_bits) - zero) * scale + LOAD(Floats, centre + at + i));
        }
    }
}

static void decode_rows(float *rows, int count, Lines lines, const Side *side, const TileScales *tile) {
    if (side->exponent_bits == 4) return decode_rows_of(rows, count, lines, side, tile, 8, 4);
    if (side->exponent_bits == 5) return decode_rows_of(rows, count, lines, side, tile, 8, 5);
#define DECODE(BITS) \
    if (side->bits == BITS) decode_rows_of(rows, count, lines, side, tile, BITS, 0);
    FOR_EACH_BIT_WIDTH(DECODE)
#undef DECODE
}

/* From the token in `slot` of a tile of keys on. */
INLINE Lines key_lines(const uint8_t *codes, int slot, const Side *side) {
    const int main_bytes = side->padded_width * main_bits(side->bits) / 8,
              low_bytes = (side->bits & 1) * side->padded_width / 8;
    return (Lines){codes + slot * main_bytes, codes + TILE * main_bytes + slot * low_bytes, main_bytes, low_bytes};
}

/* Of tokens whose planes lie one after another, in rows of `padded_width` bytes. */
INLINE Lines joined_lines(const uint8_t *rows, const Side *side) {
    const int width = side->padded_width;
    return (Lines){rows, rows + (side->bits & 1) * width * main_bits(side->bits) / 8, width, (side->bits & 1) * width};
}

/* Fills `rows` [TILE, padded width]. */
static void decode_tile(float *rows, const uint8_t *codes, const Side *side, const TileScales *tile) {
    uint8_t transposed[TILE * MAX_WIDTH];
    if (side->is_value) transpose_tile(transposed, side->padded_width, codes, tile_bytes(side) / TILE);
    decode_rows(rows, TILE, side->is_value ? joined_lines(transposed, side) : key_lines(codes, 0, side), side, tile);
}

/* Fills `row` with the token in `slot` of a record, and returns the scale that it still lacks: 1, or NaN for a token
 * that is not finite. Its row stays finite, so that a weight of 0 can hide it. `side` is of attention's view. */
static float decode_token(float *row, const uint8_t *record, int slot, const Head *head, const Side *side) {
    float centre[MAX_WIDTH];
    uint8_t gathered[MAX_WIDTH];
    TileScales tile;
    const int at = slot % TILE;
    load_tile_scales(tile.scales, tile.zeros, tile.is_centred, record, slot - at, head, side);
    const bool is_finite = tile.scales[at] == tile.scales[at];
    tile.scales[0] = is_finite ? tile.scales[at] : 0, tile.zeros[0] = tile.zeros[at],
    tile.is_centred[0] = tile.is_centred[at];
    tile.centre = head->context->marks && tile.is_centred[0] ? centre : NULL;
    if (tile.centre) load_centre(centre, record, &head->context->layout, side);
    const uint8_t *codes = record + tile_offset(side, slot);
    for (int line = 0, lines = tile_bytes(side) / TILE; side->stored_as == VALUES && line < lines; line += 4)
        FOR_UNROLLED (int i = line; i < line + 4; i++) gathered[i] = codes[i * TILE + at];
    decode_rows(row, 1, side->stored_as == VALUES ? joined_lines(gathered, side) : key_lines(codes, at, side), side,
                &tile);
    return is_finite ? 1 : NAN;
}

#endif
