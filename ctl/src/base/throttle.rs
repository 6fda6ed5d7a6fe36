//! Limits how often a run directory is polled, so that polling takes neither the processor nor the file server from a
//! large job. The slower a poll is, the later the next one comes:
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
/// By default, polling takes at most one part in this many of the time.
const DEFAULT_TIME_PARTS: u32 = 10;

/// Runs a repeated poll only so often that it takes a bounded share of the time.
pub struct Throttle {
    next_poll: Option<Instant>,
    /// Polling takes at most one part in this many of the time.
    time_parts: u32,
    shortest_interval: Duration,
}

impl Default for Throttle {
    fn default() -> Throttle {
        Throttle::one_part_in(DEFAULT_TIME_PARTS)
    }
}

impl Throttle {
    /// Returns a throttle under which polling takes at most one part in `time_parts` of the time.
    pub fn one_part_in(time_parts: u32) -> Throttle {
        Throttle { next_poll: None, time_parts, shortest_interval: SHORTEST_INTERVAL }
    }

    /// Returns a throttle for polling one file that all of a job's `tasks` poll. The more they are, the less often each does.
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
        let interval = self.shortest_interval.max(start.elapsed() * self.time_parts);
        self.next_poll = Some(start + interval);
        Some(answer)
    }

    /// Runs `poll` and returns its answer, or returns `false` if the last poll was too recent.
    pub fn look(&mut self, poll: impl FnOnce() -> bool) -> bool {
        self.run(poll) == Some(true)
    }
}
