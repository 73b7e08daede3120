/* Stands in for the compiler's header, so that SIMDe runs the instruction sets that this CPU lacks. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <math.h>
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include "isa/maths.h"

#undef LS_TARGET_BEGIN
#undef LS_TARGET_END
#define LS_TARGET_BEGIN(features)
#define LS_TARGET_END

/* What SIMDe 0.7 lacks. Its fused multiply-add also rounds twice, which real hardware does not. */
#define LANEWISE(function, Out, OutLane, In, InLane, value) \
    static __attribute__((unused)) Out function(In packed) { \
        InLane in[sizeof(In) / sizeof(InLane)]; \
        OutLane out[sizeof(Out) / sizeof(OutLane)]; \
        Out result; \
        memcpy(in, &packed, sizeof in); \
        for (size_t i = 0; i < sizeof out / sizeof *out; i++) out[i] = value; \
        memcpy(&result, out, sizeof out); \
        return result; \
    }
#define FUSED(function, Vector) \
    static __attribute__((unused)) Vector function(Vector a, Vector b, Vector c) { \
        for (size_t i = 0; i < sizeof a / sizeof(float); i++) c[i] = fmaf(a[i], b[i], c[i]); \
        return c; \
    }

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtph_ps
#undef _mm256_cvtph_ps
#undef _mm256_cvtps_ph
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
LANEWISE(_mm512_cvtepu8_epi32, __m512i, int32_t, __m128i, uint8_t, in[i])
LANEWISE(_mm512_cvtepi8_epi32, __m512i, int32_t, __m128i, int8_t, in[i])
LANEWISE(_mm512_cvtepu16_epi32, __m512i, int32_t, __m256i, uint16_t, in[i])
LANEWISE(_mm512_cvtepi32_ps, __m512, float, __m512i, int32_t, (float)in[i])
LANEWISE(_mm512_cvtph_ps, __m512, float, __m256i, uint16_t, ls_from_half(in[i]))
LANEWISE(_mm256_cvtph_ps, __m256, float, __m128i, uint16_t, ls_from_half(in[i]))
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_epi16
LANEWISE(_mm512_cvtepi32_epi8, __m128i, uint8_t, __m512i, uint32_t, (uint8_t)in[i])
LANEWISE(_mm512_cvtepi32_epi16, __m256i, uint16_t, __m512i, uint32_t, (uint16_t)in[i])
LANEWISE(nearest_halves, __m128i, uint16_t, __m256, float, ls_to_half(in[i]))
#define _mm256_cvtps_ph(floats, rounding) nearest_halves(floats)
FUSED(_mm256_fmadd_ps, __m256)
FUSED(_mm512_fmadd_ps, __m512)
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_dpwssd_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#define _mm512_dpwssd_epi32(sum, a, b) _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
