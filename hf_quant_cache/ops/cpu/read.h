/* From pages back to states, as in `reference/reading.py`. */
#ifndef HQC_READ_H
#define HQC_READ_H

#include "rotation.h"

enum { READ_BLOCK = 64, PARALLEL_BLOCKS = 8 }; /* Tokens in a task, and tasks that pay for waking a thread. */

/* [lines, TILE] to [TILE, stride]. Four perfect shuffles transpose 16 x 16 bytes, and compilers vectorise them. */
static void transpose_tile(uint8_t *restrict rows, int stride, const uint8_t *restrict tile, int lines) {
    enum { HALF = TILE * TILE / 2 };
    for (int line = 0; line < lines; line += TILE) {
        uint8_t a[2 * HALF], b[2 * HALF];
        const uint8_t *square = tile + line * TILE;
        if (lines - line < TILE) square = memcpy(memset(b, 0, sizeof b), square, (lines - line) * TILE);
        for (int i = 0; i < HALF; i++) a[2 * i] = square[i], a[2 * i + 1] = square[HALF + i];
        for (int i = 0; i < HALF; i++) b[2 * i] = a[i], b[2 * i + 1] = a[HALF + i];
        for (int i = 0; i < HALF; i++) a[2 * i] = b[i], a[2 * i + 1] = b[HALF + i];
        for (int i = 0; i < HALF; i++) b[2 * i] = a[i], b[2 * i + 1] = a[HALF + i];
        for (int slot = 0; slot < TILE; slot++) memcpy(rows + slot * stride + line, b + slot * TILE, TILE);
    }
}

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

INLINE void decode_tile_of(float *restrict row, Lines lines, const Side *restrict side, const TileScales *restrict tile,
                           const int bits, const int exponent_bits) {
    const int width = side->padded_width, block = bits == 8 && LANES < 16 ? 16 : 32;
    for (int slot = 0; slot < TILE; slot++, lines.main += lines.main_stride, lines.low += lines.low_stride) {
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

/* Fills `rows` [TILE, padded width]. */
static void decode_tile(float *rows, const uint8_t *codes, const Side *side, const TileScales *tile) {
    const int width = side->padded_width, main_bytes = width * main_bits(side->bits) / 8;
    uint8_t transposed[TILE * MAX_WIDTH];
    Lines lines = {codes, codes + (side->bits & 1) * TILE * main_bytes, main_bytes, (side->bits & 1) * width / 8};
    if (side->is_value) {
        transpose_tile(transposed, width, codes, width * side->bits / 8);
        lines = (Lines){transposed, transposed + (side->bits & 1) * main_bytes, width, (side->bits & 1) * width};
    }
    if (side->exponent_bits == 4) return decode_tile_of(rows, lines, side, tile, 8, 4);
    if (side->exponent_bits == 5) return decode_tile_of(rows, lines, side, tile, 8, 5);
#define DECODE(BITS) \
    if (side->bits == BITS) decode_tile_of(rows, lines, side, tile, BITS, 0);
    FOR_EACH_BIT_WIDTH(DECODE)
#undef DECODE
}

/* With static scales each step is rounded to the model's dtype, as in compressed-tensors. */
static void scale_static(float *rows, int count, float scale, Element element) {
#define SCALE(ELEMENT) \
    for (int i = 0; element == ELEMENT && i < count; i += LANES) \
        STORE(rows + i, round_to(ELEMENT, LOAD(Floats, rows + i)) * scale);
    FOR_EACH_FLOAT_ELEMENT(SCALE)
#undef SCALE
}

/* The code nearest to the largest float may lie just above it. */
INLINE Floats clamp_to(Element element, Floats x) {
    const float largest = element == ELEMENT_F16 ? 65504.0f : element == ELEMENT_BF16 ? 0x1.FEp127f : 0x1.FFFFFEp127f;
    return clamp(x, -largest, largest);
}

/* Takes `count` numbers of dynamic tokens to `target`, through `unrotate` if `rotation` is not 1. */
INLINE void finish_rows_as(char *restrict target, const float *rows, int count, const Element element,
                           const int rotation) {
    const int block = rotation == 1 ? 2 * LANES : rotation, size = element_size(element);
    for (const float *end = rows + count; rows < end; rows += block, target += block * size) {
        Floats x[MAX_ROTATION / LANES];
        FOR_UNROLLED (int i = 0; i < block; i += LANES) x[i / LANES] = LOAD(Floats, rows + i);
        butterflies(x, block, rotation);
        FOR_UNROLLED (int i = 0; i < block; i += LANES) {
            if (rotation > 1) x[i / LANES] *= LOAD(Floats, SIGNS + i);
            x[i / LANES] = clamp_to(element, x[i / LANES]);
        }
        FOR_UNROLLED (int i = 0; i < block; i += 2 * LANES)
            store_elements(target + i * size, element, x[i / LANES], x[i / LANES + 1]);
    }
}

/* From `count` decoded rows to the states at `target`. */
static void finish_rows(char *target, int64_t stride, Element element, float *rows, int count, const Head *head,
                        const Side *side) {
    const int width = side->padded_width;
    const bool is_dense = side->is_dynamic && side->width == width && stride == width * element_size(element);
    const bool rotates_here = is_dense && side->rotation == MAX_ROTATION && !side->is_balanced;
    if (!rotates_here && (side->rotation > 1 || side->is_balanced))
        for (int token = 0; token < count; token++) unrotate(rows + token * width, head->context, side, head->head);
#define FINISH(ELEMENT) \
    if (element == ELEMENT && rotates_here) finish_rows_as(target, rows, count *width, ELEMENT, MAX_ROTATION); \
    else if (element == ELEMENT && is_dense) finish_rows_as(target, rows, count *width, ELEMENT, 1);
    FOR_EACH_FLOAT_ELEMENT(FINISH)
#undef FINISH
    if (is_dense) return;
    for (int i = 0; side->is_dynamic && i < count * width; i += LANES)
        STORE(rows + i, clamp_to(element, LOAD(Floats, rows + i)));
    for (int token = 0; token < count; token++)
        store_row(target + token * stride, rows + token * width, element, side->width);
}

/* Reads the columns of the tile that starts at position `first`. */
static void read_tile(const Array *states, const Head *head, const Side *side, int64_t first) {
    const Context *context = head->context;
    const Range positions = {first, first + TILE}, live = overlap(positions, head->live);
    const Range wanted = overlap(positions, head->columns);
    const uint8_t *record = size_of(live) ? record_of(head, first) : NULL;
    if (!record || size_of(live) < size_of(wanted))
        for (int64_t position = wanted.start; position < wanted.stop; position++)
            memset(row_of(states, head->sequence, head->head, position - head->columns.start), 0,
                   (size_t)side->width * element_size(states->element));
    if (!record) return;

    const int slot = (int)(first % context->layout.page_tokens), width = side->padded_width;
    float centre[MAX_WIDTH], rows[TILE * MAX_WIDTH] __attribute__((aligned(CACHE_LINE)));
    TileScales tile = {.centre = context->marks ? centre : NULL};
    load_tile_scales(tile.scales, tile.zeros, tile.is_centred, record, slot, head, side);
    if (context->marks) load_centre(centre, record, &context->layout, side);
    const bool rounds_twice = !side->is_dynamic && states->element != ELEMENT_F32;
    for (int i = 0; rounds_twice && i < TILE; i++) tile.scales[i] = 1;
    decode_tile(rows, record + tile_offset(side, slot), side, &tile);
    if (rounds_twice) scale_static(rows, TILE * width, *constants_of(context, side, head->head), states->element);
    if (size_of(overlap(live, head->firsts)) || size_of(overlap(live, head->recents)))
        for (int64_t position = live.start; position < live.stop; position++) {
            const int16_t *exact = exact_row(head, position);
            if (exact) load_exact(rows + (position - first) * width, exact, side, exact_scale(exact, side));
        }
    finish_rows(row_of(states, head->sequence, head->head, live.start - head->columns.start), states->byte_stride[2],
                states->element, rows + (live.start - first) * width, (int)size_of(live), head, side);
}

typedef struct {
    const Context *context;
    const Array *states;
    int64_t blocks; /* Of each head. */
} Reading;

static void read_block(void *argument, int64_t task, int thread) {
    const Reading *reading = argument;
    const Layout *layout = &reading->context->layout;
    const int64_t blocks = reading->blocks;
    const Head head = head_of(reading->context, task / blocks / layout->heads, task / blocks % layout->heads);
    const int64_t start = (head.columns.start & -TILE) + task % blocks * READ_BLOCK;
    const int64_t stop = min64(start + READ_BLOCK, head.columns.stop);
    for (int is_value = 0; is_value < 2; is_value++)
        for (int64_t first = start; reading->states[is_value].data && first < stop; first += TILE)
            read_tile(&reading->states[is_value], &head, &layout->sides[is_value], first);
}

static void read_states(const Context *context, const Array states[2]) {
    const int64_t lead = context->shifts ? TILE - 1 : context->origin % TILE; /* Of the first tile, before column 0. */
    Reading reading = {context, states, (lead + context->columns + READ_BLOCK - 1) / READ_BLOCK};
    const int64_t tasks = context->batch * context->layout.heads * reading.blocks;
    parallel_for(tasks >= PARALLEL_BLOCKS ? context->threads : 1, tasks, read_block, &reading);
}

#endif
