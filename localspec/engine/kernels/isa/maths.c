/* See maths.h. */
#include "maths.h"

float ls_exp(float x) {
    if (x <= LS_EXP_FLOOR) return 0;
    const float shifted = fmaf(x, LS_LOG2_E, LS_ROUNDER), n = shifted - LS_ROUNDER;
    const float r = fmaf(n, -LS_LN2_LOW, fmaf(n, -LS_LN2_HIGH, x));
    float series = ls_exp_series[0];
    for (int i = 1; i < 7; i++) series = fmaf(series, r, ls_exp_series[i]);
    return series * ls_from_bits((ls_u32(&shifted) + 127) << 23);
}

float ls_tanh(float x) {
    const float e = ls_exp(-2 * fabsf(x)), size = (1 - e) / (1 + e);
    return x <= 0 ? 0 - size : size;
}

float ls_sigmoid(float x) {
    const float e = ls_exp(0 - fabsf(x));
    return (x <= 0 ? e : 1) / (1 + e);
}

enum { PARTS = 32 };

/* Interleaved partial sums, which compilers can vectorise without changing them, and then a fixed tree. */
LS_INLINE float sum_of(const float *x, const float *y, int64_t n, bool products) {
    float parts[PARTS] = {0};
    int64_t at = 0;
    for (; at + PARTS <= n; at += PARTS)
        for (int i = 0; i < PARTS; i++) parts[i] += products ? x[at + i] * y[at + i] : x[at + i];
    for (int i = 0; at + i < n; i++) parts[i] += products ? x[at + i] * y[at + i] : x[at + i];
    LS_FOR(int level = 1; level <= 5; level++)
        for (int i = 0; i < PARTS >> level; i++) parts[i] += parts[i + (PARTS >> level)];
    return parts[0];
}

float ls_sum(const float *x, int64_t n) { return sum_of(x, x, n, false); }
float ls_dot(const float *x, const float *y, int64_t n) { return sum_of(x, y, n, true); }

/* To the nearest, and to even on a tie. */
uint16_t ls_to_half(float x) {
    const uint32_t sign = ls_u32(&x) >> 16 & 0x8000, size = ls_u32(&x) & 0x7fffffff;
    if (size >= 0x477ff000) return (uint16_t)(sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (size >= 0x38800000) return (uint16_t)(sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13);
    const float rounded = ls_from_bits(size) + 0.5f; /* whose last place is the smallest half */
    return (uint16_t)(sign | (ls_u32(&rounded) & 0x7ff));
}

static double nearest(double x) { return x + 0x1.8p52 - 0x1.8p52; }

/* x = 2^n * m with m near 1, and log m = 2 artanh((m - 1) / (m + 1)). */
double ls_log(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    const int64_t n = (int64_t)((bits + 0x00095f619980c433ull) >> 52) - 1023; /* rounds up from the root of 2 */
    bits -= (uint64_t)n << 52;
    memcpy(&x, &bits, sizeof x);
    const double z = (x - 1) / (x + 1), square = z * z;
    double series = 0;
    LS_FOR(int odd = 21; odd > 0; odd -= 2) series = series * square + 1.0 / odd;
    return (double)n * LS_LN2 + 2 * z * series;
}

double ls_wide_exp(double x) {
    if (!(fabs(x) < 700)) return x < 0 ? 0 : x * HUGE_VAL;
    const double n = nearest(x / LS_LN2), r = x - n * LS_LN2;
    const uint64_t bits = (uint64_t)((int64_t)n + 1023) << 52;
    double series = 1, power;
    LS_FOR(int i = 13; i > 0; i--) series = 1 + series * r * (1.0 / i);
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

float ls_softplus(float x) { return x < 20 ? (float)ls_log(1 + ls_wide_exp(x)) : x; }

void ls_sincos(double angle, double *cosine, double *sine) {
    const double quarters = fabs(angle) < 1e15 ? nearest(angle * (2 / LS_PI)) : 0;
    const double r = angle - quarters * 0x1.921fb544p+0 - quarters * 0x1.0b4611a626331p-34, square = r * r;
    double c = 1, s = 1;
    LS_UNROLL for (int i = 14; i > 0; i -= 2) {
        c = 1 - c * square * (1.0 / (i * (i - 1)));
        s = 1 - s * square * (1.0 / (i * (i + 1)));
    }
    const double around[5] = {s * r, c, -s * r, -c, s * r};
    *sine = around[(int64_t)quarters & 3];
    *cosine = around[((int64_t)quarters & 3) + 1];
}

/* ALiBi's slopes (arXiv 2108.12409): a geometric series, with a second one for heads past a power of two. */
float ls_alibi_slope(float max_bias, int head, int heads) {
    if (max_bias <= 0) return 1;
    int power = 1;
    while (2 * power <= heads) power *= 2;
    const double step = head < power ? head + 1 : head - power + 0.5;
    return (float)ls_wide_exp(-max_bias * step / power * LS_LN2);
}
