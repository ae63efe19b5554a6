/* The kernels for x86 processors with AVX2, FMA and F16C. The binding checks for those before it calls in. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define HQC_AVX2
#include "attend.h"
#include "transfer.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx2_kernels = {"avx2", transfer, scatter, attend};
#endif
