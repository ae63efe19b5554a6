/* Attention over the codes, for a step of any length.
 *
 * A task is a block of the query rows that share a KV head, over one split of the context. It walks chunks that stay
 * in the core's cache, unpacks each of them once for all its rows, and keeps a running softmax.
 */
#ifndef HQC_ATTEND_H
#define HQC_ATTEND_H

#include "workspace.h"

/* Which query a row is. */
typedef struct {
    int64_t sequence, head, query_head, step;
} Place;

/* What turns a side's static scale into the one that the caller gave for this query head. */
INLINE float rescaling(const float *given, const Context *context, int is_value, Place place) {
    return given ? given[place.query_head] / *constants_of(context, &context->layout.sides[is_value], place.head)
                 : 1.0f;
}

static void open_row(Row *row, const Job *job, Place place, int64_t length) {
    const Attention *attention = job->attention;
    const Layout *layout = &job->context->layout;
    const Side *values = &layout->sides[VALUES];
    const char *given = row_of(&attention->query, place.sequence, place.query_head, place.step);
    const float scale = attention->scale * LOG2_E * rescaling(attention->qk_scales, job->context, KEYS, place);
    for (const Side *side = layout->sides; side < layout->sides + layout->roles; side++) {
        if (side->is_value) continue;
        Query *query = &row->queries[side->role];
        load_padded_row(query->floats, given, attention->query.element, side);
        rotate_query(query->floats, job->context, side, place.head);
        scale_row(query->floats, scale, side->padded_width);
        if (!attention->has_chosen) round_query(query, job->kinds[side->role], side, scale);
        given += side->width * element_size(attention->query.element);
    }
    row->max = -INFINITY, row->sum = 0;
    memset(row->output, 0, values->padded_width * sizeof(float));
    memset(row->coded_output, 0, values->padded_width * sizeof(float));
    row->mask = attention->mask.data ? row_of(&attention->mask, place.sequence, place.query_head, place.step) : NULL;
    const int64_t stop = length + place.step + 1 - (attention->own[KEYS].data ? 0 : job->steps);
    row->visible =
        attention->causal_window ? (Range){stop - attention->causal_window, stop} : (Range){0, 2 * POSITION_LIMIT};
}

/* False if none of the team's rows sees any of the chunk. */
static bool find_biases(Team *team, const Chunk *chunk, const Job *job, const Head *head) {
    const Row *rows = team->rows;
    const Range all = chunk->runs[0].positions;
    team->is_biased = false;
    if (chunk->source == CODED_TOKENS && !rows->mask && !chunk->has_dead &&
        rows[team->count - 1].visible.start <= all.start && rows->visible.stop >= all.stop) {
        memset(team->bias_of, 0, sizeof team->bias_of);
        return true;
    }
    bool sees[MAX_ROWS], any_sees = false;
    for (int r = 0; r < team->count; r++) {
        if (r && rows[r].mask == rows[r - 1].mask && rows[r].visible.stop == rows[r - 1].visible.stop)
            team->bias_of[r] = team->bias_of[r - 1], sees[r] = sees[r - 1];
        else
            team->bias_of[r] = find_bias(team->biases[r], &sees[r], &rows[r], chunk, job->attention->mask.element,
                                         head->columns.start);
        any_sees |= sees[r];
    }
    for (int r = 0; any_sees && r < team->count; r++) {
        if (!sees[r]) team->bias_of[r] = hide_all(team->biases[r], chunk);
        team->is_biased |= team->bias_of[r] != NULL;
    }
    return any_sees;
}

INLINE void multiply_codes(Product *product, Workspace *space, const Job *job, const Side *side) {
    const Chunk *chunk = &space->chunk;
    const int columns = side->is_value ? side->padded_width : chunk->count;
    if (job->direct[side->role]) {
        product->columns = columns;
        return job->direct[side->role][space->team.count - 1](product, chunk->sides[side->role].tiles,
                                                              chunk->count / TILE, side->padded_width);
    }
    /* A lone team uses each column once, so it takes a few at a time, which stay in the first-level cache. */
    const int slice = job->block_rows <= MAX_ROWS ? SLICE : columns;
    for (int first = 0; first < columns; first += slice) {
        if (!product->columns || product->first_column != first) {
            product->first_column = first, product->columns = (int)min64(slice, columns - first);
            fill_with_codes(job->kinds[side->role], product, chunk, side);
        }
        multiply(job->kinds[side->role], space->team.count, product);
    }
}

/* Multiplies the team's queries with a side of the chunk, or its weights with the values. `product` keeps what the
 * panel holds from one team to the next. */
INLINE void multiply_team(Product *product, Workspace *space, const Job *job, const Side *side) {
    Team *team = &space->team;
    const bool is_coded = space->chunk.source == CODED_TOKENS, is_value = side->is_value;
    const float code_unit = is_coded && side->exponent_bits ? half_to_code_factor(side) : 1;
    for (int r = 0; r < team->count; r++) {
        const Row *row = &team->rows[r];
        const Query *query = &row->queries[side->role];
        product->weights[r] = is_value ? row->weights : is_coded ? query->coded : query->floats;
        product->units[r] = code_unit * (is_value ? row->weight_unit : is_coded ? query->unit : 1);
        product->offsets[r] = is_value ? -row->zero_term : 0;
        product->targets[r] = !is_value ? scores_of(team, side->role, r) : is_coded ? row->coded_output : row->output;
    }
    if (is_coded) multiply_codes(product, space, job, side);
    else multiply(FLOAT_PRODUCTS, team->count, product);
}

static void attend_chunk(Workspace *space, const Job *job, const Head *head, Row *rows, int row_count) {
    const Layout *layout = &job->context->layout;
    Chunk *chunk = &space->chunk;
    Team *team = &space->team;
    const bool is_coded = chunk->source == CODED_TOKENS;
    bool is_seen[BLOCK_ROWS / MAX_ROWS];
    Product products[ROLES];
    for (int role = 0; role < layout->roles; role++)
        products[role] = (Product){space->panels[role], .adds = role == VALUES, .upcoming = &team->upcoming};
    for (int is_value = 0; is_value < 2; is_value++)
        for (int first = 0; first < row_count; first += MAX_ROWS) {
            team->rows = rows + first, team->count = (int)min64(row_count - first, MAX_ROWS);
            if (!is_value) is_seen[first / MAX_ROWS] = find_biases(team, chunk, job, head);
            if (!is_seen[first / MAX_ROWS]) continue;
            if (!is_coded && !products[KEYS].columns) fill_with_floats(products, chunk, head, space->float_tokens);
            for (const Side *side = layout->sides; side < layout->sides + layout->roles; side++)
                if (side->is_value == is_value) multiply_team(&products[side->role], space, job, side);
            if (!is_value)
                weigh_rows(team, chunk, layout, job->attention->softcap,
                           is_coded ? job->kinds[VALUES] : FLOAT_PRODUCTS);
        }
}

/* `attend_chunk` for a whole page, with nothing that it does not need. */
static void attend_whole_pages(Workspace *space, const Job *job, const Head *head, Row *rows, int row_count) {
    const Side *sides = job->context->layout.sides;
    const Chunk *chunk = &space->chunk;
    Team *team = &space->team;
    Product products[2];
    FOR_UNROLLED (int role = KEYS; role <= VALUES; role++) {
        Product *product = &products[role];
        product->panel = space->panels[role], product->first_column = product->columns = 0;
        product->adds = role == VALUES, product->upcoming = &team->upcoming;
    }
    for (int first = 0; first < row_count; first += MAX_ROWS) {
        team->rows = rows + first, team->count = (int)min64(row_count - first, MAX_ROWS);
        if (!find_biases(team, chunk, job, head)) continue;
        multiply_team(&products[KEYS], space, job, &sides[KEYS]);
        weigh_pages(team, chunk, head, job->attention->softcap, job->kinds[VALUES]);
        multiply_team(&products[VALUES], space, job, &sides[VALUES]);
    }
}

/* The rows are those of one `step`. */
static void attend_chosen(Workspace *space, const Job *job, const Head *head, int row_count, int64_t split,
                          int64_t step) {
    const Array *chosen = &job->attention->chosen;
    if (!chosen->data) return;
    const int32_t *columns = (const int32_t *)row_of(chosen, head->sequence, head->head, step);
    const int32_t *end = columns + chosen->shape[3] * (split + 1) / job->splits;
    space->spans[0] = (Span){0}, space->team.upcoming = (Upcoming){{0}, space->spans};
    for (columns += chosen->shape[3] * split / job->splits; columns < end;) {
        columns = open_chosen_chunk(&space->chunk, head, columns, end, overlap(head->live, space->rows[0].visible));
        attend_chunk(space, job, head, space->rows, row_count);
    }
}

/* The `coded` positions of some chunks, which start at `chunks.start`. */
static void walk_chunks(Workspace *space, const Job *job, const Head *head, int row_count, Range chunks, Range coded) {
    Tiles tiles, next;
    Upcoming *upcoming = &space->team.upcoming;
    find_tiles(&next, head, chunks.start, chunks.stop);
    for (int64_t first = chunks.start; first < chunks.stop; first += CHUNK) {
        tiles = next;
        find_tiles(&next, head, first + CHUNK, chunks.stop);
        list_spans(space->spans, &next, &job->context->layout);
        *upcoming = (Upcoming){{0}, space->spans, job->beat_bytes};
        open_coded_chunk(&space->chunk, head, &tiles, first, coded, upcoming);
        attend_chunk(space, job, head, space->rows, row_count);
    }
}

/* Takes a page for all the block's heads at a time. Their records are one run of bytes, and wherever a run ends, the
 * processor's own prefetching wastes reads on what follows. */
static void walk_pages(Workspace *space, const Job *job, Head head, int row_count, Range pages, Range coded) {
    const size_t bytes = job->context->layout.page_bytes;
    const Head first_head = head;
    Pages now, next;
    find_pages(&next, &first_head, pages.start, pages.stop, job->whole_pages);
    while (next.count) {
        now = next;
        find_pages(&next, &first_head, now.first + now.count * WHOLE_PAGE, pages.stop, job->whole_pages);
        for (int h = 0; h < job->block_heads; h++) {
            const bool is_last = h + 1 == job->block_heads;
            list_records(space->spans, is_last ? &next : &now, is_last ? 0 : (h + 1) * bytes, &job->context->layout);
            space->team.upcoming = (Upcoming){{0}, space->spans, job->beat_bytes};
            head.head = first_head.head + h;
            open_whole_pages(&space->chunk, &head, &now, h * bytes, coded);
            attend_whole_pages(space, job, &head, space->rows + h * row_count, row_count);
        }
    }
}

/* The tokens that are not codes: the exact ones, which go to the first split, and the step's own. */
static void attend_floats(Workspace *space, const Job *job, const Head *head, Row *rows, int row_count, int64_t split,
                          Range visible) {
    if (job->context->marks && split == 0) {
        open_exact_chunk(&space->chunk, head, overlap(head->live, visible));
        attend_chunk(space, job, head, rows, row_count);
    }
    if (!job->attention->own[KEYS].data) return;
    const Range added = {max64(head->length, 0), head->length + job->steps};
    const Range own = overlap(overlap(added, head->columns), visible);
    for (int64_t first = own.start + split * FLOAT_CHUNK; first < own.stop; first += job->splits * FLOAT_CHUNK) {
        open_own_chunk(&space->chunk, head, job->attention->own, (Range){first, min64(first + FLOAT_CHUNK, own.stop)});
        attend_chunk(space, job, head, rows, row_count);
    }
}

static void attend_split(Workspace *space, const Job *job, Head head, int row_count, int64_t split) {
    const Range visible = {space->rows[0].visible.start, space->rows[row_count - 1].visible.stop};
    const Range coded = overlap(overlap(head.live, visible), (Range){0, head.recents.start});
    const int64_t size = job->whole_pages ? WHOLE_PAGE : CHUNK;
    const int64_t base = coded.start - coded.start % (job->whole_pages ? WHOLE_PAGE : TILE);
    const int64_t count = size_of(coded) ? (coded.stop - base + size - 1) / size : 0;
    const Range chunks = {base + count * split / job->splits * size,
                          min64(base + count * (split + 1) / job->splits * size, coded.stop)};
    if (job->whole_pages) walk_pages(space, job, head, row_count, chunks, coded);
    else walk_chunks(space, job, &head, row_count, chunks, coded);
    space->spans[0] = (Span){0}, space->team.upcoming = (Upcoming){{0}, space->spans};
    for (int h = 0; h < job->block_heads; h++, head.head++)
        attend_floats(space, job, &head, space->rows + h * row_count, row_count, split, visible);
}

#define ZIP_LOW(i) ((i) / 2 + (i) % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANES / 2)

/* `coded` has its channels in the order of `unpack_values`. */
static void add_coded_output(float *restrict output, const float *restrict coded, const Side *values) {
    const int fields = fields_of(values->bits), run = run_of(2);
    if (fields == 1) return add_scaled(output, coded, 1, values->padded_width);
    for (int at = 0; fields == 2 && at < values->padded_width; at += STRIP) {
        const Floats a = LOAD(Floats, coded + at), b = LOAD(Floats, coded + at + LANES);
        STORE(output + at, LOAD(Floats, output + at) + SHUFFLE(a, b, ZIP_LOW));
        STORE(output + at + LANES, LOAD(Floats, output + at + LANES) + SHUFFLE(a, b, ZIP_HIGH));
    }
    for (int at = 0; fields == 4 && at < values->padded_width; at += 4 * run)
        FOR_UNROLLED (int i = 0; i < run; i++)
            FOR_UNROLLED (int field = 0; field < 4; field++) output[at + 4 * i + field] += coded[at + field * run + i];
}

/* Its arguments are in powers of two, as scores are. */
static float log_sum_exp(float max, float sum, float sink) {
    const float tokens = max + log2f(sum), top = fmaxf(tokens, sink), base = top == -INFINITY ? 0 : top;
    return (base + log2f(exp2f(tokens - base) + exp2f(sink - base))) / LOG2_E;
}

static void store_output(const Job *job, Place place, float max, float sum, float *output) {
    const Attention *attention = job->attention;
    const Side *values = &job->context->layout.sides[VALUES];
    const int64_t row = (place.sequence * job->steps + place.step) * attention->query.shape[1] + place.query_head;
    const float sink = attention->sinks ? attention->sinks[place.query_head] * LOG2_E : -INFINITY;
    if (attention->lse) attention->lse[row] = log_sum_exp(max, sum, sink);
    if (attention->sinks && max != -INFINITY) sum += exp2f(sink - max);
    scale_row(output, rescaling(attention->v_scales, job->context, VALUES, place) / (sum == 0 ? 1 : sum),
              values->padded_width);
    unrotate(output, job->context, values, place.head);
    store_row(row_of(&attention->output, place.sequence, place.step, place.query_head), output,
              attention->output.element, values->width);
}

INLINE float *partial_of(const Job *job, int64_t task, int64_t row) {
    return job->partials +
           (task * job->block_heads * job->block_rows + row) * (2 + job->context->layout.sides[VALUES].padded_width);
}

/* The same rows of `block_heads` heads, from this one on. A workspace has them head after head. */
typedef struct {
    Head head;
    int64_t first_row;
    int row_count;
} Block;

/* Later rows come first: they see more, and the short tasks should be the last. */
INLINE Block block_of(const Job *job, int64_t index) {
    const int64_t heads = job->context->layout.heads, head = index / job->blocks * job->block_heads;
    const int64_t block = job->blocks - 1 - index % job->blocks, in_band = block % job->band_blocks * job->block_rows;
    return (Block){head_of(job->context, head / heads, head % heads),
                   block / job->band_blocks * job->band_rows + in_band,
                   (int)min64(job->band_rows - in_band, job->block_rows)};
}

INLINE Place place_of(const Job *job, const Block *block, int r) {
    const int64_t head = block->head.head + r / block->row_count, row = block->first_row + r % block->row_count;
    return (Place){block->head.sequence, head, head * job->group + row % job->group, row / job->group};
}

static void run_task(void *argument, int64_t task, int thread) {
    const Job *job = argument;
    Workspace *space = (Workspace *)(job->spaces + thread * job->space_size);
    lay_out_workspace((char *)space, job);
    const Side *values = &job->context->layout.sides[VALUES];
    const Block block = block_of(job, task / job->splits);
    const int rows = job->block_heads * block.row_count;
    for (int r = 0; r < rows; r++) open_row(&space->rows[r], job, place_of(job, &block, r), block.head.length);
    if (job->attention->has_chosen)
        attend_chosen(space, job, &block.head, block.row_count, task % job->splits, block.first_row / job->group);
    else attend_split(space, job, block.head, block.row_count, task % job->splits);
    for (int r = 0; r < rows; r++) {
        const Row *row = &space->rows[r];
        add_coded_output(row->output, row->coded_output, values);
        if (job->splits == 1) {
            store_output(job, place_of(job, &block, r), row->max, row->sum, row->output);
        } else {
            float *partial = partial_of(job, task, r);
            partial[0] = row->max, partial[1] = row->sum;
            memcpy(partial + 2, row->output, values->padded_width * sizeof(float));
        }
    }
}

static void merge_splits(const Job *job, int64_t index) {
    const int width = job->context->layout.sides[VALUES].padded_width;
    const Block block = block_of(job, index);
    const Range tasks = {index * job->splits, (index + 1) * job->splits};
    for (int r = 0; r < job->block_heads * block.row_count; r++) {
        float max = -INFINITY, sum = 0, merged[MAX_WIDTH];
        memset(merged, 0, width * sizeof(float));
        for (int64_t task = tasks.start; task < tasks.stop; task++) max = fmaxf(max, *partial_of(job, task, r));
        for (int64_t task = tasks.start; task < tasks.stop; task++) {
            const float *partial = partial_of(job, task, r), share = max == -INFINITY ? 1 : exp2f(partial[0] - max);
            sum += share * partial[1];
            add_scaled(merged, partial + 2, share, width);
        }
        store_output(job, place_of(job, &block, r), max, sum, merged);
    }
}

static bool attend(const Context *stored, const Attention *attention) {
    if (!attention->query.data) return true;
    const Context view = view_for(stored, attention), *context = &view;
    const Layout *layout = &context->layout;
    Job job = plan_job(context, attention);
    const int64_t blocks = context->batch * layout->heads / job.block_heads * job.blocks, tasks = blocks * job.splits;
    job.space_size = lay_out_workspace(NULL, &job);
    const size_t floats =
        job.splits == 1 ? 0 : tasks * job.block_heads * job.block_rows * (2 + layout->sides[VALUES].padded_width);
    void *memory = malloc(CACHE_LINE + job.threads * job.space_size + floats * sizeof(float));
    if (!memory) return false;
    job.spaces = first_line_of(memory), job.partials = (float *)(job.spaces + job.threads * job.space_size);
    parallel_for(job.threads, tasks, run_task, &job);
    for (int64_t index = 0; job.splits > 1 && index < blocks; index++) merge_splits(&job, index);
    free(memory);
    return true;
}

#endif
