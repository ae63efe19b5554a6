/* From states to pages, as in `reference/writing.py`. */
#ifndef HQC_WRITE_H
#define HQC_WRITE_H

#include "quantize.h"
#include "rotation.h"

enum { PARALLEL_TOKENS = 128 }; /* Fewer, over all heads, do not pay for waking a thread. */

static void write_token(uint8_t *record, int slot, const char *states, Element element, const Context *context,
                        const Side *side, int64_t head) {
    float row[MAX_WIDTH];
    load_rotated(row, states, element, context, side, head);
    if (side->is_dynamic) store_dynamic_token(record, slot, row, extremes_of(row, side->padded_width), side, NULL);
    else store_static_token(record, slot, row, side, constants_of(context, side, head), element);
}

/* The new token at `position`; the last one ends the sequence. */
INLINE const char *new_token(const Array *states, const Head *head, int64_t position) {
    return row_of(states, head->sequence, head->head, position - (head->length - states->shape[2]));
}

/* `page` is the part of the sequence that the record holds. `rows` has room for all of it. */
static void write_centred_page(uint8_t *record, Range page, const Head *head, const Side *side, const Array *states,
                               float *rows) {
    const Context *context = head->context;
    const int width = side->padded_width;
    const int64_t start = head->length - states->shape[2], oldest = max64(page.start, head->firsts.stop);
    const bool is_fitted = oldest >= start || (oldest >= head->recent_from && oldest > start - RECENT_TOKENS);
    const int from = (int)(max64(is_fitted ? min64(oldest, start) : start, page.start) - page.start);
    const int count = (int)size_of(page);
    Extremes ranges[MAX_CENTRED_PAGE];
    float centre[MAX_WIDTH];
    memset(centre, 0, width * sizeof(float));
    int counted = 0;
    for (int slot = from; slot < count; slot++) {
        const int64_t position = page.start + slot;
        float *row = rows + (slot - from) * width;
        if (position >= start) {
            load_rotated(row, new_token(states, head, position), states->element, context, side, head->head);
        } else {
            const int16_t *exact = recent_row(head, position);
            load_exact(row, exact, side, exact_scale(exact, side));
        }
        ranges[slot] = extremes_of(row, width);
        if (!is_fitted || position < oldest || !(magnitude_of(ranges[slot]) > 0)) continue;
        counted++;
        for (int i = 0; i < width; i += LANES) /* Divided first, so that the sum cannot overflow. */
            STORE(centre + i, LOAD(Floats, centre + i) + LOAD(Floats, row + i) * (1.0f / MAX_CENTRED_PAGE));
    }
    if (is_fitted) {
        const float factor = (float)MAX_CENTRED_PAGE / (float)max64(counted, 1);
        for (int i = 0; i < width; i += LANES) STORE(centre + i, LOAD(Floats, centre + i) * factor);
        store_centre(record, centre, &context->layout, side);
    }
    load_centre(centre, record, &context->layout, side);
    for (int slot = from; slot < count; slot++)
        store_dynamic_token(record, slot, rows + (slot - from) * width, ranges[slot], side,
                            page.start + slot >= oldest ? centre : NULL);
}

static void write_exact_tokens(Range added, const Head *head, const Side *side, const Array *states) {
    for (int is_recent = 0; is_recent < 2; is_recent++) {
        const Range kept = overlap(added, is_recent ? (Range){added.stop - RECENT_TOKENS, added.stop} : head->firsts);
        for (int64_t position = kept.start; position < kept.stop; position++) {
            float row[MAX_WIDTH];
            load_rotated(row, new_token(states, head, position), states->element, head->context, side, head->head);
            store_exact(is_recent ? recent_row(head, position) : first_row(head, position), row, side);
        }
    }
}

/* Writes the `index`-th of the pages that take new tokens. */
static void write_page(const Head *head, int64_t index, const Array states[2], float *rows) {
    const Context *context = head->context;
    const int64_t page_tokens = context->layout.page_tokens;
    const Range added = {max64(head->length - states[KEYS].shape[2], 0), head->length};
    const int64_t number = added.start / page_tokens + index;
    const Range page = {number * page_tokens, min64((number + 1) * page_tokens, added.stop)};
    if (!size_of(overlap(page, added)) || head->length > head->columns.stop) return;
    const bool fits_table = number > (added.stop - 1) / page_tokens - context->entries;
    uint8_t *record = fits_table ? record_of(head, page.start) : NULL;
    for (int is_value = 0; is_value < 2; is_value++) {
        const Side *side = &context->layout.sides[is_value];
        const Array *source = &states[is_value];
        if (record && context->marks) write_centred_page(record, page, head, side, source, rows);
        else if (record)
            for (int64_t position = max64(page.start, added.start); position < page.stop; position++)
                write_token(record, (int)(position - page.start), new_token(source, head, position), source->element,
                            context, side, head->head);
        /* Only the first page reads the exact tokens, so its thread is the one that may replace them. */
        if (context->marks && index == 0) write_exact_tokens(added, head, side, source);
    }
}

typedef struct {
    const Context *context;
    const Array *states;
    int64_t pages; /* Of each head. */
    float *rows;   /* `floats` for each thread. */
    size_t floats;
} Writing;

static void write_page_of_head(void *argument, int64_t task, int thread) {
    const Writing *writing = argument;
    const int64_t pages = writing->pages, heads = writing->context->layout.heads;
    const Head head = head_of(writing->context, task / pages / heads, task / pages % heads);
    write_page(&head, task % pages, writing->states, writing->rows + thread * writing->floats);
}

static bool write_states(const Context *context, const Array states[2]) {
    const Layout *layout = &context->layout;
    const int64_t count = states[KEYS].shape[2], heads = context->batch * layout->heads;
    const int64_t pages = (count + 2 * (int64_t)layout->page_tokens - 2) / layout->page_tokens;
    const int threads = heads * count >= PARALLEL_TOKENS ? context->threads : 1;
    const int64_t width = max64(layout->sides[KEYS].padded_width, layout->sides[VALUES].padded_width);
    const size_t floats = min64(count + RECENT_TOKENS, MAX_CENTRED_PAGE) * width;
    void *memory = malloc(CACHE_LINE + threads * floats * sizeof(float));
    if (!memory) return false;
    Writing writing = {context, states, pages, first_line_of(memory), floats};
    parallel_for(threads, heads * pages, write_page_of_head, &writing);
    free(memory);
    return true;
}

typedef struct {
    const Context *context;
    const int64_t *slots;
    const Array *states;
} Scattering;

/* Neighbouring tokens share the cache lines of a tile, so a thread takes as many as one holds. */
static void scatter_tokens(void *argument, int64_t task, int thread) {
    const Scattering *scattering = argument;
    const Context *context = scattering->context;
    const Layout *layout = &context->layout;
    const Array *states = scattering->states;
    const int64_t head = task % layout->heads, first = task / layout->heads * TILE;
    for (int64_t token = first; token < min64(first + TILE, states[KEYS].shape[1]); token++) {
        const int64_t slot = scattering->slots[token];
        uint8_t *record = slot < 0 ? NULL : record_at(context, slot / layout->page_tokens, head);
        for (int is_value = 0; record && is_value < 2; is_value++)
            write_token(record, (int)(slot % layout->page_tokens), row_of(&states[is_value], 0, token, head),
                        states[is_value].element, context, &layout->sides[is_value], head);
    }
}

static void scatter_states(const Context *context, const int64_t *slots, const Array states[2]) {
    const int64_t tokens = states[KEYS].shape[1], heads = context->layout.heads;
    parallel_for(tokens * heads >= PARALLEL_TOKENS ? context->threads : 1, (tokens + TILE - 1) / TILE * heads,
                 scatter_tokens, &(Scattering){context, slots, states});
}

#endif
