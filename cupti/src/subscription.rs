//! Our subscription to CUPTI's callbacks, by which we pause the job's threads at moments when their CUDA calls could
//! crash CUPTI.
//!
//! The subscription has three uses:
//!
//! - CUPTI allows one subscriber in a process, over all copies of it. So subscribing fails if another tool uses CUPTI.
//! - A *submission* is a driver call that gives the GPU work: a launch, a copy or a memset. CUPTI builds the call's
//!   activity record during the call, and a flush meanwhile frees what the half-built record points to. So we make
//!   submissions wait in their entry callback while recording is turned on or off, or flushed. Unlike our hooks, the
//!   callback reaches every caller, however it found the driver.
//! - NVIDIA documents `cuptiFinalize` as safe beside other threads only if each of them calls it from the exit callback
//!   of whatever CUDA call it is in.

use std::ffi::{CStr, c_void};
use std::time::Duration;

use cudarc::cupti::sys::{CUpti_ApiCallbackSite, CUpti_CallbackData};
use parking_lot::{Condvar, Mutex};

use crate::Error;
use crate::activity_api::{ActivityApi, Subscriber};

// Values of `CUpti_CallbackDomain`.
const DRIVER_API: u32 = 1;
const RUNTIME_API: u32 = 2;

/// The first argument of `cuptiEnableCallback` and `cuptiEnableDomain` that turns callbacks on.
const ENABLE: u32 = 1;

/// The prefixes of the driver functions that give the GPU work, which are called submissions here.
const SUBMISSION_PREFIXES: [&str; 4] = ["cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset"];
/// CUPTI's callback ids for driver functions are all below this number. CUDA 13.5 has about 900.
const CALLBACK_IDS: u32 = 2048;

/// A thread of the job waits at most this long in our CUPTI callback. It then assumes that the thread which told it to
/// wait is stuck, and goes on.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

static STATE: Mutex<CallbackState> = Mutex::new(CallbackState::NEW);
static STATE_CHANGED: Condvar = Condvar::new();

/// The state shared between the thread that starts and stops tracing, and the job's threads in our CUPTI callback.
struct CallbackState {
    /// The thread, if any, that is now making all others wait before their launches, copies and memsets.
    holder: Option<ThreadMark>,
    /// The threads that are inside a launch, a copy or a memset.
    submitting: Vec<ThreadMark>,
    /// The CUPTI that is to be detached with `cuptiFinalize`. It is `Some` from when we request the detach until the
    /// first thread has returned from that call.
    finalize_with: Option<ActivityApi>,
    /// How many threads are inside `cuptiFinalize`.
    finalizing: usize,
    finalize_error: Option<Error>,
}

impl CallbackState {
    const NEW: CallbackState = CallbackState {
        holder: None,
        submitting: Vec::new(),
        finalize_with: None,
        finalizing: 0,
        finalize_error: None,
    };
}

/// Identifies a live thread by the address of a thread-local. Unlike `std::thread::current`, this allocates nothing and
/// registers no destructor.
#[derive(Clone, Copy, PartialEq)]
struct ThreadMark(usize);

impl ThreadMark {
    fn current() -> ThreadMark {
        thread_local!(static MARK: u8 = const { 0 });
        ThreadMark(MARK.with(|mark| std::ptr::from_ref(mark) as usize))
    }
}

/// While this guard lives, other threads wait at the start of any launch, copy or memset.
pub struct HeldSubmissions(());

impl HeldSubmissions {
    /// Waits up to `timeout` for the launches, copies and memsets that are already under way. Returns whether all have
    /// returned from the driver.
    pub fn await_returns(&self, timeout: Duration) -> bool {
        let mut state = STATE.lock();
        STATE_CHANGED.wait_while_for(&mut state, |state| !state.submitting.is_empty(), timeout);
        state.submitting.is_empty()
    }
}

impl Drop for HeldSubmissions {
    fn drop(&mut self) {
        STATE.lock().holder = None;
        STATE_CHANGED.notify_all();
    }
}

/// Our subscription to CUPTI's callbacks. CUPTI allows only one in a process.
pub(crate) struct Subscription {
    api: ActivityApi,
    subscriber: Subscriber,
}

impl Subscription {
    /// Subscribes to CUPTI's callbacks, which attaches CUPTI to the process. Fails if another tool is the subscriber.
    pub fn new(api: ActivityApi) -> Result<Subscription, Error> {
        let mut subscriber = 0;
        // The state that our callback shares between threads is global, so whatever an earlier subscription left there
        // is cleared.
        *STATE.lock() = CallbackState::NEW;
        // SAFETY: the callback is a function of this library, which is never unloaded, and it reads no user data.
        unsafe { api.subscribe(&mut subscriber, on_api_call, 0)? };
        Ok(Subscription { api, subscriber })
    }

    /// Enables CUPTI's callbacks for launches, copies and memsets. Callbacks for other calls would only slow the job.
    pub fn follow_submissions(&self) -> Result<(), Error> {
        let mut is_any_followed = false;
        // Every possible id of a driver function is tried, and `is_submission` picks the wanted ones by name.
        for id in (1..CALLBACK_IDS).filter(|id| self.is_submission(*id)) {
            // SAFETY: the subscriber is valid for as long as `self` lives.
            let outcome = unsafe { self.api.enable_callback(ENABLE, self.subscriber, DRIVER_API, id) };
            // A failure for one id is not an error, since CUPTI 13.5 names some callback ids that it refuses to enable.
            is_any_followed |= outcome.is_ok();
        }
        if is_any_followed { Ok(()) } else { Err(Error::Other("this CUPTI has no callbacks for launches".into())) }
    }

    /// Whether the driver function with CUPTI's callback `id` is a launch, a copy or a memset, going by its name.
    fn is_submission(&self, id: u32) -> bool {
        let mut name = std::ptr::null();
        // SAFETY: CUPTI refuses an id that it does not know, and otherwise writes one pointer through the reference.
        let outcome = unsafe { self.api.callback_name(DRIVER_API, id, &mut name) };
        if outcome.is_err() || name.is_null() {
            return false;
        }
        // SAFETY: `name` is not null, and is a C string that CUPTI keeps.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        SUBMISSION_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    }

    /// Makes other threads wait at the start of any launch, copy or memset, until the returned guard is dropped.
    pub fn hold_submissions(&self) -> HeldSubmissions {
        STATE.lock().holder = Some(ThreadMark::current());
        HeldSubmissions(())
    }

    /// Detaches CUPTI with `cuptiFinalize`, which waits for the GPU and is meant to be called from the exit callback of
    /// a CUDA call. `call_the_driver` must make a driver call that does nothing, so that such a callback comes even if
    /// the job makes no call.
    pub fn finalize(self, call_the_driver: impl FnOnce()) -> Result<(), Error> {
        // Each thread must call `cuptiFinalize` at the exit of whatever CUDA call it is in, so callbacks are now
        // enabled for all driver and runtime functions.
        for domain in [DRIVER_API, RUNTIME_API] {
            // SAFETY: the subscriber is valid until `cuptiFinalize`, which has not been requested yet.
            _ = unsafe { self.api.enable_domain(ENABLE, self.subscriber, domain) };
        }
        // This requests the detach of CUPTI: from now on, any thread that leaves a CUDA call runs `cuptiFinalize` in
        // our callback.
        STATE.lock().finalize_with = Some(self.api);
        call_the_driver();
        // Normally our exit callback has run `cuptiFinalize` by now, at the end of the dummy driver call that was just
        // made. If CUPTI made no such callback, `cuptiFinalize` is run here.
        finalize_if_requested();
        let mut state = STATE.lock();
        // Other threads may still be inside `cuptiFinalize`, and `finalizing` counts them. The wait is bounded in case
        // one is stuck.
        STATE_CHANGED.wait_while_for(&mut state, |state| state.finalizing != 0, LONGEST_HOLD);
        let error = state.finalize_error.take();
        drop(state);
        // `cuptiFinalize` closes CUPTI's handle on the driver. `cuptiProfilerInitialize` does not reopen the handle,
        // and so would fail from now on, whether we or the job call it to collect counters. Asking for a device's
        // virtualization mode does reopen the handle, without attaching CUPTI.
        // SAFETY: the function takes a device number, and writes one `u32` through the reference.
        _ = unsafe { self.api.virtualization_mode(0, &mut 0) };
        error.map_or(Ok(()), Err)
    }

    /// Lets another tool subscribe, and leaves CUPTI attached.
    pub fn cancel(self) {
        // SAFETY: the subscriber is valid, and is not used again.
        _ = unsafe { self.api.unsubscribe(self.subscriber) };
    }
}

/// CUPTI calls this on the job's threads, at the entry and the exit of their launches, copies and memsets
/// ("submissions"), and of all CUDA calls once a detach is requested. At the entry, it makes the thread wait while
/// another thread has a [`HeldSubmissions`] guard, as when that thread flushes CUPTI's records. At the exit, it
/// detaches CUPTI if that has been requested.
///
/// # Safety
/// `details` must be the `CUpti_CallbackData` of a driver or runtime call.
unsafe extern "C" fn on_api_call(_: *mut c_void, _: u32, _: u32, details: *const c_void) {
    // SAFETY: only driver and runtime callbacks are enabled, and the details of both are a `CUpti_CallbackData`.
    match unsafe { (*details.cast::<CUpti_CallbackData>()).callbackSite } {
        CUpti_ApiCallbackSite::CUPTI_API_ENTER => enter_submission(),
        _ => {
            leave_submission();
            finalize_if_requested();
        }
    }
}

/// Records that this thread is inside a launch, a copy or a memset. The thread first waits while another has a
/// [`HeldSubmissions`] guard, unless this CUDA call is nested in one that is already under way.
fn enter_submission() {
    let thread = ThreadMark::current();
    let mut state = STATE.lock();
    // Our tracing thread (the `holder`) pauses other threads' launches, copies and memsets while it turns CUPTI's
    // recording on or flushes it. A thread that is already inside such a call (`submitting`) is not paused in a nested
    // one, because the holder is waiting for the outer call to return.
    let must_wait = |state: &mut CallbackState| {
        state.holder.is_some_and(|holder| holder != thread) && !state.submitting.contains(&thread)
    };
    // The pause of this launch, copy or memset is bounded, so that the job goes on even if our thread that starts and
    // stops tracing is stuck.
    STATE_CHANGED.wait_while_for(&mut state, must_wait, LONGEST_HOLD);
    state.submitting.push(thread);
}

/// Records that this thread has left a launch, a copy or a memset. Its entry may never have been recorded, since a call
/// that began before we enabled its callbacks gets only the exit callback.
fn leave_submission() {
    let thread = ThreadMark::current();
    let mut state = STATE.lock();
    if let Some(place) = state.submitting.iter().position(|inside| *inside == thread) {
        // `submitting` lists a thread once for each launch, copy or memset that it is inside. Such calls can be nested,
        // so only one entry is removed.
        state.submitting.swap_remove(place);
        STATE_CHANGED.notify_all();
    }
}

/// Calls `cuptiFinalize` if a detach of CUPTI has been requested. Several threads may do so at once. The first to
/// finish clears the request, and keeps any error for the thread that requested the detach.
fn finalize_if_requested() {
    let mut state = STATE.lock();
    // `finalize_with` is `Some` only while a detach of CUPTI has been requested and no thread has finished it.
    let Some(api) = state.finalize_with else { return };
    // The thread that requested the detach waits until this count of threads inside `cuptiFinalize` is 0 again.
    state.finalizing += 1;
    drop(state);
    // SAFETY: `cuptiFinalize` takes no argument, and CUPTI expects several threads to call it at once.
    let outcome = unsafe { api.finalize() };
    let mut state = STATE.lock();
    if state.finalize_with.take().is_some() {
        state.finalize_error = outcome.err();
    }
    state.finalizing -= 1;
    STATE_CHANGED.notify_all();
}
