/* Replaces the kernels' cpu.c: under emulation every x86 instruction set runs. */
#include "isa/isa.h"

const ls_isa *ls_isa_at(int index) {
    const ls_isa *all[] = {&ls_avx512_vnni, &ls_avx512, &ls_avx_vnni, &ls_avx2, &ls_scalar};
    return index >= 0 && index < 5 ? all[index] : NULL;
}
