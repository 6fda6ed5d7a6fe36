//! The fixed schedule by which a job is explained when no command gives it orders, as under `policy set --explain`. It
//! knows nothing of steps. This module does no I/O and reads no clock.
//!
//! ```text
//! watch 2 s      trace up to 6 s      watch 18 s
//! ```
//!
//! A job that is explained from its start is watched for 5 s more before it is traced, and the time in which it makes
//! no calls, as while it compiles, does not count. A running job may be a server without requests. So its watch begins
//! at its next call, and its trace waits for a moment with calls.

use std::time::Duration;

use rangeshim_protocol::trace::{SPARE_STEPS, State};

const START_UP: Duration = Duration::from_secs(5);
/// A starting job's time counts for this long after each of its NCCL calls.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// A running job that makes no call at all is waited for this long before its watch begins.
const LONGEST_WAIT_FOR_A_CALL: Duration = Duration::from_secs(600);
/// The trace begins after one part in this many of the watch.
const PARTS_BEFORE_THE_TRACE: u32 = 10;
/// A trace lasts this long, or for this many kernels, for each step that it is to hold.
const TRACE_FOR_A_STEP: Duration = Duration::from_secs(1);
const KERNELS_FOR_A_STEP: usize = 5000;

pub struct Schedule {
    trace_after: Duration,
    end_after: Duration,
    steps: u32,
    is_from_start: bool,
    watched: Duration,
    traced: Duration,
    silence: Duration,
    /// For how long the job has made no call since the request, until it has made one.
    before_first_call: Option<Duration>,
}

/// What a process has done since its schedule last heard from it.
pub struct Progress {
    pub elapsed: Duration,
    pub has_made_calls: bool,
    /// While a window is open and CUPTI is attached, or never will be: the kernels that were launched in it.
    pub kernels_traced: Option<usize>,
}

impl Schedule {
    pub fn new(watch: Duration, steps: u32, is_from_start: bool) -> Schedule {
        let start_up = if is_from_start { START_UP } else { Duration::ZERO };
        Schedule {
            trace_after: start_up + watch / PARTS_BEFORE_THE_TRACE,
            end_after: start_up + watch,
            steps: steps + SPARE_STEPS,
            is_from_start,
            watched: Duration::ZERO,
            traced: Duration::ZERO,
            silence: LONGEST_SILENCE,
            before_first_call: Some(Duration::ZERO),
        }
    }

    /// Returns the state that the job's one window is due to go to, if any. `state` is `None` before it has opened. A
    /// trace lasts at least `shortest_trace`, in which all other processes must be able to join it.
    pub fn advance(&mut self, state: Option<State>, progress: Progress, shortest_trace: Duration) -> Option<State> {
        self.silence = if progress.has_made_calls { Duration::ZERO } else { self.silence + progress.elapsed };
        if state == Some(State::Open) {
            let kernels = progress.kernels_traced?;
            self.traced += progress.elapsed;
            let is_full =
                self.traced >= self.steps * TRACE_FOR_A_STEP || kernels >= self.steps as usize * KERNELS_FOR_A_STEP;
            return (is_full && self.traced >= shortest_trace).then_some(State::Closed);
        }
        self.before_first_call =
            self.before_first_call.filter(|_| !progress.has_made_calls).map(|it| it + progress.elapsed);
        let has_begun = self.before_first_call.is_none_or(|waited| waited > LONGEST_WAIT_FOR_A_CALL);
        let does_time_count = if self.is_from_start { self.silence < LONGEST_SILENCE } else { has_begun };
        if does_time_count {
            self.watched += progress.elapsed;
        }
        match state {
            None if self.watched >= if progress.has_made_calls { self.trace_after } else { self.end_after } => {
                Some(State::Open)
            }
            Some(State::Closed) if self.watched >= self.end_after => Some(State::Last),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which the window reaches each state, in a job that makes calls in the seconds that `is_calling`
    /// says.
    fn seconds(is_from_start: bool, kernels_a_second: usize, is_calling: fn(u32) -> bool) -> Vec<u32> {
        let mut schedule = Schedule::new(Duration::from_secs(20), 3, is_from_start);
        let mut state = None;
        let mut changes = Vec::new();
        for second in 1..1000 {
            let kernels_traced = changes.last().map(|opened| (second - opened) as usize * kernels_a_second);
            let progress =
                Progress { elapsed: Duration::from_secs(1), has_made_calls: is_calling(second), kernels_traced };
            if let Some(next) = schedule.advance(state, progress, Duration::from_secs(2)) {
                state = Some(next);
                changes.push(second);
            }
        }
        changes
    }

    #[test]
    fn a_running_job_is_watched_for_the_whole_time_beside_its_trace() {
        assert_eq!(seconds(false, 10, |_| true), [2, 8, 26]);
    }

    #[test]
    fn an_idle_server_is_watched_and_traced_once_it_has_requests_and_a_silent_job_in_the_end() {
        assert_eq!(seconds(false, 10, |second| second > 100), [102, 108, 126]);
        assert_eq!(seconds(false, 10, |second| second == 1 || second >= 10), [10, 16, 26]);
        assert_eq!(seconds(false, 0, |_| false), [620, 626, 627]);
    }

    #[test]
    fn a_trace_of_many_kernels_is_only_as_long_as_the_others_need_to_join() {
        assert_eq!(seconds(false, 100_000, |_| true), [2, 4, 22]);
    }

    #[test]
    fn the_silence_of_a_starting_job_does_not_count() {
        assert_eq!(seconds(true, 10, |second| second == 10 || second > 100), [105, 111, 129]);
    }
}
