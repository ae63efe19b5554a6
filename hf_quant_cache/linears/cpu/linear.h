/* What the Python binding hands to the FP8 kernels. Every size and stride in here has been checked. */
#ifndef HQC_LINEAR_H
#define HQC_LINEAR_H

#include "../../ops/cpu/kernels.h"

/* `data` may be NULL if there are no rows. */
typedef struct {
    char *data;
    Element element;
    int64_t count, width, byte_stride;
} Rows;

/* What shares a scale when the activations are rounded to e4m3: `Rounding` of `reference.py`. */
typedef enum { PER_TOKEN, PER_TENSOR, UNROUNDED } Rounding;

enum { GROUP_WIDTH = 128, MOST_PLAIN_ROWS = 4 };

typedef struct {
    const uint8_t *codes; /* `[channels, width]` of e4m3, none of them NaN. */
    const float *scales;  /* `[channels, groups]`. There is one group, or one for each `GROUP_WIDTH` codes. */
    int64_t channels, width, groups;
    float unit; /* A code's value over that of the float16 with the same bits. */
} Weight;

/* Each returns false if it runs out of memory. */
typedef struct LinearKernels {
    const char *name;
    /* `output = rounded(input) @ weight.T + bias`. The bias is one row, or none. */
    bool (*multiply)(const Rows *input, Rounding, const Weight *, const Rows *bias, const Rows *output, int threads);
    /* These two write the numbers that the codes stand for. */
    bool (*round_rows)(const Rows *input, Rounding, const Rows *output, int threads);
    bool (*widen)(const Weight *, const Rows *output, int threads);
    /* Fills the codes of a weight that has its scales. */
    bool (*encode)(const Rows *input, const Weight *, int threads);
    /* `output = input @ weight.T`, for at most `MOST_PLAIN_ROWS`. */
    bool (*multiply_plain)(const Rows *input, const Rows *weight, const Rows *output, int threads);
    /* Of a build that multiplies in bfloat16: the one for activations that have more bits. */
    const struct LinearKernels *in_float32;
} LinearKernels;

static inline const LinearKernels *linear_kernels_for(const LinearKernels *build, const Rows *input,
                                                      Rounding rounding) {
    return build->in_float32 && rounding == UNROUNDED && input->element != ELEMENT_BF16 ? build->in_float32 : build;
}

/* The build of that name if this processor can run it, else the fastest that it can. */
const LinearKernels *choose_linear_kernels(const char *name);

#endif
