/* What the kernels know of ggml. binding.py fills `ls_engine`, and tests/engine/test_pinned.py checks the rest. */
#pragma once

#include "os/portable.h"

enum { LS_TYPE_LIMIT = 64, LS_CUSTOM_BYTES = 24, LS_USAGE_WEIGHTS = 1, LS_HINT_HADAMARD = 1 };
enum { LS_FLAG_OUTPUT = 2, LS_FLAG_COMPUTE = 16, LS_FLAG_OURS = 1 << 11 /* in place of COMPUTE, which we cleared */ };

/* Type numbers are part of the GGUF format, so they do not move between releases. */
// clang-format off
enum {
    T_F32 = 0, T_F16 = 1, T_Q4_0 = 2, T_Q4_1 = 3, T_Q5_0 = 6, T_Q5_1 = 7, T_Q8_0 = 8, T_Q2_K = 10, T_Q3_K = 11,
    T_Q4_K = 12, T_Q5_K = 13, T_Q6_K = 14, T_IQ2_XXS = 16, T_IQ2_XS = 17, T_IQ3_XXS = 18, T_IQ1_S = 19, T_IQ4_NL = 20,
    T_IQ3_S = 21, T_IQ2_S = 22, T_IQ4_XS = 23, T_I32 = 26, T_I64 = 27, T_IQ1_M = 29, T_BF16 = 30, T_MXFP4 = 39,
    T_EXPANDED = LS_TYPE_LIMIT - 1, /* our own: see grids.h */
};

/* ggml's operations by the names that it gives them. Any other is left to ggml. */
#define LS_OPS(X) \
    X(NONE) X(VIEW) X(RESHAPE) X(PERMUTE) X(TRANSPOSE) X(MUL_MAT) X(MUL_MAT_ID) X(FLASH_ATTN_EXT) X(RMS_NORM) X(NORM) \
    X(L2_NORM) X(ROPE) X(ADD) X(SUB) X(MUL) X(DIV) X(ADD_ID) X(SCALE) X(CLAMP) X(SUM_ROWS) X(SOFT_MAX) X(ARGSORT) \
    X(GET_ROWS) X(SET_ROWS) X(CPY) X(CONT) X(DUP) X(SILU) X(GELU) X(GELU_QUICK) X(SIGMOID) X(TANH) X(SWIGLU) X(GEGLU) \
    X(GEGLU_QUICK) X(SWIGLU_OAI) X(CONCAT) X(FILL) X(REPEAT) X(PAD) X(SQR) X(RELU) X(NEG) X(EXP) X(SOFTPLUS) \
    X(GATED_DELTA_NET) X(SSM_SCAN) X(SSM_CONV) X(ARANGE)
// clang-format on
#define X(name) OP_##name,
typedef enum { LS_OPS(X) OP_OTHER } ls_op;
#undef X

typedef struct ls_tensor {
    int32_t type;
    void *buffer;
    int64_t ne[4]; /* elements along each axis */
    size_t nb[4];  /* stride of each axis, in bytes */
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    struct ls_tensor *src[10];
    struct ls_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
} ls_tensor;

typedef struct {
    int64_t block; /* elements in a block */
    size_t block_bytes;
    void (*to_float)(const void *from, float *to, int64_t n);
    void (*from_float)(const float *from, void *to, int64_t n);
    void (*dot)(int n, float *out, size_t, const void *weights, size_t, const void *x, size_t, int rows);
    int32_t dot_type;    /* the type that `dot` wants x in */
    const uint8_t *grid; /* of a gridded type, once a model needs it */
} ls_type;

typedef struct {
    size_t bytes;
    void *memory;
    bool no_data;
} ls_context_params;

typedef struct {
    size_t work_bytes;
    void *work;
    int threads;
    void *pool, *abort, *abort_data;
    bool reference;
} ls_plan;

typedef struct {
    const char *(*op_name)(const ls_tensor *node); /* of its operation, or of its kind of activation */
    /* To run a node that is not ours */
    size_t graph_bytes; /* that a context needs for a graph of one node */
    void *(*context_new)(ls_context_params params);
    void (*context_free)(void *context);
    void *(*graph_new)(void *context, size_t nodes, bool gradients);
    void (*graph_add)(void *graph, ls_tensor *node);
    ls_plan (*graph_plan)(const void *graph, int threads, void *pool);
    int (*graph_compute)(void *graph, ls_plan *plan);

    int (*buffer_usage)(void *buffer);
    const char *(*buffer_name)(void *buffer);
    void *(*buffer_base)(void *buffer);
    size_t (*buffer_bytes)(void *buffer);
    bool (*buffer_is_host)(void *buffer);
    ls_type types[LS_TYPE_LIMIT];
} ls_engine;
