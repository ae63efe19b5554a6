/* `rotate` and `unrotate` of `formats.py`, in the same order of additions, and the overlay of `store.py`. */
#ifndef HQC_ROTATION_H
#define HQC_ROTATION_H

#include "elements.h"

INLINE void flip_signs(float *row, int count, float factor) {
    for (int i = 0; i < count; i += LANES) {
        const Words channels = (Words){0, 1, 2, 3, 4, 5, 6, 7} + i, pairs = channels & channels >> 1;
        STORE(row + i, (Floats)((Words)(LOAD(Floats, row + i) * factor) ^ (pairs ^ pairs >> 2 ^ pairs >> 4) << 31));
    }
}

INLINE void butterflies(float *row, int count, int size) {
    for (int i = 0; i < count; i += LANES) {
        Floats x = LOAD(Floats, row + i);
#define STAGE(s) \
    (Floats){x[0 ^ s], x[1 ^ s], x[2 ^ s], x[3 ^ s], x[4 ^ s], x[5 ^ s], x[6 ^ s], x[7 ^ s]} + \
        (Floats)((Words)x ^ ((Words){0, 1, 2, 3, 4, 5, 6, 7} / s) << 31)
        x = STAGE(1);
        if (size > 2) x = STAGE(2);
        if (size > 4) x = STAGE(4);
#undef STAGE
        STORE(row + i, x);
    }
    for (int stride = LANES; stride < size; stride *= 2)
        for (int i = 0; i < count; i = (i + LANES + stride) & ~stride) {
            const Floats low = LOAD(Floats, row + i), high = LOAD(Floats, row + i + stride);
            STORE(row + i, low + high);
            STORE(row + i + stride, low - high);
        }
}

/* `row` is padded. With `factor` 1 it becomes a query whose products with rotated keys are those with the plain ones.
 */
static void rotate(float *row, const Plane *plane, float factor) {
    if (plane->rotation == 1) return;
    flip_signs(row, plane->padded_width, factor);
    butterflies(row, plane->padded_width, plane->rotation);
}

static void unrotate(float *row, const Plane *plane) {
    if (plane->rotation == 1) return;
    butterflies(row, plane->padded_width, plane->rotation);
    flip_signs(row, plane->padded_width, 1);
}

/* The overlay of one head of one sequence. */
typedef struct {
    int64_t first, recent_from;
    uint16_t *rows[2]; /* Of the keys and of the values; NULL without an overlay. */
    int row_stride;
} Overlay;

INLINE Overlay overlay_of(const Place *place, int64_t sequence, int64_t head) {
    if (!place->marks) return (Overlay){-FIRST_TOKENS, INT64_MAX};
    const int64_t index = sequence * place->heads + head;
    const int stride = place->keys.padded_width + place->values.padded_width;
    const int64_t offset = index * (CENTRE_ROW + 1) * stride;
    const int32_t *marks = place->marks + 2 * index;
    return (Overlay){marks[0], marks[1], {place->keys.overlay + offset, place->values.overlay + offset}, stride};
}

INLINE int first_row(const Overlay *overlay, int64_t position) {
    return position >= overlay->first && position < overlay->first + FIRST_TOKENS ? (int)(position - overlay->first)
                                                                                  : -1;
}

INLINE int recent_row(int64_t position) { return FIRST_TOKENS + (int)(position % RECENT_TOKENS); }

/* -1 for a position that has only its codes. */
INLINE int exact_row(const Overlay *overlay, int64_t position) {
    return position >= overlay->recent_from ? recent_row(position) : first_row(overlay, position);
}

INLINE Floats load_overlay(const Overlay *overlay, bool is_value, int row, int channel) {
    return from_half(LOAD(EightHalves, overlay->rows[is_value] + row * overlay->row_stride + channel));
}

#endif
