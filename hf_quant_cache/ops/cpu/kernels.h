/* What the Python binding hands to the kernels. Every size and stride in here has been checked. */
#ifndef HQC_KERNELS_H
#define HQC_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TILE = 16, MAX_WIDTH = 512, MAX_ROTATION = 64, MAX_CENTRED_PAGE = 64, FIRST_TOKENS = 4, RECENT_TOKENS = 20 };
enum { KEYS, VALUES, ROTARY, ROLES }; /* Pages have the first two sides. See `view_for` for the third. */

typedef enum { ELEMENT_F32, ELEMENT_BF16, ELEMENT_F16, ELEMENT_BOOL } Element;

/* A 4-D tensor whose last axis is contiguous. `data` is NULL for an absent or empty one. */
typedef struct {
    char *data;
    Element element;
    int64_t shape[4];
    int64_t byte_stride[3]; /* 0 along an axis of size 1, so that it broadcasts. */
} Array;

/* `Side` of `layout.py`, with the numbers of its `CodeType`. */
typedef struct {
    int bits, exponent_bits, exponent_bias;
    float lowest, highest, span;
    int width, padded_width, rotation, is_dynamic, is_balanced, is_value;
    int codes_at, words_at, centre_at, centre_scale_at, exact_at, exact_scale_at, constants_at;
    int role, stored_as; /* In attention's view: its index among the sides, and that of the side that it shows. */
} Side;

typedef struct {
    Side sides[ROLES];
    int roles; /* How many sides attention's view has. */
    int heads, page_tokens, page_bytes, exact_width;
    int centre_size; /* Bytes for each channel of a centre; 0 without centres and exact tokens. */
} Layout;

/* `Store` and `Context` of `arguments.py`. */
typedef struct {
    Layout layout;
    uint8_t *pages;
    int64_t page_count, page_stride;
    const float *constants;
    int64_t constants_stride;

    const int32_t *table; /* [batch, entries] */
    int64_t batch, entries, window, origin, columns;
    int64_t length;         /* Used where `lengths` is NULL. */
    const int64_t *lengths; /* [batch], or [1] with `lengths_step` 0. */
    int64_t lengths_step;
    const int32_t *shifts; /* [batch], or NULL. */

    Array firsts, recents; /* int16 */
    const int32_t *marks;  /* [batch, 4], or NULL without exact tokens. */
    int threads;
} Context;

typedef struct {
    Array query;                               /* [batch, heads, steps, key width (latent: + value width)] */
    Array mask;                                /* [batch | 1, heads | 1, steps | 1, columns] */
    Array own[2];                              /* [batch, KV heads, steps, width] */
    Array output;                              /* [batch, steps, heads, value width (latent: key width)] */
    Array chosen;                              /* int32 [batch, 1 | KV heads, steps, count] */
    float *lse;                                /* Contiguous [batch, steps, heads], or NULL. */
    const float *sinks, *qk_scales, *v_scales; /* Each [heads], or NULL. */
    float scale, softcap;
    int64_t causal_window;
    bool is_latent, has_chosen;
} Attention;

/* One build of the kernels for one instruction set. Those that return false are out of memory, and changed nothing. */
typedef struct Kernels {
    const char *name;
    bool (*write)(const Context *context, const Array states[2]);
    /* Stores token `t` of the keys and values [1, tokens, heads, width] in slot `slots[t]` of all the pages. */
    void (*scatter)(const Context *context, const int64_t *slots, const Array states[2]);
    void (*read)(const Context *context, const Array states[2]);
    bool (*attend)(const Context *context, const Attention *attention);
    /* Of a build that works on 32 channels at a time: the one for heads that are padded only to a multiple of 16. */
    const struct Kernels *narrower;
} Kernels;

static inline const Kernels *kernels_for(const Kernels *build, const Layout *layout) {
    const bool is_whole = layout->sides[KEYS].padded_width % 32 == 0 && layout->sides[VALUES].padded_width % 32 == 0;
    return is_whole || !build->narrower ? build : build->narrower;
}

/* The build of that name if this processor can run it; else, and for NULL, the fastest one that it can. */
const Kernels *choose_kernels(const char *name);

#if defined(__aarch64__) && defined(__linux__) && !defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#define HQC_HAS_DOTPROD_BUILD
#endif

#endif
