/* A panel is the right-hand side of a matrix product, laid out so that no product ends in a sum across lanes.
 *
 * Its columns are the tokens of keys, or the channels of values. It is `[columns / STRIP][steps][STRIP]` words, where
 * a step goes along the axis that is summed over. A word holds one float, or four codes of a byte each.
 */
#ifndef HQC_PANELS_H
#define HQC_PANELS_H

#include "pages.h"

enum { STRIP = 2 * LANES };

/* Where the vector that starts at `column` is, at step 0. */
INLINE uint32_t *column_of(uint32_t *panel, unsigned column, int steps) {
    return panel + (size_t)(column / STRIP) * steps * STRIP + column % STRIP;
}

/* How many codes a byte of the main plane holds. */
INLINE int fields_of(int bits) { return 8 / main_bits(bits); }

/* One code from each byte of `main`. With 3 or 5 bits, `low` has the bytes of the second plane that go with them,
 * and `low_bit` marks the bit in each that goes with field 0. */
INLINE Words unpack(const int bits, Words main, Words low, Words low_bit, const int field) {
    if (bits == 8) return main;
    const int shift = field * main_bits(bits) - (bits & 1);
    const uint32_t mask = ((1u << main_bits(bits)) - 1) * 0x01010101 << (bits & 1);
    const Words levels = (shift < 0 ? main << 1 : main >> shift) & mask, bit = low_bit << field;
    return bits & 1 ? (Words)((Bytes)levels - (Bytes)((Bytes)(low & bit) == (Bytes)bit)) : levels;
}

/* Unpacking takes a field from each of `run` bytes at a time. This is the channel that it puts at `index`. */
INLINE int channel_at(int index, int run, int fields) {
    return index - index % (run * fields) + index % run * fields + index / run % fields;
}

/* The channels come in the order of `channel_at` with runs of 4. */
INLINE void unpack_key_tile(uint32_t *restrict panel, int column, const uint8_t *tile, int width, const int bits) {
    const int fields = fields_of(bits), main_bytes = width / fields, low_bytes = width / 8;
    /* A word of the main plane goes with `fields / 2` bytes of the low one. */
    const Words low_bit = splat_word(fields == 2 ? 0x40100401 : 0x10011001);
    for (int token = 0; token < TILE; token += LANES) {
        uint32_t *target = column_of(panel, column + token, width / 4);
        Words lows[MAX_WIDTH / 32];
        for (int at = 0; bits & 1 && at < low_bytes; at += 16)
            load_across_lines(lows + at / 4, tile + TILE * main_bytes + token * low_bytes + at, low_bytes);
        for (int at = 0; at < main_bytes; at += 16) {
            Words main[4];
            load_across_lines(main, tile + token * main_bytes + at, main_bytes);
            UNROLL for (int k = 0; k < 4; k++) {
                if (fields == 4 && k == 2 && at + 8 == main_bytes) break;
                const uint32_t picks = fields == 2 ? k * 0x01010101 : k % 2 * 0x02020202 + 0x01010000;
                const Words low = bits & 1 ? pick_bytes(lows[at * fields / 32 + k * fields / 8], picks) : main[k];
                UNROLL for (int field = 0; field < fields; field++, target += STRIP)
                    STORE(target, unpack(bits, main[k], low, low_bit, field));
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
INLINE void unpack_value_tile(uint32_t *restrict panel, int step, int steps, const uint8_t *tile, int width,
                              const int bits) {
    const int fields = fields_of(bits), main_lines = width / fields;
    /* A line of the low plane goes with this many of the main one. */
    const int sharing = main_bits(bits);
    const Words low_bit = splat_word(0x01010101) << LANE_INDEX % sharing * fields;
    for (int line = 0; line < main_lines; line += LANES) {
        Words main[4], low[4] = {{0}};
        load_across_lines(main, tile + line * TILE, TILE);
        if (bits & 1) {
            const uint8_t *lows = tile + (main_lines + line / sharing) * TILE;
            const Floats a = (Floats)load_pieces(lows, 4 / sharing * TILE);
            const Floats b = (Floats)load_pieces(lows + 2 / sharing * TILE, 4 / sharing * TILE);
            low[0] = (Words)SHUFFLE(a, b, WORD_0), low[1] = (Words)SHUFFLE(a, b, WORD_1);
            low[2] = (Words)SHUFFLE(a, b, WORD_2), low[3] = (Words)SHUFFLE(a, b, WORD_3);
        }
        UNROLL for (int field = 0; field < fields; field++) {
            uint32_t *target = column_of(panel, line * fields + field * LANES, steps) + step * STRIP;
            UNROLL for (int k = 0; k < 4; k++) STORE(target + k * STRIP, unpack(bits, main[k], low[k], low_bit, field));
        }
    }
}

static void unpack_tiles(uint32_t *panel, const uint8_t *const *tiles, int count, const Side *side) {
    const int width = side->padded_width;
#define UNPACK(BITS) \
    if (side->bits == BITS) \
        for (int t = 0; t < count; t++) { \
            if (side->is_value) unpack_value_tile(panel, 4 * t, 4 * count, tiles[t], width, BITS); \
            else unpack_key_tile(panel, t * TILE, tiles[t], width, BITS); \
        }
    FOR_EACH_BIT_WIDTH(UNPACK)
#undef UNPACK
}

static void clear_value_codes(uint32_t *panel, int token, int steps, int width) {
    for (int channel = 0; channel < width; channel++)
        column_of(panel, channel, steps)[token / 4 * STRIP] &= ~(255u << token % 4 * 8);
}

/* `rows` holds `LANES` tokens. */
static void place_float_keys(uint32_t *restrict panel, int token, const float *rows, int width) {
    uint32_t *target = column_of(panel, token, width);
    for (int channel = 0; channel < width; channel += 4) {
        Words x[4];
        load_across_lines(x, (const uint8_t *)(rows + channel), width * sizeof(float));
        UNROLL for (int k = 0; k < 4; k++) STORE(target + (channel + k) * STRIP, x[k]);
    }
}

static void place_float_values(uint32_t *restrict panel, int token, int steps, const float *rows, int width) {
    for (int channel = 0; channel < width; channel += STRIP)
        UNROLL for (int i = 0; i < 2 * LANES; i++)
            STORE(column_of(panel, channel, steps) + token * STRIP + i * LANES,
                  LOAD(Floats, rows + i / 2 * width + channel + i % 2 * LANES));
}

#endif
