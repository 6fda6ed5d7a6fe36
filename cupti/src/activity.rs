//! Turns CUPTI's activity records on and off. A process has one stream of them, so it has one tracer at a time.
//!
//! Nothing here subscribes to callbacks or calls `cuptiFinalize`, so that the job's own profiler can come after it.
//! Nor are calls of CUDA recorded, since that slows the host by a third for good.
//!
//! If kernels are turned off while a thread is inside a launch, CUPTI 13.0 never records that thread's kernels again, for
//! anyone. So the caller turns them on and off between launches.

use std::ffi::{c_int, c_void};

use parking_lot::Mutex;
use rangeshim_protocol::journal;
use rangeshim_protocol::trace::{self, Trace};

use crate::buffers::{BUFFERS, Give, NextRecord, Take};
use crate::handover::Successor;
use crate::records::{CONCURRENT_KERNEL, COPY_KINDS, Records};
use crate::{Cupti, Error};

/// `CUPTI_ACTIVITY_FLAG_FLUSH_FORCED`: also the buffers that hold a record of work which has not ended.
const FORCED: u32 = 1;

/// The CUPTI that has had our buffers.
static TRACED_WITH: Mutex<Option<&'static Cupti>> = Mutex::new(None);
static RECORDS: Mutex<Option<(Records, NextRecord)>> = Mutex::new(None);

/// Calls a CUPTI function whose arguments have these types. The caller vouches for both.
macro_rules! call_with {
    ($cupti:expr, $function:ident($($value:expr => $type:ty),*)) => {{
        let function = stringify!($function);
        $cupti.function::<unsafe extern "C" fn($($type),*) -> c_int>(function).and_then(|found| match found($($value),*) {
            0 => Ok(()),
            code => Err(Error::Call { function, code }),
        })
    }};
}

/// Has CUPTI hand its buffers to the callback that is registered.
fn flush_all(cupti: &Cupti, flags: u32) {
    // SAFETY: this is the function's signature.
    _ = unsafe { call_with!(cupti, cuptiActivityFlushAll(flags => u32)) };
}

#[derive(Clone, Copy)]
pub struct Tracer {
    cupti: &'static Cupti,
    /// The time of day from which the trace counts.
    pub from: u64,
}

impl Tracer {
    /// Begins to record copies, which takes long the first time. It takes the place of any other user of this CUPTI's
    /// activity records.
    pub fn start(cupti: &'static Cupti) -> Result<Tracer, Error> {
        let mut tracer = Tracer { cupti, from: 0 };
        // SAFETY: these are the signatures in cupti_activity.h, and both callbacks last as long as the process.
        let next = unsafe {
            call_with!(cupti, cuptiActivityRegisterCallbacks(give_buffer => Give, take_buffer => Take))?;
            *TRACED_WITH.lock() = Some(cupti);
            // Records that are left of an earlier trace are thrown away.
            flush_all(cupti, FORCED);
            cupti.function("cuptiActivityGetNextRecord")?
        };
        let (from, zero) = tracer.read_both_clocks()?;
        let records = Records::new(Trace { format: trace::FORMAT, from, ..Trace::default() }, zero);
        *RECORDS.lock() = Some((records, next));
        tracer.from = from;
        match COPY_KINDS.into_iter().try_for_each(|kind| tracer.enable(kind)) {
            Ok(()) => Ok(tracer),
            Err(error) => {
                tracer.stop();
                Err(error)
            }
        }
    }

    /// Makes way for a profiler that is about to register, and gives the callback that it must register as its `take`.
    /// No trace of ours may be running, or follow.
    ///
    /// # Safety
    /// Its callbacks must be such as `cuptiActivityRegisterCallbacks` takes.
    pub unsafe fn hand_over(successor: Successor) -> Take {
        let Some(cupti) = *TRACED_WITH.lock() else { return successor.take };
        if !Successor::has_come() {
            // Records that are left of our trace are thrown away.
            flush_all(cupti, FORCED);
        }
        // SAFETY: `NextRecord` is this function's signature.
        let next = unsafe { cupti.function("cuptiActivityGetNextRecord") };
        next.map_or(successor.take, |next| successor.follow(next))
    }

    /// The time of day, and CUPTI's time at that moment. Of a few tries, the quickest is the most exact.
    fn read_both_clocks(&self) -> Result<(u64, u64), Error> {
        let mut best = (u64::MAX, 0, 0);
        for _ in 0..4 {
            let (before, mut theirs) = (journal::now(), 0u64);
            // SAFETY: the function writes one such number.
            unsafe { self.cupti.call("cuptiGetTimestamp", &mut theirs)? };
            let took = journal::now().saturating_sub(before);
            best = best.min((took, before + took / 2, theirs));
        }
        Ok((best.1, best.2))
    }

    fn enable(&self, kind: u32) -> Result<(), Error> {
        // SAFETY: this is the function's signature.
        unsafe { call_with!(self.cupti, cuptiActivityEnable(kind => u32)) }
    }

    fn disable(&self, kind: u32) {
        // SAFETY: this is the function's signature.
        _ = unsafe { call_with!(self.cupti, cuptiActivityDisable(kind => u32)) };
    }

    /// Also records the kernels that are launched from now on.
    pub fn add_kernels(&self) -> Result<(), Error> {
        self.enable(CONCURRENT_KERNEL)
    }

    pub fn remove_kernels(&self) {
        self.disable(CONCURRENT_KERNEL);
    }

    /// Takes the records of work that has ended.
    pub fn flush(&self) {
        flush_all(self.cupti, 0);
    }

    /// The number by which records name a stream. The null stream is the legacy one, unless it `is_per_thread`.
    ///
    /// # Safety
    /// The context and the stream must be live handles of the driver's.
    pub unsafe fn stream_id(&self, context: usize, stream: usize, is_per_thread: bool) -> Result<u32, Error> {
        let (mut id, is_per_thread) = (0, u8::from(is_per_thread));
        // SAFETY: this is the function's signature, the caller vouches for the handles, and `id` can be written.
        unsafe {
            call_with!(self.cupti, cuptiGetStreamIdEx(context => usize, stream => usize, is_per_thread => u8, &mut id => *mut u32))?
        };
        Ok(id)
    }

    /// Ends the trace without waiting for the GPU. Work that has not ended is left out. Kernels that have not been removed
    /// are thrown away from now on.
    pub fn stop(self) -> Trace {
        let (to, mut dropped) = (journal::now(), 0usize);
        self.flush();
        COPY_KINDS.into_iter().for_each(|kind| self.disable(kind));
        flush_all(self.cupti, FORCED);
        // SAFETY: this is the function's signature. The null context stands for all, and `dropped` can be written.
        unsafe {
            _ = call_with!(self.cupti, cuptiActivityGetNumDroppedRecords(0 => usize, 0 => u32, &mut dropped => *mut usize));
        }
        let trace = RECORDS.lock().take().map(|(records, _)| records.trace).unwrap_or_default();
        Trace { to, dropped: trace.dropped + dropped as u64, ..trace }
    }
}

/// # Safety
/// All three must be valid to write.
unsafe extern "C" fn give_buffer(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    let (address, bytes) = BUFFERS.lock().lend();
    // SAFETY: CUPTI vouches for the pointers. To it, 0 records means as many as fit.
    unsafe { (*buffer, *size, *most_records) = (address as _, bytes, 0) };
}

/// # Safety
/// `buffer` must be null, or one of ours of `size` bytes, of which CUPTI has filled `used`.
unsafe extern "C" fn take_buffer(_: *mut c_void, _: u32, buffer: *mut u8, size: usize, used: usize) {
    if buffer.is_null() {
        return;
    }
    if let Some((records, next)) = &mut *RECORDS.lock() {
        let mut record = std::ptr::null();
        // SAFETY: CUPTI's own function walks the buffer, and gives each record in turn.
        unsafe {
            while next(buffer, used, &mut record) == 0 {
                records.add(record);
            }
        }
    }
    BUFFERS.lock().take_back(buffer as usize, size);
}
