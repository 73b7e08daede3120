/* ARM NEON with 8-bit matrix products: Apple M2, Snapdragon X, Cortex-A510 and later. */
#include "isa.h"

#ifdef LS_ARM
#include <arm_neon.h>

#ifdef __clang__
LS_TARGET_BEGIN("dotprod,i8mm")
#endif
#define DOT_TOKEN_PAIRS
#include "neon.h"

#include "attend.h"
#include "tile.h"
#include "update.h"
#ifdef __clang__
LS_TARGET_END
#endif

const ls_isa ls_neon_i8mm = LS_ISA("neon_i8mm");
#endif
