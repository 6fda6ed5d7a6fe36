//! The life of a range, as a state machine that touches neither CUDA nor a file.
//!
//! A rank has one range at a time: none → `Picked` → `Opening` → `Open` → `Closing` → none. The slow work of opening
//! and closing is done by `ranges`, between two of these steps and without the lock, so any other thread may take a
//! step in between. A thread that comes back therefore names its range by [`RangeId`].

#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::{Call, Choice, Selector};

use crate::base::thread::{Caller, ThreadId};
use crate::cuda::driver::Context;
use crate::state::cursor::Cursor;
use crate::state::event::{Event, Match};
use crate::state::plan::Plan;
use crate::state::refusal::EarlyEnd;

#[derive(Default)]
pub struct RangeSlot {
    active: Option<ActiveRange>,
    picks: u64,
    /// Plans of an earlier generation than this have been replaced.
    generation: u64,
}

/// Tells a rank's ranges apart. Their place in the journal cannot, because passes of counters share one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RangeId(u64);

#[derive(Clone, Copy)]
pub struct ActiveRange {
    pub id: RangeId,
    pub start: Match,
    /// The occurrence that ends it.
    pub last: u64,
    /// What has gone wrong since it was picked.
    pub flags: Flags,
    pub calls: u64,
    /// For the call that opened it.
    pub choice: Option<&'static Choice>,
    /// Where it holds the kernels of several ranks, how long after the first the last could start.
    pub skew_ns: u32,
    /// When its first kernel was launched.
    first_launch: Option<u64>,
    phase: RangePhase,
    ending: Ending,
    /// Why it was cut short, until the user has been told.
    unreported: Option<EarlyEnd>,
}

#[derive(Clone, Copy, PartialEq)]
enum RangePhase {
    /// Its first match has been counted, and waits for its thread's launch.
    Picked,
    Opening,
    Open(Placement),
    Closing,
}

/// Where an open range is.
#[derive(Clone, Copy, PartialEq)]
pub struct Placement {
    pub journal_index: usize,
    pub context: Context,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// Its span has more matches to come, or the job has yet to stop the profiler.
    NotYet,
    /// Its last match waits for this thread's launch.
    AfterLaunchOf(ThreadId),
    /// It ends at the first chance.
    Due,
}

impl ActiveRange {
    fn picked(id: RangeId, start: Match, last: u64) -> ActiveRange {
        ActiveRange {
            id,
            start,
            last,
            flags: Flags::NONE,
            calls: 0,
            choice: None,
            skew_ns: 0,
            first_launch: None,
            phase: RangePhase::Picked,
            ending: Ending::NotYet,
            unreported: None,
        }
    }

    /// `None` unless it is open.
    pub fn placement(&self) -> Option<Placement> {
        if let RangePhase::Open(placement) = self.phase { Some(placement) } else { None }
    }

    /// Whether it is open and has passed its end.
    pub fn is_due(&self) -> bool {
        self.placement().is_some() && self.ending == Ending::Due
    }

    /// Whether it is open, and the launch that `caller` has just made ends it.
    pub fn ends_after(&self, caller: Caller) -> bool {
        let was_last = self.ending == Ending::AfterLaunchOf(caller.thread) && self.is_launched_by(caller);
        self.is_due() || (self.placement().is_some() && was_last)
    }

    /// Whether it opens at the launch that `caller` is about to make.
    pub fn is_picked_by(&self, caller: Caller) -> bool {
        self.phase == RangePhase::Picked && self.start.thread == caller.thread && self.is_launched_by(caller)
    }

    /// A kernel that is launched inside an open group launches none of the group's calls.
    fn is_launched_by(&self, caller: Caller) -> bool {
        !caller.is_in_group || !matches!(self.start.event, Event::Call { .. })
    }

    fn make_due(&mut self) {
        self.ending = Ending::Due;
        self.start.cursor.advance();
    }
}

impl RangeSlot {
    pub fn active(&self) -> Option<ActiveRange> {
        self.active
    }

    /// Takes a match at which its cursor says that a range starts or ends. Ranges cannot overlap, so a match that lies
    /// inside another selector's range gets none. That other selector is then returned, for a warning.
    pub fn on_due_match(&mut self, due: Match) -> Option<&'static Selector> {
        if due.plan.generation() < self.generation {
            return None;
        }
        if self.active.is_none() {
            let last = due.cursor.start(due.occurrence)?;
            self.picks += 1;
            self.active = Some(ActiveRange::picked(RangeId(self.picks), due, last));
        }
        let range = self.active.as_mut()?;
        if !std::ptr::eq(range.start.cursor, due.cursor) {
            due.cursor.advance();
            due.cursor.release_siblings();
            return Some(range.start.cursor.selector);
        }
        // A range of the job's own profiler start ends at the job's stop, and not at a match.
        if range.ending == Ending::NotYet && !matches!(range.start.event, Event::App) {
            if due.occurrence < range.last {
                return None;
            }
            range.ending = Ending::AfterLaunchOf(due.thread);
        }
        due.cursor.advance();
        None
    }

    /// `Picked` → `Opening`, if the range waits for the launch of `caller`.
    pub fn begin_opening(&mut self, caller: Caller) -> Option<ActiveRange> {
        let range = self.active.as_mut().filter(|range| range.is_picked_by(caller))?;
        range.phase = RangePhase::Opening;
        Some(*range)
    }

    /// `Opening` → `Open`.
    pub fn opened(&mut self, placement: Placement) {
        if let Some(range) = self.active.as_mut().filter(|range| range.phase == RangePhase::Opening) {
            range.phase = RangePhase::Open(placement);
            let is_app = matches!(range.start.event, Event::App);
            range.start.cursor.hold_siblings_after(if is_app { None } else { Some(range.last) });
        }
    }

    /// `Opening` → none. A later match gets the range.
    pub fn refused(&mut self) {
        if let Some(range) = self.active.take_if(|range| range.phase == RangePhase::Opening) {
            range.start.cursor.retry();
            range.start.cursor.release_siblings();
        }
    }

    /// `caller` has made a launch. If that held the last match of a range which another thread has yet to open, the
    /// range will lack it, and ends after its first launch.
    pub fn launched(&mut self, caller: Caller) {
        let is_early = |range: &&mut ActiveRange| matches!(range.phase, RangePhase::Picked | RangePhase::Opening);
        if let Some(range) = self.active.as_mut().filter(is_early)
            && range.ending == Ending::AfterLaunchOf(caller.thread)
            && range.start.thread != caller.thread
            && range.is_launched_by(caller)
        {
            range.ending = Ending::AfterLaunchOf(range.start.thread);
            range.flags = range.flags.with(Flags::CUT_SHORT);
        }
    }

    /// Counts NCCL calls into the open range.
    pub fn add_calls(&mut self, calls: u64) -> Option<Placement> {
        let range = self.active.as_mut()?;
        let placement = range.placement()?;
        range.calls += calls;
        Some(placement)
    }

    /// A kernel was launched in the range at the time `now`. Returns the range's skew, which is none if its kernels are
    /// known to `start_together`.
    pub fn note_kernel(&mut self, now: u64, start_together: bool) -> u32 {
        let Some(range) = &mut self.active else { return 0 };
        let apart = now.saturating_sub(*range.first_launch.get_or_insert(now));
        range.skew_ns = if start_together { 0 } else { apart.try_into().unwrap_or(u32::MAX) };
        range.skew_ns
    }

    /// Notes NCCL's choice for a call, if that has opened the range.
    pub fn note_choice(&mut self, call: &Call, sequence: u64, choice: &'static Choice) -> Option<Placement> {
        let range = self.active.as_mut()?;
        let Event::Call { call: own, sequence: own_sequence, .. } = range.start.event else { return None };
        if own != *call || own_sequence != sequence {
            return None;
        }
        let placement = range.placement()?;
        range.choice = Some(choice);
        Some(placement)
    }

    pub fn flag(&mut self, id: RangeId, flags: Flags) {
        if let Some(range) = self.active.as_mut().filter(|range| range.id == id) {
            range.flags = range.flags.with(flags);
        }
    }

    /// The job has stopped the profiler, which makes a range that it started due. Says whether there was one.
    pub fn end_app(&mut self) -> bool {
        let Some(range) = self.awaiting_its_end().filter(|range| matches!(range.start.event, Event::App)) else {
            return false;
        };
        range.make_due();
        true
    }

    /// The range's last match will never come. If it has not begun to open it is dropped, and otherwise it is due.
    pub fn cut_short(&mut self, why: EarlyEnd) {
        let Some(range) = self.awaiting_its_end() else { return };
        if range.phase == RangePhase::Picked {
            range.phase = RangePhase::Opening;
            return self.refused();
        }
        range.make_due();
        range.flags = range.flags.with(Flags::CUT_SHORT);
        range.unreported = Some(why);
    }

    /// Cuts the range short, and takes no more matches of plans older than `new`. This must come before any thread
    /// can see `new`, so that the range is not one of its own.
    pub fn replace_plan(&mut self, new: &Plan, why: EarlyEnd) {
        self.cut_short(why);
        self.generation = new.generation();
    }

    /// Gives each range that was cut short once, when it is open.
    pub fn take_unreported(&mut self) -> Option<(&'static Cursor, EarlyEnd)> {
        let range = self.active.as_mut().filter(|range| range.placement().is_some())?;
        Some((range.start.cursor, range.unreported.take()?))
    }

    /// The range `id` could not close, and stays open until the next chance. Says whether it is still open.
    pub fn postpone_closing(&mut self, id: RangeId) -> bool {
        let Some(range) = self.open_mut(id) else { return false };
        range.ending = Ending::Due;
        range.flags = range.flags.with(Flags::EXTENDED);
        range.start.cursor.release_siblings();
        true
    }

    /// `Open` → `Closing`, unless another thread has closed the range `id` meanwhile. Returns it as it was open.
    pub fn begin_closing(&mut self, id: RangeId) -> Option<ActiveRange> {
        let range = self.open_mut(id)?;
        let open = *range;
        range.phase = RangePhase::Closing;
        range.ending = Ending::Due;
        Some(open)
    }

    /// `Closing` → none.
    pub fn closed(&mut self) {
        if let Some(range) = self.active.take_if(|range| range.phase == RangePhase::Closing) {
            range.start.cursor.release_siblings();
        }
    }

    fn awaiting_its_end(&mut self) -> Option<&mut ActiveRange> {
        self.active.as_mut().filter(|range| range.ending == Ending::NotYet)
    }

    fn open_mut(&mut self, id: RangeId) -> Option<&mut ActiveRange> {
        self.active.as_mut().filter(|range| range.id == id && range.placement().is_some())
    }
}

/// A rank's slot, for all threads. The lock is never held across a call to NCCL or CUDA. It also gives threads their
/// turns at the journal's kernel names.
#[derive(Default)]
pub struct SharedSlot {
    /// Whether the slot holds a range, for hooks to read without the lock.
    is_engaged: AtomicBool,
    slot: Mutex<RangeSlot>,
}

impl SharedSlot {
    #[inline]
    pub fn is_engaged(&self) -> bool {
        self.is_engaged.load(Relaxed)
    }

    pub fn active(&self) -> Option<ActiveRange> {
        self.slot.lock().active()
    }

    pub fn with<T>(&self, step: impl FnOnce(&mut RangeSlot) -> T) -> T {
        let mut slot = self.slot.lock();
        let result = step(&mut slot);
        self.is_engaged.store(slot.active.is_some(), Relaxed);
        result
    }
}
