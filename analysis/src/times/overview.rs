//! What the first pass over all ranks' timed launches gives: each operation's times on all its ranks, and one time
//! axis.

use std::ops::Range;

use rangeshim_protocol::times::Sample;

use super::clocks::{Clocks, TimeOrigin};
use super::joins::{Joins, Waiting};
use super::timed::Timed;

/// Each operation's times matched up across ranks, and the ranks' clocks compared.
#[derive(Default)]
pub struct Overview {
    pub(super) joins: Joins,
    pub(super) clocks: Clocks,
    /// The moment from which each rank's times count, in the order in which the ranks were added.
    origins: Vec<TimeOrigin>,
}

impl Overview {
    /// Adds one rank's timed launches: matches them with the other ranks' launches of the same operations, and compares
    /// its clock with theirs.
    pub fn add(&mut self, timed: &Timed) {
        self.joins.add(timed);
        self.clocks.add(timed);
        self.origins.push(self.clocks.origin(timed));
    }

    /// Puts all ranks on one time axis, once the last has been added.
    pub fn align(&mut self) {
        self.clocks.align();
        self.joins.align(&Vec::from_iter(self.origins.iter().map(|origin| self.clocks.time_of(*origin))));
    }

    /// Where a rank's time 0 lies on the time axis common to all ranks.
    pub fn zero_of(&self, timed: &Timed) -> i64 {
        self.clocks.time_of(self.clocks.origin(timed))
    }

    /// How long a launch of `timed` waited and made others wait, if all its peers were timed.
    pub fn waiting(&self, timed: &Timed, sample: &Sample) -> Option<Waiting> {
        self.joins.waiting(timed.kind_of(sample), sample)
    }

    pub(super) fn on_axis(&self, origin: TimeOrigin, during: &Range<i64>) -> Range<i64> {
        let zero = self.clocks.time_of(origin);
        during.start.saturating_add(zero)..during.end.saturating_add(zero)
    }
}
