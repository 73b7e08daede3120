/* The definitions of exp, log and their kin. The system's maths library rounds them differently on each
 * platform, so these use only operations that IEEE 754 fixes to the bit. */
#pragma once

#include <math.h>

#include "os/portable.h"

/* exp(x) for x <= 0 is 2^n * p(r), where x = n ln 2 + r and p is the Taylor series; below LS_EXP_FLOOR, 0. */
#define LS_EXP_FLOOR -60.0f
#define LS_LOG2_E 0x1.715476p+0f
#define LS_LN2_HIGH 0x1.62e4p-1f
#define LS_LN2_LOW 0x1.7f7d1cp-20f
#define LS_LN2 0x1.62e42fefa39efp-1
#define LS_PI 0x1.921fb54442d18p+1
#define LS_ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the low bits */
static const float ls_exp_series[7] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};

/* Softmax weights are taken relative to a whole power of two, so that sums of them can be rescaled exactly. */
LS_INLINE float ls_exponent_above(float score) { return ceilf(score * LS_LOG2_E); }
LS_INLINE float ls_score_of_exponent(float exponent, float top) { return LS_MAX(exponent * (float)LS_LN2, top); }
LS_INLINE float ls_power_of_two(float exponents) {
    return exponents > -100 ? ls_from_bits((uint32_t)(127 + (int)exponents) << 23) : 0;
}

float ls_exp(float x); /* x <= 80 */
float ls_tanh(float x);
float ls_sigmoid(float x);
float ls_sum(const float *x, int64_t n);
float ls_dot(const float *x, const float *y, int64_t n);
float ls_softplus(float x);
uint16_t ls_to_half(float x);

/* To about 1e-15, for rope's angles and the sampler's random numbers. */
double ls_log(double x); /* x is positive and normal */
double ls_wide_exp(double x);
void ls_sincos(double angle, double *cosine, double *sine);

float ls_alibi_slope(float max_bias, int head, int heads);
