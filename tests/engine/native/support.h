/* What the two test programs share: an engine without ggml, and the choice of instruction sets. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "graph/program.h"

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fflush(stdout), fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

#define X(name) #name,
static const char *const op_names[] = {LS_OPS(X) "OTHER"};
#undef X

static ls_engine engine;

static const char *buffer_name(void *buffer) { return buffer ? "CPU" : ""; }

/* The kernels want these to exist, and must never call them. */
static void no_to_float(const void *from, float *to, int64_t n) { abort(); }
static void no_from_float(const float *from, void *to, int64_t n) { abort(); }
static void no_dot(int n, float *o, size_t a, const void *w, size_t b, const void *x, size_t c, int r) { abort(); }

/* Those that the arguments name, or without any, all that the CPU has. */
static bool is_wanted(int isa, int count, char **arguments) {
    for (int i = 1; i < count; i++)
        if (!strcmp(arguments[i], ls_isa_name(isa))) return true;
    return count == 1;
}
