/* Activations to e4m3 values, and weights to and from e4m3 codes. */
#ifndef HQC_LINEAR_ROUNDING_H
#define HQC_LINEAR_ROUNDING_H

#include <stdlib.h>

#include "../../ops/cpu/elements.h"
#include "linear.h"

/* Rows of floats are padded with zeros to whole lines of codes. */
INLINE int64_t padded(int64_t width) { return round_up(width, CACHE_LINE); }

/* A code with its sign in bit 15 and the rest in bits 7 to 13 is a float16 of `1 / unit` its value, subnormals
 * included. The processor converts that. */
enum { HALF_MASK = 0xBF80 };

/* The nearest e4m3 value, ties to even: the sum has no bits below the third after `x`'s first, or below 2^-9. */
INLINE Floats round_to_e4m3(Floats x) {
    const Floats rounder = greater((Floats)((Words)x & 0x7F800000), splat(0x1p-6f)) * 0x1.8p20f;
    return (x + rounder) - rounder;
}

/* Returns the bits of the largest magnitude. They order as integers do, with NaN above all. */
static uint32_t load_floats(float *row, const Rows *rows, int64_t index) {
    load_row(row, rows->data + index * rows->byte_stride, rows->element, (int)rows->width);
    memset(row + rows->width, 0, (size_t)(padded(rows->width) - rows->width) * sizeof(float));
    Words largest = {0};
    for (int64_t i = 0; i < rows->width; i += LANES)
        largest = greater_words(largest, LOAD(Words, row + i) & 0x7FFFFFFF);
    uint32_t bits = 0;
    for (int i = 0; i < LANES; i++) bits = largest[i] > bits ? largest[i] : bits;
    return bits;
}

/* What every row's own largest magnitude is raised to. */
static uint32_t shared_magnitude(float *row, const Rows *rows, Rounding rounding) {
    int64_t largest = 0;
    for (int64_t i = 0; rounding == PER_TENSOR && i < rows->count; i++)
        largest = max64(largest, load_floats(row, rows, i));
    return (uint32_t)largest;
}

/* Fills `row` with the codes' values, and returns their scale. It rounds as `quantize_rows` does. */
static float load_rounded(float *row, const Rows *rows, int64_t index, Rounding rounding, uint32_t shared) {
    const uint32_t largest = (uint32_t)max64(load_floats(row, rows, index), shared);
    if (rounding == UNROUNDED) return 1;
    float scale = LOAD(float, &largest) / 448;
    if (scale < 0x1p-80f) scale = 0x1p-80f;
    for (int64_t i = 0; i < rows->width; i += LANES) STORE(row + i, round_to_e4m3(LOAD(Floats, row + i) / scale));
    return scale;
}

/* Work on rows, each of which passes through its thread's own floats. */
typedef struct {
    const Rows *input, *output;
    const Weight *weight;
    Rounding rounding;
    uint32_t shared;
    float *floats;
} RowWork;

static bool for_each_row(RowWork *work, Task *task, int threads) {
    const Rows *rows = work->output ? work->output : work->input;
    void *memory = malloc(CACHE_LINE + (size_t)(threads * padded(rows->width)) * sizeof(float));
    if (!memory) return false;
    work->floats = first_line_of(memory);
    if (work->input) work->shared = shared_magnitude(work->floats, work->input, work->rounding);
    parallel_for(threads, rows->count, task, work);
    free(memory);
    return true;
}

INLINE void store_floats(const Rows *rows, int64_t index, const float *row) {
    store_row(rows->data + index * rows->byte_stride, row, rows->element, (int)rows->width);
}

static void round_row(void *argument, int64_t index, int thread) {
    const RowWork *work = argument;
    float *row = work->floats + thread * padded(work->input->width);
    const float scale = load_rounded(row, work->input, index, work->rounding, work->shared);
    for (int64_t i = 0; i < work->input->width; i += LANES) STORE(row + i, LOAD(Floats, row + i) * scale);
    store_floats(work->output, index, row);
}

static bool round_rows(const Rows *input, Rounding rounding, const Rows *output, int threads) {
    return for_each_row(&(RowWork){input, output, .rounding = rounding}, round_row, threads);
}

static void widen_channel(void *argument, int64_t index, int thread) {
    const RowWork *work = argument;
    const int64_t width = work->weight->width;
    const uint8_t *codes = work->weight->codes + index * width;
    const float *scales = work->weight->scales + index * work->weight->groups;
    float *row = work->floats + thread * padded(width);
    for (int64_t i = 0; i < width; i += 2 * LANES) {
        uint8_t rest[2 * LANES] = {0};
        const uint8_t *strip = i + 2 * LANES <= width ? codes + i : memcpy(rest, codes + i, (size_t)(width - i));
        const float scale = scales[work->weight->groups > 1 ? i / GROUP_WIDTH : 0] * work->weight->unit;
        const Shorts halves = (Shorts)((UnsignedShorts)widen_bytes(strip) << 7 & HALF_MASK);
        FOR_UNROLLED (int upper = 0; upper < 2; upper++)
            STORE(row + i + upper * LANES, from_half(half_of(halves, upper)) * scale);
    }
    store_floats(work->output, index, row);
}

static bool widen(const Weight *weight, const Rows *output, int threads) {
    return for_each_row(&(RowWork){NULL, output, weight}, widen_channel, threads);
}

static void encode_channel(void *argument, int64_t index, int thread) {
    const RowWork *work = argument;
    const Weight *weight = work->weight;
    float *row = work->floats + thread * padded(weight->width);
    load_floats(row, work->input, index);
    for (int64_t i = 0; i < weight->width; i += 2 * LANES) {
        const float scale = weight->scales[index * weight->groups + (weight->groups > 1 ? i / GROUP_WIDTH : 0)];
        Ints codes[2];
        FOR_UNROLLED (int j = 0; j < 2; j++) {
            Floats x = LOAD(Floats, row + i + j * LANES) / scale;
            x = keep(x == x, x);
            const Halves halves = to_half(round_to_e4m3(lesser(absolute(x), splat(448))) * 0x1p-8f);
            codes[j] = load_shorts(&halves) >> 7 | ((Ints)x >> 31 & -128);
        }
        store_bytes((char *)row + i, codes[0], codes[1]); /* Behind the floats that are still to be read. */
    }
    memcpy((uint8_t *)weight->codes + index * weight->width, row, (size_t)weight->width);
}

static bool encode(const Rows *input, const Weight *weight, int threads) {
    return for_each_row(&(RowWork){input, NULL, weight, UNROUNDED}, encode_channel, threads);
}

#endif
