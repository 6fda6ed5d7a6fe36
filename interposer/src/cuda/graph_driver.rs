//! Our own calls to the CUDA driver's functions for graphs: reading a graph's nodes and edges, copying it, and running
//! parts of it.

use std::ffi::{c_int, c_uint, c_void};

use once_cell::race::OnceBox;

use super::driver::{CudaEvent, Failure, Grid, NOT_FOUND, Stream, functions, with_loaded_driver};
use crate::loader::dlsym;

/// A `CUgraph`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Graph(pub usize);

/// A `CUgraphExec`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Executable(pub usize);

/// A `CUgraphNode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Node(pub usize);

/// The kinds of node that we tell apart.
#[derive(Clone, Copy, PartialEq)]
pub enum NodeType {
    Kernel,
    /// A copy or a memset.
    Transfer,
    Host,
    ChildGraph,
    Empty,
    EventWait,
    EventRecord,
    /// A wait for, or a signal through, an external semaphore or a value in memory.
    Signalling,
    /// An allocation or a release of memory.
    Memory,
    Conditional,
    Unknown,
}

/// When an edge lets its second node begin.
#[derive(Clone, Copy, PartialEq)]
pub enum EdgeType {
    /// Once the first has ended.
    Ordinary,
    /// Once the first has ended, or sooner if it says so: programmatic dependent launch.
    Programmatic,
    /// Once the first has begun.
    LaunchOrder,
    Unknown,
}

pub struct Edge {
    pub from: Node,
    pub to: Node,
    pub kind: EdgeType,
}

/// Which kernel a node runs. The driver may name it by its `CUfunction`, by its `CUkernel`, or by both.
#[derive(Clone, Copy, Default)]
pub struct NodeCode {
    function: usize,
    kernel: usize,
}

impl NodeCode {
    pub fn is_same_as(self, other: NodeCode) -> bool {
        (self.function != 0 && self.function == other.function) || (self.kernel != 0 && self.kernel == other.kernel)
    }
}

/// The structs in which a job passes a node's new parameters. Each has its own function of the driver.
#[derive(Clone, Copy)]
pub enum ParameterKind {
    OldKernel,
    Kernel,
    Memcpy,
    Memset,
    Host,
    RecordedEvent,
    AwaitedEvent,
    AnyNode,
}

/// `CUgraphEdgeData`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct EdgeData {
    from_port: u8,
    to_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[derive(Default)]
#[repr(C)]
struct KernelParameters {
    function: usize,
    grid: Grid,
    block_and_shared: [c_uint; 4],
    arguments: [usize; 2],
    kernel: usize,
    context: usize,
}

functions! {
    GraphDriver:
    capture_info = c"cuStreamGetCaptureInfo_v3"(
        stream: Stream, status: &mut c_int, id: usize, graph: usize, nodes: &mut *const Node,
        edges: &mut *const EdgeData, count: &mut usize
    );
    get_nodes = c"cuGraphGetNodes"(graph: Graph, nodes: *mut Node, count: &mut usize);
    get_edges = c"cuGraphGetEdges_v2"(graph: Graph, from: *mut Node, to: *mut Node, data: *mut EdgeData, count: &mut usize);
    get_type = c"cuGraphNodeGetType"(node: Node, kind: &mut c_int);
    get_kernel = c"cuGraphKernelNodeGetParams_v2"(node: Node, parameters: &mut KernelParameters);
    get_attribute = c"cuGraphKernelNodeGetAttribute"(node: Node, attribute: c_int, value: &mut [u64; 8]);
    get_host = c"cuGraphHostNodeGetParams"(node: Node, function_and_data: &mut [usize; 2]);
    get_awaited_event = c"cuGraphEventWaitNodeGetEvent"(node: Node, event: &mut CudaEvent);
    get_recorded_event = c"cuGraphEventRecordNodeGetEvent"(node: Node, event: &mut CudaEvent);
    set_old_kernel = c"cuGraphKernelNodeSetParams"(node: Node, parameters: usize);
    set_kernel = c"cuGraphKernelNodeSetParams_v2"(node: Node, parameters: usize);
    set_memcpy = c"cuGraphMemcpyNodeSetParams"(node: Node, parameters: usize);
    set_memset = c"cuGraphMemsetNodeSetParams"(node: Node, parameters: usize);
    set_host = c"cuGraphHostNodeSetParams"(node: Node, parameters: usize);
    set_recorded_event = c"cuGraphEventRecordNodeSetEvent"(node: Node, event: usize);
    set_awaited_event = c"cuGraphEventWaitNodeSetEvent"(node: Node, event: usize);
    set_any_node = c"cuGraphNodeSetParams"(node: Node, parameters: usize);
    graph_clone = c"cuGraphClone"(clone: &mut Graph, graph: Graph);
    graph_destroy = c"cuGraphDestroy"(graph: Graph);
    find_in_clone = c"cuGraphNodeFindInClone"(twin: &mut Node, node: Node, clone: Graph);
    node_destroy = c"cuGraphDestroyNode"(node: Node);
    graph_instantiate = c"cuGraphInstantiateWithFlags"(executable: &mut Executable, graph: Graph, flags: u64);
    exec_get_flags = c"cuGraphExecGetFlags"(executable: Executable, flags: &mut u64);
    exec_set_enabled = c"cuGraphNodeSetEnabled"(executable: Executable, node: Node, is_enabled: c_uint);
    exec_upload = c"cuGraphUpload"(executable: Executable, stream: Stream);
    exec_launch = c"cuGraphLaunch"(executable: Executable, stream: Stream);
    exec_destroy = c"cuGraphExecDestroy"(executable: Executable);
}

impl GraphDriver {
    /// Whether the driver can tell an edge's type, as it can from CUDA 12.3 on.
    pub fn knows_edge_types(&self) -> bool {
        self.get_edges.is_some()
    }

    /// Returns the node that the latest launch on `stream`, which is being captured, has added to its graph.
    pub fn latest_node(&self, stream: Stream) -> Option<Node> {
        let mut nodes = std::ptr::null();
        let mut count = 0;
        // Right after a launch, its node is the only one on which the stream's next node would depend.
        self.capture_info(stream, &mut 0, 0, 0, &mut nodes, &mut std::ptr::null(), &mut count).ok()?;
        // SAFETY: the driver's array has `count` nodes, and is valid until the next call on the stream.
        (count == 1 && !nodes.is_null()).then(|| unsafe { *nodes })
    }

    pub fn nodes(&self, graph: Graph) -> Result<Vec<Node>, Failure> {
        let mut count = 0;
        self.get_nodes(graph, std::ptr::null_mut(), &mut count)?;
        let mut nodes = vec![Node(0); count];
        if count != 0 {
            self.get_nodes(graph, nodes.as_mut_ptr(), &mut count)?;
        }
        Ok(nodes)
    }

    pub fn edges(&self, graph: Graph) -> Result<Vec<Edge>, Failure> {
        let mut count = 0;
        self.get_edges(graph, std::ptr::null_mut(), std::ptr::null_mut(), std::ptr::null_mut(), &mut count)?;
        let mut from = vec![Node(0); count];
        let mut to = from.clone();
        let mut data = vec![EdgeData::default(); count];
        if count != 0 {
            self.get_edges(graph, from.as_mut_ptr(), to.as_mut_ptr(), data.as_mut_ptr(), &mut count)?;
        }
        let edge = |at: usize| {
            // These are values of `CU_GRAPH_KERNEL_NODE_PORT_*` and of `CUgraphDependencyType`.
            let kind = match (data[at].from_port, data[at].to_port, data[at].kind) {
                (0, 0, 0) => EdgeType::Ordinary,
                (0 | 1, 0, 1) => EdgeType::Programmatic,
                (2, 0, 0 | 1) => EdgeType::LaunchOrder,
                _ => EdgeType::Unknown,
            };
            Edge { from: from[at], to: to[at], kind }
        };
        Ok((0..count).map(edge).collect())
    }

    pub fn type_of(&self, node: Node) -> Result<NodeType, Failure> {
        let mut number = 0;
        self.get_type(node, &mut number)?;
        // These are values of `CUgraphNodeType`.
        Ok(match number {
            0 => NodeType::Kernel,
            1 | 2 => NodeType::Transfer,
            3 => NodeType::Host,
            4 => NodeType::ChildGraph,
            5 => NodeType::Empty,
            6 => NodeType::EventWait,
            7 => NodeType::EventRecord,
            8 | 9 | 12 => NodeType::Signalling,
            10 | 11 => NodeType::Memory,
            13 => NodeType::Conditional,
            _ => NodeType::Unknown,
        })
    }

    /// Returns the kernel that a kernel node runs, and its grid.
    pub fn kernel_of(&self, node: Node) -> Result<(NodeCode, Grid), Failure> {
        let mut parameters = KernelParameters::default();
        self.get_kernel(node, &mut parameters)?;
        Ok((NodeCode { function: parameters.function, kernel: parameters.kernel }, parameters.grid))
    }

    /// Whether kernels may change this kernel node while its graph runs. A driver that does not know of such nodes has
    /// none.
    pub fn is_device_updatable(&self, node: Node) -> bool {
        const DEVICE_UPDATABLE: c_int = 13;
        let mut value = [0; 8];
        // The answer is the `int` with which the attribute's value begins.
        self.get_attribute(node, DEVICE_UPDATABLE, &mut value).is_ok() && value[0].to_ne_bytes()[..4] != [0; 4]
    }

    /// Returns the address of the function that a host node calls.
    pub fn host_function_of(&self, node: Node) -> Result<usize, Failure> {
        let mut function_and_data = [0; 2];
        self.get_host(node, &mut function_and_data).map(|()| function_and_data[0])
    }

    pub fn event_awaited_by(&self, node: Node) -> Result<CudaEvent, Failure> {
        let mut event = CudaEvent(0);
        self.get_awaited_event(node, &mut event).map(|()| event)
    }

    pub fn event_recorded_by(&self, node: Node) -> Result<CudaEvent, Failure> {
        let mut event = CudaEvent(0);
        self.get_recorded_event(node, &mut event).map(|()| event)
    }

    /// Gives `node` the `parameters` that the job has just given to a node of an executable graph.
    ///
    /// # Safety
    /// `parameters` must be a valid struct, or event, of this `kind`.
    pub unsafe fn set_parameters(&self, node: Node, kind: ParameterKind, parameters: usize) -> Result<(), Failure> {
        match kind {
            ParameterKind::OldKernel => self.set_old_kernel(node, parameters),
            ParameterKind::Kernel => self.set_kernel(node, parameters),
            ParameterKind::Memcpy => self.set_memcpy(node, parameters),
            ParameterKind::Memset => self.set_memset(node, parameters),
            ParameterKind::Host => self.set_host(node, parameters),
            ParameterKind::RecordedEvent => self.set_recorded_event(node, parameters),
            ParameterKind::AwaitedEvent => self.set_awaited_event(node, parameters),
            ParameterKind::AnyNode => self.set_any_node(node, parameters),
        }
    }

    pub fn clone_of(&self, graph: Graph) -> Result<Graph, Failure> {
        let mut clone = Graph(0);
        self.graph_clone(&mut clone, graph).map(|()| clone)
    }

    /// Returns the node of `clone` that was made from `node`.
    pub fn twin(&self, node: Node, clone: Graph) -> Result<Node, Failure> {
        let mut twin = Node(0);
        self.find_in_clone(&mut twin, node, clone).map(|()| twin)
    }

    pub fn remove_node(&self, node: Node) -> Result<(), Failure> {
        self.node_destroy(node)
    }

    pub fn destroy(&self, graph: Graph) {
        _ = self.graph_destroy(graph);
    }

    pub fn instantiate(&self, graph: Graph, flags: u64) -> Result<Executable, Failure> {
        let mut executable = Executable(0);
        self.graph_instantiate(&mut executable, graph, flags).map(|()| executable)
    }

    /// Returns the flags with which `executable` was instantiated.
    pub fn flags_of(&self, executable: Executable) -> Result<u64, Failure> {
        let mut flags = 0;
        self.exec_get_flags(executable, &mut flags).map(|()| flags)
    }

    pub fn disable(&self, executable: Executable, node: Node) -> Result<(), Failure> {
        self.exec_set_enabled(executable, node, 0)
    }

    /// Copies `executable` to the GPU without running it. CUDA orders that behind the earlier work on `stream`, and
    /// behind all earlier launches of `executable`.
    pub fn upload(&self, executable: Executable, stream: Stream) -> Result<(), Failure> {
        self.exec_upload(executable, stream)
    }

    pub fn launch(&self, executable: Executable, stream: Stream) -> Result<(), Failure> {
        self.exec_launch(executable, stream)
    }

    /// Destroys `executable`. If it is running, the driver frees it once it has ended.
    pub fn destroy_executable(&self, executable: Executable) {
        _ = self.exec_destroy(executable);
    }
}
