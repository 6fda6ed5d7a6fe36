//! Decides, from the NCCL calls of rank 0 (the "leader"), when `explain` traces all ranks. Each traced period of a few
//! training steps is a "window". This module does no I/O and reads no clock.
//!
//! A pattern of calls is surely the training step only once it has repeated for many seconds, and a short job ends
//! before that. So a job that is explained from its start also gets an early window for each new pattern at once. The
//! report uses the best window.
//!
//! ```text
//! second   the leader's calls show             the leader
//! 1        a layer, three times in a row       opens early window 1, and closes it six layers later
//! 4        a whole step, three times           opens early window 2
//! 34       that step, for 30 s: it is certain  opens window 3, and closes it as the last
//! ```
//!
//! An open window goes through these stages:
//!
//! ```text
//! seek        the window is announced, and all processes begin to trace
//! ready_at    the others have had time to attach CUPTI
//! ready_after no process says any more that its GPU is busy with earlier work; steps count from here
//! is_due      the leader's GPU has finished the wanted steps and three more, or the time is up
//! close       the window lists the steps that it has covered
//! ```

use std::time::{Duration, Instant};

use rangeshim_protocol::trace::{State, Window};
use rangeshim_timeline::history::{History, Repeats};

/// Tracing covers this many more training steps than were asked for: one that is already under way, one by which ranks
/// may be apart, and one that may be slow.
const SPARE_STEPS: u64 = 3;
/// At most this many periods of tracing (windows) begin before the training step is known for certain.
const MOST_EARLY_WINDOWS: usize = 8;
/// `explain` gives up after this many periods of tracing (windows).
const MOST_WINDOWS: u32 = 12;
/// At most this many training steps are listed for one period of tracing, which bounds the size of the file that lists
/// them.
const MOST_STEPS: usize = 2000;
/// `explain` gives up if it has not found the training step for certain after this long.
pub const LIMIT: Duration = Duration::from_secs(900);

/// Returns how long the period of tracing `window` may last before it is ended by the clock: the time for the `wanted`
/// training steps and a few spare ones, each `SLOWDOWN` times as slow as the measured `step_ns`, but at most an hour,
/// plus a margin.
pub fn longest(window: &Window) -> Duration {
    /// The deadline for tracing allows for training steps that take this many times as long as they did before tracing
    /// began.
    const SLOWDOWN: u64 = 4;
    const LONGEST_STEPS: Duration = LIMIT.saturating_mul(4);
    const MARGIN: Duration = Duration::from_secs(20);
    let steps = u64::from(window.wanted) + SPARE_STEPS;
    let time_for_steps = Duration::from_nanos(window.step_ns.saturating_mul(SLOWDOWN * steps));
    time_for_steps.min(LONGEST_STEPS) + MARGIN
}

/// Whether another period of tracing (a window) can follow the one that is ending.
#[derive(Clone, Copy, PartialEq)]
pub enum AfterWindow {
    MayGoOn,
    /// The job is exiting, or the policy has been replaced.
    MustEnd,
}

pub struct Leader {
    /// The latest period of tracing that rank 0 has announced. Before the first has begun, its number is 0.
    pub window: Window,
    began: Instant,
    /// The lengths of the repeating patterns of calls that have been traced early, before the training step was
    /// certain. It is `None` if `explain` was asked of a job that was already running, which is never traced early.
    tried: Option<Vec<usize>>,
    open: Option<OpenWindow>,
}

struct OpenWindow {
    /// The number of rank 0's last NCCL call before this period of tracing began.
    opened_after: u64,
    /// The number of the last NCCL call that rank 0's GPU had finished when all ranks were sure to be tracing.
    ready_after: Option<u64>,
    /// The time by which the other processes should have begun to trace.
    ready_at: Instant,
    /// The time at which tracing ends even if it has covered too few training steps.
    ends_at: Instant,
    /// The number of NCCL calls in the longest repeating pattern that has been seen since this period of tracing began.
    calls_in_a_step: u64,
    /// The number of the last NCCL call that rank 0's GPU had finished when it became time to end this period of
    /// tracing.
    due_after: Option<u64>,
}

impl Leader {
    /// Makes the state with which rank 0 schedules tracing, before any has begun. `window` names rank 0's process and
    /// the user's request. `is_from_start` says that the job is explained from its start.
    pub fn new(window: Window, is_from_start: bool, now: Instant) -> Leader {
        Leader { window, began: now, tried: is_from_start.then(Vec::new), open: None }
    }

    /// Begins a period of tracing (a window) if rank 0's calls in `history` show a training step that is certain, or a
    /// new repeating pattern that may be traced early. Marks the window as the last if the limit on time or on windows
    /// has been reached. Returns whether `window` has changed.
    ///
    /// A job may end before its training step is certain (`is_settled`). So each new pattern is also traced at once, up
    /// to `MOST_EARLY_WINDOWS` times, and `tried` keeps the lengths of those patterns. A job that was already running
    /// when `explain` began has no `tried`, and is traced only once its step is certain.
    pub fn seek(&mut self, history: &History, now: Instant) -> bool {
        // A new period of tracing can begin only if none is under way (`Open`), and the final one has not ended
        // (`Last`).
        if self.window.state != State::Closed {
            return false;
        }
        if now - self.began > LIMIT || self.window.number >= MOST_WINDOWS {
            self.window.state = State::Last;
            return true;
        }
        let Some(Repeats { length, time_ns, calls }) = &history.current else { return false };
        let Some(latest) = calls.last() else { return false };
        // Rank 0's repeating pattern of NCCL calls is traced if no pattern of its length has been `tried` yet and early
        // tracing is still allowed, or if it is certain to be the training step (`is_settled`).
        match &mut self.tried {
            Some(tried) if tried.len() < MOST_EARLY_WINDOWS && !tried.contains(length) => tried.push(*length),
            _ if history.is_settled => {}
            _ => return false,
        }
        let number = self.window.number + 1;
        let state = State::Open;
        self.window = Window { number, state, step_ns: *time_ns, steps: Vec::new(), ..self.window.clone() };
        self.open = Some(OpenWindow {
            opened_after: history.seen(),
            ready_after: None,
            ready_at: now,
            ends_at: now + longest(&self.window),
            calls_in_a_step: latest.end - latest.start,
            due_after: None,
        });
        true
    }

    /// Gives the other ranks until `time` to begin tracing. The deadline at which tracing ends is postponed by as much.
    pub fn allow_until(&mut self, time: Instant) {
        if let Some(open) = &mut self.open {
            open.ends_at += time - open.ready_at;
            open.ready_at = time;
        }
    }

    /// Whether it is time to end the `open` period of tracing: rank 0's GPU has finished the `wanted` training steps
    /// and some spare ones, or the deadline `ends_at` has passed. False if no period is open. `finished` is the number
    /// of the last call that rank 0's GPU has finished. `is_any_behind` tells whether some process's GPU is still busy
    /// with work from before the period.
    pub fn is_due(
        &mut self,
        history: &History,
        finished: u64,
        is_any_behind: impl Fn(&Window) -> bool,
        now: Instant,
    ) -> bool {
        // A period of tracing cannot end before the other processes have had time to attach CUPTI (`ready_at`).
        let Some(open) = self.open.as_mut().filter(|open| now >= open.ready_at) else { return false };
        // Training steps count as traced only once every process's GPU has finished the work that was launched before
        // tracing began. When that is so, or half the time allowed for tracing has passed, `ready_after` notes the NCCL
        // call of rank 0 after which they count.
        if open.ready_after.is_none()
            && (now - open.ready_at > longest(&self.window) / 2 || !is_any_behind(&self.window))
        {
            open.ready_after = Some(finished.max(open.opened_after));
        }
        let latest_repeat = history.current.as_ref().and_then(|repeats| repeats.calls.last());
        // Tracing may have begun on a short repeating pattern of NCCL calls, such as one layer's, before the whole
        // training step showed. So the length of a step is taken from the longest pattern seen since.
        open.calls_in_a_step = open.calls_in_a_step.max(latest_repeat.map_or(0, |step| step.end - step.start));
        // Tracing lasts for this many of rank 0's NCCL calls: those of the training steps that the user asked for, and
        // of `SPARE_STEPS` more, for a step already under way, for ranks that are a step apart, and for a slow step.
        let needed = (u64::from(self.window.wanted) + SPARE_STEPS) * open.calls_in_a_step;
        let is_due = open.ready_after.is_some_and(|ready| finished >= ready + needed) || now > open.ends_at;
        open.due_after = is_due.then_some(finished);
        is_due
    }

    /// Stops scheduling tracing for the job. A period of tracing that is under way ends, and lists no training steps.
    pub fn resign(&mut self) {
        self.open = None;
        self.window.state = State::Closed;
        self.window.has_resigned = true;
    }

    /// Ends the period of tracing that is under way, if there is one, and lists in `window` the training steps that it
    /// has covered. `then` says whether another period may follow. `history`, rank 0's calls, must be up to date.
    pub fn close(&mut self, history: &History, then: AfterWindow) {
        let Some(open) = self.open.take() else { return };
        // The repeats of rank 0's present pattern of NCCL calls are taken to be the training steps. Each is a range of
        // call numbers.
        let seen_steps = history.current.as_ref().map_or(&[][..], |repeats| &repeats.calls);
        // Rank 0's host may be many training steps ahead of its GPU. The steps that the GPU has not finished are left
        // out, since other ranks have not traced them.
        let finished_steps =
            &seen_steps[..seen_steps.partition_point(|step| open.due_after.is_none_or(|last| step.end <= last + 1))];
        let after = |number: u64| &finished_steps[finished_steps.partition_point(|step| step.start <= number)..];
        // These are the training steps that began once all ranks were known to be tracing. The result is `None` if they
        // are fewer than the user asked for, as when the job ends early.
        let traced_by_all = open.ready_after.map(after).filter(|steps| steps.len() >= self.window.wanted as usize);
        // If too few training steps are known to have been traced by all ranks, every step since tracing began is
        // listed. The report then works out which of them all ranks have in their traces.
        self.window.steps =
            traced_by_all.unwrap_or(after(open.opened_after)).iter().take(MOST_STEPS).cloned().collect();
        // Until the training step is certain, each repeating pattern of NCCL calls is traced only once, and `tried`
        // lists them by length. The pattern may have changed during this trace, so the one that was in fact traced is
        // listed too.
        if traced_by_all.is_some()
            && let Some(tried) = &mut self.tried
            && let Some(repeats) = &history.current
            && !tried.contains(&repeats.length)
        {
            tried.push(repeats.length);
        }
        self.window.is_settled = history.is_settled;
        // No further period of tracing follows (`Last`) if the caller forbids one, or if `explain` has what it needs:
        // the training step is known for certain (`is_settled`), and all ranks have traced enough steps.
        self.window.state = if then == AfterWindow::MustEnd || (history.is_settled && traced_by_all.is_some()) {
            State::Last
        } else {
            State::Closed
        };
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::journal::{Details, Recent, Snapshot};
    use rangeshim_protocol::{Call, Op};
    use rangeshim_timeline::history::Patience;

    use super::*;

    /// The windows of a job that makes a call every 100 ms, and whose op at each number is `op`: for each, the second
    /// in which it closed, its state, and the lengths of its steps.
    fn windows(is_from_start: bool, op: impl Fn(u64) -> Op) -> Vec<(u64, State, Vec<u64>)> {
        let began = Instant::now();
        let mut history = History::default();
        let mut closed = Vec::new();
        let mut leader = Leader::new(Window { wanted: 3, ..Window::default() }, is_from_start, began);
        for number in 1..2000 {
            let call = Call { op: op(number), size: Some(4096), dtype: None, comm: 0, nranks: 2, peer: None };
            let details = Details { time: number * 100_000_000, ..Details::default() };
            let recent = vec![Recent { number, call, sequence: number - 1, details, choice: None }];
            let now = began + Duration::from_nanos(details.time);
            history.extend(Snapshot { recent, ..Snapshot::default() });
            history.judge(Patience::USUAL, now);
            if leader.seek(&history, now) {
                leader.allow_until(now + Duration::from_millis(200));
            } else if leader.is_due(&history, number, |_| false, now) {
                leader.close(&history, AfterWindow::MayGoOn);
                let lengths = leader.window.steps.iter().map(|step| step.end - step.start).collect();
                closed.push((number / 10, leader.window.state, lengths));
            }
            if leader.window.state == State::Last {
                break;
            }
        }
        closed
    }

    fn layers(number: u64) -> Op {
        [Op::AllReduce, Op::AllGather, Op::Broadcast, Op::ReduceScatter][number as usize % 4]
    }

    #[test]
    fn a_new_job_is_traced_at_once_and_again_when_its_step_is_sure_and_a_running_one_only_then() {
        let summary = |is_from_start| {
            let all = windows(is_from_start, layers);
            assert!(all.iter().all(|(.., lengths)| lengths.len() > 3 && lengths.iter().all(|length| *length == 4)));
            Vec::from_iter(all.into_iter().map(|(second, state, _)| (second / 10, state)))
        };
        assert_eq!(summary(true), [(0, State::Closed), (2, State::Last)]);
        assert_eq!(summary(false), [(2, State::Last)]);
    }

    #[test]
    fn the_last_window_has_whole_steps_where_the_first_had_micro_batches() {
        let all = windows(true, |number| if number % 33 == 0 { Op::Reduce } else { layers(number % 33) });
        let (_, state, lengths) = all.last().unwrap();
        assert_eq!((*state, lengths[0], lengths.len() > 3), (State::Last, 33, true));
    }

    #[test]
    fn it_gives_up_on_a_job_with_no_step_and_closes_a_window_in_which_nothing_happens() {
        let began = Instant::now();
        let mut history = History::default();
        let mut leader = Leader::new(Window::default(), true, began);
        assert!(!leader.seek(&history, began + LIMIT) && leader.seek(&history, began + 2 * LIMIT));
        assert_eq!((leader.window.state, leader.window.number), (State::Last, 0));

        history.current = Some(Repeats { length: 1, time_ns: 1000, calls: vec![1..2, 2..3] });
        let mut leader = Leader::new(Window::default(), true, began);
        assert!(leader.seek(&history, began));
        assert_eq!(
            [10, 30].map(|seconds| leader.is_due(&history, 3, |_| false, began + Duration::from_secs(seconds))),
            [false, true]
        );
    }

    #[test]
    fn a_window_grows_with_its_pattern_and_lists_only_steps_that_the_gpu_has_finished() {
        let now = Instant::now();
        let mut history = History::default();
        history.current = Some(Repeats { length: 1, time_ns: 1000, calls: vec![1..2, 2..3] });
        let mut leader = Leader::new(Window { wanted: 3, ..Window::default() }, true, now);
        assert!(leader.seek(&history, now));
        let calls = (0..40).map(|step| 1 + 12 * step..13 + 12 * step).collect();
        history.current = Some(Repeats { length: 12, time_ns: 1000, calls });
        assert_eq!((0..100).find(|finished| leader.is_due(&history, *finished, |_| false, now)), Some(72));
        leader.close(&history, AfterWindow::MayGoOn);
        assert_eq!((leader.window.steps.len(), leader.seek(&history, now)), (6, false));
    }

    #[test]
    fn steps_count_only_once_no_gpu_is_behind() {
        let now = Instant::now();
        let mut history = History::default();
        history.current = Some(Repeats { length: 1, time_ns: 1000, calls: vec![1..2, 2..3] });
        let mut leader = Leader::new(Window { wanted: 3, ..Window::default() }, true, now);
        assert!(leader.seek(&history, now));
        assert_eq!((0..100).find(|finished| leader.is_due(&history, *finished, |_| *finished < 40, now)), Some(46));
    }
}
