//! Spaces out looks at a run directory, so that they take neither the processor nor the file server from a large job.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
pub struct Throttle(Option<Instant>);

impl Throttle {
    /// What `look` says if it is time for one, and otherwise false.
    pub fn look(&mut self, look: impl FnOnce() -> bool) -> bool {
        let now = Instant::now();
        if self.0.is_some_and(|next| now < next) {
            return false;
        }
        let answer = look();
        self.0 = Some(now + SHORTEST.max(now.elapsed() * 10));
        answer
    }
}
