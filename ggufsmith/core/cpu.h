/* Which instruction sets this processor runs. */
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
static inline unsigned cpuid_7(int leaf, int reg) {
    unsigned r[4] = {0};
    __get_cpuid_count(7, leaf, r, r + 1, r + 2, r + 3);
    return r[reg];
}
#define cpu_has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define cpu_has_avxvnni() (cpu_has_avx2() && cpuid_7(1, 0) >> 4 & 1)
#define cpu_has_avx512()                                                        \
    (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && \
     __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
#define cpu_has_avx512vnni() (cpu_has_avx512() && cpuid_7(0, 2) >> 11 & 1)
#else
#define cpu_has_avx2() 0
#define cpu_has_avxvnni() 0
#define cpu_has_avx512() 0
#define cpu_has_avx512vnni() 0
#endif

#if defined(__x86_64__) && defined(__linux__) /* where a process must ask for the tile registers */
#include <sys/syscall.h>
#include <unistd.h>
#define cpu_has_amx() (cpu_has_avx512vnni() && cpuid_7(0, 3) >> 25 & 1 && !syscall(SYS_arch_prctl, 0x1023, 18))
#else
#define cpu_has_amx() 0
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define cpu_has_neon_dot() (getauxval(AT_HWCAP) >> 20 & 1)
#elif defined(__aarch64__) && defined(__APPLE__)
#define cpu_has_neon_dot() 1
#else
#define cpu_has_neon_dot() 0
#endif
