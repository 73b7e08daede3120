/* Pages, for POSIX and Windows. */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "portable.h"

#ifdef _WIN32
#include <windows.h>

void *ls_pages_new(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void ls_pages_free(void *pages, size_t bytes) { VirtualFree(pages, 0, MEM_RELEASE); }

bool ls_pages_lock(void *start, size_t bytes) {
    SIZE_T least, most;
    HANDLE self = GetCurrentProcess();
    return GetProcessWorkingSetSize(self, &least, &most) &&
           SetProcessWorkingSetSize(self, least + bytes + 65536, most + bytes + 65536) && VirtualLock(start, bytes);
}

/* Unlocking pages that are not locked takes them out of the working set. */
void ls_pages_evict(const void *start, size_t bytes) {
    if (VirtualUnlock((void *)start, bytes)) VirtualUnlock((void *)start, bytes);
}

void ls_pages_renew(void *start, size_t bytes) {}

void ls_pages_keep_small(void *start, size_t bytes) {}

static bool replace_pages(void *pages, size_t bytes) {
    return VirtualFree(pages, bytes, MEM_DECOMMIT) && VirtualAlloc(pages, bytes, MEM_COMMIT, PAGE_READWRITE);
}

#else
#include <sys/mman.h>
#include <unistd.h>

void *ls_pages_new(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(pages, bytes, MADV_HUGEPAGE);
#endif
    return pages;
}

void ls_pages_free(void *pages, size_t bytes) { munmap(pages, bytes); }

bool ls_pages_lock(void *start, size_t bytes) { return mlock(start, bytes) == 0; }

/* Narrow a range to the pages that lie wholly in it. */
static void *whole_pages(const void *start, size_t *bytes) {
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    const uintptr_t first = LS_ROUND_UP((uintptr_t)start, page), last = ((uintptr_t)start + *bytes) / page * page;
    *bytes = last > first ? last - first : 0;
    return (void *)first;
}

void ls_pages_evict(const void *start, size_t bytes) {
    void *pages = whole_pages(start, &bytes);
    munlock(pages, bytes);
    madvise(pages, bytes, MADV_DONTNEED);
}

void ls_pages_renew(void *start, size_t bytes) {
#ifdef MADV_HUGEPAGE
    void *pages = whole_pages(start, &bytes);
    if (madvise(pages, bytes, MADV_HUGEPAGE) == 0) madvise(pages, bytes, MADV_DONTNEED);
#endif
}

void ls_pages_keep_small(void *start, size_t bytes) {
#ifdef MADV_NOHUGEPAGE
    void *pages = whole_pages(start, &bytes);
    madvise(pages, bytes, MADV_NOHUGEPAGE);
#endif
}

static bool replace_pages(void *pages, size_t bytes) {
    return mmap(pages, bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED;
}
#endif

/* Like memset to zero, but what lies in whole pages costs no memory until it is written. */
LS_API bool ls_pages_zero(uint8_t *start, size_t bytes) {
    const size_t unit = 65536; /* a multiple of every page size */
    const size_t lead = (size_t)(0 - (uintptr_t)start) % unit;
    if (bytes < lead + unit) return false;
    const size_t body = (bytes - lead) / unit * unit;
    memset(start, 0, lead);
    memset(start + lead + body, 0, bytes - lead - body);
    return replace_pages(start + lead, body);
}
