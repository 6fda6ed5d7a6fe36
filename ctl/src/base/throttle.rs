//! Limits how often a job's files in the run directory are polled, so that polling leaves the CPU and the file server
//! to a large job. The longer a poll takes, the later the next one comes:
//!
//! ```text
//! a poll takes   the next may start, at one part in 10
//! 1 ms           100 ms after its start, which is the shortest interval
//! 2 s            20 s after its start
//! ```

use std::time::{Duration, Instant};

use rangeshim_protocol::pace;

/// The least time between the starts of two polls, however fast they are.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// By default, polling takes at most 1/N of the elapsed time, where N is this number.
const DEFAULT_TIME_PARTS: u32 = 10;

/// Spaces out the repeats of a poll, so that polling takes a bounded share of the elapsed time.
pub struct Throttle {
    next_poll: Option<Instant>,
    /// Polling takes at most 1/`time_parts` of the elapsed time.
    time_parts: u32,
    shortest_interval: Duration,
}

impl Default for Throttle {
    fn default() -> Throttle {
        Throttle::one_part_in(DEFAULT_TIME_PARTS)
    }
}

impl Throttle {
    /// Returns a throttle under which polling takes at most 1/`time_parts` of the elapsed time.
    pub fn one_part_in(time_parts: u32) -> Throttle {
        Throttle { next_poll: None, time_parts, shortest_interval: SHORTEST_INTERVAL }
    }

    /// Returns a throttle for a file that each of a job's `rangeshim` processes polls. `tasks` is the number of those
    /// processes: the more there are, the less often each polls.
    pub fn shared_by(tasks: u32) -> Throttle {
        Throttle { shortest_interval: pace::poll_interval(tasks).max(SHORTEST_INTERVAL), ..Throttle::default() }
    }

    /// Runs `poll` and returns its answer, or returns `None` if the last poll was too recent.
    pub fn run<T>(&mut self, poll: impl FnOnce() -> T) -> Option<T> {
        let start = Instant::now();
        if self.next_poll.is_some_and(|next_poll| start < next_poll) {
            return None;
        }
        let answer = poll();
        // The slower a poll is, the later the next one comes, so that polling takes at most 1/`time_parts` of the time.
        let interval = self.shortest_interval.max(start.elapsed() * self.time_parts);
        self.next_poll = Some(start + interval);
        Some(answer)
    }

    /// Runs `poll` and returns its answer, or returns `false` if the last poll was too recent.
    pub fn look(&mut self, poll: impl FnOnce() -> bool) -> bool {
        self.run(poll) == Some(true)
    }
}
