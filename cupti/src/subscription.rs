//! Our subscription to CUPTI's callbacks, through which the job's threads are kept out of CUPTI's way.
//!
//! It has three uses:
//!
//! - CUPTI allows one subscriber in a process, over all copies of it. So subscribing fails if another tool is at work.
//! - A *submission* is a driver call that gives the GPU work: a launch, a copy or a memset. CUPTI builds its record
//!   during the call, and a flush meanwhile frees what the half-built record points to. So submissions are held at
//!   their entry callback while records are switched or flushed. That reaches every caller, however it found the driver.
//! - NVIDIA documents `cuptiFinalize` as safe beside other threads only if each of them calls it from the exit callback
//!   of whatever CUDA call it is in.

use std::ffi::{CStr, c_void};
use std::time::Duration;

use cudarc::cupti::sys::{CUpti_ApiCallbackSite, CUpti_CallbackData};
use parking_lot::{Condvar, Mutex};

use crate::Error;
use crate::activity_api::{ActivityApi, Subscriber};

/// Values of `CUpti_CallbackDomain`.
const DRIVER_API: u32 = 1;
const RUNTIME_API: u32 = 2;

/// How the names of the driver's submissions begin.
const SUBMISSION_PREFIXES: [&str; 4] = ["cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset"];
/// Callback ids of the driver's functions are below this. CUDA 13.5 has about 900.
const CALLBACK_IDS: u32 = 2048;

/// A held thread goes on after this time, taking the holder to be stuck.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

static STATE: Mutex<CallbackState> = Mutex::new(CallbackState::NEW);
static STATE_CHANGED: Condvar = Condvar::new();

struct CallbackState {
    /// The thread that is holding the submissions of all others.
    holder: Option<ThreadMark>,
    /// The threads that are inside a submission.
    submitting: Vec<ThreadMark>,
    /// Set from the request to finalize until one thread has done so.
    finalize_with: Option<ActivityApi>,
    /// How many threads are inside `cuptiFinalize`.
    finalizing: usize,
    finalize_error: Option<Error>,
}

impl CallbackState {
    const NEW: CallbackState =
        CallbackState { holder: None, submitting: Vec::new(), finalize_with: None, finalizing: 0, finalize_error: None };
}

/// Tells live threads apart, without the allocation and the destructor of `std::thread::current`.
#[derive(Clone, Copy, PartialEq)]
struct ThreadMark(usize);

impl ThreadMark {
    fn current() -> ThreadMark {
        thread_local!(static MARK: u8 = const { 0 });
        ThreadMark(MARK.with(|mark| std::ptr::from_ref(mark) as usize))
    }
}

/// While this lives, other threads wait at the entry of their submissions.
pub struct HeldSubmissions(());

impl HeldSubmissions {
    /// Waits for the submissions that are under way to return, and says whether they have.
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

pub(crate) struct Subscription {
    api: ActivityApi,
    subscriber: Subscriber,
}

impl Subscription {
    /// Attaches CUPTI to the process.
    pub fn new(api: ActivityApi) -> Result<Subscription, Error> {
        let mut subscriber = 0;
        *STATE.lock() = CallbackState::NEW;
        // SAFETY: the callback is a function of this library, which is never unloaded, and it reads no user data.
        unsafe { api.subscribe(&mut subscriber, on_api_call, 0)? };
        Ok(Subscription { api, subscriber })
    }

    /// Asks for the callbacks of submissions. Those of other calls would only slow the job.
    pub fn follow_submissions(&self) -> Result<(), Error> {
        let mut is_any_followed = false;
        for id in 1..CALLBACK_IDS {
            let mut name = std::ptr::null();
            // SAFETY: CUPTI refuses an id that it does not know, and otherwise gives a C string that it keeps.
            let name = unsafe {
                if self.api.callback_name(DRIVER_API, id, &mut name).is_err() || name.is_null() {
                    continue;
                }
                CStr::from_ptr(name).to_bytes()
            };
            if SUBMISSION_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes())) {
                // CUPTI 13.5 names some ids that it refuses to enable.
                // SAFETY: the subscriber is valid for as long as `self` lives.
                is_any_followed |= unsafe { self.api.enable_callback(1, self.subscriber, DRIVER_API, id) }.is_ok();
            }
        }
        if is_any_followed { Ok(()) } else { Err(Error::Other("this CUPTI has no callbacks for launches".into())) }
    }

    pub fn hold_submissions(&self) -> HeldSubmissions {
        STATE.lock().holder = Some(ThreadMark::current());
        HeldSubmissions(())
    }

    /// Detaches CUPTI, which waits for the GPU. `call_the_driver` must make a driver call that does nothing, so that an
    /// exit callback comes even if the job makes no call.
    pub fn finalize(self, call_the_driver: impl FnOnce()) -> Result<(), Error> {
        for domain in [DRIVER_API, RUNTIME_API] {
            // SAFETY: the subscriber is valid until the request below.
            _ = unsafe { self.api.enable_domain(1, self.subscriber, domain) };
        }
        STATE.lock().finalize_with = Some(self.api);
        call_the_driver();
        // This does nothing unless CUPTI has made no callback for that call.
        finalize_if_requested();
        let mut state = STATE.lock();
        STATE_CHANGED.wait_while_for(&mut state, |state| state.finalizing != 0, LONGEST_HOLD);
        let error = state.finalize_error.take();
        drop(state);
        // Finalizing closes CUPTI's handle on the driver. `cuptiProfilerInitialize` does not open it again, and would fail
        // from now on, for our counters and for the job's. This question does open it, and attaches nothing.
        // SAFETY: the function writes one number.
        _ = unsafe { self.api.virtualization_mode(0, &mut 0) };
        error.map_or(Ok(()), Err)
    }

    /// Lets another tool subscribe, and leaves CUPTI attached.
    pub fn cancel(self) {
        // SAFETY: the subscriber is valid, and is not used again.
        _ = unsafe { self.api.unsubscribe(self.subscriber) };
    }
}

/// Runs on the job's threads, at the entry and the exit of their CUDA calls.
///
/// # Safety
/// `details` must be the `CUpti_CallbackData` of a driver or runtime call.
unsafe extern "C" fn on_api_call(_: *mut c_void, _: u32, _: u32, details: *const c_void) {
    // SAFETY: only callbacks of those two domains are enabled.
    match unsafe { (*details.cast::<CUpti_CallbackData>()).callbackSite } {
        CUpti_ApiCallbackSite::CUPTI_API_ENTER => enter_submission(),
        _ => {
            leave_submission();
            finalize_if_requested();
        }
    }
}

fn enter_submission() {
    let thread = ThreadMark::current();
    let mut state = STATE.lock();
    let must_wait =
        |state: &mut CallbackState| state.holder.is_some_and(|holder| holder != thread) && !state.submitting.contains(&thread);
    STATE_CHANGED.wait_while_for(&mut state, must_wait, LONGEST_HOLD);
    state.submitting.push(thread);
}

/// A call that began before its callback was enabled has an exit and no entry.
fn leave_submission() {
    let thread = ThreadMark::current();
    let mut state = STATE.lock();
    if let Some(place) = state.submitting.iter().position(|inside| *inside == thread) {
        state.submitting.swap_remove(place);
        STATE_CHANGED.notify_all();
    }
}

fn finalize_if_requested() {
    let mut state = STATE.lock();
    let Some(api) = state.finalize_with else { return };
    state.finalizing += 1;
    drop(state);
    // SAFETY: the function takes no argument, and CUPTI expects several threads to call it at once.
    let outcome = unsafe { api.finalize() };
    let mut state = STATE.lock();
    if state.finalize_with.take().is_some() {
        state.finalize_error = outcome.err();
    }
    state.finalizing -= 1;
    STATE_CHANGED.notify_all();
}
