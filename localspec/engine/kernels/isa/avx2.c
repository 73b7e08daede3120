/* AVX2 with FMA and F16C: Intel since Haswell, and every AMD Zen. */
#include "isa.h"

#ifdef LS_X86
#include <immintrin.h>

LS_TARGET_BEGIN("avx2,fma,f16c")
#define LANES 8
#include "x86.h"

#include "attend.h"
#include "tile.h"
#include "update.h"
LS_TARGET_END

const ls_isa ls_avx2 = LS_ISA("avx2");
#endif
