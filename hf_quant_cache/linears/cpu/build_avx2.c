#include "linear.h"

#ifdef __x86_64__
#define HQC_TARGET "avx2,fma,f16c"
#define HQC_AVX2
#include "build_x86.h"

const LinearKernels avx2_linear = {"avx2", multiply, round_rows, widen, encode, multiply_plain};
#endif
