/* AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4. */
#include "isa.h"

#ifdef LS_X86
#include <immintrin.h>

LS_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")
#define LANES 16
#define DOT_BYTES _mm512_dpbusd_epi32
#define DOT_WORDS _mm512_dpwssd_epi32
#include "x86.h"

#include "attend.h"
#include "tile.h"
#include "update.h"
LS_TARGET_END

const ls_isa ls_avx512_vnni = LS_ISA("avx512_vnni");
#endif
