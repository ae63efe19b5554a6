/* Quantize and append, and dequantize. The arithmetic is that of `formats.py`, step by step. */
#ifndef HQC_TRANSFER_H
#define HQC_TRANSFER_H

#include "rotation.h"

enum { TILES_PER_THREAD = 16 }; /* Less work than this does not pay for waking a thread. */
static const float INT4_SPAN = 0.9375f;

INLINE float highest_code(CodeType type) {
    static const float codes[] = {
        [CODE_INT8] = 127, [CODE_E4M3] = 448, [CODE_E5M2] = 57344, [CODE_E4M3_FNUZ] = 224, [CODE_INT4] = 7};
    return codes[type];
}
INLINE float lowest_code(CodeType type) { return -highest_code(type) - is_integer(type); }

/* A row's least and greatest value, with zero between them. Both are NaN if the row is not finite. */
typedef struct {
    float low, high;
} Extremes;

INLINE Extremes extremes_of(const float *row, int width) {
    Floats lows = splat(0), highs = splat(0), poison = splat(0);
    for (int i = 0; i < width; i += LANES) {
        Floats x = LOAD(Floats, row + i);
        lows = lesser(x, lows), highs = greater(x, highs), poison += x * 0.0f;
    }
    return lane_sum(poison) != 0 ? (Extremes){NAN, NAN} : (Extremes){-lane_max(-lows), lane_max(highs)};
}

INLINE float radius_of(Extremes range) { return range.high * 0.5f - range.low * 0.5f; }

/* A row's scale and zero point, packed into one word. */
INLINE uint32_t fit_token_scale(Extremes range, CodeType type) {
    if (range.low != range.low) return 0x7FC00000;
    if (type == CODE_INT4) range.low *= INT4_SPAN, range.high *= INT4_SPAN;
    float radius = is_integer(type) ? radius_of(range) : range.high > -range.low ? range.high : -range.low;
    float scale = radius * (2 / (highest_code(type) - lowest_code(type)));
    scale = scale > 0x1p-80f ? scale : 0x1p-80f;
    uint32_t word = (LOAD(uint32_t, &scale) + 256) & 0xFFFFFF00;
    if (!is_integer(type)) return word;
    float zero = ((lowest_code(type) - range.low / LOAD(float, &word)) / zero_unit(type) + ROUNDER) - ROUNDER;
    return word | (uint8_t)(int)zero;
}

/* Rotates `row`, centres it if that narrows it, and returns its scale word. */
INLINE uint32_t prepare_token(float *row, const Plane *plane, const Overlay *overlay, bool is_value) {
    const int width = plane->padded_width;
    rotate(row, plane, 1.0f / plane->rotation);
    const Extremes range = extremes_of(row, width);
    if (overlay->rows[0]) {
        float centred[MAX_WIDTH];
        for (int i = 0; i < width; i += LANES)
            STORE(centred + i, LOAD(Floats, row + i) - load_overlay(overlay, is_value, CENTRE_ROW, i));
        const Extremes narrower = extremes_of(centred, width);
        if (radius_of(narrower) < radius_of(range)) {
            memcpy(row, centred, width * sizeof(float));
            return fit_token_scale(narrower, plane->type) | CENTRED_BIT;
        }
    }
    return fit_token_scale(range, plane->type);
}

/* `x` is finite and within the type's range. */
INLINE EightBytes to_codes(Floats x, CodeType type) {
    if (is_integer(type)) return CONVERT((Words)(x + ROUNDER), EightBytes);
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

/* The scale that goes with the int4 codes which `scale` gave to the finite `row`. */
static float stretched_scale(const float *row, int width, float scale, float zero) {
    Ints squares = {0}, products = {0};
    for (int i = 0; i < width; i += LANES) {
        const Floats x = LOAD(Floats, row + i) / scale + zero;
        const Ints exact = CONVERT(round_to_even((x - zero) * 64.0f), Ints);
        squares += exact * exact;
        products += exact * CONVERT((round_to_even(clamp(x, -8, 7)) - zero) * 64.0f, Ints);
    }
    int64_t square = 0, product = 0;
    for (int lane = 0; lane < LANES; lane++) square += squares[lane], product += products[lane];
    const float ratio = (float)max64(square, 1) / (float)max64(product, 1);
    const float stretched = scale * (ratio < 0.5f ? 0.5f : ratio > 2 ? 2 : ratio);
    const uint32_t bits = LOAD(uint32_t, &stretched) & 0xFFFFFF00;
    return LOAD(float, &bits);
}

/* Where a token goes: its codes, and its rows in the overlay as a first and as a recent token, or -1. */
typedef struct {
    int64_t head, tile_index;
    int slot, exact_rows[2];
} Target;

static void append_token(const Plane *plane, bool is_value, const char *states, Element element, const Overlay *overlay,
                         Target target) {
    float row[MAX_WIDTH], scale, stored_scale = 0, zero;
    uint8_t codes[MAX_WIDTH];
    const CodeType type = plane->type;
    const int width = plane->padded_width, bytes = plane->row_bytes;
    const float lowest = lowest_code(type), highest = highest_code(type);
    load_padded_row(row, states, element, plane);
    if (plane->token_scales) {
        uint32_t word = prepare_token(row, plane, overlay, is_value), scale_bits = word & 0x7FFFFF00;
        scale = LOAD(float, &scale_bits), zero = (int8_t)word * zero_unit(type), element = ELEMENT_F32;
        stored_scale = type == CODE_INT4 && scale == scale ? stretched_scale(row, width, scale, zero) : scale;
        plane->token_scales[target.tile_index * TILE + target.slot] =
            (word ^ scale_bits) | LOAD(uint32_t, &stored_scale);
    } else {
        scale = plane->head_scales[2 * target.head], zero = plane->head_scales[2 * target.head + 1];
    }
    for (int i = 0; i < width; i += LANES) {
        Floats x = round_to(element, round_to(element, LOAD(Floats, row + i) / scale) + zero);
        x = choose(x == x, x, splat(0));
        STORE(codes + i, to_codes(clamp(x, lowest, highest), type));
    }
    for (int i = plane->width; i < width; i++) codes[i] = 0;
    for (int kind = 0; kind < 2; kind++) {
        if (target.exact_rows[kind] < 0) continue;
        uint16_t *exact = overlay->rows[is_value] + target.exact_rows[kind] * overlay->row_stride;
        for (int i = 0; i < width; i += LANES) {
            const Floats x = LOAD(Floats, row + i) / stored_scale + zero;
            STORE(exact + i, to_half(choose(x == x, x, splat(0))));
        }
        for (int i = plane->width; i < width; i++) exact[i] = 0;
    }
    if (type == CODE_INT4)
        for (int i = 0; i < bytes; i++) codes[i] = (codes[2 * i] & 15) | codes[2 * i + 1] << 4;
    uint8_t *tile = codes_of(plane, target.tile_index);
    if (is_value)
        for (int i = 0; i < bytes; i++) tile[i * TILE + target.slot] = codes[i];
    else memcpy(tile + target.slot * bytes, codes, bytes);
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

/* `exact` is the token's row in the overlay, or -1. */
INLINE void dequantize_row(char *target, Element element, const uint8_t *codes, const Plane *plane, float scale,
                           float zero, const Overlay *overlay, bool is_value, int exact) {
    const float largest = element == ELEMENT_F16 ? 65504.0f : element == ELEMENT_BF16 ? 0x1.FEp127f : 0x1.FFFFFEp127f;
    const int width = plane->padded_width;
    const bool is_dynamic = plane->token_scales != NULL, is_centred = overlay->rows[0] && signbit(scale);
    float row[MAX_WIDTH];
    uint8_t unpacked[MAX_WIDTH];
    if (plane->type == CODE_INT4) {
        for (int i = 0; i < width / 2; i++)
            unpacked[2 * i] = (int8_t)(codes[i] << 4) >> 4, unpacked[2 * i + 1] = (int8_t)codes[i] >> 4;
        codes = unpacked;
    }
    for (int i = 0; i < width; i += TILE) {
        Floats halves[2];
        load_sixteen_codes(halves, codes + i, plane->type);
        for (int upper = 0, at = i; upper < 2; upper++, at += LANES) {
            Floats x = (exact < 0 ? halves[upper] : load_overlay(overlay, is_value, exact, at)) - zero;
            x = (is_dynamic ? x : round_to(element, x)) * fabsf(scale);
            STORE(row + at, is_centred ? x + load_overlay(overlay, is_value, CENTRE_ROW, at) : x);
        }
    }
    unrotate(row, plane);
    for (int i = 0; i < plane->width; i += LANES) {
        const Floats x = LOAD(Floats, row + i);
        store_some(target + i * element_size(element), element, is_dynamic ? clamp(x, -largest, largest) : x,
                   plane->width - i);
    }
}

static void dequantize_tile(const Place *place, bool is_value, const Array *history, int64_t sequence, int64_t head,
                            int64_t first, int64_t tile_index, Range live, const Overlay *overlay) {
    const Plane *plane = is_value ? &place->values : &place->keys;
    uint8_t transposed[TILE * MAX_WIDTH];
    float scales[TILE], zeros[TILE];
    const uint8_t *rows = transposed;
    if (tile_index >= 0) {
        load_tile_scales(scales, zeros, plane, head, tile_index);
        if (is_value) transpose_tile(transposed, codes_of(plane, tile_index), plane->row_bytes);
        else rows = codes_of(plane, tile_index);
    }
    for (int slot = 0; slot < TILE; slot++) {
        int64_t position = first + slot, column = position - place->origin;
        if (column < 0 || column >= place->columns) continue;
        char *target = row_of(history, sequence, head, column);
        if (tile_index < 0 || position < live.start || position >= live.stop) {
            memset(target, 0, (size_t)plane->width * element_size(history->element));
            continue;
        }
#define FOR_ELEMENT(ELEMENT) \
    if (history->element == ELEMENT) \
        dequantize_row(target, ELEMENT, rows + slot * plane->row_bytes, plane, scales[slot], zeros[slot], overlay, \
                       is_value, exact_row(overlay, position));
        FOR_ELEMENT(ELEMENT_F32)
        FOR_ELEMENT(ELEMENT_F16)
        FOR_ELEMENT(ELEMENT_BF16)
#undef FOR_ELEMENT
    }
}

/* New tokens push the oldest recent ones out, and replace any that a crop left behind. */
static void move_marks(const Place *place, int64_t steps) {
    for (int64_t i = 0; i < place->batch * place->heads; i++) {
        const int64_t end = end_of(place, i / place->heads);
        const Range live = live_range(place, i / place->heads);
        int32_t *recent_from = &place->marks[2 * i + 1];
        if (end > live.start && end == live.stop)
            *recent_from = (int32_t)max64(min64(*recent_from, end - steps), end - RECENT_TOKENS);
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
    if (place->marks && steps) move_marks(place, steps);

#pragma omp parallel for num_threads(place->threads) if (is_parallel) schedule(static)
    for (int64_t task = 0; task < tasks; task++) {
        const int64_t sequence = task / tiles / place->heads, head = task / tiles % place->heads;
        const Range live = live_range(place, sequence);
        const Overlay overlay = overlay_of(place, sequence, head);
        const int64_t end = end_of(place, sequence), first_new = end - steps;
        const int64_t tile = (dequantizes ? place->origin : max64(first_new, 0)) / TILE + task % tiles;
        const int64_t first = tile * TILE, index = find_tile(place, sequence, head, tile);
        for (int is_value = 0; is_value < 2; is_value++) {
            const Array *states = &new_states[is_value];
            int64_t position = max64(first, max64(first_new, live.start));
            for (; index >= 0 && position < min64(first + TILE, live.stop); position++) {
                const int recent = place->marks && position >= end - RECENT_TOKENS ? recent_row(position) : -1;
                append_token(is_value ? &place->values : &place->keys, is_value,
                             row_of(states, sequence, head, position - first_new), states->element, &overlay,
                             (Target){head, index, (int)(position - first), {first_row(&overlay, position), recent}});
            }
            if (dequantizes)
                dequantize_tile(place, is_value, &history[is_value], sequence, head, first, index, live, &overlay);
        }
    }
}

static void scatter(const Place *place, const int64_t *slots, const Array states[2]) {
    const int64_t tokens = states[0].shape[1], page_tokens = place->tiles_per_page * TILE;

#pragma omp parallel for num_threads(place->threads) if (tokens * place->heads >= 2 * TILES_PER_THREAD * TILE) \
    schedule(static)
    for (int64_t token = 0; token < tokens; token++) {
        const int64_t slot = slots[token];
        if (slot < 0 || slot >= place->pages * page_tokens) continue;
        for (int64_t head = 0; head < place->heads; head++) {
            const int64_t index =
                (slot / page_tokens * place->heads + head) * place->tiles_per_page + slot % page_tokens / TILE;
            for (int is_value = 0; is_value < 2; is_value++)
                append_token(is_value ? &place->values : &place->keys, is_value,
                             row_of(&states[is_value], 0, token, head), states[is_value].element, &(Overlay){0},
                             (Target){head, index, (int)(slot % TILE), {-1, -1}});
        }
    }
}

#endif
