/* Split decode attention over the codes.
 *
 * A task is one split of one KV head's context, for all the query rows that share the head. It walks chunks that
 * stay in the core's cache and keeps a running softmax. Splits depend on the length alone, so results do not change
 * with the number of threads.
 */
#ifndef HQC_ATTEND_H
#define HQC_ATTEND_H

#include <stdlib.h>

#include "products.h"
#include "rotation.h"

enum { CHUNK = 256, CHUNK_TILES = CHUNK / TILE, MIN_SPLIT_CHUNKS = 2, TASKS_PER_THREAD = 6 };
static const float LOG2_E = 1.4426950409f;

/* A row's running softmax. Scores are in powers of two. */
typedef struct {
    float max, sum;
    float output[]; /* [padded value width], not yet divided by `sum`. */
} Partial;

typedef struct {
    Weights weights[MAX_ROWS];
    float rows[MAX_ROWS][MAX_WIDTH]; /* The same as floats, for exact tokens. */
    float sums[MAX_ROWS];            /* Of each row, for the keys' zero points. */
    float centre_scores[MAX_ROWS];
} Queries;

typedef struct {
    int64_t first; /* Position of token 0. */
    int tiles;
    Range live; /* Tokens of this chunk. */
    const uint8_t *keys[CHUNK_TILES], *values[CHUNK_TILES];
    float key_scales[CHUNK], key_zeros[CHUNK], value_scales[CHUNK], value_zeros[CHUNK];
    float dead[CHUNK];                        /* 0, or minus infinity for a token that is not live. */
    uint8_t edge_values[2][TILE * MAX_WIDTH]; /* The first and last tile, without bytes that may read as NaN. */
    Overlay overlay;
    int exact_count, exact_tokens[CENTRE_ROW], exact_rows[CENTRE_ROW];
} Chunk;

static const uint8_t EMPTY_TILE[TILE * MAX_WIDTH];

INLINE const uint8_t *tile_or_empty(const Plane *plane, int64_t index) {
    return index < 0 ? EMPTY_TILE : codes_of(plane, index);
}

static void list_exact_tokens(Chunk *chunk) {
    const Overlay *overlay = &chunk->overlay;
    const Range ranges[] = {{overlay->first, min64(overlay->first + FIRST_TOKENS, overlay->recent_from)},
                            {overlay->recent_from, INT64_MAX}};
    chunk->exact_count = 0;
    for (int kind = 0; kind < 2; kind++) {
        const int64_t stop = min64(ranges[kind].stop, chunk->first + chunk->live.stop);
        int64_t position = max64(ranges[kind].start, chunk->first + chunk->live.start);
        for (; position < stop && chunk->exact_count < CENTRE_ROW; position++) {
            chunk->exact_tokens[chunk->exact_count] = (int)(position - chunk->first);
            chunk->exact_rows[chunk->exact_count++] = exact_row(overlay, position);
        }
    }
}

INLINE float key_row_product(const float *query, const Overlay *overlay, int row, int width) {
    Floats sum = splat(0);
    for (int i = 0; i < width; i += LANES)
        sum = multiply_add(LOAD(Floats, query + i), load_overlay(overlay, false, row, i), sum);
    return lane_sum(sum);
}

INLINE void add_value_row(float *output, float weight, const Overlay *overlay, int row, int width) {
    for (int i = 0; i < width; i += LANES)
        STORE(output + i, multiply_add(load_overlay(overlay, true, row, i), splat(weight), LOAD(Floats, output + i)));
}

static void open_chunk(Chunk *chunk, const Place *place, int64_t sequence, int64_t head, int64_t first, Range live) {
    chunk->first = first;
    chunk->live = (Range){max64(live.start - first, 0), min64(live.stop - first, CHUNK)};
    chunk->tiles = (int)(chunk->live.stop + TILE - 1) / TILE;
    memset(chunk->dead, 0, sizeof chunk->dead);
    list_exact_tokens(chunk);
    for (int t = 0; t < chunk->tiles; t++) {
        const int at = t * TILE;
        const int64_t index = find_tile(place, sequence, head, first / TILE + t);
        chunk->keys[t] = tile_or_empty(&place->keys, index), chunk->values[t] = tile_or_empty(&place->values, index);
        if (index >= 0) {
            load_tile_scales(chunk->key_scales + at, chunk->key_zeros + at, &place->keys, head, index);
            load_tile_scales(chunk->value_scales + at, chunk->value_zeros + at, &place->values, head, index);
            if (at >= chunk->live.start && at + TILE <= chunk->live.stop) continue;
        }
        uint8_t keep[TILE];
        for (int i = at; i < at + TILE; i++) {
            keep[i - at] = index >= 0 && i >= chunk->live.start && i < chunk->live.stop ? 0xFF : 0;
            if (keep[i - at]) continue;
            chunk->dead[i] = -INFINITY;
            chunk->key_scales[i] = chunk->key_zeros[i] = chunk->value_scales[i] = chunk->value_zeros[i] = 0;
        }
        if (index < 0 || place->values.type != CODE_E5M2) continue; /* The other types always read as finite. */
        uint8_t *clean = chunk->edge_values[t > 0];
        for (int i = 0; i < TILE * place->values.padded_width; i++) clean[i] = chunk->values[t][i] & keep[i % TILE];
        chunk->values[t] = clean;
    }
}

INLINE Floats soft_cap(Floats scores, float cap) {
    Floats x = scores * (1 / cap), decay = exp2_nonpositive(absolute(x) * (-2 * LOG2_E)), square = x * x;
    /* Near zero, `1 - decay` would lose the digits that `cap` then magnifies. */
    Floats series = multiply_add(square, splat(-17.0f / 315), splat(2.0f / 15));
    series = multiply_add(multiply_add(series, square, splat(-1.0f / 3)), square, splat(1));
    Floats far = (Floats)((Ints)((1.0f - decay) / (1.0f + decay) * cap) | ((Ints)x & INT32_MIN));
    return choose(absolute(x) < 0.25f, scores * series, far);
}

/* Turns one row's key products into the weights of its value product, and moves its softmax along.
 * Returns what the values' zero points take from every channel. */
static float weigh_row(float *row, Weights *weights, Partial *partial, const Chunk *chunk, const Place *place,
                       const Attention *attention, const Queries *queries, int r, const char *mask) {
    const int count = chunk->tiles * TILE;
    const float query_unit = queries->weights[r].unit, query_sum = queries->sums[r];
    const Ints centre_score = (Ints)splat(queries->centre_scores[r]);
    const float softcap = attention->softcap;
    float masked[CHUNK];
    const float *bias = chunk->dead;
    if (mask) {
        const Element element = attention->mask.element;
        const int64_t column = chunk->first + chunk->live.start - place->origin;
        memset(masked, 0, sizeof masked);
        load_row(masked + chunk->live.start, mask + column * element_size(element), element,
                 (int)(chunk->live.stop - chunk->live.start));
        for (int i = 0; i < count; i += LANES) {
            Floats dead = LOAD(Floats, chunk->dead + i);
            STORE(masked + i, choose(dead < 0.0f, dead, LOAD(Floats, masked + i) * LOG2_E));
        }
        bias = masked;
    }

    for (int e = 0; e < chunk->exact_count; e++)
        row[chunk->exact_tokens[e]] =
            key_row_product(queries->rows[r], &chunk->overlay, chunk->exact_rows[e], place->keys.padded_width) /
            query_unit;
    Floats most = splat(partial->max);
    for (int i = 0; i < count; i += LANES) {
        Floats shift = LOAD(Floats, bias + i), zero_term = LOAD(Floats, chunk->key_zeros + i) * -query_sum;
        Floats score = multiply_add(LOAD(Floats, row + i), splat(query_unit), zero_term);
        const Floats scale = LOAD(Floats, chunk->key_scales + i);
        score = multiply_add(score, absolute(scale), (Floats)(centre_score & (Ints)scale >> 31));
        if (softcap != 0) score = soft_cap(score, softcap);
        score = choose(shift == -INFINITY, shift, multiply_add(score, splat(LOG2_E), shift));
        STORE(row + i, score);
        most = greater(score, most);
    }
    const float max = lane_max(most), base = max == -INFINITY ? 0 : max;
    if (max > partial->max) {
        const float decay = exp2f(partial->max - base);
        for (int i = 0; i < place->values.padded_width; i++) partial->output[i] *= decay;
        partial->sum *= decay, partial->max = max;
    }

    /* Exact tokens leave the product. They tend to weigh most, so the others then round more finely too. */
    float exact_zero_term = 0, exact_sum = 0, centre_weight = 0;
    for (int e = 0; e < chunk->exact_count; e++) {
        const int token = chunk->exact_tokens[e];
        const float probability = exp2_nonpositive(splat(row[token] - base))[0], scale = chunk->value_scales[token];
        row[token] = -INFINITY;
        if (probability == 0) continue; /* A masked token's scale may be NaN. */
        const float weight = probability * fabsf(scale);
        add_value_row(partial->output, weight, &chunk->overlay, chunk->exact_rows[e], place->values.padded_width);
        exact_sum += probability, exact_zero_term += weight * chunk->value_zeros[token];
        centre_weight += signbit(scale) ? probability : 0;
    }

    Floats sum = splat(0), centred_sum = splat(0), largest = splat(0), zero_term = splat(0);
    for (int i = 0; i < count; i += LANES) {
        const Floats probability = exp2_nonpositive(LOAD(Floats, row + i) - base);
        const Floats scale = LOAD(Floats, chunk->value_scales + i);
        const Floats weight = (Floats)((Ints)(probability * absolute(scale)) & (probability != 0.0f));
        STORE(row + i, weight);
        sum += probability, largest = greater(weight, largest);
        centred_sum += (Floats)((Ints)probability & (Ints)scale >> 31);
    }
    partial->sum += lane_sum(sum) + exact_sum;
    if (chunk->overlay.rows[0])
        add_value_row(partial->output, centre_weight + lane_sum(centred_sum), &chunk->overlay, CENTRE_ROW,
                      place->values.padded_width);
    set_weights(weights, row, count, lane_max(largest), place->values.type);
    /* A NaN weight does not survive as an integer, but it does here. */
    for (int i = 0; i < count; i += LANES)
        zero_term = multiply_add(LOAD(Floats, row + i), LOAD(Floats, chunk->value_zeros + i), zero_term);
    return lane_sum(zero_term) + exact_zero_term;
}

/* Query row `r` of a KV head is step `r % steps` of the `r / steps`-th query head in its group. */
typedef struct {
    const Place *place;
    const Attention *attention;
    int64_t group, steps, rows, splits;
    size_t partial_size;
    char *partials; /* [batch, KV heads, splits, rows] */
} Job;

INLINE Partial *partial_of(const Job *job, int64_t task, int64_t row) {
    return (Partial *)(job->partials + (task * job->rows + row) * job->partial_size);
}

INLINE const char *query_row_of(const Job *job, const Array *array, int64_t sequence, int64_t head, int64_t row) {
    return array->data ? row_of(array, sequence, head * job->group + row / job->steps, row % job->steps) : NULL;
}

/* What turns the plane's static scale into the one that the caller gave for this query head. */
INLINE float rescaling(const float *given, const Plane *plane, int64_t head, int64_t query_head) {
    return given ? given[query_head] / plane->head_scales[2 * head] : 1.0f;
}

static void load_queries(Queries *blocks, const Job *job, int64_t sequence, int64_t head, const Overlay *overlay) {
    const Plane *keys = &job->place->keys;
    const Array *query = &job->attention->query;
    for (int64_t r = 0; r < job->rows; r++) {
        Queries *block = &blocks[r / MAX_ROWS];
        float *row = block->rows[r % MAX_ROWS];
        Floats largest = splat(0), sum = splat(0);
        const int64_t query_head = head * job->group + r / job->steps;
        const float scale = job->attention->scale * rescaling(job->attention->qk_scales, keys, head, query_head);
        load_padded_row(row, query_row_of(job, query, sequence, head, r), query->element, keys);
        rotate(row, keys, 1);
        for (int i = 0; i < keys->padded_width; i += LANES) {
            STORE(row + i, LOAD(Floats, row + i) * scale);
            largest = greater(absolute(LOAD(Floats, row + i)), largest);
        }
        block->centre_scores[r % MAX_ROWS] =
            overlay->rows[0] ? key_row_product(row, overlay, CENTRE_ROW, keys->padded_width) : 0;
        set_weights(&block->weights[r % MAX_ROWS], row, keys->padded_width, lane_max(largest), keys->type);
        if (keys->type == CODE_INT4) order_by_nibble(&block->weights[r % MAX_ROWS], keys->padded_width);
        for (int i = 0; i < keys->padded_width; i += LANES) sum += LOAD(Floats, row + i);
        block->sums[r % MAX_ROWS] = lane_sum(sum);
    }
}

static void score_chunk(float scores[MAX_ROWS][CHUNK], const Chunk *chunk, const Place *place, const Queries *queries,
                        int rows) {
    const int width = place->keys.row_bytes, value_pieces = place->values.row_bytes / TILE;
    for (int t = 0; t < chunk->tiles; t++) {
        const uint8_t *pieces[MAX_WIDTH / TILE], *upcoming[MAX_WIDTH / TILE];
        for (int p = 0; p < width / TILE; p++) {
            pieces[p] = chunk->keys[t] + p * TILE;
            upcoming[p] = chunk->values[t] + (p < value_pieces ? p : 0) * TILE * TILE;
        }
        const Lines tokens = {pieces, width / TILE, TILE, width, false};
        multiply(rows, bit_layout(place->keys.type), scores[0] + t * TILE, CHUNK, queries->weights, tokens, upcoming);
    }
}

static void attend_split(const Job *job, int64_t task, Queries *queries) {
    const Place *place = job->place;
    const int64_t sequence = task / job->splits / place->heads, head = task / job->splits % place->heads;
    const int width = place->values.padded_width;
    for (int64_t r = 0; r < job->rows; r++) {
        memset(partial_of(job, task, r), 0, job->partial_size);
        partial_of(job, task, r)->max = -INFINITY;
    }

    const Range live = live_range(place, sequence);
    const int64_t base = live.start / TILE * TILE, chunks = (live.stop - base + CHUNK - 1) / CHUNK;
    const int64_t length = max64((chunks + job->splits - 1) / job->splits, MIN_SPLIT_CHUNKS) * CHUNK;
    const int64_t start = base + task % job->splits * length, stop = min64(start + length, live.stop);
    if (start >= stop || live.start >= live.stop) return;
    Chunk chunk;
    chunk.overlay = overlay_of(place, sequence, head);
    load_queries(queries, job, sequence, head, &chunk.overlay);
    for (int64_t first = start; first < stop; first += CHUNK) {
        open_chunk(&chunk, place, sequence, head, first, live);
        const uint8_t *next_keys[CHUNK_TILES];
        for (int t = 0; t < chunk.tiles; t++) {
            const int64_t next = find_tile(place, sequence, head, (first + CHUNK) / TILE + t);
            next_keys[t] = tile_or_empty(&place->keys, next);
            if (next >= 0 && place->keys.token_scales) prefetch(place->keys.token_scales + next * TILE);
            if (next >= 0 && place->values.token_scales) prefetch(place->values.token_scales + next * TILE);
        }
        for (int64_t row = 0; row < job->rows; row += MAX_ROWS) {
            const int rows = (int)min64(job->rows - row, MAX_ROWS);
            const Queries *block = &queries[row / MAX_ROWS];
            float scores[MAX_ROWS][CHUNK], zero_terms[MAX_ROWS], channels[MAX_ROWS][MAX_WIDTH];
            Weights weights[MAX_ROWS];
            score_chunk(scores, &chunk, place, block, rows);
            for (int r = 0; r < rows; r++)
                zero_terms[r] =
                    weigh_row(scores[r], &weights[r], partial_of(job, task, row + r), &chunk, place, job->attention,
                              block, r, query_row_of(job, &job->attention->mask, sequence, head, row + r));
            const Lines lines = {chunk.values, chunk.tiles, width, TILE, true};
            multiply(rows, bit_layout(place->values.type), channels[0], MAX_WIDTH, weights, lines, next_keys);
            for (int r = 0; r < rows; r++) {
                float *output = partial_of(job, task, row + r)->output;
                for (int i = 0; i < width; i++) output[i] += channels[r][i] * weights[r].unit - zero_terms[r];
            }
        }
    }
}

static void merge_row(const Job *job, int64_t sequence_and_head, int64_t row) {
    const Place *place = job->place;
    const Array *output = &job->attention->output;
    const int64_t first_task = sequence_and_head * job->splits;
    const int64_t query_head = sequence_and_head % place->heads * job->group + row / job->steps;
    const float sink = job->attention->sinks ? job->attention->sinks[query_head] * LOG2_E : -INFINITY;
    float max = sink, merged[MAX_WIDTH] = {0};
    for (int64_t s = 0; s < job->splits; s++) max = fmaxf(max, partial_of(job, first_task + s, row)->max);
    if (max == -INFINITY) max = 0;
    float sum = exp2f(sink - max);
    for (int64_t s = 0; s < job->splits; s++) {
        const Partial *partial = partial_of(job, first_task + s, row);
        const float share = exp2f(partial->max - max);
        sum += share * partial->sum;
        for (int i = 0; i < place->values.padded_width; i++) merged[i] += share * partial->output[i];
    }
    unrotate(merged, &place->values);
    const float scale = rescaling(job->attention->v_scales, &place->values, query_head / job->group, query_head);
    char *target = row_of(output, sequence_and_head / place->heads, row % job->steps, query_head);
    for (int i = 0; i < place->values.width; i += LANES)
        store_some(target + i * element_size(output->element), output->element,
                   LOAD(Floats, merged + i) / (sum == 0 ? 1 : sum) * scale, place->values.width - i);
}

static bool attend(const Place *place, const Attention *attention) {
    int64_t longest = 0;
    for (int64_t sequence = 0; sequence < place->batch; sequence++)
        longest = max64(longest, live_range(place, sequence).stop - live_range(place, sequence).start);
    Job job = {place, attention, .group = attention->query.shape[1] / place->heads, .steps = attention->query.shape[2]};
    job.rows = job.group * job.steps;
    /* Enough splits to keep the threads even, and no more: nothing has prefetched a split's first chunk. */
    const int64_t heads = place->batch * place->heads;
    job.splits =
        min64(longest / (MIN_SPLIT_CHUNKS * CHUNK), (TASKS_PER_THREAD * place->threads - 1) / max64(heads, 1)) + 1;
    job.partial_size = sizeof(Partial) + place->values.padded_width * sizeof(float);
    const int64_t tasks = heads * job.splits;
    if (tasks == 0 || job.rows == 0) return true;
    job.partials = malloc(tasks * job.rows * job.partial_size);
    bool failed = job.partials == NULL;
    if (failed) return false;

#pragma omp parallel num_threads(place->threads) if (tasks > 1 && heads * job.rows * longest > 4096)
    {
        Queries *queries = aligned_alloc(CACHE_LINE, (job.rows + MAX_ROWS - 1) / MAX_ROWS * sizeof(Queries));
#pragma omp for schedule(dynamic) reduction(|| : failed)
        for (int64_t task = 0; task < tasks; task++) {
            if (queries) attend_split(&job, task, queries);
            else failed = true;
        }
#pragma omp for schedule(static) nowait
        for (int64_t i = 0; i < heads * job.rows; i++)
            if (!failed) merge_row(&job, i / job.rows, i % job.rows);
        free(queries);
    }
    free(job.partials);
    return !failed;
}

#endif
