/* AVX-512 with its bfloat16 products and its tables of bytes. */
#include "linear.h"

#ifdef __x86_64__
#define HQC_TARGET "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vbmi,avx512bf16"
#define HQC_AVX512
#define HQC_BFLOAT16_PRODUCTS
#include "build_x86.h"

extern const LinearKernels avx512_linear;
const LinearKernels bfloat16_linear = {"avx512_bf16", multiply,       round_rows,    widen,
                                       encode,        multiply_plain, &avx512_linear};
#endif
