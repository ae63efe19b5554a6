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
    uint32_t packed = 0;
    memcpy(&packed, line + channel * bits / 8, (LANES * bits + 7) / 8);
    return splat_word(packed >> channel * bits % 8) >> LANE_INDEX * bits & ((1 << bits) - 1);
}

/* A token's line in each plane. */
typedef struct {
    const uint8_t *main, *low;
} Lines;

INLINE Floats load_codes(Lines lines, int channel, const Side *side, const int bits, const bool is_fp8) {
    if (is_fp8) {
        const Ints codes = load_bytes(lines.main + channel) * 256;
        const Shorts halves = fp8_as_halves(pack_shorts(codes, codes), side->exponent_bits);
        return from_half(half_of(halves, 0)) * half_to_code_factor(side);
    }
    if (bits == 8) return CONVERT(load_bytes(lines.main + channel), Floats);
    const Words levels = load_fields(lines.main, channel, main_bits(bits));
    return CONVERT((Ints)(bits & 1 ? levels << 1 | load_fields(lines.low, channel, 1) : levels), Floats);
}

/* `zero` counts levels. The difference is rounded to `element`. */
INLINE void decode(float *restrict row, Lines lines, const Side *side, float scale, float zero, const float *centre,
                   Element element, const int bits, const bool is_fp8) {
    for (int i = 0; i < side->padded_width; i += LANES) {
        const Floats x = round_to(element, load_codes(lines, i, side, bits, is_fp8) - zero) * scale;
        STORE(row + i, centre ? x + LOAD(Floats, centre + i) : x);
    }
}

static void decode_token(float *row, Lines lines, const Side *side, float scale, float zero, const float *centre,
                         Element element) {
    if (side->exponent_bits) return decode(row, lines, side, scale, zero, centre, element, 8, true);
#define DECODE(BITS) \
    if (side->bits == BITS) decode(row, lines, side, scale, zero + level_of_zero(side), centre, element, BITS, false);
    FOR_EACH_BIT_WIDTH(DECODE)
#undef DECODE
}

/* The code nearest to the largest float may lie just above it. */
INLINE void clamp_to(Element element, float *row, int width) {
    const float largest = element == ELEMENT_F16 ? 65504.0f : element == ELEMENT_BF16 ? 0x1.FEp127f : 0x1.FFFFFEp127f;
    for (int i = 0; i < width; i += LANES) STORE(row + i, clamp(LOAD(Floats, row + i), -largest, largest));
}

/* Reads the columns of the tile that starts at position `first`. */
static void read_tile(const Array *states, const Head *head, const Side *side, int64_t first) {
    const Context *context = head->context;
    const Range tile = {first, first + TILE};
    const Range wanted = overlap(tile, (Range){context->origin, context->origin + context->columns});
    const uint8_t *record = size_of(overlap(tile, head->live)) ? record_of(head, first) : NULL;
    const int first_slot = (int)(first % context->layout.page_tokens), width = side->padded_width;
    const int main_bytes = width * main_bits(side->bits) / 8;
    uint8_t transposed[TILE * MAX_WIDTH];
    float centre[MAX_WIDTH], row[MAX_WIDTH];
    const uint8_t *codes = record ? record + tile_offset(side, first_slot) : NULL;
    if (record && side->is_value) transpose_tile(transposed, width, codes, width * side->bits / 8);
    if (record && context->marks) load_centre(centre, record, &context->layout, side);
    for (int64_t position = wanted.start; position < wanted.stop; position++) {
        char *target = row_of(states, head->sequence, head->head, position - context->origin);
        if (!record || !contains(head->live, position)) {
            memset(target, 0, (size_t)side->width * element_size(states->element));
            continue;
        }
        const int slot = (int)(position - first);
        const Lines lines = side->is_value
                                ? (Lines){transposed + slot * width, transposed + slot * width + main_bytes}
                                : (Lines){codes + slot * main_bytes, codes + TILE * main_bytes + slot * width / 8};
        const int16_t *exact = exact_row(head, position);
        if (exact) {
            load_exact(row, exact, side, exact_scale(exact, side));
        } else if (side->is_dynamic) {
            const uint32_t word = LOAD(uint32_t, record + side->words_at + 4 * (first_slot + slot));
            const uint32_t scale = word & SCALE_BITS;
            decode_token(row, lines, side, LOAD(float, &scale), (int8_t)word * zero_unit(side),
                         context->marks && word & CENTRED_BIT ? centre : NULL, ELEMENT_F32);
        } else {
            const float *constants = constants_of(context, side, head->head);
            decode_token(row, lines, side, constants[0], constants[1], NULL, states->element);
        }
        unrotate(row, context, side, head->head);
        if (side->is_dynamic) clamp_to(states->element, row, width);
        store_row(target, row, states->element, side->width);
    }
}

static void read_states(const Context *context, const Array states[2]) {
    const int64_t base = context->origin / READ_BLOCK * READ_BLOCK, stop = context->origin + context->columns;
    const int64_t blocks = (stop - base + READ_BLOCK - 1) / READ_BLOCK, heads = context->layout.heads;
    const int64_t tasks = context->batch * heads * blocks;
#pragma omp parallel for num_threads(context->threads) if (tasks >= PARALLEL_BLOCKS) schedule(static)
    for (int64_t task = 0; task < tasks; task++) {
        const Head head = head_of(context, task / blocks / heads, task / blocks % heads);
        const int64_t start = base + task % blocks * READ_BLOCK;
        for (int is_value = 0; is_value < 2; is_value++)
            for (int64_t first = start; states[is_value].data && first < min64(start + READ_BLOCK, stop); first += TILE)
                read_tile(&states[is_value], &head, &context->layout.sides[is_value], first);
    }
}

#endif
