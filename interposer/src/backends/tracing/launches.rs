//! Logs the kernel launches of a process that CUPTI is tracing. The log tells when the host was busy, and which
//! launching call each kernel came from.
//!
//! CUPTI's record of a kernel does not say which call launched it, but a stream runs its kernels in order. The log and
//! CUPTI's records both begin at one moment when the GPU is idle and launches are held back, so they can be paired in
//! order.

use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;
use rangeshim_cupti::ActivityApi;
use rangeshim_protocol::trace::{HostCall, Launched, MOST_RECORDS};

use crate::base::thread::Thread;
use crate::base::{clock, guard, switches};
use crate::cuda::driver::{Context, CudaResult, Driver, Stream};
use crate::state::process::Process;
use crate::sync::{capture, standstill};

static LOG: Mutex<Option<LaunchLog>> = Mutex::new(None);

/// Identifies one CUDA stream within the process, which a default stream's handle alone does not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum StreamKey {
    Created {
        handle: usize,
    },
    /// The handle of a default stream names another stream in each context, and may do so on each thread.
    Default {
        handle: usize,
        context: usize,
        thread: u32,
    },
}

pub struct LaunchLog {
    pub calls: Vec<HostCall>,
    /// How many kernel launches were left out because `calls` had reached its limit.
    pub dropped: u64,
    kernels: usize,
    api: ActivityApi,
    /// The time of day from which the trace's times count.
    from: u64,
    /// The device and CUPTI's stream number for each stream that has been asked about.
    places: HashMap<StreamKey, Option<(u32, u32)>>,
}

pub fn begin(api: ActivityApi, from: u64) {
    *LOG.lock() = Some(LaunchLog { calls: Vec::new(), dropped: 0, kernels: 0, api, from, places: HashMap::new() });
}

/// About how many kernels the job has launched since the trace began.
pub fn kernels_launched() -> usize {
    LOG.lock().as_ref().map_or(0, |log| log.kernels)
}

pub fn end() -> Option<LaunchLog> {
    LOG.lock().take()
}

/// Runs `forward`, the driver's launch of one kernel or graph. While `explain` is tracing, the launch is logged, and
/// first waits if CUPTI is being attached or detached. It puts about this many `kernels` on the GPU.
#[inline]
pub fn around_launch(
    stream: Stream,
    launched: Launched,
    kernels: usize,
    forward: impl FnOnce() -> CudaResult,
) -> CudaResult {
    if !switches::tracing() {
        return forward();
    }
    // This guard keeps CUPTI from being detached, and is held during the logging too. The logging asks CUPTI for a
    // stream's number, which would attach CUPTI again if it had just been detached.
    let _launching = standstill::enter_launch();
    let start = clock::now();
    let result = forward();
    let end = clock::now();
    if result.is_success() {
        guard::contain(|| log(stream, launched, kernels, start..end));
    }
    result
}

/// Adds a kernel or graph launch to the trace's list of launches, unless stream capture only recorded it into a graph.
/// `during` is when the launching call ran.
fn log(stream: Stream, launched: Launched, kernels: usize, during: Range<u64>) -> Option<()> {
    if capture::records(stream) {
        return None;
    }
    // Looking up a launch's device and stream (its `place`) is skipped where possible. NCCL's launches need it, to be
    // paired with CUPTI's kernel records. Other launches need it only to be assigned to one of several ranks.
    let needs_place = launched != Launched::Other || Process::existing()?.has_several_ranks();
    let place = needs_place.then(|| place_of(stream)).flatten();
    let mut log = LOG.lock();
    let log = log.as_mut()?;
    // Times in the trace are nanoseconds after `log.from`, the time of day at which the trace began.
    let [start, end] = [during.start, during.end].map(|time| time.wrapping_sub(log.from) as i64);
    log.kernels += kernels;
    let call = HostCall { thread: Thread::short_id(), start, end, launched, place, followers: 0 };
    if !log.calls.last_mut().is_some_and(|last| last.absorb(&call)) {
        match log.calls.len() {
            ..MOST_RECORDS => log.calls.push(call),
            _ => log.dropped += 1,
        }
    }
    Some(())
}

/// Returns the device of `stream` and CUPTI's number for it, by which the launch is later paired with CUPTI's record of
/// the kernel.
fn place_of(stream: Stream) -> Option<(u32, u32)> {
    let driver = Driver::get()?;
    let context = || driver.context_of(stream);
    // Each stream's device and CUPTI number are cached under `key`. A default stream's handle names another stream in
    // each context, and may do so on each thread, so its key includes the context and the thread.
    let key = match stream.is_default().then(context).flatten() {
        Some(context) => StreamKey::Default { handle: stream.0, context: context.0, thread: Thread::short_id() },
        None => StreamKey::Created { handle: stream.0 },
    };
    // A stream's device and CUPTI number are returned from the cache if they are there. Otherwise the driver and CUPTI
    // must be asked, and this block releases the lock on `LOG` before that.
    let api = {
        let log = LOG.lock();
        let log = log.as_ref()?;
        if let Some(known) = log.places.get(&key) {
            return *known;
        }
        log.api
    };
    let ask = |context: Context| {
        let handle = if stream.is_default() { 0 } else { stream.0 };
        // SAFETY: this thread has just launched on `stream` in `context`, so both are valid. CUPTI is attached, because
        // `LOG` was `Some` above, which it is only while CUPTI is attached.
        let id = unsafe { api.number_of_stream(context.0, handle, stream == Stream::PER_THREAD) };
        Some((driver.within(context, || driver.current_device())? as u32, id.ok()?))
    };
    let place = context().and_then(ask);
    LOG.lock().as_mut()?.places.insert(key, place);
    place
}
