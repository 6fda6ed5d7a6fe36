//! Finds a moment at which the profiler can start or stop without a deadlock (rule 8).
//!
//! Both wait for the whole GPU, in every context. That never ends if an NCCL kernel there needs the
//! waiting thread to go on. So we wait first, by polling and for a bounded time, until every stream
//! that NCCL has used is idle; and a gate keeps other threads from launching more until we are done.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use rangeshim_protocol::speed::{rarely, slot_of};

use crate::base::guard;
use crate::base::thread::Thread;
use crate::cuda::driver::{Driver, Stream};
use crate::ranges::DeviceStream;
use crate::state::comm::{self, Comm};
use crate::state::process::Process;
use crate::sync::nonblocking;

/// Whether the policy's markers wait for the GPU. If not, the gate is never looked at.
static GUARDING: AtomicBool = AtomicBool::new(false);
static CLOSED: AtomicBool = AtomicBool::new(false);
/// Threads that are inside a call which launches NCCL work. Those in `try_enter_fast` are counted by
/// their communicators instead, so that they share no cache line.
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// How long a thread stays at the gate before it takes the profiler to be stuck.
const GATE_TIMEOUT: Duration = Duration::from_secs(60);

pub fn set_guarding(guarding: bool) {
    GUARDING.store(guarding, Relaxed);
}

#[inline]
pub fn guarding() -> bool {
    GUARDING.load(Relaxed)
}

pub fn forget_all() {
    GUARDING.store(false, Relaxed);
    CLOSED.store(false, Relaxed);
    INSIDE.store(0, Relaxed);
}

/// Tries `attempt` until it gives something, or `timeout` has passed. It is tried at least once.
pub fn poll<T>(timeout: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match (attempt(), start.elapsed()) {
            (None, waited) if waited < timeout => {
                // Short at first, because the wait before a stop is inside the range.
                std::thread::sleep((waited / 16).clamp(Duration::from_micros(10), Duration::from_millis(2)));
            }
            (outcome, _) => return outcome,
        }
    }
}

/// While this lives, no NCCL work of this process is running, and no thread launches any.
pub struct GateClosed(());

impl Drop for GateClosed {
    fn drop(&mut self) {
        CLOSED.store(false, SeqCst);
    }
}

/// The gate opens between tries: what is running may need a launch from another thread.
pub fn wait(process: &Process, timeout: Duration) -> Option<GateClosed> {
    poll(timeout, || {
        let hold = (!CLOSED.swap(true, SeqCst)).then(|| GateClosed(()))?;
        let gate_is_clear =
            INSIDE.load(SeqCst) == 0 && comm::alive().all(|(comm, _)| comm.inside_gate.load(SeqCst) == 0);
        (gate_is_clear && nonblocking::all_launched(process) && streams_are_idle(process)).then_some(hold)
    })
}

fn streams_are_idle(process: &Process) -> bool {
    let (Some(driver), Some(_no_stream_ends)) = (Driver::get(), process.lock_queries()) else { return false };
    process.ranks().flat_map(|rank| rank.streams.places()).all(|place| driver.is_idle(place))
}

/// While this lives, its thread is past the gate.
pub struct InsideGate<'a>(&'a AtomicUsize);

impl Drop for InsideGate<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Passes the gate if it is open, for a call in which no range can open. See `enter_unless` for the order.
#[inline(always)]
pub fn try_enter_fast(comm: &Comm) -> Option<InsideGate<'_>> {
    comm.inside_gate.fetch_add(1, SeqCst);
    Some(InsideGate(&comm.inside_gate)).filter(|_| !CLOSED.load(SeqCst))
}

/// Runs `launch` once the gate is open.
#[inline]
pub fn pass_gate<T>(thread: &Thread, launch: impl FnOnce() -> T) -> T {
    if !guarding() {
        return launch();
    }
    enter();
    let _leave = InsideGate(&INSIDE);
    thread.inside_gate.during(launch)
}

/// Runs `work`, which may wait for quiet itself, as if this thread were not past the gate.
pub fn outside_gate(thread: &Thread, work: impl FnOnce()) {
    let past = thread.inside_gate.is_set();
    INSIDE.fetch_sub(past.into(), SeqCst);
    guard::contain(work);
    if past {
        enter();
    }
}

#[inline]
fn enter() {
    enter_unless(&INSIDE, GATE_TIMEOUT, || CLOSED.load(SeqCst));
}

/// Adds one to `inside` at a moment when it is not `barred`, or else once `timeout` has passed.
///
/// A thread counts itself before it looks at the bar. Whoever sets the bar looks at the count only
/// after that, so at least one of them sees the other.
#[inline]
pub fn enter_unless(inside: &AtomicUsize, timeout: Duration, barred: impl Fn() -> bool) {
    let try_enter = || {
        inside.fetch_add(1, SeqCst);
        let barred = barred();
        if barred {
            inside.fetch_sub(1, SeqCst);
        }
        (!barred).then_some(())
    };
    if try_enter().is_none() && guard::contain(|| poll(timeout, try_enter)).flatten().is_none() {
        inside.fetch_add(1, SeqCst);
    }
}

/// The latest streams on which a rank has run NCCL work.
#[derive(Default)]
pub struct Streams {
    /// A handle, or for a default stream a small number made of its device and its kind.
    keys: [AtomicUsize; 1 << KEY_BITS],
    added: AtomicUsize,
}

/// No handle is this small.
const DEFAULT_KEYS: usize = 4096;

const KEY_BITS: u32 = 5;

#[inline(always)]
fn key_of(DeviceStream { stream, device }: DeviceStream) -> usize {
    if !stream.is_default() {
        return stream.0;
    }
    rarely();
    ((device as usize + 1) << 2 | stream.0) % DEFAULT_KEYS
}

impl Streams {
    #[inline(always)]
    pub fn has(&self, place: DeviceStream) -> bool {
        let key = key_of(place);
        let is_it = |known: &AtomicUsize| known.load(Relaxed) == key;
        is_it(&self.keys[slot_of(key, KEY_BITS)]) || {
            rarely();
            self.keys.iter().any(is_it)
        }
    }

    #[inline]
    pub fn note(&self, place: DeviceStream) {
        if !self.has(place) {
            let key = key_of(place);
            let mut slots = std::iter::once(&self.keys[slot_of(key, KEY_BITS)]).chain(&self.keys);
            if !slots.any(|slot| slot.compare_exchange(0, key, Relaxed, Relaxed).is_ok()) {
                self.keys[self.added.fetch_add(1, Relaxed) % self.keys.len()].store(key, Relaxed);
            }
        }
    }

    pub fn clear(&self) {
        self.keys.iter().for_each(|key| key.store(0, Relaxed));
    }

    fn places(&self) -> impl Iterator<Item = DeviceStream> {
        self.keys.iter().map(|key| key.load(Relaxed)).filter(|key| *key != 0).map(|key| match key {
            ..DEFAULT_KEYS => DeviceStream { stream: Stream(key & 3), device: (key >> 2) as i32 - 1 },
            handle => DeviceStream { stream: Stream(handle), device: 0 },
        })
    }
}

/// The job is about to destroy `stream`, and asking about it after that could crash the driver.
pub fn forget_stream(stream: Stream) {
    let Some(process) = Process::existing() else { return };
    let _no_query = process.query_lock.read_recursive();
    for key in process.ranks().flat_map(|rank| &rank.streams.keys) {
        _ = key.compare_exchange(stream.0, 0, Relaxed, Relaxed);
    }
}
