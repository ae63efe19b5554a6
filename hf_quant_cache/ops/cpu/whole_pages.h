/* The softmax of a few rows over a chunk of whole pages, as in most decode steps.
 *
 * Such a step is bound by memory only if little is done beside its products. So this does what `weigh_rows` does in
 * three passes, which take the scales and centres straight from the pages.
 */
#ifndef HQC_WHOLE_PAGES_H
#define HQC_WHOLE_PAGES_H

#include "softmax.h"

/* The first pass takes this many beats for a vector of each row, the second twice as many, and the third as many. */
INLINE int pass_beats(int rows) { return (rows * LANES + 15) / 16; }
INLINE int page_softmax_beats(int rows) { return 4 * pass_beats(rows) * WHOLE_PAGE / LANES; }

/* Any base near the greatest score will do, and raising it costs more than a chunk's exponentials. */
static const float MAX_SLACK = 6;

/* Each row's product with the keys' centre. */
INLINE Floats score_centre(const int count, const Row *rows, const uint8_t *record, const Side *keys) {
    Floats sums[MAX_ROWS] = {{0}};
    for (ptrdiff_t channel = 0; channel < keys->padded_width; channel += LANES) {
        const Floats centre = CONVERT(load_bytes(record + keys->centre_at + channel), Floats);
        FOR_UNROLLED (int r = 0; r < count; r++)
            sums[r] = multiply_add(centre, LOAD(Floats, rows[r].queries[KEYS].floats + channel), sums[r]);
    }
    return reduce_rows(SUM, sums) * LOAD(float, record + keys->centre_scale_at);
}

/* Turns products with the keys into scores, and says whether any is far above its row's maximum. */
INLINE bool finish_page_scores(const int count, Team *restrict team, const Chunk *chunk, const Head *head,
                               Upcoming *upcoming) {
    const Layout *layout = &head->context->layout;
    const Side *keys = &layout->sides[KEYS];
    const Row *rows = team->rows;
    Floats most[MAX_ROWS], minus_sums[MAX_ROWS], centre_scores[CHUNK / WHOLE_PAGE];
    FOR_UNROLLED (int r = 0; r < count; r++)
        most[r] = splat(-INFINITY), minus_sums[r] = splat(-rows[r].queries[KEYS].sum);
    for (int page = 0; page < chunk->pages; page++)
        centre_scores[page] = layout->centre_size ? score_centre(count, rows, chunk->records[page], keys) : splat(0);
    for (int page = 0; page < chunk->pages; page++) {
        const ScaleSource source = scale_source(chunk->records[page], head, keys);
        for (int i = 0; i < WHOLE_PAGE; i += LANES) {
            const TokenScales tokens = load_token_scales(source, i);
            fetch(upcoming, pass_beats(count));
            FOR_UNROLLED (int r = 0; r < count; r++) {
                float *scores = team->scores[r] + page * WHOLE_PAGE + i;
                Floats x = multiply_add(tokens.zeros, minus_sums[r], LOAD(Floats, scores));
                x = multiply_add(x, tokens.scales, keep(tokens.is_centred, splat(centre_scores[page][r])));
                STORE(scores, x);
                most[r] = greater(x, most[r]);
            }
        }
    }
    Ints is_above = {0};
    FOR_UNROLLED (int r = 0; r < count; r++) is_above |= most[r] > rows[r].max + MAX_SLACK;
    return any(is_above);
}

/* Where its order of channels is easily had, `coded_output` takes the centre too, so `output` stays out of the cache.
 */
INLINE void add_centre(const int count, const Row *rows, const uint8_t *record, const Side *values, Floats shares) {
    const uint8_t *codes = record + values->centre_at;
    const int fields = fields_of(values->bits);
    float *outputs[MAX_ROWS];
    if (!any(shares != 0.0f)) return;
    FOR_UNROLLED (int r = 0; r < count; r++) outputs[r] = fields <= 2 ? rows[r].coded_output : rows[r].output;
    shares *= LOAD(float, record + values->centre_scale_at);
    for (ptrdiff_t channel = 0, width = values->padded_width; channel < width; channel += STRIP) {
        Ints centre[2];
        if (fields == 2) {
            const Ints pairs = load_shorts(codes + channel);
            centre[0] = (Ints)((Words)pairs << 24) >> 24, centre[1] = pairs >> 8;
        } else {
            centre[0] = load_bytes(codes + channel), centre[1] = load_bytes(codes + channel + LANES);
        }
        FOR_UNROLLED (int r = 0; r < count; r++)
            FOR_UNROLLED (int v = 0; v < 2; v++) {
                float *output = outputs[r] + channel + v * LANES;
                STORE(output, multiply_add(CONVERT(centre[v], Floats), splat(shares[r]), LOAD(Floats, output)));
            }
    }
}

/* Turns scores into probabilities times the values' scales, and returns a unit for each row's products. */
INLINE Floats weigh_page_values(const int count, Team *restrict team, const Chunk *chunk, const Head *head,
                                Products kind, const bool may_hide, Upcoming *upcoming) {
    const Layout *layout = &head->context->layout;
    const Side *values = &layout->sides[VALUES];
    Row *rows = team->rows;
    float bases[MAX_ROWS];
    Floats sums[MAX_ROWS] = {{0}}, largest[MAX_ROWS] = {{0}}, totals[MAX_ROWS] = {{0}}, shares[CHUNK / WHOLE_PAGE];
    FOR_UNROLLED (int r = 0; r < count; r++) bases[r] = rows[r].max == -INFINITY ? 0 : rows[r].max;
    for (int page = 0; page < chunk->pages; page++) {
        const ScaleSource source = scale_source(chunk->records[page], head, values);
        Floats centred[MAX_ROWS] = {{0}};
        for (int i = 0; i < WHOLE_PAGE; i += LANES) {
            const TokenScales tokens = load_token_scales(source, i);
            Floats x[MAX_ROWS];
            Ints is_too_small[MAX_ROWS];
            fetch(upcoming, 2 * pass_beats(count));
            FOR_UNROLLED (int r = 0; r < count; r++) {
                x[r] = LOAD(Floats, team->scores[r] + page * WHOLE_PAGE + i) - bases[r];
                if (may_hide) is_too_small[r] = x[r] < LEAST_EXPONENT;
                else x[r] = greater(splat(LEAST_EXPONENT), x[r]);
            }
            exp2_in_range(x, count);
            FOR_UNROLLED (int r = 0; r < count; r++) {
                Floats weight = x[r] * tokens.scales; /* A hidden token's scale may be NaN. */
                if (may_hide) x[r] = keep(~is_too_small[r], x[r]), weight = keep(~is_too_small[r], weight);
                STORE(team->scores[r] + page * WHOLE_PAGE + i, weight);
                sums[r] += x[r], centred[r] += keep(tokens.is_centred, x[r]);
                largest[r] = larger_magnitude(weight, largest[r]);
                if (HAS_NARROW_BYTE_SUMS) totals[r] += weight;
            }
        }
        shares[page] = reduce_rows(SUM, centred);
    }
    FOR_UNROLLED (int r = 0; r < count; r++) totals[r] = narrow_totals(totals[r]);
    const Floats units = weight_units(kind, values->bits, chunk->count, reduce_rows(LARGEST_MAGNITUDE, largest),
                                      reduce_rows(MAXIMUM, totals));
    const Floats sum_of = reduce_rows(SUM, sums);
    FOR_UNROLLED (int r = 0; r < count; r++) rows[r].sum += sum_of[r];
    for (int page = 0; layout->centre_size && page < chunk->pages; page++)
        add_centre(count, rows, chunk->records[page], values, shares[page]);
    return units;
}

INLINE void store_page_weights(const Products kind, const int count, Team *restrict team, const Chunk *chunk,
                               const Head *head, Floats units, Upcoming *upcoming) {
    const Floats inverses = 1 / units;
    Row *rows = team->rows;
    void *weights[MAX_ROWS];
    Floats zero_terms[MAX_ROWS] = {{0}};
    FOR_UNROLLED (int r = 0; r < count; r++) weights[r] = rows[r].weights;
    for (int page = 0; page < chunk->pages; page++) {
        const ScaleSource source = scale_source(chunk->records[page], head, &head->context->layout.sides[VALUES]);
        for (int i = 0, at = page * WHOLE_PAGE; i < WHOLE_PAGE; i += 2 * LANES, at += 2 * LANES) {
            const Floats zeros[] = {load_token_scales(source, i).zeros, load_token_scales(source, i + LANES).zeros};
            fetch(upcoming, 2 * pass_beats(count));
            FOR_UNROLLED (int r = 0; r < count; r++) {
                Floats x[2];
                FOR_UNROLLED (int v = 0; v < 2; v++)
                    x[v] = LOAD(Floats, team->scores[r] + at + v * LANES) * inverses[r];
                store_weights(kind, weights[r], at, x);
                FOR_UNROLLED (int v = 0; v < 2; v++) zero_terms[r] = multiply_add(x[v], zeros[v], zero_terms[r]);
            }
        }
    }
    const Floats zero_term_of = reduce_rows(SUM, zero_terms) * units;
    FOR_UNROLLED (int r = 0; r < count; r++) rows[r].weight_unit = units[r], rows[r].zero_term = zero_term_of[r];
}

INLINE void weigh_page_rows(const int count, Team *team, const Chunk *chunk, const Head *head, float softcap,
                            Products kind) {
    Upcoming upcoming = team->upcoming;
    if (finish_page_scores(count, team, chunk, head, &upcoming) || softcap != 0 || team->is_biased) {
        const Floats most = adjust_scores(team, chunk->count, softcap);
        for (int r = 0; r < count; r++)
            if (most[r] > team->rows[r].max)
                raise_max(&team->rows[r], most[r], head->context->layout.sides[VALUES].padded_width);
    }
    const Floats units = team->is_biased ? weigh_page_values(count, team, chunk, head, kind, true, &upcoming)
                                         : weigh_page_values(count, team, chunk, head, kind, false, &upcoming);
#define STORE_ROWS(KIND) \
    if (kind == KIND && KIND != FLOAT_PRODUCTS && KIND != DIFFERENCE_PRODUCTS) \
        store_page_weights(KIND, count, team, chunk, head, units, &upcoming);
    FOR_EACH_KIND(STORE_ROWS)
#undef STORE_ROWS
    team->upcoming = upcoming;
}

/* From the team's products with the pages' keys to its rows' `weights`. */
static void weigh_pages(Team *team, const Chunk *chunk, const Head *head, float softcap, Products kind) {
#define WEIGH(COUNT) \
    if (team->count == COUNT) return weigh_page_rows(COUNT, team, chunk, head, softcap, kind);
    FOR_EACH_ROW_COUNT(WEIGH)
#undef WEIGH
}

#endif
