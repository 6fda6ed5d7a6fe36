//! Decides when `explain` *rests*, and times no calls, on a rank that makes very many.
//!
//! The collectives of the rank's busiest communicator are cut into bursts by their sequence numbers, which are equal on
//! all its members. One burst in two, or in four, is timed. So ranks that judge their rates differently still all time
//! every fourth.

use std::collections::BTreeMap;

use rangeshim_protocol::times::BURST;

/// Timing takes about 5 µs a call, and so under 1% of the time up to this rate.
const AFFORDABLE_CALLS_A_SECOND: u64 = 1500;
const MOST_BURSTS_IN_A_CYCLE: u64 = 4;
/// The rate of calls is measured over this long.
const PERIOD_NS: u64 = 500_000_000;

#[derive(Default)]
pub struct Bursts {
    period_began: u64,
    /// How many collectives each communicator has had in this period, by its id.
    counts: BTreeMap<u64, u64>,
    /// Set if the previous period had too many.
    cycle: Option<Cycle>,
    resting_since: Option<u64>,
    /// The length of the rest that has just ended, until a timed launch reports it.
    rested_ns: Option<u64>,
}

#[derive(Clone, Copy)]
struct Cycle {
    comm_id: u64,
    /// Only the first of this many bursts is timed.
    bursts: u64,
}

impl Bursts {
    /// Notes a call that is made at the time `now`. `collective` holds its communicator's id and its sequence number,
    /// if it is one. No call is left out while the job `is_traced`.
    pub fn note(&mut self, now: u64, collective: Option<(u64, u64)>, is_traced: bool) {
        if now.abs_diff(self.period_began) >= PERIOD_NS {
            self.end_period(now);
        }
        if let Some((comm_id, _)) = collective {
            *self.counts.entry(comm_id).or_default() += 1;
        }
        let must_rest = match (self.cycle.filter(|_| !is_traced), collective) {
            (None, _) => false,
            (Some(cycle), Some((id, sequence))) if id == cycle.comm_id => {
                !(sequence / BURST).is_multiple_of(cycle.bursts)
            }
            _ => self.is_resting(),
        };
        if must_rest {
            self.resting_since.get_or_insert(now);
        } else if let Some(since) = self.resting_since.take() {
            self.rested_ns = Some(now.saturating_sub(since));
        }
    }

    fn end_period(&mut self, now: u64) {
        let counts = std::mem::take(&mut self.counts);
        let period_ms = now.abs_diff(std::mem::replace(&mut self.period_began, now)) / 1_000_000;
        let calls_a_second = counts.values().sum::<u64>() * 1000 / period_ms;
        let bursts = calls_a_second.div_ceil(AFFORDABLE_CALLS_A_SECOND).next_power_of_two().min(MOST_BURSTS_IN_A_CYCLE);
        let busiest = counts.into_iter().max_by_key(|(_, count)| *count);
        self.cycle = busiest.filter(|_| bursts > 1).map(|(comm_id, _)| Cycle { comm_id, bursts });
    }

    pub fn is_resting(&self) -> bool {
        self.resting_since.is_some()
    }

    pub fn take_rest(&mut self) -> Option<u64> {
        self.rested_ns.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of the first nine bursts are timed, judged by their middle calls.
    fn timed_bursts(calls_a_second: u64, is_traced: bool) -> Vec<u64> {
        let mut bursts = Bursts::default();
        let mut is_timed = |sequence: &u64| {
            bursts.note(sequence * 1_000_000_000 / calls_a_second, Some((7, *sequence)), is_traced);
            !bursts.is_resting()
        };
        (0..9 * BURST).filter(|it| is_timed(it) && it % BURST == BURST / 2).map(|it| it / BURST).collect()
    }

    #[test]
    fn the_more_calls_the_fewer_bursts_and_every_fourth_is_timed_at_any_rate() {
        assert_eq!(timed_bursts(1000, false), Vec::from_iter(0..9));
        assert_eq!(timed_bursts(2500, false), [0, 2, 4, 6, 8]);
        assert_eq!(timed_bursts(20_000, false), [0, 4, 8]);
        assert_eq!(timed_bursts(20_000, true), Vec::from_iter(0..9));
    }

    #[test]
    fn a_rest_covers_other_calls_and_ends_once_calls_become_rare() {
        let mut bursts = Bursts::default();
        (0..=BURST).for_each(|sequence| bursts.note(sequence * 100_000, Some((7, sequence)), false));
        let began = BURST * 100_000;
        bursts.note(began + 1, Some((8, 0)), false);
        bursts.note(began + 2, None, false);
        assert!(bursts.is_resting());
        bursts.note(began + 3_000_000_000, None, false);
        assert_eq!((bursts.is_resting(), bursts.take_rest(), bursts.take_rest()), (false, Some(3_000_000_000), None));
    }
}
