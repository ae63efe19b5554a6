/* The same eight lanes as with AVX2, but twice the registers and an integer multiply-add that accumulates. */
#include "kernels.h"

#if defined(__x86_64__)
#define HQC_TARGET "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni"
#define HQC_AVX512
#include "build_x86.h"

const Kernels avx512_kernels = {"avx512", write_states, scatter_states, read_states, attend};
#endif
