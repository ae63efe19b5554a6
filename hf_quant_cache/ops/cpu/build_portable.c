/* The kernels in the compiler's own vectors: SSE2, NEON, or whatever the build flags allow. */
#include "attend.h"
#include "transfer.h"

const Kernels portable_kernels = {"portable", transfer, scatter, attend};
