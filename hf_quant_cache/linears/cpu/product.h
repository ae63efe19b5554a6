/* Rows times an FP8 weight, which is read once and in order. Each sum has one accumulator, whatever tile it falls in,
 * so a row's answer depends neither on the other rows nor on the number of threads. */
#ifndef HQC_LINEAR_PRODUCT_H
#define HQC_LINEAR_PRODUCT_H

#include "operands.h"

/* A tile's sums and its channels' codes fill the registers. A single row takes enough channels that no sum waits for
 * its own last addition, and no more, since memory is then the limit. */
#if defined(HQC_AVX512)
enum { TILE_ROWS = 6, TILE_CHANNELS = 4, LONE_ROW_CHANNELS = PARTS };
#elif defined(__aarch64__)
enum { TILE_ROWS = 4, TILE_CHANNELS = 4, LONE_ROW_CHANNELS = 8 };
#else
enum { TILE_ROWS = 4, TILE_CHANNELS = 2, LONE_ROW_CHANNELS = 4 };
#endif
enum { PREFETCH_BYTES = 8192 }; /* Ahead of all of a tile's channels together. */
enum { MOST_CHANNELS = 8, TASK_CHANNELS = 384, THREADED_PRODUCTS = 1 << 16 };
enum { TASK_BYTES = 1 << 18 }; /* Of codes that stay in the core's cache while tiles of rows take turns. */

typedef struct {
    const Rows *input, *bias, *output;
    const Weight *weight;
    Rounding rounding;
    uint32_t shared;
    Floats *operands;  /* Each tile of rows as `[vectors of codes, PARTS, its rows]`. */
    float *row_scales; /* `[rows]`. */
    float *floats;     /* `[threads, padded(width)]`. */
    int64_t task_channels;
} Product;

INLINE int64_t parts_in_row(int64_t width) { return padded(width) / VECTOR * PARTS; }

/* Rows are dealt evenly among as few tiles as will do. This is where one of them starts. */
INLINE int64_t tile_count(int64_t rows) { return (rows + TILE_ROWS - 1) / TILE_ROWS; }
INLINE int64_t first_row(int64_t tile, int64_t rows) { return tile * rows / tile_count(rows); }

static void prepare_tile(void *argument, int64_t tile, int thread) {
    const Product *product = argument;
    const Rows *input = product->input;
    const int64_t first = first_row(tile, input->count), rows = first_row(tile + 1, input->count) - first;
    float *row = product->floats + thread * padded(input->width);
    for (int64_t r = 0; r < rows; r++) {
        product->row_scales[first + r] = load_rounded(row, input, first + r, product->rounding, product->shared);
        Floats parts[PARTS], *target = product->operands + first * parts_in_row(input->width) + r;
        for (int64_t i = 0; i < input->width; i += VECTOR) {
            arrange(parts, (const Floats *)(row + i));
            FOR_UNROLLED (int part = 0; part < PARTS; part++, target += rows) *target = parts[part];
        }
    }
}

/* Adds the products of one vector of codes from each channel. */
INLINE void add_vector(Floats sums[][MOST_CHANNELS], const uint8_t *const *codes, int64_t at, const Floats *x,
                       const int rows, const int channels) {
    FOR_UNROLLED (int part = 0; part < PARTS; part++) {
        Floats weights[MOST_CHANNELS][PARTS];
        FOR_UNROLLED (int c = 0; c < channels; c++) decode(weights[c], LOAD(Bytes, codes[c] + at));
        FOR_UNROLLED (int r = 0; r < rows; r++)
            FOR_UNROLLED (int c = 0; c < channels; c++)
                sums[r][c] = add_products(sums[r][c], x[part * rows + r], weights[c][part]);
    }
}

/* Sums `[rows, channels]` for the channels `first + c * apart`. Those past `last` repeat it. */
INLINE void multiply_tile(float *out, const Weight *weight, int64_t first, int apart, int64_t last, const Floats *x,
                          const int rows, const int channels) {
    const int64_t width = weight->width, span = weight->groups > 1 ? GROUP_WIDTH : width;
    const uint8_t *codes[MOST_CHANNELS];
    const float *scales[MOST_CHANNELS];
    FOR_UNROLLED (int c = 0; c < channels; c++) {
        const int64_t channel = min64(first + c * apart, last);
        codes[c] = weight->codes + channel * width, scales[c] = weight->scales + channel * weight->groups;
    }
    Floats sums[TILE_ROWS][MOST_CHANNELS], totals[TILE_ROWS][MOST_CHANNELS];
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int c = 0; c < channels; c++) totals[r][c] = splat(0);
    for (int64_t group = 0, i = 0; group < weight->groups; group++) {
        FOR_UNROLLED (int r = 0; r < rows; r++)
            FOR_UNROLLED (int c = 0; c < channels; c++) sums[r][c] = splat(0);
        const int64_t end = min64(i + span, width);
        for (; i + VECTOR <= end; i += VECTOR, x += PARTS * rows) {
            FOR_UNROLLED (int c = 0; c < channels; c++)
                __builtin_prefetch((const void *)((uintptr_t)codes[c] + i + PREFETCH_BYTES / channels));
            add_vector(sums, codes, i, x, rows, channels);
        }
        if (i < end) {
            uint8_t rest[MOST_CHANNELS][VECTOR];
            const uint8_t *rests[MOST_CHANNELS];
            FOR_UNROLLED (int c = 0; c < channels; c++) {
                for (int j = 0; j < VECTOR; j++) rest[c][j] = i + j < end ? codes[c][i + j] : 0;
                rests[c] = rest[c];
            }
            add_vector(sums, rests, 0, x, rows, channels);
        }
        FOR_UNROLLED (int r = 0; r < rows; r++)
            FOR_UNROLLED (int c = 0; c < channels; c++)
                totals[r][c] = multiply_add(sums[r][c], splat(scales[c][group]), totals[r][c]);
    }
    for (int r = 0; r < rows; r++)
        FOR_UNROLLED (int c = 0; c < channels; c++) out[r * TASK_CHANNELS + c * apart] = lane_sum(totals[r][c]);
}

/* Each of a tile's channels walks a long run of its own: memory delivers several streams faster than one, and the
 * processor's prefetcher follows each. */
INLINE void multiply_runs(float *out, const Weight *weight, int64_t first, int count, const Floats *x, const int rows) {
    const int channels = rows == 1 ? LONE_ROW_CHANNELS : TILE_CHANNELS, run = (count + channels - 1) / channels;
    for (int at = 0; at < run; at++)
        multiply_tile(out + at, weight, first + at, run, first + count - 1, x, rows, channels);
}

static void multiply_channels(void *argument, int64_t index, int thread) {
    const Product *product = argument;
    const Weight *weight = product->weight;
    const Rows *bias = product->bias, *output = product->output;
    const int64_t first = index * product->task_channels;
    const int count = (int)min64(product->task_channels, weight->channels - first);
    float sums[TILE_ROWS * TASK_CHANNELS] = {0}, added[TASK_CHANNELS];
    if (bias->count) load_row(added, bias->data + first * element_size(bias->element), bias->element, count);
    for (int64_t tile = 0, row = 0; tile < tile_count(output->count); tile++) {
        const int64_t rows = first_row(tile + 1, output->count) - row;
        const Floats *x = product->operands + row * parts_in_row(weight->width);
#define WITH(size) \
    if (size <= TILE_ROWS && rows == size) multiply_runs(sums, weight, first, count, x, size <= TILE_ROWS ? size : 1);
        WITH(1)
        WITH(2)
        WITH(3)
        WITH(4) WITH(5) WITH(6)
#undef WITH
            for (float *sum = sums; sum < sums + rows * TASK_CHANNELS; sum += TASK_CHANNELS, row++) {
            const float scale = product->row_scales[row] * weight->unit;
            for (int c = 0; c < count; c++) sum[c] = bias->count ? sum[c] * scale + added[c] : sum[c] * scale;
            char *target = output->data + row * output->byte_stride + first * element_size(output->element);
            store_row(target, sum, output->element, count);
        }
    }
}

static bool multiply(const Rows *input, Rounding rounding, const Weight *weight, const Rows *bias, const Rows *output,
                     int threads) {
    const int64_t rows = input->count, operands = rows * parts_in_row(input->width);
    if (!rows) return true;
    if (rows * weight->channels * weight->width < THREADED_PRODUCTS) threads = 1;
    const int64_t floats = threads * padded(input->width);
    void *memory = malloc(CACHE_LINE + (size_t)operands * VECTOR + (size_t)(floats + rows) * sizeof(float));
    if (!memory) return false;
    Product product = {input, bias, output, weight, rounding, .operands = first_line_of(memory)};
    product.floats = (float *)(product.operands + operands), product.row_scales = product.floats + floats;
    product.shared = shared_magnitude(product.floats, input, rounding);
    parallel_for(threads, tile_count(rows), prepare_tile, &product);

    /* Several tasks for each thread, so that none waits long for the last. */
    int64_t channels = min64(weight->channels / (8 * threads) + 1, TASK_CHANNELS);
    if (rows > TILE_ROWS) channels = min64(channels, TASK_BYTES / weight->width + 1);
    product.task_channels = round_up(channels, rows == 1 ? LONE_ROW_CHANNELS : TILE_CHANNELS);
    parallel_for(threads, (weight->channels - 1) / product.task_channels + 1, multiply_channels, &product);
    free(memory);
    return true;
}

#endif
