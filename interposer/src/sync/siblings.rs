//! In a process with one thread for each of several ranks, makes the other ranks (siblings) wait while the profiled
//! (chosen) rank starts or stops the profiler, which waits for the whole GPU (rule 8 in `docs/architecture.md`).
//!
//! If a sibling launches its part of the selected collective first, that kernel waits for the chosen rank, whose
//! profiler start waits for that kernel. If a sibling goes on to the next collective, the profiler's stop hangs in the
//! same way. Every rank counts selector matches, so a sibling knows when it has reached the selected collective, and
//! waits. Other processes are never held back.
//!
//! ```text
//! chosen rank   counts match 5, opens its range, launches, closes its range
//! sibling       counts match 5, waits ......... launches, waits .......... goes on to match 6
//! ```

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::base::thread::BatchRanks;
use crate::base::{guard, log, switches, wait};
use crate::state::cursor::Cursor;
use crate::state::process;
use crate::state::rank::Rank;

/// Before this thread launches the GPU work of the ranks in `batch`, waits until the process's profiled ranks on other
/// threads have opened the profiler ranges that start with that work.
#[inline]
pub fn hold_before(batch: BatchRanks) {
    hold(batch, Moment::BeforeLaunch);
}

/// After this thread has launched the GPU work of the ranks in `batch`, waits until the process's profiled ranks on
/// other threads have closed the profiler ranges that end with that work.
#[inline]
pub fn hold_after(batch: BatchRanks) {
    hold(batch, Moment::AfterLaunch);
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    BeforeLaunch,
    AfterLaunch,
}

/// Makes this thread wait while another thread of the process starts or stops the profiler. Starting or stopping waits
/// for the whole GPU, and would hang on a kernel of this thread that in turn waits for the other thread's rank.
///
/// `batch` has the ranks whose work this thread launches. Every rank counts the calls that fit the user's selectors.
/// So it can tell when a profiled rank is behind it: that rank has yet to open (`BeforeLaunch`) or close
/// (`AfterLaunch`) a profiler range at a call that this rank has already counted.
#[inline]
fn hold(batch: BatchRanks, moment: Moment) {
    // No thread need wait unless some rank's measuring may wait for the whole GPU, as starting a profiler does.
    if !switches::gate_in_use() {
        return;
    }
    let is_due = match moment {
        Moment::BeforeLaunch => Cursor::has_yet_to_open,
        Moment::AfterLaunch => Cursor::has_yet_to_close,
    };
    for rank in process::ranks_in(batch) {
        // A rank need not wait if it is alone in its process. Nor does it wait if it is `out_of_step`, which means that
        // an earlier wait for a profiled rank of its process has timed out.
        if !rank.process.has_several_ranks() || rank.out_of_step.load(Relaxed) {
            continue;
        }
        // Tells whether the profiled rank `chosen` has yet to open or close a profiler range at a selector match that
        // `rank` has already reached. Each cursor is one rank's count of matches for one selector.
        let lags = |chosen: &&Rank| {
            chosen.plan().cursors.iter().zip(&rank.plan().cursors).any(|(theirs, ours)| is_due(theirs, ours))
        };
        // List the profiled ranks for which this thread must wait. Those in `batch` are left out, because this thread
        // launches their work itself.
        let lagging =
            || rank.process.ranks().filter(|other| other.is_chosen() && !batch.contains(other.slot)).filter(lags);
        if lagging().next().is_some() {
            // A thread that waits here before its launch has NCCL calls that are in its rank's journal but have not
            // reached the GPU. Count such threads, so that `sync::slow_work`, which reads the journals to tell slow
            // work from a hang, does not mistake those calls for running work.
            let unlaunched = usize::from(moment == Moment::BeforeLaunch);
            rank.process.held_before_launch.fetch_add(unlaunched, Relaxed);
            scopeguard::defer!(rank.process.held_before_launch.fetch_sub(unlaunched, Relaxed););
            // Only a profiled rank that shares a communicator with this one is waited for.
            guard::contain(|| wait(rank, || !lagging().any(|chosen| chosen.shares_a_comm_with(rank))));
        }
    }
}

/// Makes `rank` wait for a profiled rank of its process, until `released` holds. On a timeout, the two are taken to
/// make different calls, and `rank` does not wait again. The limit is generous, since the profiled rank's own wait for
/// an idle GPU may time out once, and starting a profiler takes time too.
#[cold]
fn wait(rank: &Rank, released: impl Fn() -> bool) {
    let timeout = rank.process.settings.timeout * 2 + Duration::from_secs(2);
    let mut deadline = Instant::now() + timeout;
    let has_waited_enough = || {
        // Keep moving the deadline while the profiled rank is itself waiting for NCCL work that is known to be slow and
        // not stuck.
        if rank.process.slow_waits.load(Relaxed) != 0 {
            deadline = Instant::now() + timeout;
        }
        released() || Instant::now() > deadline
    };
    wait::until(Duration::MAX, has_waited_enough);
    if !released() {
        rank.out_of_step.store(true, Relaxed);
        log::info(format_args!(
            "rank {} does not reach the selected calls together with the profiled rank in its process, so it no longer \
             waits for that rank",
            rank.identity().rank
        ));
    }
}
