/* The stand-in job: a launcher, and ranks that follow a script given as arguments.
 *
 *   job [-n PROCESSES] [-g GPUS_EACH] [-t] [-s] [-e] [-b] [-m NAME] STEP...
 *
 *   -t  a thread for each GPU; otherwise one thread drives them all, with each call in a group
 *   -s  the ranks of a process share one GPU
 *   -e  set no RANK, LOCAL_RANK or WORLD_SIZE
 *   -b  non-blocking communicators, with a watchdog thread that polls them as PyTorch's does
 *   -m  be one of the PROCESSES that torchrun, mpirun or srun has started, which meet under NAME
 *
 * A step is [RANK/][~]NAME[:A[:B]][*TIMES]. `RANK/` keeps it to one rank, and `~` runs it on a new
 * thread that has no context. Operations take a count as A, and a root or peer as B. The script
 * starts after an `init`, unless its first step is `bare`.
 *
 * `custom:COUNT[:SIZE]` is an all-reduce that is not NCCL's: vLLM's kernel, which waits for the other ranks in its
 * set of SIZE neighbours, or for all. After `customname:NAME` that kernel has another name.
 *
 * `refused` is a call that NCCL must refuse, and `)fails` ends a group that held one. `begininit` begins to make a
 * communicator without blocking, and does not wait for it.
 *
 * `push:LABEL` and `pop` open and close an NVTX range.
 *
 * Between `capture` and `endcapture`, `follow:N` makes the present stream wait for stream N, which forks or joins the
 * graph. `early:NAME` is a kernel with programmatic dependent launch. `dropgraph` destroys the executable graph, and fails
 * if any other graph is left in the process.
 *
 * These steps keep a job in order on a busy machine, and take no time on the virtual clock:
 *
 *   meet           waits for all ranks, without NCCL; a job with -m has neither this nor `finish`
 *   yield          waits for a round of the library's background thread, if the virtual clock is on
 *   await:FILE     waits until the file exists
 *   awaitrun:FILE  does the same for a file in the run directory
 *   finish:FILE    meets, and if the file exists, all ranks go on at the script's last step */
#include "standin.h"
#include "custom_allreduce.h"
#include "nvtx_client.h"
#include "virtual_clock.h"

#include "../../include/rangeshim.h"

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_INITS = 16, STREAMS = 128, NULL_STREAM = 3 };

struct rank {
    int number, device, comm, made, inits, stream, shares_splits;
    CUcontext context;
    ncclComm_t comms[MAX_COMMS];
    CUstream streams[STREAMS];
    CUgraph graph;
    const char *step, *comm_name, *custom_name;
};

static int processes = 2, gpus = 1, threaded, sharing, anonymous, nonblocking, world;
static char **script, *meeting;
static ncclUniqueId ids[MAX_INITS];
static struct rank ranks[MAX_DEVICES];
static pthread_mutex_t poll_lock = PTHREAD_MUTEX_INITIALIZER;

/* All processes share this. Each thread that follows the script has a place at the barrier. */
static struct common { pthread_barrier_t barrier; int has_found_file; struct signals signals; } *common;

#define IS(word) (!strcmp(name, word))
#define UNKNOWN (-1)

static void fail(const char *step, int result) {
    fprintf(stderr, result == UNKNOWN ? "job: unknown step %s\n" : "job: %s gave %d\n", step, result);
    _exit(1);
}

static int poll_once(ncclComm_t comm) {
    int state = 0;
    pthread_mutex_lock(&poll_lock);
    if (comm) ncclCommGetAsyncError(comm, &state);
    pthread_mutex_unlock(&poll_lock);
    return state;
}

static void *watchdog(void *unused) {
    for (;; usleep(100)) poll_once(ranks[0].comms[0]);
    return unused;
}

static void settle(int result, const char *step) {
    if (result != ncclSuccess && result != ncclInProgress) fail(step, result);
    for (int gpu = 0; result == ncclInProgress && gpu < gpus; gpu++)
        for (int comm = 0; comm < ranks[gpu].made; comm++)
            while (poll_once(ranks[gpu].comms[comm]) == ncclInProgress) usleep(100);
}

/* The pointers are never followed; they are there to be seen in the trace. */
static int operation(const char *name, size_t count, int peer, TAIL) {
    void *in = (void *)0x1000, *out = (void *)0x2000, *config = (void *)0x3000;
#define BOTH(word, function, ...)                                                                                      \
    if IS(word) return function(in, out, count, ncclFloat32, ##__VA_ARGS__, comm, stream);                             \
    if IS(word "config") return function##Config(in, out, count, ncclFloat32, ##__VA_ARGS__, comm, stream, config)
    BOTH("allreduce", ncclAllReduce, 4);
    BOTH("reducescatter", ncclReduceScatter, 4);
    BOTH("reduce", ncclReduce, 4, peer);
    BOTH("allgather", ncclAllGather);
    BOTH("alltoall", ncclAlltoAll);
    BOTH("broadcast", ncclBroadcast, peer);
    BOTH("gather", ncclGather, peer);
    BOTH("scatter", ncclScatter, peer);
    if IS("allreducebytes") return ncclAllReduce(in, out, count, ncclUint8, 4, comm, stream);
    if IS("bcast") return ncclBcast(in, count, ncclFloat32, peer, comm, stream);
    if IS("send") return ncclSend(in, count, ncclFloat32, peer, comm, stream);
    if IS("recv") return ncclRecv(out, count, ncclFloat32, peer, comm, stream);
    if IS("putsignal") return ncclPutSignal(in, count, ncclFloat32, peer, out, 11, 12, 13, 14, comm, stream);
    if IS("signal") return ncclSignal(peer, 12, 13, 14, comm, stream);
    if IS("waitsignal") return ncclWaitSignal(1, config, comm, stream);
    for (size_t each = 1; IS("growing") && each < count; each++) ncclAllReduce(in, out, each, ncclFloat32, 4, comm, stream);
    if IS("growing") return ncclAllReduce(in, out, count, ncclFloat32, 4, comm, stream);
    for (size_t each = 0; IS("paced") && each < count; each++) /* Like the steps of a training loop. */
        ncclAllReduce(in, out, 1, ncclFloat32, 4, comm, stream), cuCtxSynchronize(), spend(10000);
    if IS("paced") return 0;
    if IS("refused") return ncclReduce(in, out, count, ncclFloat32, 0, 99, comm, stream) != ncclInvalidArgument;
    return UNKNOWN;
}

/* Each new communicator takes the next number, for `use:N`, and the name of the latest `named:NAME`. After
 * `splitshare:1`, one that is made with a configuration has `splitShare` set. */
static int communicator(struct rank *me, const char *name, const char *text, int a, int b) {
    ncclConfig_t config = {sizeof config, 0xcafebeef, 22700, !nonblocking, {0}, me->shares_splits, 0, me->comm_name};
    ncclComm_t *out = &me->comms[me->made], *used = &me->comms[me->comm], comm = *used;
    ncclUniqueId *id = &ids[me->inits];
    int leaves = me->number == a;
    if IS("named") return me->comm_name = *text ? strdup(text) : NULL, 0;
    if IS("splitshare") return me->shares_splits = a, 0;
    if IS("use") return me->comm = a, 0;
    if IS("destroyearly") return *used = NULL, ncclCommDestroy(comm);
    if IS("destroy") return cuCtxSynchronize(), *used = NULL, ncclCommDestroy(comm);
    if IS("finalize") return ncclCommFinalize(comm);
    if IS("window") return ncclCommWindowRegister(comm, me, 64, &(void *){NULL}, 1);
    if IS("suspend") return ncclCommSuspend(comm, 1);
    if IS("resume") return ncclCommResume(comm);
    if IS("abort") return *used = NULL, ncclCommAbort(comm);
    me->made++;
    if IS("split") return ncclCommSplit(comm, me->number % a, 0, out, me->comm_name ? &config : NULL);
    if IS("cut") /* Groups of B ranks that are A apart. */
        return ncclCommSplit(comm, me->number - me->number / a % b * a, 0, out, NULL);
    if IS("without") return ncclCommSplit(comm, leaves ? -1 : 0, 0, out, NULL);
    if IS("shrink") return leaves ? 0 : ncclCommShrink(comm, &a, 1, out, NULL, 0);
    me->inits++;
    if (IS("init") && nonblocking) return ncclCommInitRankConfig(out, world, *id, me->number, &config);
    if IS("begininit") return config.blocking = 0, ncclCommInitRankConfig(out, world, *id, me->number, &config) != ncclInProgress;
    if IS("init") return ncclCommInitRank(out, world, *id, me->number);
    if IS("initconfig") return ncclCommInitRankConfig(out, world, *id, me->number, &config);
    if IS("initscalable") return ncclCommInitRankScalable(out, world, me->number, 1, id, &config);
    if IS("grow") return ncclCommGrow(comm, world, id, comm ? -1 : me->number, out, NULL);
    ncclUniqueId own;
    if IS("alone") return ncclGetUniqueId(&own), ncclCommInitRank(out, 1, own, 0);
    me->made--, me->inits--;
    return UNKNOWN;
}

/* Makes the rank's context current, with new streams. Those past the null stream are made at their first use. */
static int set_up_gpu(struct rank *me) {
    int result = cuDevicePrimaryCtxRetain(&me->context, me->device) ?: cuCtxSetCurrent(me->context);
    memset(me->streams, 0, sizeof me->streams);
    for (int stream = 0; stream < NULL_STREAM; stream++) result = result ?: cuStreamCreate(&me->streams[stream], 0);
    return result;
}

static int use_stream(struct rank *me, int number) {
    me->stream = number % STREAMS;
    return me->stream > NULL_STREAM && !me->streams[me->stream] ? cuStreamCreate(&me->streams[me->stream], 0) : 0;
}

static int release_every_reference(int device) {
    int active, result = 0;
    while (!result && !cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &active) && active)
        result = cuDevicePrimaryCtxRelease_v2(device);
    return result;
}

static void stay_busy(void *milliseconds) { spend(1000 * (intptr_t)milliseconds); }

static int follow_stream(CUstream stream, CUstream leader) {
    CUevent event;
    return cuEventCreate(&event, CAPTURABLE) ?: cuEventRecordWithFlags(event, leader, 0) ?: cuStreamWaitEvent(stream, event, 0);
}

static int launch_with(int attribute_id, const char *name, CUstream stream) {
    CUfunction kernel;
    CUlaunchConfig config = {{1, 2, 3}, {4, 5, 6}, 7, stream, &(CUlaunchAttribute){.id = attribute_id, .value = {1}}, 1};
    return cuLibraryGetKernel(&kernel, NULL, name) ?: cuLaunchKernelEx(&config, kernel, NULL, NULL);
}

static int gpu_step(struct rank *me, const char *name, const char *text) {
    CUstream stream = me->streams[me->stream];
    CUgraph graph, parent;
    CUcontext other, current;
    if IS("stream") return use_stream(me, atoi(text));
    if IS("renew") return cuStreamDestroy_v2(stream) ?: cuStreamCreate(&me->streams[me->stream], 0);
    if IS("device") return cuDevicePrimaryCtxRetain(&other, atoi(text)) ?: cuCtxSetCurrent(other);
    if IS("expectdevice") return cuCtxGetCurrent(&current) ?: cuDevicePrimaryCtxRetain(&other, atoi(text)) ?: current != other;
    /* Three ways to lose the context and start again, and a release that leaves it alive. */
    if IS("reset") return cuCtxSynchronize() ?: cuDevicePrimaryCtxReset_v2(me->device) ?: set_up_gpu(me);
    if IS("destroycontext") return cuCtxSynchronize() ?: cuCtxDestroy_v2(me->context) ?: set_up_gpu(me);
    if IS("releaseall") return cuCtxSynchronize() ?: release_every_reference(me->device) ?: set_up_gpu(me);
    if IS("borrow") return cuDevicePrimaryCtxRetain(&other, me->device) ?: cuDevicePrimaryCtxRelease_v2(me->device);
    if IS("sync") return cuCtxSynchronize();
    if IS("start") return cuProfilerStart();
    if IS("stop") return cuProfilerStop();
    if IS("capture") return cuStreamBeginCapture_v2(stream, 0);
    if IS("recapture") return cuStreamEndCapture(stream, &graph) ?: cuStreamBeginRecaptureToGraph(stream, 0, graph, NULL, NULL);
    if IS("endcapture") return cuStreamEndCapture(stream, &graph) ?: cuGraphInstantiateWithFlags(&me->graph, graph, 0) ?: cuGraphDestroy(graph);
    if IS("endupdate") return cuStreamEndCapture(stream, &graph) ?: cuGraphExecUpdate_v2(me->graph, graph, NULL) ?: cuGraphDestroy(graph);
    if IS("endnested") /* As a child of another graph, which is then cloned. */
        return cuStreamEndCapture(stream, &graph) ?: cuGraphCreate(&parent, 0) ?: cuGraphAddChildGraphNode(NULL, parent, NULL, 0, graph)
            ?: cuGraphClone(&graph, parent) ?: cuGraphInstantiateWithFlags(&me->graph, graph, 0);
    if IS("follow") return follow_stream(stream, me->streams[atoi(text) % STREAMS]);
    if IS("early") return launch_with(PROGRAMMATIC, text, stream);
    if IS("updatable") return launch_with(DEVICE_UPDATABLE, text, stream);
    if IS("allocate") return cuMemAllocAsync(&(uintptr_t){0}, 1, stream);
    if IS("dropgraph") return cuGraphExecDestroy(me->graph) ?: standin_live_graphs();
    static const struct kernel busy = {"busy", stay_busy, 0};
    if IS("busy") return cuLaunchKernel(&busy, 1, 2, 3, 4, 5, 6, 7, stream, (void *[]){(void *)atol(text)}, NULL);
    if IS("customname") return me->custom_name = strdup(text), 0;
    if (IS("custom") && common) {
        int count = 4, size = world;
        sscanf(text, "%d:%d", &count, &size);
        return custom_allreduce(&common->signals, me->custom_name, me->number, size, count, stream);
    }
    if IS("replay") return cuGraphLaunch(me->graph, stream);
    if (!IS("kernel") && !IS("wide")) return UNKNOWN;
    CUfunction kernel;
    return cuLibraryGetKernel(&kernel, NULL, text) ?: cuLaunchKernel(kernel, IS("wide") ? 9 : 1, 2, 3, 4, 5, 6, 7, stream, NULL, NULL);
}

/* A thread that drives several ranks waits only once, for the first of them. */
static int meet(struct rank *me) {
    if (!common) return UNKNOWN;
    if (threaded || me == ranks) pthread_barrier_wait(&common->barrier);
    return 0;
}

/* One thread looks for the file, so that all get the same answer even if it is being made just now. */
static int all_find(const char *file) {
    if (pthread_barrier_wait(&common->barrier) == PTHREAD_BARRIER_SERIAL_THREAD) common->has_found_file = !access(file, F_OK);
    pthread_barrier_wait(&common->barrier);
    return common->has_found_file;
}

static int await_file(const char *file) {
    while (access(file, F_OK)) usleep(1000);
    return 0;
}

static int await_file_of_run(const char *file) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("RANGESHIM_DIR") ?: ".", file);
    return await_file(path);
}

static int process_step(struct rank *me, const char *name, const char *text) {
    if IS("(") return ncclGroupStart();
    if IS(")") return ncclGroupEnd();
    if IS(")fails") return ncclGroupEnd() != ncclInvalidArgument;
    if IS("simulate") return ncclGroupSimulateEnd(NULL);
    if IS("bare") return 0;
    if IS("arm") return rangeshim_arm(text);
    if IS("push") return nvtx_call(NVTX_PUSH, text), 0;
    if IS("pop") return nvtx_call(NVTX_POP, NULL), 0;
    if IS("sleep") return spend(1000 * atoi(text));
    if IS("meet") return meet(me);
    if IS("yield") { if (standin_yield) standin_yield(); return 0; }
    if IS("say") return printf("%s\n", text), fflush(stdout);
    if IS("getenv") return printf("%s\n", getenv(text) ?: "unset"), fflush(stdout);
    if IS("setenv") return putenv(strdup(text));
    if IS("private") return prctl(PR_SET_DUMPABLE, 0);
    if IS("await") return await_file(text);
    if IS("awaitrun") return await_file_of_run(text);
    if IS("exit") exit(atoi(text));
    if IS("kill") cuCtxSynchronize(), raise(SIGKILL);
    if (!IS("fork")) return UNKNOWN;
    /* Like a data loader's worker, except that it also makes the mistake of using NCCL. */
    int status;
    if (!fork()) ncclGroupStart(), operation("allreduce", 1, 0, me->comms[0], NULL), ncclGroupSimulateEnd(NULL), exit(0);
    return wait(&status), status;
}

static void *perform(void *argument) {
    struct rank *me = argument;
    char name[32] = "", text[256] = "";
    long a = 1, b = 0;
    sscanf(me->step, "%31[^:*]:%255[^*]", name, text);
    sscanf(text, "%ld:%ld", &a, &b);
    /* NCCL polls inside its calls too, so PyTorch keeps its watchdog out of those. */
    if (nonblocking) pthread_mutex_lock(&poll_lock);
    int result = operation(name, a, b, me->comms[me->comm], me->streams[me->stream]);
    if (result == UNKNOWN) result = communicator(me, name, text, a, b);
    if (nonblocking) pthread_mutex_unlock(&poll_lock);
    if (result == UNKNOWN) result = gpu_step(me, name, text);
    if (result == UNKNOWN) result = process_step(me, name, text);
    settle(result, me->step);
    return NULL;
}

/* A worker is a thread that starts at its parent's virtual time, and hands its own back when it is joined. */
struct worker {
    void *(*work)(void *);
    struct rank *rank;
    uint64_t time;
    pthread_t thread;
};

static void *run_worker(void *argument) {
    struct worker *worker = argument;
    start_thread_at(worker->time);
    worker->work(worker->rank);
    worker->time = thread_time();
    return NULL;
}

static void start_worker(struct worker *worker, void *(*work)(void *), struct rank *rank) {
    *worker = (struct worker){.work = work, .rank = rank, .time = thread_time()};
    pthread_create(&worker->thread, NULL, run_worker, worker);
}

static void join_worker(struct worker *worker) {
    pthread_join(worker->thread, NULL);
    advance_to(worker->time);
}

/* Does one step for `count` ranks on this thread. */
static void take(struct rank *first, int count, const char *step) {
    const char *star = strrchr(step, '*'), *slash = strchr(step, '/');
    int only = slash && step[0] >= '0' && step[0] <= '9' ? atoi(step) : -1;
    if (only >= 0) step = slash + 1;
    for (int times = star ? atoi(star + 1) : 1; times--;) {
        if (count > 1) ncclGroupStart();
        for (struct rank *me = first; me < first + count; me++) {
            struct worker worker;
            if (only >= 0 && only != me->number) continue;
            if (count > 1) cuCtxSetCurrent(me->context);
            me->step = step + (*step == '~');
            if (*step == '~') start_worker(&worker, perform, me), join_worker(&worker);
            else perform(me);
        }
        if (count > 1) settle(ncclGroupEnd(), step);
    }
}

static void *follow(void *argument) {
    struct rank *first = argument;
    int count = threaded ? 1 : gpus;
    cuCtxSetCurrent(first->context);
    if (*script && !strcmp(*script, "initall")) {
        ncclComm_t comms[MAX_DEVICES];
        settle(ncclCommInitAll(comms, gpus, sharing ? (int[MAX_DEVICES]){0} : NULL), *script);
        for (int gpu = 0; gpu < gpus; gpu++) ranks[gpu].comms[ranks[gpu].made++] = comms[gpu];
    } else if (!*script || strcmp(*script, "bare")) {
        take(first, count, "init");
    }
    int is_finishing = 0;
    for (char **step = script; *step; step++) {
        int is_last = !step[1];
        if (is_finishing && !is_last) continue;
        if (common && !strncmp(*step, "finish:", 7)) is_finishing = all_find(*step + 7);
        else if (strcmp(*step, "initall")) take(first, count, *step);
    }
    cuCtxSetCurrent(first->context);
    take(first, count, "sync");
    return NULL;
}

static void set_number(const char *variable, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(variable, text, 1);
}

static void be_process(int process) {
    struct worker workers[MAX_DEVICES];
    pthread_t poller;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    set_number("STANDIN_PROCESS", process);
    standin_trace("pid %d", getpid());
    if (!anonymous) set_number("RANK", process), set_number("LOCAL_RANK", process), set_number("WORLD_SIZE", processes);
    for (int gpu = 0; gpu < gpus; gpu++) {
        struct rank *me = &ranks[gpu];
        me->number = process * gpus + gpu;
        me->device = (sharing ? process : me->number) % MAX_DEVICES;
        set_up_gpu(me);
    }
    if (nonblocking) pthread_create(&poller, NULL, watchdog, NULL);
    if (!threaded) follow(ranks), exit(0);
    for (int gpu = 0; gpu < gpus; gpu++) start_worker(&workers[gpu], follow, &ranks[gpu]);
    for (int gpu = 0; gpu < gpus; gpu++) join_worker(&workers[gpu]);
    exit(0);
}

/* A communicator that some rank never joined still has its shared memory. */
static void tidy_and_die(int signal_number) {
    for (int id = 0; id < MAX_INITS; id++) shm_unlink(ids[id].bytes);
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

/* The result lies in memory that the processes which are forked later share. */
static struct common *new_common(int threads) {
    struct common *made = mmap(NULL, sizeof *made, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    return made == MAP_FAILED || pthread_barrier_init(&made->barrier, &attributes, threads) ? NULL : made;
}

int main(int count, char **arguments) {
    for (int option; (option = getopt(count, arguments, "+n:g:tsebm:")) != -1;) {
        if (option == '?') return 2;
        if (option == 'n') processes = atoi(optarg);
        if (option == 'm') meeting = optarg;
        if (option == 'g') gpus = atoi(optarg);
        threaded |= option == 't', sharing |= option == 's', anonymous |= option == 'e', nonblocking |= option == 'b';
    }
    script = arguments + optind;
    world = processes * gpus;
    if (processes < 1 || gpus < 1 || gpus > MAX_DEVICES || world > MAX_RANKS) return 2;
    for (int id = 0; id < MAX_INITS; id++) ncclGetUniqueId(&ids[id]), ids[id].bytes[strlen(ids[id].bytes)] = 'a' + id;
    for (int id = 0; meeting && id < MAX_INITS; id++) {
        memset(&ids[id], 0, sizeof ids[id]);
        snprintf(ids[id].bytes, sizeof ids[id].bytes, "/rangeshim-standin-%s-%d", meeting, id);
    }
    if (meeting) anonymous = 1, be_process(atoi(getenv("RANK") ?: getenv("OMPI_COMM_WORLD_RANK") ?: getenv("SLURM_PROCID")));

    pid_t children[MAX_RANKS];
    common = new_common(threaded ? world : processes);
    for (int process = 0; process < processes; process++)
        if (!(children[process] = fork())) be_process(process);
    signal(SIGINT, tidy_and_die);
    /* Like torchrun, end the other ranks when one fails. */
    int failure = 0, status;
    for (pid_t ended; (ended = wait(&status)) > 0;) {
        if (status && !failure) failure = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        for (int process = 0; process < processes; process++) {
            if (children[process] == ended) children[process] = 0;
            if (failure && children[process]) kill(children[process], SIGKILL);
        }
    }
    return failure;
}
