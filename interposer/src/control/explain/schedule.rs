//! The fixed schedule by which a job is explained when no command gives it orders, as under `policy set --explain`. It
//! knows nothing of steps. This module does no I/O and reads no clock.
//!
//! ```text
//! watch 2 s      trace up to 6 s      watch 18 s
//! ```
//!
//! A job that is explained from its start is watched for 5 s more before it is traced, and the time in which it makes
//! no NCCL calls, as while it compiles, does not count.

use std::time::Duration;

use rangeshim_protocol::trace::{SPARE_STEPS, State};

const START_UP: Duration = Duration::from_secs(5);
/// A starting job's time counts for this long after each of its NCCL calls.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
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
        if !self.is_from_start || self.silence < LONGEST_SILENCE {
            self.watched += progress.elapsed;
        }
        match state {
            None if self.watched >= self.trace_after => Some(State::Open),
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
    fn a_running_job_is_watched_for_the_whole_time_beside_its_trace_whatever_it_does() {
        assert_eq!(seconds(false, 10, |_| true), [2, 8, 26]);
        assert_eq!(seconds(false, 0, |_| false), [2, 8, 26]);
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
