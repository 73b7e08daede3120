/* Runs the kernels without llama.cpp, through the hook, on seeded and on extreme inputs.
 * Prints "instruction-set case digest" for each wanted instruction set. Equal cases must have equal digests. */
#include "support.h"

static int threads, options = LS_REPACK | LS_TILES;
static ls_hook *hook;
static uint64_t state, digest;
static void *owned[64];
static int owned_count;

static uint32_t next(void) {
    return (uint32_t)((state = state * 6364136223846793005ull + 1442695040888963407ull) >> 33);
}
static float uniform(void) { return (float)(next() % 4001) / 1000 - 2; }
static uint16_t small_half(void) { return (uint16_t)((next() & 0x83ff) | (11 + next() % 5) << 10); }

static const char *op_name(const ls_tensor *t) { return op_names[t->op]; }
static int usage(void *buffer) { return buffer == &engine ? LS_USAGE_WEIGHTS : 0; }

/* Exactly as large as its shape, so that a sanitizer sees any access past it. */
static ls_tensor *tensor(int type, int64_t ne0, int64_t ne1, int64_t ne2) {
    ls_tensor *t = owned[owned_count++] = calloc(1, sizeof *t);
    const ls_type *traits = &engine.types[type];
    const size_t row = (size_t)(ne0 / traits->block) * traits->block_bytes;
    *t = (ls_tensor){.type = type,
                     .ne = {ne0, ne1, ne2, 1},
                     .nb = {traits->block_bytes, row, row * (size_t)ne1, row * (size_t)(ne1 * ne2)}};
    t->data = owned[owned_count++] = calloc(1, t->nb[3]);
    return t;
}

/* Random bytes, or `pattern` everywhere, with finite scales wherever the type keeps them. */
static ls_tensor *filled(ls_tensor *t, int pattern) {
    for (uint8_t *block = t->data; block < (uint8_t *)t->data + t->nb[3]; block += t->nb[0]) {
        for (size_t i = 0; i < t->nb[0]; i++) block[i] = (uint8_t)(pattern < 0 ? next() : (uint32_t)pattern);
        const float value = uniform();
        const uint16_t halves[2] = {small_half(), small_half()};
        const size_t at = t->type == T_Q2_K ? 80 : t->type == T_Q3_K ? 108 : t->type == T_Q6_K ? 208 : 0;
        if (t->type == T_F32) memcpy(block, &value, 4);
        else if (t->type == T_BF16) memcpy(block, (const uint8_t *)&value + 2, 2);
        else if (t->type == T_MXFP4) block[0] = (uint8_t)(120 + next() % 10);
        else if (t->type == T_IQ1_M) block[55] = (block[55] & 0x0f) | 0x20;
        else memcpy(block + at, halves, ls_repacks(t->type) && ls_format_of(t->type)->floor ? 4 : 2);
    }
    return t;
}

static ls_tensor *node_of(ls_op op, ls_tensor *t, ls_tensor *a, ls_tensor *b) {
    t->op = (int32_t)op;
    t->flags = LS_FLAG_COMPUTE;
    t->src[0] = a;
    t->src[1] = b;
    return t;
}

/* The digest takes the last node. The count of threads keeps changing, which must change nothing. */
static void run(ls_tensor **nodes, int count) {
    const ls_tensor *node = nodes[count - 1];
    ls_hook_prepare(hook, threads++ % 4 + 1, false, NULL, NULL);
    ls_run_nodes(hook, nodes, count);
    for (size_t i = 0; i < node->nb[3]; i += 4) {
        const uint32_t bits = ls_u32((uint8_t *)node->data + i);
        REQUIRE(node->type != T_F32 ||
                (bits & 0x7f800000) != 0x7f800000); /* no input here may give an infinity or a NaN */
        digest = (digest ^ bits) * 0x100000001b3ull;
    }
}

static void begin(int isa) {
    hook = ls_hook_new(&engine, isa, options);
    state = digest = 1;
}

static void end(int isa, const char *kind, int a, int b, int c) {
    printf("%s %s-%d-%d-%d %016llx\n", ls_isa_name(isa), kind, a, b, c, (unsigned long long)digest);
    REQUIRE(!ls_hook_reports(hook));
    ls_hook_free(hook);
    while (owned_count) free(owned[--owned_count]);
}

/* With a pattern, weights and activations are all at their limits, which would overflow a sum that is too narrow. */
static void product(int isa, int type, int tokens, int experts, int pattern) {
    begin(isa);
    /* Once in several streams, and once with a panel that has no other to pair with. */
    const int rows = tokens == 3 && experts == 1 ? 1100 : tokens == 6 ? 35 : 19, k = rows > 35 ? 256 : 512, used = 2;
    ls_tensor *w = filled(tensor(type, k, rows, experts), pattern),
              *x = filled(experts > 1 ? tensor(T_F32, k, 1, tokens) : tensor(T_F32, k, tokens, 1), -1);
    ls_tensor *node = experts > 1 ? tensor(T_F32, rows, used, tokens) : tensor(T_F32, rows, tokens, 1),
              *ids = tensor(T_I32, used, tokens, 1);
    for (int i = 0; i < used * tokens; i++) ((int32_t *)ids->data)[i] = (int32_t)(next() % (uint32_t)experts);
    for (int i = 0; i < k * tokens && pattern >= 0; i++)
        ((float *)x->data)[i] = i / k % 3 == 2 ? 0 : i / k % 3 ? -3.0f : 3.0f;
    w->buffer = &engine;
    node_of(experts > 1 ? OP_MUL_MAT_ID : OP_MUL_MAT, node, w, x)->src[2] = experts > 1 ? ids : NULL;
    run(&node, 1);
    end(isa, !(options & LS_REPACK) ? "mapped" : experts > 1 ? "experts" : "product", type, tokens, pattern);
}

static ls_tensor *by_cell(ls_tensor *t) { /* [cell][head] in memory, as in llama.cpp's cache */
    t->nb[2] = t->nb[1];
    t->nb[1] *= (size_t)t->ne[2];
    return t;
}

static void attention(int isa, int type, int size, int tokens, int sharing) {
    begin(isa);
    const int heads = 4, cells = size == 64 || size == 72 ? 300 : 45, window = cells - 20, extras = size / 32 % 2;
    ls_tensor *node = tensor(T_F32, size, heads, tokens), *mask = tensor(T_F16, cells, tokens, 1);
    for (int t = 0; t < tokens; t++)
        for (int j = 0; j < cells; j++) { /* causal, in a window, and the first token sees nothing */
            const int age = cells - 2 - tokens + t - j;
            ((uint16_t *)mask->data)[t * cells + j] = age < 0 || age > window || (tokens > 1 && !t) ? 0xfc00
                                                      : extras                                      ? small_half()
                                                                                                    : 0;
        }
    node_of(OP_FLASH_ATTN_EXT, node, NULL, NULL);
    memcpy(node->op_params, (float[]){size == 80 ? 9.0f : 0.125f, extras ? 8.0f : 0, extras ? 5.0f : 0}, 12);
    node->src[0] = filled(tensor(T_F32, size, tokens, heads), -1);
    for (int i = 1; i <= 2; i++) {
        ls_tensor *cache = node->src[i] = by_cell(filled(tensor(type, size, cells, heads / sharing), -1));
        memset((uint8_t *)cache->data + (size_t)(cells - 1) * cache->nb[1], 0xff,
               cache->nb[1]); /* NaNs that nobody sees */
    }
    node->src[3] = mask;
    node->src[4] = extras ? filled(tensor(T_F32, heads, 1, 1), -1) : NULL;
    run(&node, 1);
    end(isa, type == T_F16 ? "attend" : "attend-other", type * 1000 + size, tokens, sharing);
}

/* A row of 67 reaches the vector code and its remainder. Values run to where exp gives 0. */
static void rows(int isa, ls_op op, bool two) {
    begin(isa);
    ls_tensor *x = filled(tensor(T_F32, 67, 300, 1), -1),
              *node = node_of(op, tensor(op == OP_CPY ? T_F16 : T_F32, 67, 300, 1), x,
                              two ? filled(tensor(T_F32, 67, 300, 1), -1) : NULL);
    for (int i = 0; i < 67 * 300; i++) ((float *)x->data)[i] *= ls_from_bits((uint32_t)(133 - i % 31) << 23);
    memcpy(node->op_params, (float[]){0.5f, 0, 1.7f, 1.5f}, 16);
    run(&node, 1);
    end(isa, "rows", (int)op, two, 0);
}

/* Norm, gate, up, activation, down and the residual, fused unless the results between are wanted. */
static void feed_forward(int isa, int type, int tokens, bool fused) {
    begin(isa);
    ls_tensor *x = filled(tensor(T_F32, 256, tokens, 1), -1), *w[3], *nodes[7];
    for (int i = 0; i < 3; i++) (w[i] = filled(tensor(type, 256, 256, 1), -1))->buffer = &engine;
    for (int i = 0; i < 7; i++) nodes[i] = tensor(T_F32, 256, tokens, 1);
    memcpy(node_of(OP_RMS_NORM, nodes[0], x, NULL)->op_params, &(float){1e-5f}, 4);
    node_of(OP_MUL, nodes[1], nodes[0], filled(tensor(T_F32, 256, 1, 1), -1));
    node_of(OP_MUL_MAT, nodes[2], w[0], nodes[1]);
    node_of(OP_MUL_MAT, nodes[3], w[1], nodes[1]);
    node_of(OP_SWIGLU, nodes[4], nodes[2], nodes[3]);
    node_of(OP_MUL_MAT, nodes[5], w[2], nodes[4]);
    node_of(OP_ADD, nodes[6], nodes[5], x);
    for (int i = 0; i < 7 && !fused; i++) nodes[i]->flags |= LS_FLAG_OUTPUT;
    run(nodes, 7);
    REQUIRE(fused ? hook->program->step_count == 4 : hook->program->step_count >= 7);
    end(isa, fused ? "fused" : "apart", type, tokens, 0);
}

int main(int count, char **arguments) {
    engine.op_name = op_name;
    engine.buffer_usage = usage;
    engine.buffer_name = buffer_name;
    engine.types[T_I32] = (ls_type){.block = 1, .block_bytes = 4};
    for (int type = 0; type < LS_TYPE_LIMIT; type++)
        if (ls_repacks(type))
            engine.types[type] = (ls_type){ls_format_of(type)->block,
                                           (size_t)ls_format_of(type)->bytes,
                                           no_to_float,
                                           no_from_float,
                                           no_dot,
                                           T_F32,
                                           NULL};
    static uint8_t sizes[4096 * 8], values[4096 * 8];
    for (size_t i = 0; i < sizeof sizes; i++) {
        sizes[i] = (uint8_t)(1 + next() % 62);
        values[i] = (uint8_t)(next() % 3 * 8 - 7);
    }
#define X(name, bytes, unit) \
    engine.types[T_##name] = \
        (ls_type){256, bytes, no_to_float, no_from_float, no_dot, T_F32, ls_has_signs(T_##name) ? sizes : values};
    LS_GRIDDED(X)
#undef X
    for (int isa = 0; ls_isa_name(isa); isa++) {
        if (!is_wanted(isa, count, arguments)) continue;
        for (int type = 0; type < LS_TYPE_LIMIT; type++) {
            if (!ls_repacks(type) && !ls_expands(type)) continue;
            for (const int *tokens = (int[]){1, 2, 3, 4, 5, 6, 15, 17, 67, 0}; *tokens; tokens++)
                product(isa, type, *tokens, 1, -1);
            for (const int *pattern = (int[]){0x00, 0x7f, 0x80, 0xff, -1}; *pattern >= 0; pattern++) {
                product(isa, type, 1, 1, *pattern);
                product(isa, type, 9, 1, *pattern);
            }
            product(isa, type, 7, 3, -1);
            options ^= LS_REPACK;
            for (const int *tokens = (int[]){1, 3, 6, 0}; *tokens; tokens++) product(isa, type, *tokens, 1, -1);
            options ^= LS_REPACK;
        }
        for (ls_op op = OP_SILU; op <= OP_SWIGLU_OAI; op++) rows(isa, op, op >= OP_SWIGLU);
        for (const ls_op *op = (ls_op[]){OP_RMS_NORM, OP_NORM, OP_SOFT_MAX, OP_CPY, OP_NONE}; *op; op++)
            rows(isa, *op, false);
        for (int i = 0; i < 8; i++) feed_forward(isa, i & 1 ? T_Q4_K : T_IQ3_S, i & 2 ? 70 : 1, i & 4);
        for (const int *size = (int[]){64, 72, 80, 96, 100, 128, 256, 512, 0}; *size; size++)
            for (const int *type = (int[]){T_F16, T_Q8_0, T_Q4_0, T_BF16, -1}; *type >= 0; type++) {
                if (*size % engine.types[*type].block) continue;
                attention(isa, *type, *size, 1, 1);
                attention(isa, *type, *size, 1, 4);
                attention(isa, *type, *size, *size == 64 ? 35 : 5, 2);
            }
    }
    return 0;
}
