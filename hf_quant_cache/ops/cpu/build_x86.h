/* One build of the kernels for the x86 features in HQC_TARGET. The binding checks for those before it calls in. */
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "parallel.h"

#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)

#if defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(HQC_TARGET))), apply_to = function))
#else
PRAGMA(GCC target(HQC_TARGET))
#endif

#include "attend.h"
#include "read.h"
#include "write.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
