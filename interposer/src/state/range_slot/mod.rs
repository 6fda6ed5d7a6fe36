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
use crate::state::event::Event;
use crate::state::plan::{Match, Plan};
use crate::state::refusal::EarlyEnd;

#[derive(Default)]
pub struct RangeSlot {
    active: Option<ActiveRange>,
    picks: u64,
    /// The generation of the rank's present plan. Matches of plans with a lower generation are ignored.
    generation: u64,
}

/// Tells a rank's ranges apart. A range's place in the journal cannot do that, because passes of counters share one
/// place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RangeId(u64);

#[derive(Clone, Copy)]
pub struct ActiveRange {
    pub id: RangeId,
    pub start: Match,
    /// The number of the match that ends the range.
    pub last: u64,
    /// Flags for what has gone wrong since the range was picked.
    pub flags: Flags,
    pub calls: u64,
    /// The algorithm and protocol that NCCL chose for the call that opened the range.
    pub choice: Option<&'static Choice>,
    /// If the range holds the kernels of several ranks, how long after the first kernel the last could start.
    pub skew_ns: u32,
    /// When the range's first kernel was launched.
    first_launch: Option<u64>,
    phase: RangePhase,
    ending: Ending,
    /// Why the range was cut short. This is cleared once the user has been told.
    unreported: Option<EarlyEnd>,
}

#[derive(Clone, Copy, PartialEq)]
enum RangePhase {
    /// The range's first match has been counted, and the range opens when that match's thread launches.
    Picked,
    Opening,
    Open(Placement),
    Closing,
}

/// Where an open range is: its record in the journal, and its CUDA context.
#[derive(Clone, Copy, PartialEq)]
pub struct Placement {
    pub journal_index: usize,
    pub context: Context,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// The range has more matches to come, or the job has yet to stop the profiler.
    NotYet,
    /// The range's last match has been counted, and the range ends when this thread has launched that match.
    AfterLaunchOf(ThreadId),
    /// The range is past its end, and closes at the first chance.
    Due,
}

impl ActiveRange {
    /// Returns a range that starts at the match `start` and ends at the match with the number `last`. It has yet to
    /// open.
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

    /// Returns where the range is, or `None` unless the range is open.
    pub fn placement(&self) -> Option<Placement> {
        if let RangePhase::Open(placement) = self.phase { Some(placement) } else { None }
    }

    /// Whether the range is open and has passed its end.
    pub fn is_due(&self) -> bool {
        self.placement().is_some() && self.ending == Ending::Due
    }

    /// Whether the range is open, and ends with the launch that `caller` has just made.
    pub fn ends_after(&self, caller: Caller) -> bool {
        let was_last = self.ending == Ending::AfterLaunchOf(caller.thread) && self.is_launched_by(caller);
        self.is_due() || (self.placement().is_some() && was_last)
    }

    /// Whether the range opens at the launch that `caller` is about to make.
    pub fn is_picked_by(&self, caller: Caller) -> bool {
        self.phase == RangePhase::Picked && self.start.thread == caller.thread && self.is_launched_by(caller)
    }

    /// Whether a launch by `caller` can hold the range's match. Inside an open NCCL group, a thread can launch kernels
    /// of its own, but none of the group's calls.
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

    /// Handles a match at which its selector starts or ends a range: picks a new range if the rank has none, and marks
    /// the range's end at its last match. Ranges cannot overlap, so a match inside another selector's range gets none;
    /// that other selector is then returned, for a warning.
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

    /// Moves the range from `Picked` to `Opening` and returns it, if the range waits for the launch that `caller` is
    /// about to make.
    pub fn begin_opening(&mut self, caller: Caller) -> Option<ActiveRange> {
        let range = self.active.as_mut().filter(|range| range.is_picked_by(caller))?;
        range.phase = RangePhase::Opening;
        Some(*range)
    }

    /// Moves the range from `Opening` to `Open`, and lets the other ranks of the process launch.
    pub fn opened(&mut self, placement: Placement) {
        if let Some(range) = self.active.as_mut().filter(|range| range.phase == RangePhase::Opening) {
            range.phase = RangePhase::Open(placement);
            let is_app = matches!(range.start.event, Event::App);
            range.start.cursor.hold_siblings_after(if is_app { None } else { Some(range.last) });
        }
    }

    /// Drops a range that was `Opening` and could not open. A later match gets a range instead.
    pub fn refused(&mut self) {
        if let Some(range) = self.active.take_if(|range| range.phase == RangePhase::Opening) {
            range.start.cursor.retry();
            range.start.cursor.release_siblings();
        }
    }

    /// Notes that `caller` has made a launch. If the launch held the last match of a range that another thread has yet
    /// to open, the range will lack that match. It is flagged as cut short, and ends after its first launch.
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

    /// Adds `calls` to the open range's count of NCCL calls. Returns where the range is, or `None` if no range is open.
    pub fn add_calls(&mut self, calls: u64) -> Option<Placement> {
        let range = self.active.as_mut()?;
        let placement = range.placement()?;
        range.calls += calls;
        Some(placement)
    }

    /// Notes that a kernel was launched in the range at the time `now`. Returns the time since the range's first
    /// launch, or 0 if the kernels are held so that they `start_together`.
    pub fn note_kernel(&mut self, now: u64, start_together: bool) -> u32 {
        let Some(range) = &mut self.active else { return 0 };
        let apart = now.saturating_sub(*range.first_launch.get_or_insert(now));
        range.skew_ns = if start_together { 0 } else { apart.try_into().unwrap_or(u32::MAX) };
        range.skew_ns
    }

    /// Notes the algorithm that NCCL chose for `call`, if that call opened the range. Returns where the range is, in
    /// that case.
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

    /// Notes the job's own `cudaProfilerStop`, which makes the range of its `cudaProfilerStart` due. Returns whether
    /// there was one.
    pub fn end_app(&mut self) -> bool {
        let Some(range) = self.awaiting_its_end().filter(|range| matches!(range.start.event, Event::App)) else {
            return false;
        };
        range.make_due();
        true
    }

    /// Ends a range whose last match will never come. A range that has not begun to open is dropped, and any other
    /// becomes due.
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

    /// Cuts the range short, and ignores later matches of plans older than `new`. This must come before any thread can
    /// see `new`, or it could cut short a range of the new plan.
    pub fn replace_plan(&mut self, new: &Plan, why: EarlyEnd) {
        self.cut_short(why);
        self.generation = new.generation();
    }

    /// Returns the selector and the reason of an open range that was cut short. Each range is returned only once, to be
    /// warned of.
    pub fn take_unreported(&mut self) -> Option<(&'static Cursor, EarlyEnd)> {
        let range = self.active.as_mut().filter(|range| range.placement().is_some())?;
        Some((range.start.cursor, range.unreported.take()?))
    }

    /// Notes that the range `id` could not close, and so stays open until the next chance. Returns false if it has
    /// closed meanwhile.
    pub fn postpone_closing(&mut self, id: RangeId) -> bool {
        let Some(range) = self.open_mut(id) else { return false };
        range.ending = Ending::Due;
        range.flags = range.flags.with(Flags::EXTENDED);
        range.start.cursor.release_siblings();
        true
    }

    /// Moves the range `id` from `Open` to `Closing`, unless another thread has closed it. Returns the range as it was
    /// when open.
    pub fn begin_closing(&mut self, id: RangeId) -> Option<ActiveRange> {
        let range = self.open_mut(id)?;
        let open = *range;
        range.phase = RangePhase::Closing;
        range.ending = Ending::Due;
        Some(open)
    }

    /// Drops the range that was `Closing`, and lets the other ranks of the process go on.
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

/// A rank's [`RangeSlot`] behind a lock, which is never held across a call to NCCL or CUDA. The same lock makes threads
/// take turns at writing kernel names into the journal.
#[derive(Default)]
pub struct SharedSlot {
    /// Whether the slot holds a range. Hooks read this flag to avoid the lock.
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

    /// Runs `step` on the slot under the lock, and then updates `is_engaged`.
    pub fn with<T>(&self, step: impl FnOnce(&mut RangeSlot) -> T) -> T {
        let mut slot = self.slot.lock();
        let result = step(&mut slot);
        self.is_engaged.store(slot.active.is_some(), Relaxed);
        result
    }
}
