//! A clock that stands still while this process is stopped, as by Ctrl-Z or `scontrol suspend`.
//!
//! The job is stopped together with us, so such time says nothing about it. Every time limit after which we end a job,
//! or give up on another node, goes by this clock.
//!
//! ```text
//! real time of a reading   0.1 s   0.2 s   stopped for an hour   3600.2 s   3600.3 s
//! this clock               0.1 s   0.2 s                         0.45 s     0.55 s
//! ```

use std::ops::{Add, Sub};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A thread reads the clock this often, so that a longer gap between two readings means that this process was stopped.
const TICK: Duration = Duration::from_millis(100);
/// The most that the clock advances between two readings. The rest of a longer gap is time in which we were stopped.
const LONGEST_GAP: Duration = Duration::from_millis(250);

/// The process's one clock. Its first use starts the thread that keeps reading it.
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
    /// The time that the clock has counted since it was made.
    awake: Duration,
}

impl Clock {
    /// Advances the clock by the time since its last reading, but by no more than [`LONGEST_GAP`], and returns its time.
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
