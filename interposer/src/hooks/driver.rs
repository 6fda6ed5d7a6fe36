//! The hooks for the CUDA driver: launches, graphs, contexts, the profiler, and `cuGetProcAddress` (the resolver),
//! through which the CUDA runtime and NCCL find all the others.

use std::ffi::{CStr, c_char, c_int, c_uint};

use super::linked;
use crate::base::{guard, switches};
use crate::cuda::driver::{Context, CudaResult, Function, Grid, Stream};
use crate::cuda::kernel_kinds::HandleKind;
use crate::cuda::{kernel_handles, kernel_skip_cache};
use crate::loader::{ALWAYS_BUSY, Hook, hook};
use crate::sources::contexts::{self, ContextCall};
use crate::sources::{app, captures, graphs, kernels, replays, streams};

type Ptr = usize;

/// The start of `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: Grid,
    block_and_shared: [c_uint; 4],
    stream: Stream,
}

/// Defines the hook and the export for each of a function's symbols. `PER_THREAD` tells the body
/// whether it serves the `_ptsz` form, in which the null stream is the thread's own.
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
    |_, forward| kernels::launch(function, move || (stream.resolve(PER_THREAD), [gx, gy, gz]), forward);

    [cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz](
        function: Function, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint,
        stream: Stream, parameters: Ptr
    ) busy(&switches::LAUNCH_WATCH)
    |_, forward| kernels::launch(function, move || (stream.resolve(PER_THREAD), [gx, gy, gz]), forward);

    [cuLaunchKernelEx, cuLaunchKernelEx_ptsz](config: *const LaunchConfig, function: Function, parameters: Ptr, extra: Ptr)
    busy(&switches::LAUNCH_WATCH) |_, forward| {
        // SAFETY: the driver is about to read the same structure. A null pointer is passed on, for the driver to
        // refuse.
        let given = move || unsafe { config.as_ref() }.map_or((Stream(0), [0; 3]), |config| (config.stream, config.grid));
        kernels::launch(function, move || (given().0.resolve(PER_THREAD), given().1), forward)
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

    // After an unload, the driver may give the handles of the unloaded kernels to other kernels.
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

    [cuGraphInstantiate_v2](out: *mut usize, graph: Ptr, node: Ptr, log: Ptr, length: usize) |_, forward| {
        // SAFETY: the closure runs only after the driver has written through `out`.
        graphs::edit(forward, |graphs| graphs.copy(unsafe { *out }, graph))
    };

    [cuGraphInstantiateWithFlags, cuGraphInstantiateWithParams, cuGraphInstantiateWithParams_ptsz](
        out: *mut usize, graph: Ptr, options: usize
    ) |_, forward| {
        // SAFETY: the closure runs only after the driver has written through `out`.
        graphs::edit(forward, |graphs| graphs.copy(unsafe { *out }, graph))
    };

    [cuGraphClone](out: *mut usize, graph: Ptr) |_, forward| {
        // SAFETY: the closure runs only after the driver has written through `out`.
        graphs::edit(forward, |graphs| graphs.copy(unsafe { *out }, graph))
    };

    [cuGraphExecUpdate](executable: Ptr, graph: Ptr, node: Ptr, result: Ptr) |_, forward| {
        graphs::edit(forward, |graphs| graphs.copy(executable, graph))
    };

    [cuGraphExecUpdate_v2](executable: Ptr, graph: Ptr, result: Ptr) |_, forward| {
        graphs::edit(forward, |graphs| graphs.copy(executable, graph))
    };

    [cuGraphAddChildGraphNode](node: Ptr, graph: Ptr, after: Ptr, count: usize, child: Ptr) |_, forward| {
        graphs::edit(forward, |graphs| graphs.embed(graph, child))
    };

    // A graph is forgotten before it is destroyed, because another thread may be given its address as soon as that is
    // free.
    [cuGraphDestroy, cuGraphExecDestroy](graph: Ptr) |_, forward| {
        guard::contain(|| graphs::forget(graph));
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

    [cuGraphLaunch, cuGraphLaunch_ptsz](executable: Ptr, stream: Stream) |_, forward| {
        replays::replay(executable, stream.resolve(PER_THREAD), forward)
    };

    [cuProfilerStart]() |_, forward| app::start(forward);
    [cuProfilerStop]() |_, forward| app::stop(forward);

    [cuGetProcAddress](name: *const c_char, out: *mut usize, version: c_int, flags: u64) |real, forward| {
        // SAFETY: these are the resolver's own arguments.
        unsafe { wrap_answer(forward(), real, name, out, version, flags) }
    };

    [cuGetProcAddress_v2](name: *const c_char, out: *mut usize, version: c_int, flags: u64, status: Ptr) |real, forward| {
        // SAFETY: these are the resolver's own arguments.
        unsafe { wrap_answer(forward(), real, name, out, version, flags) }
    };
}

/// Finds the thunk for a linked call to the driver, and passes it to `call`. A call that succeeds shows that the driver
/// is initialised and so will never be unloaded, and later calls then jump straight to the thunk. `cuGetProcAddress`
/// also succeeds on an uninitialised driver, so it gets no such shortcut.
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
/// picks the signature, and `flags` picks the default stream. The CUDA runtime also asks `cuGetProcAddress` for itself,
/// and then uses only that answer.
///
/// ```text
/// cuStreamBeginCapture, version 10010, per-thread flag  ->  cuStreamBeginCapture_v2_ptsz
/// ```
fn hook_for_request(name: &[u8], version: c_int, flags: u64) -> Option<&'static Hook> {
    let revision: &[u8] = match (name, version) {
        (b"cuGetProcAddress" | b"cuGraphExecUpdate", 12_000..)
        | (b"cuGraphInstantiate" | b"cuDevicePrimaryCtxReset" | b"cuDevicePrimaryCtxRelease", 11_000..)
        | (b"cuStreamBeginCapture", 10_010..)
        | (b"cuStreamDestroy" | b"cuCtxDestroy", 4_000..) => b"_v2",
        _ => b"",
    };
    let find = |form: &[u8]| {
        let suffix = |hook: &Hook| hook.name.to_bytes().strip_prefix(name)?.strip_prefix(revision);
        HOOKS.iter().copied().find(|hook| suffix(hook) == Some(form))
    };
    let per_thread_form = if flags & PER_THREAD_FLAG != 0 { find(b"_ptsz") } else { None };
    per_thread_form.or_else(|| find(b""))
}

/// Replaces the function pointer that `cuGetProcAddress` has written to `out` with our thunk, if we hook that function.
/// Returns `result` unchanged.
///
/// # Safety
/// The arguments must be those with which the resolver `real` has just returned `result`.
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
    // SAFETY: the resolver has read `name` as a C string.
    let name = unsafe { CStr::from_ptr(name) };
    // SAFETY: the resolver has written through `out`.
    let answer = unsafe { &mut *out };
    guard::contain(|| {
        let Some(hook) = hook_for_request(name.to_bytes(), version, flags) else { return };
        // A newer CUDA may give the name a new signature, which our hook would not fit. So the answer is wrapped only
        // if it is the same function that the checked version gets.
        if version > CHECKED_VERSION {
            type Resolver = unsafe extern "C" fn(*const c_char, *mut usize, c_int, u64, Ptr) -> c_int;
            let mut checked = 0;
            // SAFETY: both resolvers take the first four arguments, and the fifth may be null.
            unsafe {
                std::mem::transmute::<usize, Resolver>(real)(name.as_ptr(), &mut checked, CHECKED_VERSION, flags, 0)
            };
            if checked != *answer {
                return;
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
        assert_eq!(pick("cuLaunch", 2_000, 0), None);
    }
}
