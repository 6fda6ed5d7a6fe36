//! Tells whether a match is the same work as a reading's first, which it must be to give that reading a pass.

use rangeshim_protocol::{Call, Op};
use rangeshim_timeline::band::SizeBand;

use crate::base::hash::fingerprint;
use crate::state::event::Event;

/// Wrapping sums over a rank's calls. The difference between two describes the calls in between, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CallSums {
    /// Fingerprints of the calls, with their sizes and without.
    pub sized: u64,
    pub shape: u64,
    collective_bytes: u64,
    transfer_bytes: u64,
    exchange_bytes: u64,
    received_bytes: u64,
}

impl CallSums {
    pub fn add_call(&mut self, call: &Call) {
        self.sized = self.sized.wrapping_add(fingerprint(call));
        self.shape = self.shape.wrapping_add(fingerprint(without_size(call)));
        let bytes = if call.op.is_point_to_point() { &mut self.transfer_bytes } else { &mut self.collective_bytes };
        *bytes = bytes.wrapping_add(call.size.unwrap_or(0));
        if call.op == Op::Recv {
            self.received_bytes = self.received_bytes.wrapping_add(call.size.unwrap_or(0));
        }
    }

    pub fn add_exchange(&mut self, exchange: &Call) {
        self.exchange_bytes = self.exchange_bytes.wrapping_add(exchange.size.unwrap_or(0));
    }

    pub fn since(self, earlier: CallSums) -> CallSums {
        CallSums {
            sized: self.sized.wrapping_sub(earlier.sized),
            shape: self.shape.wrapping_sub(earlier.shape),
            collective_bytes: self.collective_bytes.wrapping_sub(earlier.collective_bytes),
            transfer_bytes: self.transfer_bytes.wrapping_sub(earlier.transfer_bytes),
            exchange_bytes: self.exchange_bytes.wrapping_sub(earlier.exchange_bytes),
            received_bytes: self.received_bytes.wrapping_sub(earlier.received_bytes),
        }
    }

    /// The calls' sizes added up, with an exchange's own size in place of those of its sends and receives.
    pub fn payload(&self) -> u64 {
        let transfers = if self.exchange_bytes != 0 { self.exchange_bytes } else { self.transfer_bytes };
        self.collective_bytes.saturating_add(transfers)
    }

    /// What its exchanges take in. Their own size is what they send.
    pub fn received(&self) -> Option<u64> {
        (self.exchange_bytes != 0).then_some(self.received_bytes)
    }
}

/// All of a call but its size.
pub fn without_size(call: &Call) -> Call {
    Call { size: None, ..*call }
}

/// What is known of a match before its pass opens.
#[derive(Clone, Copy)]
pub struct MatchedWork {
    /// The match itself, or the exchange that it begins.
    pub lead: Event,
    /// For a call, the whole batch that it is launched in.
    pub batch: CallSums,
    /// Whether that is a replay of a CUDA graph, whose sizes cannot vary.
    pub is_graph: bool,
}

impl MatchedWork {
    pub fn call(&self) -> Option<Call> {
        if let Event::Call { call, .. } = self.lead { Some(call) } else { None }
    }

    /// Whether its batch is one call, or begins with an exchange.
    pub fn is_one_operation(&self) -> bool {
        self.call().is_some_and(|call| call.op == Op::AllToAllV || self.batch.shape == fingerprint(without_size(&call)))
    }
}

/// The sizes of a series whose sizes vary, as far as they have been seen.
#[derive(Clone, Debug, PartialEq)]
pub struct VaryingSizes {
    pub seen: SizeBand,
    /// Sizes within the band that are series of their own.
    pub fixed: Vec<u64>,
}

impl VaryingSizes {
    /// Whether a call of this `size` belongs to the series.
    pub fn holds(&self, size: u64) -> bool {
        self.seen.reaches(size) && !self.fixed.contains(&size)
    }
}

/// The work that a reading is of.
#[derive(Clone)]
pub struct WorkPattern {
    pub first: MatchedWork,
    /// The sizes that its lead may have, if not the first's alone.
    pub band: Option<VaryingSizes>,
    /// Whether any size in its batch may vary.
    pub varies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Same,
    /// Its lead fits, and other calls of its batch differ in size.
    OtherSizesInBatch,
    /// It differs in the size of its lead, and in nothing but sizes.
    OtherSize,
    Other,
}

impl WorkPattern {
    pub fn new(first: MatchedWork, band: Option<VaryingSizes>) -> WorkPattern {
        WorkPattern { first, varies: band.is_some(), band }
    }

    /// The least and the greatest that its lead has been seen to have, if that varies.
    pub fn sizes(&self) -> Option<(u64, u64)> {
        self.band.as_ref().map(|band| (band.seen.least, band.seen.greatest))
    }

    pub fn fit(&self, work: &MatchedWork) -> Fit {
        match work.call() {
            Some(call) => self.fit_call(&call, work.batch),
            None if self.first.lead.is_like(&work.lead) => Fit::Same,
            None => Fit::Other,
        }
    }

    pub fn fit_call(&self, call: &Call, batch: CallSums) -> Fit {
        let Some(first) = self.first.call() else { return Fit::Other };
        let has_its_size = match &self.band {
            Some(band) => call.size.is_some_and(|size| band.holds(size)),
            None => call.size == first.size,
        };
        if without_size(&first) != without_size(call) || self.first.batch.shape != batch.shape {
            Fit::Other
        } else if !has_its_size {
            Fit::OtherSize
        } else if self.varies || self.first.batch.sized == batch.sized {
            Fit::Same
        } else {
            Fit::OtherSizesInBatch
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn call(op: Op, size: u64) -> Call {
        Call { op, size: Some(size), dtype: None, comm: 0, nranks: 2, peer: None }
    }

    /// A group of all-reduces of these sizes.
    fn group(sizes: &[u64]) -> MatchedWork {
        let mut batch = CallSums::default();
        sizes.iter().for_each(|size| batch.add_call(&call(Op::AllReduce, *size)));
        MatchedWork {
            lead: Event::Call { call: call(Op::AllReduce, sizes[0]), sequence: 0, first_use: false, stack: None },
            batch,
            is_graph: false,
        }
    }

    #[test]
    fn a_fixed_pattern_takes_only_equal_batches() {
        let pattern = WorkPattern::new(group(&[100, 8]), None);
        let fits = [&[100, 8][..], &[100, 9], &[101, 8], &[100]].map(|sizes| pattern.fit(&group(sizes)));
        assert_eq!(fits, [Fit::Same, Fit::OtherSizesInBatch, Fit::OtherSize, Fit::Other]);
    }

    #[test]
    fn a_band_takes_sizes_near_those_seen_but_not_those_of_a_fixed_series() {
        let pattern = WorkPattern::new(
            group(&[100]),
            Some(VaryingSizes { seen: SizeBand { least: 100, greatest: 400 }, fixed: vec![256] }),
        );
        let taken = [4, 50, 255, 256, 800, 900].map(|size| pattern.fit(&group(&[size])) == Fit::Same);
        assert_eq!(taken, [false, true, true, false, true, false]);
    }

    #[test]
    fn an_exchange_counts_once_in_the_payload() {
        let mut sums = CallSums::default();
        [Op::Send, Op::Recv, Op::Send, Op::Recv].iter().for_each(|op| sums.add_call(&call(*op, 10)));
        assert_eq!(sums.payload(), 40);
        sums.add_exchange(&call(Op::AllToAllV, 20));
        assert_eq!(sums.payload(), 20);
    }
}
