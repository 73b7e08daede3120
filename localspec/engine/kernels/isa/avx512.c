/* AVX-512 without VNNI, as on Skylake servers. */
#include "isa.h"

#ifdef LS_X86
#include <immintrin.h>

LS_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512vl")
#define LANES 16
#include "x86.h"

#include "attend.h"
#include "tile.h"
#include "update.h"
LS_TARGET_END

const ls_isa ls_avx512 = LS_ISA("avx512");
#endif
