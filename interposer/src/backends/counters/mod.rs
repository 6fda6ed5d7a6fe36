//! Hardware counters without a profiler: each range is one pass of CUPTI's, and the passes of one
//! reading come from later and later occurrences of the same collective.

mod collection;
mod library;
pub mod recorder;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use rangeshim_protocol::journal::Range;

use self::collection::Collection;
use self::recorder::PassRecorder;
use crate::base::thread::Thread;
use crate::cuda::driver::{Context, DeviceStream};
use crate::ranges::Event;
use crate::state::rank::Rank;
use crate::state::schedule::{Cursor, Plan};
use crate::sync::{capture, gate};

const REPLACED: &str = "the policy was replaced";

/// One rank's part.
#[derive(Default)]
pub struct Collector {
    /// Held across calls to CUPTI, by the thread whose range it is. Any other only tries it.
    collection: Mutex<Option<Collection>>,
    holds_counters: AtomicBool,
    pub recorder: PassRecorder,
}

impl Collector {
    pub fn holds_counters(&self) -> bool {
        self.holds_counters.load(Relaxed)
    }

    /// CUPTI's own calls to the driver are not the job's.
    fn with<T>(&self, collection: &mut Collection, thread: &Thread, work: impl FnOnce(&mut Collection) -> T) -> T {
        let result = thread.in_driver.during(|| work(collection));
        self.holds_counters.store(collection.holds_counters(), Relaxed);
        result
    }
}

/// A match that is to be a pass.
#[derive(Clone, Copy)]
pub struct Pick {
    pub plan: &'static Plan,
    pub cursor: &'static Cursor,
    pub event: Event,
    pub place: DeviceStream,
    pub context: Context,
}

/// Whether this match can be the next pass. It is asked before anything waits for the GPU.
pub fn admits(rank: &Rank, thread: &Thread, pick: &Pick, range: &Range) -> bool {
    let Some(mut slot) = rank.collector.collection.try_lock() else { return false };
    if slot.as_ref().is_some_and(|known| !known.is_for(pick.plan))
        && let_go(rank, thread, &mut slot, REPLACED).is_none()
    {
        return false;
    }
    let collection = slot.get_or_insert_with(|| Collection::new(pick.plan));
    if let Some(cursor) = collection.never_recurring() {
        cursor.finish();
        abandon(rank, thread, collection, "the same call never came again");
        return false;
    }
    collection.admits(rank, pick, range)
}

/// Starts the pass that was admitted, and says whether it could. The GPU must be quiet.
pub fn begin(rank: &Rank, thread: &Thread, pick: &Pick) -> bool {
    let mut slot = rank.collector.collection.lock();
    slot.as_mut().is_some_and(|collection| rank.collector.with(collection, thread, |it| it.begin_pass(rank, pick)))
}

/// Ends the pass that is under way. The GPU must be quiet.
pub fn end(rank: &Rank, thread: &Thread) {
    if let Some(collection) = rank.collector.collection.lock().as_mut() {
        rank.collector.with(collection, thread, |collection| collection.end_pass(rank));
    }
}

/// Gives up what a policy that has been replaced was collecting, and says whether it has.
pub fn tidy(rank: &Rank, thread: &Thread) -> Option<()> {
    let mut slot = rank.collector.collection.try_lock().filter(|_| !rank.bracket.is_engaged())?;
    slot.as_ref().filter(|collection| !collection.is_for(rank.plan()))?;
    let_go(rank, thread, &mut slot, REPLACED)
}

/// The rank's last communicator has ended, and the job may now reset its device.
pub fn release(rank: &Rank, thread: &Thread) -> Option<()> {
    let mut slot = rank.collector.collection.try_lock().filter(|_| !rank.bracket.is_engaged())?;
    rank.collector.recorder.forget_timers();
    abandon(rank, thread, slot.as_mut()?, "the job ended its last communicator")
}

fn let_go(rank: &Rank, thread: &Thread, slot: &mut Option<Collection>, because: &str) -> Option<()> {
    abandon(rank, thread, slot.as_mut()?, because)?;
    slot.take().map(drop)
}

/// Releasing the counters may wait for the GPU as a stop does, so it is left for later unless that falls quiet soon.
fn abandon(rank: &Rank, thread: &Thread, collection: &mut Collection, because: &str) -> Option<()> {
    let _clearance = match collection.holds_counters() {
        true => Some((capture::exclude()?, gate::close_when_idle(rank.process, Duration::from_millis(200))?)),
        false => None,
    };
    rank.collector.with(collection, thread, |collection| collection.abandon(because));
    Some(())
}
