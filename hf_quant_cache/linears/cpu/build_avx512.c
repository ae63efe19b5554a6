#include "linear.h"

#ifdef __x86_64__
#ifndef HQC_TARGET /* The tests also compile it without these instructions. */
#define HQC_TARGET "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq"
#endif
#define HQC_AVX512
#include "build_x86.h"

const LinearKernels avx512_linear = {"avx512", multiply, round_rows, widen, encode, multiply_plain};
#endif
