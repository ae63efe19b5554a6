/* Fetching the next chunk while this one is worked on. A core has few slots for misses, so memory and arithmetic only
 * overlap if the requests are spread evenly over all the stages. Time is counted in beats, of about 8 products of 64
 * bytes, and each beat asks for up to a line. */
#ifndef HQC_PREFETCH_H
#define HQC_PREFETCH_H

#include "vectors.h"

INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }

typedef struct {
    uintptr_t start, stop;
} Span;

typedef struct {
    Span span;
    const Span *later; /* Ends with an empty one. */
    size_t beat_bytes;
} Upcoming;

INLINE void fetch(Upcoming *upcoming, const int beats) {
    if (__builtin_expect(upcoming->span.start >= upcoming->span.stop, 0)) {
        if (!upcoming->later->start) return;
        upcoming->span = *upcoming->later++;
    }
    FOR_UNROLLED (int line = 0; line < beats; line++)
        prefetch((const void *)(upcoming->span.start + line * CACHE_LINE));
    upcoming->span.start += beats * upcoming->beat_bytes;
}

#endif
