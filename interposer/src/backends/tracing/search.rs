//! Decides when and for how long to try for a standstill: a moment at which the GPU is idle and all launches are held
//! back, so that CUPTI can be attached or detached. This module does no I/O and reads no clock.
//!
//! A try holds the job's threads until its GPU is idle. That costs nothing while the GPU works through earlier
//! launches. It is wasted if a kernel waits for a launch that we are holding: a receive that was posted ahead, or a
//! collective whose other rank is in this process too. The two cases look alike, so most tries are brief and a few are
//! long:
//!
//! ```text
//! try                 0  1  2  3   4  5  6  7   8  ...   16  ...    64
//! patience in ms   4000  8  8  8  60  8  8  8  60  ...  500  ...  4000
//! ```
//!
//! A process in which no kernel is known to wait for a later launch begins at try 0, and any other at try 1. After one
//! round of 64 tries, the job is left alone for all but a small part of the time.
//!
//! A host that is many steps ahead of its GPU refills the queue between two brief tries, so only a long one can
//! succeed. For such a host, try 1 is as patient as try 16.

use std::time::{Duration, Instant};

const TRIES_IN_A_ROUND: u32 = 64;
/// A host is far ahead of its GPU if this many of its NCCL launches are queued there.
const FAR_AHEAD: usize = 16;
/// Between two tries to find the GPU idle, the job runs for at least this long, so that the next try meets it elsewhere
/// in its training step.
const SHORTEST_REST: Duration = Duration::from_millis(20);
/// Once 64 tries to find the GPU idle have failed, the tries may cost the job only 1/N of its time, where N is this
/// number. A rank that is held back holds up all others. So the pause after a try is the time for which the try held
/// the job's threads, times N, times the job's number of ranks.
const REST_FOR_EACH_HOLD: u32 = 100;

pub struct StandstillSearch {
    try_number: u32,
    step: Duration,
    ranks: u32,
    next_try: Instant,
}

impl StandstillSearch {
    /// Begins a search for a moment at which the GPU is idle. `step` is about how long a training step takes, and
    /// `ranks` is the size of the job. If a kernel `may_wait_for_a_later_launch`, as a posted receive does, the long
    /// first try is skipped.
    pub fn new(step: Duration, ranks: u32, may_wait_for_a_later_launch: bool, now: Instant) -> StandstillSearch {
        StandstillSearch { try_number: may_wait_for_a_later_launch.into(), step, ranks, next_try: now }
    }

    pub fn step(&self) -> Duration {
        self.step
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.next_try
    }

    /// Returns how long the next try to find the GPU idle may hold the job's threads while the GPU finishes no NCCL
    /// call. Most tries are brief, because a kernel may be waiting for a launch that we hold; every 4th, 16th and 64th
    /// try waits longer, in case the GPU is only busy. `queued` is how many NCCL launches the GPU has yet to finish.
    pub fn patience(&self, queued: usize) -> Duration {
        let for_a_late_peer = Duration::from_millis(500).saturating_add(self.step);
        match self.try_number {
            number if number % TRIES_IN_A_ROUND == 0 => Duration::from_secs(4).saturating_add(self.step),
            number if number % 16 == 0 => for_a_late_peer,
            number if number % 4 == 0 => Duration::from_millis(60),
            1 if queued >= FAR_AHEAD => for_a_late_peer,
            _ => Duration::from_millis(8),
        }
    }

    /// Notes that the job's threads were held from `began` until `now` without the GPU falling idle, and sets the time
    /// of the next try.
    pub fn failed(&mut self, began: Instant, now: Instant) {
        self.try_number += 1;
        // After 64 failed tries to find the GPU idle, the job runs undisturbed between tries for a large multiple of
        // the time that the last try blocked it. The multiple grows with the job's size, since one blocked rank stalls
        // all others.
        let times_held = if self.has_failed_a_round() { REST_FOR_EACH_HOLD.saturating_mul(self.ranks) } else { 0 };
        let rest = (now - began) * times_held;
        self.next_try = now + rest.max(SHORTEST_REST);
    }

    pub fn has_failed_a_round(&self) -> bool {
        self.try_number >= TRIES_IN_A_ROUND
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails every try until `is_over`. Returns how long the job was held, and how long all that took.
    fn fail_until(search: &mut StandstillSearch, is_over: impl Fn(&StandstillSearch) -> bool) -> (Duration, Duration) {
        let start = search.next_try;
        let mut held = Duration::ZERO;
        while !is_over(search) {
            let began = search.next_try;
            let patience = search.patience(0);
            search.failed(began, began + patience);
            assert!(!search.is_due(began + patience));
            held += patience;
        }
        (held, search.next_try - start)
    }

    #[test]
    fn a_job_that_never_stands_still_is_held_for_seconds_and_then_for_a_hundredth_of_its_time() {
        for (ranks, may_wait, first_round_ms) in [(1, true, 2604), (1000, false, 6604)] {
            let mut search = StandstillSearch::new(Duration::ZERO, ranks, may_wait, Instant::now());
            assert_eq!(fail_until(&mut search, StandstillSearch::has_failed_a_round).0.as_millis(), first_round_ms);
            let (held, total) = fail_until(&mut search, |search| search.try_number == 1000);
            assert_eq!(total - held, 100 * ranks * held);
        }
    }

    #[test]
    fn the_first_try_outlasts_a_step_only_where_no_kernel_should_be_waiting_for_the_host() {
        let step = Duration::from_secs(3);
        let first = |may_wait| StandstillSearch::new(step, 2, may_wait, Instant::now()).patience(0);
        assert_eq!((first(false), first(true)), (Duration::from_secs(7), Duration::from_millis(8)));
    }

    #[test]
    fn a_host_that_is_far_ahead_gets_one_try_at_once_that_outlasts_a_step() {
        let now = Instant::now();
        let mut search = StandstillSearch::new(Duration::from_secs(3), 2, true, now);
        assert_eq!(search.patience(100), Duration::from_millis(3500));
        search.failed(now, now);
        assert_eq!(search.patience(100), Duration::from_millis(8));
    }
}
