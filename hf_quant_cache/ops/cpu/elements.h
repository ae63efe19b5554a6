/* Rows of model states, to and from float32. */
#ifndef HQC_ELEMENTS_H
#define HQC_ELEMENTS_H

#include "vectors.h"

INLINE int element_size(Element element) { return element == ELEMENT_F32 ? 4 : element == ELEMENT_BOOL ? 1 : 2; }

INLINE char *row_of(const Array *array, int64_t i, int64_t j, int64_t k) {
    return array->data + i * array->byte_stride[0] + j * array->byte_stride[1] + k * array->byte_stride[2];
}

/* The upper half of each word is then the nearest bfloat16. Our NaNs come from arithmetic or from 16 bits, so that
 * the carry cannot reach their exponent. */
INLINE Words round_to_upper_half(Floats x) { return (Words)x + 0x7FFF + ((Words)x >> 16 & 1); }

INLINE Floats round_to(Element element, Floats x) {
    if (element == ELEMENT_F16) return from_half(to_half(x));
    return element == ELEMENT_BF16 ? (Floats)(round_to_upper_half(x) & 0xFFFF0000) : x;
}

/* A bool reads as the bias that it stands for: 0, or minus infinity. */
INLINE Floats load_elements(const char *source, Element element) {
    if (element == ELEMENT_F32) return LOAD(Floats, source);
    if (element == ELEMENT_F16) return from_half(LOAD(Halves, source));
    if (element == ELEMENT_BF16) return (Floats)((Words)load_shorts(source) << 16);
    return keep(load_bytes(source) == 0, splat(-INFINITY));
}

/* Two vectors. */
INLINE void store_elements(char *target, Element element, Floats a, Floats b) {
    if (element == ELEMENT_F32) {
        STORE(target, a);
        STORE(target + sizeof a, b);
    } else if (element == ELEMENT_F16) {
        STORE(target, to_half(a));
        STORE(target + sizeof(Halves), to_half(b));
    } else {
        STORE(target, pack_shorts((Ints)round_to_upper_half(a) >> 16, (Ints)round_to_upper_half(b) >> 16));
    }
}

#define FOR_EACH_FLOAT_ELEMENT(action) action(ELEMENT_F32) action(ELEMENT_BF16) action(ELEMENT_F16)

/* Writes exactly `count` floats. */
static void load_row(float *row, const char *source, Element element, int count) {
    const int size = element_size(element), whole = count / LANES * LANES;
#define LOAD_WHOLE(ELEMENT) \
    if (element == ELEMENT) \
        for (int i = 0; i < whole; i += LANES) STORE(row + i, load_elements(source + i * size, ELEMENT));
    FOR_EACH_FLOAT_ELEMENT(LOAD_WHOLE)
    LOAD_WHOLE(ELEMENT_BOOL)
#undef LOAD_WHOLE
    if (whole == count) return;
    char rest[VECTOR] = {0};
    memcpy(rest, source + whole * size, (size_t)(count - whole) * size);
    const Floats last = load_elements(rest, element);
    memcpy(row + whole, &last, (size_t)(count - whole) * sizeof(float));
}

INLINE void clear_padding(float *row, const Side *side) {
    for (int i = side->width; i < side->padded_width; i++) row[i] = 0;
}

INLINE void load_padded_row(float *row, const char *source, Element element, const Side *side) {
    load_row(row, source, element, side->width);
    clear_padding(row, side);
}

/* Writes exactly `count` elements of a padded row. */
static void store_row(char *target, const float *row, Element element, int count) {
    const int size = element_size(element), whole = count / (2 * LANES) * 2 * LANES;
#define STORE_WHOLE(ELEMENT) \
    if (element == ELEMENT) \
        for (int i = 0; i < whole; i += 2 * LANES) \
            store_elements(target + i * size, ELEMENT, LOAD(Floats, row + i), LOAD(Floats, row + i + LANES));
    FOR_EACH_FLOAT_ELEMENT(STORE_WHOLE)
#undef STORE_WHOLE
    if (whole == count) return;
    char rest[2 * VECTOR];
    store_elements(rest, element, LOAD(Floats, row + whole), LOAD(Floats, row + whole + LANES));
    memcpy(target + whole * size, rest, (size_t)(count - whole) * size);
}

#endif
