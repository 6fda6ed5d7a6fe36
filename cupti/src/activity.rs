//! Attaches CUPTI to record kernels and copies, and detaches it again. A process has one tracer at a time.
//!
//! Only `cuptiFinalize` gives a job its speed back. Kernel records are never turned off before it, for three reasons:
//! that can deadlock CUPTI before 13.0 Update 1; a graph that is launched between the two fails at its next launch; and a
//! thread that is inside a launch then is never recorded again.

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

/// How long starting waits for a copy that another thread has just begun.
const COPY_TIMEOUT: Duration = Duration::from_secs(1);

/// The trace that is being filled. Without one, records are thrown away.
static RECORDS: Mutex<Option<(Records, ActivityApi)>> = Mutex::new(None);

/// CUPTI, attached to this process. It must end in [`Tracer::detach`] or [`Tracer::abandon`].
pub struct Tracer {
    api: ActivityApi,
    subscription: Subscription,
}

impl Tracer {
    /// Fails, and changes nothing, if another tool uses a CUPTI in this process.
    pub fn attach(api: ActivityApi) -> Result<Tracer, Error> {
        Ok(Tracer { api, subscription: Subscription::new(api)? })
    }

    /// Begins to record, and returns the time of day from which the trace counts. The GPU must be idle.
    pub fn start(&self) -> Result<u64, Error> {
        self.subscription.follow_submissions()?;
        let held = self.hold_submissions();
        held.await_returns(COPY_TIMEOUT);
        // SAFETY: both callbacks are functions of this library, which is never unloaded.
        unsafe { self.api.register_buffers(give_buffer, take_buffer)? };
        for kind in [CONCURRENT_KERNEL].into_iter().chain(COPY_KINDS) {
            // SAFETY: the function takes a number.
            unsafe { self.api.enable_kind(kind)? };
        }
        let (from, cupti_time) = self.read_both_clocks()?;
        let records = Records::new(Trace { format: trace::FORMAT, from, ..Trace::default() }, cupti_time);
        *RECORDS.lock() = Some((records, self.api));
        Ok(from)
    }

    /// The time of day, and CUPTI's time at that moment. Of a few tries, the quickest is the most exact.
    fn read_both_clocks(&self) -> Result<(u64, u64), Error> {
        let mut best = (u64::MAX, 0, 0);
        for _ in 0..4 {
            let (before, mut theirs) = (journal::now(), 0u64);
            // SAFETY: the function writes one such number.
            unsafe { self.api.timestamp(&mut theirs)? };
            let took = journal::now().saturating_sub(before);
            best = best.min((took, before + took / 2, theirs));
        }
        Ok((best.1, best.2))
    }

    /// Keeps other threads from giving the GPU more work of any kind.
    pub fn hold_submissions(&self) -> HeldSubmissions {
        self.subscription.hold_submissions()
    }

    /// Collects the trace and detaches CUPTI. The `held` submissions must have returned, and the GPU must be idle. The
    /// caller keeps kernels and graphs from being launched until this returns; copies go on, unrecorded.
    ///
    /// `call_the_driver` must make a driver call that does nothing. The trace is whole even if there is an error.
    pub fn detach(self, held: HeldSubmissions, call_the_driver: impl FnOnce()) -> (Trace, Result<(), Error>) {
        let to = journal::now();
        let mut dropped = 0;
        // SAFETY: these take numbers, and write one. The null context stands for all.
        unsafe {
            _ = self.api.flush_all(FLUSH_FORCED);
            _ = self.api.dropped_records(0, 0, &mut dropped);
            for kind in COPY_KINDS {
                _ = self.api.disable_kind(kind);
            }
        }
        let trace = RECORDS.lock().take().map(|(records, _)| records.trace).unwrap_or_default();
        drop(held);
        let outcome = self.subscription.finalize(call_the_driver);
        if outcome.is_ok() {
            BUFFERS.lock().free_returned();
        }
        (Trace { to, dropped: trace.dropped + dropped as u64, ..trace }, outcome)
    }

    /// Throws the trace away, and all records from now on.
    pub fn discard_records(&self) {
        *RECORDS.lock() = None;
    }

    /// Leaves CUPTI attached for the job's own profiler, where there is no moment to detach it first.
    pub fn abandon(self) {
        self.discard_records();
        handover::expect_successor(self.api);
        self.subscription.cancel();
    }
}

impl ActivityApi {
    /// The number by which records name a stream. The null stream is the legacy one, unless it `is_per_thread`.
    ///
    /// # Safety
    /// The context and the stream must be live handles of the driver's. CUPTI must be attached, or this attaches it.
    pub unsafe fn number_of_stream(&self, context: usize, stream: usize, is_per_thread: bool) -> Result<u32, Error> {
        let mut id = 0;
        // SAFETY: the caller vouches for the handles.
        unsafe { self.stream_id(context, stream, is_per_thread.into(), &mut id)? };
        Ok(id)
    }
}

/// # Safety
/// All three must be valid to write.
unsafe extern "C" fn give_buffer(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    let (address, bytes) = BUFFERS.lock().lend();
    // SAFETY: CUPTI vouches for the pointers. To it, 0 records means as many as fit.
    unsafe { (*buffer, *size, *most_records) = (address, bytes, 0) };
}

/// # Safety
/// `buffer` must be null, or one of ours of which CUPTI has filled `used` bytes.
unsafe extern "C" fn take_buffer(_: *mut c_void, _: u32, buffer: *mut u8, _: usize, used: usize) {
    if buffer.is_null() {
        return;
    }
    if let Some((records, api)) = &mut *RECORDS.lock() {
        // SAFETY: CUPTI has just returned the buffer, and gives each record in it.
        unsafe { api.records_in(buffer, used).for_each(|record| records.add(record)) };
    }
    BUFFERS.lock().take_back(buffer);
}
