//! Hardware counters without a profiler: each range is one pass of CUPTI's, and the passes of one
//! reading come from later and later occurrences of the same collective.

mod collection;
mod library;
mod reading;
mod recorder;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use rangeshim_protocol::KernelName;

use self::collection::Collection;
use self::recorder::PassRecorder;
use crate::base::thread::Thread;
use crate::cuda::driver::Timer;
use crate::state::backend::{Backend, Closing, KernelLaunch, Needs, Opening, Release, SeenCall};
use crate::state::rank::Rank;
use crate::state::refusal::Refusal;
use crate::state::schedule::Plan;
use crate::sync::{capture, gate};

const POLICY_REPLACED: &str = "the policy was replaced";
const CONTEXT_ENDED: &str = "the job ended its CUDA context";

/// How long releasing the counters waits for NCCL work to end, before it is left for later.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(200);

pub fn needs() -> Needs {
    Needs {
        ranges: true,
        passes: true,
        idle_gpu: true,
        common_start: true,
        calls: true,
        every_call: true,
        ..Needs::default()
    }
}

#[derive(Default)]
pub struct Counters {
    /// Held across calls to CUPTI. Only a thread that opens or closes the range, or ends a context, waits for it.
    collection: Mutex<Option<Collection>>,
    /// Whether `collection` has a session, for other threads to read without its lock.
    has_session: AtomicBool,
    recorder: PassRecorder,
}

impl Counters {
    fn with<T>(&self, collection: &mut Collection, work: impl FnOnce(&mut Collection) -> T) -> T {
        let result = work(collection);
        self.has_session.store(collection.has_session(), Relaxed);
        result
    }

    /// Gives up the reading that is under way, and says whether it could. Releasing the counters may wait for the
    /// GPU as a profiler's stop does, so it is left for later unless the GPU soon falls idle.
    fn abandon_reading(&self, rank: &Rank, collection: &mut Collection, because: &str) -> bool {
        let safe_moment = || Some((capture::exclude()?, gate::close_when_idle(rank.process, RELEASE_TIMEOUT)?));
        let held = if collection.has_session() { safe_moment() } else { None };
        if collection.has_session() && held.is_none() {
            return false;
        }
        self.with(collection, |collection| collection.abandon(because));
        true
    }

    /// Drops the collection in `slot` unless it belongs to `plan`, and says whether no stale one is left.
    fn drop_stale(&self, rank: &Rank, slot: &mut Option<Collection>, plan: &Plan) -> bool {
        let Some(stale) = slot.as_mut().filter(|collection| !collection.is_for(plan)) else { return true };
        let is_released = self.abandon_reading(rank, stale, POLICY_REPLACED);
        if is_released {
            *slot = None;
        }
        is_released
    }

    /// Runs `work` unless a pass is open or another thread has the collection.
    fn between_passes(&self, rank: &Rank, work: impl FnOnce(&mut Option<Collection>)) {
        if let Some(mut slot) = self.collection.try_lock().filter(|_| !rank.range.is_engaged()) {
            work(&mut slot);
        }
    }
}

impl Backend for Counters {
    fn admit(&self, rank: &Rank, opening: &Opening) -> Result<(), Refusal> {
        let mut slot = self.collection.try_lock().ok_or(Refusal::Declined)?;
        if !self.drop_stale(rank, &mut slot, opening.start.plan) {
            return Err(Refusal::Declined);
        }
        let collection = slot.get_or_insert_with(|| Collection::new(opening.start.plan));
        if let Some(cursor) = collection.never_recurring() {
            cursor.finish();
            self.abandon_reading(rank, collection, "the same call never came again");
            return Err(Refusal::Declined);
        }
        collection.admit(rank, opening, self.recorder.calls_before(opening.start.event))
    }

    fn before_open(&self, _: &Rank, opening: &Opening) -> Result<(), Refusal> {
        let mut slot = self.collection.lock();
        self.with(slot.as_mut().ok_or(Refusal::Declined)?, |collection| collection.begin_pass(opening, &self.recorder))
    }

    fn kernel_in_range(&self, name: &KernelName) {
        self.recorder.add_kernel(&name.mangled);
    }

    fn before_close(&self, _: &Rank, closing: &Closing) {
        if let (Some(recording), Some(collection)) = (self.recorder.stop(), self.collection.lock().as_mut()) {
            self.with(collection, |collection| collection.end_pass(closing, &recording));
        }
    }

    fn call(&self, _: &Thread, seen: &SeenCall) -> bool {
        self.recorder.add_call(&seen.call, seen.is_first_of_batch);
        false
    }

    fn before_kernel(&self, _: &Rank, _: &Thread, launch: &KernelLaunch) -> Option<Timer> {
        self.recorder.before_kernel(launch)
    }

    fn tick(&self, rank: &Rank) {
        self.release(rank, Release::PolicyReplaced);
    }

    fn release(&self, rank: &Rank, why: Release) {
        match why {
            Release::PolicyReplaced => self.between_passes(rank, |slot| _ = self.drop_stale(rank, slot, rank.plan())),
            Release::LastCommunicatorEnded => self.between_passes(rank, |slot| {
                if let Some(collection) = slot {
                    self.abandon_reading(rank, collection, "the job ended its last communicator");
                }
            }),
            Release::ContextWillEnd(context) => self.between_passes(rank, |slot| {
                if let Some(collection) = slot.as_mut().filter(|collection| collection.uses(context)) {
                    self.abandon_reading(rank, collection, CONTEXT_ENDED);
                }
            }),
            Release::ContextEnded(context) => {
                self.recorder.forget_context(context);
                if let Some(collection) = self.collection.lock().as_mut().filter(|collection| collection.uses(context))
                {
                    self.with(collection, |collection| collection.abandon_without_context(CONTEXT_ENDED));
                }
            }
            Release::ContextMayEnd(_) | Release::Exit => {}
        }
    }

    fn holds_gpu(&self) -> bool {
        self.has_session.load(Relaxed)
    }
}
