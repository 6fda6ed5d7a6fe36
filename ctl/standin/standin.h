/* What the stand-in driver, NCCL and job share. They run on the CPU, and imitate only the habits
 * that the hooks depend on. They are no evidence of how a GPU or a profiler behaves. */
#ifndef STANDIN_H
#define STANDIN_H

#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

enum { MAX_DEVICES = 8, MAX_RANKS = 16, MAX_COMMS = 300 };

typedef struct context *CUcontext;
typedef struct stream *CUstream;
typedef struct graph *CUgraph;
typedef struct node *CUgraphNode;
typedef struct event *CUevent;

/* A kernel is a C function, which a stream's thread runs on the launch's first parameter. */
typedef const struct kernel {
    const char *name;
    void (*body)(void *);
    int in_library; /* It stands for a CUkernel. */
} *CUfunction;

typedef struct {
    unsigned grid[3], block[3], shared;
    CUstream stream;
    void *attributes;
    unsigned attribute_count;
} CUlaunchConfig;

enum { PROGRAMMATIC = 6, DEVICE_UPDATABLE = 13 };
typedef struct { int id, padding, value[16]; } CUlaunchAttribute;

typedef struct {
    CUfunction kernel;
    unsigned grid[3], block[3], shared;
    void **parameters, **extra, *library_kernel, *context;
} CUDA_KERNEL_NODE_PARAMS;

struct edge_data { unsigned char from_port, to_port, type, reserved[5]; };

/* The flags of an event that may take part in a capture, and the flag that makes its record or wait a node there. */
enum { CAPTURABLE = 3, EXTERNAL = 1 };

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status);
int cuDevicePrimaryCtxRetain(CUcontext *context, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuDevicePrimaryCtxReset_v2(int device);
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active);
int cuCtxDestroy_v2(CUcontext context);
int cuCtxSetCurrent(CUcontext context);
int cuCtxGetCurrent(CUcontext *context);
int cuCtxSynchronize(void);
int cuCtxGetDevice(int *device);
int cuDeviceGetUuid_v2(unsigned char *uuid, int device);
int cuStreamCreate(CUstream *stream, unsigned flags);
int cuStreamDestroy_v2(CUstream stream);
int cuStreamBeginCapture_v2(CUstream stream, int mode);
int cuStreamBeginRecaptureToGraph(CUstream stream, int mode, CUgraph graph, void *callback, void *data);
int cuStreamEndCapture(CUstream stream, CUgraph *graph);
int cuGraphInstantiateWithFlags(CUgraph *executable, CUgraph graph, unsigned long long flags);
int cuGraphExecUpdate_v2(CUgraph executable, CUgraph graph, void *result);
int cuGraphCreate(CUgraph *graph, unsigned flags);
int cuGraphClone(CUgraph *clone, CUgraph graph);
int cuGraphAddChildGraphNode(void *node, CUgraph graph, void *after, size_t count, CUgraph child);
int cuGraphDestroy(CUgraph graph);
int cuGraphLaunch(CUgraph executable, CUstream stream);
int cuGraphExecDestroy(CUgraph executable);
int cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count);
int cuGraphDestroyNode(CUgraphNode node);
int cuGraphAddKernelNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                            const CUDA_KERNEL_NODE_PARAMS *parameters);
int cuGraphKernelNodeSetParams_v2(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *parameters);
int cuGraphExecKernelNodeSetParams_v2(CUgraph executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *parameters);
int cuGraphNodeSetEnabled(CUgraph executable, CUgraphNode node, unsigned is_enabled);
int cuEventCreate(CUevent *event, unsigned flags);
int cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags);
int cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags);
int cuMemAllocAsync(uintptr_t *address, size_t bytes, CUstream stream);
int cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **parameters, void **extra);
int cuLibraryGetKernel(CUfunction *kernel, void *library, const char *name);
int cuMemsetD8Async(uintptr_t address, unsigned char value, size_t count, CUstream stream);
int cuProfilerStart(void);
int cuProfilerStop(void);
int cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, CUstream stream, void **parameters, void **extra);

/* Appends a line to the file $STANDIN_TRACE, behind $STANDIN_PROCESS. */
void standin_trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* For the stand-in CUPTI: what a profiler's start or stop does, the current context's launches so far, and
 * how often that context has been destroyed. */
int standin_mark(const char *what);
long standin_launches(void);
long standin_lifetime(void);
/* Adds `more` to the bytes that the current context has sent over a link, and received too. Returns their sum. */
enum link { NVLINK, PCIE, LINKS };
long standin_link_bytes(enum link link, long more);

/* How many graphs and executable graphs have been made and not destroyed. */
int standin_live_graphs(void);

/* Makes cuFuncGetParamInfo answer for this kernel, and for no other. A 0 ends the `sizes` of its arguments. */
void standin_describe_arguments(CUfunction kernel, const size_t *sizes);

/* While the stand-in CUPTI has set this, it is told of each kernel that was launched meanwhile, once it has run. */
struct standin_activity {
    const char *name;
    uint64_t start, end, node;
    unsigned correlation, device, stream;
};
extern void (*_Atomic standin_tracer)(const struct standin_activity *);
/* This reads the clock that events and activity records go by, in nanoseconds. */
uint64_t standin_now(void);
/* While the stand-in CUPTI has set this, it is told when a launch, a memset or cuCtxGetCurrent begins and returns. */
extern void (*_Atomic standin_api_observer)(const char *function, int is_exit);
/* Whether any stream has a kernel that does something, and has not ended. */
int standin_has_kernels(void);

/* A test program may define this, to pause a thread inside a stand-in function, or to make the function fail.
 * It gets the function's name, and a result other than 0 is returned in place of running the function. */
int standin_intercept(const char *function) __attribute__((weak));
#define INTERCEPT(function)                                                                                            \
    do {                                                                                                               \
        int intercepted = standin_intercept ? standin_intercept(function) : 0;                                         \
        if (intercepted) return intercepted;                                                                           \
    } while (0)

typedef struct comm *ncclComm_t;
typedef struct { char bytes[128]; } ncclUniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking, others[5], split_share, traffic_class; const char *name; } ncclConfig_t;
enum { ncclSuccess = 0, ncclInvalidArgument = 4, ncclInvalidUsage = 5, ncclInProgress = 7 };
enum { ncclUint8 = 1, ncclFloat32 = 7 };

int ncclGetUniqueId(ncclUniqueId *id);
int ncclCommInitRank(ncclComm_t *out, int nranks, ncclUniqueId id, int rank);
int ncclCommInitRankConfig(ncclComm_t *out, int nranks, ncclUniqueId id, int rank, ncclConfig_t *config);
int ncclCommInitRankScalable(ncclComm_t *out, int nranks, int rank, int count, ncclUniqueId *ids, ncclConfig_t *config);
int ncclCommInitAll(ncclComm_t *out, int count, const int *devices);
int ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *out, ncclConfig_t *config);
int ncclCommShrink(ncclComm_t parent, int *excluded, int count, ncclComm_t *out, ncclConfig_t *config, int flags);
int ncclCommGrow(ncclComm_t parent, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *out, ncclConfig_t *config);
int ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size, void **window, int flags);
int ncclCommSuspend(ncclComm_t comm, int flags);
int ncclCommResume(ncclComm_t comm);
int ncclCommFinalize(ncclComm_t comm);
int ncclCommDestroy(ncclComm_t comm);
int ncclCommAbort(ncclComm_t comm);
int ncclCommGetAsyncError(ncclComm_t comm, int *state);
int ncclGroupStart(void);
int ncclGroupEnd(void);
int ncclGroupSimulateEnd(void *info);

#define TAIL ncclComm_t comm, CUstream stream
#define BUFFERS const void *send, void *recv, size_t count, int type
int ncclAllReduce(BUFFERS, int op, TAIL);
int ncclReduceScatter(BUFFERS, int op, TAIL);
int ncclReduce(BUFFERS, int op, int root, TAIL);
int ncclAllGather(BUFFERS, TAIL);
int ncclAlltoAll(BUFFERS, TAIL);
int ncclBroadcast(BUFFERS, int root, TAIL);
int ncclGather(BUFFERS, int root, TAIL);
int ncclScatter(BUFFERS, int root, TAIL);
int ncclAllReduceConfig(BUFFERS, int op, TAIL, const void *config);
int ncclReduceScatterConfig(BUFFERS, int op, TAIL, const void *config);
int ncclReduceConfig(BUFFERS, int op, int root, TAIL, const void *config);
int ncclAllGatherConfig(BUFFERS, TAIL, const void *config);
int ncclAlltoAllConfig(BUFFERS, TAIL, const void *config);
int ncclBroadcastConfig(BUFFERS, int root, TAIL, const void *config);
int ncclGatherConfig(BUFFERS, int root, TAIL, const void *config);
int ncclScatterConfig(BUFFERS, int root, TAIL, const void *config);
int ncclBcast(void *buffer, size_t count, int type, int root, TAIL);
int ncclSend(const void *buffer, size_t count, int type, int peer, TAIL);
int ncclRecv(void *buffer, size_t count, int type, int peer, TAIL);
int ncclPutSignal(const void *buffer, size_t count, int type, int peer, void *window, size_t offset, int signal,
                  int context, unsigned flags, TAIL);
int ncclSignal(int peer, int signal, int context, unsigned flags, TAIL);
int ncclWaitSignal(int count, void *descriptors, TAIL);

#endif
