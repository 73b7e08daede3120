/* Loops over a vocabulary: the sampler's arithmetic, the best few tokens for drafters, and tokens' attributes. */
#include "graph/hook.h"

enum { CHUNK = 64 }; /* logits that one vectorised test can rule out */

static void insert(float *scores, int32_t *ids, int count, float score, int32_t id) {
    int at = count - 1;
    for (; at && score > scores[at - 1]; at--) {
        scores[at] = scores[at - 1];
        ids[at] = ids[at - 1];
    }
    scores[at] = score;
    ids[at] = id;
}

static bool any_above(const float *row, int32_t first, int32_t size, float least) {
    int above = 0;
    if (first + CHUNK > size) return true;
    for (int i = 0; i < CHUNK; i++) above += row[first + i] > least;
    return above;
}

static void rank_row(const float *row, int32_t size, int count, float *scores, int32_t *ids) {
    for (int i = 0; i < count; i++) {
        scores[i] = -INFINITY;
        ids[i] = 0;
    }
    for (int32_t first = 0; first < size; first += CHUNK) {
        if (!any_above(row, first, size, scores[count - 1])) continue;
        for (int32_t id = first; id < LS_MIN(first + CHUNK, size); id++)
            if (row[id] > scores[count - 1]) insert(scores, ids, count, row[id], id);
    }
}

static float weight_near(const float *row, int32_t size, float top, float reach) {
    float weights[CHUNK], total = 0;
    for (int32_t first = 0; first < size; first += CHUNK) {
        if (!any_above(row, first, size, top - reach)) continue;
        ls_weigh(row + first, LS_MIN(CHUNK, size - first), top, 1, weights);
        total += ls_sum(weights, LS_MIN(CHUNK, size - first));
    }
    return total;
}

/* Fills [rows][count] with ids, likeliest first, and their probabilities: among themselves, or `of_all` that are
 * near. A token more than `reach` below the best gets 0, and so do all those of a row whose best logit is not finite.
 */
void ls_likeliest(const float *logits, int rows, int32_t size, int count, float reach, bool of_all, int32_t *ids,
                  float *chances) {
    for (; rows--; logits += size, ids += count, chances += count) {
        rank_row(logits, size, count, chances, ids);
        const float top = chances[0];
        float total = 0;
        for (int i = 0; i < count; i++) total += chances[i] = chances[i] - top > -reach ? ls_exp(chances[i] - top) : 0;
        if (of_all && total > 0) total = fmaxf(total, weight_near(logits, size, top, reach));
        for (int i = 0; i < count && total > 0; i++) chances[i] /= total;
    }
}

/* One of llama.cpp's facts about each token, without a call from Python for each. */
LS_API void ls_each_token(int32_t (*fact)(const void *, int32_t), const void *vocabulary, int32_t count,
                          int32_t *facts) {
    for (int32_t token = 0; token < count; token++) facts[token] = fact(vocabulary, token);
}

/* exp((scores - top) * factor). `top` is the highest score. */
void ls_weigh(const float *scores, int64_t count, float top, float factor, float *weights) {
    static uint64_t fastest; /* finding it is slow under a hypervisor */
    if (!ls_load(&fastest)) ls_store(&fastest, (uintptr_t)ls_isa_at(0));
    ((const ls_isa *)(uintptr_t)ls_load(&fastest))
        ->activate(&(ls_activation){.kind = LS_EXP, .slope = factor, .limit = top}, scores, NULL, weights, count);
}

/* The sum of each `width` values, and of what is left. */
void ls_sums(const float *values, int64_t count, int64_t width, double *sums) {
    enum { AT_ONCE = 256 }; /* in single precision */
    for (int64_t first = 0; first < count; first += width, sums++) {
        const int64_t end = LS_MIN(first + width, count);
        *sums = 0;
        for (int64_t at = first; at < end; at += AT_ONCE) *sums += ls_sum(values + at, LS_MIN(AT_ONCE, end - at));
    }
}

void ls_logs(double *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = ls_log(values[i]);
}
