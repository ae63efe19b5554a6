/* Takes float32 rows and a weight from standard input. Writes the product, the rounded rows, the widened weight, the
 * first rounded row times that, and its codes. The arguments are the rows, width, channels, groups and rounding. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "linear.h"

#ifdef BUILD
extern const LinearKernels BUILD;
#define choose_linear_kernels(name) (&BUILD)
#endif

static void *take(size_t bytes) {
    void *memory = malloc(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) exit(1);
    return memory;
}

static Rows floats(void *data, long count, long width) { return (Rows){data, ELEMENT_F32, count, width, 4 * width}; }

int main(int count, char **arguments) {
    const long rows = atol(arguments[1]), width = atol(arguments[2]), channels = atol(arguments[3]);
    const long groups = atol(arguments[4]), rounding = atol(arguments[5]);
    const LinearKernels *kernels = choose_linear_kernels(NULL);
    const Rows input = floats(take(4 * rows * width), rows, width), bias = {0};
    Weight weight = {take(channels * width), NULL, channels, width, groups, 256};
    weight.scales = take(4 * channels * groups);
    const long sizes[3][2] = {{rows, channels}, {rows, width}, {channels, width}};
    Rows results[3];
    for (int i = 0; i < 3; i++) results[i] = floats(malloc(4 * sizes[i][0] * sizes[i][1]), sizes[i][0], sizes[i][1]);
    kernels->multiply(&input, rounding, &weight, &bias, &results[0], 2);
    kernels->round_rows(&input, rounding, &results[1], 2);
    kernels->widen(&weight, &results[2], 2);
    for (int i = 0; i < 3; i++) fwrite(results[i].data, results[i].byte_stride, results[i].count, stdout);
    results[0].count = results[1].count = 1;
    kernels->multiply_plain(&results[1], &results[2], &results[0], 2);
    fwrite(results[0].data, 4, channels, stdout);
    memset((void *)weight.codes, 0, channels * width);
    kernels->encode(&results[2], &weight, 2);
    fwrite(weight.codes, width, channels, stdout);
    fputs(kernels->name, stderr);
}
