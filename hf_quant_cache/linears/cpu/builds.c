/* The build in the compiler's own vectors, which are NEON on Arm, and the choice between the builds. */
#include "../../ops/cpu/parallel.h"
#include "product.h"
#include "unquantized.h"

#ifdef __aarch64__
static const LinearKernels baseline = {"neon", multiply, round_rows, widen, encode, multiply_plain};
#else
static const LinearKernels baseline = {"portable", multiply, round_rows, widen, encode, multiply_plain};
#endif

extern const LinearKernels avx2_linear, avx512_linear, bfloat16_linear;

const LinearKernels *choose_linear_kernels(const char *name) {
    const LinearKernels *best = &baseline;
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA has F16C, and every one with BW has VL and DQ. */
    const LinearKernels *wider[] = {&avx2_linear, &avx512_linear, &bfloat16_linear};
    const bool runs[] = {__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
                         __builtin_cpu_supports("avx512bw"),
                         __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")};
    for (int i = 0; i < 3 && runs[i] && !(name && strcmp(name, best->name) == 0); i++) best = wider[i];
#endif
    return best;
}
