/* One query row's running softmax: from its products with a chunk's keys to the weights of that chunk's values.
 * Scores are in powers of two. */
#ifndef HQC_SOFTMAX_H
#define HQC_SOFTMAX_H

#include "chunks.h"

static const float LOG2_E = 1.4426950409f;
enum { SOFTMAX_BEATS = LANES / 4 }; /* Of one stage, for a vector of each row. */

/* The part of a query that goes with one side. */
typedef struct {
    float *floats; /* Rotated and scaled. */
    void *coded;
    float unit, sum; /* Of `coded`. */
} Query;

typedef struct {
    float max, sum;
    /* Not yet divided by `sum`. What came from codes is apart, in the panel's order of channels. */
    float *output, *coded_output;
    Query queries[ROLES]; /* The values have none. */
    Range visible;        /* What a causal window leaves. */
    const char *mask;
    /* For the current chunk's values. */
    void *weights;
    float weight_unit, zero_term;
} Row;

INLINE const float *hide_all(float *bias, const Chunk *chunk) {
    for (int i = 0; i < chunk->count; i += LANES) STORE(bias + i, splat(-INFINITY));
    return bias;
}

static void load_chosen_mask(float *bias, const Row *row, const Chunk *chunk, Element mask_element, int64_t origin) {
    char elements[FLOAT_CHUNK * sizeof(float)];
    const int size = element_size(mask_element);
    for (int token = 0; token < chunk->tokens; token++)
        memcpy(elements + token * size, row->mask + (chunk->positions[token] - origin) * size, size);
    load_row(bias, elements, mask_element, chunk->tokens);
}

/* What to add to a row's scores for a chunk: NULL for nothing, else `bias` or the chunk's `dead`. */
static const float *find_bias(float *bias, bool *sees_any, const Row *row, const Chunk *chunk, Element mask_element,
                              int64_t origin) {
    const Range first = chunk->runs[0].positions, second = chunk->runs[1].positions;
    const bool is_chosen = chunk->source == CHOSEN_TOKENS; /* Then the causal window has been applied. */
    const int64_t all = is_chosen ? chunk->tokens : size_of(first) + size_of(second);
    const int64_t seen =
        is_chosen ? all : size_of(overlap(first, row->visible)) + size_of(overlap(second, row->visible));
    *sees_any = seen > 0;
    if (!seen || (!row->mask && seen == all)) return chunk->has_dead ? chunk->dead : NULL;
    if (seen < chunk->count) hide_all(bias, chunk);
    if (is_chosen) load_chosen_mask(bias, row, chunk, mask_element, origin);
    for (const Run *run = chunk->runs; !is_chosen && run < chunk->runs + 2; run++) {
        const Range part = overlap(run->positions, row->visible);
        if (!size_of(part)) continue;
        float *target = bias + run->at + (part.start - run->positions.start);
        if (!row->mask) memset(target, 0, size_of(part) * sizeof(float));
        else
            load_row(target, row->mask + (part.start - origin) * element_size(mask_element), mask_element,
                     (int)size_of(part));
    }
    Ints is_seen = {0}, is_biased = {0};
    for (int i = 0; i < chunk->count; i += LANES) {
        const Floats dead = LOAD(Floats, chunk->dead + i),
                     x = choose(dead < 0.0f, dead, LOAD(Floats, bias + i) * LOG2_E);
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

/* Of floats without a sign. A NaN wins, and so reaches the weights' unit: it would not survive as an integer. */
INLINE Floats larger_magnitude(Floats a, Floats b) { return (Floats)greater_words((Words)a, (Words)b); }

typedef enum { SUM, MAXIMUM, LARGEST_MAGNITUDE } Reduction;

INLINE Floats combine(const Reduction how, Floats a, Floats b) {
    return how == SUM ? a + b : how == MAXIMUM ? greater(a, b) : larger_magnitude(a, b);
}

/* Lane `r` of the result is all the lanes of `x[r]` combined. */
INLINE Floats reduce_rows(const Reduction how, const Floats x[MAX_ROWS]) {
    const Floats a = combine(how, SHUFFLE(x[0], x[1], LOW_WORDS), SHUFFLE(x[0], x[1], HIGH_WORDS));
    const Floats b = combine(how, SHUFFLE(x[2], x[3], LOW_WORDS), SHUFFLE(x[2], x[3], HIGH_WORDS));
    Floats all = combine(how, SHUFFLE(a, b, LOW_PAIRS), SHUFFLE(a, b, HIGH_PAIRS));
    FOR_UNROLLED (int distance = 4; distance < LANES; distance *= 2) all = combine(how, all, across(all, distance));
    return all;
}

INLINE void add_scaled(float *restrict target, const float *row, float factor, int width) {
    for (int i = 0; i < width; i += LANES)
        STORE(target + i, multiply_add(LOAD(Floats, row + i), splat(factor), LOAD(Floats, target + i)));
}

INLINE void scale_row(float *row, float factor, int width) {
    for (int i = 0; i < width; i += LANES) STORE(row + i, LOAD(Floats, row + i) * factor);
}

/* A few rows, and their numbers for one chunk. They go through each stage together, which shares its loads and its
 * sums across lanes. */
typedef struct {
    float scores[MAX_ROWS][CHUNK], rotary_scores[MAX_ROWS][CHUNK], biases[MAX_ROWS][CHUNK];
    const float *bias_of[MAX_ROWS]; /* NULL where there is none. */
    bool is_biased;
    Row *rows;
    int count;
    Upcoming upcoming;
} __attribute__((aligned(CACHE_LINE))) Team;

INLINE float *scores_of(Team *team, int role, int r) { return role == KEYS ? team->scores[r] : team->rotary_scores[r]; }

/* Turns products with a side into scores, and returns each row's greatest. The rotary part's are added to the keys'. */
INLINE Floats finish_scores(const int count, Team *restrict team, const Chunk *chunk, const int role, int width) {
    const ChunkSide *keys = &chunk->sides[role];
    Floats most[MAX_ROWS], minus_sums[MAX_ROWS];
    FOR_UNROLLED (int r = 0; r < MAX_ROWS; r++) most[r] = splat(-INFINITY);
    FOR_UNROLLED (int r = 0; r < count; r++) minus_sums[r] = splat(-team->rows[r].queries[role].sum);
    for (int page = 0, i = 0; page < chunk->pages; page++) {
        Floats centre_scores[MAX_ROWS] = {{0}};
        for (int channel = 0; chunk->has_centres && channel < width; channel += LANES) {
            const Floats centre = LOAD(Floats, keys->centres + page * width + channel);
            FOR_UNROLLED (int r = 0; r < count; r++)
                centre_scores[r] =
                    multiply_add(centre, LOAD(Floats, team->rows[r].queries[role].floats + channel), centre_scores[r]);
        }
        const Floats sums = reduce_rows(SUM, centre_scores);
        for (const int stop = chunk->page_stops[page]; i < stop; i += LANES) {
            const Floats zeros = LOAD(Floats, keys->zeros + i), scales = LOAD(Floats, keys->scales + i);
            fetch(&team->upcoming, SOFTMAX_BEATS);
            const Ints is_centred = LOAD(Ints, keys->is_centred + i);
            FOR_UNROLLED (int r = 0; r < count; r++) {
                Floats x = multiply_add(zeros, minus_sums[r], LOAD(Floats, scores_of(team, role, r) + i));
                x = multiply_add(x, scales, keep(is_centred, splat(sums[r])));
                if (role == ROTARY) x += LOAD(Floats, team->scores[r] + i);
                STORE(team->scores[r] + i, x);
                most[r] = greater(x, most[r]);
            }
        }
    }
    return reduce_rows(MAXIMUM, most);
}

/* Applies the cap and the biases, and returns each row's greatest score. */
static Floats adjust_scores(Team *restrict team, int tokens, float softcap) {
    Floats most[MAX_ROWS];
    for (int r = 0; r < MAX_ROWS; r++) {
        Floats greatest = splat(-INFINITY);
        for (int i = 0; r < team->count && i < tokens; i += LANES) {
            Floats x = LOAD(Floats, team->scores[r] + i);
            if (softcap != 0) x = soft_cap(x, softcap * LOG2_E);
            if (team->bias_of[r]) {
                const Floats bias = LOAD(Floats, team->bias_of[r] + i);
                x = keep(bias != -INFINITY, x) + bias;
            }
            STORE(team->scores[r] + i, x);
            greatest = greater(x, greatest);
        }
        most[r] = greatest;
    }
    return reduce_rows(MAXIMUM, most);
}

static void raise_max(Row *row, float max, int width) {
    if (row->max != -INFINITY) {
        const float decay = exp2_nonpositive(splat(row->max - max))[0];
        scale_row(row->output, decay, width);
        scale_row(row->coded_output, decay, width);
        row->sum *= decay;
    }
    row->max = max;
}

/* Turns a row's scores into probabilities, yet to be summed across lanes. Only a hidden token's must be exactly 0. */
INLINE Floats exponentiate(float *scores, int tokens, float max, const bool may_hide, Upcoming *upcoming) {
    const float base = max == -INFINITY ? 0 : max;
    Floats sum = splat(0);
    for (int i = tokens; i % (4 * LANES); i += LANES) STORE(scores + i, splat(-INFINITY));
    for (int at = 0; at < tokens; at += 4 * LANES) {
        Floats x[4];
        Ints is_too_small[4];
        fetch(upcoming, 2 * SOFTMAX_BEATS);
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            x[i] = LOAD(Floats, scores + at + i * LANES) - base;
            if (may_hide) is_too_small[i] = x[i] < LEAST_EXPONENT;
            else x[i] = greater(splat(LEAST_EXPONENT), x[i]);
        }
        exp2_in_range(x, 4);
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            if (may_hide) x[i] = keep(~is_too_small[i], x[i]);
            STORE(scores + at + i * LANES, x[i]);
        }
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    return sum;
}

/* Adds the values' centres to the outputs, multiplies the probabilities by the values' scales, and returns a unit for
 * each row's products. */
INLINE Floats weigh_values(const int count, Team *restrict team, const Chunk *chunk, const Side *side, Products kind,
                           const bool may_hide) {
    const ChunkSide *values = &chunk->sides[VALUES];
    const int width = side->padded_width;
    Floats sums[MAX_ROWS] = {{0}}, largest[MAX_ROWS] = {{0}};
    for (int page = 0, i = 0; page < chunk->pages; page++) {
        Floats centred[MAX_ROWS] = {{0}};
        for (const int stop = chunk->page_stops[page]; i < stop; i += LANES) {
            const Floats scales = LOAD(Floats, values->scales + i);
            fetch(&team->upcoming, SOFTMAX_BEATS);
            const Ints is_centred = LOAD(Ints, values->is_centred + i);
            FOR_UNROLLED (int r = 0; r < count; r++) {
                const Floats probability = LOAD(Floats, team->scores[r] + i);
                Floats weight = probability * scales;
                if (may_hide) weight = keep(probability != 0.0f, weight); /* A hidden token's scale may be NaN. */
                STORE(team->scores[r] + i, weight);
                sums[r] += weight, centred[r] += keep(is_centred, probability);
                largest[r] = larger_magnitude(weight, largest[r]);
            }
        }
        const Floats shares = reduce_rows(SUM, centred);
        if (!chunk->has_centres || !any(shares != 0.0f)) continue;
        float *outputs[MAX_ROWS];
        FOR_UNROLLED (int r = 0; r < count; r++) outputs[r] = team->rows[r].output;
        const float *centres = values->centres + page * width;
        for (int channel = 0; channel < width; channel += LANES) {
            const Floats centre = LOAD(Floats, centres + channel);
            FOR_UNROLLED (int r = 0; r < count; r++)
                STORE(outputs[r] + channel, multiply_add(centre, splat(shares[r]), LOAD(Floats, outputs[r] + channel)));
        }
    }
    FOR_UNROLLED (int r = 0; r < count; r++) sums[r] = narrow_totals(sums[r]);
    return weight_units(kind, side->bits, CHUNK, reduce_rows(LARGEST_MAGNITUDE, largest), reduce_rows(MAXIMUM, sums));
}

/* Stores `numbers` as weights of `unit`, and returns their products with `zeros` as they were rounded, yet to be
 * summed across lanes. */
INLINE Floats store_row_as(const Products kind, void *restrict weights, const float *numbers, const float *zeros,
                           int count, float unit, Upcoming *upcoming) {
    const float inverse = 1 / unit;
    Floats sums[2] = {{0}};
    for (int i = 0; i < count; i += 2 * LANES) {
        Floats x[] = {LOAD(Floats, numbers + i) * inverse, LOAD(Floats, numbers + i + LANES) * inverse};
        if (upcoming) fetch(upcoming, 1);
        store_weights(kind, weights, i, x);
        FOR_UNROLLED (int v = 0; v < 2; v++)
            sums[v] = multiply_add(x[v], zeros ? LOAD(Floats, zeros + i + v * LANES) : splat(1), sums[v]);
    }
    return (sums[0] + sums[1]) * unit;
}

/* Sets `coded` from `floats`, which have been multiplied by `scale`. */
static void round_query(Query *query, Products kind, const Side *keys, float scale) {
    const int width = keys->padded_width;
    float ordered[MAX_WIDTH];
#define REORDER(BITS) \
    if (keys->bits == BITS && BITS < 8) \
        for (int at = 0; at < width; at += 16) \
            FOR_UNROLLED (int i = 0; i < 16; i++) \
                ordered[at + i] = query->floats[at + channel_at(i, 4, fields_of(BITS))];
    FOR_EACH_BIT_WIDTH(REORDER)
#undef REORDER
    if (keys->bits == 8) memcpy(ordered, query->floats, width * sizeof(float));
    Floats largest = splat(0), positive = splat(0), negative = splat(0);
    for (int i = 0; i < width; i += LANES) {
        const Floats x = LOAD(Floats, ordered + i);
        largest = larger_magnitude(absolute(x), largest);
        positive += greater(x, splat(0)), negative -= lesser(x, splat(0));
    }
    const Floats bounds = reduce_rows(
        LARGEST_MAGNITUDE, (Floats[MAX_ROWS]){largest, greater(narrow_totals(positive), narrow_totals(negative))});
    query->unit = weight_units(kind, keys->bits, width, bounds, splat(bounds[1]))[0];
    if (kind == BFLOAT_PRODUCTS && isnormal(scale)) query->unit = scale; /* A bfloat16 model's query stays exact. */
    query->sum = lane_sum(store_row_as(kind, query->coded, ordered, NULL, width, query->unit, NULL));
}

/* From the team's products with a chunk's keys to its rows' `weights`. */
static void weigh_rows(Team *team, const Chunk *chunk, const Layout *layout, float softcap, Products kind) {
    const Side *values = &layout->sides[VALUES];
    Floats most = {0}, units = {0}, sums[MAX_ROWS] = {{0}}, zero_terms[MAX_ROWS] = {{0}};
#define FINISH(COUNT) \
    if (team->count == COUNT) { \
        most = finish_scores(COUNT, team, chunk, KEYS, layout->sides[KEYS].padded_width); \
        if (layout->roles > ROTARY) \
            most = finish_scores(COUNT, team, chunk, ROTARY, layout->sides[ROTARY].padded_width); \
    }
    FOR_EACH_ROW_COUNT(FINISH)
#undef FINISH
    if (softcap != 0 || team->is_biased) most = adjust_scores(team, chunk->count, softcap);
    for (int r = 0; r < team->count; r++) {
        Row *row = &team->rows[r];
        if (most[r] > row->max) raise_max(row, most[r], values->padded_width);
        if (team->bias_of[r]) sums[r] = exponentiate(team->scores[r], chunk->count, row->max, true, &team->upcoming);
        else sums[r] = exponentiate(team->scores[r], chunk->count, row->max, false, &team->upcoming);
    }
#define WEIGH(COUNT) \
    if (team->count == COUNT) \
        units = team->is_biased ? weigh_values(COUNT, team, chunk, values, kind, true) \
                                : weigh_values(COUNT, team, chunk, values, kind, false);
    FOR_EACH_ROW_COUNT(WEIGH)
#undef WEIGH
#define STORE_ROWS(KIND) \
    for (int r = 0; kind == KIND && r < team->count; r++) { \
        Row *row = &team->rows[r]; \
        row->weight_unit = units[r]; \
        zero_terms[r] = store_row_as(KIND, row->weights, team->scores[r], chunk->sides[VALUES].zeros, chunk->count, \
                                     row->weight_unit, &team->upcoming); \
    }
    FOR_EACH_KIND(STORE_ROWS)
#undef STORE_ROWS
    const Floats sum_of = reduce_rows(SUM, sums), zero_term_of = reduce_rows(SUM, zero_terms);
    for (int r = 0; r < team->count; r++) team->rows[r].sum += sum_of[r], team->rows[r].zero_term = zero_term_of[r];
}

#endif
