//! Opens the profiler range that a selector match has asked for. If that cannot be done, a later matching call or
//! kernel gets the range.

use rangeshim_protocol::journal::{Flags, Range};

use super::close::report_early_end;
use super::idle_gpu::{TimedOut, await_idle_gpu, wait_limit};
use crate::base::log;
use crate::base::switches::{self, WatchReason};
use crate::base::thread::Thread;
use crate::cuda::driver::Driver;
use crate::state::backend::Opening;
use crate::state::event::{CallPlace, Event};
use crate::state::plan::Match;
use crate::state::range_slot::{ActiveRange, Placement};
use crate::state::rank::Rank;
use crate::state::refusal::Refusal;
use crate::sync::{capture, common_start};

/// Opens the profiler range that a selector match has set up for this thread's next launch. Returns whether there was
/// such a range, even if it could not open. `flags` tell what kind of launch it is, and `calls` how many NCCL calls of
/// the rank the launch holds.
pub fn open_if_picked(rank: &Rank, thread: &Thread, flags: Flags, calls: u64) -> bool {
    let Some(range) = rank.range.with(|slot| slot.begin_opening(thread.as_caller())) else { return false };
    open_or_refuse(rank, thread, &range, Batch { flags, calls, launch_earlier_work: &mut || Ok(()) });
    true
}

/// Opens a range as [`open_if_picked`] does, in the middle of a CUDA graph's replay. `launch_earlier_work` launches the
/// part of the graph that comes before the range. It runs only if the back end wants the range, and before any wait for
/// the GPU. Returns whether the range has opened.
pub fn open_after(
    rank: &Rank,
    thread: &Thread,
    flags: Flags,
    calls: u64,
    launch_earlier_work: &mut dyn FnMut() -> Result<(), Refusal>,
) -> bool {
    let Some(range) = rank.range.with(|slot| slot.begin_opening(thread.as_caller())) else { return false };
    open_or_refuse(rank, thread, &range, Batch { flags, calls, launch_earlier_work })
}

/// The launch at which a range opens.
struct Batch<'a> {
    flags: Flags,
    calls: u64,
    launch_earlier_work: &'a mut dyn FnMut() -> Result<(), Refusal>,
}

/// Returns whether `range` has opened.
fn open_or_refuse(rank: &Rank, thread: &Thread, range: &ActiveRange, batch: Batch) -> bool {
    // Opening a profiler range calls CUDA driver functions that we hook. The `in_driver` flag tells those hooks that
    // the calls are ours and not the job's.
    let outcome = thread.in_driver.during(|| open(rank, thread, range, batch));
    match outcome {
        // While the profiler range was opening, another thread may have marked it to end early, as by replacing the
        // policy. That thread could not warn the user, since only an open range is warned of, so do it now.
        Ok(()) => report_early_end(rank),
        Err(refusal) => refuse(rank, range, refusal),
    }
    outcome.is_ok()
}

/// Cancels the profiler range that is set up for this thread's next launch, if there is one, so that a later call or
/// kernel that matches the selector gets the range instead.
pub fn pass_over(rank: &Rank, thread: &Thread, refusal: Refusal) {
    if let Some(range) = rank.range.with(|slot| slot.begin_opening(thread.as_caller())) {
        refuse(rank, &range, refusal);
    }
}

/// Drops a profiler range that could not open, and tells the user why if `refusal` has an explanation.
fn refuse(rank: &Rank, range: &ActiveRange, refusal: Refusal) {
    rank.range.with(|slot| slot.refused());
    if let Some(why) = refusal.explanation() {
        rank.warn(format!("a call selected by `{}` was skipped: {why}", range.start.cursor.selector));
    }
}

/// Does the slow work of opening a profiler range: takes the file lock that lets only one process act as this rank,
/// keeps stream capture from beginning, waits for earlier NCCL work, and starts the profiler or the counters.
fn open(
    rank: &Rank,
    thread: &Thread,
    &ActiveRange { id, start, .. }: &ActiveRange,
    Batch { flags, calls, launch_earlier_work }: Batch,
) -> Result<(), Refusal> {
    if !rank.claim() {
        return Err(Refusal::RankIsTaken);
    }
    let driver = Driver::get().ok_or(Refusal::NoDriver)?;
    let context = driver.context_at(start.stream).ok_or(Refusal::NoContext)?;
    let backend = rank.backends.ranges_for(start.plan).ok_or(Refusal::Declined)?;
    let record = describe(&start, flags);
    let opening = Opening { start, record: &record, driver, context, thread };
    // The back end (the code that drives the profiler or the GPU counters) may refuse the range, as when no counter
    // measurement needs this call. Ask it first, so that a refusal costs no wait for the GPU.
    backend.admit(rank, &opening)?;

    let _no_capture = capture::exclude().ok_or(Refusal::Capturing)?;
    if driver.is_capturing(start.stream.stream) {
        return Err(Refusal::Capturing);
    }
    launch_earlier_work()?;
    // If the profiler needs an idle GPU to start, wait for running NCCL work to end. `_gate` then keeps all threads
    // from launching more until this function returns.
    let _gate = await_idle_gpu(rank, start.plan, wait_limit(rank), calls)
        .map_err(|TimedOut| Refusal::GpuIsBusy(rank.process.settings.timeout))?;

    // This will be the index of the profiler range's record in the rank's journal. `backend.open`, which starts the
    // profiler or the counters, sets it by calling our closure once, when the range is to be recorded as open.
    let mut journal_index = usize::MAX;
    let flags = backend.open(rank, &opening, &mut || {
        log::info(format_args!("range opens: {}", record.label(rank.identity().rank)));
        // Threads must write the journal's range records one at a time. `rank.range.with` is used here only for its
        // lock, which ensures that.
        journal_index = rank.range.with(|_| rank.journal().open_range(&record));
    })?;
    // If GPU counters are collected and several of the collective's ranks share this GPU, arrange for their kernels to
    // start together, so that the counters do not show one spinning for the others. That cannot be done for kernels
    // inside a CUDA graph.
    if !record.flags.has(Flags::GRAPH) {
        common_start::expect(rank, &start, context);
    }
    // Turn on our hooks of kernel launches, so that each kernel that is launched inside the profiler range is added to
    // the range's record.
    switches::watch_launches(WatchReason::Measuring);
    rank.update_range(|slot| {
        slot.opened(Placement { journal_index, context });
        slot.flag(id, flags);
    });
    Ok(())
}

/// Returns the record, for the rank's journal, of a profiler range that begins at the selector match `start`.
fn describe(start: &Match, mut flags: Flags) -> Range {
    if start.plan.needs.passes {
        // A GPU can count only some metrics at once, so this library collects counters in several passes, one for each
        // range. Flag the range as such a pass.
        flags = flags.with(Flags::PASS);
    }
    if matches!(start.event, Event::Call { first_use: true, .. }) {
        // The call is the rank's first with this op, size, type and communicator, and so may include NCCL's set-up.
        flags = flags.with(Flags::FIRST_USE);
    }
    let (subject, sequence) = start.event.subject();
    let place = if let Event::Call { place, .. } = start.event { place } else { CallPlace::default() };
    let site = place.stack.map(|stack| stack.site.clone());
    Range {
        flags,
        site,
        layer: place.layer.cloned(),
        ..Range::new(subject, sequence, start.cursor.index, start.occurrence)
    }
}
