/* A stand-in for CUPTI's activity records, over the stand-in driver. It has the real one's habits: there is one
 * subscriber, whoever has registered last gets all records, finalizing forgets both, and its clock is its own.
 *
 * What can crash or hang the real one always aborts this one:
 *   - flushing or finalizing while another thread is inside a launch or a recorded memset;
 *   - finalizing outside an exit callback, or while the GPU has kernels to run;
 *   - turning kernels off, or turning them on while another thread is inside a launch of slow_launches.c.
 * The trace gets the lines `attach` and `detach`.
 *
 *   CUPTI_DROPS       it drops every record
 *   CUPTI_LOSES       it loses the kernels called `busy`, and does not say so
 *   CUPTI_SLOW_CALLS  each launch and memset takes so many microseconds while it is attached
 *   CUPTI_TAKEN       another copy of CUPTI is attached, as one that is linked statically may be
 *   CUPTI_VERSION     its API version */
#include "standin.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The functions here have CUPTI's parameters, and need few of them. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define CHECK_OR_ABORT(condition)                                                                                      \
    do {                                                                                                               \
        if (!(condition)) fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort();                     \
    } while (0)

enum { MEMSET = 2, CONCURRENT_KERNEL = 10, DRIVER_API = 1 };
enum { INVALID_PARAMETER = 1, MAX_LIMIT_REACHED = 12, MULTIPLE_SUBSCRIBERS = 39 };

/* The fields of CUpti_ActivityKernel9 that are read, in their places. */
typedef struct {
    uint32_t kind, unused[3];
    uint64_t start, end, completed;
    uint32_t device, context, stream, grid[3], launch[7], correlation;
    uint64_t grid_id;
    const char *name;
    uint64_t more[4], node;
} record;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void (*give)(uint8_t **, size_t *, size_t *), (*take)(void *, uint32_t, uint8_t *, size_t, size_t);
static uint8_t *buffer;
static size_t size, used, dropped;

/* A function's callback id is its place here. */
static const char *functions[] = {
    NULL, "cuCtxGetCurrent", "cuMemsetD8Async", "cuGraphLaunch", "cuLaunchKernel", "cuLaunchKernelEx",
};
enum { GET_CURRENT = 1, SET_MEMORY = 2, FUNCTIONS = sizeof functions / sizeof *functions };

static void (*_Atomic subscriber)(void *, int, int, const int *);
static _Atomic int has_callback[FUNCTIONS], records_memsets, open_records;
static __thread int has_open_record, is_in_exit_callback;

static void observe(const char *function, int is_exit) {
    int id = FUNCTIONS - 1;
    while (id > GET_CURRENT && strncmp(function, functions[id], strlen(functions[id]))) id--;
    if (is_exit && has_open_record) open_records--;
    has_open_record = 0;
    void (*callback)(void *, int, int, const int *) = subscriber;
    is_in_exit_callback = is_exit;
    if (callback && has_callback[id]) callback(NULL, DRIVER_API, id, (int[32]){is_exit});
    is_in_exit_callback = 0;
    if (is_exit || id == GET_CURRENT) return;
    open_records += has_open_record = id == SET_MEMORY ? records_memsets : standin_tracer != NULL;
    if (getenv("CUPTI_SLOW_CALLS")) usleep(atoi(getenv("CUPTI_SLOW_CALLS")));
}

static void attach(void) {
    if (!standin_api_observer) standin_trace("attach");
    standin_api_observer = observe;
}

static void flush(void) {
    if (buffer) take(NULL, 0, buffer, size, used);
    buffer = NULL, used = 0;
}

/* The stand-in driver's clock is the time of day when it is virtual, so this one is set an hour ahead of it. */
static uint64_t by_own_clock(uint64_t drivers_time) { return drivers_time + 3600 * 1000000000ull; }

static void add(const struct standin_activity *it) {
    if (getenv("CUPTI_LOSES") && !strcmp(it->name, "busy")) return;
    record new = {CONCURRENT_KERNEL, {0}, by_own_clock(it->start), by_own_clock(it->end), 0, it->device, 0, it->stream,
                  {1, 2, 3}, {0}, it->correlation, 0, it->name, {0}, it->node};
    pthread_mutex_lock(&lock);
    if (used + sizeof new > size) flush();
    if (!buffer) give(&buffer, &size, &(size_t){0});
    if (getenv("CUPTI_DROPS")) dropped++;
    else memcpy(buffer + used, &new, sizeof new), used += sizeof new;
    pthread_mutex_unlock(&lock);
}

#define LOCKED(...) return pthread_mutex_lock(&lock), __VA_ARGS__, pthread_mutex_unlock(&lock)

int cuptiGetVersion(unsigned *version) { return *version = atoi(getenv("CUPTI_VERSION") ?: "130001"), 0; }
int cuptiDeviceVirtualizationMode(int device, unsigned *mode) { return *mode = 0; }
int cuptiGetTimestamp(uint64_t *time) { return *time = by_own_clock(standin_now()), 0; }
int cuptiGetCallbackName(int domain, unsigned id, const char **name) {
    return id < FUNCTIONS ? (*name = functions[id], 0) : INVALID_PARAMETER;
}
int cuptiEnableCallback(int enable, void *handle, int domain, int id) {
    has_callback[id] = enable;
    return 0;
}

int cuptiGetStreamIdEx(void *context, uintptr_t stream, uint8_t per_thread, uint32_t *id) {
    return attach(), *id = stream, 0;
}
int cuptiActivityRegisterCallbacks(void *new_give, void *new_take) {
    LOCKED(attach(), give = new_give, take = new_take);
}

int cuptiEnableDomain(int enable, void *handle, int domain) {
    for (int id = 0; id < FUNCTIONS && domain == DRIVER_API; id++) has_callback[id] = enable;
    return 0;
}

static int subscribe(void **handle, void *callback) {
    if (subscriber || getenv("CUPTI_TAKEN")) return MULTIPLE_SUBSCRIBERS;
    return attach(), *handle = subscriber = callback, 0;
}

static int unsubscribe(void) {
    for (int id = 0; id < FUNCTIONS; id++) has_callback[id] = 0;
    subscriber = NULL;
    return 0;
}

int cuptiSubscribe(void **handle, void *callback, void *data) { return subscribe(handle, callback); }
int cuptiSubscribe_v2(void **handle, void *callback, void *data, void *parameters) {
    return subscribe(handle, callback);
}
int cuptiUnsubscribe(void *handle) { return unsubscribe(); }

extern _Atomic int slow_launches_under_way __attribute__((weak));

int cuptiActivityEnable(int kind) {
    CHECK_OR_ABORT(kind != CONCURRENT_KERNEL || !&slow_launches_under_way || !slow_launches_under_way);
    if (kind == MEMSET) records_memsets = 1;
    if (kind == CONCURRENT_KERNEL) standin_tracer = add;
    return attach(), 0;
}

int cuptiActivityDisable(int kind) {
    CHECK_OR_ABORT(kind != CONCURRENT_KERNEL && !open_records);
    if (kind == MEMSET) records_memsets = 0;
    return 0;
}

int cuptiActivityFlushAll(uint32_t flags) {
    CHECK_OR_ABORT(!open_records);
    LOCKED(flush());
}

/* Records that were not flushed are lost. Like the real one, it takes the dynamic loader's lock. */
int cuptiFinalize(void) {
    CHECK_OR_ABORT(is_in_exit_callback);
    dlclose(dlopen("libcuda.so.1", RTLD_NOW));
    pthread_mutex_lock(&lock);
    if (standin_api_observer) {
        CHECK_OR_ABORT(!open_records && !standin_has_kernels());
        standin_tracer = NULL;
        standin_api_observer = NULL;
        records_memsets = 0;
        buffer = NULL, used = 0;
        unsubscribe(), standin_trace("detach");
    }
    return pthread_mutex_unlock(&lock);
}

int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count) {
    LOCKED(*count = dropped, dropped = 0);
}

int cuptiActivityGetNextRecord(record *first, size_t bytes, record **next) {
    *next = *next ? *next + 1 : first;
    return *next < first + bytes / sizeof *first ? 0 : MAX_LIMIT_REACHED;
}
