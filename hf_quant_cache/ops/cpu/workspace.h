/* The memory in which one thread works on a task of attention. */
#ifndef HQC_WORKSPACE_H
#define HQC_WORKSPACE_H

#include "job.h"

typedef struct {
    Chunk chunk;
    Team team;
    Row rows[BLOCK_ROWS];
    Span spans[MAX_SPANS];
    uint32_t *panels[ROLES];
    float *float_tokens;
} Workspace;

INLINE void *take(char *memory, size_t *used, size_t floats) {
    *used += round_up(floats * sizeof(float), CACHE_LINE);
    return memory ? memory + *used - round_up(floats * sizeof(float), CACHE_LINE) : NULL;
}

/* Shares out `memory`, which starts with the workspace, and returns how much it took. NULL only measures. */
static size_t lay_out_workspace(char *memory, const Job *job) {
    const Side *sides = job->context->layout.sides;
    const int roles = job->context->layout.roles;
    const size_t pages = job->context->marks ? min64(CHUNK / job->context->layout.page_tokens + 1, CHUNK_TILES) : 0;
    size_t used = sizeof(Workspace), widest = 0;
    Workspace *space = (Workspace *)memory;
    for (const Side *side = sides; side < sides + roles; side++) {
        const size_t width = side->padded_width;
        uint32_t *panel = take(memory, &used, max64(CHUNK / 2, FLOAT_CHUNK) * width);
        float *centres = take(memory, &used, pages * width);
        uint8_t *flipped =
            take(memory, &used, side->stored_as == side->is_value ? 0 : (CHUNK * width + FLIP_SPILL) / 4);
        widest = max64(widest, width);
        if (!space) continue;
        space->panels[side->role] = panel;
        space->chunk.sides[side->role].centres = centres, space->chunk.sides[side->role].flipped = flipped;
    }
    float *tokens = take(memory, &used, LANES * widest);
    for (int r = 0; r < job->block_heads * job->block_rows; r++) {
        Row row = {0};
        for (const Side *side = sides; side < sides + roles; side++) {
            float *floats = take(memory, &used, side->padded_width), *coded = take(memory, &used, side->padded_width);
            if (side->is_value) row.output = floats, row.coded_output = coded;
            else row.queries[side->role] = (Query){floats, coded};
        }
        if (r < job->block_rows) row.weights = take(memory, &used, CHUNK);
        else if (space) row.weights = space->rows[r - job->block_rows].weights; /* Heads take turns. */
        if (space) space->rows[r] = row;
    }
    if (space) space->float_tokens = tokens, space->chunk.has_dead = true;
    return used;
}

#endif
