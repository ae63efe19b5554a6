/* A plane of keys is `[TILE, bytes]` and a plane of values `[bytes, TILE]`. These turn one into the other. */
#ifndef HQC_TRANSPOSING_H
#define HQC_TRANSPOSING_H

#include "pages.h"

/* [lines, TILE] to [TILE, stride]. Four perfect shuffles transpose 16 x 16 bytes, and compilers vectorise them. */
static void transpose_tile(uint8_t *restrict rows, int stride, const uint8_t *restrict tile, int lines) {
    enum { HALF = TILE * TILE / 2 };
    /* Backwards: a last square that is not whole spills into the next row, which the first square then fills. */
    for (int line = (lines - 1) / TILE * TILE; line >= 0; line -= TILE) {
        uint8_t a[2 * HALF], b[2 * HALF];
        const uint8_t *square = tile + line * TILE;
        if (lines - line < TILE) square = memcpy(memset(b, 0, sizeof b), square, (lines - line) * TILE);
        for (int i = 0; i < HALF; i++) a[2 * i] = square[i], a[2 * i + 1] = square[HALF + i];
        for (int i = 0; i < HALF; i++) b[2 * i] = a[i], b[2 * i + 1] = a[HALF + i];
        for (int i = 0; i < HALF; i++) a[2 * i] = b[i], a[2 * i + 1] = b[HALF + i];
        for (int i = 0; i < HALF; i++) b[2 * i] = a[i], b[2 * i + 1] = a[HALF + i];
        for (int slot = 0; slot < TILE; slot++) memcpy(rows + slot * stride + line, b + slot * TILE, TILE);
    }
}

/* [TILE, lines] to [lines, TILE], a square in each 16 bytes of a vector. */
static void transpose_rows(uint8_t *restrict tile, const uint8_t *restrict rows, ptrdiff_t lines) {
    for (ptrdiff_t line = 0; line < lines; line += VECTOR) {
        Words x[TILE], y[TILE];
        FOR_UNROLLED (int slot = 0; slot < TILE; slot++) x[slot] = LOAD(Words, rows + slot * lines + line);
        FOR_UNROLLED (int twice = 0; twice < 2; twice++) {
            FOR_UNROLLED (int i = 0; i < TILE; i++) y[i] = zip_bytes(x[i / 2], x[i / 2 + TILE / 2], i % 2);
            FOR_UNROLLED (int i = 0; i < TILE; i++) x[i] = zip_bytes(y[i / 2], y[i / 2 + TILE / 2], i % 2);
        }
        FOR_UNROLLED (int i = 0; i < TILE; i += LANES / 4) {
            transpose_pieces(x + i);
            FOR_UNROLLED (int piece = 0; piece < LANES / 4; piece++)
                STORE(tile + (line + piece * TILE + i) * TILE, x[i + piece]);
        }
    }
}

enum { FLIP_SPILL = VECTOR * TILE }; /* How far past its end a flipped tile may be written. */

/* Lays out a stored tile as that of the other kind of side. `side` is what it becomes. */
static void flip_tile(uint8_t *restrict flipped, const uint8_t *restrict tile, const Side *side) {
    const int planes[] = {side->padded_width * main_bits(side->bits) / 8, side->padded_width * (side->bits & 1) / 8};
    for (int p = 0, at = 0; p < 2; at += TILE * planes[p++])
        if (side->is_value) transpose_rows(flipped + at, tile + at, planes[p]);
        else if (planes[p]) transpose_tile(flipped + at, planes[p], tile + at, planes[p]);
}

#endif
