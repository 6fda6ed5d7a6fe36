//! The life of a range: picked at a call, opened where NCCL launches, closed after its last launch.
//!
//! A rank has one range at a time. Its lock is never held across a call to NCCL or CUDA.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::Call;
use rangeshim_protocol::journal::{Flags, Range};

use crate::driver::{Context, Driver, Stream};
use crate::markers::Markers;
use crate::rank::Rank;
use crate::schedule::{Cursor, Plan};
use crate::thread::{Thread, ThreadId};
use crate::{capture, launches, log};

/// A match at which a range is due to start or end.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub plan: &'static Plan,
    pub cursor: &'static Cursor,
    pub occurrence: u64,
    pub call: Call,
    pub sequence: u64,
    pub stream: Stream,
}

/// A rank's present range.
#[derive(Default)]
pub struct Bracket {
    /// Whether there is one, for hooks to read without the lock.
    engaged: AtomicBool,
    current: Mutex<Option<Current>>,
}

#[derive(Clone, Copy)]
struct Current {
    first: Candidate,
    /// The occurrence that ends it.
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
    /// Its span has more matches to come.
    NotYet,
    /// Its last match waits for this thread's launch.
    After(ThreadId),
    /// It should have ended already, and does at the first chance.
    Overdue,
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

    fn get(&self) -> Option<Current> {
        *self.current.lock()
    }

    /// Runs `record` with the journal's number for the range that is open on `context`.
    pub fn if_open_on(&self, context: Context, record: impl FnOnce(usize)) {
        let current = self.current.lock();
        if let Some(open) = current.and_then(|current| current.open).filter(|open| open.markers.context == context) {
            record(open.index);
        }
    }
}

impl Candidate {
    fn describe(&self) -> Range {
        Range::new(self.call, self.sequence, self.cursor.index, self.occurrence)
    }
}

/// Starts or ends a range at this match. Nothing is marked until NCCL launches.
#[cold]
pub fn reach(rank: &Rank, thread: &Thread, candidate: Candidate) {
    let Candidate { cursor, occurrence, .. } = candidate;
    let inside_another = rank.bracket.with(|current| {
        if current.is_none() {
            let (opener, ending) = (thread.id(), Ending::NotYet);
            *current =
                cursor.start(occurrence).map(|last| Current { first: candidate, last, opener, open: None, ending });
        }
        let current = current.as_mut()?;
        let own = std::ptr::eq(current.first.cursor, cursor);
        if own && current.ending == Ending::NotYet {
            if occurrence < current.last {
                return None;
            }
            current.ending = Ending::After(thread.id());
        }
        cursor.advance();
        (!own).then_some(current.first.cursor.selector)
    });
    if let Some(other) = inside_another {
        rank.warn(format!("a match of `{}` lay inside a range of `{other}`, and was passed over", cursor.selector));
    }
}

/// Just before NCCL launches work of this rank.
pub fn before_launch(rank: &Rank, thread: &Thread, grouped: bool) {
    let Some(current) = rank.bracket.get() else { return };
    if current.open.is_none() && current.opener == thread.id() {
        match open(rank, thread, &current.first, grouped) {
            Ok(open) => rank.bracket.with(|current| current.iter_mut().for_each(|current| current.open = Some(open))),
            Err(why) => return pass_over(rank, why),
        }
    }
    if let Some(open) = rank.bracket.get().and_then(|current| current.open) {
        rank.journal().add_range_calls(open.index, thread.calls_of(rank.slot));
    }
}

/// Opens a range, or says why this occurrence cannot have one.
fn open(rank: &Rank, thread: &Thread, first: &Candidate, grouped: bool) -> Result<Open, Option<&'static str>> {
    if !rank.claim() {
        return Err(None);
    }
    let driver = Driver::get().ok_or(Some("the CUDA driver is not loaded"))?;
    let context = driver.nccl_context(first.stream, rank.device).ok_or(Some("its stream has no CUDA context"))?;
    let _no_capture = capture::exclude()
        .filter(|_| !driver.is_capturing(first.stream))
        .ok_or(Some("a CUDA graph was being captured, which starting a profiler would break"))?;
    let range = Range { flags: if grouped { Flags::GROUPED } else { Flags::NONE }, ..first.describe() };
    let label = range.label(rank.identity().rank);
    log::info(format_args!("range opens: {label}"));
    let index = rank.journal().open_range(&range);
    let (markers, started) = Markers::start(driver, context, first.plan.policy.marker, &label, thread);
    if let Err(code) = started {
        rank.journal().flag_range(index, Flags::FAILED);
        rank.warn(format!("cuProfilerStart failed with CUDA error {code}, so the profiler may miss its range"));
    }
    launches::watch();
    Ok(Open { index, markers })
}

fn pass_over(rank: &Rank, why: Option<&str>) {
    let dropped = rank.bracket.with(|current| current.take().inspect(|current| current.first.cursor.retry()));
    if let (Some(current), Some(why)) = (dropped, why) {
        rank.warn(format!("a match of `{}` was passed over: {why}", current.first.cursor.selector));
    }
}

/// Just after NCCL has launched work of this rank, or has failed to.
pub fn after_launch(rank: &Rank, thread: &Thread, accepted: bool) {
    let Some(Current { open: Some(open), ending, .. }) = rank.bracket.get() else { return };
    if !accepted {
        rank.journal().flag_range(open.index, Flags::FAILED);
    }
    match ending {
        Ending::After(closer) if closer == thread.id() => close(rank, thread),
        Ending::Overdue => close(rank, thread),
        _ => {
            let markers = open.markers.end_label(thread);
            rank.bracket.with(|current| {
                current.iter_mut().flat_map(|current| &mut current.open).for_each(|open| open.markers = markers)
            });
        }
    }
}

/// This thread's group was only simulated.
pub fn never_launched(rank: &Rank, thread: &Thread) {
    match rank.bracket.get() {
        Some(Current { open: None, opener, .. }) if opener == thread.id() => {
            pass_over(rank, Some("its group was only simulated"))
        }
        _ => after_launch(rank, thread, true),
    }
}

/// Ends a span whose last match will never come.
pub fn cut_short(rank: &Rank, thread: &Thread, because: &str) {
    let cut = rank.bracket.with(|current| {
        let current = current.as_mut().filter(|current| current.ending == Ending::NotYet)?;
        current.ending = Ending::Overdue;
        current.first.cursor.advance();
        Some((current.first, current.open?))
    });
    if let Some((first, open)) = cut {
        rank.journal().flag_range(open.index, Flags::CUT_SHORT);
        rank.warn(format!("a span of `{}` ends before its last match, because {because}", first.cursor.selector));
    }
    close_if_overdue(rank, thread);
}

pub fn close_if_overdue(rank: &Rank, thread: &Thread) {
    if rank.bracket.get().is_some_and(|current| current.ending == Ending::Overdue) {
        close(rank, thread);
    }
}

fn close(rank: &Rank, thread: &Thread) {
    let no_capture = capture::exclude();
    let closing = rank.bracket.with(|slot| {
        let current = slot.as_mut()?;
        let open = current.open?;
        if no_capture.is_none() || !open.markers.can_stop_on(thread) {
            current.ending = Ending::Overdue;
            rank.journal().flag_range(open.index, Flags::EXTENDED);
            return None;
        }
        *slot = None;
        Some(open)
    });
    let Some(open) = closing else { return };
    launches::unwatch();
    // With `--kill`, Nsight Compute ends the process inside the stop.
    rank.journal().close_range(open.index);
    rank.store.publish();
    if let Err(code) = open.markers.stop(thread) {
        rank.warn(format!("cuProfilerStop failed with CUDA error {code}"));
    }
    log::info(format_args!("range closed"));
}
