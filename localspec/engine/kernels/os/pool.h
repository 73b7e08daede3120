/* The process's threads. They run a job, which is a row of steps, each a number of items that may run at once. */
#pragma once

#include "portable.h"

enum { LS_THREAD_LIMIT = 256 };

enum { LS_MOST_STREAMS = 8 };

/* Memory that a thread will read next, in several streams. While it waits, it pulls that into its cache. */
typedef struct {
    const void *purpose; /* tells one forecast from another */
    uintptr_t starts[LS_MOST_STREAMS];
    size_t streams, bytes, fetched; /* of each stream */
} ls_forecast;

typedef struct ls_job {
    /* Called alone, before the first step and after each: the next step's count of items, or 0 at the end. */
    int64_t (*advance)(struct ls_job *job, int thread);
    void (*run)(struct ls_job *job, int64_t item, int thread);
    /* May be NULL. Called before a thread's first item of a step. */
    void (*foresee)(struct ls_job *job, int thread, int threads, ls_forecast *next);
    /* May be NULL. The caller does this first, while the other threads take its items. It must start no job. */
    void (*alongside)(void);
} ls_job;

/* Returns when the job is done. The caller is thread 0. Jobs from several callers take turns. */
void ls_pool_run(ls_job *job, int threads);

/* A thread runs the items from here to the next thread's start, in order, unless it is slow or has time to spare. */
LS_INLINE int64_t ls_share_start(int64_t items, int thread, int threads) { return items * thread / threads; }
