/* From pages back to states, as in `reference/reading.py`. */
#ifndef HQC_READ_H
#define HQC_READ_H

#include "decode.h"
#include "rotation.h"

enum { READ_BLOCK = 64, PARALLEL_BLOCKS = 8 }; /* Tokens in a task, and tasks that pay for waking a thread. */

/* With static scales each step is rounded to the model's dtype, as in compressed-tensors. */
static void scale_static(float *rows, int count, float scale, Element element) {
#define SCALE(ELEMENT) \
    for (int i = 0; element == ELEMENT && i < count; i += LANES) \
        STORE(rows + i, round_to(ELEMENT, LOAD(Floats, rows + i)) * scale);
    FOR_EACH_FLOAT_ELEMENT(SCALE)
#undef SCALE
}

/* The code nearest to the largest float may lie just above it. */
INLINE Floats clamp_to(Element element, Floats x) {
    const float largest = element == ELEMENT_F16 ? 65504.0f : element == ELEMENT_BF16 ? 0x1.FEp127f : 0x1.FFFFFEp127f;
    return clamp(x, -largest, largest);
}

/* Takes `count` numbers of dynamic tokens to `target`, through `unrotate` if `rotation` is not 1. */
INLINE void finish_rows_as(char *restrict target, const float *rows, int count, const Element element,
                           const int rotation) {
    const int block = rotation == 1 ? 2 * LANES : rotation, size = element_size(element);
    for (const float *end = rows + count; rows < end; rows += block, target += block * size) {
        Floats x[MAX_ROTATION / LANES];
        FOR_UNROLLED (int i = 0; i < block; i += LANES) x[i / LANES] = LOAD(Floats, rows + i);
        butterflies(x, block, rotation);
        FOR_UNROLLED (int i = 0; i < block; i += LANES) {
            if (rotation > 1) x[i / LANES] *= LOAD(Floats, SIGNS + i);
            x[i / LANES] = clamp_to(element, x[i / LANES]);
        }
        FOR_UNROLLED (int i = 0; i < block; i += 2 * LANES)
            store_elements(target + i * size, element, x[i / LANES], x[i / LANES + 1]);
    }
}

/* From `count` decoded rows to the states at `target`. */
static void finish_rows(char *target, int64_t stride, Element element, float *rows, int count, const Head *head,
                        const Side *side) {
    const int width = side->padded_width;
    const bool is_dense = side->is_dynamic && side->width == width && stride == width * element_size(element);
    const bool rotates_here = is_dense && side->rotation == MAX_ROTATION && !side->is_balanced;
    if (!rotates_here && (side->rotation > 1 || side->is_balanced))
        for (int token = 0; token < count; token++) unrotate(rows + token * width, head->context, side, head->head);
#define FINISH(ELEMENT) \
    if (element == ELEMENT && rotates_here) finish_rows_as(target, rows, count *width, ELEMENT, MAX_ROTATION); \
    else if (element == ELEMENT && is_dense) finish_rows_as(target, rows, count *width, ELEMENT, 1);
    FOR_EACH_FLOAT_ELEMENT(FINISH)
#undef FINISH
    if (is_dense) return;
    for (int i = 0; side->is_dynamic && i < count * width; i += LANES)
        STORE(rows + i, clamp_to(element, LOAD(Floats, rows + i)));
    for (int token = 0; token < count; token++)
        store_row(target + token * stride, rows + token * width, element, side->width);
}

/* Reads the columns of the tile that starts at position `first`. */
static void read_tile(const Array *states, const Head *head, const Side *side, int64_t first) {
    const Context *context = head->context;
    const Range positions = {first, first + TILE}, live = overlap(positions, head->live);
    const Range wanted = overlap(positions, head->columns);
    const uint8_t *record = size_of(live) ? record_of(head, first) : NULL;
    if (!record || size_of(live) < size_of(wanted))
        for (int64_t position = wanted.start; position < wanted.stop; position++)
            memset(row_of(states, head->sequence, head->head, position - head->columns.start), 0,
                   (size_t)side->width * element_size(states->element));
    if (!record) return;

    const int slot = (int)(first % context->layout.page_tokens), width = side->padded_width;
    float centre[MAX_WIDTH], rows[TILE * MAX_WIDTH] __attribute__((aligned(CACHE_LINE)));
    TileScales tile = {.centre = context->marks ? centre : NULL};
    load_tile_scales(tile.scales, tile.zeros, tile.is_centred, record, slot, head, side);
    if (context->marks) load_centre(centre, record, &context->layout, side);
    const bool rounds_twice = !side->is_dynamic && states->element != ELEMENT_F32;
    for (int i = 0; rounds_twice && i < TILE; i++) tile.scales[i] = 1;
    decode_tile(rows, record + tile_offset(side, slot), side, &tile);
    if (rounds_twice) scale_static(rows, TILE * width, *constants_of(context, side, head->head), states->element);
    if (size_of(overlap(live, head->firsts)) || size_of(overlap(live, head->recents)))
        for (int64_t position = live.start; position < live.stop; position++) {
            const int16_t *exact = exact_row(head, position);
            if (exact) load_exact(rows + (position - first) * width, exact, side, exact_scale(exact, side));
        }
    finish_rows(row_of(states, head->sequence, head->head, live.start - head->columns.start), states->byte_stride[2],
                states->element, rows + (live.start - first) * width, (int)size_of(live), head, side);
}

typedef struct {
    const Context *context;
    const Array *states;
    int64_t blocks; /* Of each head. */
} Reading;

static void read_block(void *argument, int64_t task, int thread) {
    const Reading *reading = argument;
    const Layout *layout = &reading->context->layout;
    const int64_t blocks = reading->blocks;
    const Head head = head_of(reading->context, task / blocks / layout->heads, task / blocks % layout->heads);
    const int64_t start = (head.columns.start & -TILE) + task % blocks * READ_BLOCK;
    const int64_t stop = min64(start + READ_BLOCK, head.columns.stop);
    for (int is_value = 0; is_value < 2; is_value++)
        for (int64_t first = start; reading->states[is_value].data && first < stop; first += TILE)
            read_tile(&reading->states[is_value], &head, &layout->sides[is_value], first);
}

static void read_states(const Context *context, const Array states[2]) {
    const int64_t lead = context->shifts ? TILE - 1 : context->origin % TILE; /* Of the first tile, before column 0. */
    Reading reading = {context, states, (lead + context->columns + READ_BLOCK - 1) / READ_BLOCK};
    const int64_t tasks = context->batch * context->layout.heads * reading.blocks;
    parallel_for(tasks >= PARALLEL_BLOCKS ? context->threads : 1, tasks, read_block, &reading);
}

#endif
