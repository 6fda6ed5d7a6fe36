//! Attaches CUPTI to record kernels and copies, and detaches it again. A process has one tracer at a time.
//!
//! Only `cuptiFinalize` ends the slowdown that an attached CUPTI causes. We never turn kernel records off before
//! calling it, for three reasons. Turning them off can deadlock a CUPTI older than 13.0 Update 1. A graph that is
//! launched after that and before `cuptiFinalize` fails at its next launch. And a thread that is inside a launch while
//! they are turned off is never recorded again.

use std::ffi::c_void;
use std::time::Duration;

use parking_lot::Mutex;
use rangeshim_protocol::journal;
use rangeshim_protocol::trace::{self, Trace};

use crate::Error;
use crate::activity_api::ActivityApi;
use crate::buffers::BUFFERS;
use crate::handover;
use crate::records::{CONCURRENT_KERNEL, COPY_KINDS, Records};
use crate::subscription::{HeldSubmissions, Subscription};

/// `CUPTI_ACTIVITY_FLAG_FLUSH_FORCED`: also return the buffers that hold a record which will never be complete.
const FLUSH_FORCED: u32 = 1;

/// Before it turns recording on, [`Tracer::start`] waits at most this long for other threads to return from driver
/// calls, such as `cuMemcpy`, that give the GPU work.
const COPY_TIMEOUT: Duration = Duration::from_secs(1);

/// How many times CUPTI's clock is compared with the host's, since a thread can be preempted during any one try.
const CLOCK_COMPARISONS: usize = 4;

/// The trace that is being recorded. While this is `None`, CUPTI's records are thrown away.
static RECORDING: Mutex<Option<Recording>> = Mutex::new(None);

/// What CUPTI's buffer callback needs to add records to a trace.
struct Recording {
    records: Records,
    api: ActivityApi,
}

/// One moment on both the host's clock and CUPTI's, in nanoseconds. Values sort with the least `uncertainty` first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ClockComparison {
    /// How long it took to read CUPTI's clock. The readings of the host's clock and of CUPTI's were taken at most this
    /// far apart.
    uncertainty: u64,
    time_of_day: u64,
    cupti_time: u64,
}

/// Records this process's kernels and copies through CUPTI. A tracer must be ended with [`Tracer::detach`] or
/// [`Tracer::abandon`].
pub struct Tracer {
    api: ActivityApi,
    subscription: Subscription,
}

impl Tracer {
    /// Attaches CUPTI to this process. Fails, and changes nothing, if another tool already uses any copy of CUPTI here.
    pub fn attach(api: ActivityApi) -> Result<Tracer, Error> {
        Ok(Tracer { api, subscription: Subscription::new(api)? })
    }

    /// Begins to record kernels and copies. Returns the time of day that is time 0 in the trace, in nanoseconds since
    /// the Unix epoch. The GPU must be idle.
    pub fn start(&self) -> Result<u64, Error> {
        // CUPTI builds the activity record of a launch, a copy or a memset (a "submission") during that call, so
        // recording must not be turned on while another thread is inside one. This enables our callback for those
        // calls, in which we can make new ones wait.
        self.subscription.follow_submissions()?;
        // New launches, copies and memsets wait until this function ends, and those under way get time to return.
        let held = self.hold_submissions();
        held.await_returns(COPY_TIMEOUT);
        // SAFETY: both callbacks are functions of this library, which is never unloaded.
        unsafe { self.api.register_buffers(give_buffer, take_buffer)? };
        for kind in [CONCURRENT_KERNEL].into_iter().chain(COPY_KINDS) {
            // SAFETY: `cuptiActivityEnable` takes only a number.
            unsafe { self.api.enable_kind(kind)? };
        }
        let now = self.compare_clocks()?;
        let trace = Trace { format: trace::FORMAT, from: now.time_of_day, ..Trace::default() };
        // CUPTI stamps activity records by its own clock. Its present time is subtracted from theirs, so that the
        // trace's times count from now.
        let records = Records::new(trace, now.cupti_time);
        *RECORDING.lock() = Some(Recording { records, api: self.api });
        Ok(now.time_of_day)
    }

    /// Reads the time of day and CUPTI's clock at one moment. It tries a few times and keeps the quickest try, which is
    /// the most exact. Both times are in nanoseconds.
    fn compare_clocks(&self) -> Result<ClockComparison, Error> {
        let mut best = ClockComparison { uncertainty: u64::MAX, time_of_day: 0, cupti_time: 0 };
        for _ in 0..CLOCK_COMPARISONS {
            let mut cupti_time = 0u64;
            let before = journal::now();
            // SAFETY: `cuptiGetTimestamp` writes one `u64` through the reference.
            unsafe { self.api.timestamp(&mut cupti_time)? };
            let took = journal::now().saturating_sub(before);
            // `min` keeps the reading of both clocks that took the least time. CUPTI is assumed to have read its clock
            // halfway through that time.
            best = best.min(ClockComparison { uncertainty: took, time_of_day: before + took / 2, cupti_time });
        }
        Ok(best)
    }

    /// Makes other threads wait at the start of any launch, copy or memset, until the returned guard is dropped.
    pub fn hold_submissions(&self) -> HeldSubmissions {
        self.subscription.hold_submissions()
    }

    /// Collects the trace and detaches CUPTI. `held` is the guard that makes other threads wait before their launches
    /// and copies. The GPU must be idle, and the caller must have waited with `held.await_returns` for all such calls
    /// that were under way.
    ///
    /// The guard is released before the detach. So until this returns, the caller needs another way to stop launches of
    /// kernels and graphs. Copies may resume, and are not recorded.
    ///
    /// `call_the_driver` must make a driver call that does nothing; CUPTI is detached from that call's exit callback.
    /// The returned trace is complete even if detaching fails.
    pub fn detach(self, held: HeldSubmissions, call_the_driver: impl FnOnce()) -> (Trace, Result<(), Error>) {
        // The trace ends now, in nanoseconds since the Unix epoch.
        let to = journal::now();
        // This gets the count of activity records that CUPTI itself has lost.
        let mut dropped = 0;
        // SAFETY: these functions take only numbers, and a live reference to `dropped`. A null context means every
        // context.
        unsafe {
            // The flush makes CUPTI return all its buffers, whose records our callback adds to the trace.
            _ = self.api.flush_all(FLUSH_FORCED);
            _ = self.api.dropped_records(0, 0, &mut dropped);
            // Kernel records are left on until `cuptiFinalize`. Turning them off can deadlock an older CUPTI, and makes
            // a graph that is launched meanwhile fail at its next launch.
            for kind in COPY_KINDS {
                _ = self.api.disable_kind(kind);
            }
        }
        let trace = RECORDING.lock().take().map(|recording| recording.records.trace).unwrap_or_default();
        // `held` has kept other threads out of launches and copies while CUPTI's buffers were flushed, because a flush
        // frees memory that the half-built records of such calls point to. Those threads may now go on.
        drop(held);
        let outcome = self.subscription.finalize(call_the_driver);
        if outcome.is_ok() {
            // A detached CUPTI asks for no more record buffers, so those that we kept for reuse are freed.
            BUFFERS.lock().free_returned();
        }
        (Trace { to, dropped: trace.dropped + dropped as u64, ..trace }, outcome)
    }

    /// Throws away the trace so far, and every record that CUPTI delivers from now on.
    pub fn discard_records(&self) {
        *RECORDING.lock() = None;
    }

    /// Ends tracing but leaves CUPTI attached. This is for when the job's own profiler starts, and there is no safe
    /// moment to detach CUPTI first.
    pub fn abandon(self) {
        self.discard_records();
        handover::expect_successor(self.api);
        self.subscription.cancel();
    }
}

impl ActivityApi {
    /// Returns the id by which activity records name a CUDA stream. A null `stream` means the legacy default stream, or
    /// the thread's own default stream if `is_per_thread`.
    ///
    /// # Safety
    /// The context and the stream must be live handles of the driver's. CUPTI must already be attached, because the
    /// call would otherwise attach it.
    pub unsafe fn number_of_stream(&self, context: usize, stream: usize, is_per_thread: bool) -> Result<u32, Error> {
        let mut id = 0;
        // SAFETY: the caller vouches that the context and the stream are live.
        unsafe { self.stream_id(context, stream, is_per_thread.into(), &mut id)? };
        Ok(id)
    }
}

/// CUPTI calls this to get an empty buffer for its activity records.
///
/// # Safety
/// All three pointers must be valid to write through.
unsafe extern "C" fn give_buffer(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    let (address, bytes) = BUFFERS.lock().lend();
    // SAFETY: CUPTI passes three pointers that are valid to write through.
    unsafe {
        *buffer = address;
        *size = bytes;
        // CUPTI takes a limit of 0 records to mean as many as fit.
        *most_records = 0;
    }
}

/// CUPTI calls this to return a buffer of activity records. They are added to the trace, and the buffer is kept for
/// reuse.
///
/// # Safety
/// `buffer` must be null, or a buffer from [`give_buffer`] of which CUPTI has filled `used` bytes.
unsafe extern "C" fn take_buffer(_: *mut c_void, _: u32, buffer: *mut u8, _: usize, used: usize) {
    if buffer.is_null() {
        return;
    }
    if let Some(Recording { records, api }) = &mut *RECORDING.lock() {
        // SAFETY: CUPTI has just returned the buffer, and `records_in` yields only the records in it.
        unsafe { api.records_in(buffer, used).for_each(|record| records.add(record)) };
    }
    BUFFERS.lock().take_back(buffer);
}
