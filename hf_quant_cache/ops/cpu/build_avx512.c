/* Sixteen lanes, and integer multiply-adds that accumulate. */
#include "kernels.h"

#if defined(__x86_64__)
#ifndef HQC_TARGET /* The tests also compile it without these instructions. */
#define HQC_TARGET "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni"
#endif
#define HQC_AVX512
#include "build_x86.h"

extern const Kernels avx2_kernels;
const Kernels avx512_kernels = {"avx512", write_states, scatter_states, read_states, attend, &avx2_kernels};
#endif
