/* ARM NEON with the dot product extension: Apple silicon, Snapdragon X, Cortex-A55 and later. */
#include "isa.h"

#ifdef LS_ARM
#include <arm_neon.h>

#ifdef __clang__
LS_TARGET_BEGIN("dotprod")
#endif
#include "neon.h"

#include "attend.h"
#include "tile.h"
#include "update.h"
#ifdef __clang__
LS_TARGET_END
#endif

const ls_isa ls_neon = LS_ISA("neon");
#endif
