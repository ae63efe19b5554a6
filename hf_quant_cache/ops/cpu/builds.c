/* Which builds of the kernels this processor can run. */
#include <string.h>

#include "kernels.h"

#ifdef HQC_HAS_DOTPROD_BUILD
#include <sys/auxv.h>
#endif

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, dotprod_kernels;

const Kernels *choose_kernels(const char *name) {
    const Kernels *usable[3] = {&portable_kernels};
    int count = 1;
#if defined(__x86_64__)
    /* Every processor with AVX2 and FMA has F16C, and every one with VNNI and VL has BW and DQ. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable[count++] = &avx2_kernels;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl")) usable[count++] = &avx512_kernels;
#elif defined(HQC_HAS_DOTPROD_BUILD)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = &dotprod_kernels;
#endif
    for (int i = 0; name && i < count; i++)
        if (strcmp(name, usable[i]->name) == 0) return usable[i];
    return usable[count - 1];
}
