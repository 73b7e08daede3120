/* AVX-VNNI: byte dot products on 256-bit registers, as on Intel since Alder Lake. */
#include "isa.h"

#ifdef LS_X86
#include <immintrin.h>

LS_TARGET_BEGIN("avx2,fma,f16c,avxvnni")
#define LANES 8
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#define DOT_WORDS _mm256_dpwssd_avx_epi32
#include "x86.h"

#include "attend.h"
#include "tile.h"
#include "update.h"
LS_TARGET_END

const ls_isa ls_avx_vnni = LS_ISA("avx_vnni");
#endif
