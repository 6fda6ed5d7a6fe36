/* The stand-in libnccl.so.2. No data moves, but each kernel really waits for its peers, through
 * shared memory. Like NCCL, it does not link to the driver, and calls its own public functions. */
#include "nvtx_client.h"
#include "standin.h"
#include "virtual_clock.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifndef COPY
#define COPY "standin" /* Tests build a second copy under another name. */
#endif

const char standin_banner[] = "NCCL version 2.99.0+standin";

/* The demo's train.py labels its layers through these two functions, and so needs no NVTX package. */
int standin_push_label(const char *label) { return nvtx_call(NVTX_PUSH, label); }
int standin_pop_label(void) { return nvtx_call(NVTX_POP, NULL); }

#define WAIT_UNTIL(condition) while (!(condition)) usleep(100)

struct shared {
    atomic_int joined;
    atomic_long arrived[MAX_RANKS], sent[MAX_RANKS][MAX_RANKS], posted[MAX_RANKS][MAX_RANKS];
    /* Whether some rank has used several streams. Its kernels then start in any order, and cannot be compared. */
    atomic_int unordered;
    /* What each rank gave to its latest operations, by their turn. */
    atomic_uint called[MAX_RANKS][128], offered[MAX_RANKS][MAX_RANKS][128], expected[MAX_RANKS][MAX_RANKS][128];
    struct { atomic_int present, color; } splits[MAX_COMMS][MAX_RANKS];
    /* How many calls that need all members each rank has begun, and whether it has begun to destroy the communicator. */
    atomic_int rendezvous[MAX_RANKS], destroys[MAX_RANKS];
    /* These are the virtual times at which the kernels of the latest operations started, by their turn. They come
     * last, and exist only on the virtual clock, so that the file stays small enough for a job with a limit on file sizes. */
    _Atomic uint64_t arrived_at[MAX_RANKS][128], sent_at[MAX_RANKS][MAX_RANKS][128], posted_at[MAX_RANKS][MAX_RANKS][128];
};

/* Communicators that are split with `splitShare` have one queue with their parent. A kernel in it starts only once those
 * of earlier calls have ended, on whatever stream. */
struct shared_queue { atomic_long launched, ended; };

struct comm {
    const char *copy;
    struct shared *shared;
    ncclUniqueId id;
    int nranks, rank, device, blocking, splits, shrinks[MAX_RANKS];
    int shares_splits, was_captured;
    struct shared_queue *queue; /* It is null unless the communicator or its parent has `splitShare`. */
    void *plugin_context;
    int has_stream;
    CUstream stream;
    atomic_int busy, polling, aborted;
    _Atomic uint64_t launched; /* This is the virtual time of its latest launch. */
    struct comm *next_free;
};

enum kind { COLLECTIVE, SEND, RECV, ONE_SIDED, JOIN, SPLIT, RENDEZVOUS, FINALIZE };
struct operation {
    enum kind kind;
    CUfunction kernel;
    ncclComm_t comm, *out;
    CUstream stream;
    int peer;
    const char *function;
    size_t count;
    int child_shares_splits;
    int type; /* The type of a collective's elements, and 0 for any other operation. */
};
struct batch {
    int count;
    long earlier_in_queue;
    atomic_int proxy_posted;
    uint64_t submitted; /* This is the caller's virtual time, where another thread launches the batch. */
    struct operation operations[64];
};

static __thread int depth, group_error;
static __thread struct batch *group;
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static ncclComm_t pool;

static struct {
    void (*trace)(const char *, ...);
    long (*link_bytes)(enum link, long);
    int (*function)(CUfunction *, CUfunction);
    int (*launch)(const CUlaunchConfig *, CUfunction, void **, void **);
    int (*on_stream)(CUstream, void (*)(void *), void *);
    int (*is_capturing)(CUstream, int *), (*live_graphs)(void);
    int (*device)(int *), (*current)(CUcontext *), (*set_current)(CUcontext), (*retain)(CUcontext *, int);
} driver;

/* The CUDA runtime's way: one dlsym, and then the resolver's answer about itself. */
static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    int (*resolve)(const char *, void *, int, uint64_t, int *) = dlsym(library, "cuGetProcAddress_v2");
    resolve("cuGetProcAddress", &resolve, 12000, 0, NULL);
    resolve("cuLaunchKernelEx", &driver.launch, 11060, 0, NULL);
    resolve("cuKernelGetFunction", &driver.function, 12000, 0, NULL);
    resolve("cuCtxGetDevice", &driver.device, 2000, 0, NULL);
    resolve("cuCtxGetCurrent", &driver.current, 4000, 0, NULL);
    resolve("cuCtxSetCurrent", &driver.set_current, 4000, 0, NULL);
    resolve("cuDevicePrimaryCtxRetain", &driver.retain, 7000, 0, NULL);
    driver.on_stream = dlsym(library, "cuLaunchHostFunc");
    driver.is_capturing = dlsym(library, "cuStreamIsCapturing");
    driver.live_graphs = dlsym(library, "standin_live_graphs");
    driver.link_bytes = dlsym(library, "standin_link_bytes");
    driver.trace = dlsym(library, "standin_trace");
}

/* The profiler plugin, as far as the events of collectives go. The two versions differ in the order of init's arguments. */
static struct { const char *name; int (*init)(), (*start)(void *, void **, void *); } *plugin;
static int plugin_version, plugin_events;

/* NCCL's way: the variable or its line in a file, or else the default name, or else the network plugin's library. */
static void load_plugin(void) {
    char line[300], in_file[256] = "", symbol[32];
    FILE *file = fopen(getenv("NCCL_CONF_FILE") ?: "", "r");
    while (file && fgets(line, sizeof line, file)) sscanf(line, "NCCL_PROFILER_PLUGIN=%255s", in_file);
    if (file) fclose(file);
    const char *name = getenv("NCCL_PROFILER_PLUGIN") ?: *in_file ? in_file : "libnccl-profiler.so";
    void *library = dlopen(strcmp(name, "STATIC_PLUGIN") ? name : NULL, RTLD_NOW) ?: dlopen(getenv("NCCL_NET_PLUGIN") ?: "libnccl-net.so", RTLD_NOW);
    plugin_version = atoi(getenv("STANDIN_PLUGIN_VERSION") ?: "5");
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", plugin_version);
    if (library && (plugin = dlsym(library, symbol))) driver.trace("plugin %s", plugin->name);
    dlerror();
}

static void start_plugin(ncclComm_t comm) {
    if (plugin && plugin_version == 4) plugin->init(&comm->plugin_context, &plugin_events, NULL, 1ul, 1, comm->nranks, comm->rank, NULL);
    if (plugin && plugin_version == 5) plugin->init(&comm->plugin_context, 1ul, &plugin_events, NULL, 1, comm->nranks, comm->rank, NULL);
}

/* A small collective is TREE LL on one channel, and a large one RING SIMPLE on four. An all-gather is told in bytes.
 * With $STANDIN_SYMMETRIC, each is told as NCCL 2.31 tells a symmetric kernel of that name. */
static void tell_plugin(const struct operation *each) {
    enum { GROUP = 1, COLLECTIVES = 2 };
    struct {
        uint64_t kind;
        void *parent;
        int rank;
        uint64_t sequence;
        const char *function;
        void *buffers[2];
        size_t count;
        int root;
        const char *type;
        uint8_t channels, warps;
        const char *algorithm, *protocol;
    } event = {.kind = GROUP, .rank = each->comm->rank};
    void *handle;
    if (!(plugin_events & COLLECTIVES) || each->kind != COLLECTIVE) return;
    plugin->start(each->comm->plugin_context, &handle, &event);
    if (!handle) return; /* As in 2.27. */
    int in_bytes = !strcmp(each->function, "AllGather"), is_small = each->count < 1024;
    /* Version 4's kind is one byte, and padding follows it. */
    event.kind = COLLECTIVES | (plugin_version == 4 ? ~0xfful : 0), event.function = each->function;
    event.count = each->count * (in_bytes ? 4 : 1), event.type = in_bytes ? "ncclInt8" : "ncclFloat32";
    event.channels = is_small ? 1 : 4, event.algorithm = is_small ? "TREE" : "RING", event.protocol = is_small ? "LL" : "SIMPLE";
    if (!in_bytes && each->type == ncclUint8) event.type = "Unknown"; /* NCCL's list of names lacks this type. */
    if (getenv("STANDIN_SYMMETRIC")) event.algorithm = getenv("STANDIN_SYMMETRIC"), event.protocol = "", event.channels = 0;
    plugin->start(each->comm->plugin_context, &handle, &event);
}

/* Ranks with host ids of their own talk over sockets, and those without access to their peers through shared memory. */
static const char *transport(void) {
    return getenv("NCCL_HOSTID") ? "NET/Socket/0" : getenv("NCCL_P2P_DISABLE") ? "SHM/direct/direct" : "P2P/CUMEM";
}

/* The first `%p` in the name of the log stands for the pid. */
static void log_connection(ncclComm_t comm) {
    const char *pattern = getenv("NCCL_DEBUG_FILE") ?: "", *pid_at = strstr(pattern, "%p");
    char path[512];
    if (!pid_at) return;
    snprintf(path, sizeof path, "%.*s%d%s", (int)(pid_at - pattern), pattern, getpid(), pid_at + 2);
    FILE *file = fopen(path, "a");
    if (!file) return;
    fprintf(file, "host:1:1 [0] NCCL INFO Channel 00/0 : %d[0] -> %d[0] via %s\n", comm->rank, (comm->rank + 1) % comm->nranks, transport());
    fclose(file);
}

/* Counts what an all-gather of bytes puts on the links. Unless it is held to a ring in the protocol Simple, it sends its
 * own part once, as with NVLS. */
static void count_traffic(const struct operation *each) {
    if (each->kind != COLLECTIVE || strcmp(each->function, "AllGather") || !driver.link_bytes) return;
    int is_ring = !strcmp(getenv("NCCL_ALGO") ?: "", "Ring") && !strcmp(getenv("NCCL_PROTO") ?: "", "Simple");
    for (int step = 0; step < (is_ring ? each->comm->nranks - 1 : 1); step++)
        driver.link_bytes(strncmp(transport(), "P2P", 3) ? PCIE : NVLINK, each->count);
}

static void load(void) { load_driver(), load_plugin(); }

static ncclComm_t attach(ncclUniqueId id, int nranks, int rank, int device, int blocking) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (device < 0 && driver.device(&device)) device = 0;
    int file = shm_open(id.bytes, O_RDWR | O_CREAT, 0600);
    size_t size = standin_virtual_time ? sizeof(struct shared) : offsetof(struct shared, arrived_at);
    if (file < 0 || ftruncate(file, size)) abort();
    struct shared *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (++shared->joined == nranks) shm_unlink(id.bytes);
    /* The address of an ended communicator is always used again. */
    pthread_mutex_lock(&pool_lock);
    ncclComm_t comm = pool ? pool : malloc(sizeof *comm);
    pool = pool ? pool->next_free : NULL;
    pthread_mutex_unlock(&pool_lock);
    *comm = (struct comm){.copy = COPY, .shared = shared, .id = id, .nranks = nranks, .rank = rank, .device = device, .blocking = blocking};
    start_plugin(comm);
    log_connection(comm);
    return comm;
}

/* The variable overrides the configuration. */
static int shares_splits(int configured) {
    const char *variable = getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
    return (variable ? atoi(variable) : configured) == 1;
}

static struct shared_queue *new_queue(ncclComm_t owner) { return owner->shares_splits ? calloc(1, sizeof *owner->queue) : NULL; }

static int check(ncclComm_t comm) {
    int state;
    return ncclCommGetAsyncError(comm, &state) ?: state == ncclInProgress ? ncclInvalidArgument : ncclSuccess;
}

/* Equal for operations that can end together. */
static unsigned signature(const struct operation *each) {
    unsigned hash = each->count;
    if (each->kind != COLLECTIVE) return hash;
    for (const char *letter = each->function; *letter; letter++) hash = hash * 31 + *letter;
    return hash * 31 + each->peer;
}

/* Tells the peers at what virtual time the kernel of this operation has started. It must come before the operation is
 * announced, since they read the time as soon as they see that. */
static void publish_start(const struct operation *each, long turn) {
    struct shared *shared = each->comm->shared;
    int me = each->comm->rank, at = turn % 128;
    if (each->kind == SEND) shared->sent_at[me][each->peer][at] = thread_time();
    if (each->kind == RECV) shared->posted_at[each->peer][me][at] = thread_time();
    if (each->kind == COLLECTIVE) shared->arrived_at[me][at] = thread_time();
}

/* Brings the stream's virtual time forward to the start of this operation's last peer. */
static void advance_to_peers(const struct operation *each, long turn) {
    struct shared *shared = each->comm->shared;
    int me = each->comm->rank, at = turn % 128;
    if (each->kind == SEND) advance_to(shared->posted_at[me][each->peer][at]);
    if (each->kind == RECV) advance_to(shared->sent_at[each->peer][me][at]);
    for (int rank = 0; each->kind == COLLECTIVE && rank < each->comm->nranks; rank++) advance_to(shared->arrived_at[rank][at]);
}

/* The fused kernel: first announce every operation, then wait for all of them. One that disagrees never ends. */
static void run(void *parameter) {
    struct batch *batch = parameter;
    ncclComm_t comm = batch->operations[0].comm;
    struct shared *shared = comm->shared;
    long turn[64];
    int me = comm->rank;
    struct shared_queue *queue = comm->queue;
    WAIT_UNTIL(batch->proxy_posted);
    if (queue) WAIT_UNTIL(comm->aborted || queue->ended >= batch->earlier_in_queue);
    for (int i = 0; i < batch->count; i++) {
        int kind = batch->operations[i].kind, peer = batch->operations[i].peer;
        atomic_long *made = kind == SEND ? &shared->sent[me][peer] : kind == RECV ? &shared->posted[peer][me] : &shared->arrived[me];
        atomic_uint *given = kind == SEND ? shared->offered[me][peer] : kind == RECV ? shared->expected[peer][me] : shared->called[me];
        if (thread_time()) publish_start(&batch->operations[i], *made + 1);
        turn[i] = ++*made;
        given[turn[i] % 128] = signature(&batch->operations[i]);
    }
    for (int i = 0; i < batch->count; i++) {
        int kind = batch->operations[i].kind, peer = batch->operations[i].peer, at = turn[i] % 128;
        unsigned own = signature(&batch->operations[i]);
        if (kind == SEND) WAIT_UNTIL(comm->aborted || (shared->posted[me][peer] >= turn[i] && (shared->unordered || shared->expected[me][peer][at] == own)));
        if (kind == RECV) WAIT_UNTIL(comm->aborted || (shared->sent[peer][me] >= turn[i] && (shared->unordered || shared->offered[peer][me][at] == own)));
        for (int rank = 0; kind == COLLECTIVE && rank < comm->nranks; rank++)
            WAIT_UNTIL(comm->aborted || (shared->arrived[rank] >= turn[i] && (shared->unordered || shared->called[rank][at] == own)));
        if (thread_time()) advance_to_peers(&batch->operations[i], turn[i]);
    }
    advance_to(thread_time() + VIRTUAL_TRANSFER_NS);
    /* With $STANDIN_TRANSFER_MS, every kernel takes that much longer, also on the real clock. */
    if (getenv("STANDIN_TRANSFER_MS")) spend(1000 * atoi(getenv("STANDIN_TRANSFER_MS")));
    if (queue) queue->ended++;
}

/* `peer` is the split's number on its parent. */
static void finish_split(struct operation *split) {
    ncclComm_t parent = split->comm;
    int color = parent->shared->splits[split->peer][parent->rank].color, nranks = 0, rank = 0;
    for (int other = 0; other < parent->nranks; other++) {
        WAIT_UNTIL(parent->shared->splits[split->peer][other].present);
        int same = parent->shared->splits[split->peer][other].color == color;
        nranks += same;
        rank += same && other < parent->rank;
    }
    ncclUniqueId id = {{0}};
    snprintf(id.bytes, sizeof id.bytes, "%.100s.%d.%d", parent->id.bytes, split->peer, color);
    if (color < 0) return;
    ncclComm_t child = attach(id, nranks, rank, parent->device, parent->blocking);
    child->shares_splits = split->child_shares_splits;
    child->queue = parent->shares_splits ? parent->queue : new_queue(child);
    *split->out = child;
}

/* With $STANDIN_STRICT_TEARDOWN, a communicator that has been captured ends only once the process has no graph left. */
static void await_graphs(ncclComm_t comm) {
    if (comm->was_captured && getenv("STANDIN_STRICT_TEARDOWN")) WAIT_UNTIL(!driver.live_graphs());
}

static void await_members(ncclComm_t comm) {
    int turn = ++comm->shared->rendezvous[comm->rank];
    for (int rank = 0; rank < comm->nranks; rank++) WAIT_UNTIL(comm->shared->rendezvous[rank] >= turn);
}

/* One kernel for each communicator. Kernels can end only after all of them have been launched. */
static void *launch_all(void *parameter) {
    struct batch *all = parameter, *kernels[64];
    int count = 0;
    for (struct operation *each = all->operations; each < all->operations + all->count; each++) {
        if (each->kind == JOIN) WAIT_UNTIL(each->comm->shared->joined >= each->comm->nranks);
        if (each->kind == SPLIT) finish_split(each);
        if (each->kind == SPLIT && standin_intercept) standin_intercept("the set-up after a split");
        if (each->kind == RENDEZVOUS) await_members(each->comm);
        if (each->kind == FINALIZE) await_graphs(each->comm);
        if (!each->kernel) continue;
        int at = 0;
        while (at < count && kernels[at]->operations[0].comm != each->comm) at++;
        if (at == count) kernels[count++] = calloc(1, sizeof *all);
        kernels[at]->operations[kernels[at]->count++] = *each;
        if (each->comm->queue) kernels[at]->earlier_in_queue = each->comm->queue->launched;
    }
    for (int i = 0; i < count; i++) {
        struct operation *first = kernels[i]->operations;
        CUlaunchConfig config = {.stream = first->stream};
        CUcontext callers, own;
        if (first->comm->queue) first->comm->queue->launched++;
        driver.current(&callers);
        driver.retain(&own, first->comm->device);
        driver.set_current(own);
        driver.function(&first->kernel, first->kernel);
        /* With $STANDIN_COPY_ENGINES, an all-gather is work on its stream that is no kernel. */
        if (getenv("STANDIN_COPY_ENGINES") && !strcmp(first->function, "AllGather")) driver.on_stream(first->stream, run, kernels[i]);
        else driver.launch(&config, first->kernel, (void **)&kernels[i], NULL);
        count_traffic(first);
        driver.set_current(callers);
        for (int at = kernels[i]->count; at--;) tell_plugin(first + at);
    }
    for (int i = 0; i < count; i++) kernels[i]->proxy_posted = 1;
    for (int i = 0; i < all->count; i++) {
        all->operations[i].comm->launched = thread_time();
        all->operations[i].comm->busy = 0;
    }
    free(all);
    return NULL;
}

/* A non-blocking communicator launches on a thread of its own, 20 ms after the call. */
static void *launch_later(void *parameter) {
    struct batch *batch = parameter;
    start_thread_at(batch->submitted);
    spend(20000);
    return launch_all(batch);
}

static int flush(int simulated) {
    struct batch *batch = group;
    pthread_t thread;
    int error = group_error;
    group = NULL, group_error = 0;
    if (!batch || simulated || error) return free(batch), error;
    if (batch->operations[0].comm->blocking) return launch_all(batch), ncclSuccess;
    for (int i = 0; i < batch->count; i++) batch->operations[i].comm->busy = 1;
    batch->submitted = thread_time();
    pthread_create(&thread, NULL, launch_later, batch);
    pthread_detach(thread);
    return ncclInProgress;
}

static int submit(struct operation operation) {
    if (!group) group = calloc(1, sizeof *group);
    if (group->count == 64) return ncclInvalidUsage;
    group->operations[group->count++] = operation;
    return depth ? ncclSuccess : flush(0);
}

int ncclGroupStart(void) { return depth++, ncclSuccess; }
int ncclGroupEnd(void) { return !depth ? ncclInvalidUsage : --depth ? ncclSuccess : flush(0); }
int ncclGroupSimulateEnd(void *info) { return (void)info, !depth ? ncclInvalidUsage : --depth ? ncclSuccess : flush(1); }

int ncclGetVersion(int *version) { return *version = 29900, ncclSuccess; }

int ncclGetUniqueId(ncclUniqueId *id) {
    extern char **environ;
    if (getenv("STANDIN_ONLY_SHOW_VARIABLES")) {
        for (char **each = environ; *each; each++)
            if (!strncmp(*each, "NCCL_", 5)) dprintf(STDERR_FILENO, "NCCL sees %s\n", *each);
        return ncclInvalidArgument;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    memset(id, 0, sizeof *id);
    snprintf(id->bytes, sizeof id->bytes, "/rangeshim-standin-%d-%ld.%ld", getpid(), (long)now.tv_sec, now.tv_nsec);
    return ncclSuccess;
}

static int init(ncclComm_t *out, int nranks, ncclUniqueId id, int rank, int device, ncclConfig_t *config) {
    INTERCEPT("ncclCommInitRank");
    if (!out || rank < 0 || rank >= nranks || nranks > MAX_RANKS) return ncclInvalidArgument;
    *out = attach(id, nranks, rank, device, !config || config->blocking);
    (*out)->shares_splits = shares_splits(config ? config->split_share : 0);
    (*out)->queue = new_queue(*out);
    int result = submit((struct operation){.kind = JOIN, .comm = *out});
    if (rank == 1 && getenv("STANDIN_SLOW_INIT")) usleep(1000000);
    return result;
}

int ncclCommInitRank(ncclComm_t *out, int nranks, ncclUniqueId id, int rank) { return init(out, nranks, id, rank, -1, NULL); }

int ncclCommInitRankConfig(ncclComm_t *out, int nranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return init(out, nranks, id, rank, -1, config);
}

int ncclCommInitRankScalable(ncclComm_t *out, int nranks, int rank, int count, ncclUniqueId *ids, ncclConfig_t *config) {
    return count < 1 ? ncclInvalidArgument : init(out, nranks, *ids, rank, -1, config);
}

int ncclCommGrow(ncclComm_t parent, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *out, ncclConfig_t *config) {
    return init(out, nranks, *id, parent ? parent->rank : rank, -1, config);
}

int ncclCommInitAll(ncclComm_t *out, int count, const int *devices) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclGroupStart();
    for (int rank = 0; rank < count; rank++) init(&out[rank], count, id, rank, devices ? devices[rank] : rank, NULL);
    return ncclGroupEnd();
}

/* The handle is written last: in a group or without blocking, after the call has returned. */
static int split(ncclComm_t parent, int color, ncclComm_t *out, ncclConfig_t *config) {
    int child_shares_splits = shares_splits(config ? config->split_share : parent->shares_splits);
    *out = NULL;
    parent->shared->splits[parent->splits][parent->rank].color = color;
    parent->shared->splits[parent->splits][parent->rank].present = 1;
    return submit((struct operation){.kind = SPLIT, .comm = parent, .out = out, .peer = parent->splits++, .child_shares_splits = child_shares_splits});
}

int ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *out, ncclConfig_t *config) {
    return (void)key, check(parent) ?: split(parent, color, out, config);
}

int ncclCommShrink(ncclComm_t parent, int *excluded, int count, ncclComm_t *out, ncclConfig_t *config, int flags) {
    if (check(parent) || count != 1 || config || flags) return ncclInvalidArgument;
    ncclUniqueId id = {{0}};
    snprintf(id.bytes, sizeof id.bytes, "%.100s.without-%d.%d", parent->id.bytes, *excluded, parent->shrinks[*excluded]++);
    return init(out, parent->nranks - 1, id, parent->rank - (parent->rank > *excluded), parent->device, &(ncclConfig_t){.blocking = parent->blocking});
}

int ncclCommDestroy(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    if (check(comm)) return ncclInvalidArgument;
    await_graphs(comm);
    /* Under the same variable, a rank then waits for its peers to close their connections. */
    comm->shared->destroys[comm->rank] = 1;
    for (int rank = 0; rank < comm->nranks && getenv("STANDIN_STRICT_TEARDOWN"); rank++) WAIT_UNTIL(comm->shared->destroys[rank]);
    pthread_mutex_lock(&pool_lock);
    comm->next_free = pool;
    pool = comm;
    pthread_mutex_unlock(&pool_lock);
    return ncclSuccess;
}

int ncclCommFinalize(ncclComm_t comm) { return check(comm) ?: submit((struct operation){.kind = FINALIZE, .comm = comm}); }

static int rendezvous(ncclComm_t comm) { return check(comm) ?: submit((struct operation){.kind = RENDEZVOUS, .comm = comm}); }

int ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size, void **window, int flags) {
    return buffer && size == 64 && flags == 1 ? (*window = buffer, rendezvous(comm)) : ncclInvalidArgument;
}

int ncclCommSuspend(ncclComm_t comm, int flags) { return flags == 1 ? rendezvous(comm) : ncclInvalidArgument; }
int ncclCommResume(ncclComm_t comm) { return rendezvous(comm); }

int ncclCommAbort(ncclComm_t comm) {
    if (comm) comm->aborted = 1;
    return ncclSuccess;
}

int ncclCommCount(ncclComm_t comm, int *count) { return check(comm) ?: (*count = comm->nranks, ncclSuccess); }
int ncclCommUserRank(ncclComm_t comm, int *rank) { return check(comm) ?: (*rank = comm->rank, ncclSuccess); }
int ncclCommCuDevice(ncclComm_t comm, int *device) { return check(comm) ?: (*device = comm->device, ncclSuccess); }

/* NCCL frees memory here without a lock, so two polls of a non-blocking communicator at once are
 * fatal. So is a communicator of another copy of NCCL. */
int ncclCommGetAsyncError(ncclComm_t comm, int *state) {
    if (!comm) return ncclInvalidArgument;
    if (strcmp(comm->copy, COPY) || (comm->polling++ && !comm->blocking)) abort();
    if (!comm->blocking) usleep(200);
    *state = comm->busy ? ncclInProgress : ncclSuccess;
    if (*state == ncclSuccess && !comm->blocking) advance_to(comm->launched);
    if (*state == ncclSuccess && getenv("STANDIN_ASYNC_ERROR")) *state = atoi(getenv("STANDIN_ASYNC_ERROR"));
    comm->polling--;
    return ncclSuccess;
}

/* With one rank, or no elements, a collective launches no kernel. */
static int enqueue(enum kind kind, const char *function, CUfunction kernel, size_t count, int type, int peer, TAIL) {
    /* A refused call makes its whole group fail. */
    if (check(comm) || peer < 0 || peer >= comm->nranks) return group_error = depth ? ncclInvalidArgument : 0, ncclInvalidArgument;
    if (!comm->was_captured && getenv("STANDIN_STRICT_TEARDOWN")) driver.is_capturing(stream, &comm->was_captured);
    if (comm->has_stream && comm->stream != stream) comm->shared->unordered = 1;
    comm->has_stream = 1, comm->stream = stream;
    if (kind == ONE_SIDED || (kind == COLLECTIVE && (!count || comm->nranks == 1))) kernel = NULL;
    return submit((struct operation){kind, kernel, comm, NULL, stream, peer, function, count, 0, type});
}

#define TRACE(format, ...) if (driver.trace) driver.trace("call %s " format, __func__, __VA_ARGS__)
#define ENQUEUE(kind, name, count, type, peer)                                                                         \
    static const struct kernel kernel = {"ncclDevKernel_" #name "_" COPY, run, 0};                                     \
    return enqueue(kind, #name, &kernel, count, type, peer, comm, stream)
#define UNPACK(...) __VA_ARGS__
#define COLLECTIVE(name, middle, op, root)                                                                             \
    int nccl##name(BUFFERS, UNPACK middle TAIL) {                                                                      \
        TRACE("%p %p %zu %d %d %d", send, recv, count, type, op, root);                                                \
        ENQUEUE(COLLECTIVE, name, count, type, root);                                                                  \
    }                                                                                                                  \
    int nccl##name##Config(BUFFERS, UNPACK middle TAIL, const void *config) {                                          \
        TRACE("%p %p %zu %d %d %d %p", send, recv, count, type, op, root, config);                                     \
        ENQUEUE(COLLECTIVE, name, count, type, root);                                                                  \
    }

COLLECTIVE(AllReduce, (int op, ), op, 0)
COLLECTIVE(ReduceScatter, (int op, ), op, 0)
COLLECTIVE(Reduce, (int op, int root, ), op, root)
COLLECTIVE(AllGather, (), 0, 0)
COLLECTIVE(AlltoAll, (), 0, 0)
COLLECTIVE(Broadcast, (int root, ), 0, root)
COLLECTIVE(Gather, (int root, ), 0, root)
COLLECTIVE(Scatter, (int root, ), 0, root)

int ncclBcast(void *buffer, size_t count, int type, int root, TAIL) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

/* Up to 2.23, NCCL wraps these two in a public group. */
static int transfer(enum kind kind, size_t count, int peer, TAIL) {
    static const struct kernel kernel = {"ncclDevKernel_SendRecv_" COPY, run, 0};
    ncclGroupStart();
    int result = enqueue(kind, NULL, &kernel, count, 0, peer, comm, stream), ended = ncclGroupEnd();
    return result ?: ended;
}

int ncclSend(const void *buffer, size_t count, int type, int peer, TAIL) {
    TRACE("%p %zu %d %d", buffer, count, type, peer);
    return transfer(SEND, count, peer, comm, stream);
}

int ncclRecv(void *buffer, size_t count, int type, int peer, TAIL) {
    TRACE("%p %zu %d %d", buffer, count, type, peer);
    return transfer(RECV, count, peer, comm, stream);
}

int ncclPutSignal(const void *buffer, size_t count, int type, int peer, void *window, size_t offset, int signal,
                  int context, unsigned flags, TAIL) {
    TRACE("%p %zu %d %d %p %zu %d %d %u", buffer, count, type, peer, window, offset, signal, context, flags);
    return enqueue(ONE_SIDED, NULL, NULL, count, 0, peer, comm, stream);
}

int ncclSignal(int peer, int signal, int context, unsigned flags, TAIL) {
    TRACE("%d %d %d %u", peer, signal, context, flags);
    return enqueue(ONE_SIDED, NULL, NULL, 0, 0, peer, comm, stream);
}

int ncclWaitSignal(int count, void *descriptors, TAIL) {
    TRACE("%d %p", count, descriptors);
    return enqueue(ONE_SIDED, NULL, NULL, 0, 0, 0, comm, stream);
}
