/* Reading a mapped file past its end raises SIGBUS. While a watched file that has changed is being read, such
 * a page becomes zeros instead, and the caller discards the pass. Any other SIGBUS stays the host's, and our
 * handler is in place only between begin and end. Callers hold Python's lock. */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "portable.h"

#ifdef _WIN32 /* it does not let a mapped file shrink */
LS_API int ls_watch_begin(int file, int64_t size, int64_t modified) { return -1; }
LS_API bool ls_watch_end(int place) { return false; }

#else
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

#define PLACES 1024

static struct {
    uint64_t used, mended;
    int file;
    int64_t size, modified; /* in nanoseconds */
} watched[PLACES];
static int count;
static size_t page;
static struct sigaction hosts;

static bool mend(void *address) {
    bool ours = false;
    for (int i = 0; i < PLACES; i++) {
        struct stat now;
        if (!ls_load(&watched[i].used)) continue;
        if (!fstat(watched[i].file, &now) && now.st_size == watched[i].size &&
            now.st_mtim.tv_sec * (int64_t)1000000000 + now.st_mtim.tv_nsec == watched[i].modified)
            continue;
        ls_store(&watched[i].mended, ours = true);
    }
    void *start = (void *)((uintptr_t)address / page * page);
    return ours && mmap(start, page, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    const int error = errno;
    /* macOS on ARM calls every bus error a misalignment. */
    const bool mended = (info->si_code == BUS_ADRERR || info->si_code == BUS_ADRALN) && mend(info->si_addr);
    errno = error;
    if (mended) return;
    if (hosts.sa_flags & SA_SIGINFO) hosts.sa_sigaction(number, info, context);
    else if (hosts.sa_handler != SIG_DFL && hosts.sa_handler != SIG_IGN) hosts.sa_handler(number);
    else {
        signal(number, SIG_DFL);
        raise(number);
    }
}

/* Returns the place to give to ls_watch_end. */
LS_API int ls_watch_begin(int file, int64_t size, int64_t modified) {
    int place = 0;
    while (place < PLACES && watched[place].used) place++;
    if (place == PLACES) return -1;
    watched[place].file = file;
    watched[place].size = size;
    watched[place].modified = modified;
    watched[place].mended = false;
    ls_store(&watched[place].used, true);
    if (!count++) {
        struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK}, old;
        page = (size_t)sysconf(_SC_PAGESIZE);
        sigemptyset(&ours.sa_mask);
        sigaction(SIGBUS, &ours, &old);
        if (old.sa_sigaction != on_bus_error) hosts = old;
    }
    return place;
}

/* Whether any page was replaced for this file. */
LS_API bool ls_watch_end(int place) {
    if (place < 0) return false;
    if (!--count) {
        struct sigaction last;
        sigaction(SIGBUS, &hosts, &last);
        if (last.sa_sigaction != on_bus_error) sigaction(SIGBUS, &last, NULL); /* the host has set a new one */
    }
    ls_store(&watched[place].used, false);
    return ls_load(&watched[place].mended);
}
#endif
