//! Our own calls to the CUDA driver. None of them loads the driver or creates a context (rule 2: the library is inert
//! until the job uses it).

use std::ffi::{CStr, c_char, c_int, c_void};

use once_cell::race::OnceBox;
use rangeshim_protocol::journal::GpuLimits;

use crate::base::thread::Thread;
use crate::base::{forks, guard};
pub use crate::cuda::function::Function;
use crate::cuda::kernel_kinds::{self, HandleKind};
use crate::loader::dlsym;

/// A `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Stream(pub usize);

/// A CUDA stream with its GPU. The GPU is kept because a default stream has the same handle on every GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceStream {
    pub stream: Stream,
    pub device: c_int,
}

/// A `CUcontext`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Context(pub usize);

/// A `CUevent`. It records a time, unless [`Driver::new_untimed_event`] made it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct CudaEvent(pub(super) usize);

/// How many blocks a kernel launch has in each dimension. The launch of a whole CUDA graph has zeros.
pub type Grid = [u32; 3];

impl Context {
    pub fn address(self) -> usize {
        self.0
    }
}

impl Stream {
    pub const PER_THREAD: Stream = Stream(2);

    /// Returns a handle that names the same stream in any driver function. `per_thread` says that this handle was
    /// passed to a `_ptsz` function, in which null means the thread's own default stream.
    pub fn resolve(self, per_thread: bool) -> Stream {
        if per_thread && self.0 == 0 { Stream::PER_THREAD } else { self }
    }

    /// Whether this is the null, the legacy or the per-thread default stream. Those handles belong to no context of
    /// their own.
    pub fn is_default(self) -> bool {
        self.0 <= Stream::PER_THREAD.0
    }
}

/// A `CUresult`, as a hooked function of the driver returns it to the job.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct CudaResult(pub c_int);

impl CudaResult {
    pub const SUCCESS: CudaResult = CudaResult(0);
    pub const NOT_FOUND: CudaResult = CudaResult(NOT_FOUND);

    pub fn is_success(self) -> bool {
        self == CudaResult::SUCCESS
    }
}

/// The code of a `CUresult` other than success, from one of our own calls.
pub type Failure = c_int;
pub(super) const NOT_FOUND: Failure = 500;
const NOT_READY: Failure = 600;

/// Defines the struct `$table`, with a pointer to each listed function of the CUDA driver, and a method that calls it.
/// The method gives `NOT_FOUND` if the driver lacks the function.
macro_rules! functions {
    ($table:ident: $($method:ident = $symbol:literal ($($argument:ident: $type:ty),*);)*) => {
        pub struct $table {
            $($method: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        impl $table {
            /// Returns the functions of the CUDA driver, if the job has loaded it.
            pub fn get() -> Option<&'static $table> {
                static TABLE: OnceBox<$table> = OnceBox::new();
                // SAFETY: `with_loaded_driver` passes what `dlopen` has returned for the driver.
                let look_up = |handle| Box::new(unsafe { $table::from_handle(handle) });
                TABLE.get_or_try_init(|| with_loaded_driver(look_up).ok_or(())).ok()
            }

            /// Looks up each function in the CUDA driver.
            ///
            /// # Safety
            /// `handle` must be what `dlopen` returned for the driver.
            unsafe fn from_handle(handle: *mut c_void) -> $table {
                // SAFETY: each symbol has the signature that `cuda.h` gives it, and 0 becomes `None`.
                unsafe {
                    $table {
                        $($method: std::mem::transmute::<usize, Option<unsafe extern "C" fn($($type),*) -> c_int>>(
                            dlsym::lookup(handle, $symbol),
                        ),)*
                    }
                }
            }

            $(#[allow(clippy::too_many_arguments, reason = "the C function has them")]
            fn $method(&self, $($argument: $type),*) -> Result<(), Failure> {
                // SAFETY: the driver writes its results through Rust references. Each stream or context that we pass is
                // live: either the job's current call is using it, or we stop using it when the job destroys it (see
                // `sources::streams` and `sources::contexts`). The same holds for graphs (see `sources::executables`).
                match self.$method.map_or(NOT_FOUND, |function| unsafe { function($($argument),*) }) {
                    0 => Ok(()),
                    failure => Err(failure),
                }
            })*
        }
    };
}
pub(super) use functions;

/// Runs `look_up` on the `dlopen` handle of the CUDA driver, if the job has loaded it.
///
/// The driver is opened by the name `libcuda.so.1`, as the job opens it. Nsight Compute answers such a `dlopen` with
/// its own library, and would not see calls to a `cuProfilerStart` that was taken straight from the driver's file.
pub(super) fn with_loaded_driver<T>(look_up: impl FnOnce(*mut c_void) -> T) -> Option<T> {
    forks::without_forks(|| {
        // SAFETY: the name is a C string, and with RTLD_NOLOAD nothing is loaded.
        let handle = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        let found = (!handle.is_null()).then(|| look_up(handle));
        // SAFETY: this only clears the message that a failed lookup leaves, as when an older driver lacks a function.
        unsafe { libc::dlerror() };
        found
    })
}

functions! {
    Driver:
    profiler_start = c"cuProfilerStart"();
    profiler_stop = c"cuProfilerStop"();
    ctx_get_current = c"cuCtxGetCurrent"(context: &mut Context);
    ctx_get_device = c"cuCtxGetDevice"(device: &mut c_int);
    ctx_get_id = c"cuCtxGetId"(context: Context, id: &mut u64);
    ctx_record_event = c"cuCtxRecordEvent"(context: Context, event: CudaEvent);
    ctx_push = c"cuCtxPushCurrent_v2"(context: Context);
    ctx_pop = c"cuCtxPopCurrent_v2"(context: &mut Context);
    primary_state = c"cuDevicePrimaryCtxGetState"(device: c_int, flags: &mut u32, active: &mut c_int);
    primary_retain = c"cuDevicePrimaryCtxRetain"(context: &mut Context, device: c_int);
    primary_release = c"cuDevicePrimaryCtxRelease_v2"(device: c_int);
    stream_get_ctx = c"cuStreamGetCtx"(stream: Stream, context: &mut Context);
    stream_is_capturing = c"cuStreamIsCapturing"(stream: Stream, status: &mut c_int);
    stream_query = c"cuStreamQuery"(stream: Stream);
    capture_info = c"cuStreamGetCaptureInfo_v2"(
        stream: Stream, status: &mut c_int, id: &mut u64, graph: &mut usize, nodes: usize, count: usize
    );
    device_get_count = c"cuDeviceGetCount"(count: &mut c_int);
    device_get_uuid = c"cuDeviceGetUuid"(uuid: &mut [u8; 16], device: c_int);
    device_get_uuid_v2 = c"cuDeviceGetUuid_v2"(uuid: &mut [u8; 16], device: c_int);
    device_attribute = c"cuDeviceGetAttribute"(value: &mut c_int, attribute: c_int, device: c_int);
    event_create = c"cuEventCreate"(event: &mut CudaEvent, flags: u32);
    event_destroy = c"cuEventDestroy_v2"(event: CudaEvent);
    stream_wait_event = c"cuStreamWaitEvent"(stream: Stream, event: CudaEvent, flags: u32);
    launch_host_func = c"cuLaunchHostFunc"(stream: Stream, function: unsafe extern "C" fn(*mut c_void), data: *mut c_void);
    event_record = c"cuEventRecord"(event: CudaEvent, stream: Stream);
    exchange_capture_mode = c"cuThreadExchangeStreamCaptureMode"(mode: &mut c_int);
    event_query = c"cuEventQuery"(event: CudaEvent);
    event_synchronize = c"cuEventSynchronize"(event: CudaEvent);
    event_elapsed_time = c"cuEventElapsedTime"(milliseconds: &mut f32, start: CudaEvent, end: CudaEvent);
    func_get_name = c"cuFuncGetName"(name: &mut *const c_char, function: Function);
    kernel_get_name = c"cuKernelGetName"(name: &mut *const c_char, function: Function);
    func_get_param_info = c"cuFuncGetParamInfo"(function: Function, index: usize, offset: &mut usize, size: &mut usize);
    kernel_get_param_info = c"cuKernelGetParamInfo"(function: Function, index: usize, offset: &mut usize, size: &mut usize);
}

impl Driver {
    pub fn start_profiler(&self) -> Result<(), Failure> {
        self.profiler_start()
    }

    pub fn stop_profiler(&self) -> Result<(), Failure> {
        self.profiler_stop()
    }

    /// Returns the GPU of this thread's current CUDA context, or `None` if no context is current.
    pub fn current_device(&self) -> Option<c_int> {
        let mut device = 0;
        self.current_context()?;
        self.ctx_get_device(&mut device).ok().map(|()| device)
    }

    pub fn current_context(&self) -> Option<Context> {
        let mut context = Context(0);
        self.ctx_get_current(&mut context).ok().map(|()| context).filter(|context| context.0 != 0)
    }

    /// The context in which this thread's launch on `stream` runs.
    pub fn context_of(&self, stream: Stream) -> Option<Context> {
        // The handle of a default stream belongs to no context, and means the stream of whichever context is current.
        if stream.is_default() {
            return self.current_context();
        }
        let mut context = Context(0);
        self.stream_get_ctx(stream, &mut context).ok().map(|()| context)
    }

    /// Returns the context in which work on this stream of this device runs. NCCL switches device by itself, so the
    /// calling thread's current context may be another GPU's, or none.
    pub fn context_at(&self, DeviceStream { stream, device }: DeviceStream) -> Option<Context> {
        // A stream that the job has created knows its context. A default stream means the current context, if that is
        // on `device`, and is otherwise taken to mean the device's primary context.
        if !stream.is_default() || self.current_device() == Some(device) {
            return self.context_of(stream);
        }
        self.primary_context(device)
    }

    /// Returns an id that changes whenever `context` is destroyed and made again. The handle cannot show that, because
    /// a primary context keeps its handle. Drivers before CUDA 12 give `None`.
    pub fn context_id(&self, context: Context) -> Option<u64> {
        let mut id = 0;
        self.ctx_get_id(context, &mut id).ok().map(|()| id)
    }

    fn has_primary_context(&self, device: c_int) -> bool {
        let mut active = 0;
        self.primary_state(device, &mut 0, &mut active).is_ok() && active != 0
    }

    /// The primary context of `device`, if the job has one.
    pub fn primary_context(&self, device: c_int) -> Option<Context> {
        if !self.has_primary_context(device) {
            return None;
        }
        // The job holds the primary context, so retaining and releasing it neither creates nor destroys it.
        let borrow = || {
            let mut context = Context(0);
            self.primary_retain(&mut context, device).ok()?;
            _ = self.primary_release(device);
            Some(context)
        };
        // We hook `cuDevicePrimaryCtxRelease`. The `in_driver` flag tells that hook that this release is not the job's.
        Thread::with(|thread| thread.in_driver.during(borrow))
    }

    /// Runs `work` with `context` current, and then makes the job's own context current again. If `context` cannot be
    /// made current, `work` runs all the same.
    pub fn within<T>(&self, context: Context, work: impl FnOnce() -> T) -> T {
        let pushed = self.current_context() != Some(context) && self.ctx_push(context).is_ok();
        let result = work();
        if pushed {
            _ = self.ctx_pop(&mut Context(0));
        }
        result
    }

    pub fn is_capturing(&self, stream: Stream) -> bool {
        let mut status = 0;
        self.stream_is_capturing(stream, &mut status).is_ok() && status != 0
    }

    /// Returns the `CUgraph` that `stream` is being captured into, or `None` if it is not being captured.
    pub fn capture_graph(&self, stream: Stream) -> Option<usize> {
        let mut status = 0;
        let mut graph = 0;
        // This is `cuStreamGetCaptureInfo_v2`. The capture's id and dependencies are not needed, and a `status` of 0
        // means no capture.
        self.capture_info(stream, &mut status, &mut 0, &mut graph, 0, 0).ok()?;
        (status != 0 && graph != 0).then_some(graph)
    }

    /// Whether all work on a stream has ended or failed. No stream capture may be under way, because `cuStreamQuery`
    /// would invalidate the capture.
    pub fn is_idle(&self, place: DeviceStream) -> bool {
        let ended = || self.stream_query(place.stream) != Err(NOT_READY);
        self.context_at(place).is_none_or(|context| self.within(context, ended))
    }

    pub fn count_devices(&self) -> c_int {
        let mut count = 0;
        self.device_get_count(&mut count).map_or(0, |()| count)
    }

    /// Whether the driver has what [`Driver::mark_all_work`] needs, as it has from CUDA 12.5 on.
    pub fn can_mark_contexts(&self) -> bool {
        self.ctx_record_event.is_some()
    }

    pub fn can_record_events(&self) -> bool {
        self.event_record.is_some()
    }

    /// Creates a CUDA event in the current context, with timing disabled.
    ///
    /// An event with timing waits in its stream's hardware queue until the work before it has ended. Meanwhile it holds
    /// up all later launches in that hardware queue, even those of other streams. An event without timing holds nothing
    /// up.
    pub fn new_untimed_event(&self) -> Option<CudaEvent> {
        const DISABLE_TIMING: u32 = 2;
        let mut mark = CudaEvent(0);
        self.event_create(&mut mark, DISABLE_TIMING).ok().map(|()| mark)
    }

    /// Creates and records a CUDA event that completes once all work now in `context` has ended, on whatever stream.
    /// The context must be current, and no stream capture may be under way.
    pub fn mark_all_work(&self, context: Context) -> Option<CudaEvent> {
        let mark = self.new_untimed_event()?;
        self.ctx_record_event(context, mark).inspect_err(|_| self.destroy_event(mark)).ok().map(|()| mark)
    }

    /// Returns the UUID by which we tell GPUs apart. MIG instances do not take turns, so each counts as a GPU. Only
    /// `cuDeviceGetUuid_v2` gives an instance's own UUID, and drivers before CUDA 11.4 lack that function.
    pub fn uuid(&self, device: c_int) -> Option<u128> {
        let mut uuid = [0; 16];
        self.device_get_uuid_v2(&mut uuid, device).or_else(|_| self.device_get_uuid(&mut uuid, device)).ok()?;
        Some(u128::from_be_bytes(uuid))
    }

    /// Returns how many SMs `device` has, and the peak bandwidth of its memory.
    pub fn limits(&self, device: c_int) -> GpuLimits {
        // These are values of `CUdevice_attribute`.
        const SMS: c_int = 16;
        const MEMORY_KHZ: c_int = 36;
        const MEMORY_BITS: c_int = 37;
        let [sms, khz, bits] = [SMS, MEMORY_KHZ, MEMORY_BITS].map(|attribute| {
            let mut value = 0;
            self.device_attribute(&mut value, attribute, device).ok().and_then(|()| u64::try_from(value).ok())
        });
        // The factor 2 is there because GPU memory moves data on both edges of its clock.
        GpuLimits {
            sms,
            dram_bytes_a_second: khz.zip(bits).and_then(|(khz, bits)| (2 * 1000 * khz).checked_mul(bits / 8)),
        }
    }

    /// Creates a CUDA event in the current context, with timing enabled.
    pub fn new_timing_event(&self) -> Option<CudaEvent> {
        let mut event = CudaEvent(0);
        self.event_create(&mut event, 0).ok().map(|()| event)
    }

    pub fn record(&self, event: CudaEvent, stream: Stream) -> bool {
        self.event_record(event, stream).is_ok()
    }

    /// Destroys `event`. The driver frees it once the GPU has no more need of it.
    pub fn destroy_event(&self, event: CudaEvent) {
        _ = self.event_destroy(event);
    }

    /// Makes later work on `stream` wait for `event`.
    pub fn make_wait(&self, stream: Stream, event: CudaEvent) -> bool {
        self.stream_wait_event(stream, event, 0).is_ok()
    }

    /// Has a thread of the driver run `work` once the work now on `stream` has ended, and returns whether the driver
    /// accepted that. `work` must not call CUDA, and must end soon.
    pub fn run_on_host<Work: FnOnce() + Send + 'static>(&self, stream: Stream, work: Work) -> bool {
        /// The host function that the driver calls. It runs and frees the boxed closure `work`.
        unsafe extern "C" fn run<Work: FnOnce()>(work: *mut c_void) {
            // `guard::contain` calls the boxed closure, and keeps a panic from unwinding into the driver.
            // SAFETY: `work` is the box that `run_on_host` has passed to the driver, which calls a host function at
            // most once.
            guard::contain(unsafe { Box::from_raw(work.cast::<Work>()) });
        }
        self.launch_host_func(stream, run::<Work>, Box::into_raw(Box::new(work)).cast()).is_ok()
    }

    /// Waits until both CUDA events have completed, and returns the nanoseconds between them.
    pub fn time_between(&self, start: CudaEvent, end: CudaEvent) -> Option<u64> {
        self.event_synchronize(start).and_then(|()| self.event_synchronize(end)).ok()?;
        self.elapsed(start, end)?.try_into().ok()
    }

    /// Whether `event` has completed, or has failed and so never will.
    pub fn has_passed(&self, event: CudaEvent) -> bool {
        self.event_query(event) != Err(NOT_READY)
    }

    /// Returns the nanoseconds between two CUDA events that have completed.
    pub fn elapsed(&self, start: CudaEvent, end: CudaEvent) -> Option<i64> {
        let mut milliseconds = 0.0;
        self.event_elapsed_time(&mut milliseconds, start, end)
            .ok()
            .map(|()| (f64::from(milliseconds) * 1e6).round() as i64)
    }

    /// Runs `work` with this thread's stream capture mode relaxed, so that its CUDA calls cannot invalidate other
    /// threads' captures.
    pub fn beside_captures<T>(&self, work: impl FnOnce() -> T) -> T {
        const RELAXED: c_int = 2;
        let mut mode = RELAXED;
        // The exchange leaves the thread's previous mode in `mode`, so the second exchange restores that mode.
        let changed = self.exchange_capture_mode(&mut mode).is_ok();
        let result = work();
        if changed {
            _ = self.exchange_capture_mode(&mut mode);
        }
        result
    }

    /// Returns the size in bytes of the argument of the kernel `function` with this `index`. It is `None` if the kernel
    /// has fewer arguments, and before CUDA 12.4.
    pub fn argument_size(&self, function: Function, index: usize) -> Option<usize> {
        let mut size = 0;
        let is_known = kernel_kinds::kinds_of(function).iter().any(|kind| match kind {
            HandleKind::Function => self.func_get_param_info(function, index, &mut 0, &mut size).is_ok(),
            HandleKind::Kernel => self.kernel_get_param_info(function, index, &mut 0, &mut size).is_ok(),
        });
        is_known.then_some(size)
    }

    /// Calls `work` with the mangled name of the kernel `function`, or with `None` if the driver cannot tell it, as
    /// before CUDA 12.3.
    pub fn with_kernel_name<T>(&self, function: Function, work: impl FnOnce(Option<&str>) -> T) -> T {
        let mut name = std::ptr::null();
        // The handle may be a `CUfunction` or a `CUkernel`, and each type has its own call for the name. `kinds_of`
        // lists the types that are safe to try.
        let known = kernel_kinds::kinds_of(function).iter().any(|kind| match kind {
            HandleKind::Function => self.func_get_name(&mut name, function).is_ok(),
            HandleKind::Kernel => self.kernel_get_name(&mut name, function).is_ok(),
        });
        // SAFETY: the driver's answer is a C string that lives as long as the kernel is loaded.
        let name = (known && !name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
        work(name.as_deref())
    }
}
