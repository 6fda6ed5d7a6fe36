//! The functions of CUPTI that tracing calls, looked up once.
//!
//! Looking up a function takes the dynamic loader's lock. We turn tracing on and off while we keep the job's threads
//! waiting, and one of those threads may hold that lock. A lookup at that time could deadlock, so all are done earlier.

use std::ffi::{c_char, c_int, c_void};

use crate::buffers::{Give, Take};
use crate::{Cupti, Error};

/// A `CUpti_SubscriberHandle`.
pub type Subscriber = usize;
/// A `CUpti_CallbackFunc`: user data, domain, callback id and the call's details.
pub type ApiCallback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);

/// The API version of CUPTI 13.0.48, which came with CUDA 13.0 before any update. This version corrupts the heap within
/// a few hundred starts and stops of tracing, however those are done, if other threads call CUDA meanwhile. The CUPTIs
/// of 12.8 and 13.0 Update 1 do not.
const CUDA_13_0: u32 = 130_000;

/// Refuses the one version of CUPTI whose detaching is known to crash a job.
fn check_version(cupti: &Cupti) -> Result<(), Error> {
    if cupti.version != Some(CUDA_13_0) {
        return Ok(());
    }
    Err(Error::Other(
        "the CUPTI of CUDA 13.0 can crash a job as it detaches. That of 13.0 Update 1 does not: get it with `pip install \
         --target DIR nvidia-cuda-cupti==13.0.85`, and pass --cupti DIR/nvidia/cu13/lib"
            .into(),
    ))
}

/// Defines [`ActivityApi`] from a list of CUPTI's functions. Each gets a pointer, and a method that calls it and turns
/// a failure into an [`Error`].
macro_rules! functions {
    ($($method:ident = $symbol:ident($($argument:ident: $type:ty),*);)*) => {
        /// Pointers to the CUPTI functions that tracing needs, so that calling one never takes the dynamic loader's
        /// lock.
        #[derive(Clone, Copy)]
        pub struct ActivityApi {
            $($method: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        impl ActivityApi {
            /// Looks up the tracing functions without calling any, so CUPTI stays detached. Fails if `cupti` lacks one,
            /// or is a version that is not safe to trace with.
            pub fn of(cupti: &'static Cupti) -> Result<ActivityApi, Error> {
                check_version(cupti)?;
                // SAFETY: each signature is the one in CUPTI's headers.
                unsafe { Ok(ActivityApi { $($method: cupti.function(stringify!($symbol))?,)* }) }
            }

            $(
                /// Calls the CUPTI function, and turns a result other than success into an error.
                ///
                /// # Safety
                /// Handles and raw pointers must be valid for the function, and callbacks must last as long as the
                /// process.
                pub(crate) unsafe fn $method(&self, $($argument: $type),*) -> Result<(), Error> {
                    // SAFETY: the caller vouches for the arguments, and CUPTI is never unloaded.
                    match unsafe { (self.$method)($($argument),*) } {
                        0 => Ok(()),
                        code => Err(Error::Call { function: stringify!($symbol), code }),
                    }
                }
            )*
        }
    };
}

functions! {
    subscribe = cuptiSubscribe(subscriber: &mut Subscriber, callback: ApiCallback, data: usize);
    unsubscribe = cuptiUnsubscribe(subscriber: Subscriber);
    callback_name = cuptiGetCallbackName(domain: u32, id: u32, name: &mut *const c_char);
    enable_callback = cuptiEnableCallback(enable: u32, subscriber: Subscriber, domain: u32, id: u32);
    enable_domain = cuptiEnableDomain(enable: u32, subscriber: Subscriber, domain: u32);
    register_buffers = cuptiActivityRegisterCallbacks(give: Give, take: Take);
    enable_kind = cuptiActivityEnable(kind: u32);
    disable_kind = cuptiActivityDisable(kind: u32);
    flush_all = cuptiActivityFlushAll(flags: u32);
    next_record = cuptiActivityGetNextRecord(buffer: *mut u8, used: usize, record: &mut *const u32);
    dropped_records = cuptiActivityGetNumDroppedRecords(context: usize, stream: u32, count: &mut usize);
    timestamp = cuptiGetTimestamp(time: &mut u64);
    stream_id = cuptiGetStreamIdEx(context: usize, stream: usize, is_per_thread: u8, id: &mut u32);
    finalize = cuptiFinalize();
    virtualization_mode = cuptiDeviceVirtualizationMode(device: c_int, mode: &mut u32);
}

impl ActivityApi {
    /// Returns the address of each activity record in a buffer that CUPTI has filled.
    ///
    /// # Safety
    /// CUPTI must have returned `buffer` with `used` bytes filled, and it must outlive the iterator.
    pub(crate) unsafe fn records_in(self, buffer: *mut u8, used: usize) -> impl Iterator<Item = *const u32> {
        let mut record = std::ptr::null();
        // SAFETY: the caller vouches for the buffer, and `record` is null or what the previous `next_record` wrote.
        std::iter::from_fn(move || unsafe { self.next_record(buffer, used, &mut record) }.ok().map(|()| record))
    }
}
