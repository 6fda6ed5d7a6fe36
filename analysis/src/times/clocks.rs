//! Puts all ranks on one time axis. Their clocks differ, but a collective ends on all ranks at about the same moment.
//!
//! ```text
//! end of      by clock A   by clock B   B's lead
//! #10         1000         8003         7003
//! #11         2000         9000         7000      the median lead, 7001, is taken off all of B's times
//! #12         3000         10001        7001
//! ```
//!
//! Clocks that have seen no collective in common are not adjusted, and keep their times of day.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

use rangeshim_protocol::OperationKey;
use rangeshim_timeline::median;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::joins;
use super::timed::Timed;
use crate::job::RankId;

/// The ends of about this many of a rank's collectives are used to compare its clock with other ranks' clocks.
const COMPARED: usize = 256;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ClockName {
    /// The times in a CUPTI trace go by the clock of the host with this name.
    Host(String),
    /// Times from CUDA events go by the GPU's clock, from the rank's first event on.
    Gpu(RankId),
}

impl ClockName {
    fn of(timed: &Timed) -> ClockName {
        let is_all_traced = timed.activity.is_some() && timed.samples.iter().all(|sample| sample.launch().is_some());
        if is_all_traced { ClockName::Host(timed.header.host.clone()) } else { ClockName::Gpu(timed.rank) }
    }
}

/// The moment from which a rank's times count: the index of its clock, and that clock's time when its timing began.
#[derive(Clone, Copy)]
pub struct TimeOrigin {
    clock: Option<usize>,
    began: u64,
}

#[derive(Default)]
pub struct Clocks {
    numbers: BTreeMap<ClockName, usize>,
    /// For each compared collective, the first clock that saw it end, and when that was.
    ends: FxHashMap<OperationKey, (usize, i64)>,
    /// For each clock, the others that it was compared with, and by how much it is ahead of each.
    leads: Vec<Vec<(usize, i64)>>,
    /// For each clock, the offset that is added to its times to put them on the time axis common to all ranks.
    offsets: Vec<i64>,
}

impl Clocks {
    /// Compares the clock of the rank `timed` with the other clocks that have seen the same collectives end.
    pub fn add(&mut self, timed: &Timed) {
        // Each clock gets an index, and ranks that share a clock share that index.
        let own = *self.numbers.entry(ClockName::of(timed)).or_insert(self.leads.len());
        self.leads.resize(self.numbers.len(), Vec::new());
        // Clocks are compared on only about one in `one_in` collectives, picked by a hash of the sequence number. As
        // `one_in` is a power of two, a rank with more samples picks a subset of what a rank with fewer picks, so they
        // have collectives in common.
        let one_in = (timed.samples.len() / COMPARED).next_power_of_two() as u64;
        let is_picked = |sequence: u64| FxBuildHasher.hash_one(sequence).is_multiple_of(one_in);
        let mut leads = BTreeMap::<usize, Vec<i64>>::new();
        for sample in timed.samples.iter().filter(|sample| is_picked(sample.sequence)) {
            let Some(key) = joins::key_if_it_ends_together(timed.kind_of(sample), sample.sequence) else { continue };
            // Samples count from `began`, the time of day in nanoseconds at which the rank's timing started.
            let end = sample.end().wrapping_add_unsigned(timed.header.began);
            // The first clock to see a collective end is the reference for that collective. A collective ends on all
            // ranks at about the same moment, so the difference (the "lead") is how far this clock is ahead.
            let (other, other_end) = *self.ends.entry(key).or_insert((own, end));
            if other != own {
                leads.entry(other).or_default().push(end.wrapping_sub(other_end));
            }
        }
        for (other, lead) in leads.into_iter().filter_map(|(other, all)| Some((other, median(all.into_iter())?))) {
            self.leads[own].push((other, lead));
            self.leads[other].push((own, lead.wrapping_neg()));
        }
    }

    /// Works out each clock's offset, breadth first, from a clock that it was compared with and whose offset is known.
    /// Call this once all ranks have been added.
    pub fn align(&mut self) {
        let mut offsets = vec![None; self.leads.len()];
        // Each set of clocks that were compared with each other takes its first clock as the reference, with offset 0.
        for first in 0..offsets.len() {
            let mut reached = VecDeque::from([(first, 0i64)]);
            while let Some((clock, offset)) = reached.pop_front() {
                if offsets[clock].is_none() {
                    offsets[clock] = Some(offset);
                    // Queue each clock that was compared with `clock`. It is behind `clock` by `lead`, so its offset
                    // must be that much greater.
                    reached.extend(self.leads[clock].iter().map(|(other, lead)| (*other, offset.wrapping_add(*lead))));
                }
            }
        }
        self.offsets = offsets.into_iter().flatten().collect();
        // The collectives' ends were needed only for comparing, so their memory is freed.
        self.ends = FxHashMap::default();
    }

    pub fn origin(&self, timed: &Timed) -> TimeOrigin {
        TimeOrigin { clock: self.numbers.get(&ClockName::of(timed)).copied(), began: timed.header.began }
    }

    /// Where `origin` lies on the common axis. The clocks must have been aligned.
    pub fn time_of(&self, origin: TimeOrigin) -> i64 {
        let offset = origin.clock.and_then(|clock| self.offsets.get(clock)).unwrap_or(&0);
        offset.wrapping_add_unsigned(origin.began)
    }
}
