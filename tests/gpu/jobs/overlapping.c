/* Two real NCCL ranks in one process on one GPU, so that their kernels run at the same time. It needs NCCL 2.30 or
 * later, and no CUDA toolkit. It prints one JSON object.
 *
 *   overlapping FORM BYTES CALLS [OPTION...]
 *
 * FORM is `group`, where one thread makes both ranks' all-reduces in a group, or `threads`, with a thread for each.
 *
 *   nonblocking  use non-blocking communicators
 *   paced        wait for each all-reduce before making the next
 *   late=US      as `paced`, and rank 1 makes each call so much later
 *   cupti=PATH   also print each rank's kernel times, as this CUPTI traces them
 *   costs        print what a call takes plain, between two bare event records, and timed by rangeshim
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct { char bytes[128]; } ncclUniqueId;
/* The fields of ncclConfig_t that NCCL 2.14 had. Later versions give the rest their defaults. */
typedef struct { size_t size; unsigned magic, version; int blocking; } ncclConfig;
enum { FLOAT32 = 7, SUM = 0, IN_PROGRESS = 7, NON_BLOCKING_STREAM = 1, WARM_UP = 5, EVENTS = 1024, ROUNDS = 15 };

int ncclGetUniqueId(ncclUniqueId *), ncclCommInitRankConfig(void **, int, ncclUniqueId, int, ncclConfig *);
int ncclAllReduce(uint64_t, uint64_t, size_t, int, int, void *, void *), ncclGroupStart(void), ncclGroupEnd(void);
int ncclCommGetAsyncError(void *, int *), ncclCommDestroy(void *);
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuStreamCreate(void **, unsigned);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemsetD32_v2(uint64_t, unsigned, size_t), cuMemcpyDtoH_v2(void *, uint64_t, size_t);
int cuStreamSynchronize(void *), cuCtxSynchronize(void), cuEventCreate(void **, unsigned), cuEventRecord(void *, void *);

#define CHECK(call) do { int code = (call); if (code) fprintf(stderr, "%s gave %d\n", #call, code), _exit(1); } while (0)

static struct rank {
    void *comm, *stream, *events[EVENTS];
    uint64_t in, out;
} ranks[2];

static int threaded, nonblocking, paced, costs;
static long bytes, calls, late_us;
static const char *cupti_path;
static void *context, *cupti;
static ncclUniqueId id;
static pthread_barrier_t barrier;

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void meet(void) {
    if (threaded) pthread_barrier_wait(&barrier);
}

/* Waits until NCCL has carried out a call of the ranks from `first` to `last`. */
static void settle(int result, int first, int last) {
    CHECK(result == IN_PROGRESS ? 0 : result);
    for (int rank = first; nonblocking && rank <= last; rank++) {
        int state;
        do CHECK(ncclCommGetAsyncError(ranks[rank].comm, &state));
        while (state == IN_PROGRESS);
        CHECK(state);
    }
}

static void synchronize(int first, int last) {
    for (int rank = first; rank <= last; rank++) CHECK(cuStreamSynchronize(ranks[rank].stream));
    meet();
}

struct pace { double host_us, total_us; };

/* What each of `count` all-reduces takes the calling thread, and until the GPU is done. */
static struct pace all_reduce(int first, int last, long count, int bare_events, int each_alone) {
    synchronize(first, last);
    double start = now_us();
    for (long call = 0; call < count; call++) {
        int result = 0;
        for (double until = now_us() + late_us; late_us && first == 1 && now_us() < until;) {}
        for (int rank = first; bare_events && rank <= last; rank++)
            CHECK(cuEventRecord(ranks[rank].events[2 * call % EVENTS], ranks[rank].stream));
        if (!threaded) CHECK(ncclGroupStart());
        for (struct rank *me = ranks + first; me <= ranks + last; me++)
            result = result ?: ncclAllReduce(me->in, me->out, bytes / 4, FLOAT32, SUM, me->comm, me->stream);
        settle(threaded ? result : ncclGroupEnd(), first, last);
        for (int rank = first; bare_events && rank <= last; rank++)
            CHECK(cuEventRecord(ranks[rank].events[(2 * call + 1) % EVENTS], ranks[rank].stream));
        if (each_alone) synchronize(first, last);
    }
    double host = now_us() - start;
    synchronize(first, last);
    return (struct pace){host / count, (now_us() - start) / count};
}

/* The start of CUPTI's record of a kernel, which has been the same in every version. */
struct kernel_record { uint32_t kind, unused[3]; uint64_t start, end, completed; uint32_t device, context, stream; };
static struct kernel_record *kernels;
static long traced;

static void *from_cupti(const char *name) { return dlsym(cupti, name); }
static void give_buffer(uint8_t **buffer, size_t *size, size_t *most) { *buffer = malloc(*size = 8 << 20), *most = 0; }

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    int (*next)(uint8_t *, size_t, struct kernel_record **) = from_cupti("cuptiActivityGetNextRecord");
    for (struct kernel_record *record = NULL; !next(buffer, used, &record) && traced < 2 * calls;) kernels[traced++] = *record;
    free(buffer);
}

static void start_tracing(void) {
    enum { CONCURRENT_KERNEL = 10 };
    CHECK(!(cupti = dlopen(cupti_path, RTLD_NOW)));
    kernels = calloc(2 * calls, sizeof *kernels);
    CHECK(((int (*)(void *, void *))from_cupti("cuptiActivityRegisterCallbacks"))(give_buffer, take_buffer));
    CHECK(((int (*)(int))from_cupti("cuptiActivityEnable"))(CONCURRENT_KERNEL));
}

static int by_stream_and_start(const void *one, const void *other) {
    const struct kernel_record *a = one, *b = other;
    return a->stream != b->stream ? (a->stream > b->stream) - (a->stream < b->stream) : (a->start > b->start) - (a->start < b->start);
}

/* Rank 0's stream was made first, so CUPTI has given it the lower number. */
static void print_kernels(void) {
    CHECK(((int (*)(uint32_t))from_cupti("cuptiActivityFlushAll"))(1) || traced != 2 * calls);
    qsort(kernels, traced, sizeof *kernels, by_stream_and_start);
    printf(", \"kernels_ns\": [[");
    for (long at = 0; at < traced; at++) printf("%s%lu", !at ? "" : at == calls ? "], [" : ", ", kernels[at].end - kernels[at].start);
    printf("]]");
}

/* The three ways take turns, so that they share whatever else the machine is doing. */
static void print_costs(int first, int last) {
    static const char *const ways[] = {"plain", "events", "timed"};
    int (*arm)(const char *) = dlsym(RTLD_DEFAULT, "rangeshim_v1_arm");
    struct pace paces[3][ROUNDS];
    CHECK(!arm);
    for (int round = 0; round < ROUNDS; round++)
        for (int way = 0; way < 3; way++) {
            if (!first) CHECK(arm(way == 2 ? "count=all" : "op=gather"));
            paces[way][round] = all_reduce(first, last, calls, way == 1, 0);
        }
    for (int way = 0; !first && way < 3; way++) {
        printf(", \"%s\": [", ways[way]);
        for (int round = 0; round < ROUNDS; round++)
            printf("%s{\"host_us\": %.3f, \"total_us\": %.3f}", round ? ", " : "", paces[way][round].host_us, paces[way][round].total_us);
        printf("]");
    }
}

static void *drive(void *argument) {
    int first = (intptr_t)argument, last = threaded ? first : 1, result = 0;
    ncclConfig config = {sizeof config, 0xcafebeef, 21400, !nonblocking};
    CHECK(cuCtxSetCurrent(context));
    if (!threaded) CHECK(ncclGroupStart());
    for (int rank = first; rank <= last; rank++) result = ncclCommInitRankConfig(&ranks[rank].comm, 2, id, rank, &config);
    settle(threaded ? result : ncclGroupEnd(), first, last);

    all_reduce(first, last, WARM_UP, 0, 1);
    if (cupti_path && !first) start_tracing();
    struct pace pace = all_reduce(first, last, calls, 0, paced || late_us);
    if (!first) printf("{\"host_us\": %.3f, \"total_us\": %.3f", pace.host_us, pace.total_us);
    if (cupti_path && !first) print_kernels();
    if (costs) print_costs(first, last);
    return NULL;
}

int main(int count, char **arguments) {
    if (count < 4) return fprintf(stderr, "usage: %s group|threads BYTES CALLS [OPTION...]\n", arguments[0]), 2;
    threaded = !strcmp(arguments[1], "threads"), bytes = atol(arguments[2]), calls = atol(arguments[3]);
    for (char **option = arguments + 4; *option; option++) {
        nonblocking |= !strcmp(*option, "nonblocking"), paced |= !strcmp(*option, "paced"), costs |= !strcmp(*option, "costs");
        if (!strncmp(*option, "cupti=", 6)) cupti_path = *option + 6;
        sscanf(*option, "late=%ld", &late_us);
    }
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 1);
    CHECK(cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, 0) ?: cuCtxSetCurrent(context) ?: ncclGetUniqueId(&id));
    for (struct rank *me = ranks; me < ranks + 2; me++) {
        float value = 1 + (me - ranks);
        unsigned bits;
        memcpy(&bits, &value, sizeof bits);
        CHECK(cuStreamCreate(&me->stream, NON_BLOCKING_STREAM) ?: cuMemAlloc_v2(&me->in, bytes) ?: cuMemAlloc_v2(&me->out, bytes));
        CHECK(cuMemsetD32_v2(me->in, bits, bytes / 4) ?: cuCtxSynchronize());
        for (int event = 0; costs && event < EVENTS; event++) CHECK(cuEventCreate(&me->events[event], 0));
    }

    pthread_t sibling;
    pthread_barrier_init(&barrier, NULL, 2);
    if (threaded) CHECK(pthread_create(&sibling, NULL, drive, (void *)1));
    drive(0);
    if (threaded) CHECK(pthread_join(sibling, NULL));
    for (struct rank *me = ranks; me < ranks + 2; me++) {
        float sum;
        CHECK(cuMemcpyDtoH_v2(&sum, me->out + bytes - 4, 4) || sum != 3);
    }
    printf("}\n");
    return 0;
}
