//! Which matches get a range. It depends on nothing but the order of calls, so that every replay
//! pass, and every member of a communicator, picks the same collective.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rangeshim_protocol::fast_path::rarely;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::{Call, Op, Policy, Selector, Target};

use crate::state::agreed_start::{AgreedStart, CommStart};
use crate::state::backend::{CallObserver, Needs, PlanBackends, RangeBackend};

/// A policy, and one rank's progress through it.
pub struct Plan {
    pub policy: &'static Policy,
    /// One for each selector.
    pub cursors: Vec<Cursor>,
    /// The back end that measures the policy's ranges, if its matches get any.
    pub range_backend: Option<&'static dyn RangeBackend>,
    /// The back end that must be told of each call, if any must.
    pub observer: Option<&'static dyn CallObserver>,
    pub needs: Needs,
    /// Greater for each plan that is put into force later.
    generation: AtomicU64,
    /// The request that the plan's results answer.
    pub request: Request,
    /// The value of `Registry::selection_serial` when the plan was put into force.
    selection_serial: AtomicU64,
    pub recording: Recording,
    /// Set once [`Recording::SitesForStep`] has served its purpose, or has proved too costly.
    has_stopped_reading_sites: AtomicBool,
    /// A bit for each op that `may_match` may say yes to.
    ops: u32,
    /// A bit for each op that `needs_full_record` says yes to.
    detailed_ops: u32,
    /// The least and the greatest size that `may_match` may say yes to.
    sizes: (u64, u64),
    /// Whether calls that no selector matches matter too.
    follows_all: bool,
    pub follows_exchanges: bool,
    pub agreed_start: AgreedStart,
}

/// What a journal keeps of the calls that no selector matches.
#[derive(Clone, Copy, PartialEq)]
pub enum Recording {
    /// How many there were of each op.
    Ops,
    Calls,
    /// The calls, each with its site and NCCL's choice.
    Sites,
    /// The calls, with their sites on chosen ranks for as long as the step is sought. Equal calls from different lines
    /// of the job must be told apart, or one layer would be taken for the step.
    SitesForStep,
}

/// `Plan::detailed_ops` of the newest plan.
static DETAILED_OPS: AtomicU32 = AtomicU32::new(0);

/// A guess at `Plan::needs_full_record`, before the call's rank is known.
#[inline(always)]
pub fn likely_needs_full_record(op: Op) -> bool {
    DETAILED_OPS.load(Relaxed) & (1 << op as u32) != 0
}

impl Plan {
    /// Plans are never freed, because a hook may still be using one that has been replaced. [`Plan::start`] must follow.
    pub fn new(
        policy: &'static Policy,
        request: Request,
        backends: PlanBackends,
        starts: Vec<CommStart>,
        recording: Recording,
    ) -> &'static Plan {
        let needs = backends.needs;
        let selectors = policy.select.selectors();
        let cursors = selectors.iter().enumerate().map(|(index, selector)| Cursor::new(index, selector));
        let follows_exchanges = needs.exchanges || selectors.iter().any(|selector| selector.names(Op::AllToAllV));
        let follows_all = needs.every_call
            || matches!(recording, Recording::Sites | Recording::SitesForStep)
            || selectors.iter().any(|selector| selector.target != Target::Calls);
        let (ops, sizes) = match follows_all || !starts.is_empty() {
            true => (u32::MAX, (0, u64::MAX)),
            false => selectors.iter().fold((0, (u64::MAX, 0)), |(ops, (least, greatest)), selector| {
                let (transfers, (low, high)) = match selector.names(Op::AllToAllV) {
                    true => (1 << Op::Send as u32 | 1 << Op::Recv as u32, (0, u64::MAX)),
                    false => (0, selector.sizes()),
                };
                (ops | transfers | selector.ops(), (low.min(least), high.max(greatest)))
            }),
        };
        let detailed_ops = if recording != Recording::Ops { u32::MAX } else { ops };
        Box::leak(Box::new(Plan {
            policy,
            cursors: cursors.collect(),
            range_backend: backends.ranges,
            observer: backends.observer,
            needs,
            generation: 0.into(),
            request,
            selection_serial: 0.into(),
            recording,
            has_stopped_reading_sites: false.into(),
            ops,
            detailed_ops,
            sizes,
            follows_all,
            follows_exchanges,
            agreed_start: AgreedStart::new(starts),
        }))
    }

    /// Readies a new or retired plan to be put into force, with no match counted.
    pub fn start(&'static self, selection_serial: u64) -> &'static Plan {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        self.generation.store(GENERATIONS.fetch_add(1, Relaxed), Relaxed);
        self.selection_serial.store(selection_serial, Relaxed);
        self.has_stopped_reading_sites.store(false, Relaxed);
        self.cursors.iter().for_each(|cursor| cursor.rewind(self.needs.passes));
        DETAILED_OPS.store(self.detailed_ops, Relaxed);
        self
    }

    /// Whether a new plan with these arguments, and with no agreed starts, would be the same as this plan.
    pub fn can_serve_again_for(&self, policy: &Policy, request: Request, recording: Recording) -> bool {
        std::ptr::eq(self.policy, policy)
            && self.request == request
            && self.recording == recording
            && self.agreed_start.is_immediate()
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub fn selection_serial(&self) -> u64 {
        self.selection_serial.load(Relaxed)
    }

    /// Whether a chosen rank is still to journal the site of every call, for the search for the step.
    #[inline]
    pub fn reads_sites_for_step(&self) -> bool {
        self.recording == Recording::SitesForStep && !self.has_stopped_reading_sites.load(Relaxed)
    }

    pub fn stop_reading_sites(&self) {
        self.has_stopped_reading_sites.store(true, Relaxed);
    }

    #[cfg(test)]
    pub fn for_test(select: &str) -> &'static Plan {
        let policy = Box::leak(Box::new(Policy { select: select.parse().unwrap(), ..Policy::default() }));
        Plan::new(policy, Request::default(), PlanBackends::default(), Vec::new(), Recording::Ops).start(0)
    }

    /// Whether the journal or a selector needs to know more of a call than its `op`.
    #[inline(always)]
    pub fn needs_full_record(&self, op: Op) -> bool {
        self.detailed_ops & (1 << op as u32) != 0
    }

    /// Whether a call can change anything in this plan. If not, it takes the fast path.
    #[inline(always)]
    pub fn may_match(&self, call: &Call) -> bool {
        let (least, greatest) = self.sizes;
        self.ops & (1 << call.op as u32) != 0
            && call.size.is_none_or(|size| least <= size && size <= greatest)
            && {
                rarely();
                self.follows_all
                || (self.follows_exchanges && call.op.is_point_to_point())
                || !self.agreed_start.has_begun()
                // A copy, so that the usual path need not put the call in memory.
                || { let call = Call { ..*call }; self.cursors.iter().any(move |cursor| cursor.selector.matches(&call)) }
            }
    }

    pub fn finish(&self) {
        self.cursors.iter().for_each(Cursor::finish);
        self.stop_reading_sites();
    }

    pub fn is_finished(&self) -> bool {
        self.cursors.iter().all(|cursor| cursor.finished.load(Relaxed))
    }
}

const NEVER: u64 = u64::MAX;

/// Progress through one selector. `start`, `advance` and `retry` need the lock of the rank's range slot.
pub struct Cursor {
    /// The selector's place in the policy.
    pub index: usize,
    pub selector: &'static Selector,
    matches: AtomicU64,
    /// The next occurrence that starts or ends a range.
    due: AtomicU64,
    /// Ranges still to make.
    left: AtomicU64,
    finished: AtomicBool,
    /// The occurrences at which a range has yet to open, and to close. Sibling threads wait there.
    opens: AtomicU64,
    closes: AtomicU64,
}

impl Cursor {
    fn new(index: usize, selector: &'static Selector) -> Cursor {
        let [matches, due, left, opens, closes] = Default::default();
        Cursor { index, selector, matches, due, left, finished: false.into(), opens, closes }
    }

    /// Goes to before its first match. Where ranges are `passes`, `count=` counts readings, and the ranges go on until
    /// those are complete.
    fn rewind(&self, passes: bool) {
        self.matches.store(0, Relaxed);
        self.due.store(self.selector.skip, Relaxed);
        self.left.store(self.selector.count.filter(|_| !passes).unwrap_or(NEVER), Relaxed);
        self.finished.store(false, Relaxed);
        self.release_siblings();
    }

    /// Counts a match, and returns its occurrence if that starts or ends a range.
    #[inline]
    pub fn count(&self) -> Option<u64> {
        let occurrence = self.matches.fetch_add(1, Relaxed);
        (occurrence >= self.due.load(Relaxed)).then_some(occurrence)
    }

    pub fn is_due_next(&self) -> bool {
        self.matches.load(Relaxed) >= self.due.load(Relaxed)
    }

    /// Whether its next match is past those that it skips.
    pub fn is_past_its_skip(&self) -> bool {
        self.matches.load(Relaxed) >= self.selector.skip
    }

    pub fn has_no_more_ranges(&self) -> bool {
        self.matches.load(Relaxed) != 0 && self.due.load(Relaxed) == NEVER
    }

    /// Whether it has passed the last match that its selector asks for, if none was passed over.
    pub fn is_past_its_count(&self) -> bool {
        let Selector { skip, every, count, span, .. } = *self.selector;
        let needed =
            count.map(|count| count.saturating_mul(span.div_ceil(every).saturating_mul(every)).saturating_add(skip));
        needed.is_some_and(|needed| self.matches.load(Relaxed) >= needed)
    }

    /// Counts a match that needs no range, and says whether it is one of those asked for.
    pub fn count_and_pick(&self) -> bool {
        let Selector { skip, every, count, .. } = *self.selector;
        let past = self.matches.fetch_add(1, Relaxed).checked_sub(skip).filter(|_| !self.finished.load(Relaxed));
        past.is_some_and(|past| past % every == 0 && count.is_none_or(|count| past / every < count))
    }

    /// Starts a range at `occurrence` if one is still due there, and returns the one that ends it.
    pub fn start(&self, occurrence: u64) -> Option<u64> {
        if occurrence < self.due.load(Relaxed) {
            return None;
        }
        let last = occurrence.saturating_add(self.selector.span - 1);
        self.left.fetch_sub(1, Relaxed);
        self.due.store(last, Relaxed);
        Some(last)
    }

    /// Moves on to the next start that lies ahead: after a range's last match, or after a start that
    /// fell inside another range. Starts stay a multiple of `every` apart.
    pub fn advance(&self) {
        let Selector { skip, every, .. } = *self.selector;
        let steps = self.matches.load(Relaxed).saturating_sub(skip).div_ceil(every);
        let next = steps.saturating_mul(every).saturating_add(skip);
        self.due.store(if self.left.load(Relaxed) == 0 || self.finished.load(Relaxed) { NEVER } else { next }, Relaxed);
    }

    /// Starts no more ranges.
    pub fn finish(&self) {
        self.finished.store(true, Relaxed);
        self.due.store(NEVER, Relaxed);
        self.release_siblings();
    }

    /// Takes back a start whose range could not open, so that a later match gets it.
    pub fn retry(&self) {
        self.left.fetch_add(1, Relaxed);
        self.advance();
    }

    /// A range has opened, and will close after the occurrence `last` if that is known.
    pub fn hold_siblings_after(&self, last: Option<u64>) {
        self.closes.store(last.unwrap_or(NEVER), SeqCst);
        self.opens.store(NEVER, SeqCst);
    }

    /// Siblings may go on, up to the next start.
    pub fn release_siblings(&self) {
        self.opens.store(self.due.load(Relaxed), SeqCst);
        self.closes.store(NEVER, SeqCst);
    }

    /// Whether this rank has yet to open a range at a match that `sibling` has reached.
    #[inline]
    pub fn has_yet_to_open(&self, sibling: &Cursor) -> bool {
        self.opens.load(SeqCst) < sibling.matches.load(Relaxed)
    }

    /// Whether this rank has yet to close a range at a match that `sibling` has passed.
    #[inline]
    pub fn has_yet_to_close(&self, sibling: &Cursor) -> bool {
        self.closes.load(SeqCst) < sibling.matches.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// First and last occurrence of each range over `matches` matches, where `refused` cannot open.
    fn ranges(select: &str, matches: u64, refused: &[u64]) -> Vec<(u64, u64)> {
        let plan = Plan::for_test(select);
        let (cursor, mut open, mut made) = (&plan.cursors[0], None, Vec::new());
        for occurrence in (0..matches).filter_map(|_| cursor.count()) {
            let (first, last) = *open.get_or_insert_with(|| (occurrence, cursor.start(occurrence).unwrap()));
            if refused.contains(&first) {
                cursor.retry();
                open = None;
            } else if occurrence == last {
                cursor.advance();
                made.extend(open.take());
            }
        }
        made
    }

    #[test]
    fn skip_count_every_and_span() {
        assert_eq!(ranges("skip=10,count=3,every=100", 999, &[]), [(10, 10), (110, 110), (210, 210)]);
        assert_eq!(ranges("count=all", 3, &[]), [(0, 0), (1, 1), (2, 2)]);
        assert_eq!(ranges("span=4,count=2", 99, &[]), [(0, 3), (4, 7)]);
        assert_eq!(ranges("span=4,count=2,every=3", 99, &[]), [(0, 3), (6, 9)]);
        assert_eq!(ranges("skip=18446744073709551615,span=9", 99, &[]), []);
    }

    #[test]
    fn a_refused_start_goes_to_the_next_in_step() {
        assert_eq!(ranges("skip=1,count=2,every=5,span=2", 99, &[1]), [(6, 7), (11, 12)]);
    }

    proptest! {
        #[test]
        fn ranges_never_overlap_and_keep_their_step(skip in 0u64..9, count in 1u64..9, every in 1u64..9, span in 1u64..9) {
            let stride = span.div_ceil(every) * every;
            let expected: Vec<_> = (0..count).map(|n| (skip + n * stride, skip + n * stride + span - 1)).collect();
            prop_assert_eq!(ranges(&format!("skip={skip},count={count},every={every},span={span}"), 500, &[]), expected);
        }
    }
}
