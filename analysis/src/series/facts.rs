//! What is known of some calls besides their arguments: their communicator's members, their call sites, their layers,
//! their sizes, and how NCCL ran them.

use std::collections::BTreeSet;
use std::sync::Arc;

use rangeshim_protocol::{Choice, LayerNames, Site};
use rangeshim_timeline::median;

use crate::job::Group;

#[derive(Clone, Default)]
pub struct CallFacts {
    pub group: Option<Arc<Group>>,
    pub sites: BTreeSet<Site>,
    pub layers: LayerNames,
    /// NCCL's algorithm, protocol and channels for the call of median size.
    pub usual_choice: Option<Choice>,
    /// Every combination of algorithm, protocol and channels that NCCL has chosen for one of the calls.
    pub choices: BTreeSet<Choice>,
}

impl CallFacts {
    /// Records the algorithm, protocol and channels that NCCL chose for some calls, each given with the call's size.
    pub fn set_choices<'a>(&mut self, calls: impl Iterator<Item = (Option<u64>, &'a Choice)> + Clone) {
        self.usual_choice = median(calls.clone()).map(|(_, choice)| choice.clone());
        let distinct: BTreeSet<_> = calls.map(|(_, choice)| choice).collect();
        self.choices = distinct.into_iter().cloned().collect();
    }

    /// Adds the call sites, the layers, and NCCL's choices of algorithm, that the same recurring call has on another
    /// rank.
    pub fn merge(&mut self, other: CallFacts) {
        self.sites.extend(other.sites);
        self.layers.merge(other.layers);
        self.choices.extend(other.choices);
    }
}

/// The sizes of some calls, in bytes. All three are `None` if no size is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SizeRange {
    pub median: Option<u64>,
    pub least: Option<u64>,
    pub greatest: Option<u64>,
}

impl SizeRange {
    pub fn of(sizes: impl Iterator<Item = u64> + Clone) -> SizeRange {
        SizeRange { median: median(sizes.clone()), least: sizes.clone().min(), greatest: sizes.max() }
    }

    /// Widens the least and the greatest size to cover those of `other`. The median stays as it is.
    pub fn widen(&mut self, other: SizeRange) {
        self.least = self.least.into_iter().chain(other.least).min();
        self.greatest = self.greatest.max(other.greatest);
    }

    pub fn varies(&self) -> bool {
        self.least != self.greatest
    }

    /// The least and the greatest size, if any size is known.
    pub fn bounds(&self) -> Option<(u64, u64)> {
        self.least.zip(self.greatest)
    }
}
