//! A clock that stands still while this process is stopped, as by Ctrl-Z or `scontrol suspend`.
//!
//! Whatever stops this process stops its job too, so a job that makes no progress meanwhile has not stalled. Every time
//! limit after which we end a job, or give up on another node, goes by this clock.
//!
//! ```text
//! real time of a reading   0.1 s   0.2 s   stopped for an hour   3600.2 s   3600.3 s
//! this clock               0.1 s   0.2 s                         0.45 s     0.55 s
//! ```

use std::ops::{Add, Sub};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A background thread reads this module's clock this often. So a much longer gap between two readings means that this
/// process was stopped, as by Ctrl-Z.
const TICK: Duration = Duration::from_millis(100);
/// The most that this module's clock advances between two readings. The rest of a longer gap counts as time in which
/// this process was stopped, as by Ctrl-Z.
const LONGEST_GAP: Duration = Duration::from_millis(250);

/// This process's one clock that leaves out time spent suspended. Its first use starts a thread that keeps reading it.
static CLOCK: LazyLock<Mutex<Clock>> = LazyLock::new(|| {
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(TICK);
            AwakeInstant::now();
        }
    });
    Mutex::new(Clock { last_reading: Instant::now(), awake: Duration::ZERO })
});

struct Clock {
    last_reading: Instant,
    /// The time for which this process has not been suspended, since the clock was made.
    awake: Duration,
}

impl Clock {
    /// Advances the clock by the real time since it was last read, but by no more than [`LONGEST_GAP`]. Returns the
    /// clock's new time.
    fn read(&mut self, now: Instant) -> AwakeInstant {
        self.awake += (now - self.last_reading).min(LONGEST_GAP);
        self.last_reading = now;
        AwakeInstant(self.awake)
    }
}

/// A moment in time, like [`Instant`], on a clock that leaves out the time for which this process was suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AwakeInstant(Duration);

impl AwakeInstant {
    pub fn now() -> AwakeInstant {
        CLOCK.lock().unwrap_or_else(PoisonError::into_inner).read(Instant::now())
    }

    pub fn elapsed(self) -> Duration {
        AwakeInstant::now() - self
    }
}

impl Add<Duration> for AwakeInstant {
    type Output = AwakeInstant;

    fn add(self, time: Duration) -> AwakeInstant {
        AwakeInstant(self.0.saturating_add(time))
    }
}

impl Sub for AwakeInstant {
    type Output = Duration;

    fn sub(self, earlier: AwakeInstant) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_without_a_reading_counts_as_a_moment() {
        let start = Instant::now();
        let mut clock = Clock { last_reading: start, awake: Duration::ZERO };
        let readings = [100, 200, 3_600_200, 3_600_300].map(|ms| clock.read(start + Duration::from_millis(ms)));
        assert_eq!(readings.map(|reading| reading.0.as_millis()), [100, 200, 450, 550]);
    }
}
