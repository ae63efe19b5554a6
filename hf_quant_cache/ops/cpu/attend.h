/* Attention over the codes, for a step of any length.
 *
 * A task is a block of the query rows that share a KV head, over one split of the context. It walks chunks that stay
 * in the core's cache, unpacks each of them once for all its rows, and keeps a running softmax.
 */
#ifndef HQC_ATTEND_H
#define HQC_ATTEND_H

#include "job.h"

/* One thread's memory. */
typedef struct {
    Chunk chunk;
    Team team;
    Row rows[BLOCK_ROWS];
    Span spans[MAX_SPANS];
    uint32_t *panel;
    float *float_tokens;
} Workspace;

INLINE void *take(char *memory, size_t *used, size_t floats) {
    *used += round_up(floats * sizeof(float), CACHE_LINE);
    return memory ? memory + *used - round_up(floats * sizeof(float), CACHE_LINE) : NULL;
}

/* Shares out `memory`, which starts with the workspace, and returns how much it took. NULL only measures. */
static size_t lay_out_workspace(char *memory, const Job *job) {
    const Side *sides = job->context->layout.sides;
    const size_t keys = sides[KEYS].padded_width, values = sides[VALUES].padded_width, widest = max64(keys, values);
    const size_t pages = job->context->marks ? min64(CHUNK / job->context->layout.page_tokens + 1, CHUNK_TILES) : 0;
    size_t used = sizeof(Workspace);
    uint32_t *panel = take(memory, &used, max64(CHUNK / 2, FLOAT_CHUNK) * widest);
    float *tokens = take(memory, &used, LANES * widest);
    float *key_centres = take(memory, &used, pages * keys), *value_centres = take(memory, &used, pages * values);
    Workspace *space = (Workspace *)memory;
    for (int r = 0; r < job->block_rows; r++) {
        Row row = {0};
        row.query = take(memory, &used, keys), row.coded_query = take(memory, &used, keys);
        row.output = take(memory, &used, values), row.coded_output = take(memory, &used, values);
        row.weights = take(memory, &used, CHUNK);
        if (space) space->rows[r] = row;
    }
    if (!space) return used;
    space->panel = panel, space->float_tokens = tokens, space->chunk.has_dead = true;
    space->chunk.sides[KEYS].centres = key_centres, space->chunk.sides[VALUES].centres = value_centres;
    return used;
}

/* What turns a side's static scale into the one that the caller gave for this query head. */
INLINE float rescaling(const float *given, const Head *head, int is_value, int64_t query_head) {
    const Context *context = head->context;
    return given ? given[query_head] / *constants_of(context, &context->layout.sides[is_value], head->head) : 1.0f;
}

static void open_row(Row *row, const Job *job, const Head *head, int64_t index) {
    const Attention *attention = job->attention;
    const Side *keys = &job->context->layout.sides[KEYS], *values = &job->context->layout.sides[VALUES];
    const int64_t query_head = head->head * job->group + index % job->group, step = index / job->group;
    load_padded_row(row->query, row_of(&attention->query, head->sequence, query_head, step), attention->query.element,
                    keys);
    rotate_query(row->query, job->context, head->head);
    scale_row(row->query, attention->scale * LOG2_E * rescaling(attention->qk_scales, head, KEYS, query_head),
              keys->padded_width);
    round_query(row, job->kinds[KEYS], keys);
    row->max = -INFINITY, row->sum = 0;
    memset(row->output, 0, values->padded_width * sizeof(float));
    memset(row->coded_output, 0, values->padded_width * sizeof(float));
    row->mask = attention->mask.data ? row_of(&attention->mask, head->sequence, query_head, step) : NULL;
    const int64_t stop = head->length + step + 1 - (attention->own[KEYS].data ? 0 : job->steps);
    row->visible =
        attention->causal_window ? (Range){stop - attention->causal_window, stop} : (Range){0, 2 * POSITION_LIMIT};
}

/* False if none of the team's rows sees any of the chunk. */
static bool find_biases(Team *team, const Chunk *chunk, const Job *job, const Head *head) {
    const Row *rows = team->rows;
    bool sees[MAX_ROWS], any_sees = false;
    for (int r = 0; r < team->count; r++) {
        if (r && rows[r].mask == rows[r - 1].mask && rows[r].visible.stop == rows[r - 1].visible.stop)
            team->bias_of[r] = team->bias_of[r - 1], sees[r] = sees[r - 1];
        else
            team->bias_of[r] = find_bias(team->biases[r], &sees[r], &rows[r], chunk, job->attention->mask.element,
                                         head->columns.start);
        any_sees |= sees[r];
    }
    team->is_biased = false;
    for (int r = 0; any_sees && r < team->count; r++) {
        if (!sees[r]) team->bias_of[r] = hide_all(team->biases[r], chunk);
        team->is_biased |= team->bias_of[r] != NULL;
    }
    return any_sees;
}

INLINE void multiply_codes(Product *product, Workspace *space, const Job *job, const Side *side) {
    const Chunk *chunk = &space->chunk;
    const int columns = side->is_value ? side->padded_width : chunk->count;
    if (job->block_rows <= DIRECT_ROWS && job->kinds[side->is_value] == direct_products(side->bits)) {
        product->columns = columns;
        return multiply_tiles(space->team.count, product, chunk->sides[side->is_value].tiles, chunk->count / TILE,
                              side);
    }
    /* A lone team uses each column once, so it takes a few at a time, which stay in the first-level cache. */
    const int slice = job->block_rows <= MAX_ROWS ? SLICE : columns;
    for (int first = 0; first < columns; first += slice) {
        if (!product->columns || product->first_column != first) {
            product->first_column = first, product->columns = (int)min64(slice, columns - first);
            fill_with_codes(product, space->panel, chunk, side);
        }
        multiply(job->kinds[side->is_value], space->team.count, product);
    }
}

/* Multiplies the team's queries with the chunk's keys, or its weights with the values. `product` keeps what the
 * panel holds from one team to the next. */
static void multiply_team(Product *product, Workspace *space, const Job *job, const Head *head, const Side *side) {
    const Chunk *chunk = &space->chunk;
    Team *team = &space->team;
    const bool is_coded = chunk->source == CODED_TOKENS, is_value = side->is_value;
    const float code_unit = is_coded && side->exponent_bits ? half_to_code_factor(side) : 1;
    for (int r = 0; r < team->count; r++) {
        const Row *row = &team->rows[r];
        product->weights[r] = is_value ? row->weights : is_coded ? row->coded_query : row->query;
        product->units[r] = code_unit * (is_value ? row->weight_unit : is_coded ? row->query_unit : 1);
        product->offsets[r] = is_value ? -row->zero_term : 0;
        product->targets[r] = !is_value ? team->scores[r] : is_coded ? row->coded_output : row->output;
    }
    if (is_coded) return multiply_codes(product, space, job, side);
    if (!product->columns) {
        product->columns = is_value ? side->padded_width : chunk->count;
        fill_with_floats(product, space->panel, chunk, head, side, space->float_tokens);
    }
    multiply(FLOAT_PRODUCTS, team->count, product);
}

static void attend_chunk(Workspace *space, const Job *job, const Head *head, int row_count) {
    const Layout *layout = &job->context->layout;
    const Chunk *chunk = &space->chunk;
    Team *team = &space->team;
    bool is_seen[BLOCK_ROWS / MAX_ROWS];
    for (int is_value = 0; is_value < 2; is_value++) {
        Product product = {space->panel, .adds = is_value, .upcoming = &team->upcoming};
        for (int first = 0; first < row_count; first += MAX_ROWS) {
            team->rows = space->rows + first, team->count = (int)min64(row_count - first, MAX_ROWS);
            if (!is_value) is_seen[first / MAX_ROWS] = find_biases(team, chunk, job, head);
            if (!is_seen[first / MAX_ROWS]) continue;
            multiply_team(&product, space, job, head, &layout->sides[is_value]);
            if (!is_value)
                weigh_rows(team, chunk, layout, job->attention->softcap,
                           chunk->source == CODED_TOKENS ? job->kinds[VALUES] : FLOAT_PRODUCTS);
        }
    }
}

static void attend_split(Workspace *space, const Job *job, const Head *head, int row_count, int64_t split) {
    const Context *context = job->context;
    const Range visible = {space->rows[0].visible.start, space->rows[row_count - 1].visible.stop};
    const Range stored = overlap(head->live, visible), coded = overlap(stored, (Range){0, head->recents.start});
    const int64_t base = coded.start / TILE * TILE;
    const int64_t chunks = size_of(coded) ? (coded.stop - base + CHUNK - 1) / CHUNK : 0;
    const int64_t start = base + chunks * split / job->splits * CHUNK;
    const int64_t stop = min64(base + chunks * (split + 1) / job->splits * CHUNK, coded.stop);
    Tiles tiles, next;
    Upcoming *upcoming = &space->team.upcoming;
    find_tiles(&next, head, start, stop);
    for (int64_t first = start; first < stop; first += CHUNK) {
        tiles = next;
        find_tiles(&next, head, first + CHUNK, stop);
        list_spans(space->spans, &next, &context->layout);
        *upcoming = (Upcoming){{0}, space->spans, job->beat_bytes};
        open_coded_chunk(&space->chunk, head, &tiles, first, coded, upcoming);
        attend_chunk(space, job, head, row_count);
    }
    space->spans[0] = (Span){0}, *upcoming = (Upcoming){{0}, space->spans};
    if (context->marks && split == 0) {
        open_exact_chunk(&space->chunk, head, stored);
        attend_chunk(space, job, head, row_count);
    }
    if (!job->attention->own[KEYS].data) return;
    const Range added = {max64(head->length, 0), head->length + job->steps};
    const Range own = overlap(overlap(added, head->columns), visible);
    for (int64_t first = own.start + split * FLOAT_CHUNK; first < own.stop; first += job->splits * FLOAT_CHUNK) {
        open_own_chunk(&space->chunk, job->attention->own, (Range){first, min64(first + FLOAT_CHUNK, own.stop)});
        attend_chunk(space, job, head, row_count);
    }
}

static void add_coded_output(float *restrict output, const float *restrict coded, const Side *values) {
#define REORDER(BITS) \
    if (values->bits == BITS) \
        for (int at = 0; at < values->padded_width; at += RUN * fields_of(BITS)) \
            FOR_UNROLLED (int i = 0; i < RUN; i++) \
                FOR_UNROLLED (int field = 0; field < fields_of(BITS); field++) \
                    output[at + i * fields_of(BITS) + field] += coded[at + field * RUN + i];
    FOR_EACH_BIT_WIDTH(REORDER)
#undef REORDER
}

/* Its arguments are in powers of two, as scores are. */
static float log_sum_exp(float max, float sum, float sink) {
    const float tokens = max + log2f(sum), top = fmaxf(tokens, sink), base = top == -INFINITY ? 0 : top;
    return (base + log2f(exp2f(tokens - base) + exp2f(sink - base))) / LOG2_E;
}

static void store_output(const Job *job, const Head *head, int64_t index, float max, float sum, float *output) {
    const Attention *attention = job->attention;
    const Side *values = &job->context->layout.sides[VALUES];
    const int64_t query_head = head->head * job->group + index % job->group;
    const int64_t row = (head->sequence * job->steps + index / job->group) * attention->query.shape[1] + query_head;
    const float sink = attention->sinks ? attention->sinks[query_head] * LOG2_E : -INFINITY;
    if (attention->lse) attention->lse[row] = log_sum_exp(max, sum, sink);
    if (attention->sinks && max != -INFINITY) sum += exp2f(sink - max);
    scale_row(output, rescaling(attention->v_scales, head, VALUES, query_head) / (sum == 0 ? 1 : sum),
              values->padded_width);
    unrotate(output, job->context, values, head->head);
    store_row(row_of(&attention->output, head->sequence, index / job->group, query_head), output,
              attention->output.element, values->width);
}

INLINE float *partial_of(const Job *job, int64_t task, int64_t row) {
    return job->partials + (task * job->block_rows + row) * (2 + job->context->layout.sides[VALUES].padded_width);
}

/* Some rows of one head. */
typedef struct {
    Head head;
    int64_t first_row;
    int row_count;
} Block;

/* Later rows come first: they see more, and the short tasks should be the last. */
INLINE Block block_of(const Job *job, int64_t index) {
    const int64_t heads = job->context->layout.heads, head = index / job->blocks;
    const int64_t first = (job->blocks - 1 - index % job->blocks) * job->block_rows;
    return (Block){head_of(job->context, head / heads, head % heads), first,
                   (int)min64(job->rows - first, job->block_rows)};
}

static void run_task(void *argument, int64_t task, int thread) {
    const Job *job = argument;
    Workspace *space = (Workspace *)(job->spaces + thread * job->space_size);
    lay_out_workspace((char *)space, job);
    const Side *values = &job->context->layout.sides[VALUES];
    const Block block = block_of(job, task / job->splits);
    for (int r = 0; r < block.row_count; r++) open_row(&space->rows[r], job, &block.head, block.first_row + r);
    attend_split(space, job, &block.head, block.row_count, task % job->splits);
    for (int r = 0; r < block.row_count; r++) {
        const Row *row = &space->rows[r];
        add_coded_output(row->output, row->coded_output, values);
        if (job->splits == 1) {
            store_output(job, &block.head, block.first_row + r, row->max, row->sum, row->output);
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
    for (int r = 0; r < block.row_count; r++) {
        float max = -INFINITY, sum = 0, merged[MAX_WIDTH];
        memset(merged, 0, width * sizeof(float));
        for (int64_t task = tasks.start; task < tasks.stop; task++) max = fmaxf(max, *partial_of(job, task, r));
        for (int64_t task = tasks.start; task < tasks.stop; task++) {
            const float *partial = partial_of(job, task, r), share = max == -INFINITY ? 1 : exp2f(partial[0] - max);
            sum += share * partial[1];
            add_scaled(merged, partial + 2, share, width);
        }
        store_output(job, &block.head, block.first_row + r, max, sum, merged);
    }
}

static bool attend(const Context *context, const Attention *attention) {
    const Layout *layout = &context->layout;
    if (!attention->query.data) return true;
    Job job = plan_job(context, attention);
    const int64_t blocks = context->batch * layout->heads * job.blocks, tasks = blocks * job.splits;
    job.space_size = lay_out_workspace(NULL, &job);
    const size_t floats = job.splits == 1 ? 0 : tasks * job.block_rows * (2 + layout->sides[VALUES].padded_width);
    void *memory = malloc(CACHE_LINE + job.threads * job.space_size + floats * sizeof(float));
    if (!memory) return false;
    job.spaces = first_line_of(memory), job.partials = (float *)(job.spaces + job.threads * job.space_size);
    parallel_for(job.threads, tasks, run_task, &job);
    for (int64_t index = 0; job.splits > 1 && index < blocks; index++) merge_splits(&job, index);
    free(memory);
    return true;
}

#endif
