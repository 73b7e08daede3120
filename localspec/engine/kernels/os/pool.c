/* Threads that never wait for one that holds no work.
 *
 * There are no barriers. A step ends when its count of unfinished items reaches zero, and whichever thread
 * brings it there starts the next one. So a thread that the system has paused delays only the items that it
 * has taken. A thread with nothing to do spins for a moment and then sleeps, which frees its core for that one.
 */
#include "pool.h"

#include <fenv.h>

/* Several times what waking a thread takes, and far below the system's time slice. */
#define SPIN_SECONDS 150e-6

typedef struct {
    _Alignas(128)
        uint64_t share; /* end << 32 | next, of the items left. Any successful swap takes one of the current step. */
    uint64_t asleep;
    void *semaphore;
} worker;

static struct {
    worker workers[LS_THREAD_LIMIT];
    _Alignas(128) uint64_t unfinished;
    _Alignas(128) uint64_t steps; /* counts every start of a step and end of a job */
    uint64_t threads, running;
    ls_job *job;
    int started; /* workers that have a thread, the caller's included */
} pool;

/* From the front of the thread's own share, which keeps its reads sequential, or else from the back of another's. */
static bool take(int me, int64_t *item) {
    const int threads = (int)ls_load(&pool.threads);
    for (int i = 0; me < threads && i < threads; i++) {
        uint64_t *share = &pool.workers[me + i < threads ? me + i : me + i - threads].share;
        for (uint64_t seen = ls_load(share); (uint32_t)seen < seen >> 32; seen = ls_load(share))
            if (ls_swap(share, seen, i ? seen - (1ull << 32) : seen + 1)) {
                *item = (int64_t)(i ? (seen >> 32) - 1 : (uint32_t)seen);
                return true;
            }
    }
    return false;
}

static void wake(int threads) {
    ls_add(&pool.steps, 1);
    for (worker *s = pool.workers; s < pool.workers + threads; s++)
        if (ls_load(&s->asleep) && ls_swap(&s->asleep, 1, 0)) ls_semaphore_post(s->semaphore);
}

/* A step of one item is run on the spot: handing it over would take longer than most do. */
static int64_t next_shared_step(ls_job *job, int me) {
    int64_t items;
    while ((items = job->advance(job, me)) == 1) job->run(job, 0, me);
    return items;
}

static void start_step(int me) {
    const int threads = (int)ls_load(&pool.threads);
    const int64_t items = next_shared_step(pool.job, me);
    if (!items) {
        ls_store(&pool.running, 0);
        wake(1);
        return;
    }
    ls_publish(&pool.unfinished, (uint64_t)items);
    for (int i = 0; i < threads; i++) {
        const uint64_t first = (uint64_t)ls_share_start(items, i, threads),
                       end = (uint64_t)ls_share_start(items, i + 1, threads);
        if (first < end)
            ls_publish(&pool.workers[i].share, end << 32 | first); /* after the last of these, the step may be over */
    }
    wake(threads);
}

static void work(int me, ls_forecast *next) {
    for (;;) {
        uint64_t done = 0;
        for (int64_t item; take(me, &item); done++) {
            if (!done && pool.job->foresee) pool.job->foresee(pool.job, me, (int)ls_load(&pool.threads), next);
            pool.job->run(pool.job, item, me);
        }
        if (!done || ls_add(&pool.unfinished, 0 - done)) return;
        start_step(me);
    }
}

static bool is_wanted(int me) { return me < (int)ls_load(&pool.threads); }

/* So memory stays busy while a step runs on few threads. A stale address does no harm. */
static void fetch_some(ls_forecast *next) {
    for (size_t i = 0; i < next->streams; i++) LS_PREFETCH_FAR(next->starts[i] + next->fetched);
    next->fetched += 64;
}

static void await_step(int me, uint64_t seen, ls_forecast *next) {
    worker *s = pool.workers + me;
    double until = 0;
    for (unsigned spins = 1; ls_load(&pool.steps) == seen || !is_wanted(me); spins++) {
        if (next->fetched < next->bytes) fetch_some(next);
        else ls_relax();
        if (spins % 64) continue;
        if (until == 0) until = ls_seconds() + SPIN_SECONDS;
        if (ls_seconds() < until && is_wanted(me)) continue;
        ls_store(&s->asleep, 1);
        if (ls_load(&pool.steps) == seen || !is_wanted(me) || !ls_swap(&s->asleep, 1, 0))
            ls_semaphore_wait(s->semaphore);
        return;
    }
}

static void serve(int me) {
    ls_forecast next = {0};
    fesetenv(FE_DFL_ENV);
    for (;;) {
        const uint64_t seen = ls_load(&pool.steps);
        work(me, &next);
        await_step(me, seen, &next);
    }
}

static void forget_threads(void) { memset(&pool, 0, sizeof pool); }

/* As many as the system allows. */
static int start_threads(int threads) {
    for (; pool.started < threads; pool.started++) {
        worker *s = pool.workers + pool.started;
        if (!s->semaphore && !(s->semaphore = ls_semaphore_new())) break;
        if (pool.started && !ls_thread_start(serve, pool.started)) break;
    }
    return LS_MIN(threads, pool.started);
}

static void share_out(ls_job *job, int threads) {
    ls_forecast next = {0};
    pool.job = job;
    ls_store(&pool.threads, (uint64_t)threads);
    ls_store(&pool.running, 1);
    start_step(0);
    if (job->alongside) job->alongside();
    for (;;) {
        const uint64_t seen = ls_load(&pool.steps);
        if (!ls_load(&pool.running)) return;
        work(0, &next);
        await_step(0, seen, &next);
    }
}

void ls_pool_run(ls_job *job, int threads) {
    fenv_t callers; /* a host's library may have turned on flushing to zero, which would change the bits */
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    ls_pool_lock(forget_threads);
    if (threads > 1 && (threads = start_threads(threads)) > 1) share_out(job, threads);
    else
        for (int64_t items; (items = job->advance(job, 0)) > 0;)
            for (int64_t item = 0; item < items; item++) job->run(job, item, 0);
    ls_pool_unlock();
    fesetenv(&callers);
}
