/* How one call of attention is done: which products it takes, and how it is cut into tasks. */
#ifndef HQC_JOB_H
#define HQC_JOB_H

#include "whole_pages.h"

enum { BLOCK_ROWS = 128, SLICE = 32, MIN_SPLIT_TOKENS = 512, TASKS_PER_THREAD = 4, COARSE_WEIGHT_TOKENS = 1024 };
/* A chunk of whole pages and the next one fit the first-level cache. More rows gain more from a longer chunk. */
enum { WHOLE_PAGE_BYTES = 20 * 1024, WHOLE_PAGE_ROWS = 8, MAX_BLOCK_HEADS = 8 };
_Static_assert(MAX_BLOCK_HEADS *WHOLE_PAGE_ROWS <= BLOCK_ROWS, "A workspace must hold a block's rows.");
enum { PARALLEL_SCORES = 4096 }; /* Fewer do not pay for waking a thread. */

/* Attention's view of the sides. A latent is stored once, as keys, and shows as the values too. The rotary part of its
 * key is stored as values, and shows as more keys. */
static Context view_for(const Context *stored, const Attention *attention) {
    static const int SHOWN[2][ROLES] = {{KEYS, VALUES}, {KEYS, KEYS, VALUES}};
    Context view = *stored;
    view.layout.roles = 2 + attention->is_latent;
    for (int role = 0; role < view.layout.roles; role++) {
        Side *side = &view.layout.sides[role];
        *side = stored->layout.sides[SHOWN[attention->is_latent][role]];
        side->role = role, side->stored_as = side->is_value, side->is_value = role == VALUES;
    }
    return view;
}

/* Row `r` of a KV head is step `r / group` of the `r % group`-th query head in its group. */
typedef struct {
    const Context *context;
    const Attention *attention;
    Products kinds[ROLES];               /* For the codes of each side. */
    DirectProduct *const *direct[ROLES]; /* NULL where the codes go through a panel. */
    int64_t group, steps, rows, block_rows, blocks, splits, beat_bytes;
    int64_t band_rows,
        band_blocks; /* A block lies within one band: the rows that have the same tokens to choose from. */
    int whole_pages; /* How many a chunk has, or 0 if it is made of tiles. */
    int block_heads; /* How many neighbouring heads a block has the rows of. */
    int threads;
    char *spaces; /* A workspace of `space_size` bytes for each thread. */
    size_t space_size;
    float *partials; /* With several splits: [tasks, block_rows] of a maximum, a sum and an output. */
} Job;

/* Weights of one byte err far less than narrow codes do, once the exact tokens and the centres have taken the largest
 * probabilities and what all keys share. Those of bfloat16 are for a model that has no finer ones itself. A short
 * context has no time to gain. */
INLINE Products products_for(const Side *side, const Context *context, int64_t tokens, Element query) {
#ifdef HQC_BFLOAT_PRODUCTS
    if (side->exponent_bits == 4 && query == ELEMENT_BF16 && tokens >= COARSE_WEIGHT_TOKENS && has_bfloat_products())
        return BFLOAT_PRODUCTS;
#endif
    if (side->exponent_bits) return HALF_PRODUCTS;
#ifdef HQC_BYTE_PRODUCTS
    /* Narrow sums over more channels would need coarser weights. */
    const bool fits = side->is_value || !HAS_NARROW_BYTE_SUMS || side->padded_width << side->bits <= 4096;
    if (side->bits < 8 && fits && context->marks && tokens >= COARSE_WEIGHT_TOKENS) return BYTE_PRODUCTS;
#endif
    return fine_products(side->is_value);
}

static int64_t longest_of(const Context *context) {
    int64_t longest = 0;
    for (int64_t sequence = 0; sequence < context->batch; sequence++)
        longest = max64(longest, size_of(head_of(context, sequence, 0).live));
    return longest;
}

/* Of the products of one team with some tokens. */
static int64_t product_beats(const Job *job, int tokens) {
    const Layout *layout = &job->context->layout;
    int64_t beats = 0;
    for (int role = 0; role < layout->roles; role++)
        beats += tokens * layout->sides[role].padded_width / (job->kinds[role] == BYTE_PRODUCTS ? 128 : 64);
    return beats;
}

/* A chunk's bytes over the beats of the work on it, and a little more for those that overshoot the end of a span. */
static int64_t bytes_per_beat(const Job *job) {
    const Layout *layout = &job->context->layout;
    int64_t beats = 0;
    if (job->whole_pages) {
        for (int64_t rows = job->rows; rows > 0; rows -= MAX_ROWS)
            beats += product_beats(job, WHOLE_PAGE) + page_softmax_beats((int)min64(rows, MAX_ROWS));
        return min64(layout->page_bytes * 33 / 32 / beats + 1, CACHE_LINE);
    }
    beats = 4 * CHUNK_TILES + (8 + 3 * min64(job->rows, MAX_ROWS)) * SOFTMAX_BEATS * CHUNK / LANES / 4;
    beats += product_beats(job, CHUNK);
    return min64((int64_t)layout->page_bytes * CHUNK / layout->page_tokens / beats + 2, CACHE_LINE);
}

/* How many pages a chunk has, if it can be made of whole ones. */
static int whole_pages_for(const Job *job) {
    const Layout *layout = &job->context->layout;
    const bool is_plain = layout->centre_size < 2 && !job->attention->is_latent && !job->attention->has_chosen;
    if (!is_plain || layout->page_tokens != WHOLE_PAGE || job->rows > WHOLE_PAGE_ROWS) return 0;
    return (int)max64(min64(WHOLE_PAGE_BYTES / layout->page_bytes, CHUNK / WHOLE_PAGE), 1);
}

/* As many as leave the threads enough long tasks. */
static int block_heads_for(const Job *job, int64_t tokens, int64_t wanted_tasks) {
    const int64_t heads = job->context->layout.heads, splits = max64(tokens / (2 * MIN_SPLIT_TOKENS), 1);
    for (int count = MAX_BLOCK_HEADS; job->whole_pages && count > 1; count--)
        if (heads % count == 0 && job->context->batch * heads / count * splits >= wanted_tasks) return count;
    return 1;
}

static Job plan_job(const Context *context, const Attention *attention) {
    const Layout *layout = &context->layout;
    Job job = {context, attention, .group = attention->query.shape[1] / layout->heads, attention->query.shape[2]};
    job.rows = job.group * job.steps, job.band_rows = attention->has_chosen ? job.group : job.rows;
    const int64_t most_rows = layout->sides[VALUES].padded_width > MAX_WIDTH / 2 ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    job.band_blocks = (job.band_rows + most_rows - 1) / most_rows,
    job.blocks = job.rows / job.band_rows * job.band_blocks;
    job.block_rows = min64(round_up((job.band_rows + job.band_blocks - 1) / job.band_blocks, MAX_ROWS), job.band_rows);
    const int64_t longest = attention->has_chosen ? attention->chosen.shape[3] : longest_of(context);
    for (int role = 0; role < layout->roles; role++)
        job.kinds[role] = products_for(&layout->sides[role], context, longest, attention->query.element);
    job.whole_pages = whole_pages_for(&job);
    for (int role = 0; job.block_rows <= DIRECT_ROWS && role < layout->roles; role++)
        job.direct[role] = direct_products(job.kinds[role], &layout->sides[role]);
    job.beat_bytes = bytes_per_beat(&job);
    const int64_t heads = context->batch * layout->heads;
    const int threads = (double)heads * job.rows * (longest + job.steps) > PARALLEL_SCORES ? context->threads : 1;
    const int64_t wanted_tasks = threads == 1 ? 1 : TASKS_PER_THREAD * threads;
    job.block_heads = block_heads_for(&job, longest, wanted_tasks);
    const int64_t blocks = heads / job.block_heads * job.blocks;
    /* Enough splits to keep the threads even, and no more: nothing has prefetched a split's first chunk. */
    job.splits = max64(min64(longest / MIN_SPLIT_TOKENS, (wanted_tasks + blocks - 1) / blocks), 1);
    job.threads = (int)min64(threads, blocks * job.splits);
    return job;
}

#endif
