//! Decides when a job that `explain` watches is traced, and when it has been watched for long enough. This module does
//! no I/O and reads no clock.
//!
//! ```text
//! second   the job shows                    the order
//! 0        broadcasts, then compiling
//! 41       a first step
//! 43       three more                       open window 1
//! 44       six steps since all were ready   close it
//! 61       20 s since the first step        end the watch
//! ```
//!
//! The trace comes early, so that a short job has one too. If what was traced turns out to be part of the start-up, or
//! layers that add up to too few steps, another window follows.

use std::time::Duration;

use rangeshim_analysis::times::{SeenSteps, WatchProgress};
use rangeshim_protocol::WatchTime;
use rangeshim_protocol::trace::{self, SPARE_STEPS, State, Window};

const MOST_WINDOWS: u32 = 3;
/// The job is traced once it has made this many steps, for this long.
const STEPS_BEFORE_A_TRACE: usize = 3;
const TIME_BEFORE_A_TRACE: Duration = Duration::from_millis(200);
/// Steps that take less than this share of the time may be the layers of a longer step that has yet to show.
const SHARE_BEFORE_A_TRACE: f64 = 0.5;
/// If the steps turn out to be this many times as long as those that a window has counted, it has counted layers.
const STEP_TO_LAYER_RATIO: f64 = 1.5;
/// Steps that train nothing may be part of the start-up. The start-up counts as over only after this long, or after
/// [`LONGEST_LOADING`] if they look like the loading of a model.
const TIME_IN_DOUBT: Duration = Duration::from_secs(8);
const LONGEST_LOADING: Duration = Duration::from_secs(120);
/// Steps that take this long are traced without spare ones, which would delay the answer.
const LONG_STEP: Duration = Duration::from_millis(500);
/// A server is traced for at least this many steps, since they are short and of many kinds, and only the trace sees
/// inside its graphs. Its trace is repeated if it has fewer than [`STEPS_BEFORE_A_TRACE`].
const TRACED_STEPS_OF_A_SERVER: usize = 32;
/// A job that has launched nothing for this long, and for two of its steps, is not traced now. It may have no requests.
const LONGEST_SILENCE: Duration = Duration::from_millis(300);
/// Steps whose usual times add up to less than this share of the time may be the layers of a server's first passes
/// through its model, between which it compiles.
const LEAST_SHARE_AFTER_START_UP: f64 = 0.1;
/// A job without steps is traced for this long.
const TRACE_WITHOUT_STEPS: Duration = Duration::from_secs(1);
/// A watch of the usual length is extended until this many steps, and this much time, were seen outside the trace.
const FEWEST_STEPS: usize = 6;
const SHORTEST_UNTRACED: Duration = Duration::from_secs(12);
/// The watch ends with what has been seen once it is overdue by this long.
const LONGEST_DELAY: Duration = Duration::from_secs(900);

pub struct Conductor {
    /// The latest order. Its number is 0 before any window has opened.
    pub window: Window,
    /// How long the user wants the job watched, if they have said.
    length: Option<Duration>,
    opened_at: Duration,
    /// Set once all processes are tracing: when that was by our clock, and by the job's.
    ready: Option<(Duration, i64)>,
    /// The length of the steps that were counted to close the latest window.
    counted_step_ns: u64,
    /// How many steps had been traced when the latest window opened.
    traced_before: usize,
}

/// What is known of the job at one moment.
pub struct Seen {
    /// The time since the job's first timed call.
    pub now: Duration,
    pub progress: WatchProgress,
    /// Whether all processes have had time to see the open window, and none says that it is not tracing yet.
    pub are_all_ready: bool,
}

impl Conductor {
    pub fn new(wanted: u32, length: Option<Duration>) -> Conductor {
        // The command's policy comes from variables, and so is the job's first request, and has no serial number.
        let window = Window { format: trace::FORMAT, ordinal: 1, wanted, ..Window::default() };
        Conductor { window, length, opened_at: Duration::ZERO, ready: None, counted_step_ns: 0, traced_before: 0 }
    }

    /// The job's time from which [`SeenSteps::since_mark`] is to count.
    pub fn mark(&self) -> i64 {
        self.ready.map_or(i64::MAX, |(_, mark)| mark)
    }

    /// For how long the window has been open at the time `now`.
    pub fn open_for(&self, now: Duration) -> Duration {
        now.saturating_sub(self.opened_at)
    }

    /// Updates `window`, and returns whether it has changed.
    pub fn decide(&mut self, seen: &Seen) -> bool {
        let next = match self.window.state {
            State::Open => self.is_trace_done(seen).then_some(State::Closed),
            State::Closed if seen.now > self.length.unwrap_or_default() + LONGEST_DELAY => Some(State::Last),
            State::Closed if self.needs_a_trace(&seen.progress) => Some(State::Open),
            State::Closed => (self.time_left(&seen.progress) == Some(Duration::ZERO)).then_some(State::Last),
            State::Last => None,
        };
        let Some(state) = next else { return false };
        let steps = seen.progress.steps.unwrap_or_default();
        match state {
            State::Open => {
                self.window.number += 1;
                self.window.step_ns = steps.step_ns;
                self.opened_at = seen.now;
                self.ready = None;
                self.traced_before = steps.traced;
            }
            State::Closed => self.counted_step_ns = steps.step_ns,
            State::Last => {}
        }
        self.window.state = state;
        true
    }

    /// Whether the latest window holds more steps than all earlier ones together.
    pub fn is_latest_window_best(&self, progress: &WatchProgress) -> bool {
        progress.steps.is_some_and(|steps| steps.traced > 2 * self.traced_before)
    }

    /// How much longer the job must be watched, or `None` while it may still be starting up.
    pub fn time_left(&self, progress: &WatchProgress) -> Option<Duration> {
        let since_start_up = Duration::from_nanos(progress.since_start_up_ns);
        let untraced = Duration::from_nanos(progress.untraced_ns);
        let length = self.length.unwrap_or(WatchTime::USUAL);
        let steps = progress.steps.filter(|steps| self.are_past_start_up(steps, since_start_up));
        // Without steps, the sign that start-up is over is that calls keep coming.
        let keeps_calling = 2.0 * progress.active_seconds as f64 >= length.as_secs_f64();
        if steps.is_none() && (progress.steps.is_some() || !keeps_calling) {
            return None;
        }
        let least_ns = LEAST_SHARE_AFTER_START_UP * progress.untraced_ns as f64;
        let are_rare = |it: SeenSteps| !it.serves && (it.untraced as f64 * it.step_ns as f64) < least_ns;
        if steps.is_some_and(are_rare) && !keeps_calling {
            return None;
        }
        if self.length.is_some() {
            return Some(length.saturating_sub(untraced));
        }
        let missing_steps =
            |it: SeenSteps| Duration::from_nanos(it.step_ns) * FEWEST_STEPS.saturating_sub(it.untraced) as u32;
        let for_steps = steps.map(missing_steps).unwrap_or_default();
        Some(length.saturating_sub(since_start_up).max(SHORTEST_UNTRACED.saturating_sub(untraced)).max(for_steps))
    }

    fn are_past_start_up(&self, steps: &SeenSteps, since_start_up: Duration) -> bool {
        let in_doubt = TIME_IN_DOUBT.min(self.length.unwrap_or(TIME_IN_DOUBT));
        steps.trains || steps.serves || since_start_up >= if steps.may_be_loading { LONGEST_LOADING } else { in_doubt }
    }

    fn needs_a_trace(&self, progress: &WatchProgress) -> bool {
        let left = self.time_left(progress);
        let is_last_chance = left == Some(Duration::ZERO);
        let Some(steps) = progress.steps else { return self.window.number == 0 && is_last_chance };
        // Steps that may still be start-up get one window, in case they are all that a short job does.
        let windows = if left.is_some() { MOST_WINDOWS } else { u32::from(!steps.may_be_loading) };
        let has_lasted = Duration::from_nanos(progress.since_start_up_ns) >= TIME_BEFORE_A_TRACE;
        let are_steady = has_lasted && steps.untraced >= STEPS_BEFORE_A_TRACE && steps.share >= SHARE_BEFORE_A_TRACE;
        let lacks_a_trace = steps.traced < self.fewest_traced(&steps);
        // A window that opens while a server is idle waits for its next request. That is tried only once.
        let is_due = match is_silent(progress) {
            true => is_last_chance && (!steps.serves || self.window.number == 0),
            false => is_last_chance || are_steady,
        };
        self.window.number < windows && lacks_a_trace && is_due
    }

    /// How many of `steps` must have been traced for no further window to be needed.
    ///
    /// A window that has counted layers has closed too soon. The rank that we follow may have a step or two in it all
    /// the same, while a rank that was quicker to stop tracing has none.
    fn fewest_traced(&self, steps: &SeenSteps) -> usize {
        if steps.serves {
            STEPS_BEFORE_A_TRACE
        } else if steps.step_ns as f64 > STEP_TO_LAYER_RATIO * self.counted_step_ns as f64 {
            STEPS_BEFORE_A_TRACE.max(self.window.wanted as usize)
        } else {
            1
        }
    }

    /// Whether the open window has held enough steps since all processes were ready, or has run out of time.
    ///
    /// A process is ready only once its GPU has finished its queue, which takes many steps if its host is far ahead.
    /// The steps until then are missing from its trace, so they never count.
    fn is_trace_done(&mut self, seen: &Seen) -> bool {
        let Some((ready_at, _)) = self.ready else {
            self.ready = seen.are_all_ready.then_some((seen.now, seen.progress.now));
            return self.ready.is_none() && self.open_for(seen.now) > self.window.longest();
        };
        let spare = if Duration::from_nanos(self.window.step_ns) < LONG_STEP { SPARE_STEPS } else { 0 };
        let has_enough = match seen.progress.steps {
            Some(steps) => {
                let wants_more =
                    steps.serves && steps.since_mark < TRACED_STEPS_OF_A_SERVER && !is_silent(&seen.progress);
                steps.since_mark >= (self.window.wanted + spare) as usize && !wants_more
            }
            None => seen.now - ready_at >= TRACE_WITHOUT_STEPS,
        };
        has_enough || seen.now - ready_at > self.window.longest()
    }
}

/// Whether the job has stopped launching for now.
fn is_silent(progress: &WatchProgress) -> bool {
    let step = Duration::from_nanos(progress.steps.map_or(0, |steps| steps.step_ns));
    Duration::from_nanos(progress.silent_ns) > LONGEST_SILENCE.max(2 * step)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    /// The second of each order for a job whose start-up ends at second 10, after which it makes steps of this length,
    /// if any. With `misses_traces`, no window holds a step.
    fn orders(length: Option<u64>, step: Option<SeenSteps>, misses_traces: bool) -> Vec<(u64, State)> {
        let mut conductor = Conductor::new(3, length.map(Duration::from_secs));
        let mut traced_ns = 0;
        let mut orders = Vec::new();
        for now in (0..20_000).map(|tick| TICK * tick) {
            traced_ns += if conductor.window.state == State::Open { TICK.as_nanos() as u64 } else { 0 };
            let since_ns = now.saturating_sub(Duration::from_secs(10)).as_nanos() as u64;
            let steps = step.filter(|step| since_ns >= 2 * step.step_ns).map(|step| SeenSteps {
                untraced: ((since_ns - traced_ns) / step.step_ns) as usize,
                traced: if misses_traces { 0 } else { (traced_ns / step.step_ns) as usize },
                since_mark: ((since_ns as i64).saturating_sub(conductor.mark()).max(0) as u64 / step.step_ns) as usize,
                ..step
            });
            let progress = WatchProgress {
                since_start_up_ns: since_ns,
                untraced_ns: since_ns - traced_ns,
                steps,
                now: since_ns as i64,
                active_seconds: since_ns / 1_000_000_000,
                silent_ns: 0,
            };
            if conductor.decide(&Seen { now, progress, are_all_ready: true }) {
                orders.push((now.as_secs(), conductor.window.state));
            }
        }
        orders
    }

    fn training(milliseconds: u64) -> Option<SeenSteps> {
        Some(SeenSteps { step_ns: milliseconds * 1_000_000, trains: true, share: 1.0, ..SeenSteps::default() })
    }

    #[test]
    fn a_job_is_traced_early_and_watched_for_twenty_seconds() {
        assert_eq!(orders(None, training(100), false), [(10, State::Open), (11, State::Closed), (30, State::Last)]);
    }

    #[test]
    fn steps_of_two_seconds_are_done_within_thirty_and_longer_ones_get_more_time() {
        assert_eq!(orders(None, training(2000), false).last(), Some(&(30, State::Last)));
        assert_eq!(orders(None, training(10_000), false).last(), Some(&(100, State::Last)));
    }

    #[test]
    fn a_length_that_the_user_gives_leaves_the_trace_out() {
        assert_eq!(orders(Some(5), training(400), false), [(11, State::Open), (13, State::Closed), (17, State::Last)]);
    }

    #[test]
    fn a_job_without_steps_is_traced_at_the_end_and_one_that_may_be_loading_is_given_time() {
        assert_eq!(orders(None, None, false), [(30, State::Open), (31, State::Closed), (31, State::Last)]);
        let loading = SeenSteps { step_ns: 1_000_000, may_be_loading: true, share: 1.0, ..SeenSteps::default() };
        assert_eq!(orders(None, Some(loading), false)[0], (130, State::Open));
    }

    #[test]
    fn steps_that_train_nothing_are_traced_as_early_as_others() {
        let inference = training(100).map(|steps| SeenSteps { trains: false, ..steps });
        assert_eq!(orders(None, inference, false), orders(None, training(100), false));
    }

    #[test]
    fn steps_that_take_little_of_the_time_are_traced_last() {
        let layers = training(100).map(|steps| SeenSteps { share: 0.2, ..steps });
        assert_eq!(orders(None, layers, false)[0], (30, State::Open));
    }

    #[test]
    fn a_server_is_traced_while_it_has_requests_and_for_more_steps_than_others() {
        let mut conductor = Conductor::new(3, None);
        let mut state_after = |since_mark: usize, silent_ms: u64| {
            let steps = SeenSteps {
                step_ns: 10_000_000,
                share: 1.0,
                untraced: 20,
                since_mark,
                serves: true,
                ..SeenSteps::default()
            };
            let progress = WatchProgress {
                since_start_up_ns: 1_000_000_000,
                steps: Some(steps),
                silent_ns: silent_ms * 1_000_000,
                ..WatchProgress::default()
            };
            conductor.decide(&Seen { now: Duration::from_secs(60), progress, are_all_ready: true });
            conductor.window.state
        };
        assert_eq!([(0, 5000), (0, 0)].map(|it| state_after(it.0, it.1)), [State::Closed, State::Open]);
        assert_eq!([(0, 0), (2, 5000), (31, 0)].map(|it| state_after(it.0, it.1)), [State::Open; 3]);
        assert_eq!(state_after(32, 0), State::Closed);
    }

    /// The second at which a window closes that has opened at second 0, if all processes are ready from the second
    /// `ready_at` on. The job makes this many steps a second.
    fn closing_second(ready_at: u64, steps_a_second: u64) -> Option<u64> {
        let mut conductor = Conductor::new(3, None);
        conductor.window.state = State::Open;
        (0..100).find(|&second| {
            let since_mark = (second as i64).saturating_sub(conductor.mark()).max(0) as u64 * steps_a_second;
            let steps = training(300).map(|steps| SeenSteps { since_mark: since_mark as usize, ..steps });
            let progress = WatchProgress { steps, now: second as i64, ..WatchProgress::default() };
            conductor.decide(&Seen { now: Duration::from_secs(second), progress, are_all_ready: second >= ready_at })
        })
    }

    #[test]
    fn a_process_whose_gpu_has_a_long_queue_to_finish_is_traced_for_as_many_steps_as_any() {
        for ready_at in 0..=20 {
            assert_eq!(closing_second(ready_at, 3), Some(ready_at + 2), "ready at second {ready_at}");
        }
    }

    #[test]
    fn a_window_closes_if_a_process_is_never_ready_or_no_step_comes() {
        assert_eq!([closing_second(u64::MAX, 3), closing_second(15, 0)], [Some(21), Some(36)]);
    }

    #[test]
    fn a_few_passes_between_long_silences_are_start_up() {
        let time_left = |active_seconds| {
            let steps = training(1).map(|steps| SeenSteps { untraced: 200, ..steps });
            let ns = 40_000_000_000;
            let progress = WatchProgress {
                since_start_up_ns: ns,
                untraced_ns: ns,
                steps,
                active_seconds,
                ..WatchProgress::default()
            };
            Conductor::new(3, None).time_left(&progress)
        };
        assert_eq!([3, 30].map(time_left), [None, Some(Duration::ZERO)]);
    }

    /// How many whole steps each window holds, in a job whose `layers` pass for steps until three steps have gone by.
    fn steps_in_each_window(wanted: u32, step_ms: u64, layers: u64) -> Vec<u64> {
        let mut conductor = Conductor::new(wanted, None);
        let mut windows = Vec::<Range<u64>>::new();
        let whole = |during: &Range<u64>, ms: u64| (during.end / ms).saturating_sub(during.start.div_ceil(ms));
        for now in (0..).step_by(10) {
            if let Some(open) = windows.last_mut().filter(|_| conductor.window.state == State::Open) {
                open.end = now;
            }
            let seen_ms = if now < 3 * step_ms { step_ms / layers } else { step_ms };
            let disturbed: u64 = windows.iter().map(|it| it.end.div_ceil(seen_ms) - it.start / seen_ms).sum();
            let steps = training(seen_ms).map(|steps| SeenSteps {
                untraced: (now / seen_ms).saturating_sub(disturbed) as usize,
                traced: windows.iter().map(|during| whole(during, seen_ms) as usize).sum(),
                since_mark: whole(&(now.min(conductor.mark() as u64)..now), seen_ms) as usize,
                ..steps
            });
            let ns = now * 1_000_000;
            let progress =
                WatchProgress { since_start_up_ns: ns, untraced_ns: ns, steps, now: now as i64, ..Default::default() };
            if conductor.decide(&Seen { now: Duration::from_millis(now), progress, are_all_ready: true }) {
                match conductor.window.state {
                    State::Open => windows.push(now..now),
                    State::Closed => {}
                    State::Last => break,
                }
            }
        }
        windows.iter().map(|during| whole(during, step_ms)).collect()
    }

    #[test]
    fn a_window_that_has_counted_layers_is_repeated_unless_it_holds_the_wanted_steps() {
        let jobs = (60..3000).step_by(84).flat_map(|step_ms| [1, 2, 3, 4, 6, 12].map(|layers| (step_ms, layers)));
        for (wanted, (step_ms, layers)) in jobs.flat_map(|job| [1, 3, 10].map(|wanted| (wanted, job))) {
            let held = steps_in_each_window(wanted, step_ms, layers);
            let case = format!("{wanted} steps of {step_ms} ms with {layers} layers: {held:?}");
            assert!(held[held.len() - 1] >= wanted.into(), "{case}");
            assert!(held.len() <= if layers == 1 || held[0] >= wanted.max(3).into() { 1 } else { 2 }, "{case}");
        }
    }

    #[test]
    fn a_second_window_is_the_best_only_if_it_holds_more_steps_than_the_first() {
        let having_traced = |traced| WatchProgress {
            since_start_up_ns: 1_000_000_000,
            steps: training(100).map(|steps| SeenSteps { untraced: 5, traced, ..steps }),
            ..WatchProgress::default()
        };
        let mut conductor = Conductor::new(3, None);
        (conductor.window.number, conductor.window.state, conductor.counted_step_ns) = (1, State::Closed, 10_000_000);
        conductor.decide(&Seen { now: Duration::from_secs(1), progress: having_traced(2), are_all_ready: true });
        assert_eq!(conductor.window.number, 2);
        let is_best = [2, 4, 5].map(|traced| conductor.is_latest_window_best(&having_traced(traced)));
        assert_eq!(is_best, [false, false, true]);
    }

    #[test]
    fn traces_that_miss_the_step_are_tried_three_times() {
        assert_eq!(orders(None, training(100), true).iter().filter(|(_, state)| *state == State::Open).count(), 3);
    }
}
