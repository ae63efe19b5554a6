/* NEON with the dot products of Armv8.2. Where the build flags promise those, as Apple's do, "portable" has them. */
#include "kernels.h"

#ifdef HQC_HAS_DOTPROD_BUILD
#pragma GCC target("arch=armv8.2-a+dotprod")
#include "attend.h"
#include "read.h"
#include "write.h"

const Kernels dotprod_kernels = {"dotprod", write_states, scatter_states, read_states, attend};
#endif
