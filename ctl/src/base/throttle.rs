//! Spaces out looks at a run directory, so that they take neither the processor nor the file server from a large job.

use std::time::{Duration, Instant};

use rangeshim_protocol::pace;

const SHORTEST: Duration = Duration::from_millis(100);

pub struct Throttle {
    next: Option<Instant>,
    /// Looks take at most one part in this many of the time.
    parts: u32,
    shortest: Duration,
}

impl Default for Throttle {
    fn default() -> Throttle {
        Throttle::one_part_in(10)
    }
}

impl Throttle {
    pub fn one_part_in(parts: u32) -> Throttle {
        Throttle { next: None, parts, shortest: SHORTEST }
    }

    /// For looks at a file that all of a job's `tasks` watch.
    pub fn shared_by(tasks: u32) -> Throttle {
        Throttle { shortest: pace::poll_interval(tasks).max(SHORTEST), ..Throttle::default() }
    }

    /// Runs `look` if it is time for one.
    pub fn run<T>(&mut self, look: impl FnOnce() -> T) -> Option<T> {
        let now = Instant::now();
        if self.next.is_some_and(|next| now < next) {
            return None;
        }
        let answer = look();
        self.next = Some(now + self.shortest.max(now.elapsed() * self.parts));
        Some(answer)
    }

    /// What `look` says if it is time for one, and otherwise false.
    pub fn look(&mut self, look: impl FnOnce() -> bool) -> bool {
        self.run(look) == Some(true)
    }
}
