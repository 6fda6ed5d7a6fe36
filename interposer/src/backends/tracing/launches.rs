//! Logs the launches of a process that is being traced. They tell when its host was busy, and whose each kernel is.
//!
//! CUPTI's record of a kernel does not say which call launched it, but a stream runs its kernels in order. So the log and
//! CUPTI's records of NCCL's kernels are made to begin with the same launch.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rangeshim_cupti::Tracer;
use rangeshim_protocol::trace::{HostCall, Launched, MOST_RECORDS, Trace};

use crate::base::thread::Thread;
use crate::base::{clock, guard, switches, wait};
use crate::cuda::driver::{Context, CudaResult, Driver, Stream};
use crate::state::process::Process;
use crate::sync::capture;

/// How long a launch is held back while CUPTI's kernels are turned on or off.
const LONGEST_HOLD: Duration = Duration::from_millis(500);
/// How long a moment for each is sought.
const SEARCH_TO_BEGIN: Duration = Duration::from_secs(5);
const SEARCH_TO_END: Duration = Duration::from_millis(200);
/// How long a launch is given to end, if it began before launches were watched and so holds no lock.
const UNWATCHED_LAUNCH: Duration = Duration::from_millis(100);

/// Read across each launch, and written while CUPTI's kernels are turned on or off.
static LAUNCHING: RwLock<()> = RwLock::new(());
/// Whether a launch of NCCL's has tired of being held back.
static WAS_OVERTAKEN: AtomicBool = AtomicBool::new(false);
/// Whether a launch has come this way since the last trace.
static HAS_SEEN_A_LAUNCH: AtomicBool = AtomicBool::new(false);
static LOG: Mutex<Option<Log>> = Mutex::new(None);

/// A stream, and for a default one also what tells whose it is.
type StreamKey = (usize, Option<(usize, u32)>);

struct Log {
    tracer: Tracer,
    calls: Vec<HostCall>,
    dropped: u64,
    places: HashMap<StreamKey, Option<(u32, u32)>>,
}

fn between_launches(search: Duration) -> Option<RwLockWriteGuard<'static, ()>> {
    // Each try is brief, since a launch that is under way may be waiting for one that we would hold back.
    wait::poll(search, || LAUNCHING.try_write_for(Duration::from_millis(1)))
}

/// Turns CUPTI's kernels on, and begins the log.
pub fn begin(tracer: Tracer) -> Result<(), String> {
    const NO_MOMENT: &str = "CUPTI could not be started between two launches";
    wait::until(UNWATCHED_LAUNCH, || HAS_SEEN_A_LAUNCH.load(SeqCst));
    let _held = between_launches(SEARCH_TO_BEGIN).ok_or(NO_MOMENT)?;
    WAS_OVERTAKEN.store(false, SeqCst);
    tracer.add_kernels().map_err(|error| error.to_string())?;
    *LOG.lock() = Some(Log { tracer, calls: Vec::new(), dropped: 0, places: HashMap::new() });
    if WAS_OVERTAKEN.load(SeqCst) { Err(NO_MOMENT.into()) } else { Ok(()) }
}

/// Turns CUPTI's kernels off, and says whether there was a moment for that.
pub fn remove_kernels(tracer: Tracer) -> bool {
    tracer.flush();
    let Some(_held) = between_launches(SEARCH_TO_END) else { return false };
    tracer.remove_kernels();
    true
}

pub fn end(trace: &mut Trace) {
    HAS_SEEN_A_LAUNCH.store(false, SeqCst);
    if let Some(log) = LOG.lock().take() {
        (trace.calls, trace.dropped) = (log.calls, trace.dropped + log.dropped);
    }
}

/// Forwards the launch of one kernel or graph.
#[inline]
pub fn around_launch(stream: Stream, launched: Launched, forward: impl FnOnce() -> CudaResult) -> CudaResult {
    if !switches::tracing() {
        return forward();
    }
    let held = LAUNCHING.try_read_for(LONGEST_HOLD);
    HAS_SEEN_A_LAUNCH.store(true, SeqCst);
    if held.is_none() && launched != Launched::Other {
        WAS_OVERTAKEN.store(true, SeqCst);
    }
    let (start, result, end) = (clock::now(), forward(), clock::now());
    if result.is_success() {
        guard::contain(|| log(stream, launched, (start, end)));
    }
    result
}

fn log(stream: Stream, launched: Launched, (start, end): (u64, u64)) -> Option<()> {
    if capture::records(stream) {
        return None;
    }
    let needs_place = launched != Launched::Other || Process::existing()?.has_several_ranks();
    let (place, mut log) = (needs_place.then(|| place_of(stream)).flatten(), LOG.lock());
    let log = log.as_mut()?;
    let [start, end] = [start, end].map(|time| time.wrapping_sub(log.tracer.from) as i64);
    match log.calls.len() {
        ..MOST_RECORDS => log.calls.push(HostCall { thread: Thread::short_id(), start, end, launched, place }),
        _ => log.dropped += 1,
    }
    Some(())
}

fn place_of(stream: Stream) -> Option<(u32, u32)> {
    let driver = Driver::get()?;
    let context = || driver.context_of(stream);
    let key = (stream.0, stream.is_default().then(context).flatten().map(|context| (context.0, Thread::short_id())));
    let tracer = match LOG.lock().as_ref().map(|log| (log.tracer, log.places.get(&key).copied()))? {
        (_, Some(known)) => return known,
        (tracer, None) => tracer,
    };
    let ask = |context: Context| {
        let handle = if stream.is_default() { 0 } else { stream.0 };
        // SAFETY: this thread has just launched on the stream, in that context.
        let id = unsafe { tracer.stream_id(context.0, handle, stream == Stream::PER_THREAD) };
        Some((driver.within(context, || driver.current_device())? as u32, id.ok()?))
    };
    let place = context().and_then(ask);
    LOG.lock().as_mut()?.places.insert(key, place);
    place
}
