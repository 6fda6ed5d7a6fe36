// Graphs with what PyTorch's lack: programmatic edges, updates, launches on several streams, and nodes that cannot be
// copied. Each case has a kernel of its own name, and prints a number that depends on the order of all its nodes.
#include <chrono>
#include <cstdio>
#include <cstdlib>

#define CHECK(call)                                                                                                    \
    if (cudaError_t error = (call)) fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorName(error)), exit(1)

using Kernel = void (*)(unsigned *, unsigned, long);

// It holds the value for a while, so that an update is lost if two kernels overlap.
__device__ void mix(unsigned *value, unsigned added, long cycles) {
#if __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
    cudaGridDependencySynchronize();
#endif
    unsigned before = *(volatile unsigned *)value;
    for (long start = clock64(); clock64() - start < cycles;) {}
    *value = before * 31 + added;
}

#define KERNEL(name)                                                                                                   \
    __global__ void name(unsigned *value, unsigned added, long cycles) { mix(value, added, cycles); }
KERNEL(other) KERNEL(early) KERNEL(updated) KERNEL(moved) KERNEL(allocating) KERNEL(updatable) KERNEL(among_many)

static unsigned *value;
static cudaStream_t streams[2];

static void launch(Kernel kernel, unsigned added, long cycles = 10000, cudaLaunchAttribute *attribute = nullptr) {
    cudaLaunchConfig_t config = {dim3(1), dim3(1), 0, streams[0], attribute, attribute != nullptr};
    CHECK(cudaLaunchKernelEx(&config, kernel, value, added, cycles));
}

template <typename Work> static cudaGraph_t capture(Work work) {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeGlobal));
    work();
    CHECK(cudaStreamEndCapture(streams[0], &graph));
    return graph;
}

static cudaGraphExec_t instantiate(cudaGraph_t graph, unsigned long long flags = 0) {
    cudaGraphExec_t executable;
    CHECK(cudaGraphInstantiate(&executable, graph, flags));
    return executable;
}

static cudaGraphNode_t latest_node() {
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t *nodes;
#if CUDART_VERSION >= 13000
    CHECK(cudaStreamGetCaptureInfo(streams[0], &status, nullptr, nullptr, &nodes, nullptr));
#else
    CHECK(cudaStreamGetCaptureInfo(streams[0], &status, nullptr, nullptr, &nodes));
#endif
    return nodes[0];
}

static void replay(cudaGraphExec_t executable, int stream = 0) { CHECK(cudaGraphLaunch(executable, streams[stream])); }

static void finish(const char *name, cudaGraphExec_t executable) {
    unsigned result;
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpy(&result, value, sizeof result, cudaMemcpyDeviceToHost));
    printf("loss %s %u\n", name, result);
}

static void programmatic_edges() {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaGraph_t graph = capture([&] {
        for (unsigned at = 0; at < 7; at++) launch(at == 3 ? early : other, at, 100000, &attribute);
    });
    cudaGraphExec_t executable = instantiate(graph, cudaGraphInstantiateFlagUseNodePriority);
    CHECK(cudaGraphDestroy(graph));
    for (int times = 0; times < 3; times++) replay(executable);
    finish("early", executable);
}

static void updates() {
    cudaGraphNode_t fill, first, middle;
    auto work = [&](unsigned added) {
        CHECK(cudaMemsetAsync(value, added, 1, streams[0]));
        fill = latest_node();
        launch(other, added), first = latest_node();
        launch(updated, added + 1), middle = latest_node();
        launch(other, added + 2);
    };
    cudaGraphExec_t executable = instantiate(capture([&] { work(1); }));
    replay(executable);

    unsigned added = 77;
    long cycles = 0;
    void *arguments[] = {&value, &added, &cycles};
    cudaKernelNodeParams kernel = {(void *)updated, dim3(1), dim3(1), 0, arguments, nullptr};
    CHECK(cudaGraphExecKernelNodeSetParams(executable, middle, &kernel));
    replay(executable);

    cudaMemsetParams memset;
    CHECK(cudaGraphMemsetNodeGetParams(fill, &memset));
    memset.value = 99;
    CHECK(cudaGraphExecMemsetNodeSetParams(executable, fill, &memset));
    replay(executable);

    CHECK(cudaGraphNodeSetEnabled(executable, first, 0));
    replay(executable);
    CHECK(cudaGraphNodeSetEnabled(executable, first, 1));

    cudaGraphExecUpdateResultInfo outcome;
    CHECK(cudaGraphExecUpdate(executable, capture([&] { work(5); }), &outcome));
    replay(executable);
    finish("updated", executable);
}

static void several_streams() {
    const long about_20_ms = 40000000;
    cudaGraphExec_t executable = instantiate(capture([&] {
        launch(other, 1, about_20_ms), launch(moved, 2), launch(other, 3, about_20_ms);
    }));
    for (int times = 0; times < 7; times++) replay(executable, times % 2);
    finish("moved", executable);
}

static void memory_nodes() {
    cudaGraphExec_t executable = instantiate(capture([&] {
        void *scratch;
        CHECK(cudaMallocAsync(&scratch, 1024, streams[0]));
        launch(other, 1), launch(allocating, 2);
        CHECK(cudaFreeAsync(scratch, streams[0]));
    }));
    replay(executable);
    finish("allocating", executable);
}

static void device_updatable_nodes() {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeDeviceUpdatableKernelNode};
    attribute.val.deviceUpdatableKernelNode.deviceUpdatable = 1;
    cudaGraphExec_t executable = instantiate(capture([&] { launch(other, 1, 0, &attribute), launch(updatable, 2); }));
    replay(executable);
    finish("updatable", executable);
}

template <typename Work> static void print_time(const char *what, Work work) {
    auto start = std::chrono::steady_clock::now();
    work();
    CHECK(cudaDeviceSynchronize());
    printf("%s: %.2f ms\n", what, std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
}

static void many_nodes() {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    print_time("capturing 3000 kernels", [&] {
        graph = capture([&] {
            for (unsigned at = 0; at < 3000; at++) launch(at == 1500 ? among_many : other, at, 0);
        });
    });
    print_time("instantiating them", [&] { executable = instantiate(graph); });
    for (int times = 0; times < 4; times++) print_time("a replay", [&] { replay(executable); });
    finish("among_many", executable);
}

int main() {
    CHECK(cudaMalloc(&value, sizeof *value));
    CHECK(cudaMemset(value, 0, sizeof *value));
    for (cudaStream_t &stream : streams) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaDeviceSynchronize());
    programmatic_edges(), updates(), several_streams(), memory_nodes(), device_updatable_nodes(), many_nodes();
}
