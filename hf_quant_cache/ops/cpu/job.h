/* How one call of attention is done: which products it takes, and how it is cut into tasks. */
#ifndef HQC_JOB_H
#define HQC_JOB_H

#include "softmax.h"

enum { BLOCK_ROWS = 128, SLICE = 32, MIN_SPLIT_TOKENS = 512, TASKS_PER_THREAD = 4, BYTE_PRODUCT_TOKENS = 1024 };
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
    Products kinds[ROLES]; /* For the codes of each side. */
    int64_t group, steps, rows, block_rows, blocks, splits, beat_bytes;
    int64_t band_rows,
        band_blocks; /* A block lies within one band: the rows that have the same tokens to choose from. */
    int threads;
    char *spaces; /* A workspace of `space_size` bytes for each thread. */
    size_t space_size;
    float *partials; /* With several splits: [tasks, block_rows] of a maximum, a sum and an output. */
} Job;

/* Weights of one byte err far less than narrow codes do, once the exact tokens and the centres have taken the largest
 * probabilities and what all keys share. A short context has no time to gain. */
INLINE Products products_for(const Side *side, const Context *context, int64_t tokens) {
    if (side->exponent_bits) return HALF_PRODUCTS;
#ifdef HQC_BYTE_PRODUCTS
    /* Narrow sums over more channels would need coarser weights. */
    const bool fits = side->is_value || !HAS_NARROW_BYTE_SUMS || side->padded_width << side->bits <= 4096;
    if (side->bits < 8 && fits && context->marks && tokens >= BYTE_PRODUCT_TOKENS) return BYTE_PRODUCTS;
#endif
    return FINE_PRODUCTS;
}

static int64_t longest_of(const Context *context) {
    int64_t longest = 0;
    for (int64_t sequence = 0; sequence < context->batch; sequence++)
        longest = max64(longest, size_of(head_of(context, sequence, 0).live));
    return longest;
}

/* A chunk's bytes, over the beats of one team's work on it. */
static int64_t bytes_per_beat(const Job *job) {
    const Layout *layout = &job->context->layout;
    int64_t beats = 4 * CHUNK_TILES + (8 + 3 * min64(job->rows, MAX_ROWS)) * SOFTMAX_BEATS * CHUNK / LANES /
                                          4; /* Opening it, and the softmax. */
    for (int role = 0; role < layout->roles; role++)
        beats += CHUNK * layout->sides[role].padded_width / (job->kinds[role] == BYTE_PRODUCTS ? 128 : 64);
    return min64((int64_t)layout->page_bytes * CHUNK / layout->page_tokens / beats + 2, CACHE_LINE);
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
        job.kinds[role] = products_for(&layout->sides[role], context, longest);
    job.beat_bytes = bytes_per_beat(&job);
    const int64_t heads = context->batch * layout->heads, blocks = heads * job.blocks;
    const int threads = (double)heads * job.rows * (longest + job.steps) > PARALLEL_SCORES ? context->threads : 1;
    /* Enough splits to keep the threads even, and no more: nothing has prefetched a split's first chunk. */
    const int64_t wanted_splits = threads == 1 ? 1 : (TASKS_PER_THREAD * threads + blocks - 1) / blocks;
    job.splits = max64(min64(longest / MIN_SPLIT_TOKENS, wanted_splits), 1);
    job.threads = (int)min64(threads, blocks * job.splits);
    return job;
}

#endif
