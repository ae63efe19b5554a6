/* Rows of model states and of codes, to and from float32, and where a token is stored. */
#ifndef HQC_ELEMENTS_H
#define HQC_ELEMENTS_H

#include "vectors.h"

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int element_size(Element element) { return element == ELEMENT_F32 ? 4 : element == ELEMENT_BOOL ? 1 : 2; }

INLINE char *row_of(const Array *array, int64_t i, int64_t j, int64_t k) {
    return array->data + i * array->byte_stride[0] + j * array->byte_stride[1] + k * array->byte_stride[2];
}

INLINE Floats round_to(Element element, Floats x) {
    if (element == ELEMENT_F16) return from_half(to_half(x));
    if (element != ELEMENT_BF16) return x;
    Words rounded = ((Words)x + 0x7FFF + ((Words)x >> 16 & 1)) & 0xFFFF0000;
    return choose(x == x, (Floats)rounded, splat(NAN));
}

/* A bool reads as the bias that it stands for: 0, or minus infinity. */
INLINE Floats load_elements(const char *source, Element element) {
    if (element == ELEMENT_F32) return LOAD(Floats, source);
    if (element == ELEMENT_F16) return from_half(LOAD(EightHalves, source));
    if (element == ELEMENT_BF16) return (Floats)(CONVERT(LOAD(EightHalves, source), Words) << 16);
    return (Floats)((load_signed((const uint8_t *)source) == 0) & (Ints)splat(-INFINITY));
}

INLINE void store_elements(char *target, Element element, Floats x) {
    if (element == ELEMENT_F32) STORE(target, x);
    else if (element == ELEMENT_F16) STORE(target, to_half(x));
    else STORE(target, CONVERT((Words)round_to(ELEMENT_BF16, x) >> 16, EightHalves));
}

/* Writes exactly `count` floats. */
INLINE void load_row(float *row, const char *source, Element element, int count) {
    int size = element_size(element), i = 0;
    for (; i + LANES <= count; i += LANES) STORE(row + i, load_elements(source + i * size, element));
    if (i == count) return;
    char rest[sizeof(Floats)] = {0};
    memcpy(rest, source + i * size, (size_t)(count - i) * size);
    Floats last = load_elements(rest, element);
    memcpy(row + i, &last, (size_t)(count - i) * sizeof(float));
}

INLINE void load_padded_row(float *row, const char *source, Element element, const Plane *plane) {
    load_row(row, source, element, plane->width);
    for (int i = plane->width; i < plane->padded_width; i++) row[i] = 0;
}

/* Stores the first `count` lanes, or all of them. */
INLINE void store_some(char *target, Element element, Floats x, int count) {
    if (count >= LANES) {
        store_elements(target, element, x);
    } else {
        char all[sizeof(Floats)];
        store_elements(all, element, x);
        memcpy(target, all, (size_t)count * element_size(element));
    }
}

INLINE bool is_integer(CodeType type) { return type == CODE_INT8 || type == CODE_INT4; }
/* See `formats.py` for a scale word's three parts. */
INLINE float zero_unit(CodeType type) { return type == CODE_INT4 ? 1.0f / 16 : 1.0f; }
static const uint32_t CENTRED_BIT = 0x80000000;

/* An fp8 code is the top of a float16. e4m3 has one exponent bit fewer, and comes out 256 times too small. */
INLINE float half_to_code_factor(CodeType type) {
    return type == CODE_E4M3 ? 256.0f : type == CODE_E4M3_FNUZ ? 128.0f : 1.0f;
}

/* The two kinds of e4m3 differ only in that factor. */
INLINE CodeType bit_layout(CodeType type) { return type == CODE_E4M3_FNUZ ? CODE_E4M3 : type; }

INLINE Shorts fp8_as_halves(const uint8_t *codes, CodeType type) {
    Shorts wide = widen_signed(codes);
    return bit_layout(type) == CODE_E4M3 ? (wide * 128) & (int16_t)0xBF80 : wide * 256;
}

INLINE void load_sixteen_codes(Floats out[2], const uint8_t *codes, CodeType type) {
    for (int upper = 0; upper < 2; upper++)
        out[upper] = is_integer(type)
                         ? CONVERT(load_signed(codes + LANES * upper), Floats)
                         : from_half(half_of(fp8_as_halves(codes, type), upper)) * half_to_code_factor(type);
}

typedef struct {
    int64_t start, stop;
} Range;

/* Positions this large cannot be live, and nothing computed from smaller ones overflows. */
static const int64_t POSITION_LIMIT = (int64_t)1 << 48;

INLINE int64_t end_of(const Place *place, int64_t sequence) {
    return max64(0, min64(place->ends ? place->ends[sequence * place->ends_step] : place->end, POSITION_LIMIT));
}

INLINE Range live_range(const Place *place, int64_t sequence) {
    int64_t end = end_of(place, sequence);
    return (Range){max64(end - place->reach, place->origin), min64(end, place->origin + place->columns)};
}

/* The index among all [pages, heads, tiles] of the tile that starts at position `tile * TILE`; -1 if it has none. */
INLINE int64_t find_tile(const Place *place, int64_t sequence, int64_t head, int64_t tile) {
    int64_t page = sequence;
    if (place->table) {
        int64_t entry = tile / place->tiles_per_page;
        page = entry < place->table_width ? place->table[sequence * place->table_width + entry] : -1;
        if (page < 0 || page >= place->pages) return -1;
    }
    if (tile >= place->tiles_per_page) tile %= place->tiles_per_page;
    return (page * place->heads + head) * place->tiles_per_page + tile;
}

INLINE uint8_t *codes_of(const Plane *plane, int64_t tile_index) {
    return plane->codes + tile_index * TILE * plane->row_bytes;
}

/* The scales and zero points of a tile's tokens. A centred token's scale has its sign bit set. */
INLINE void load_tile_scales(float *scales, float *zeros, const Plane *plane, int64_t head, int64_t tile_index) {
    for (int i = 0; i < TILE; i += LANES) {
        if (plane->token_scales) {
            Words words = LOAD(Words, plane->token_scales + tile_index * TILE + i);
            STORE(scales + i, (Floats)(words & 0xFFFFFF00));
            STORE(zeros + i, CONVERT((Ints)(words << 24) >> 24, Floats) * zero_unit(plane->type));
        } else {
            STORE(scales + i, splat(plane->head_scales[2 * head]));
            STORE(zeros + i, splat(plane->head_scales[2 * head + 1]));
        }
    }
}

#endif
