#include "kernels.h"

#if defined(__x86_64__)
#define HQC_TARGET "avx2,fma,f16c"
#define HQC_AVX2
#include "build_x86.h"

const Kernels avx2_kernels = {"avx2", write_states, scatter_states, read_states, attend};
#endif
