/* What the Python binding hands to the kernels. Every size and stride in here has been checked. */
#ifndef HQC_KERNELS_H
#define HQC_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TILE = 16, MAX_WIDTH = 512, MAX_ROTATION = 64 };
enum { FIRST_TOKENS = 4, RECENT_TOKENS = 20, CENTRE_ROW = FIRST_TOKENS + RECENT_TOKENS };

typedef enum { CODE_INT8, CODE_E4M3, CODE_E5M2, CODE_E4M3_FNUZ, CODE_INT4 } CodeType;
typedef enum { ELEMENT_F32, ELEMENT_BF16, ELEMENT_F16, ELEMENT_BOOL } Element;

/* A 4-D tensor whose last axis is contiguous. `data` is NULL for an absent one. */
typedef struct {
    char *data;
    Element element;
    int64_t shape[4];
    int64_t byte_stride[3]; /* 0 along an axis of size 1, so that it broadcasts. */
} Array;

/* See `store.py` for these two. */
typedef struct {
    uint8_t *codes;
    uint32_t *token_scales;   /* NULL with static scales. */
    const float *head_scales; /* NULL with dynamic scales. */
    CodeType type;
    int width, padded_width, row_bytes, rotation;
    uint16_t *overlay; /* This side's part of the overlay's first row, or NULL. */
} Plane;

typedef struct {
    Plane keys, values;
    int64_t pages, heads, tiles_per_page;
    int64_t batch, reach, origin, columns;
    int64_t end;         /* Used where `ends` is NULL. */
    const int64_t *ends; /* [batch], or [1] with `ends_step` 0. */
    int64_t ends_step;
    const int32_t *table; /* [batch, table_width], or NULL. */
    int64_t table_width;
    int threads;
    int32_t *marks; /* The overlay's, or NULL. */
} Place;

typedef struct {
    Array query;                               /* [batch, heads, steps, key width] */
    Array mask;                                /* [batch | 1, heads | 1, steps | 1, columns] */
    Array output;                              /* [batch, steps, heads, value width] */
    const float *sinks, *qk_scales, *v_scales; /* Each [heads], or NULL. The scales replace the planes' static ones. */
    float scale, softcap;
} Attention;

/* One build of the kernels for one instruction set. */
typedef struct {
    const char *name;
    /* Appends `new_states` and then writes `history`, each a key and a value array; either pair may be absent. */
    void (*transfer)(const Place *place, const Array new_states[2], const Array history[2]);
    /* Stores token `t` of the keys and values [1, tokens, heads, width] in slot `slots[t]` of all the pages. */
    void (*scatter)(const Place *place, const int64_t *slots, const Array states[2]);
    /* False when out of memory. */
    bool (*attend)(const Place *place, const Attention *attention);
} Kernels;

extern const Kernels portable_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels, avx512_kernels;
#endif

#endif
