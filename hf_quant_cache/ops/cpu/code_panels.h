/* Unpacking tiles of codes into a panel. */
#ifndef HQC_CODE_PANELS_H
#define HQC_CODE_PANELS_H

#include "panels.h"

/* One code from each byte of `main`. With odd bits, `low` has the bytes of the second plane that go with them,
 * and `low_bit` marks the bit in each that goes with field 0. */
INLINE Words unpack(const int bits, Words main, Words low, Words low_bit, const int field) {
    if (bits == 8) return main;
    const int shift = field * main_bits(bits) - (bits & 1);
    const uint32_t mask = ((1u << main_bits(bits)) - 1) * 0x01010101 << (bits & 1);
    const Words levels = (shift < 0 ? main << 1 : main >> shift) & mask, bit = low_bit << field;
    return bits & 1 ? (Words)((Bytes)levels - (Bytes)((Bytes)(low & bit) == (Bytes)bit)) : levels;
}

/* How many steps four codes take. */
INLINE int steps_per_word(int exponent_bits) { return exponent_bits ? 2 : 1; }

/* Of four fp8 codes, the even ones come first. */
INLINE void store_step(uint32_t *target, Words codes, const int exponent_bits) {
    if (!exponent_bits) {
        STORE(target, codes);
        return;
    }
    STORE(target, fp8_as_halves((Shorts)((UnsignedShorts)codes << 8), exponent_bits));
    STORE(target + STRIP, fp8_as_halves((Shorts)codes, exponent_bits));
}

/* The channels come in the order of `channel_at` with runs of 4. */
INLINE void unpack_key_tile(uint32_t *restrict panel, int column, const uint8_t *tile, int width, const int bits,
                            const int exponent_bits) {
    const int parts = steps_per_word(exponent_bits);
    const int fields = fields_of(bits), main_bytes = width / fields, low_bytes = width / 8;
    const uint8_t *low_plane = tile + TILE * width * main_bits(bits) / 8;
    /* A word of the main plane goes with `fields / 2` bytes of the low one. */
    const Words low_bit = splat_word(fields == 2 ? 0x40100401 : 0x10011001);
    for (int token = 0; token < TILE; token += LANES) {
        uint32_t *target = column_of(panel, column + token, width / 4 * parts);
        Words lows[MAX_WIDTH / 32];
        for (int at = 0; bits & 1 && at < low_bytes; at += 16)
            load_across_lines(lows + at / 4, low_plane + token * low_bytes + at, low_bytes);
        for (int at = 0; at < main_bytes; at += 16) {
            Words main[4] = {{0}};
            if (bits > 1) load_across_lines(main, tile + token * main_bytes + at, main_bytes);
            FOR_UNROLLED (int k = 0; k < 4; k++) {
                if (fields == 4 && k == 2 && at + 8 == main_bytes) break;
                const uint32_t picks = fields == 2 ? k * 0x01010101 : k % 2 * 0x02020202 + 0x01010000;
                const Words low = bits & 1 ? pick_bytes(lows[at * fields / 32 + k * fields / 8], picks) : main[k];
                FOR_UNROLLED (int field = 0; field < fields; field++, target += parts * STRIP)
                    store_step(target, unpack(bits, main[k], low, low_bit, field), exponent_bits);
            }
        }
    }
}

#define WORD_OF_EACH(i, k) ((i) / 4 * 4 + (k) + (i) % 4 / 2 * LANES)
#define WORD_0(i) WORD_OF_EACH(i, 0)
#define WORD_1(i) WORD_OF_EACH(i, 1)
#define WORD_2(i) WORD_OF_EACH(i, 2)
#define WORD_3(i) WORD_OF_EACH(i, 3)

/* The channels come in the order of `channel_at` with runs of `LANES`. */
INLINE void unpack_values(uint32_t *restrict panel, const uint8_t *const *tiles, int count, int width, int start,
                          int stop, const int bits, const int exponent_bits) {
    const int parts = steps_per_word(exponent_bits);
    const int fields = fields_of(bits), main_lines = width * main_bits(bits) / 8, steps = 4 * count * parts;
    const int sharing = 8 / fields; /* A line of the low plane goes with this many of the main one. */
    const Words low_bit = splat_word(0x01010101) << LANE_INDEX % sharing * fields;
    for (int channel = start; channel < stop; channel += LANES * fields) {
        const int line = channel / fields;
        uint32_t *target = column_of(panel, channel - start, steps);
        for (int t = 0; t < count; t++, target += 4 * parts * STRIP) {
            Words main[4] = {{0}}, low[4] = {{0}};
            if (bits > 1) load_across_lines(main, tiles[t] + line * TILE, TILE);
            if (bits & 1) {
                const uint8_t *lows = tiles[t] + (main_lines + line / sharing) * TILE;
                const Floats a = (Floats)load_pieces(lows, 4 / sharing * TILE);
                const Floats b = (Floats)load_pieces(lows + 2 / sharing * TILE, 4 / sharing * TILE);
                low[0] = (Words)SHUFFLE(a, b, WORD_0), low[1] = (Words)SHUFFLE(a, b, WORD_1);
                low[2] = (Words)SHUFFLE(a, b, WORD_2), low[3] = (Words)SHUFFLE(a, b, WORD_3);
            }
            FOR_UNROLLED (int k = 0; k < 4; k++)
                FOR_UNROLLED (int field = 0; field < fields; field++)
                    store_step(column_of(target, field * LANES, steps) + k * parts * STRIP,
                               unpack(bits, main[k], low[k], low_bit, field), exponent_bits);
        }
    }
}

INLINE void unpack_tiles_of(uint32_t *panel, const uint8_t *const *tiles, int count, const Side *side, int start,
                            int stop, const int bits, const int exponent_bits) {
    const int width = side->padded_width;
    if (side->is_value) unpack_values(panel, tiles, count, width, start, stop, bits, exponent_bits);
    else
        for (int token = start; token < stop; token += TILE)
            unpack_key_tile(panel, token - start, tiles[token / TILE], width, bits, exponent_bits);
}

/* Fills the panel with columns `start` to `stop` of `count` tiles: whole tiles of keys, or values from a multiple of
 * 32 channels on. */
static void unpack_tiles(uint32_t *panel, const uint8_t *const *tiles, int count, const Side *side, int start,
                         int stop) {
    if (side->exponent_bits == 4) return unpack_tiles_of(panel, tiles, count, side, start, stop, 8, 4);
    if (side->exponent_bits == 5) return unpack_tiles_of(panel, tiles, count, side, start, stop, 8, 5);
#define UNPACK(BITS) \
    if (side->bits == BITS) unpack_tiles_of(panel, tiles, count, side, start, stop, BITS, 0);
    FOR_EACH_BIT_WIDTH(UNPACK)
#undef UNPACK
}

static void clear_fp8_values(uint32_t *panel, int token, int steps, int columns) {
    for (int column = 0; column < columns; column++)
        column_of(panel, column, steps)[(token / 4 * 2 + token % 2) * STRIP] &= token & 2 ? 0xFFFF : 0xFFFF0000;
}

#endif
