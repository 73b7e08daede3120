/* Threads, semaphores and the clock, for POSIX and Windows. */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include <stdlib.h>

#include "portable.h"

enum { STACK_BYTES = 1 << 20 };

typedef struct {
    void (*serve)(int);
    int argument;
} start;

static void begin(void *given) {
    const start own = *(start *)given;
    free(given);
    own.serve(own.argument);
}

static bool launch(start *given);

bool ls_thread_start(void (*serve)(int), int argument) {
    start *given = malloc(sizeof *given);
    if (given) *given = (start){serve, argument};
    if (given && launch(given)) return true;
    free(given);
    return false;
}

#ifdef _WIN32
#include <windows.h>

double ls_seconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (double)now.QuadPart / (double)rate.QuadPart;
}

static DWORD WINAPI enter(void *given) {
    begin(given);
    return 0;
}

static bool launch(start *given) {
    HANDLE thread = CreateThread(NULL, STACK_BYTES, enter, given, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread && CloseHandle(thread);
}

/* Not the system's semaphore, which enters the kernel even when nobody waits. All zeros is the first state. */
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE changed;
    bool posted;
} flag;

void *ls_semaphore_new(void) { return calloc(1, sizeof(flag)); }

void ls_semaphore_post(void *semaphore) {
    flag *f = semaphore;
    AcquireSRWLockExclusive(&f->lock);
    f->posted = true;
    ReleaseSRWLockExclusive(&f->lock);
    WakeConditionVariable(&f->changed);
}

void ls_semaphore_wait(void *semaphore) {
    flag *f = semaphore;
    AcquireSRWLockExclusive(&f->lock);
    while (!f->posted) SleepConditionVariableSRW(&f->changed, &f->lock, INFINITE, 0);
    f->posted = false;
    ReleaseSRWLockExclusive(&f->lock);
}

static SRWLOCK lock = SRWLOCK_INIT;
void ls_pool_lock(void (*after_fork)(void)) { AcquireSRWLockExclusive(&lock); }
void ls_pool_unlock(void) { ReleaseSRWLockExclusive(&lock); }

#else
#include <pthread.h>
#include <signal.h>
#include <time.h>

double ls_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void *enter(void *given) {
    begin(given);
    return NULL;
}

static bool launch(start *given) {
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t blocked, before;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS); /* its own faults must reach handlers */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const bool started = !pthread_create(&thread, &attributes, enter, given);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

#ifdef __APPLE__
#include <dispatch/dispatch.h>

void *ls_semaphore_new(void) { return dispatch_semaphore_create(0); }
void ls_semaphore_post(void *semaphore) { dispatch_semaphore_signal(semaphore); }
void ls_semaphore_wait(void *semaphore) { dispatch_semaphore_wait(semaphore, DISPATCH_TIME_FOREVER); }
#else
#include <semaphore.h>

void *ls_semaphore_new(void) {
    sem_t *semaphore = malloc(sizeof *semaphore);
    if (semaphore && !sem_init(semaphore, 0, 0)) return semaphore;
    free(semaphore);
    return NULL;
}

void ls_semaphore_post(void *semaphore) { sem_post(semaphore); }

void ls_semaphore_wait(void *semaphore) {
    while (sem_wait(semaphore)) continue; /* a signal broke it off */
}
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void (*forget)(void);

static void in_child(void) {
    pthread_mutex_init(&lock, NULL);
    forget();
}

void ls_pool_lock(void (*after_fork)(void)) {
    pthread_mutex_lock(&lock);
    if (!forget) {
        forget = after_fork;
        pthread_atfork(NULL, NULL, in_child);
    }
}

void ls_pool_unlock(void) { pthread_mutex_unlock(&lock); }
#endif
