//! Times chosen calls with CUDA events around their kernels. The job's threads only record events;
//! the background thread reads them once the GPU has got that far. Nothing here ever waits for the GPU.

mod file;

use std::collections::VecDeque;

use parking_lot::Mutex;
use rangeshim_protocol::{Call, KernelName, journal};

use self::file::Writer;
use crate::base::thread::{Batch, Thread, ThreadId};
use crate::base::{guard, switches};
use crate::cuda::driver::{Context, Driver, Stream, Timer};
use crate::state::comm::Comm;
use crate::state::process::{self, Process};
use crate::state::rank::Rank;
use crate::state::schedule::Plan;
use crate::sync::capture;

/// Launches that may wait to be read. Each holds two events.
const MOST_PENDING: usize = 1 << 14;

/// One rank's part.
#[derive(Default)]
pub struct Stopwatch {
    state: Mutex<State>,
    /// Held while events are read, by the background thread or one that ends a context or the process.
    reader: Mutex<Writer>,
}

#[derive(Default)]
struct State {
    /// For each thread, the launch that it is putting together.
    open: Vec<(ThreadId, Launch)>,
    pending: VecDeque<Launch>,
    spare: Vec<(Context, Timer)>,
}

#[derive(Clone, Copy)]
pub enum Work {
    Kernel(&'static KernelName),
    /// With so many kernels.
    Graph(u32),
}

#[derive(Clone, Copy)]
struct Launch {
    /// Its first chosen call, or else its first call.
    call: Call,
    comm_id: u64,
    sequence: u64,
    chosen: bool,
    calls: u32,
    size: Option<u64>,
    mixed: bool,
    enqueued: u64,
    /// Once something has been launched: what, and the events around it.
    work: Work,
    timers: Option<(Context, [Timer; 2])>,
}

/// Adds a call to the launch that this thread is putting together.
#[cold]
pub fn see(comm: &Comm, plan: &Plan, call: Call, sequence: u64, thread: &Thread) {
    let (rank, mut chosen) = (comm.rank, false);
    for cursor in plan.cursors.iter().filter(|cursor| cursor.selector.matches(&call)) {
        rank.journal().count_match(cursor.index);
        if cursor.count_and_pick() && rank.is_chosen() {
            rank.journal().count_timed(cursor.index);
            chosen = true;
        }
    }
    thread.times.set(true);
    let (comm_id, size) = (comm.id, call.size);
    let new = Launch {
        call,
        comm_id,
        sequence,
        chosen,
        calls: 1,
        size,
        mixed: false,
        enqueued: 0,
        work: Work::Graph(0),
        timers: None,
    };
    let state = &mut *rank.stopwatch.state.lock();
    let Some((_, launch)) = state.open.iter_mut().find(|(of, _)| *of == thread.id()) else {
        return state.open.push((thread.id(), new));
    };
    let mixed = launch.mixed || (launch.call.op, launch.comm_id) != (call.op, comm_id);
    let peer = call.peer.filter(|_| launch.call.peer == call.peer);
    let size = launch.size.zip(size).and_then(|(earlier, size)| earlier.checked_add(size));
    *launch = Launch {
        calls: launch.calls.saturating_add(1),
        size,
        mixed,
        ..if chosen && !launch.chosen { new } else { *launch }
    };
    launch.call.peer = peer;
}

/// Forwards the call in which the work of `batch` is launched.
#[inline]
pub fn around<T>(thread: &Thread, batch: Batch, forward: impl FnOnce() -> T) -> T {
    // A graph or a kernel can be launched inside an open group, whose calls go on waiting.
    if !thread.times.get() || thread.group_depth.get() != 0 || thread.in_nccl.is_set() {
        return forward();
    }
    switches::watch_launches(switches::Reason::Measuring);
    let result = forward();
    switches::unwatch_launches(switches::Reason::Measuring);
    guard::contain(|| process::ranks_in(batch).for_each(|rank| hand_over(rank, thread)));
    thread.times.set(false);
    result
}

fn hand_over(rank: &Rank, thread: &Thread) {
    let mut state = rank.stopwatch.state.lock();
    let Some(at) = state.open.iter().position(|(of, _)| *of == thread.id()) else { return };
    match state.open.swap_remove(at).1 {
        launch if launch.timers.is_some() => state.pending.push_back(launch),
        launch if launch.chosen => {
            drop(state);
            rank.journal().count_untimed();
        }
        _ => {}
    }
}

/// Forwards a launch of one of NCCL's kernels, or of a graph, between the events of its timed call.
pub fn timed<T>(thread: &Thread, stream: Stream, work: Work, forward: impl FnOnce() -> T) -> T {
    let end = thread.times.get().then(|| guard::contain(|| start(thread, stream, work))).flatten().flatten();
    let result = forward();
    end.map(|(driver, end)| guard::contain(|| driver.record(end, stream)));
    result
}

/// Returns the event that is to follow the kernel.
fn start(thread: &Thread, stream: Stream, work: Work) -> Option<(&'static Driver, Timer)> {
    let driver = Driver::get().filter(|_| !capture::records(stream))?;
    let context = driver.context_of(stream)?;
    let device = driver.within(context, || driver.current_device())?;
    let rank = Process::existing()?.ranks().find(|rank| rank.device == device || rank.process.rank(1).is_none())?;
    let edit = |change: &mut dyn FnMut(&mut Launch)| {
        let mut state = rank.stopwatch.state.lock();
        let room = state.pending.len() < MOST_PENDING;
        let (_, launch) = state.open.iter_mut().find(|(of, launch)| *of == thread.id() && launch.chosen && room)?;
        change(launch);
        Some(*launch)
    };
    if let Some((its_context, [_, end])) = edit(&mut |_| ())?.timers {
        return (its_context == context).then_some((driver, end));
    }
    let take = || {
        let mut state = rank.stopwatch.state.lock();
        let spare = state.spare.iter().rposition(|(of, _)| *of == context).map(|at| state.spare.swap_remove(at).1);
        drop(state);
        spare.or_else(|| driver.within(context, || driver.new_timer()))
    };
    let timers = [take()?, take()?];
    edit(&mut |launch| {
        (launch.work, launch.timers, launch.enqueued) = (work, Some((context, timers)), journal::now())
    })?;
    if !driver.record(timers[0], stream) {
        // It would still hold the time of its last use.
        return edit(&mut |launch| launch.timers = None).and(None);
    }
    Some((driver, timers[1]))
}

/// Saves the times of what the GPU has finished.
pub fn read(rank: &Rank) {
    read_into(rank, &mut rank.stopwatch.reader.lock());
}

fn read_into(rank: &Rank, writer: &mut Writer) -> Option<()> {
    let state = &rank.stopwatch.state;
    let driver = (!state.lock().pending.is_empty() && !capture::any()).then(Driver::get)??;
    let (waiting, mut spare) = (std::mem::take(&mut state.lock().pending), Vec::new());
    // A capture that begins meanwhile would be broken by a question from any thread in the usual mode.
    let mut left: VecDeque<_> = driver.beside_captures(|| {
        waiting.into_iter().filter(|launch| !writer.take(rank, driver, launch, &mut spare)).collect()
    });
    let mut state = state.lock();
    left.append(&mut state.pending);
    state.pending = left;
    state.spare.append(&mut spare);
    drop(state);
    writer.save(rank);
    Some(())
}

/// A context or the process may be about to end. What can be read is saved, and no event is used again.
pub fn let_go() {
    for rank in Process::existing().into_iter().flat_map(Process::ranks) {
        let mut writer = rank.stopwatch.reader.lock();
        read_into(rank, &mut writer);
        let State { pending, spare, .. } = std::mem::take(&mut *rank.stopwatch.state.lock());
        pending.iter().for_each(|_| rank.journal().count_untimed());
        let unread = pending.iter().filter_map(|launch| launch.timers).flat_map(|(_, timers)| timers);
        for timer in unread.chain(spare.iter().map(|(_, timer)| *timer)).chain(writer.take_latest()) {
            Driver::get().inspect(|driver| driver.destroy(timer));
        }
        rank.collector.recorder.forget_timers();
    }
}
