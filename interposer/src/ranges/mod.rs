//! The life of a range: picked at a match, opened where its work is launched, and closed after its
//! last launch.
//!
//! A rank has one range at a time. Its lock is never held across a call to NCCL or CUDA.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use parking_lot::Mutex;
use rangeshim_protocol::journal::{Flags, Range, Subject};
use rangeshim_protocol::{Call, KernelName, Marker, vars};

use crate::backends::markers::{self, Markers};
use crate::backends::{counters, timing};
use crate::base::thread::{self, Batch, Thread, ThreadId};
use crate::base::{guard, log, switches};
use crate::cuda::driver::{Context, CudaResult, DeviceStream, Driver, Grid};
use crate::cuda::nccl::NcclResult;
use crate::state::process;
use crate::state::rank::Rank;
use crate::state::schedule::{Cursor, Plan};
use crate::sync::{capture, gate, nonblocking, siblings};

/// Waits in vain after which a rank stops waiting, so that the job is not slowed for good.
const MOST_WAITS: u32 = 3;

/// Something that a selector can match.
#[derive(Clone, Copy)]
pub enum Event {
    Call { call: Call, sequence: u64, first_use: bool },
    Kernel(&'static KernelName, Grid),
    App,
}

impl Event {
    /// Whether it is another occurrence of the same thing.
    pub fn is_like(&self, other: &Event) -> bool {
        match (self, other) {
            (Event::Call { call, .. }, Event::Call { call: other, .. }) => call == other,
            (Event::Kernel(name, grid), Event::Kernel(other, its_grid)) => {
                name.mangled == other.mangled && grid == its_grid
            }
            (one, other) => matches!((one, other), (Event::App, Event::App)),
        }
    }
}

/// A rank's present range.
#[derive(Default)]
pub struct Bracket {
    /// Whether there is one, for hooks to read without the lock.
    engaged: AtomicBool,
    current: Mutex<Option<Current>>,
    vain_waits: AtomicU32,
}

#[derive(Clone, Copy)]
struct Current {
    plan: &'static Plan,
    cursor: &'static Cursor,
    event: Event,
    place: DeviceStream,
    /// The occurrences that start and end it.
    first: u64,
    last: u64,
    opener: ThreadId,
    /// `None` until the opener's work is launched.
    open: Option<Open>,
    ending: Ending,
}

#[derive(Clone, Copy)]
struct Open {
    /// Its number in the journal.
    index: usize,
    markers: Markers,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// Its span has more matches to come, or the job has yet to stop the profiler.
    NotYet,
    /// Its last match waits for this thread's launch.
    After(ThreadId),
    /// It ends at the first chance.
    Due,
}

impl Bracket {
    #[inline]
    pub fn is_engaged(&self) -> bool {
        self.engaged.load(Relaxed)
    }

    fn with<T>(&self, change: impl FnOnce(&mut Option<Current>) -> T) -> T {
        let mut current = self.current.lock();
        let result = change(&mut current);
        self.engaged.store(current.is_some(), Relaxed);
        result
    }

    pub fn renew_patience(&self) {
        self.vain_waits.store(0, Relaxed);
    }

    fn get(&self) -> Option<Current> {
        *self.current.lock()
    }

    /// Gives `write` its turn at the journal's kernel names, and the journal's number for the range
    /// that is open on `context`, if there is one.
    pub fn with_names<T>(&self, context: Option<Context>, write: impl FnOnce(Option<usize>) -> T) -> T {
        let current = self.current.lock();
        let open = current.and_then(|current| current.open).filter(|open| Some(open.markers.context) == context);
        write(open.map(|open| open.index))
    }
}

/// How long `rank` waits for NCCL work.
pub fn wait_limit(rank: &Rank) -> Duration {
    if rank.bracket.vain_waits.load(Relaxed) < MOST_WAITS { rank.process.settings.timeout } else { Duration::ZERO }
}

impl Current {
    /// A kernel that is launched inside an open group launches none of the group's calls.
    fn is_launched_by(&self, thread: &Thread) -> bool {
        thread.group_depth.get() == 0 || !matches!(self.event, Event::Call { .. })
    }
}

/// Counts a match of `cursor`, and starts or ends a range there if one is due. Nothing is marked
/// until the work is launched.
#[inline]
pub fn count(
    rank: &Rank,
    thread: &Thread,
    plan: &'static Plan,
    cursor: &'static Cursor,
    event: Event,
    place: DeviceStream,
) {
    if !plan.has_begun() || plan.policy.time {
        return;
    }
    rank.journal().count_match(cursor.index);
    if let Some(first) = cursor.count().filter(|_| rank.is_chosen()) {
        let (opener, open, ending) = (thread.id(), None, Ending::NotYet);
        reach(rank, Current { plan, cursor, event, place, first, last: first, opener, open, ending });
    }
}

#[cold]
fn reach(rank: &Rank, new: Current) {
    let Current { cursor, first: occurrence, .. } = new;
    let inside_another = rank.bracket.with(|current| {
        if current.is_none() {
            *current = cursor.start(occurrence).map(|last| Current { last, ..new });
        }
        let current = current.as_mut()?;
        let own = std::ptr::eq(current.cursor, cursor);
        if own && current.ending == Ending::NotYet && !matches!(current.event, Event::App) {
            if occurrence < current.last {
                return None;
            }
            current.ending = Ending::After(new.opener);
        }
        cursor.advance();
        (!own).then_some(current.cursor.selector)
    });
    if let Some(other) = inside_another {
        cursor.release_siblings();
        rank.warn(format!("a match of `{}` lay inside a range of `{other}`, and was passed over", cursor.selector));
    }
}

/// The result of a function that launches work. NCCL and the driver number their errors differently.
pub trait LaunchResult: Copy {
    fn has_launched(self) -> bool;
}

impl LaunchResult for NcclResult {
    fn has_launched(self) -> bool {
        self.is_accepted()
    }
}

impl LaunchResult for CudaResult {
    fn has_launched(self) -> bool {
        self.is_success()
    }
}

/// Runs `forward`, which launches the work of `batch`, inside the ranges that are due.
#[inline]
pub fn around<R: LaunchResult>(thread: &Thread, batch: Batch, flags: Flags, forward: impl FnOnce() -> R) -> R {
    let engaged = || process::ranks_in(batch).filter(|rank| rank.bracket.is_engaged());
    for rank in engaged() {
        guard::contain(|| {
            // After the launch the GPU is busy again, so this is the better chance.
            close_if_due(rank, thread, Duration::ZERO);
            before_launch(rank, thread, flags, batch.calls_of(rank.slot, thread));
        });
    }
    siblings::hold_before(batch);
    let label = engaged().find_map(|rank| guard::contain(|| launch_label(rank, thread, batch)).flatten());
    let result = markers::name_launch(label, || gate::pass(thread, || timing::around(thread, batch, forward)));
    for rank in engaged() {
        guard::contain(|| after_launch(rank, thread, result.has_launched()));
    }
    siblings::hold_after(batch);
    result
}

fn launch_label(rank: &Rank, thread: &Thread, batch: Batch) -> Option<String> {
    rank.bracket.get().filter(|current| current.plan.labels_launches)?.open?;
    let (others, (call, sequence)) = (batch.calls_of(rank.slot, thread).checked_sub(1)?, thread::FIRST_CALL.get()?);
    Some(if others == 0 {
        format!("{call} seq={sequence}")
    } else {
        format!("{call} seq={sequence} and {others} more")
    })
}

/// Opens the range that this thread has picked, if it has, and counts `calls` into the open one.
pub fn before_launch(rank: &Rank, thread: &Thread, flags: Flags, calls: u64) {
    if let Some(picked) = picked_by(rank, thread) {
        match open(rank, thread, &picked, flags) {
            Ok(open) => rank.bracket.with(|current| current.iter_mut().for_each(|current| current.open = Some(open))),
            Err(why) => return pass_over(rank, thread, why.as_deref()),
        }
        picked.cursor.hold_siblings_after((!matches!(picked.event, Event::App)).then_some(picked.last));
    }
    if let Some(open) = rank.bracket.get().and_then(|current| current.open) {
        rank.journal().add_range_calls(open.index, calls);
        rank.collector.recorder.edit(|recording| recording.calls += calls);
    }
}

pub fn has_picked(rank: &Rank, thread: &Thread) -> bool {
    picked_by(rank, thread).is_some()
}

fn picked_by(rank: &Rank, thread: &Thread) -> Option<Current> {
    rank.bracket
        .get()
        .filter(|current| current.open.is_none() && current.opener == thread.id() && current.is_launched_by(thread))
}

/// Opens a range, or says why this occurrence cannot have one.
fn open(rank: &Rank, thread: &Thread, picked: &Current, flags: Flags) -> Result<Open, Option<String>> {
    let because = |why: &str| Some(why.to_owned());
    if !rank.claim() {
        return Err(None);
    }
    let driver = Driver::get().ok_or_else(|| because("the CUDA driver is not loaded"))?;
    let context = driver.context_at(picked.place).ok_or_else(|| because("its stream has no CUDA context"))?;
    let (subject, sequence) = match picked.event {
        Event::Call { call, sequence, .. } => (Subject::Call(call), sequence),
        Event::Kernel(name, _) => (Subject::Kernel(name.mangled.clone()), 0),
        Event::App => (Subject::App, 0),
    };
    let Current { plan, cursor, event, place, .. } = *picked;
    let pass = plan.collects.then_some(counters::Pick { plan, cursor, event, place, context });
    let flags = if plan.collects { flags.with(Flags::PASS) } else { flags };
    let flags = if matches!(event, Event::Call { first_use: true, .. }) { flags.with(Flags::FIRST_USE) } else { flags };
    let range = Range { flags, ..Range::new(subject, sequence, cursor.index, picked.first) };
    if pass.is_some_and(|pass| !counters::admits(rank, thread, &pass, &range)) {
        return Err(None);
    }
    let _no_capture = capture::exclude()
        .filter(|_| !driver.is_capturing(picked.place.stream))
        .ok_or_else(|| because("a CUDA graph was being captured, which starting a profiler would break"))?;
    let _quiet = await_quiet(rank, picked.plan, wait_limit(rank)).map_err(|()| {
        Some(format!(
            "earlier NCCL work had not ended after {:?}, and starting the profiler would wait for it. It may need this \
             thread to go on, as a posted receive does. If it is only slow, raise {}",
            rank.process.settings.timeout,
            vars::WAIT
        ))
    })?;

    if pass.is_some_and(|pass| !counters::begin(rank, thread, &pass)) {
        return Err(None);
    }
    let label = range.label(rank.identity().rank);
    log::info(format_args!("range opens: {label}"));
    let index = rank.bracket.with_names(None, |_| rank.journal().open_range(&range));
    // A profiler that started inside a pass would take the counters from it.
    let marker = if plan.collects { Marker::None } else { plan.policy.marker };
    let (markers, started) = Markers::start(driver, context, marker, &label, thread);
    if let Err(code) = started {
        spoil(rank, index, Flags::FAILED);
        rank.warn(format!("cuProfilerStart failed with CUDA error {code}, so the profiler may miss its range"));
    }
    switches::watch_launches(switches::Reason::Measuring);
    Ok(Open { index, markers })
}

/// Records that a range does not hold just what it should.
fn spoil(rank: &Rank, index: usize, flag: Flags) {
    rank.journal().flag_range(index, flag);
    rank.collector.recorder.edit(|recording| recording.is_unsound = true);
}

/// Rule 8, where the markers will wait for the GPU.
fn await_quiet(rank: &Rank, plan: &Plan, timeout: Duration) -> Result<Option<gate::GateClosed>, ()> {
    if !plan.synchronises {
        return Ok(None);
    }
    let hold = gate::close_when_idle(rank.process, timeout);
    hold.map(Some).ok_or_else(|| _ = rank.bracket.vain_waits.fetch_add((!timeout.is_zero()).into(), Relaxed))
}

/// Gives the range that this thread has picked, if it has, to a later match.
pub fn pass_over(rank: &Rank, thread: &Thread, why: Option<&str>) {
    let Some(picked) = picked_by(rank, thread) else { return };
    rank.bracket.with(|current| {
        *current = None;
        picked.cursor.retry();
        picked.cursor.release_siblings();
    });
    if let Some(why) = why {
        rank.warn(format!("a match of `{}` was passed over: {why}", picked.cursor.selector));
    }
}

/// Just after work of this rank was launched, or was refused.
fn after_launch(rank: &Rank, thread: &Thread, accepted: bool) {
    let Some(current @ Current { open: Some(open), .. }) = rank.bracket.get() else { return };
    if !accepted {
        spoil(rank, open.index, Flags::FAILED);
    }
    if current.ending == Ending::Due || (current.ending == Ending::After(thread.id()) && current.is_launched_by(thread))
    {
        close(rank, thread, wait_limit(rank));
    }
    // If it is still open, it goes on past this launch.
    if let Some(open) = rank.bracket.get().and_then(|current| current.open) {
        let markers = open.markers.end_label(thread);
        let same = |still: &&mut Open| still.index == open.index;
        rank.bracket.with(|current| {
            current
                .iter_mut()
                .flat_map(|current| &mut current.open)
                .filter(same)
                .for_each(|open| open.markers = markers)
        });
    }
}

/// Makes due the open range that is still waiting for its end, if `wanted` says so.
fn make_due(rank: &Rank, wanted: impl FnOnce(&Current) -> bool) -> Option<(Current, Open)> {
    rank.bracket.with(|current| {
        let current = current.as_mut().filter(|current| current.ending == Ending::NotYet && wanted(current))?;
        current.ending = Ending::Due;
        current.cursor.advance();
        Some((*current, current.open?))
    })
}

/// The job has stopped the profiler.
pub fn end_app(rank: &Rank, thread: &Thread) {
    if make_due(rank, |current| matches!(current.event, Event::App)).is_some() {
        close(rank, thread, wait_limit(rank));
    }
}

/// Ends a range whose last match will never come.
pub fn cut_short(rank: &Rank, thread: &Thread, because: &str) {
    give_up(rank, because);
    close_if_due(rank, thread, wait_limit(rank));
}

/// Has such a range end at the rank's next launch.
pub fn give_up(rank: &Rank, because: &str) {
    if let Some((current, open)) = make_due(rank, |_| true) {
        spoil(rank, open.index, Flags::CUT_SHORT);
        rank.warn(format!("a range of `{}` ends before its last match, because {because}", current.cursor.selector));
    }
}

pub fn close_if_due(rank: &Rank, thread: &Thread, timeout: Duration) {
    if rank.bracket.get().is_some_and(|current| current.ending == Ending::Due) {
        close(rank, thread, timeout);
    }
}

fn close(rank: &Rank, thread: &Thread, timeout: Duration) {
    let Some(Current { plan, cursor, open: Some(open), .. }) = rank.bracket.get() else { return };
    let clearance = || {
        open.markers
            .can_stop_on(thread)
            .then_some(())
            .ok_or("NVTX ranges can end only on the thread where they began")?;
        let no_capture = capture::exclude().ok_or("a CUDA graph was being captured")?;
        let quiet =
            await_quiet(rank, plan, timeout).or(Err("NCCL work that needs this thread to go on was still running"))?;
        let launched = quiet.is_some() || nonblocking::await_launches(rank.process, timeout);
        launched.then_some((no_capture, quiet)).ok_or("a non-blocking communicator had not launched yet")
    };
    let clearance = clearance();
    let ours = rank.bracket.with(|slot| {
        let current = slot.as_mut().filter(|current| current.open.is_some_and(|still| still.index == open.index))?;
        current.ending = Ending::Due;
        if clearance.is_ok() { slot.take() } else { *slot }
    });
    match (ours.and_then(|current| current.open), &clearance) {
        (None, _) => return,
        (Some(open), Ok(_)) => stop(rank, thread, plan, cursor, open),
        (Some(_), Err(why)) => {
            spoil(rank, open.index, Flags::EXTENDED);
            rank.warn(format!("a range of `{}` stays open past its last match, because {why}", cursor.selector));
        }
    }
    cursor.release_siblings();
}

fn stop(rank: &Rank, thread: &Thread, plan: &Plan, cursor: &Cursor, open: Open) {
    switches::unwatch_launches(switches::Reason::Measuring);
    if plan.collects {
        counters::end(rank, thread);
    }
    // With `--kill`, Nsight Compute ends the process inside the stop.
    if rank.journal().close_range(open.index) == Some(0) {
        rank.warn(format!(
            "no kernel was launched in a range of `{}`, so a profiler has no GPU work to show for it",
            cursor.selector
        ));
    }
    rank.store.publish();
    if let Err(code) = open.markers.stop(thread) {
        rank.warn(format!("cuProfilerStop failed with CUDA error {code}"));
    }
    log::info(format_args!("range closed"));
}
