/* The stand-in driver's graphs and stream capture. This is a part of cuda.c, which includes it.
 *
 * A graph has nodes and edges as a real one does, but a launch runs its nodes one by one, in the order in which they
 * were added. An executable graph is a clone. */

enum { KERNEL_NODE, CHILD_NODE = 4, WAIT_NODE = 6, RECORD_NODE, ALLOCATION_NODE = 10 };
enum { NOT_SUPPORTED = 801, UPDATE_FAILURE = 910 };

struct node {
    int type, is_disabled;
    struct launch launch;
    struct event *event;
    CUgraph graph, child;
    struct frontier parents;
    unsigned long id, original; /* A node of a clone has the id of the node that it was made from. */
    struct node *next, *twin;   /* `twin` is the node's latest clone. */
};

static _Atomic int live_graphs;

int standin_live_graphs(void) { return live_graphs; }

int cuGraphCreate(CUgraph *graph, unsigned flags) {
    live_graphs++;
    return (void)flags, *graph = calloc(1, sizeof **graph), 0;
}

static CUgraphNode add_node(CUgraph graph, struct node node) {
    static _Atomic unsigned long nodes;
    CUgraphNode added = malloc(sizeof *added);
    *added = node;
    added->graph = graph, added->id = ++nodes, added->next = NULL;
    *(graph->first ? &graph->last->next : &graph->first) = added;
    return graph->last = added;
}

static void remove_node(CUgraphNode node) {
    CUgraph graph = node->graph;
    graph->last = NULL;
    for (CUgraphNode *link = &graph->first; *link;) {
        if (*link == node) {
            *link = node->next;
            continue;
        }
        struct frontier *parents = &(*link)->parents;
        for (size_t at = 0; at < parents->count; at++)
            if (parents->nodes[at] == node) parents->nodes[at] = parents->nodes[--parents->count];
        graph->last = *link, link = &(*link)->next;
    }
    if (node->child) cuGraphDestroy(node->child);
    free(node);
}

int cuGraphDestroyNode(CUgraphNode node) { return node->launch.is_updatable ? NOT_SUPPORTED : (remove_node(node), 0); }

int cuGraphDestroy(CUgraph graph) {
    while (graph->first) remove_node(graph->first);
    live_graphs--;
    return free(graph), 0;
}

int cuGraphExecDestroy(CUgraph executable) { return cuGraphDestroy(executable); }

static CUgraph copy_of(CUgraph graph) {
    CUgraph copy;
    cuGraphCreate(&copy, 0);
    for (CUgraphNode node = graph->first; node; node = node->next) {
        CUgraphNode twin = node->twin = add_node(copy, *node);
        twin->original = node->id;
        if (node->child) twin->child = copy_of(node->child);
        for (size_t at = 0; at < node->parents.count; at++) twin->parents.nodes[at] = node->parents.nodes[at]->twin;
    }
    return copy;
}

int cuGraphClone(CUgraph *clone, CUgraph graph) {
    for (CUgraphNode node = graph->first; node; node = node->next)
        if (node->type == ALLOCATION_NODE) return NOT_SUPPORTED;
    return *clone = copy_of(graph), 0;
}

int cuGraphNodeFindInClone(CUgraphNode *twin, CUgraphNode node, CUgraph clone) {
    for (*twin = clone->first; *twin; *twin = (*twin)->next)
        if ((*twin)->original == node->id) return 0;
    return INVALID_VALUE;
}

int cuGraphAddChildGraphNode(void *node, CUgraph graph, void *after, size_t count, CUgraph child) {
    add_node(graph, (struct node){.type = CHILD_NODE, .child = copy_of(child)});
    return node || after || count ? INVALID_VALUE : 0;
}

/* Capture. */

static void join(struct frontier *frontier, const struct frontier *more) {
    for (size_t next = 0; next < more->count; next++) {
        size_t at = 0;
        while (at < frontier->count && frontier->nodes[at] != more->nodes[next]) at++;
        if (at == MAX_PARENTS) abort();
        if (at == frontier->count) frontier->nodes[frontier->count++] = more->nodes[next];
    }
}

static void capture_node(CUstream stream, struct node node) {
    node.parents = stream->frontier;
    stream->frontier = (struct frontier){{add_node(stream->capture, node)}, 1};
}

static void capture_kernel(CUstream stream, struct launch launch) { capture_node(stream, (struct node){.launch = launch}); }

static void capture_event(CUstream stream, struct event *event, int is_wait) {
    capture_node(stream, (struct node){.type = is_wait ? WAIT_NODE : RECORD_NODE, .event = event});
}

/* Makes `stream` a part of the capture in which `event` was recorded, with the same dependencies. */
static void join_capture(CUstream stream, struct event *event) {
    if (!stream->capture) stream->frontier.count = 0;
    stream->capture = event->capture;
    join(&stream->frontier, &event->frontier);
}

int cuStreamBeginCapture_v2(CUstream stream, int mode) {
    static unsigned long long captures;
    INTERCEPT(__func__);
    ON_STREAM(if (stream->capture || mode < 0) result = ILLEGAL_STATE;
              else cuGraphCreate(&stream->capture, 0), stream->capture->id = ++captures, stream->frontier.count = 0);
}

int cuStreamBeginRecaptureToGraph(CUstream stream, int mode, CUgraph graph, void *callback, void *data) {
    while (graph->first) remove_node(graph->first);
    ON_STREAM(if (stream->capture || mode < 0 || callback || data) result = ILLEGAL_STATE;
              else stream->capture = graph, stream->frontier.count = 0);
}

int cuStreamGetCaptureInfo_v3(CUstream stream, int *status, unsigned long long *id, CUgraph *graph,
                              const CUgraphNode **nodes, const struct edge_data **edges, size_t *count) {
    static const struct edge_data ordinary[MAX_PARENTS];
    ON_STREAM(*status = stream->capture != NULL;
              if (id && *status) *id = stream->capture->id;
              if (graph) *graph = stream->capture;
              if (nodes) *nodes = stream->frontier.nodes;
              if (edges) *edges = ordinary;
              if (count) *count = *status ? stream->frontier.count : 0);
}

int cuStreamGetCaptureInfo_v2(CUstream stream, int *status, unsigned long long *id, CUgraph *graph, void *nodes, void *count) {
    return cuStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, NULL, count);
}

int cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ON_STREAM(*graph = stream->capture;
              for (CUstream joined = streams; joined; joined = joined->next)
                  if (joined->capture == *graph) joined->capture = NULL;
              result = !*graph ? ILLEGAL_STATE : (*graph)->invalidated ? CAPTURE_INVALIDATED : 0);
}

/* It allocates nothing, and is there only for the node that it leaves in a graph. */
int cuMemAllocAsync(uintptr_t *address, size_t bytes, CUstream stream) {
    *address = bytes;
    ON_STREAM(if (stream->capture) capture_node(stream, (struct node){.type = ALLOCATION_NODE}));
}

/* Questions about nodes and edges, and changes of them. */

int cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    size_t found = 0;
    for (CUgraphNode node = graph->first; node; node = node->next, found++)
        if (nodes && found < *count) nodes[found] = node;
    return *count = found, 0;
}

int cuGraphGetEdges_v2(CUgraph graph, CUgraphNode *from, CUgraphNode *to, struct edge_data *data, size_t *count) {
    size_t found = 0;
    for (CUgraphNode node = graph->first; node; node = node->next) {
        for (size_t at = 0; at < node->parents.count; at++, found++) {
            if (!from || found >= *count) continue;
            int is_early = node->launch.is_early && node->parents.nodes[at]->type == KERNEL_NODE;
            from[found] = node->parents.nodes[at], to[found] = node;
            data[found] = (struct edge_data){.from_port = is_early, .type = is_early};
        }
    }
    return *count = found, 0;
}

int cuGraphNodeGetType(CUgraphNode node, int *type) { return *type = node->type, 0; }
int cuGraphEventWaitNodeGetEvent(CUgraphNode node, struct event **event) { return *event = node->event, 0; }
int cuGraphEventRecordNodeGetEvent(CUgraphNode node, struct event **event) { return *event = node->event, 0; }

int cuGraphKernelNodeGetAttribute(CUgraphNode node, int attribute, int *value) {
    return *value = node->launch.is_updatable, attribute == DEVICE_UPDATABLE ? 0 : INVALID_VALUE;
}

int cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *parameters) {
    struct launch *launch = &node->launch;
    *parameters = (CUDA_KERNEL_NODE_PARAMS){.kernel = launch->kernel, .parameters = &launch->parameter};
    memcpy(parameters->grid, launch->grid, sizeof launch->grid);
    return node->type == KERNEL_NODE ? 0 : INVALID_VALUE;
}

int cuGraphKernelNodeSetParams_v2(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *parameters) {
    if (node->type != KERNEL_NODE) return INVALID_VALUE;
    node->launch.kernel = parameters->kernel;
    node->launch.parameter = parameters->parameters ? parameters->parameters[0] : NULL;
    return memcpy(node->launch.grid, parameters->grid, sizeof parameters->grid), 0;
}

int cuGraphAddKernelNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                            const CUDA_KERNEL_NODE_PARAMS *parameters) {
    *node = add_node(graph, (struct node){.type = KERNEL_NODE});
    for (size_t at = 0; at < count; at++) join(&(*node)->parents, &(struct frontier){{after[at]}, 1});
    return cuGraphKernelNodeSetParams_v2(*node, parameters);
}

/* Executable graphs. */

int cuGraphInstantiateWithFlags(CUgraph *executable, CUgraph graph, unsigned long long flags) {
    INTERCEPT(__func__);
    standin_trace("instantiate flags=%llu", flags);
    return *executable = copy_of(graph), (*executable)->flags = flags, 0;
}

int cuGraphExecGetFlags(CUgraph executable, unsigned long long *flags) { return *flags = executable->flags, 0; }

/* Its nodes keep their places and their state of being disabled, and are still named by those of the first graph. */
int cuGraphExecUpdate_v2(CUgraph executable, CUgraph graph, void *result) {
    CUgraphNode old = executable->first, new = graph->first;
    for (; old && new && old->type == new->type; old = old->next, new = new->next) old->launch = new->launch;
    return (void)result, old || new ? UPDATE_FAILURE : 0;
}

int cuGraphExecKernelNodeSetParams_v2(CUgraph executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *parameters) {
    return cuGraphNodeFindInClone(&node, node, executable) ?: cuGraphKernelNodeSetParams_v2(node, parameters);
}

int cuGraphNodeSetEnabled(CUgraph executable, CUgraphNode node, unsigned is_enabled) {
    return cuGraphNodeFindInClone(&node, node, executable) ?: (node->is_disabled = !is_enabled, 0);
}

static void await_position(void *parameter) {
    struct position *position = parameter;
    while (position->stream->ended < position->tasks) usleep(100);
    free(position);
}

static void follow(CUstream stream, struct position earlier) {
    static const struct kernel wait = {"wait", await_position, 0};
    if (!earlier.stream || earlier.stream == stream) return;
    struct position *position = malloc(sizeof *position);
    *position = earlier;
    append(stream, &wait, position);
}

int cuGraphUpload(CUgraph executable, CUstream stream) { ON_STREAM(follow(stream, executable->launched)); }

static void enqueue_nodes(CUgraph graph, CUstream stream, unsigned correlation, unsigned *kernels) {
    for (CUgraphNode node = graph->first; node; node = node->next) {
        if (node->type == CHILD_NODE) enqueue_nodes(node->child, stream, correlation, kernels);
        if (node->type == WAIT_NODE) follow(stream, node->event->latest);
        if (node->type == RECORD_NODE) enqueue_record(stream, node->event);
        if (node->type == KERNEL_NODE && !node->is_disabled) enqueue(stream, node->launch, "cuGraphLaunch", correlation, ++*kernels);
    }
}

static int replay(CUgraph executable, CUstream stream) {
    unsigned correlation = next_correlation(), kernels = 0;
    ON_STREAM(if (stream->capture) {
        capture_node(stream, (struct node){.type = CHILD_NODE, .child = copy_of(executable)});
    } else {
        follow(stream, executable->launched);
        enqueue_nodes(executable, stream, correlation, &kernels);
        executable->launched = (struct position){stream, stream->enqueued};
    });
}

int cuGraphLaunch(CUgraph executable, CUstream stream) { OBSERVED(__func__, replay(executable, stream)); }
