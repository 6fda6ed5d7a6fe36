//! Extends the wait for an idle GPU, before a profiler starts or stops, past its timeout if the running NCCL work is
//! slow and not stuck: the ranks' journals show that it can end without any further call.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::enqueued::{self, JournalledRank};
use crate::base::log;
use crate::files::peers;
use crate::state::rank::Rank;
use crate::sync::capture;
use crate::sync::gate::{self, GateClosed};

/// Even a wait for NCCL work that every rank has enqueued ends after this long, since the ranks' journals do not show
/// what else a CUDA stream waits for. The limit is below the ten minutes after which PyTorch's watchdog, or our own
/// guard against stalls, ends the job.
const LONGEST: Duration = Duration::from_secs(8 * 60);
const LOOK_EVERY: Duration = Duration::from_secs(10);

/// NCCL calls that a rank has recorded in its journal and not yet launched, because its thread is waiting for the GPU
/// to become idle.
#[derive(Clone, Copy)]
pub struct Unlaunched {
    calls: u64,
    /// How many NCCL calls the rank's journal had recorded when the wait for an idle GPU began. If the journal has
    /// grown since, another thread has made calls, and its last entries are no longer the ones that this wait delays.
    logged_then: u64,
}

impl Unlaunched {
    pub fn latest(rank: &Rank, calls: u64) -> Unlaunched {
        Unlaunched { calls, logged_then: rank.journal().logged_calls() }
    }

    /// Whether these are sure to be all the NCCL calls that the process has journalled and not yet launched. Another
    /// rank of the process has such calls while we delay its launch for a profiler's start, and may have some if it
    /// shares the waiting thread's NCCL group.
    fn is_all(self, rank: &Rank) -> bool {
        let is_exact = self.logged_then == rank.journal().logged_calls() && !rank.process.has_several_ranks();
        rank.process.held_before_launch.load(Relaxed) == 0 && (self.calls == 0 || is_exact)
    }
}

/// Goes on waiting for an idle GPU after an ordinary wait of `waited` has timed out, if the running NCCL work is only
/// slow and not stuck. `unlaunched` describes the calls that `rank` has journalled but, because of this wait, has not
/// launched. On success, the result is a guard that blocks new NCCL launches.
///
/// Every `LOOK_EVERY` it decides anew, and gives up with `None` if `LONGEST` has passed, if a thread wants to begin a
/// stream capture, or if the ranks' journals do not show that the work can end by itself (`can_end`).
pub fn keep_waiting(rank: &Rank, unlaunched: Unlaunched, waited: Duration) -> Option<GateClosed> {
    let process = rank.process;
    let began = Instant::now();
    // The process's other ranks wait, with a timeout, for this rank to start or stop its profiler. While `slow_waits`
    // is raised, they do not time out.
    process.slow_waits.fetch_add(1, Relaxed);
    scopeguard::defer!(process.slow_waits.fetch_sub(1, Relaxed););
    // Keep waiting while the ranks' journals show that the running NCCL work can finish (`can_end`). They can be
    // trusted only if we know all of this process's calls that are journalled but not yet launched (`is_all`), since
    // any other such call would be mistaken for running work.
    while began.elapsed() < LONGEST && !capture::any() && unlaunched.is_all(rank) && can_end(rank, unlaunched.calls) {
        // The journals say nothing of other kernels, so those get one ordinary wait after the calls have ended.
        if !gate::is_communicating(process) {
            return gate::close_when_idle(process, waited);
        }
        log::warn(format_args!(
            "rank {} has waited {} s for NCCL work that every rank has enqueued; that work is slow and not stuck, so \
             the wait goes on",
            rank.identity().rank,
            (waited + began.elapsed()).as_secs()
        ));
        if let Some(closed) = gate::close_when_idle(process, LOOK_EVERY) {
            return Some(closed);
        }
    }
    None
}

/// Whether the journals of all ranks show that this process's NCCL work can end by itself. The latest `unlaunched`
/// calls of `rank` are journalled, but have not reached the GPU.
fn can_end(rank: &Rank, unlaunched: u64) -> bool {
    let Some(directory) = &rank.process.settings.directory else { return false };
    // Deciding needs each rank's list of its latest NCCL calls, which a journal keeps only if it is a file (`shared`).
    if !rank.store.shared {
        return false;
    }
    let of_this_process: Vec<_> = rank.process.ranks().map(|rank| rank.journal().snapshot()).collect();
    let others = peers::journals_of_running_processes(directory);
    let mut members: Vec<_> =
        of_this_process.iter().chain(&others).map(|journal| JournalledRank { journal, unlaunched: 0 }).collect();
    // Record how many of this rank's calls have not reached the GPU. This process's ranks come first in `members`, so
    // `rank.slot`, the rank's index in the process, is also its index there.
    members[rank.slot].unlaunched = unlaunched;
    // Ask only whether the NCCL work of this process's own ranks, which come first in `members`, can finish.
    enqueued::can_end(&members, &Vec::from_iter(0..of_this_process.len()))
}
