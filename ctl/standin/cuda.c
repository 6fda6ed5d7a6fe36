/* The stand-in libcuda.so.1. Each stream is a thread that runs its kernels in order. */
#include "standin.h"
#include "virtual_clock.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, ILLEGAL_STATE = 401, NOT_FOUND = 500, NOT_READY = 600 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };

struct task {
    CUfunction kernel;
    void *parameter;
    struct task *next;
    unsigned correlation, node; /* 0 unless its launch was traced. */
    uint64_t launched;          /* This is the virtual time of the thread that launched it. */
};
struct queue {
    struct task *first, *last;
};
/* What a launch says, apart from its stream. */
struct launch {
    CUfunction kernel;
    void *parameter;
    unsigned grid[3];
    int is_early, is_updatable;
};
/* The nodes of a graph on which something depends. */
enum { MAX_PARENTS = 8 };
struct frontier {
    CUgraphNode nodes[MAX_PARENTS];
    size_t count;
};
/* The moment at which a stream has ended this many tasks. */
struct position {
    CUstream stream;
    long tasks;
};
struct graph {
    CUgraphNode first, last;
    int invalidated;
    unsigned long long id, flags;
    struct position launched;
};
struct stream {
    CUcontext context;
    struct queue queue;
    CUgraph capture;
    struct frontier frontier;
    struct stream *next;
    int destroyed;
    long enqueued;
    _Atomic long ended;
    uint64_t finished; /* This is the virtual time at which its latest task ended. */
};
struct context {
    int active, references;
    CUstream null_stream;
    long launches, lifetime;
    _Atomic long link_bytes[LINKS];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct context contexts[MAX_DEVICES];
static CUstream streams;
static __thread CUcontext stack[8];
static __thread int top;
#define CURRENT stack[top]

void standin_trace(const char *format, ...) {
    const char *path = getenv("STANDIN_TRACE"), *process = getenv("STANDIN_PROCESS");
    if (!path) return;
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    int length = snprintf(line, 32, "%.8s ", process ? process : "0");
    length += vsnprintf(line + length, 400, format, arguments);
    va_end(arguments);
    if (length > 400) length = 400;
    line[length++] = '\n';
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
    if (write(file, line, length) != length) abort();
    close(file);
}

void (*_Atomic standin_tracer)(const struct standin_activity *);

uint64_t standin_now(void) {
    struct timespec time;
    if (thread_time()) return thread_time();
    /* On the virtual clock, a thread of the library's gets the same answer here as for the time of day. */
    clock_gettime(standin_virtual_time ? CLOCK_REALTIME : CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void tell_tracer(struct standin_activity activity) {
    void (*tracer)(const struct standin_activity *) = standin_tracer;
    activity.end = standin_now();
    if (tracer && activity.correlation) tracer(&activity);
}

void (*_Atomic standin_api_observer)(const char *, int);

/* Returns the result of `call`, which is the body of `function`. */
#define OBSERVED(function, call)                                                                                       \
    void (*observer)(const char *, int) = standin_api_observer;                                                        \
    if (observer) observer(function, 0);                                                                               \
    int outcome = (call);                                                                                              \
    if (observer) observer(function, 1);                                                                               \
    return outcome

static unsigned next_correlation(void) {
    static _Atomic unsigned launches;
    return standin_tracer ? ++launches : 0;
}

static void append(CUstream stream, CUfunction kernel, void *parameter) {
    struct queue *list = &stream->queue;
    stream->enqueued++;
    struct task *task = malloc(sizeof *task);
    *task = (struct task){.kernel = kernel, .parameter = parameter, .launched = thread_time()};
    *(list->first ? &list->last->next : &list->first) = task;
    list->last = task;
}

static void *serve(void *argument) {
    enum { BEFORE_ANY_LAUNCH = 1 };
    CUstream stream = argument;
    start_thread_at(BEFORE_ANY_LAUNCH);
    for (pthread_mutex_lock(&lock);;) {
        while (!stream->queue.first) pthread_cond_wait(&changed, &lock);
        struct task *task = stream->queue.first;
        pthread_mutex_unlock(&lock);
        advance_to(task->launched);
        uint64_t start = standin_now();
        if (task->kernel->body) task->kernel->body(task->parameter);
        tell_tracer((struct standin_activity){task->kernel->name, start, 0, task->node, task->correlation,
                                              stream->context - contexts, (uintptr_t)stream});
        pthread_mutex_lock(&lock);
        stream->finished = thread_time();
        stream->queue.first = task->next;
        stream->ended++;
        free(task);
        pthread_cond_broadcast(&changed);
    }
    return NULL;
}

static CUstream new_stream(CUcontext context) {
    CUstream stream = calloc(1, sizeof *stream);
    pthread_t thread;
    *stream = (struct stream){.context = context, .next = streams};
    pthread_create(&thread, NULL, serve, stream);
    return streams = stream;
}

/* The real driver may crash on a destroyed stream; this one always does. */
static CUstream resolve(CUstream stream) {
    if ((uintptr_t)stream <= 2) return CURRENT && CURRENT->active ? CURRENT->null_stream : NULL;
    if (stream->destroyed) abort();
    return stream;
}

/* Waits for one context, or for all. Like the real thing, that ruins any capture under way. */
static void drain(CUcontext only) {
    pthread_mutex_lock(&lock);
    for (CUstream stream = streams; stream;) {
        int concerned = !only || stream->context == only;
        if (concerned && stream->capture) stream->capture->invalidated = 1;
        if (concerned && stream->queue.first) {
            pthread_cond_wait(&changed, &lock);
            stream = streams;
        } else {
            if (concerned) advance_to(stream->finished);
            stream = stream->next;
        }
    }
    pthread_mutex_unlock(&lock);
}

int standin_has_kernels(void) {
    int has_kernels = 0;
    pthread_mutex_lock(&lock);
    for (CUstream stream = streams; stream; stream = stream->next)
        for (struct task *task = stream->queue.first; task; task = task->next)
            has_kernels |= task->kernel->body && strcmp(task->kernel->name, "event");
    pthread_mutex_unlock(&lock);
    return has_kernels;
}

int cuDevicePrimaryCtxRetain(CUcontext *context, int device) {
    if (device < 0 || device >= MAX_DEVICES) return INVALID_VALUE;
    pthread_mutex_lock(&lock);
    *context = &contexts[device];
    if (!contexts[device].active) {
        standin_trace("context gpu=%d", device);
        contexts[device].active = 1;
        contexts[device].null_stream = new_stream(*context);
    }
    contexts[device].references++;
    pthread_mutex_unlock(&lock);
    return 0;
}

/* A context takes its streams and events with it. The real driver may crash on those; this one always does. */
static int destroy(CUcontext context) {
    pthread_mutex_lock(&lock);
    for (CUstream stream = streams; stream; stream = stream->next) stream->destroyed |= stream->context == context;
    context->active = 0;
    context->lifetime++;
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuCtxDestroy_v2(CUcontext context) { return destroy(context); }
int cuDevicePrimaryCtxReset_v2(int device) { return destroy(&contexts[device]); }

int cuDevicePrimaryCtxRelease_v2(int device) {
    if (device < 0 || device >= MAX_DEVICES) return INVALID_VALUE;
    pthread_mutex_lock(&lock);
    int references = contexts[device].references ? contexts[device].references-- : 0;
    pthread_mutex_unlock(&lock);
    if (references == 1) destroy(&contexts[device]);
    INTERCEPT(__func__);
    return references ? 0 : INVALID_CONTEXT;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = contexts[device].active, 0; }
int cuDeviceGetCount(int *count) { return *count = getenv("STANDIN_GPUS") ? atoi(getenv("STANDIN_GPUS")) : MAX_DEVICES, 0; }
int cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = context->lifetime * MAX_DEVICES + (context - contexts), 0; }
int cuCtxSetCurrent(CUcontext context) { return CURRENT = context, 0; }
int cuCtxGetCurrent(CUcontext *context) { OBSERVED(__func__, (*context = CURRENT, 0)); }
int cuCtxPushCurrent_v2(CUcontext context) { return stack[++top] = context, 0; }
int cuCtxPopCurrent_v2(CUcontext *context) { return top ? (*context = stack[top--], 0) : INVALID_CONTEXT; }
int cuCtxGetDevice(int *device) { return CURRENT ? (*device = CURRENT - contexts, 0) : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { return CURRENT ? (drain(CURRENT), 0) : INVALID_CONTEXT; }
int cuKernelGetName(const char **name, CUfunction kernel) { return kernel->in_library ? (*name = kernel->name, 0) : INVALID_VALUE; }
int cuKernelGetFunction(CUfunction *function, CUfunction kernel) { return *function = kernel, 0; }
int cuStreamDestroy_v2(CUstream stream) { return resolve(stream)->destroyed = 1, 0; }

int cuFuncGetName(const char **name, CUfunction kernel) {
    INTERCEPT(__func__);
    return kernel->in_library ? INVALID_VALUE : (*name = kernel->name, 0);
}

static _Atomic CUfunction described;
static const size_t *described_sizes;

void standin_describe_arguments(CUfunction kernel, const size_t *sizes) { described_sizes = sizes, described = kernel; }

int cuFuncGetParamInfo(CUfunction kernel, size_t index, size_t *offset, size_t *size) {
    if (kernel != described) return INVALID_VALUE;
    *offset = 0;
    for (size_t at = 0; described_sizes[at]; *offset += described_sizes[at++])
        if (at == index) return *size = described_sizes[at], 0;
    return INVALID_VALUE;
}

int cuLibraryGetKernel(CUfunction *out, void *library, const char *name) {
    struct kernel *kernel = malloc(sizeof *kernel);
    *kernel = (struct kernel){strdup(name), NULL, 1};
    return *out = kernel, library ? INVALID_VALUE : 0;
}

int cuStreamCreate(CUstream *stream, unsigned flags) {
    if (!CURRENT || flags > 1) return INVALID_CONTEXT;
    pthread_mutex_lock(&lock);
    *stream = new_stream(CURRENT);
    pthread_mutex_unlock(&lock);
    return 0;
}

/* Runs the statements, which set `result`, under the lock and with `stream` resolved. */
#define ON_STREAM(...)                                                                                                 \
    int result = 0;                                                                                                    \
    if (!(stream = resolve(stream))) return INVALID_CONTEXT;                                                           \
    pthread_mutex_lock(&lock);                                                                                         \
    __VA_ARGS__;                                                                                                       \
    pthread_cond_broadcast(&changed);                                                                                  \
    pthread_mutex_unlock(&lock);                                                                                       \
    return result

int cuStreamGetCtx(CUstream stream, CUcontext *context) { ON_STREAM(*context = stream->context); }
int cuStreamIsCapturing(CUstream stream, int *status) { ON_STREAM(*status = stream->capture != NULL); }

int cuStreamQuery(CUstream stream) {
    INTERCEPT(__func__);
    ON_STREAM(if (stream->capture) stream->capture->invalidated = 1;
              result = stream->capture ? CAPTURE_UNSUPPORTED : stream->queue.first ? NOT_READY : 0);
}

/* These are in graphs.h. */
struct event;
static void capture_kernel(CUstream stream, struct launch launch);
static void capture_event(CUstream stream, struct event *event, int is_wait);
static void join_capture(CUstream stream, struct event *event);

static void enqueue(CUstream stream, struct launch launch, const char *route, unsigned correlation, unsigned node) {
    const char *verb = stream->capture ? "capture" : "launch";
    standin_trace("%s %s gpu=%d by %s", verb, launch.kernel->name, (int)(stream->context - contexts), route);
    if (stream->capture) return capture_kernel(stream, launch);
    stream->context->launches++;
    append(stream, launch.kernel, launch.parameter);
    stream->queue.last->correlation = correlation, stream->queue.last->node = node;
}

long standin_launches(void) { return CURRENT->launches; }
long standin_lifetime(void) { return CURRENT->lifetime; }

/* With $STANDIN_ONE_GPU, every device is the same GPU. With $STANDIN_MIG, each is a MIG instance of one GPU, and only
 * the second version of the function tells them apart. */
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) { return memset(uuid, getenv("STANDIN_ONE_GPU") ? 1 : 1 + device, 16), 0; }
int cuDeviceGetUuid(unsigned char *uuid, int device) { return getenv("STANDIN_MIG") ? (memset(uuid, 0xff, 16), 0) : cuDeviceGetUuid_v2(uuid, device); }

/* These let the built-in GPU jobs run. `rangeshim` itself finds GPUs only if $STANDIN_GPUS says how many there are. With
 * $STANDIN_COHERENT they use the host's page tables, as beside a Grace CPU. Memory is only an address. */
int cuInit(unsigned flags) { return flags ? INVALID_VALUE : getenv("STANDIN_GPUS") ? 0 : NO_DEVICE; }
int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuGetErrorName(int error, const char **name) { return (void)error, *name = "STANDIN_ERROR", 0; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int length, int device) { return (void)device, snprintf(name, length, "Stand-in"), 0; }
int cuMemAlloc_v2(uintptr_t *address, size_t bytes) { return *address = 0x1000, bytes ? 0 : INVALID_VALUE; }
int cuMemFree_v2(uintptr_t address) { return address ? 0 : INVALID_VALUE; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { COMPUTE_MODE = 20, USES_HOST_PAGE_TABLES = 100, HAS_MEMORY_POOLS = 115 };
    /* STANDIN_COMPUTE_MODES has a digit for each GPU. */
    const char *modes = getenv("STANDIN_COMPUTE_MODES") ?: "";
    if (attribute == COMPUTE_MODE) return *value = (size_t)device < strlen(modes) ? modes[device] - '0' : 0, 0;
    if (device >= MAX_DEVICES || (attribute != USES_HOST_PAGE_TABLES && attribute != HAS_MEMORY_POOLS)) return INVALID_VALUE;
    return *value = attribute == USES_HOST_PAGE_TABLES && getenv("STANDIN_COHERENT"), 0;
}

int cuStreamSynchronize(CUstream stream) {
    ON_STREAM(while (stream->queue.first) pthread_cond_wait(&changed, &lock); advance_to(stream->finished));
}

long standin_link_bytes(enum link link, long more) { return CURRENT->link_bytes[link] += more; }

/* An event is a kernel that reads the clock. */
struct event {
    _Atomic int pending;
    uint64_t time;
    CUcontext context;
    long lifetime;
    int destroyed, keeps_time, may_be_captured;
    struct position latest;
    /* If it was last recorded in a capture, these are the capture's graph and what the event stands for there. */
    CUgraph capture;
    struct frontier frontier;
};

static void must_be_alive(struct event *event) {
    if (event->destroyed || event->lifetime != event->context->lifetime) abort();
}

static void stamp(void *parameter) {
    struct event *event = parameter;
    event->time = standin_now();
    event->pending--;
}

/* Only an event with the flags CAPTURABLE may take part in a capture. The library makes none such, so that it is caught
 * if it ever puts one of its own there. */
int cuEventCreate(struct event **event, unsigned flags) {
    if (!CURRENT || flags & ~CAPTURABLE) return INVALID_CONTEXT;
    *event = calloc(1, sizeof **event);
    (*event)->keeps_time = !flags;
    (*event)->may_be_captured = flags == CAPTURABLE;
    return (*event)->context = CURRENT, (*event)->lifetime = CURRENT->lifetime, 0;
}

int cuEventDestroy_v2(struct event *event) { return must_be_alive(event), event->destroyed = 1, 0; }

static const struct kernel event_kernel = {"event", stamp, 0};

static void enqueue_record(CUstream stream, struct event *event) {
    event->pending++;
    append(stream, &event_kernel, event);
    event->latest = (struct position){stream, stream->enqueued};
}

/* Like the real thing, it ruins any capture in the context. */
int cuCtxRecordEvent(CUcontext context, struct event *event) {
    must_be_alive(event);
    pthread_mutex_lock(&lock);
    for (CUstream stream = streams; stream; stream = stream->next) {
        if (stream->context != context) continue;
        if (stream->capture) stream->capture->invalidated = 1;
        if (stream->queue.first) enqueue_record(stream, event);
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

static void record(struct event *event, CUstream stream, unsigned flags) {
    if (stream->capture && !event->may_be_captured) abort();
    event->capture = flags == EXTERNAL ? NULL : stream->capture;
    if (!stream->capture) enqueue_record(stream, event);
    else if (flags == EXTERNAL) capture_event(stream, event, 0);
    else event->frontier = stream->frontier;
}

int cuEventRecordWithFlags(struct event *event, CUstream stream, unsigned flags) {
    /* With one hardware queue, the real driver then holds up the launches of all streams. */
    if (event->keeps_time && getenv("CUDA_DEVICE_MAX_CONNECTIONS")) standin_trace("queue held");
    must_be_alive(event);
    ON_STREAM(record(event, stream, flags));
}

int cuEventRecord(struct event *event, CUstream stream) { return cuEventRecordWithFlags(event, stream, 0); }

static void await_event(void *parameter) {
    struct event *event = parameter;
    while (event->pending) usleep(100);
    advance_to(event->time);
}

int cuStreamWaitEvent(CUstream stream, struct event *event, unsigned flags) {
    static const struct kernel wait = {"wait", await_event, 0};
    must_be_alive(event);
    ON_STREAM(if (event->capture) join_capture(stream, event);
              else if (stream->capture && event->may_be_captured && flags == EXTERNAL) capture_event(stream, event, 1);
              else if (stream->capture || flags) abort();
              else standin_trace("wait for event"), append(stream, &wait, event));
}

int cuLaunchHostFunc(CUstream stream, void (*function)(void *), void *data) {
    struct kernel *call = malloc(sizeof *call);
    *call = (struct kernel){"host function", function, 0};
    ON_STREAM(if (stream->capture) abort(); standin_trace("host function"); append(stream, call, data));
}

/* Unless this thread has said otherwise, a question breaks every capture that is under way. */
static __thread int capture_mode;
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

int cuEventQuery(struct event *event) {
    INTERCEPT(__func__);
    must_be_alive(event);
    pthread_mutex_lock(&lock);
    for (CUstream stream = streams; stream && capture_mode != 2; stream = stream->next)
        if (stream->capture) stream->capture->invalidated = 1;
    pthread_mutex_unlock(&lock);
    return event->pending ? NOT_READY : 0;
}

int cuEventSynchronize(struct event *event) {
    return must_be_alive(event), await_event(event), 0;
}

int cuEventElapsedTime(float *milliseconds, struct event *start, struct event *end) {
    must_be_alive(start), must_be_alive(end);
    *milliseconds = (int64_t)(end->time - start->time) / 1e6;
    /* With $STANDIN_EVENT_PERCENT, the GPU's clock runs at that share of the right speed. */
    if (getenv("STANDIN_EVENT_PERCENT")) *milliseconds *= atoi(getenv("STANDIN_EVENT_PERCENT")) / 100.0;
    return start->pending || end->pending ? NOT_READY : 0;
}

#include "graphs.h"

static int enqueue_memset(CUstream stream) {
    static const struct kernel nothing = {"memset", NULL, 0};
    ON_STREAM(append(stream, &nothing, NULL));
}

int cuMemsetD8Async(uintptr_t address, unsigned char value, size_t count, CUstream stream) {
    OBSERVED(__func__, address || value || count ? INVALID_VALUE : enqueue_memset(stream));
}

static int enqueue_kernel(const CUlaunchConfig *config, CUfunction kernel, void **parameters, const char *route) {
    INTERCEPT(route);
    if (!kernel) return INVALID_VALUE;
    CUstream stream = config->stream;
    struct launch launch = {.kernel = kernel, .parameter = parameters ? parameters[0] : NULL};
    memcpy(launch.grid, config->grid, sizeof launch.grid);
    for (unsigned at = 0; at < config->attribute_count; at++) {
        const CUlaunchAttribute *attribute = (CUlaunchAttribute *)config->attributes + at;
        if (attribute->id == PROGRAMMATIC) launch.is_early = attribute->value[0];
        if (attribute->id == DEVICE_UPDATABLE) launch.is_updatable = attribute->value[0];
    }
    ON_STREAM(enqueue(stream, launch, route, next_correlation(), 0));
}

static int launch(const CUlaunchConfig *config, CUfunction kernel, void **parameters, const char *route) {
    OBSERVED(route, enqueue_kernel(config, kernel, parameters, route));
}

#define CONFIG (&(CUlaunchConfig){.grid = {gx, gy, gz}, .stream = stream})
#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
/* Every stand-in launch has this shape, or 9 for its first number, so a hook that garbled an argument is caught. */
#define GARBLED (gx % 8 != 1 || gy != 2 || gz != 3 || bx != 4 || by != 5 || bz != 6 || shared != 7)
#define LAUNCHES(suffix)                                                                                               \
    int cuLaunchKernel##suffix(CUfunction kernel, SHAPE, CUstream stream, void **parameters, void **extra) {           \
        return GARBLED || extra ? INVALID_VALUE : launch(CONFIG, kernel, parameters, __func__);                        \
    }                                                                                                                  \
    int cuLaunchCooperativeKernel##suffix(CUfunction kernel, SHAPE, CUstream stream, void **parameters) {              \
        return GARBLED ? INVALID_VALUE : launch(CONFIG, kernel, parameters, __func__);                                 \
    }                                                                                                                  \
    int cuLaunchKernelEx##suffix(const CUlaunchConfig *config, CUfunction kernel, void **parameters, void **extra) {   \
        return !config || extra ? INVALID_VALUE : launch(config, kernel, parameters, __func__);                        \
    }
LAUNCHES()
LAUNCHES(_ptsz)

/* Under Nsight Compute both calls wait for the whole GPU, in every context. */
int standin_mark(const char *what) {
    INTERCEPT(what);
    if (!CURRENT || !CURRENT->active) return INVALID_CONTEXT;
    drain(NULL);
    standin_trace("%s gpu=%d", what, (int)(CURRENT - contexts));
    return 0;
}

int cuProfilerStart(void) { return standin_mark("start"); }

/* $STANDIN_KILL_AT imitates `ncu --kill yes --launch-count N`. */
int cuProfilerStop(void) {
    static int stops;
    const char *last = getenv("STANDIN_KILL_AT");
    int result = standin_mark("stop");
    if (last && ++stops == atoi(last)) raise(SIGKILL);
    return result;
}

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
#define ENTRY(symbol) {#symbol, symbol, symbol}
#define PER_THREAD(symbol) {#symbol, symbol, symbol##_ptsz}
    const struct { const char *name; void *legacy, *per_thread; } table[] = {
        PER_THREAD(cuLaunchKernel), PER_THREAD(cuLaunchKernelEx), PER_THREAD(cuLaunchCooperativeKernel),
        ENTRY(cuCtxGetDevice), ENTRY(cuCtxGetCurrent), ENTRY(cuCtxSetCurrent), ENTRY(cuDevicePrimaryCtxRetain),
        ENTRY(cuProfilerStart), ENTRY(cuProfilerStop), ENTRY(cuGraphLaunch), ENTRY(cuKernelGetFunction),
        /* An imagined later driver's way of changing an executable graph. */
        {"cuGraphExecSetEverything", cuCtxSynchronize, cuCtxSynchronize},
    };
    if (!name || !function) return INVALID_VALUE;
    *function = NULL;
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        if (!strcmp(name, table[i].name)) *function = flags & 2 ? table[i].per_thread : table[i].legacy;
    if (!strcmp(name, "cuGetProcAddress")) *function = version >= 12000 ? (void *)cuGetProcAddress_v2 : (void *)cuGetProcAddress;
    /* An imagined later driver, in which the name has come to mean another function. */
    if (!strcmp(name, "cuLaunchKernel") && version >= 99000) *function = cuCtxSynchronize;
    if (status) *status = !*function;
    return *function ? 0 : NOT_FOUND;
}

/* With NVTX_INJECTION64_PATH naming this library, NVTX pushes and pops reach the trace. */
static __thread int labels;
static int push(const char *label) { return standin_trace("push %s", label), labels++; }
static int pop(void) { return standin_trace(labels ? "pop" : "pop without push"), --labels; }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    enum { CALLBACKS = 1, CORE = 1, PUSH = 9, POP = 11 };
    const struct { size_t size; int (*module)(int, void ****, unsigned *); } *callbacks = export_table(CALLBACKS);
    void ***slots;
    unsigned count;
    callbacks->module(CORE, &slots, &count);
    *slots[PUSH] = push;
    *slots[POP] = pop;
    return 1;
}
