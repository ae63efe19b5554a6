/* The balance, and `rotate` and `unrotate` of `formats.py`, in the same order of operations. Rows are padded. */
#ifndef HQC_ROTATION_H
#define HQC_ROTATION_H

#include "pages.h"

#define FOUR_SIGNS(s) s, s, s, -(s)
#define SIXTEEN_SIGNS(s) FOUR_SIGNS(s), FOUR_SIGNS(s), FOUR_SIGNS(s), FOUR_SIGNS(-(s))
static const float SIGNS[MAX_ROTATION] = {SIXTEEN_SIGNS(1), SIXTEEN_SIGNS(1), SIXTEEN_SIGNS(1), SIXTEEN_SIGNS(-1)};

/* The Hadamard transform of each `size` of `block` channels, in registers. */
INLINE void butterflies(Floats *x, const int block, int size) {
    FOR_UNROLLED (int distance = 1; distance < LANES; distance *= 2) {
        const Floats signs = (Floats)((Words)splat(1) | LANE_INDEX / distance << 31);
        if (distance >= size) return;
        FOR_UNROLLED (int i = 0; i < block / LANES; i++) x[i] = multiply_add(x[i], signs, across(x[i], distance));
    }
    FOR_UNROLLED (int distance = 1; distance < block / LANES; distance *= 2) {
        if (distance * LANES >= size) return;
        FOR_UNROLLED (int i = 0; i < block / LANES; i++) {
            if (i & distance) continue;
            const Floats low = x[i], high = x[i + distance];
            x[i] = low + high, x[i + distance] = low - high;
        }
    }
}

INLINE void turn_blocks(float *row, int width, const int block, int size, const bool is_forward, float factor) {
    for (int at = 0; at < width; at += block) {
        const float *signs = SIGNS + at % MAX_ROTATION;
        Floats x[MAX_ROTATION / LANES];
        FOR_UNROLLED (int i = 0; i < block; i += LANES) {
            x[i / LANES] = LOAD(Floats, row + at + i);
            if (is_forward) x[i / LANES] *= LOAD(Floats, signs + i) * factor;
        }
        butterflies(x, block, size);
        FOR_UNROLLED (int i = 0; i < block; i += LANES)
            STORE(row + at + i, is_forward ? x[i / LANES] : x[i / LANES] * LOAD(Floats, signs + i));
    }
}

INLINE void turn(float *row, const Side *side, const bool is_forward, float factor) {
    if (side->rotation == 64) turn_blocks(row, side->padded_width, 64, 64, is_forward, factor);
    else if (side->rotation == 32) turn_blocks(row, side->padded_width, 32, 32, is_forward, factor);
    else if (side->rotation > 1) turn_blocks(row, side->padded_width, 16, side->rotation, is_forward, factor);
}

INLINE void unbalance(float *restrict row, const Context *context, const Side *side, int64_t head) {
    if (!side->is_balanced) return;
    const float *balance = constants_of(context, side, head);
    for (int i = 0; i < side->width; i++) row[i] /= balance[i];
}

/* Loads a key or a value as it is stored. */
static void load_rotated(float *restrict row, const char *states, Element element, const Context *context,
                         const Side *side, int64_t head) {
    load_padded_row(row, states, element, side);
    if (side->is_balanced) {
        const float *balance = constants_of(context, side, head);
        for (int i = 0; i < side->width; i++) row[i] *= balance[i];
    }
    turn(row, side, true, 1.0f / side->rotation);
}

/* The query then has the same products with rotated keys as it had with plain ones. */
static void rotate_query(float *row, const Context *context, const Side *side, int64_t head) {
    unbalance(row, context, side, head);
    turn(row, side, true, 1);
}

static void unrotate(float *row, const Context *context, const Side *side, int64_t head) {
    turn(row, side, false, 1);
    unbalance(row, context, side, head);
}

#endif
