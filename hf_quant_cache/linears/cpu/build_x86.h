/* The FP8 kernels for the x86 features in HQC_TARGET. */
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../../ops/cpu/parallel.h"

#define WITH_TEXT(text) _Pragma(#text)
#ifdef __clang__
#define TARGET(features) WITH_TEXT(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#define TARGET(features) WITH_TEXT(GCC target(features))
#endif

TARGET(HQC_TARGET)
#include "product.h"
#include "unquantized.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
