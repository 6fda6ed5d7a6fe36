//! The hooks for the CUDA driver: launches, graphs, contexts, the profiler, and `cuGetProcAddress` (the resolver),
//! through which the CUDA runtime and NCCL find all the others.

use std::ffi::{CStr, c_char, c_int, c_uint};

use super::linked;
use crate::base::{guard, switches};
use crate::cuda::driver::{Context, CudaResult, Function, Grid, Stream};
use crate::cuda::graph_driver::{Executable, Graph, Node, ParameterKind};
use crate::cuda::kernel_kinds::HandleKind;
use crate::cuda::{kernel_handles, kernel_skip_cache};
use crate::loader::{ALWAYS_BUSY, Hook, hook};
use crate::pieces::obstacle::Obstacle;
use crate::sources::contexts::{self, ContextCall};
use crate::sources::kernels::Launch;
use crate::sources::{app, captures, executables, graphs, kernels, replays, streams};

type Ptr = usize;

/// The start of `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: Grid,
    block_and_shared: [c_uint; 4],
    stream: Stream,
}

/// Defines our hook and an exported symbol for each listed name of a driver function. The constant `PER_THREAD` tells
/// the hook's body whether the name ends in `_ptsz`, in which case null means the thread's own default stream.
macro_rules! define_hooks {
    ($([$($function:ident),*] $signature:tt $(busy($busy:expr))? |$real:pat_param, $forward:ident| $body:expr;)*) => {
        pub static HOOKS: &[&Hook] = &[$($(&$function::HOOK,)*)*];
        $(define_hooks!(@forms [$($function),*] $signature ([$($busy,)? &ALWAYS_BUSY][0]) |$real, $forward| $body);)*
    };
    (@forms [$($function:ident),*] $signature:tt $busy:tt |$real:pat_param, $forward:ident| $body:expr) => {$(
        #[allow(non_snake_case, reason = "this is the driver's name")]
        mod $function {
            use super::*;

            #[allow(dead_code, reason = "not every function takes a stream")]
            const PER_THREAD: bool = matches!(stringify!($function).as_bytes(), [.., b'p', b't', b's', b'z']);

            hook!($function $signature -> CudaResult; busy $busy exported(|hook, call| first_call(hook, call)) |$real, $forward| $body);
        }
    )*};
}

define_hooks! {
    [cuLaunchKernel, cuLaunchKernel_ptsz](
        function: Function, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint,
        stream: Stream, parameters: Ptr, extra: Ptr
    ) busy(&switches::LAUNCH_WATCH)
    |_, forward| kernels::launch(function, move || Launch { stream: stream.resolve(PER_THREAD), grid: [gx, gy, gz], parameters }, forward);

    [cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz](
        function: Function, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint,
        stream: Stream, parameters: Ptr
    ) busy(&switches::LAUNCH_WATCH)
    |_, forward| kernels::launch(function, move || Launch { stream: stream.resolve(PER_THREAD), grid: [gx, gy, gz], parameters }, forward);

    [cuLaunchKernelEx, cuLaunchKernelEx_ptsz](config: *const LaunchConfig, function: Function, parameters: Ptr, extra: Ptr)
    busy(&switches::LAUNCH_WATCH) |_, forward| {
        // SAFETY: the job has passed `config` to the driver, which is about to read it too. A null `config` is not read
        // here, and is forwarded for the driver to refuse.
        let given = move || unsafe { config.as_ref() }.map_or((Stream(0), [0; 3]), |config| (config.stream, config.grid));
        kernels::launch(function, move || Launch { stream: given().0.resolve(PER_THREAD), grid: given().1, parameters }, forward)
    };

    [cuModuleGetFunction](out: *const usize, module: Ptr, name: Ptr) |_, forward| {
        // SAFETY: on success, the driver has written one handle to `out`.
        unsafe { kernel_handles::note_handles(HandleKind::Function, out, 1, forward) }
    };

    [cuKernelGetFunction](out: *const usize, kernel: Ptr) |_, forward| {
        // SAFETY: on success, the driver has written one handle to `out`.
        unsafe { kernel_handles::note_handles(HandleKind::Function, out, 1, forward) }
    };

    [cuLibraryGetKernel](out: *const usize, library: Ptr, name: Ptr) |_, forward| {
        // SAFETY: on success, the driver has written one handle to `out`.
        unsafe { kernel_handles::note_handles(HandleKind::Kernel, out, 1, forward) }
    };

    [cuModuleEnumerateFunctions](out: *const usize, count: c_uint, module: Ptr) |_, forward| {
        // SAFETY: the job has told the driver that `out` has room for `count` handles.
        unsafe { kernel_handles::note_handles(HandleKind::Function, out, count as usize, forward) }
    };

    [cuLibraryEnumerateKernels](out: *const usize, count: c_uint, library: Ptr) |_, forward| {
        // SAFETY: the job has told the driver that `out` has room for `count` handles.
        unsafe { kernel_handles::note_handles(HandleKind::Kernel, out, count as usize, forward) }
    };

    // After an unload, the driver may reuse the unloaded kernels' handles for other kernels, so our cache of kernels by
    // handle is emptied.
    [cuModuleUnload, cuLibraryUnload](code: Ptr) |_, forward| {
        let result = forward();
        kernel_skip_cache::forget_all();
        result
    };

    [cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz](stream: Stream, mode: c_int) |_, forward| {
        captures::begin(forward, || graphs::begin(stream.resolve(PER_THREAD)))
    };

    [cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz](
        stream: Stream, graph: Ptr, nodes: Ptr, edges: Ptr, count: usize, mode: c_int
    ) |_, forward| captures::begin(forward, || ());

    [cuStreamBeginRecaptureToGraph, cuStreamBeginRecaptureToGraph_ptsz](
        stream: Stream, mode: c_int, graph: Ptr, callback: Ptr, data: Ptr
    ) |_, forward| captures::begin(forward, || graphs::begin(stream.resolve(PER_THREAD)));

    [cuStreamEndCapture, cuStreamEndCapture_ptsz](stream: Stream, graph: Ptr) |_, forward| captures::end(forward);

    [cuGraphInstantiate_v2](out: *mut Executable, graph: Graph, node: Ptr, log: Ptr, length: usize) |_, forward| {
        // SAFETY: the closure runs only after the driver has written through `out`.
        graphs::edit(forward, |graphs| _ = executables::instantiated(graphs, unsafe { *out }, graph))
    };

    [cuGraphInstantiateWithFlags, cuGraphInstantiateWithParams, cuGraphInstantiateWithParams_ptsz](
        out: *mut Executable, graph: Graph, options: usize
    ) |_, forward| {
        // SAFETY: the closure runs only after the driver has written through `out`.
        graphs::edit(forward, |graphs| _ = executables::instantiated(graphs, unsafe { *out }, graph))
    };

    [cuGraphClone](out: *mut Graph, graph: Graph) |_, forward| {
        // SAFETY: the closure runs only after the driver has written through `out`.
        graphs::edit(forward, |graphs| graphs::cloned(graphs, unsafe { *out }, graph))
    };

    [cuGraphAddChildGraphNode](node: Ptr, graph: Ptr, after: Ptr, count: usize, child: Ptr) |_, forward| {
        graphs::edit(forward, |graphs| graphs.add_all(graph, child, |_| None))
    };

    [cuGraphDestroyNode](node: Node) |_, forward| graphs::edit(forward, |graphs| graphs.remove_node(node));

    [cuGraphExecUpdate](executable: Executable, graph: Graph, node: Ptr, result: Ptr) |_, forward| {
        graphs::edit(forward, |graphs| executables::updated(graphs, executable, graph))
    };

    [cuGraphExecUpdate_v2](executable: Executable, graph: Graph, result: Ptr) |_, forward| {
        graphs::edit(forward, |graphs| executables::updated(graphs, executable, graph))
    };

    [cuGraphNodeSetEnabled](executable: Executable, node: Node, is_enabled: c_uint) |_, forward| {
        graphs::edit(forward, |graphs| executables::set_enabled(graphs, executable, node, is_enabled != 0))
    };

    [cuGraphExecKernelNodeSetParams](executable: Executable, node: Node, new: Ptr) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::OldKernel, new) }
    };

    [cuGraphExecKernelNodeSetParams_v2](executable: Executable, node: Node, new: Ptr) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::Kernel, new) }
    };

    [cuGraphExecMemcpyNodeSetParams](executable: Executable, node: Node, new: Ptr, context: Context) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::Memcpy, new) }
    };

    [cuGraphExecMemsetNodeSetParams](executable: Executable, node: Node, new: Ptr, context: Context) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::Memset, new) }
    };

    [cuGraphExecHostNodeSetParams](executable: Executable, node: Node, new: Ptr) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::Host, new) }
    };

    [cuGraphExecEventRecordNodeSetEvent](executable: Executable, node: Node, new: Ptr) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::RecordedEvent, new) }
    };

    [cuGraphExecEventWaitNodeSetEvent](executable: Executable, node: Node, new: Ptr) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::AwaitedEvent, new) }
    };

    [cuGraphExecNodeSetParams](executable: Executable, node: Node, new: Ptr) |_, forward| {
        // SAFETY: `new` is what the job passes to this function.
        unsafe { set_parameters(forward, executable, node, ParameterKind::AnyNode, new) }
    };

    [
        cuGraphExecChildGraphNodeSetParams, cuGraphExecBatchMemOpNodeSetParams,
        cuGraphExecExternalSemaphoresSignalNodeSetParams, cuGraphExecExternalSemaphoresWaitNodeSetParams
    ](executable: Executable, node: Node, new: Ptr) |_, forward| {
        graphs::edit(forward, |graphs| executables::mirror(graphs, executable, |_| Err(Obstacle::UnmirroredUpdate)))
    };

    // Drop our record of the calls and kernels in a CUDA graph before the driver destroys the graph. As soon as it is
    // destroyed, another thread may get a new graph with the same handle.
    [cuGraphDestroy](graph: Ptr) |_, forward| {
        guard::contain(|| graphs::forget(graph));
        forward()
    };

    [cuGraphExecDestroy](executable: Executable) |_, forward| {
        guard::contain(|| executables::forget(executable));
        forward()
    };

    [cuCtxDestroy_v2](context: Context) |_, forward| contexts::end(ContextCall::Destroy(context), forward);

    [cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2](device: c_int) |_, forward| {
        contexts::end(ContextCall::ResetPrimary { device }, forward)
    };

    [cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2](device: c_int) |_, forward| {
        contexts::end(ContextCall::ReleasePrimary { device }, forward)
    };

    [cuStreamDestroy_v2](stream: Stream) |_, forward| {
        guard::contain(|| streams::forget(stream));
        forward()
    };

    [cuGraphLaunch, cuGraphLaunch_ptsz](executable: Executable, stream: Stream) |_, forward| {
        replays::replay(executable, stream.resolve(PER_THREAD), forward)
    };

    [cuProfilerStart]() |_, forward| app::start(forward);
    [cuProfilerStop]() |_, forward| app::stop(forward);

    [cuGetProcAddress](name: *const c_char, out: *mut usize, version: c_int, flags: u64) |real, forward| {
        // SAFETY: these are the arguments with which `forward` calls the real `cuGetProcAddress`.
        unsafe { wrap_answer(forward(), real, name, out, version, flags) }
    };

    [cuGetProcAddress_v2](name: *const c_char, out: *mut usize, version: c_int, flags: u64, status: Ptr) |real, forward| {
        // SAFETY: these are the arguments with which `forward` calls the real `cuGetProcAddress_v2`.
        unsafe { wrap_answer(forward(), real, name, out, version, flags) }
    };
}

/// Forwards a call that gives one `node` of `executable` the `new` parameters, and repeats it on our copy of that
/// graph.
///
/// # Safety
/// `new` must be the struct, or the event, of this `kind` that `forward` passes to the driver.
unsafe fn set_parameters(
    forward: impl FnOnce() -> CudaResult,
    executable: Executable,
    node: Node,
    kind: ParameterKind,
    new: Ptr,
) -> CudaResult {
    graphs::edit(forward, |graphs| {
        // SAFETY: this runs only after the driver has accepted `new`, and before the job's call returns.
        executables::mirror(graphs, executable, |copy| unsafe { copy.set_parameters(node, kind, new) })
    })
}

/// Handles a call to one of our exported driver functions: finds the hook's entry point (thunk) that forwards to the
/// real function, and passes it to `call`. If the call succeeds, the driver is initialised and so will never be
/// unloaded, and later calls are set to jump straight to the thunk. That is not done for `cuGetProcAddress`, which also
/// succeeds on an uninitialised driver.
#[cold]
fn first_call(hook: &Hook, call: impl FnOnce(usize) -> CudaResult) -> CudaResult {
    let Some(thunk) = linked::thunk(hook, linked::UNKNOWN_CALLER) else { return linked::CUDA_MISSING };
    let result = call(thunk);
    if result.is_success() && !hook.name.to_bytes().starts_with(b"cuGetProcAddress") {
        hook.shortcuts.open_for_good(thunk);
    }
    result
}

/// The newest CUDA version (13.5) against whose headers the signatures of the driver's hooks were checked.
const CHECKED_VERSION: c_int = 13_050;
/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`, which asks `cuGetProcAddress` for a function's `_ptsz` form.
const PER_THREAD_FLAG: u64 = 2;

/// Returns our hook for the function that `cuGetProcAddress` gives for these arguments. `name` has no suffix: `version`
/// decides on `_v2`, and `flags` on `_ptsz`. `cuGetProcAddress` is among the names, because the CUDA runtime looks that
/// function up through itself, and from then on uses only the pointer that it got.
///
/// ```text
/// cuStreamBeginCapture, version 10010, per-thread flag  ->  cuStreamBeginCapture_v2_ptsz
/// ```
fn hook_for_request(name: &[u8], version: c_int, flags: u64) -> Option<&'static Hook> {
    let revision: &[u8] = match (name, version) {
        (b"cuGetProcAddress" | b"cuGraphExecUpdate" | b"cuGraphExecKernelNodeSetParams", 12_000..)
        | (b"cuGraphInstantiate" | b"cuDevicePrimaryCtxReset" | b"cuDevicePrimaryCtxRelease", 11_000..)
        | (b"cuStreamBeginCapture", 10_010..)
        | (b"cuStreamDestroy" | b"cuCtxDestroy", 4_000..) => b"_v2",
        _ => b"",
    };
    // This closure finds the hook whose name is `name`, followed by the version suffix `revision`, such as `_v2`, and
    // by the suffix `form`, such as `_ptsz`.
    let find = |form: &[u8]| {
        let suffix = |hook: &Hook| hook.name.to_bytes().strip_prefix(name)?.strip_prefix(revision);
        HOOKS.iter().copied().find(|hook| suffix(hook) == Some(form))
    };
    let per_thread_form = if flags & PER_THREAD_FLAG != 0 { find(b"_ptsz") } else { None };
    // Many functions have no `_ptsz` form. Their plain form then serves, whatever the flags say.
    per_thread_form.or_else(|| find(b""))
}

/// If we hook the function whose pointer `cuGetProcAddress` has written to `out`, replaces the pointer with an entry
/// point of our hook (a thunk) that forwards to it. Returns `result` unchanged.
///
/// # Safety
/// `real` must be the real `cuGetProcAddress`, and must have just returned `result` for these arguments.
unsafe fn wrap_answer(
    result: CudaResult,
    real: usize,
    name: *const c_char,
    out: *mut usize,
    version: c_int,
    flags: u64,
) -> CudaResult {
    if !result.is_success() || name.is_null() || out.is_null() {
        return result;
    }
    // SAFETY: `cuGetProcAddress` has just succeeded in reading `name` as a C string.
    let name = unsafe { CStr::from_ptr(name) };
    // SAFETY: `cuGetProcAddress` has just written through `out`.
    let answer = unsafe { &mut *out };
    guard::contain(|| {
        let Some(hook) = hook_for_request(name.to_bytes(), version, flags) else {
            return executables::note_unhooked(name.to_bytes());
        };
        // The job is asking `cuGetProcAddress` for a CUDA version newer than any whose signatures we have checked, so
        // the function may not fit our hook. Hook it only if the driver returns the same pointer for `CHECKED_VERSION`.
        if version > CHECKED_VERSION {
            type Resolver = unsafe extern "C" fn(*const c_char, *mut usize, c_int, u64, Ptr) -> c_int;
            let mut checked = 0;
            // SAFETY: `real` is `cuGetProcAddress` or its `_v2`. Both take the first four arguments, and the fifth,
            // which only `_v2` reads, may be null.
            unsafe {
                std::mem::transmute::<usize, Resolver>(real)(name.as_ptr(), &mut checked, CHECKED_VERSION, flags, 0)
            };
            if checked != *answer {
                return executables::note_unhooked(name.to_bytes());
            }
        }
        *answer = hook.wrap(*answer);
    });
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_and_flags_pick_the_hook() {
        let pick = |name: &str, version, flags| hook_for_request(name.as_bytes(), version, flags).map(|hook| hook.name);
        assert_eq!(pick("cuGetProcAddress", 11_030, 0), Some(c"cuGetProcAddress"));
        assert_eq!(pick("cuGetProcAddress", 12_000, 2), Some(c"cuGetProcAddress_v2"));
        assert_eq!(pick("cuLaunchKernel", 4_000, 0), Some(c"cuLaunchKernel"));
        assert_eq!(pick("cuLaunchKernel", 7_000, 2), Some(c"cuLaunchKernel_ptsz"));
        assert_eq!(pick("cuStreamBeginCapture", 10_010, 2), Some(c"cuStreamBeginCapture_v2_ptsz"));
        assert_eq!(pick("cuStreamBeginCapture", 10_000, 0), None);
        assert_eq!(pick("cuGraphExecKernelNodeSetParams", 10_010, 0), Some(c"cuGraphExecKernelNodeSetParams"));
        assert_eq!(pick("cuGraphExecKernelNodeSetParams", 12_000, 0), Some(c"cuGraphExecKernelNodeSetParams_v2"));
        assert_eq!(pick("cuLaunch", 2_000, 0), None);
    }
}
