/* exp and the activations on vectors of eight floats (`f8`), written once for every instruction set. */
#pragma once

LS_INLINE f8 f8_exp(f8 x) {
    const f8 floor = f8_splat(LS_EXP_FLOOR), rounder = f8_splat(LS_ROUNDER);
    const f8 shifted = f8_fma(x, f8_splat(LS_LOG2_E), rounder), n = f8_sub(shifted, rounder);
    const f8 r = f8_fma(n, f8_splat(-LS_LN2_LOW), f8_fma(n, f8_splat(-LS_LN2_HIGH), x));
    f8 series = f8_splat(ls_exp_series[0]);
    LS_FOR(int i = 1; i < 7; i++) series = f8_fma(series, r, f8_splat(ls_exp_series[i]));
    return f8_if_at_most(x, floor, f8_splat(0), f8_mul(series, f8_power_of_two(shifted)));
}

LS_INLINE f8 f8_size(f8 x) { return f8_max(x, f8_sub(f8_splat(0), x)); }

LS_INLINE f8 f8_tanh(f8 x) {
    const f8 zero = f8_splat(0), one = f8_splat(1);
    const f8 e = f8_exp(f8_mul(f8_splat(-2), f8_size(x)));
    const f8 size = f8_div(f8_sub(one, e), f8_add(one, e));
    return f8_if_at_most(x, zero, f8_sub(zero, size), size);
}

LS_INLINE f8 f8_sigmoid(f8 x) {
    const f8 zero = f8_splat(0), one = f8_splat(1), e = f8_exp(f8_sub(zero, f8_size(x)));
    return f8_div(f8_if_at_most(x, zero, e, one), f8_add(one, e));
}

LS_INLINE f8 f8_activated(ls_activation how, int kind, f8 x, f8 up) {
    const f8 slope = f8_splat(how.slope), limit = f8_splat(how.limit), lowest = f8_splat(-how.limit);
    if (kind == LS_EXP) return f8_exp(f8_mul(f8_sub(x, limit), slope));
    if (kind == LS_TANH) return f8_tanh(x);
    if (kind == LS_SIGMOID) return f8_sigmoid(x);
    if (kind == LS_CLAMPED_SWISH) {
        x = f8_if_at_most(limit, x, limit, x);
        up = f8_add(f8_if_at_most(limit, up, limit, f8_if_at_most(up, lowest, lowest, up)), f8_splat(1));
    }
    return f8_mul(f8_mul(x, f8_sigmoid(f8_mul(x, f8_fma(f8_mul(f8_splat(how.cubic), x), x, slope)))), up);
}

LS_INLINE void activate_as(ls_activation how, int kind, const float *x, const float *up, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i += 8)
        f8_store(out + i, f8_activated(how, kind, f8_load(x + i), up ? f8_load(up + i) : f8_splat(1)));
}

static void activate(const ls_activation *how, const float *x, const float *up, float *out, int64_t n) {
    const int64_t whole = n / 8 * 8;
    if (how->kind == LS_SWISH) activate_as(*how, LS_SWISH, x, up, out, whole);
    else if (how->kind == LS_EXP) activate_as(*how, LS_EXP, x, NULL, out, whole);
    else activate_as(*how, how->kind, x, up, out, whole);
    if (whole < n) ls_scalar.activate(how, x + whole, up ? up + whole : NULL, out + whole, n - whole);
}

static void to_halves(const float *x, uint16_t *halves, int64_t n) {
    const int64_t whole = n / 8 * 8;
    for (int64_t i = 0; i < whole; i += 8) f8_store_halves(halves + i, f8_load(x + i));
    for (int64_t i = whole; i < n; i++) halves[i] = ls_to_half(x[i]);
}
