/* Where a sequence's tokens are, and what the bytes of a page mean: `layout.py` and `arguments.py` in C. */
#ifndef HQC_PAGES_H
#define HQC_PAGES_H

#include <stdlib.h>

#include "elements.h"

typedef struct {
    int64_t start, stop;
} Range;

INLINE Range overlap(Range a, Range b) { return (Range){max64(a.start, b.start), min64(a.stop, b.stop)}; }
INLINE int64_t size_of(Range range) { return max64(range.stop - range.start, 0); }
INLINE bool contains(Range range, int64_t position) { return position >= range.start && position < range.stop; }

/* Positions this large cannot be live, and nothing computed from smaller ones overflows. */
static const int64_t POSITION_LIMIT = (int64_t)1 << 48;

/* One head of one sequence. Its positions are slots: the sequence's shift has been taken off. */
typedef struct {
    const Context *context;
    int64_t sequence, head, length;
    Range columns; /* Of a mask and of what is read. They may start before slot 0. */
    Range live;
    Range firsts, recents; /* The exact positions. A token that is in both is read from the recents. */
    int64_t recent_from;
} Head;

INLINE Head head_of(const Context *context, int64_t sequence, int64_t head) {
    const int64_t given = context->lengths ? context->lengths[sequence * context->lengths_step] : context->length;
    const int64_t shift = context->shifts ? max64(context->shifts[sequence], 0) : 0;
    const int64_t length = max64(-POSITION_LIMIT, min64(given, POSITION_LIMIT)) - shift;
    Head result = {context, sequence, head, length};
    result.columns = (Range){context->origin - shift, context->origin + context->columns - shift};
    result.live = overlap((Range){max64(length - context->window, 0), length}, result.columns);
    result.recents = (Range){length, length};
    if (!context->marks) return result;
    const int32_t *marks = context->marks + 4 * sequence;
    result.firsts = (Range){marks[0], (int64_t)marks[0] + FIRST_TOKENS};
    result.recent_from = marks[1];
    result.recents.start = min64(max64(marks[1], length - RECENT_TOKENS), length);
    return result;
}

/* One head's part of a page, or NULL if there is no such page. */
INLINE uint8_t *record_at(const Context *context, int64_t page, int64_t head) {
    if (page < 0 || page >= context->page_count) return NULL;
    return context->pages + page * context->page_stride + head * context->layout.page_bytes;
}

/* The record that holds a position, which is not negative. */
INLINE uint8_t *record_of(const Head *head, int64_t position) {
    const Context *context = head->context;
    const int64_t entry = position / context->layout.page_tokens % context->entries;
    return record_at(context, context->table[head->sequence * context->entries + entry], head->head);
}

/* A code of an odd number of bits has its lowest one in a second plane. With one bit, the main plane is empty. */
INLINE int main_bits(int bits) { return bits & ~1; }
INLINE int tile_bytes(const Side *side) { return TILE * side->padded_width * side->bits / 8; }
INLINE int tile_offset(const Side *side, int slot) { return side->codes_at + slot / TILE * tile_bytes(side); }

#define FOR_EACH_BIT_WIDTH(action) action(8) action(5) action(4) action(3) action(2) action(1)

/* A narrow code is stored as a level: `code - lowest`. */
INLINE float level_of_zero(const Side *side) { return side->bits == 8 ? 0 : -side->lowest; }
INLINE float zero_unit(const Side *side) { return (1 << side->bits) * (1.0f / 256); }
static const uint32_t CENTRED_BIT = 0x80000000, SCALE_BITS = 0x7FFFFF00;

/* An fp8 code, moved to where its mantissa starts that of a float16, is that float16 times this. */
INLINE float half_to_code_factor(const Side *side) { return (float)(1 << (15 - side->exponent_bias)); }

/* From fp8 codes in the upper byte of each short. */
INLINE Shorts fp8_as_halves(Shorts codes, int exponent_bits) {
    return exponent_bits == 4 ? codes >> 1 & (int16_t)0xBF80 : codes & (int16_t)0xFF00;
}

/* A static scale and zero point, or the balance of each channel. */
INLINE const float *constants_of(const Context *context, const Side *side, int64_t head) {
    return context->constants + head * context->constants_stride + side->constants_at;
}

/* Where a side's tokens have their scales: in the words of a record, or with NULL all in `scale`. */
typedef struct {
    const uint8_t *words;
    float scale, zero, zero_unit;
} ScaleSource;

INLINE ScaleSource scale_source(const uint8_t *record, const Head *head, const Side *side) {
    if (side->is_dynamic) return (ScaleSource){record + side->words_at, 0, level_of_zero(side), zero_unit(side)};
    const float *constants = constants_of(head->context, side, head->head);
    return (ScaleSource){NULL, constants[0], constants[1] + level_of_zero(side)};
}

/* The zero points count levels, and `is_centred` is all ones or 0. */
typedef struct {
    Floats scales, zeros;
    Ints is_centred;
} TokenScales;

INLINE TokenScales load_token_scales(ScaleSource source, int slot) {
    if (!source.words) return (TokenScales){splat(source.scale), splat(source.zero)};
    const Ints words = LOAD(Ints, source.words + 4 * slot);
    const Floats zeros = CONVERT((Ints)((Words)words << 24), Floats);
    return (TokenScales){(Floats)(words & (int32_t)SCALE_BITS),
                         multiply_add(zeros, splat(source.zero_unit * 0x1p-24f), splat(source.zero)), words >> 31};
}

/* Of the tile that starts at `slot`. */
INLINE void load_tile_scales(float *restrict scales, float *restrict zeros, int32_t *restrict is_centred,
                             const uint8_t *record, int slot, const Head *head, const Side *side) {
    const ScaleSource source = scale_source(record, head, side);
    FOR_UNROLLED (int i = 0; i < TILE; i += LANES) {
        const TokenScales tokens = load_token_scales(source, slot + i);
        STORE(scales + i, tokens.scales);
        STORE(zeros + i, tokens.zeros);
        STORE(is_centred + i, tokens.is_centred);
    }
}

static void load_centre(float *centre, const uint8_t *record, const Layout *layout, const Side *side) {
    const uint8_t *codes = record + side->centre_at;
    const float scale = LOAD(float, record + side->centre_scale_at);
    const int width = side->padded_width;
    if (layout->centre_size == 1)
        for (int i = 0; i < width; i += LANES) STORE(centre + i, CONVERT(load_bytes(codes + i), Floats) * scale);
    else
        for (int i = 0; i < width; i += LANES) STORE(centre + i, from_half(LOAD(Halves, codes + 2 * i)) * scale);
    clear_padding(centre, side);
}

INLINE int16_t *exact_row_in(const Array *rows, int32_t index, int64_t head, int64_t row) {
    return (int16_t *)row_of(rows, max64(0, min64(index, rows->shape[0] - 1)), head, row);
}
INLINE int16_t *first_row(const Head *head, int64_t position) {
    const int32_t index = head->context->marks[4 * head->sequence + 2];
    return exact_row_in(&head->context->firsts, index, head->head, position - head->firsts.start);
}
INLINE int16_t *recent_row(const Head *head, int64_t position) {
    const int32_t index = head->context->marks[4 * head->sequence + 3];
    return exact_row_in(&head->context->recents, index, head->head, position % RECENT_TOKENS);
}

/* NULL for a position that has only its codes. */
INLINE const int16_t *exact_row(const Head *head, int64_t position) {
    if (contains(head->recents, position)) return recent_row(head, position);
    return contains(head->firsts, position) ? first_row(head, position) : NULL;
}

INLINE float exact_scale(const int16_t *exact, const Side *side) { return LOAD(float, exact + side->exact_scale_at); }

INLINE void load_exact(float *row, const int16_t *exact, const Side *side, float scale) {
    const int16_t *codes = exact + side->exact_at;
    for (int i = 0, width = side->padded_width; i < width; i += LANES)
        STORE(row + i, CONVERT(load_shorts(codes + i), Floats) * scale);
    clear_padding(row, side);
}

#endif
