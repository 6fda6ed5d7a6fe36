//! Keeps the threads of one process, a rank each, in step around a range (rule 8).
//!
//! If a sibling launches its half of the chosen collective first, that kernel waits for the chosen
//! rank, whose start waits for that kernel. If it goes on to the next collective, the stop hangs in
//! the same way. Every rank counts matches, so a sibling knows when it has got that far, and waits.
//! Other processes are never held back.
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

/// Before a launch, waits until the process's chosen ranks have opened the ranges that start with this launch.
#[inline]
pub fn hold_before(batch: BatchRanks) {
    hold(batch, Moment::BeforeLaunch);
}

/// After a launch, waits until the process's chosen ranks have closed the ranges that end with this launch.
#[inline]
pub fn hold_after(batch: BatchRanks) {
    hold(batch, Moment::AfterLaunch);
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    BeforeLaunch,
    AfterLaunch,
}

/// Makes this thread wait for as long as a chosen rank on another thread of the process has yet to open or close a
/// range at a match that a rank in `batch` has already reached.
#[inline]
fn hold(batch: BatchRanks, moment: Moment) {
    if !switches::gate_in_use() {
        return;
    }
    let is_due = match moment {
        Moment::BeforeLaunch => Cursor::has_yet_to_open,
        Moment::AfterLaunch => Cursor::has_yet_to_close,
    };
    for rank in process::ranks_in(batch) {
        if !rank.process.has_several_ranks() || rank.out_of_step.load(Relaxed) {
            continue;
        }
        let lags = |chosen: &&Rank| {
            chosen.plan().cursors.iter().zip(&rank.plan().cursors).any(|(theirs, ours)| is_due(theirs, ours))
        };
        let lagging =
            || rank.process.ranks().filter(|other| other.is_chosen() && !batch.contains(other.slot)).filter(lags);
        if lagging().next().is_some() {
            // Before its launch, the waiting thread has calls in its journal that have not reached the GPU.
            let unlaunched = usize::from(moment == Moment::BeforeLaunch);
            rank.process.held_before_launch.fetch_add(unlaunched, Relaxed);
            scopeguard::defer!(rank.process.held_before_launch.fetch_sub(unlaunched, Relaxed););
            guard::contain(|| wait(rank, || !lagging().any(|chosen| chosen.shares_a_comm_with(rank))));
        }
    }
}

/// Waits until `released` holds. If it never does, `rank` is taken to be out of step and waits no more. The limit is
/// generous, since the chosen rank may itself wait in vain once, and starting a profiler takes time too.
#[cold]
fn wait(rank: &Rank, released: impl Fn() -> bool) {
    let timeout = rank.process.settings.timeout * 2 + Duration::from_secs(2);
    let mut deadline = Instant::now() + timeout;
    let has_waited_enough = || {
        // While the chosen rank waits for slow work, the time does not count.
        if rank.process.slow_waits.load(Relaxed) != 0 {
            deadline = Instant::now() + timeout;
        }
        released() || Instant::now() > deadline
    };
    wait::until(Duration::MAX, has_waited_enough);
    if !released() {
        rank.out_of_step.store(true, Relaxed);
        log::info(format_args!(
            "rank {} does not match in step with the chosen rank, and waits for it no more",
            rank.identity().rank
        ));
    }
}
