/* The few things that compilers and operating systems spell differently. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef __GNUC__
#error "The kernels need gcc or clang."
#endif

#if defined(__x86_64__)
#define LS_X86 1
#elif defined(__aarch64__)
#define LS_ARM 1
#endif

#ifdef _WIN32
#define LS_API __declspec(dllexport)
#else
#define LS_API __attribute__((visibility("default")))
#endif

#define LS_PRAGMA(text) _Pragma(#text)

#define LS_INLINE static inline __attribute__((always_inline, unused))
#define LS_PREFETCH(address) __builtin_prefetch((const void *)(address))
#define LS_PREFETCH_FAR(address) __builtin_prefetch((const void *)(address), 0, 2) /* into the second cache */
#ifdef LS_X86 /* the builtin needs a compiler flag for this; x86-64 CPUs without the instruction skip it */
#define LS_PREFETCH_TO_WRITE(address) __asm__ volatile("prefetchw (%0)" : : "r"(address))
#else
#define LS_PREFETCH_TO_WRITE(address) __builtin_prefetch((const void *)(address), 1)
#endif
#ifdef __clang__
#define LS_UNROLL LS_PRAGMA(unroll)
#define LS_UNROLL_BY(n) LS_PRAGMA(unroll n)
#define LS_TARGET_BEGIN(features) \
    LS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LS_TARGET_END LS_PRAGMA(clang attribute pop)
#else
#define LS_UNROLL LS_PRAGMA(GCC unroll 16)
#define LS_UNROLL_BY(n) LS_PRAGMA(GCC unroll n)
#define LS_TARGET_BEGIN(features) LS_PRAGMA(GCC push_options) LS_PRAGMA(GCC target(features))
#define LS_TARGET_END LS_PRAGMA(GCC pop_options)
#endif

/* The compiler then knows nothing of the value, so it can neither reuse loads nor regroup a chain of sums. */
#define LS_FORGET(pointer) __asm__ volatile("" : "+r"(pointer))
#define LS_KEEP_VECTOR(vector) __asm__ volatile("" : "+v"(vector))

LS_INLINE void ls_relax(void) {
#if defined(LS_X86)
    __asm__ volatile("pause");
#elif defined(LS_ARM)
    __asm__ volatile("yield");
#endif
}

/* Sequentially consistent, but for `ls_publish`, which only releases. */
LS_INLINE uint64_t ls_load(const uint64_t *at) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }
LS_INLINE void ls_store(uint64_t *at, uint64_t value) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); }
LS_INLINE void ls_publish(uint64_t *at, uint64_t value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
LS_INLINE uint64_t ls_add(uint64_t *at, uint64_t value) { return __atomic_add_fetch(at, value, __ATOMIC_SEQ_CST); }
LS_INLINE bool ls_swap(uint64_t *at, uint64_t old, uint64_t value) {
    return __atomic_compare_exchange_n(at, &old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

#ifdef LS_COMPACT /* for sanitizers and emulation, under which the specialised code takes minutes to compile */
#undef LS_INLINE
#undef LS_UNROLL
#undef LS_UNROLL_BY
#undef LS_KEEP_VECTOR
#define LS_KEEP_VECTOR(vector) ((void)0)
#define LS_INLINE static __attribute__((noinline, unused))
#define LS_UNROLL
#define LS_UNROLL_BY(n)
#endif

/* A loop that is unrolled whole, and one that is unrolled n times. */
#define LS_FOR(...) LS_UNROLL for (__VA_ARGS__)
#define LS_FOR_BY(n, ...) LS_UNROLL_BY(n) for (__VA_ARGS__)

#define LS_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LS_MAX(a, b) ((a) > (b) ? (a) : (b))
#define LS_CEIL(n, step) (((n) + (step) - 1) / (step))
#define LS_ROUND_UP(n, step) (LS_CEIL(n, step) * (step))

LS_INLINE uint16_t ls_u16(const void *at) {
    uint16_t v;
    memcpy(&v, at, sizeof v);
    return v;
}
LS_INLINE uint32_t ls_u32(const void *at) {
    uint32_t v;
    memcpy(&v, at, sizeof v);
    return v;
}
LS_INLINE float ls_from_bits(uint32_t bits) {
    float v;
    memcpy(&v, &bits, sizeof v);
    return v;
}

LS_INLINE float ls_from_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest >= 0x7c00) return ls_from_bits(sign | 0x7f800000 | (rest & 0x3ff) << 13);
    if (rest >= 0x400) return ls_from_bits(sign | ((rest << 13) + (112u << 23)));
    return (sign ? -0x1p-24f : 0x1p-24f) * (float)rest;
}

/* pages.c */
void *ls_pages_new(size_t bytes); /* zeroed, and on huge pages where the system has them */
void ls_pages_free(void *pages, size_t bytes);
bool ls_pages_lock(void *start, size_t bytes);
void ls_pages_evict(const void *start, size_t bytes); /* of a file mapping: a later read brings them back */
void ls_pages_keep_small(void *start, size_t bytes);
void ls_pages_renew(void *start, size_t bytes); /* of zeros: have them come back as huge pages, where possible */

/* threads.c */
double ls_seconds(void);
bool ls_thread_start(void (*serve)(int), int argument); /* it never ends, and takes no signals */
void *ls_semaphore_new(void);                           /* posting it never waits */
void ls_semaphore_post(void *semaphore);
void ls_semaphore_wait(void *semaphore);
void ls_pool_lock(void (*after_fork)(void)); /* one lock for the process. A forked child starts with it free. */
void ls_pool_unlock(void);
