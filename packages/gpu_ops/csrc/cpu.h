/* Which instructions an x86-64 CPU has, and its operating system allows. */
#ifndef TRAINRIG_CPU_H
#define TRAINRIG_CPU_H
#ifdef TRAINRIG_X86

#include <cpuid.h>
#include <stdbool.h>

/* With F16C. Not every compiler's __builtin_cpu_supports knows that, so CPUID is asked for it. */
static inline bool cpu_has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2");
}

static inline bool cpu_has_fma(void) { return __builtin_cpu_supports("fma"); }

/* The parts of AVX-512 that every CPU with it has, apart from Xeon Phi. */
static inline bool cpu_has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static inline bool cpu_has_avx512_bf16(void) {
    enum { BF16_IN_EAX = 1 << 5 }; /* of leaf 7, subleaf 1 */
    unsigned eax, ebx, ecx, edx;
    return cpu_has_avx512() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) &&
           (eax & BF16_IN_EAX);
}

#endif
#endif
