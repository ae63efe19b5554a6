/* A chunk is as many tokens as attention takes at a time: stored codes, the exact tokens, or a step's own. */
#ifndef HQC_CHUNKS_H
#define HQC_CHUNKS_H

#include "products.h"
#include "rotation.h"

enum { CHUNK = 128, CHUNK_TILES = CHUNK / TILE, FLOAT_CHUNK = 64 };

typedef enum { CODED_TOKENS, EXACT_TOKENS, OWN_TOKENS } Source;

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
    float *centres; /* [pages, padded width] */
} ChunkSide;

typedef struct {
    ChunkSide sides[2];
    float dead[CHUNK]; /* Minus infinity for a token that takes no part, else 0. */
    bool has_dead;
    Source source;
    int count; /* Whole tiles. */
    Run runs[2];
    int pages, page_stops[CHUNK_TILES]; /* Tokens up to each stop share a centre. */
    bool has_centres;
    const int16_t *exact_rows[FIRST_TOKENS + RECENT_TOKENS];
    const Array *own;
} Chunk;

static const uint8_t EMPTY_TILE[TILE * MAX_WIDTH + 16];

/* Where the tiles of some positions are. A tile without a page has no record. */
typedef struct {
    int count, slots[CHUNK_TILES];
    const uint8_t *records[CHUNK_TILES];
} Tiles;

/* `first` starts a tile. */
static void find_tiles(Tiles *tiles, const Head *head, int64_t first, int64_t stop) {
    const int page_tokens = head->context->layout.page_tokens;
    tiles->count = (int)max64(min64(stop - first + TILE - 1, CHUNK) / TILE, 0);
    for (int t = 0, slot = (int)(first % page_tokens); t < tiles->count; t++, slot += TILE) {
        if (slot == page_tokens) slot = 0;
        tiles->slots[t] = slot;
        tiles->records[t] = t && slot ? tiles->records[t - 1] : record_of(head, first + t * TILE);
    }
}

/* The bytes that a dead token's slot holds may read as NaN. */
static void kill_tokens(Chunk *chunk, int64_t start, int64_t stop) {
    for (int64_t i = max64(start, 0); i < min64(stop, chunk->count); i++) {
        chunk->dead[i] = -INFINITY, chunk->has_dead = true;
        for (ChunkSide *side = chunk->sides; side < chunk->sides + 2; side++)
            side->scales[i] = side->zeros[i] = 0, side->is_centred[i] = 0;
    }
}

INLINE void begin_chunk(Chunk *chunk, Source source, int64_t tokens) {
    chunk->source = source, chunk->count = (int)round_up(tokens, TILE);
    chunk->pages = 1, chunk->page_stops[0] = chunk->count;
    chunk->runs[1] = (Run){0};
    if (chunk->has_dead) memset(chunk->dead, 0, sizeof chunk->dead);
    chunk->has_dead = chunk->has_centres = false;
}

INLINE void load_tile_scales(ChunkSide *restrict target, int at, const uint8_t *record, int slot, const Head *head,
                             const Side *side) {
    UNROLL for (int i = 0; i < TILE; i += LANES) {
        Floats scales, zeros;
        Ints words = {0};
        if (side->is_dynamic) {
            words = LOAD(Ints, record + side->words_at + 4 * (slot + i));
            scales = (Floats)(words & (int32_t)SCALE_BITS);
            zeros = CONVERT((Ints)((Words)words << 24), Floats) * (zero_unit(side) * 0x1p-24f);
        } else {
            const float *constants = constants_of(head->context, side, head->head);
            scales = splat(constants[0]), zeros = splat(constants[1]);
        }
        STORE(target->scales + at + i, scales);
        STORE(target->zeros + at + i, zeros + level_of_zero(side));
        STORE(target->is_centred + at + i, words >> 31);
    }
}

/* The `tiles` from position `first` on, of which the `wanted` positions take part unless they are exact. */
static void open_coded_chunk(Chunk *chunk, const Head *head, const Tiles *tiles, int64_t first, Range wanted) {
    const Layout *layout = &head->context->layout;
    begin_chunk(chunk, CODED_TOKENS, tiles->count * TILE);
    wanted = overlap(wanted, (Range){first, first + chunk->count});
    chunk->runs[0] = (Run){wanted, (int)(wanted.start - first)};
    chunk->has_centres = layout->centre_size, chunk->pages = 0;
    for (int t = 0; t < tiles->count; t++) {
        const uint8_t *record = tiles->records[t];
        const bool starts_page = t == 0 || (chunk->has_centres && tiles->slots[t] == 0);
        chunk->pages += starts_page, chunk->page_stops[chunk->pages - 1] = (t + 1) * TILE;
        for (int is_value = 0; is_value < 2; is_value++) {
            const Side *side = &layout->sides[is_value];
            ChunkSide *target = &chunk->sides[is_value];
            target->tiles[t] = record ? record + tile_offset(side, tiles->slots[t]) : EMPTY_TILE;
            if (record) load_tile_scales(target, t * TILE, record, tiles->slots[t], head, side);
            if (!starts_page || !chunk->has_centres) continue;
            float *centre = target->centres + (chunk->pages - 1) * side->padded_width;
            if (record) load_centre(centre, record, layout, side);
            else memset(centre, 0, side->padded_width * sizeof(float));
        }
        if (!record) kill_tokens(chunk, t * TILE, (t + 1) * TILE);
    }
    kill_tokens(chunk, 0, wanted.start - first);
    kill_tokens(chunk, wanted.stop - first, CHUNK);
    kill_tokens(chunk, head->firsts.start - first, head->firsts.stop - first);
}

INLINE void set_plain_token(ChunkSide *side, int token, float scale) {
    side->scales[token] = scale, side->zeros[token] = 0, side->is_centred[token] = 0;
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
            const int16_t *exact = chunk->exact_rows[token] = exact_row(head, position);
            for (int is_value = 0; is_value < 2; is_value++)
                set_plain_token(&chunk->sides[is_value], token,
                                exact_scale(exact, &head->context->layout.sides[is_value]));
            if (token == run->at || position % TILE == 0) has_page = record_of(head, position);
            if (!has_page) kill_tokens(chunk, token, token + 1);
        }
    kill_tokens(chunk, token, CHUNK);
}

static void open_own_chunk(Chunk *chunk, const Array own[2], Range positions) {
    begin_chunk(chunk, OWN_TOKENS, size_of(positions));
    chunk->runs[0] = (Run){positions, 0}, chunk->own = own;
    for (int token = 0; token < chunk->count; token++)
        for (int is_value = 0; is_value < 2; is_value++) set_plain_token(&chunk->sides[is_value], token, 1);
    kill_tokens(chunk, size_of(positions), CHUNK);
}

/* Fills the panel with one side of the chunk, and says what shape it has. `rows` has room for `LANES` tokens. */
static void fill_panel(Product *product, uint32_t *panel, const Chunk *chunk, const Head *head, const Side *side,
                       float *rows) {
    const int width = side->padded_width;
    if (chunk->source == CODED_TOKENS) {
        product->columns = side->is_value ? width : chunk->count;
        product->steps = (side->is_value ? chunk->count : width) / 4;
        unpack_tiles(panel, chunk->sides[side->is_value].tiles, chunk->count / TILE, side);
        /* Only e5m2 has codes that do not read as finite, and a weight of 0 does not hide those. */
        for (int token = 0; side->is_value && side->exponent_bits == 5 && token < chunk->count; token++)
            if (chunk->dead[token]) clear_value_codes(panel, token, product->steps, width);
        return;
    }
    const int tokens = (int)round_up(size_of(chunk->runs[0].positions) + size_of(chunk->runs[1].positions), LANES);
    product->columns = side->is_value ? width : chunk->count, product->steps = side->is_value ? tokens : width;
    for (int first = 0; first < (side->is_value ? tokens : chunk->count); first += LANES) {
        for (int token = first; token < first + LANES; token++) {
            float *row = rows + (token - first) * width;
            if (chunk->dead[token]) {
                memset(row, 0, width * sizeof(float));
            } else if (chunk->source == EXACT_TOKENS) {
                load_exact(row, chunk->exact_rows[token], side, 1);
            } else {
                const Array *own = &chunk->own[side->is_value];
                const int64_t step = chunk->runs[0].positions.start + token - head->length;
                load_rotated(row, row_of(own, head->sequence, head->head, step), own->element, head->context, side,
                             head->head);
            }
        }
        if (side->is_value) place_float_values(panel, first, tokens, rows, width);
        else place_float_keys(panel, first, rows, width);
    }
}

/* Lists one side's codes for `fetch_piece`, and fetches its scales and centres. */
static Upcoming list_upcoming(const uint8_t **pieces, const Tiles *tiles, const Layout *layout, const Side *side) {
    const int lines = side->bits == 8 ? 4 : side->bits > 3 ? 2 + 2 * (side->bits & 1) : 1 + (side->bits & 1);
    const uint8_t **end = pieces;
    for (int t = 0; t < tiles->count; t++) {
        const uint8_t *record = tiles->records[t];
        if (!record) continue;
        const uint8_t *tile = record + tile_offset(side, tiles->slots[t]);
        for (int at = 0, bytes = tile_bytes(side); at < bytes; at += lines * CACHE_LINE) *end++ = tile + at;
        if (side->is_dynamic) prefetch(record + side->words_at + 4 * tiles->slots[t]);
        if (!layout->centre_size || tiles->slots[t]) continue;
        for (int at = 0; at < side->padded_width; at += CACHE_LINE) prefetch(record + side->centre_at + at);
        prefetch(record + side->centre_scale_at);
    }
    return (Upcoming){pieces, end, lines};
}

#endif
