//! Puts all ranks on one time axis. Their clocks differ, but a collective ends on all at about the same moment.
//!
//! Clocks that no collective joins keep their times of day.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rangeshim_timeline::median;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::joins::{self, OperationId};
use super::timed::Timed;

/// About so many of a rank's collectives are compared.
const COMPARED: usize = 256;

/// A trace goes by its host's clock. Times from events go by the GPU's, and so each rank's drift by themselves.
type Name = (String, Option<(u32, u32)>);

fn name_of(Timed { header, activity, .. }: &Timed) -> Name {
    (header.host.clone(), activity.is_none().then_some((header.pid, header.rank)))
}

#[derive(Default)]
pub struct Clocks {
    numbers: BTreeMap<Name, usize>,
    /// The clock that first saw each collective end, and when.
    ends: FxHashMap<OperationId, (usize, i64)>,
    /// For each clock, the others that it was compared with, and by how much it is ahead of them.
    leads: Vec<Vec<(usize, i64)>>,
    offsets: Vec<i64>,
}

impl Clocks {
    pub fn add(&mut self, timed: &Timed) {
        let own = *self.numbers.entry(name_of(timed)).or_insert(self.leads.len());
        self.leads.resize(self.numbers.len(), Vec::new());
        // Ranks with more samples pick a part of what those with fewer pick.
        let one_in = (timed.samples.len() / COMPARED).next_power_of_two() as u64;
        let is_picked = |sequence: u64| FxBuildHasher.hash_one(sequence).is_multiple_of(one_in);
        let mut leads = BTreeMap::<usize, Vec<i64>>::new();
        for sample in timed.samples.iter().filter(|sample| is_picked(sample.sequence)) {
            let Some(id) = joins::exact_id_of(timed.kind_of(sample), sample.sequence) else { continue };
            let end = sample.end().wrapping_add_unsigned(timed.header.began);
            let (other, other_end) = *self.ends.entry(id).or_insert((own, end));
            if other != own {
                leads.entry(other).or_default().push(end.wrapping_sub(other_end));
            }
        }
        for (other, lead) in leads.into_iter().filter_map(|(other, all)| Some((other, median(all.into_iter())?))) {
            self.leads[own].push((other, lead));
            self.leads[other].push((own, lead.wrapping_neg()));
        }
    }

    /// Sets each clock by the nearest that is already set.
    pub fn align(&mut self) {
        let mut offsets = vec![None; self.leads.len()];
        for first in 0..offsets.len() {
            let mut reached = std::collections::VecDeque::from([(first, 0i64)]);
            while let Some((clock, offset)) = reached.pop_front() {
                if offsets[clock].is_none() {
                    offsets[clock] = Some(offset);
                    reached.extend(self.leads[clock].iter().map(|(other, lead)| (*other, offset.wrapping_add(*lead))));
                }
            }
        }
        (self.offsets, self.ends) = (offsets.into_iter().flatten().collect(), FxHashMap::default());
    }

    /// What tells where a rank's times begin, once the clocks are aligned.
    pub fn origin(&self, timed: &Timed) -> Origin {
        Origin(self.numbers.get(&name_of(timed)).copied(), timed.header.began)
    }

    pub fn time_of(&self, Origin(clock, began): Origin) -> i64 {
        clock.and_then(|clock| self.offsets.get(clock)).unwrap_or(&0).wrapping_add_unsigned(began)
    }
}

/// A rank's clock, and its reading at the rank's first sample.
#[derive(Clone, Copy)]
pub struct Origin(Option<usize>, u64);
