//! Tells the other ranks on this node when this rank's CUDA stream has reached a collective, since one of them may be
//! collecting hardware counters for that collective.
//!
//! Every rank writes these arrival times in its own journal file, for the calls that match a selector. It does so for
//! as long as some rank on the node that shares a communicator with it is collecting counters.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rangeshim_protocol::{Call, Numbering, OperationKey};

use crate::base::clock;
use crate::base::thread::Thread;
use crate::cuda::driver::{DeviceStream, Driver};
use crate::files::peers::{self, NodeJournal};
use crate::state::comm::Comm;
use crate::state::plan::Plan;
use crate::state::rank::Rank;
use crate::sync::capture;

/// A rank goes on writing down when it reaches each selected collective for at least this long, since another rank that
/// needs those times may begin to collect counters this much later.
const GRACE_NS: u64 = 2_000_000_000;

/// An operation in which all members of a communicator take part: a collective, or an all-to-all that is made of
/// grouped sends and receives.
#[derive(Clone, Copy)]
pub struct Meeting {
    pub operation: OperationKey,
    nranks: u32,
}

impl Meeting {
    /// Returns the operation in which `call` meets all other members of `comm`. Returns `None` for a send, a receive
    /// and a one-sided call.
    pub fn of(comm: &Comm, call: &Call, sequence: u64) -> Option<Meeting> {
        let numbering = Numbering::of_collective(call.op, comm.id)?;
        Some(Meeting { operation: OperationKey { numbering, sequence }, nranks: call.nranks })
    }

    pub fn comm_id(self) -> u64 {
        self.operation.numbering.comm()
    }

    /// How many other ranks take part in the collective.
    pub fn others(self) -> usize {
        self.nranks.saturating_sub(1) as usize
    }
}

#[derive(Default)]
pub struct Arrivals {
    /// The generation number, plus one, of the `Plan` (the rank's state for one policy) under which the rank last wrote
    /// down its arrival at a collective. It is 0 before the first such arrival.
    plan: AtomicU64,
    first_mark: AtomicU64,
    has_new_marks: AtomicBool,
    is_unneeded: AtomicBool,
}

impl Arrivals {
    /// Whether the rank must still write down when it reaches selected collectives. Under a new `plan` it always must.
    pub fn is_needed(&self, plan: &Plan) -> bool {
        self.plan.load(Relaxed) != plan.generation() + 1 || !self.is_unneeded.load(Relaxed)
    }

    /// Writes in the rank's journal the time at which the CUDA stream `place` reaches the collective `meeting`, which
    /// is about to be launched. Ranks that collect counters read that time, so as not to start before this rank is
    /// there. An idle stream has arrived now; on a busy one, a host function writes the time once the stream gets
    /// there.
    pub fn mark(&self, rank: &Rank, plan: &Plan, thread: &Thread, meeting: Meeting, place: DeviceStream) {
        let journal = rank.journal();
        let now = clock::now();
        // A rank writes its times of reaching collectives only while some rank needs them. `tick` decides that afresh
        // for each policy, so it must learn when the policy changes. One is added because 0 means that no time has been
        // written yet.
        let policy_id = plan.generation() + 1;
        let is_new_plan = self.plan.swap(policy_id, Relaxed) != policy_id;
        if is_new_plan {
            self.first_mark.store(now, Relaxed);
            self.is_unneeded.store(false, Relaxed);
        }
        self.has_new_marks.store(true, Relaxed);
        // The time at which this rank reaches the collective is not written if its journal is not in a `shared` file,
        // since no other rank could read it. Nor is it during a stream capture, which our query of the stream could
        // break.
        if !rank.store.shared || capture::any() {
            return;
        }
        let Some(driver) = Driver::get() else { return };
        // `in_driver` makes our hooks ignore the CUDA driver calls below, which are ours and not the job's.
        // `beside_captures` keeps our query of the stream from breaking a stream capture that another thread has just
        // begun.
        thread.in_driver.during(|| {
            let Some(context) = driver.context_at(place) else { return };
            if driver.beside_captures(|| driver.is_idle(place)) {
                journal.arrive(meeting.operation, now);
            } else {
                let arrive = move || journal.arrive(meeting.operation, clock::now());
                driver.within(context, || driver.run_on_host(place.stream, arrive));
            }
        });
    }

    /// Sets `is_unneeded`, which lets the rank stop writing down when it reaches collectives, if none of its
    /// `neighbours` (itself, and the ranks on this node that share a communicator with it) still collects counters.
    /// This reads files, so only the background thread calls it.
    pub fn tick(&self, rank: &Rank) {
        // Other ranks may begin to collect counters later than this one. So this rank goes on writing its times of
        // reaching collectives ("marks") for at least `GRACE_NS` under each policy. After that, it checks whether any
        // rank still needs them, but only if it has written more since the last check.
        if clock::now().saturating_sub(self.first_mark.load(Relaxed)) > GRACE_NS
            && self.has_new_marks.swap(false, Relaxed)
        {
            let policy_id = self.plan.load(Relaxed);
            // Our times of reaching collectives are still needed if some rank is selected to collect counters, and has
            // not finished doing so.
            let has_readers = neighbours(rank).iter().any(|it| it.journal.chosen && !it.journal.has_collected);
            // If the rank's policy has changed while the other ranks' journals were being read, what they showed is out
            // of date.
            if self.plan.load(Relaxed) == policy_id {
                self.is_unneeded.store(!has_readers, Relaxed);
            }
        }
    }
}

/// Whether `found` is the journal of `rank` itself.
pub fn is_of_rank(found: &NodeJournal, rank: &Rank) -> bool {
    Some(&*found.file) == rank.store.file()
}

/// Returns the journals of the ranks on this node that share a communicator with `rank`, including that of `rank`
/// itself.
pub fn neighbours(rank: &Rank) -> Vec<NodeJournal> {
    let mut all = rank.store.file().map(peers::journals_on_this_node).unwrap_or_default();
    let own_comms = all.iter().filter(|found| is_of_rank(found, rank)).flat_map(|own| own.journal.all_comms());
    let own_ids: HashSet<_> = own_comms.map(|comm| comm.id).collect();
    all.retain(|neighbour| neighbour.journal.all_comms().any(|comm| own_ids.contains(&comm.id)));
    all
}
