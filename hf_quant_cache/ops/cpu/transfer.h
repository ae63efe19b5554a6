/* Quantize and append, and dequantize. The arithmetic is that of `formats.py`, step by step. */
#ifndef HQC_TRANSFER_H
#define HQC_TRANSFER_H

#include "elements.h"

enum { TILES_PER_THREAD = 16 }; /* Less work than this does not pay for waking a thread. */

INLINE float highest_code(CodeType type) {
    return type == CODE_INT8 ? 127.0f : type == CODE_E4M3 ? 448.0f : type == CODE_E4M3_FNUZ ? 224.0f : 57344.0f;
}
INLINE float lowest_code(CodeType type) { return type == CODE_INT8 ? -128.0f : -highest_code(type); }

/* The row's scale and zero point, packed into one word. */
INLINE uint32_t fit_token_scale(const float *row, int width, CodeType type) {
    Floats lows = splat(0), highs = splat(0), poison = splat(0);
    for (int i = 0; i < width; i += LANES) {
        Floats x = LOAD(Floats, row + i);
        lows = lesser(x, lows), highs = greater(x, highs), poison += x * 0.0f;
    }
    if (lane_sum(poison) != 0) return 0x7FC00000;
    float low = -lane_max(-lows), high = lane_max(highs);
    float radius = type == CODE_INT8 ? high * 0.5f - low * 0.5f : high > -low ? high : -low;
    float scale = radius * (2 / (highest_code(type) - lowest_code(type)));
    scale = scale > 0x1p-80f ? scale : 0x1p-80f;
    uint32_t word = (LOAD(uint32_t, &scale) + 256) & 0xFFFFFF00;
    if (type != CODE_INT8) return word;
    float zero = (-128.0f - low / LOAD(float, &word) + ROUNDER) - ROUNDER;
    return word | (uint8_t)(int)zero;
}

/* `x` is finite and within the type's range. */
INLINE EightBytes to_codes(Floats x, CodeType type) {
    if (type == CODE_INT8) return CONVERT((Words)(x + ROUNDER), EightBytes);
    int dropped_bits = type == CODE_E5M2 ? 21 : 20, bias = type == CODE_E5M2 ? 15 : type == CODE_E4M3 ? 7 : 8;
    float smallest_normal = 2.0f / (1 << bias);
    Floats magnitude = absolute(x);
    Words bits = (Words)magnitude;
    Words tie_to_even = (1u << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1);
    Words normal = (bits + tie_to_even - ((uint32_t)(127 - bias) << 23)) >> dropped_bits;
    Floats subnormal = magnitude * ((1 << (23 - dropped_bits)) / smallest_normal) + ROUNDER;
    Words code = (Words)choose(magnitude < smallest_normal, subnormal, (Floats)normal);
    Words sign = (Words)x >> 24 & 0x80;
    if (type == CODE_E4M3_FNUZ) sign &= (Words)((code & 0x7F) != 0); /* Its -0 would be NaN. */
    return CONVERT(code | sign, EightBytes);
}

static void append_token(const Plane *plane, bool is_value, const char *states, Element element, int64_t head,
                         int64_t tile_index, int slot) {
    float row[MAX_WIDTH], scale, zero;
    uint8_t codes[MAX_WIDTH];
    const CodeType type = plane->type;
    const int width = plane->padded_width;
    load_padded_row(row, states, element, plane);
    if (plane->token_scales) {
        uint32_t word = fit_token_scale(row, width, type), scale_bits = word & 0xFFFFFF00;
        plane->token_scales[tile_index * TILE + slot] = word;
        scale = LOAD(float, &scale_bits), zero = (int8_t)word, element = ELEMENT_F32;
    } else {
        scale = plane->head_scales[2 * head], zero = plane->head_scales[2 * head + 1];
    }
    for (int i = 0; i < width; i += LANES) {
        Floats x = round_to(element, round_to(element, LOAD(Floats, row + i) / scale) + zero);
        STORE(codes + i, to_codes(clamp(choose(x == x, x, splat(0)), lowest_code(type), highest_code(type)), type));
    }
    for (int i = plane->width; i < width; i++) codes[i] = 0;
    uint8_t *tile = codes_of(plane, tile_index);
    if (is_value) for (int i = 0; i < width; i++) tile[i * TILE + slot] = codes[i];
    else memcpy(tile + slot * width, codes, width);
}

/* [width, TILE] to [TILE, width]. Four perfect shuffles transpose 16 x 16 bytes, and compilers vectorise them. */
static void transpose_tile(uint8_t *restrict rows, const uint8_t *restrict tile, int width) {
    enum { HALF = TILE * TILE / 2 };
    for (int column = 0; column < width; column += TILE) {
        uint8_t a[2 * HALF], b[2 * HALF];
        const uint8_t *square = tile + column * TILE;
        for (int i = 0; i < HALF; i++) a[2 * i] = square[i], a[2 * i + 1] = square[HALF + i];
        for (int i = 0; i < HALF; i++) b[2 * i] = a[i], b[2 * i + 1] = a[HALF + i];
        for (int i = 0; i < HALF; i++) a[2 * i] = b[i], a[2 * i + 1] = b[HALF + i];
        for (int i = 0; i < HALF; i++) b[2 * i] = a[i], b[2 * i + 1] = a[HALF + i];
        for (int slot = 0; slot < TILE; slot++) memcpy(rows + slot * width + column, b + slot * TILE, TILE);
    }
}

INLINE void dequantize_row(char *target, Element element, const uint8_t *codes, const Plane *plane, float scale,
                           float zero) {
    const float largest = element == ELEMENT_F16 ? 65504.0f : element == ELEMENT_BF16 ? 0x1.FEp127f : 0x1.FFFFFEp127f;
    const int width = plane->width;
    const CodeType type = plane->type;
    const bool is_dynamic = plane->token_scales != NULL;
    for (int i = 0; i < width; i += TILE) {
        Floats halves[2];
        load_sixteen_codes(halves, codes + i, type);
        for (int upper = 0, at = i; upper < 2 && at < width; upper++, at += LANES) {
            Floats x = halves[upper] - zero;
            x = is_dynamic ? clamp(x * scale, -largest, largest) : round_to(element, x) * scale;
            store_some(target + at * element_size(element), element, x, width - at);
        }
    }
}

static void dequantize_tile(const Place *place, bool is_value, const Array *history, int64_t sequence, int64_t head,
                            int64_t first, int64_t tile_index, Range live) {
    const Plane *plane = is_value ? &place->values : &place->keys;
    uint8_t transposed[TILE * MAX_WIDTH];
    float scales[TILE], zeros[TILE];
    const uint8_t *rows = transposed;
    if (tile_index >= 0) {
        load_tile_scales(scales, zeros, plane, head, tile_index);
        if (is_value) transpose_tile(transposed, codes_of(plane, tile_index), plane->padded_width);
        else rows = codes_of(plane, tile_index);
    }
    for (int slot = 0; slot < TILE; slot++) {
        int64_t position = first + slot, column = position - place->origin;
        if (column < 0 || column >= place->columns) continue;
        char *target = row_of(history, sequence, head, column);
        const uint8_t *codes = rows + slot * plane->padded_width;
        if (tile_index < 0 || position < live.start || position >= live.stop)
            memset(target, 0, (size_t)plane->width * element_size(history->element));
        else if (history->element == ELEMENT_F32) dequantize_row(target, ELEMENT_F32, codes, plane, scales[slot], zeros[slot]);
        else if (history->element == ELEMENT_F16) dequantize_row(target, ELEMENT_F16, codes, plane, scales[slot], zeros[slot]);
        else dequantize_row(target, ELEMENT_BF16, codes, plane, scales[slot], zeros[slot]);
    }
}

/* One task is one tile of one head, so a token is written and read back by the same thread. */
static void transfer(const Place *place, const Array new_states[2], const Array history[2]) {
    const int64_t steps = new_states[0].data ? new_states[0].shape[2] : 0;
    const bool dequantizes = history[0].data != NULL;
    const int64_t tiles = ((dequantizes ? place->columns : steps) + 2 * TILE - 2) / TILE;
    const int64_t tasks = place->batch * place->heads * tiles;
    const bool is_parallel = tasks >= 2 * TILES_PER_THREAD;
    (void)is_parallel;

#pragma omp parallel for num_threads(place->threads) if (is_parallel) schedule(static)
    for (int64_t task = 0; task < tasks; task++) {
        const int64_t sequence = task / tiles / place->heads, head = task / tiles % place->heads;
        const Range live = live_range(place, sequence);
        const int64_t first_new = end_of(place, sequence) - steps;
        const int64_t tile = (dequantizes ? place->origin : max64(first_new, 0)) / TILE + task % tiles;
        const int64_t first = tile * TILE, index = find_tile(place, sequence, head, tile);
        for (int is_value = 0; is_value < 2; is_value++) {
            const Array *states = &new_states[is_value];
            int64_t position = max64(first, max64(first_new, live.start));
            for (; index >= 0 && position < min64(first + TILE, live.stop); position++)
                append_token(is_value ? &place->values : &place->keys, is_value,
                             row_of(states, sequence, head, position - first_new), states->element, head, index,
                             (int)(position - first));
            if (dequantizes) dequantize_tile(place, is_value, &history[is_value], sequence, head, first, index, live);
        }
    }
}

static void scatter(const Place *place, const int64_t *slots, const Array states[2]) {
    const int64_t tokens = states[0].shape[1], page_tokens = place->tiles_per_page * TILE;

#pragma omp parallel for num_threads(place->threads) if (tokens * place->heads >= 2 * TILES_PER_THREAD * TILE) schedule(static)
    for (int64_t token = 0; token < tokens; token++) {
        const int64_t slot = slots[token];
        if (slot < 0 || slot >= place->pages * page_tokens) continue;
        for (int64_t head = 0; head < place->heads; head++) {
            const int64_t index = (slot / page_tokens * place->heads + head) * place->tiles_per_page + slot % page_tokens / TILE;
            for (int is_value = 0; is_value < 2; is_value++)
                append_token(is_value ? &place->values : &place->keys, is_value, row_of(&states[is_value], 0, token, head),
                             states[is_value].element, head, index, (int)(slot % TILE));
        }
    }
}

#endif
