//! The life of a profiler range, as a state machine that touches neither CUDA nor a file.
//!
//! A rank has one range at a time: none → `Picked` → `Opening` → `Open` → `Closing` → none. The module `ranges` does
//! the slow work of opening and closing between two of these transitions, without holding the state's lock, so any
//! other thread may make a transition meanwhile. A thread that takes the lock again therefore names its range by
//! [`RangeId`].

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
    /// The `Plan::generation` of the rank's present policy. Selector matches with a lower generation belong to a policy
    /// that has been replaced, and are ignored.
    generation: u64,
}

/// Identifies one of a rank's profiler ranges. The index of the range's journal record cannot do that, because several
/// passes of GPU counter collection, each a range, share one record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RangeId(u64);

#[derive(Clone, Copy)]
pub struct ActiveRange {
    pub id: RangeId,
    pub start: Match,
    /// The number of the selector match that ends the range, counting that selector's matches from 0.
    pub last: u64,
    /// Flags for what has gone wrong with the range since its first selector match, such as ending early or late.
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
    /// The range's first selector match has been counted. The range opens when the thread that made the matching call
    /// launches its GPU work.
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
    /// The range has more selector matches to come or, if the job's own `cudaProfilerStart` opened it, the job has yet
    /// to call `cudaProfilerStop`.
    NotYet,
    /// The range's last selector match has been counted, and the range ends once the given thread has launched that
    /// match's GPU work.
    AfterLaunchOf(ThreadId),
    /// The range should have ended by now, and closes as soon as it can.
    Due,
}

impl ActiveRange {
    /// Returns a profiler range, not yet open, that starts at the selector match `start` and ends at the match with the
    /// number `last`.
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

    /// Returns the range's journal index and CUDA context, or `None` unless the range is open.
    pub fn placement(&self) -> Option<Placement> {
        if let RangePhase::Open(placement) = self.phase { Some(placement) } else { None }
    }

    /// Whether the range is still open although it should have ended, and so is to close as soon as it can.
    pub fn is_due(&self) -> bool {
        self.placement().is_some() && self.ending == Ending::Due
    }

    /// Whether the range is open, and ends with the launch that `caller` has just made.
    pub fn ends_after(&self, caller: Caller) -> bool {
        self.is_due() || self.has_last_match_from(caller)
    }

    /// Whether the range is open, and its last match is in the work that `caller` has counted and is launching.
    pub fn has_last_match_from(&self, caller: Caller) -> bool {
        self.placement().is_some() && self.ending == Ending::AfterLaunchOf(caller.thread) && self.is_launched_by(caller)
    }

    /// Whether this is a range of the selector of `cursor`, and its last match is still to come.
    pub fn awaits_a_match_of(&self, cursor: &Cursor) -> bool {
        std::ptr::eq(self.start.cursor, cursor) && self.ending == Ending::NotYet
    }

    /// Whether the range opens at the launch that `caller` is about to make.
    pub fn is_picked_by(&self, caller: Caller) -> bool {
        self.phase == RangePhase::Picked && self.start.thread == caller.thread && self.is_launched_by(caller)
    }

    /// Whether a launch by `caller` can contain the call or kernel that the range's selector matched. Inside an open
    /// NCCL group, a thread can launch kernels of its own, but none of the group's NCCL calls.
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

    /// Handles `due`, a selector match at which a profiler range is to start or end. A rank has at most one range at a
    /// time:
    ///
    /// - If it has none, a range is set up. It opens later, when the matched work is launched.
    /// - If its range is this selector's, even the one just set up, and this is the last match, the end is marked.
    /// - If its range is another selector's, this match gets no range. That other selector is returned, for a warning.
    ///
    /// The result is `None` in the first two cases.
    pub fn on_due_match(&mut self, due: Match) -> Option<&'static Selector> {
        // Ignore a match that was counted under a policy which has since been replaced. A newer policy has a higher
        // generation.
        if due.plan.generation() < self.generation {
            return None;
        }
        if self.active.is_none() {
            // Tell the selector's counter (`cursor`) that a profiler range starts at this match, and get the number of
            // the match that will end the range. Give up if another thread has meanwhile moved the start to a later
            // match.
            let last = due.cursor.start(due.occurrence)?;
            // Each profiler range that the rank sets up gets the next number as its id.
            self.picks += 1;
            self.active = Some(ActiveRange::picked(RangeId(self.picks), due, last));
        }
        let range = self.active.as_mut()?;
        if !std::ptr::eq(range.start.cursor, due.cursor) {
            // A rank has one profiler range at a time, and another selector has it, so this match gets no range.
            // Schedule this selector's next range, and let the process's other ranks go on, since they wait at each
            // match where this rank is to open one.
            due.cursor.advance();
            due.cursor.release_siblings();
            return Some(range.start.cursor.selector);
        }
        // A range that the job's own `cudaProfilerStart` opened ends at its `cudaProfilerStop`, and not after a number
        // of selector matches.
        if range.ending == Ending::NotYet && !matches!(range.start.event, Event::App) {
            if due.occurrence < range.last {
                return None;
            }
            // This is the profiler range's last selector match, so the range closes once the matched call or kernel has
            // been launched by its thread.
            range.ending = Ending::AfterLaunchOf(due.thread);
        }
        // The rank's current profiler range needs no more selector matches in order to end, so work out at which match
        // the selector's next range starts.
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

    /// Moves the range from `Opening` to `Open`, and releases the other ranks of the process, which were waiting for
    /// that before their launch.
    pub fn opened(&mut self, placement: Placement) {
        if let Some(range) = self.active.as_mut().filter(|range| range.phase == RangePhase::Opening) {
            range.phase = RangePhase::Open(placement);
            let is_app = matches!(range.start.event, Event::App);
            // Tell the process's other ranks to wait again once they have launched this profiler range's last selector
            // match, until the range has closed. A range that the job's own `cudaProfilerStart` opened has no last
            // match, so they do not wait for it to close.
            range.start.cursor.hold_siblings_after(if is_app { None } else { Some(range.last) });
        }
    }

    /// Drops a range that was `Opening` and could not open. A later match of its selector gets a range instead.
    pub fn refused(&mut self) {
        if let Some(range) = self.active.take_if(|range| range.phase == RangePhase::Opening) {
            range.start.cursor.retry();
            // The process's other ranks were waiting for this range to open, and may now go on.
            range.start.cursor.release_siblings();
        }
    }

    /// Handles a race between two threads of one rank, and does nothing in any other situation. It is called after
    /// `caller` has launched GPU work.
    ///
    /// Thread A has made the first call that a profiler range should hold, but has yet to open the range. Meanwhile
    /// thread B, the `caller`, has made the range's last call and launched it. The range has missed that work, so it is
    /// flagged as cut short, and ends after A's launch instead of B's.
    pub fn launched(&mut self, caller: Caller) {
        let is_not_open_yet =
            |range: &&mut ActiveRange| matches!(range.phase, RangePhase::Picked | RangePhase::Opening);
        if let Some(range) = self.active.as_mut().filter(is_not_open_yet)
            && range.ending == Ending::AfterLaunchOf(caller.thread)
            && range.start.thread != caller.thread
            && range.is_launched_by(caller)
        {
            range.ending = Ending::AfterLaunchOf(range.start.thread);
            range.flags = range.flags.with(Flags::CUT_SHORT);
        }
    }

    /// Adds `calls` to the open range's count of NCCL calls. Returns the range's journal index and CUDA context, or
    /// `None` if no range is open.
    pub fn add_calls(&mut self, calls: u64) -> Option<Placement> {
        let range = self.active.as_mut()?;
        let placement = range.placement()?;
        range.calls += calls;
        Some(placement)
    }

    /// Notes that a kernel was launched in the profiler range at `now`, in nanoseconds since the Unix epoch. Stores and
    /// returns the range's skew: how many nanoseconds after its first kernel this one could start, which matters if the
    /// range holds the kernels of several ranks. The skew is 0 for the first kernel, and if `start_together` says that
    /// the kernels were held back to start at the same moment. With no range, the result is 0 too.
    pub fn note_kernel(&mut self, now: u64, start_together: bool) -> u32 {
        let Some(range) = &mut self.active else { return 0 };
        let apart = now.saturating_sub(*range.first_launch.get_or_insert(now));
        range.skew_ns = if start_together { 0 } else { apart.try_into().unwrap_or(u32::MAX) };
        range.skew_ns
    }

    /// Notes the algorithm that NCCL chose for `call`, if that call opened the range. In that case, returns the range's
    /// journal index and CUDA context.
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

    /// Adds `flags` to the profiler range `id`, if that is still the rank's current range.
    pub fn flag(&mut self, id: RangeId, flags: Flags) {
        if let Some(range) = self.active.as_mut().filter(|range| range.id == id) {
            range.flags = range.flags.with(flags);
        }
    }

    /// Notes the job's own `cudaProfilerStop`, and marks the range that its `cudaProfilerStart` began as ready to
    /// close. Returns whether there was such a range.
    pub fn end_app(&mut self) -> bool {
        let Some(range) = self.awaiting_its_end().filter(|range| matches!(range.start.event, Event::App)) else {
            return false;
        };
        range.make_due();
        true
    }

    /// Ends a profiler range whose last selector match will never come. A range that has not begun to open is dropped,
    /// and any other is marked to close as soon as it can.
    pub fn cut_short(&mut self, why: EarlyEnd) {
        let Some(range) = self.awaiting_its_end() else { return };
        if range.phase == RangePhase::Picked {
            // This profiler range has not begun to open, so drop it and let a later match of its selector have a range
            // instead. The method `refused` does that, but only to a range in the phase `Opening`.
            range.phase = RangePhase::Opening;
            return self.refused();
        }
        range.make_due();
        range.flags = range.flags.with(Flags::CUT_SHORT);
        // Keep the reason why the profiler range ends early, so that the user can be warned later, once the lock on the
        // range's state has been released.
        range.unreported = Some(why);
    }

    /// Ends the present range early because the rank's policy is being replaced, and from now on ignores selector
    /// matches of any `Plan` older than `new`. This must be called before any thread can see `new`, or it could end a
    /// range that was started under `new`.
    pub fn replace_plan(&mut self, new: &Plan, why: EarlyEnd) {
        self.cut_short(why);
        self.generation = new.generation();
    }

    /// If the open range is ending early, returns its selector's `Cursor` and the reason, so that the caller can warn
    /// the user. It does so only once for each range.
    pub fn take_unreported(&mut self) -> Option<(&'static Cursor, EarlyEnd)> {
        let range = self.active.as_mut().filter(|range| range.placement().is_some())?;
        Some((range.start.cursor, range.unreported.take()?))
    }

    /// Notes that the range `id` could not close, and so stays open until the next chance. Returns false if it has
    /// closed meanwhile.
    pub fn postpone_closing(&mut self, id: RangeId) -> bool {
        let Some(range) = self.open_mut(id) else { return false };
        // The profiler range should have closed by now, so mark it to close at the next chance.
        range.ending = Ending::Due;
        // This flag tells the user that the profiler range lasted longer than they asked for.
        range.flags = range.flags.with(Flags::EXTENDED);
        // The process's other ranks wait while this rank closes a profiler range. Let them go on, since the range now
        // stays open for an unknown time.
        range.start.cursor.release_siblings();
        true
    }

    /// Moves the range `id` from `Open` to `Closing`, unless another thread has closed it. Returns the range as it was
    /// when open.
    pub fn begin_closing(&mut self, id: RangeId) -> Option<ActiveRange> {
        let range = self.open_mut(id)?;
        let open = *range;
        range.phase = RangePhase::Closing;
        // Mark the closing profiler range as past its end. Otherwise a later selector match, or an attempt to end the
        // range early, would treat it as still waiting for its last match.
        range.ending = Ending::Due;
        Some(open)
    }

    /// Drops the range that was `Closing`, and releases the other ranks of the process, which were waiting for it to
    /// close.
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

/// The state of a rank's current profiler range ([`RangeSlot`]) behind a lock, which is never held across a call to
/// NCCL or CUDA. The same lock serialises the threads that write kernel names into the rank's journal.
#[derive(Default)]
pub struct SharedSlot {
    /// Whether the rank has a profiler range, in any phase from about to open to closing. Hooks read this flag to avoid
    /// the lock.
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

    /// Runs `step` on the state of the rank's profiler range, under the lock, and then updates `is_engaged`. That flag
    /// says whether the rank has a range in any phase, and lets hooks find out without the lock.
    pub fn with<T>(&self, step: impl FnOnce(&mut RangeSlot) -> T) -> T {
        let mut slot = self.slot.lock();
        let result = step(&mut slot);
        self.is_engaged.store(slot.active.is_some(), Relaxed);
        result
    }
}
