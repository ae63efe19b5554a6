/* One query row's running softmax: from its products with a chunk's keys to the weights of that chunk's values.
 * Scores are in powers of two. */
#ifndef HQC_SOFTMAX_H
#define HQC_SOFTMAX_H

#include "chunks.h"

static const float LOG2_E = 1.4426950409f;

typedef struct {
    float max, sum;
    /* Not yet divided by `sum`. What came from codes is apart, in the panel's order of channels. */
    float *output, *coded_output;
    float *query; /* Rotated and scaled. */
    void *coded_query;
    float query_unit, query_sum; /* Of `coded_query`. */
    Range visible;               /* What a causal window leaves. */
    const char *mask;
    /* For the current chunk's values. */
    void *weights;
    float weight_unit, zero_term;
} Row;

/* What to add to a row's scores for a chunk: NULL for nothing, else `bias` or the chunk's `dead`. */
static const float *bias_of(float *bias, bool *sees_any, const Row *row, const Chunk *chunk, Element mask_element,
                            int64_t origin) {
    const Range first = chunk->runs[0].positions, second = chunk->runs[1].positions;
    const int64_t seen = size_of(overlap(first, row->visible)) + size_of(overlap(second, row->visible));
    *sees_any = seen > 0;
    if (!seen || (!row->mask && seen == size_of(first) + size_of(second))) return chunk->has_dead ? chunk->dead : NULL;
    if (seen < chunk->count)
        for (int i = 0; i < chunk->count; i += LANES) STORE(bias + i, splat(-INFINITY));
    for (const Run *run = chunk->runs; run < chunk->runs + 2; run++) {
        const Range part = overlap(run->positions, row->visible);
        if (!size_of(part)) continue;
        float *target = bias + run->at + (part.start - run->positions.start);
        if (!row->mask) memset(target, 0, size_of(part) * sizeof(float));
        else load_row(target, row->mask + (part.start - origin) * element_size(mask_element), mask_element,
                      (int)size_of(part));
    }
    Ints is_seen = {0}, is_biased = {0};
    for (int i = 0; i < chunk->count; i += LANES) {
        const Floats dead = LOAD(Floats, chunk->dead + i), x = choose(dead < 0.0f, dead, LOAD(Floats, bias + i) * LOG2_E);
        STORE(bias + i, x);
        is_seen |= x != -INFINITY, is_biased |= x != 0.0f;
    }
    *sees_any = any(is_seen);
    return any(is_biased) ? bias : NULL;
}

INLINE Floats soft_cap(Floats scores, float cap) {
    const Floats x = scores * (1 / cap), decay = exp2_nonpositive(absolute(x) * (-2 * LOG2_E)), square = x * x;
    /* Near zero, `1 - decay` would lose the digits that `cap` then magnifies. */
    Floats series = multiply_add(square, splat(-17.0f / 315), splat(2.0f / 15));
    series = multiply_add(multiply_add(series, square, splat(-1.0f / 3)), square, splat(1));
    const Floats far = (Floats)((Ints)((1.0f - decay) / (1.0f + decay) * cap) ^ ((Ints)x & INT32_MIN));
    return choose(absolute(x) < 0.25f, scores * series, far);
}

INLINE float dot(const float *a, const float *b, int width) {
    Floats sums[2] = {{0}};
    for (int i = 0; i < width; i += 2 * LANES)
        UNROLL for (int v = 0; v < 2; v++)
            sums[v] = multiply_add(LOAD(Floats, a + i + v * LANES), LOAD(Floats, b + i + v * LANES), sums[v]);
    return lane_sum(sums[0] + sums[1]);
}

INLINE void add_scaled(float *restrict target, const float *row, float factor, int width) {
    for (int i = 0; i < width; i += LANES)
        STORE(target + i, multiply_add(LOAD(Floats, row + i), splat(factor), LOAD(Floats, target + i)));
}

INLINE void scale_row(float *row, float factor, int width) {
    for (int i = 0; i < width; i += LANES) STORE(row + i, LOAD(Floats, row + i) * factor);
}

/* Turns products into scores, in place, and raises the row's maximum to theirs. */
INLINE void finish_scores(float *restrict scores, Row *row, const Chunk *chunk, const Layout *layout, const float *bias,
                          float softcap) {
    const ChunkSide *keys = &chunk->sides[KEYS];
    const int width = layout->sides[KEYS].padded_width;
    const Floats minus_sum = splat(-row->query_sum);
    Floats most[2] = {splat(row->max), splat(row->max)};
    for (int page = 0, at = 0; page < chunk->pages; page++) {
        const Floats centre = splat(chunk->has_centres ? dot(row->query, keys->centres + page * width, width) : 0);
        for (const int stop = chunk->page_stops[page]; at < stop; at += 2 * LANES)
            UNROLL for (int v = 0; v < 2; v++) {
                const int i = at + v * LANES;
                Floats x = multiply_add(LOAD(Floats, keys->zeros + i), minus_sum, LOAD(Floats, scores + i));
                x = multiply_add(x, LOAD(Floats, keys->scales + i), keep(LOAD(Ints, keys->is_centred + i), centre));
                if (softcap != 0) x = soft_cap(x, softcap * LOG2_E);
                if (bias) {
                    const Floats shift = LOAD(Floats, bias + i);
                    x = keep(shift != -INFINITY, x) + shift;
                }
                STORE(scores + i, x);
                most[v] = greater(x, most[v]);
            }
    }
    const float max = lane_max(greater(most[0], most[1]));
    if (max == row->max) return;
    if (row->max != -INFINITY) {
        const float decay = exp2_nonpositive(splat(row->max - max))[0];
        scale_row(row->output, decay, layout->sides[VALUES].padded_width);
        scale_row(row->coded_output, decay, layout->sides[VALUES].padded_width);
        row->sum *= decay;
    }
    row->max = max;
}

/* Turns scores into probabilities times the values' scales, in place, and returns the largest. Adds the centres. */
INLINE float weigh_scores(float *restrict scores, Row *row, const Chunk *chunk, int width) {
    const ChunkSide *values = &chunk->sides[VALUES];
    const float base = row->max == -INFINITY ? 0 : row->max;
    Floats sum = splat(0), largest = splat(0);
    for (int page = 0, i = 0; page < chunk->pages; page++) {
        Floats centred = splat(0);
        for (const int stop = chunk->page_stops[page]; i < stop; i += LANES) {
            const Floats probability = exp2_nonpositive(LOAD(Floats, scores + i) - base);
            /* A hidden token's scale may be NaN. */
            const Floats weight = keep(probability != 0.0f, probability * LOAD(Floats, values->scales + i));
            STORE(scores + i, weight);
            sum += probability, largest = greater(weight, largest);
            centred += keep(LOAD(Ints, values->is_centred + i), probability);
        }
        const float share = lane_sum(centred);
        if (chunk->has_centres && share != 0) add_scaled(row->output, values->centres + page * width, share, width);
    }
    row->sum += lane_sum(sum);
    return lane_max(largest);
}

/* Stores `numbers` as weights of `unit`, and returns the sum of their products with `zeros`, as they were rounded.
 * A NaN does not survive as an integer, but it does in that sum. */
INLINE float store_row_as(const Products kind, void *restrict weights, const float *numbers, const float *zeros,
                          int count, float unit) {
    const float inverse = 1 / unit;
    Floats sums[2] = {{0}};
    for (int i = 0; i < count; i += 2 * LANES) {
        Floats x[] = {LOAD(Floats, numbers + i) * inverse, LOAD(Floats, numbers + i + LANES) * inverse};
        store_weights(kind, weights, i, x);
        UNROLL for (int v = 0; v < 2; v++)
            sums[v] = multiply_add(x[v], zeros ? LOAD(Floats, zeros + i + v * LANES) : splat(1), sums[v]);
    }
    return lane_sum(sums[0] + sums[1]) * unit;
}

/* Sets `coded_query` from `query`. */
static void round_query(Row *row, Products kind, const Side *keys) {
    const int width = keys->padded_width;
    float ordered[MAX_WIDTH];
#define REORDER(BITS) \
    if (keys->bits == BITS) \
        for (int at = 0; at < width; at += 16) \
            UNROLL for (int i = 0; i < 16; i++) ordered[at + i] = row->query[at + channel_at(i, 4, fields_of(BITS))];
    FOR_EACH_BIT_WIDTH(REORDER)
#undef REORDER
    Floats largest = splat(0);
    for (int i = 0; i < width; i += LANES) largest = greater(absolute(LOAD(Floats, row->query + i)), largest);
    row->query_unit = weight_unit(kind, lane_max(largest));
    row->query_sum = store_row_as(kind, row->coded_query, ordered, NULL, width, row->query_unit);
}

static void weigh_rows(float scores[][CHUNK], Row *rows, int count, const float *const *biases, const Chunk *chunk,
                       const Layout *layout, float softcap, Products kind) {
    /* Each stage ends in a sum or a maximum that the next one waits for, so the rows take turns. */
    for (int r = 0; r < count; r++) {
        if (softcap == 0 && !biases[r]) finish_scores(scores[r], &rows[r], chunk, layout, NULL, 0);
        else finish_scores(scores[r], &rows[r], chunk, layout, biases[r], softcap);
    }
    for (int r = 0; r < count; r++)
        rows[r].weight_unit =
            weight_unit(kind, weigh_scores(scores[r], &rows[r], chunk, layout->sides[VALUES].padded_width));
#define STORE_ROWS(KIND) \
    for (int r = 0; kind == KIND && r < count; r++) \
        rows[r].zero_term = store_row_as(KIND, rows[r].weights, scores[r], chunk->sides[VALUES].zeros, chunk->count, \
                                         rows[r].weight_unit);
    FOR_EACH_KIND(STORE_ROWS)
#undef STORE_ROWS
}

#endif
