/* A few rows times a weight of floats, for the output head. torch reads one at a quarter of the memory's speed. */
#ifndef HQC_LINEAR_UNQUANTIZED_H
#define HQC_LINEAR_UNQUANTIZED_H

#include "rounding.h"

enum { PLAIN_TASK_CHANNELS = 128, PLAIN_CHANNELS = 4, PLAIN_PREFETCH_BYTES = 2048 };

typedef struct {
    const Rows *weight, *output;
    const float *rows; /* `[count, padded(width)]`. */
} PlainProduct;

/* The sums of one row with the channels `first + c * apart`. Those past `last` repeat it. */
INLINE void sum_plain(float *out, const Rows *weight, int64_t first, int apart, int64_t last, const float *x,
                      const Element element) {
    const int size = element_size(element);
    const char *lines[PLAIN_CHANNELS];
    Floats sums[PLAIN_CHANNELS];
    FOR_UNROLLED (int c = 0; c < PLAIN_CHANNELS; c++)
        lines[c] = weight->data + min64(first + c * apart, last) * weight->byte_stride, sums[c] = splat(0);
    int64_t i = 0;
    for (; i + LANES <= weight->width; i += LANES)
        FOR_UNROLLED (int c = 0; c < PLAIN_CHANNELS; c++) {
            __builtin_prefetch((const void *)((uintptr_t)lines[c] + i * size + PLAIN_PREFETCH_BYTES));
            sums[c] = multiply_add(LOAD(Floats, x + i), load_elements(lines[c] + i * size, element), sums[c]);
        }
    FOR_UNROLLED (int c = 0; c < PLAIN_CHANNELS; c++) {
        float rest[LANES] = {0};
        if (i < weight->width) load_row(rest, lines[c] + i * size, element, (int)(weight->width - i));
        out[c * apart] = lane_sum(i < weight->width ? sums[c] + LOAD(Floats, x + i) * LOAD(Floats, rest) : sums[c]);
    }
}

static void multiply_plain_channels(void *argument, int64_t index, int thread) {
    const PlainProduct *product = argument;
    const Rows *weight = product->weight, *output = product->output;
    const int64_t first = index * PLAIN_TASK_CHANNELS;
    const int count = (int)min64(PLAIN_TASK_CHANNELS, weight->count - first), run = (count - 1) / PLAIN_CHANNELS + 1;
    float sums[MOST_PLAIN_ROWS][PLAIN_TASK_CHANNELS] = {{0}};
    for (int at = 0; at < run; at++)
        for (int r = 0; r < output->count; r++) {
            const float *x = product->rows + r * padded(weight->width);
#define SUM(ELEMENT) \
    if (weight->element == ELEMENT) sum_plain(sums[r] + at, weight, first + at, run, first + count - 1, x, ELEMENT);
            FOR_EACH_FLOAT_ELEMENT(SUM)
#undef SUM
        }
    char *target = output->data + first * element_size(output->element);
    for (int r = 0; r < output->count; r++)
        store_row(target + r * output->byte_stride, sums[r], output->element, count);
}

static bool multiply_plain(const Rows *input, const Rows *weight, const Rows *output, int threads) {
    float *rows = malloc((size_t)(input->count * padded(input->width) + 1) * sizeof(float));
    if (!rows) return false;
    for (int64_t r = 0; r < input->count; r++) load_floats(rows + r * padded(input->width), input, r);
    const int64_t tasks = (weight->count + PLAIN_TASK_CHANNELS - 1) / PLAIN_TASK_CHANNELS;
    parallel_for(threads, tasks, multiply_plain_channels, &(PlainProduct){weight, output, rows});
    free(rows);
    return true;
}

#endif
