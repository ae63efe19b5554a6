/* A panel is the right-hand side of a matrix product, laid out so that no product ends in a sum across lanes.
 *
 * Its columns are the tokens of keys, or the channels of values. It is `[columns / STRIP][steps][STRIP]` words, where
 * a step goes along the axis that is summed over. A word holds one float, two fp8 codes as float16, or
 * four integer codes of a byte each.
 */
#ifndef HQC_PANELS_H
#define HQC_PANELS_H

#include "pages.h"

enum { STRIP = 2 * LANES };

/* Where the vector that starts at `column` is, at step 0. */
INLINE uint32_t *column_of(uint32_t *panel, unsigned column, int steps) {
    return panel + (size_t)(column / STRIP) * steps * STRIP + column % STRIP;
}

/* How many codes a byte of the main plane holds. Codes of one bit are unpacked like those of three. */
INLINE int fields_of(int bits) { return bits == 8 ? 1 : bits >= 4 ? 2 : 4; }

/* Unpacking takes a field from each of `run` bytes at a time. This is the channel that it puts at `index`. */
INLINE int channel_at(int index, int run, int fields) {
    return index - index % (run * fields) + index % run * fields + index / run % fields;
}

/* `rows` holds `LANES` tokens. */
static void place_float_keys(uint32_t *restrict panel, int token, const float *rows, int width) {
    uint32_t *target = column_of(panel, token, width);
    for (int channel = 0; channel < width; channel += 4) {
        Words x[4];
        load_across_lines(x, (const uint8_t *)(rows + channel), width * sizeof(float));
        FOR_UNROLLED (int k = 0; k < 4; k++) STORE(target + (channel + k) * STRIP, x[k]);
    }
}

static void place_float_values(uint32_t *restrict panel, int token, int steps, const float *rows, int width) {
    for (int channel = 0; channel < width; channel += STRIP)
        FOR_UNROLLED (int i = 0; i < 2 * LANES; i++)
            STORE(column_of(panel, channel, steps) + token * STRIP + i * LANES,
                  LOAD(Floats, rows + i / 2 * width + channel + i % 2 * LANES));
}

#endif
