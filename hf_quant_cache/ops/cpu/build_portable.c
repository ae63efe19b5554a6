/* The kernels in the compiler's own vectors: SSE2, NEON, or whatever the build flags allow. */
#include "attend.h"
#include "read.h"
#include "write.h"

const Kernels portable_kernels = {"portable", write_states, scatter_states, read_states, attend};
