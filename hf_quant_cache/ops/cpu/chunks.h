/* A chunk is as many tokens as attention takes at a time: stored codes, the exact tokens, a step's own, or some
 * of those that an index has chosen. */
#ifndef HQC_CHUNKS_H
#define HQC_CHUNKS_H

#include "code_panels.h"
#include "decode.h"
#include "rotation.h"

/* The widest vectors are through a chunk so soon that a longer one saves them about a tenth. */
enum { CHUNK = LANES == 16 ? 256 : 128, FLOAT_CHUNK = 64, WHOLE_PAGE = 64 };
enum { CHUNK_TILES = CHUNK / TILE, MAX_SPANS = 2 * CHUNK_TILES + 1 };
_Static_assert((int64_t)LARGEST_SHORT * 255 * CHUNK <= INT32_MAX, "A sum over a chunk's values must fit 32 bits.");

typedef enum { CODED_TOKENS, EXACT_TOKENS, OWN_TOKENS, CHOSEN_TOKENS } Source;

/* Consecutive positions, from token `at` of the chunk on. */
typedef struct {
    Range positions;
    int at;
} Run;

/* A token is `(level - zero) * scale`, plus its page's centre where `is_centred` is all ones. */
typedef struct {
    float scales[CHUNK], zeros[CHUNK];
    int32_t is_centred[CHUNK];
    const uint8_t *tiles[CHUNK_TILES];
    float *centres;   /* [pages, padded width] */
    uint8_t *flipped; /* Room for the tiles, if they are stored as the other kind of side. */
} __attribute__((aligned(CACHE_LINE))) ChunkSide;

typedef struct {
    ChunkSide sides[ROLES];
    float dead[CHUNK]; /* Minus infinity for a token that takes no part, else 0. */
    bool has_dead;
    Source source;
    int count; /* Whole tiles, and whole strips. */
    Run runs[2];
    int pages, page_stops[CHUNK_TILES]; /* Tokens up to each stop share a centre. */
    bool has_centres;
    int tokens;                             /* Of a chunk of floats, before it was made whole. */
    const int16_t *exact_rows[FLOAT_CHUNK]; /* NULL for a chosen token that has only its codes... */
    const uint8_t *records[FLOAT_CHUNK];    /* ...which are here. Or those of whole pages. */
    int64_t positions[FLOAT_CHUNK];         /* Of chosen tokens, which have no runs. */
    const Array *own;
} Chunk;

static const uint8_t EMPTY_TILE[TILE * MAX_WIDTH + 16];

INLINE int whole_count(int64_t tokens) { return (int)round_up(tokens, max64(TILE, STRIP)); }

/* Where the tiles of some positions are. A tile without a page has no record. */
typedef struct {
    int count, slots[CHUNK_TILES];
    const uint8_t *records[CHUNK_TILES];
} Tiles;

/* `first` starts a tile. */
static void find_tiles(Tiles *tiles, const Head *head, int64_t first, int64_t stop) {
    const int page_tokens = head->context->layout.page_tokens;
    tiles->count = whole_count(max64(min64(stop - first, CHUNK), 0)) / TILE;
    for (int t = 0, slot = (int)(first % page_tokens); t < tiles->count; t++, slot += TILE) {
        if (slot == page_tokens) slot = 0;
        tiles->slots[t] = slot;
        if (first + t * TILE >= stop) tiles->records[t] = NULL;
        else tiles->records[t] = t && slot ? tiles->records[t - 1] : record_of(head, first + t * TILE);
    }
}

/* The bytes that a dead token's slot holds may read as NaN. */
static void kill_tokens(Chunk *chunk, int64_t start, int64_t stop) {
    for (int64_t i = max64(start, 0); i < min64(stop, chunk->count); i++) {
        chunk->dead[i] = -INFINITY, chunk->has_dead = true;
        for (ChunkSide *side = chunk->sides; side < chunk->sides + ROLES; side++)
            side->scales[i] = side->zeros[i] = 0, side->is_centred[i] = 0;
    }
}

INLINE void begin_chunk(Chunk *chunk, Source source, int64_t tokens) {
    chunk->source = source, chunk->tokens = (int)tokens, chunk->count = whole_count(tokens);
    chunk->pages = 1, chunk->page_stops[0] = chunk->count;
    chunk->runs[1] = (Run){0};
    if (chunk->has_dead) memset(chunk->dead, 0, sizeof chunk->dead);
    chunk->has_dead = chunk->has_centres = false;
}

/* Of coded tokens from position `first` on, only the `wanted` ones take part, and not if they are exact. */
INLINE void keep_wanted(Chunk *chunk, const Head *head, int64_t first, Range wanted) {
    const Range all = {first, first + chunk->count};
    wanted = overlap(wanted, all);
    chunk->runs[0] = (Run){wanted, (int)(wanted.start - first)};
    if (size_of(wanted) == chunk->count && !size_of(overlap(head->firsts, all))) return;
    kill_tokens(chunk, 0, wanted.start - first);
    kill_tokens(chunk, wanted.stop - first, CHUNK);
    kill_tokens(chunk, head->firsts.start - first, head->firsts.stop - first);
}

/* Where a record's scales and centres start. The last side of a view is stored as the values. */
INLINE int codes_stop(const Layout *layout) {
    return tile_offset(&layout->sides[layout->roles - 1], layout->page_tokens);
}

/* Where the first head of some consecutive pages is. */
typedef struct {
    int64_t first; /* A position. */
    int count;
    const uint8_t *records[CHUNK / WHOLE_PAGE];
} Pages;

/* Up to `most` of the pages from position `first` on. It skips missing ones at the start, and stops at any other. */
INLINE void find_pages(Pages *pages, const Head *head, int64_t first, int64_t stop, int most) {
    pages->first = first, pages->count = 0;
    for (; first < stop && pages->count < most; first += WHOLE_PAGE) {
        if ((pages->records[pages->count] = record_of(head, first))) pages->count++;
        else if (pages->count) return;
        else pages->first += WHOLE_PAGE;
    }
}

/* The head whose records are `offset` bytes after those of `pages`. Its sides get only their tiles. */
INLINE void open_whole_pages(Chunk *chunk, const Head *head, const Pages *pages, size_t offset, Range wanted) {
    begin_chunk(chunk, CODED_TOKENS, pages->count * WHOLE_PAGE);
    chunk->pages = pages->count;
    const Layout *layout = &head->context->layout;
    for (int page = 0; page < pages->count; page++) {
        chunk->records[page] = pages->records[page] + offset;
        /* Once more for the scales and centres: the softmax has no other work while it waits for one. */
        for (int at = codes_stop(layout); at < layout->page_bytes; at += CACHE_LINE)
            prefetch(chunk->records[page] + at);
    }
    FOR_UNROLLED (int role = KEYS; role <= VALUES; role++) {
        const Side *side = &layout->sides[role];
        const uint8_t **tiles = chunk->sides[role].tiles;
        const ptrdiff_t bytes = tile_bytes(side);
        for (int page = 0; page < pages->count; page++)
            FOR_UNROLLED (int t = 0; t < WHOLE_PAGE / TILE; t++)
                *tiles++ = chunk->records[page] + side->codes_at + t * bytes;
    }
    keep_wanted(chunk, head, pages->first, wanted);
}

/* The `tiles` from position `first` on. */
static void open_coded_chunk(Chunk *chunk, const Head *head, const Tiles *tiles, int64_t first, Range wanted,
                             Upcoming *upcoming) {
    const Layout *layout = &head->context->layout;
    begin_chunk(chunk, CODED_TOKENS, tiles->count * TILE);
    chunk->has_centres = layout->centre_size, chunk->pages = 0;
    for (int t = 0; t < tiles->count; t++) {
        const uint8_t *record = tiles->records[t];
        const bool starts_page = t == 0 || (chunk->has_centres && tiles->slots[t] == 0);
        chunk->pages += starts_page, chunk->page_stops[chunk->pages - 1] = (t + 1) * TILE;
        for (const Side *side = layout->sides; side < layout->sides + layout->roles; side++) {
            ChunkSide *target = &chunk->sides[side->role];
            fetch(upcoming, 2);
            target->tiles[t] = record ? record + tile_offset(side, tiles->slots[t]) : EMPTY_TILE;
            if (record && side->stored_as != side->is_value) {
                flip_tile(target->flipped + t * tile_bytes(side), target->tiles[t], side);
                target->tiles[t] = target->flipped + t * tile_bytes(side);
            }
            if (record)
                load_tile_scales(target->scales + t * TILE, target->zeros + t * TILE, target->is_centred + t * TILE,
                                 record, tiles->slots[t], head, side);
            if (!starts_page || !chunk->has_centres) continue;
            float *centre = target->centres + (chunk->pages - 1) * side->padded_width;
            if (record) load_centre(centre, record, layout, side);
            else memset(centre, 0, side->padded_width * sizeof(float));
        }
        if (!record) kill_tokens(chunk, t * TILE, (t + 1) * TILE);
    }
    keep_wanted(chunk, head, first, wanted);
}

/* A token of floats: an `exact` one, or with NULL one that needs no scale. */
INLINE void set_plain_token(Chunk *chunk, int token, const int16_t *exact, const Layout *layout) {
    chunk->exact_rows[token] = exact;
    for (int role = 0; role < layout->roles; role++) {
        ChunkSide *side = &chunk->sides[role];
        side->scales[token] = exact ? exact_scale(exact, &layout->sides[role]) : 1;
        side->zeros[token] = 0, side->is_centred[token] = 0;
    }
}

static void open_exact_chunk(Chunk *chunk, const Head *head, Range wanted) {
    const Range firsts = overlap(overlap(head->firsts, wanted), (Range){0, head->recents.start});
    const Range recents = overlap(head->recents, wanted);
    begin_chunk(chunk, EXACT_TOKENS, size_of(firsts) + size_of(recents));
    chunk->runs[0] = (Run){firsts, 0}, chunk->runs[1] = (Run){recents, (int)size_of(firsts)};
    int token = 0;
    bool has_page = false;
    for (const Run *run = chunk->runs; run < chunk->runs + 2; run++)
        for (int64_t position = run->positions.start; position < run->positions.stop; position++, token++) {
            set_plain_token(chunk, token, exact_row(head, position), &head->context->layout);
            if (token == run->at || position % TILE == 0) has_page = record_of(head, position);
            if (!has_page) kill_tokens(chunk, token, token + 1);
        }
    kill_tokens(chunk, token, CHUNK);
}

static void open_own_chunk(Chunk *chunk, const Head *head, const Array own[2], Range positions) {
    begin_chunk(chunk, OWN_TOKENS, size_of(positions));
    chunk->runs[0] = (Run){positions, 0}, chunk->own = own;
    for (int token = 0; token < chunk->tokens; token++) set_plain_token(chunk, token, NULL, &head->context->layout);
    kill_tokens(chunk, chunk->tokens, CHUNK);
}

/* Takes a chunk of `wanted` positions from the chosen `columns`, and returns where it stopped. Each token may have a
 * centre of its own, whose products would cost as much again as those of its codes, so it is decoded to floats. */
static const int32_t *open_chosen_chunk(Chunk *chunk, const Head *head, const int32_t *columns, const int32_t *end,
                                        Range wanted) {
    int token = 0;
    for (; columns < end && token < FLOAT_CHUNK; columns++) {
        const int64_t position = head->columns.start + *columns;
        if (!contains(wanted, position) || !(chunk->records[token] = record_of(head, position))) continue;
        chunk->positions[token] = position;
        set_plain_token(chunk, token++, exact_row(head, position), &head->context->layout);
    }
    begin_chunk(chunk, CHOSEN_TOKENS, token);
    kill_tokens(chunk, token, CHUNK);
    return columns;
}

/* Fills the panel with the product's columns of one side of a chunk of codes. */
static void fill_with_codes(Products kind, Product *product, const Chunk *chunk, const Side *side) {
    product->steps = (side->is_value ? chunk->count : side->padded_width) / 4 * steps_per_word(side->exponent_bits);
    unpack_tiles(kind, product, chunk->sides[side->role].tiles, chunk->count / TILE, side);
    /* Only e5m2 has codes that do not read as finite, and a weight of 0 does not hide those. */
    if (side->is_value && side->exponent_bits == 5 && chunk->has_dead)
        for (int token = 0; token < chunk->count; token++)
            if (chunk->dead[token]) clear_fp8_values(product->panel, token, product->steps, product->columns);
}

static void load_float_token(float *row, Chunk *chunk, int token, const Head *head, const Side *side) {
    if (chunk->dead[token]) {
        memset(row, 0, side->padded_width * sizeof(float));
    } else if (chunk->exact_rows[token]) {
        load_exact(row, chunk->exact_rows[token], side, 1);
    } else if (chunk->source == CHOSEN_TOKENS) {
        const int slot = (int)(chunk->positions[token] % head->context->layout.page_tokens);
        chunk->sides[side->role].scales[token] = decode_token(row, chunk->records[token], slot, head, side);
    } else {
        const Array *own = &chunk->own[side->stored_as];
        const int64_t step = chunk->runs[0].positions.start + token - head->length;
        load_rotated(row, row_of(own, head->sequence, head->head, step), own->element, head->context, side, head->head);
    }
}

/* Fills the panels with all of any other chunk. `rows` has room for `LANES` tokens. */
static void fill_with_floats(Product products[ROLES], Chunk *chunk, const Head *head, float *rows) {
    const Layout *layout = &head->context->layout;
    const int tokens = (int)round_up(chunk->tokens, LANES);
    for (int first = 0; first < chunk->count; first += LANES)
        for (const Side *side = layout->sides; side < layout->sides + layout->roles; side++) {
            Product *product = &products[side->role];
            const int width = side->padded_width;
            product->columns = side->is_value ? width : chunk->count, product->steps = side->is_value ? tokens : width;
            if (side->is_value && first >= tokens) continue;
            const bool is_loaded = side->is_value && side->stored_as == KEYS;
            for (int i = 0; !is_loaded && i < LANES; i++)
                load_float_token(rows + i * width, chunk, first + i, head, side);
            if (side->is_value) place_float_values(product->panel, first, tokens, rows, width);
            else place_float_keys(product->panel, first, rows, width);
        }
}

/* Lists the records that are `offset` bytes after those of `pages`, in the order of need. */
INLINE void list_records(Span *span, const Pages *pages, size_t offset, const Layout *layout) {
    const size_t values_at = layout->sides[VALUES].codes_at, stop = codes_stop(layout);
    const Span parts[] = {{0, values_at}, {stop, layout->page_bytes}, {values_at, stop}};
    FOR_UNROLLED (int part = 0; part < 3; part++)
        for (int page = 0; page < pages->count; page++) {
            const uintptr_t record = (uintptr_t)pages->records[page] + offset;
            *span++ = (Span){record + parts[part].start, record + parts[part].stop};
        }
    *span = (Span){0};
}

/* Lists the memory of some tiles in up to `MAX_SPANS` spans, in the order of need: scales and centres come first. */
static void list_spans(Span *span, const Tiles *tiles, const Layout *layout) {
    const Side *stored[] = {&layout->sides[KEYS], &layout->sides[layout->roles - 1]};
    for (int are_codes = 0; are_codes < 2; are_codes++)
        for (int t = 0; t < tiles->count; t++) {
            const uintptr_t record = (uintptr_t)tiles->records[t];
            const int slot = tiles->slots[t], stop = (int)min64(slot + (tiles->count - t) * TILE, layout->page_tokens);
            if (!record || (t && slot)) continue;
            if (layout->page_tokens <= CHUNK)
                *span++ = are_codes ? (Span){record, record + codes_stop(layout)}
                                    : (Span){record + codes_stop(layout), record + layout->page_bytes};
            else
                for (int is_value = 0; is_value < 2; is_value++) {
                    const Side *side = stored[is_value];
                    if (are_codes) *span++ = (Span){record + tile_offset(side, slot), record + tile_offset(side, stop)};
                    else if (side->is_dynamic)
                        *span++ = (Span){record + side->words_at + 4 * slot, record + side->words_at + 4 * stop};
                }
        }
    *span = (Span){0};
}

#endif
