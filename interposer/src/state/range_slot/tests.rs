//! Tests a profiler range's state machine under interleaving. A simulated worker thread makes NCCL calls, one
//! transition at a time, and a second thread's transitions may come between any two of the worker's.

use rangeshim_protocol::{Call, Op};

use super::*;
use crate::cuda::driver::{DeviceStream, Stream};

const WORKER: Caller = Caller { thread: ThreadId(1), is_in_group: false };
const PLACEMENT: Placement = Placement { journal_index: 0, context: Context(1) };
const STEPS_PER_CALL: usize = 8;

struct World {
    slot: RangeSlot,
    plan: &'static Plan,
    /// This and the next fields are the worker thread's own state: how many transitions it has made, the `Plan` that it
    /// last read, and the range that it means to close.
    step: usize,
    loaded: &'static Plan,
    to_close: Option<RangeId>,
    is_closing: bool,
    closed: Vec<ActiveRange>,
    reported: usize,
}

fn call_of(plan: &'static Plan, selector: usize, thread: ThreadId) -> Option<Match> {
    let call = Call { op: Op::AllReduce, size: Some(4), dtype: None, comm: 0, nranks: 2, peer: None };
    let cursor = &plan.cursors[selector];
    let event = Event::Call { call, sequence: 0, first_use: false, place: Default::default() };
    let stream = DeviceStream { stream: Stream(0), device: 0 };
    Some(Match { plan, cursor, occurrence: cursor.count()?, event, stream, thread })
}

impl World {
    fn new(select: &str) -> World {
        let slot = RangeSlot::default();
        let plan = Plan::for_test(select);
        World { slot, plan, step: 0, loaded: plan, to_close: None, is_closing: false, closed: Vec::new(), reported: 0 }
    }

    fn begin_closing(&mut self, id: Option<RangeId>) -> bool {
        self.reported += usize::from(self.slot.take_unreported().is_some());
        let range = id.and_then(|id| self.slot.begin_closing(id));
        self.closed.extend(range);
        range.is_some()
    }

    fn work_until(&mut self, step: usize) {
        while self.step < step {
            match self.step % STEPS_PER_CALL {
                0 => self.loaded = self.plan,
                1 => {
                    if let Some(due) = call_of(self.loaded, 0, WORKER.thread) {
                        self.slot.on_due_match(due);
                    }
                }
                2 => _ = self.slot.begin_opening(WORKER),
                3 => self.slot.opened(PLACEMENT),
                4 => _ = self.slot.add_calls(1),
                5 => self.to_close = self.slot.active().filter(|range| range.ends_after(WORKER)).map(|range| range.id),
                6 => self.is_closing = self.begin_closing(self.to_close),
                _ if self.is_closing => self.slot.closed(),
                _ => {}
            }
            self.step += 1;
        }
    }
}

/// Returns every pair of positions, among the worker thread's transitions for `calls` NCCL calls, at which a second
/// thread can make two transitions of its own.
fn moments(calls: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..calls * STEPS_PER_CALL)
        .flat_map(move |first| (first..calls * STEPS_PER_CALL).map(move |second| (first, second)))
}

#[test]
fn whenever_a_plan_is_replaced_only_its_own_range_is_cut_short_and_that_is_flagged() {
    let mut cuts = 0;
    for (retire_at, publish_at) in moments(7) {
        let mut world = World::new("span=3,count=all");
        let new = Plan::for_test("span=3,count=all");
        world.work_until(retire_at);
        world.slot.replace_plan(new, EarlyEnd::PolicyReplaced);
        world.work_until(publish_at);
        world.plan = new;
        world.work_until(16 * STEPS_PER_CALL);

        let (of_new, of_old): (Vec<&ActiveRange>, Vec<_>) =
            world.closed.iter().partition(|range| std::ptr::eq(range.start.plan, new));
        assert!(of_new.len() >= 2 && of_new.iter().all(|range| (range.calls, range.flags) == (3, Flags::NONE)));
        assert!(of_old.iter().all(|range| range.calls == 3 || range.flags.has(Flags::CUT_SHORT)));
        assert_eq!(world.reported, of_old.iter().filter(|range| range.flags.has(Flags::CUT_SHORT)).count());
        cuts += world.reported;
    }
    assert!(cuts > 0);
}

#[test]
fn however_late_a_second_thread_is_to_close_a_range_it_never_closes_the_next() {
    let mut closed_by_second = 0;
    for (look_at, close_at) in moments(6) {
        let mut world = World::new("span=2,count=all");
        world.work_until(look_at);
        // The second thread acts as one that ends a stream capture does: it finds a range that has had its last launch,
        // and could not close then.
        let has_launched = look_at % STEPS_PER_CALL > 4;
        let overdue = world.slot.active().filter(|range| has_launched && range.ends_after(WORKER));
        world.work_until(close_at);
        if world.begin_closing(overdue.map(|range| range.id)) {
            world.slot.closed();
            closed_by_second += 1;
        }
        world.work_until(8 * STEPS_PER_CALL);
        assert_eq!(world.closed.iter().map(|range| range.calls).collect::<Vec<_>>(), [2; 4]);
    }
    assert!(closed_by_second > 0);
}

#[test]
fn a_range_opens_at_the_launch_of_the_thread_that_picked_it_outside_any_group() {
    let mut slot = RangeSlot::default();
    let plan = Plan::for_test("allreduce");
    slot.on_due_match(call_of(plan, 0, WORKER.thread).unwrap());
    assert!(slot.begin_opening(Caller { thread: ThreadId(2), ..WORKER }).is_none());
    assert!(slot.begin_opening(Caller { is_in_group: true, ..WORKER }).is_none());
    assert!(slot.begin_opening(WORKER).is_some());
}

#[test]
fn a_refused_range_goes_to_the_next_match() {
    let mut slot = RangeSlot::default();
    let plan = Plan::for_test("allreduce");
    slot.on_due_match(call_of(plan, 0, WORKER.thread).unwrap());
    slot.begin_opening(WORKER);
    slot.refused();
    slot.on_due_match(call_of(plan, 0, WORKER.thread).unwrap());
    assert_eq!(slot.begin_opening(WORKER).unwrap().start.occurrence, 1);
}

#[test]
fn a_match_inside_the_range_of_another_selector_names_that_selector() {
    let mut slot = RangeSlot::default();
    let plan = Plan::for_test("span=2;allreduce");
    assert_eq!(slot.on_due_match(call_of(plan, 0, WORKER.thread).unwrap()), None);
    assert_eq!(slot.on_due_match(call_of(plan, 1, WORKER.thread).unwrap()), Some(plan.cursors[0].selector));
}

#[test]
fn a_range_that_could_not_close_is_flagged_and_due_for_any_thread() {
    let mut world = World::new("allreduce");
    world.work_until(6);
    assert!(world.slot.postpone_closing(world.to_close.unwrap()));
    let range = world.slot.active().unwrap();
    assert!(range.flags.has(Flags::EXTENDED) && range.ends_after(Caller { thread: ThreadId(2), is_in_group: true }));
}

#[test]
fn a_range_whose_matches_have_all_been_counted_outlives_its_plan() {
    let mut world = World::new("allreduce");
    world.work_until(2);
    world.slot.replace_plan(Plan::for_test("gather"), EarlyEnd::SelectionReplaced);
    world.work_until(STEPS_PER_CALL);
    assert_eq!(world.closed.iter().map(|range| (range.calls, range.flags)).collect::<Vec<_>>(), [(1, Flags::NONE)]);
}

#[test]
fn a_range_whose_last_match_was_launched_before_it_opened_ends_after_its_first_launch() {
    let mut slot = RangeSlot::default();
    let plan = Plan::for_test("span=2");
    let other = Caller { thread: ThreadId(2), ..WORKER };
    slot.on_due_match(call_of(plan, 0, WORKER.thread).unwrap());
    slot.on_due_match(call_of(plan, 0, other.thread).unwrap());
    slot.launched(other);
    slot.begin_opening(WORKER);
    slot.opened(PLACEMENT);
    let range = slot.active().unwrap();
    assert!(range.ends_after(WORKER) && range.flags.has(Flags::CUT_SHORT));
}
