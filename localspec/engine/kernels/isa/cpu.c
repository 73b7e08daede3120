/* Finds the instruction sets that this CPU and its operating system allow. */
#define _DARWIN_C_SOURCE
#include "isa.h"

#ifdef LS_X86
#include <cpuid.h>
static void cpuid(unsigned leaf, unsigned subleaf, unsigned r[4]) {
    __cpuid_count(leaf, subleaf, r[0], r[1], r[2], r[3]);
}
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int detect(const ls_isa **found) {
    enum { EAX, EBX, ECX };
    const unsigned fma = 1u << 12, osxsave = 1u << 27, avx = 1u << 28, f16c = 1u << 29, avx2 = 1u << 5;
    const unsigned avx512_f_bw_vl = 1u << 16 | 1u << 30 | 1u << 31, avx512_vnni = 1u << 11, avx_vnni = 1u << 4;
    unsigned top[4], basic[4], extended[4], more[4] = {0};
    cpuid(0, 0, top);
    cpuid(1, 0, basic);
    if (top[EAX] < 7 || !has(basic[ECX], fma | osxsave | avx | f16c) || !has(saved_registers(), 0x06)) return 0;
    cpuid(7, 0, extended);
    if (!has(extended[EBX], avx2)) return 0;
    if (extended[EAX] >= 1) cpuid(7, 1, more);
    const bool avx512 = has(extended[EBX], avx512_f_bw_vl) && has(saved_registers(), 0xe6);
    int n = 0;
    if (avx512 && has(extended[ECX], avx512_vnni)) found[n++] = &ls_avx512_vnni;
    if (avx512) found[n++] = &ls_avx512;
    if (has(more[EAX], avx_vnni)) found[n++] = &ls_avx_vnni;
    found[n++] = &ls_avx2;
    return n;
}

#elif defined(LS_ARM)
#if defined(__APPLE__)
#include <sys/sysctl.h>
static bool has_dot_product(void) { return true; }
static bool has_matrix_product(void) {
    int has = 0;
    return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &(size_t){sizeof has}, NULL, 0) && has;
}
#elif defined(_WIN32)
#include <windows.h>
static bool has_dot_product(void) { return IsProcessorFeaturePresent(43 /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */); }
static bool has_matrix_product(void) { return false; }
#elif defined(__linux__)
#include <sys/auxv.h>
static bool has_dot_product(void) { return getauxval(AT_HWCAP) >> 20 & 1; /* HWCAP_ASIMDDP */ }
static bool has_matrix_product(void) { return getauxval(AT_HWCAP2) >> 13 & 1; /* HWCAP2_I8MM */ }
#else
static bool has_dot_product(void) { return false; }
static bool has_matrix_product(void) { return false; }
#endif

static int detect(const ls_isa **found) {
    int n = 0;
    if (has_dot_product() && has_matrix_product()) found[n++] = &ls_neon_i8mm;
    if (has_dot_product()) found[n++] = &ls_neon;
    return n;
}

#else
static int detect(const ls_isa **found) { return 0; }
#endif

const ls_isa *ls_isa_at(int index) {
    const ls_isa *found[5];
    const int n = detect(found);
    found[n] = &ls_scalar;
    return index >= 0 && index <= n ? found[index] : NULL;
}
