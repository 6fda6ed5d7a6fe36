//! Tells whether a selected call or kernel is the same work as the one with which a counter measurement began. Only
//! then can it supply another of that measurement's CUPTI passes.

use rangeshim_protocol::{Call, Op};
use rangeshim_timeline::band::SizeBand;

use crate::base::hash::fingerprint;
use crate::state::event::Event;

/// Running totals of the hashes and the sizes of a rank's NCCL calls. The totals wrap on overflow. The difference of
/// two `CallSums` describes the calls that were made between them, whatever their order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CallSums {
    /// The sum of the calls' hashes, with their sizes included.
    pub sized: u64,
    /// The sum of the calls' hashes, with their sizes left out.
    pub shape: u64,
    collective_bytes: u64,
    transfer_bytes: u64,
    exchange_bytes: u64,
    received_bytes: u64,
    /// How many of the calls are launches of another provider's kernel, and not NCCL's calls.
    provider_launches: u64,
}

impl CallSums {
    /// Adds one NCCL call to the running sums: its hash with and without its size, and its bytes.
    pub fn add_call(&mut self, call: &Call) {
        self.sized = self.sized.wrapping_add(fingerprint(call));
        self.shape = self.shape.wrapping_add(fingerprint(call.without_size()));
        let bytes = if call.op.is_point_to_point() { &mut self.transfer_bytes } else { &mut self.collective_bytes };
        *bytes = bytes.wrapping_add(call.size.unwrap_or(0));
        if call.op == Op::Recv {
            self.received_bytes = self.received_bytes.wrapping_add(call.size.unwrap_or(0));
        }
        self.provider_launches = self.provider_launches.wrapping_add(u64::from(!call.is_nccl()));
    }

    pub fn add_exchange(&mut self, exchange: &Call) {
        self.exchange_bytes = self.exchange_bytes.wrapping_add(exchange.size.unwrap_or(0));
    }

    /// Returns the sums over the calls that were added after `earlier`.
    pub fn since(self, earlier: CallSums) -> CallSums {
        CallSums {
            sized: self.sized.wrapping_sub(earlier.sized),
            shape: self.shape.wrapping_sub(earlier.shape),
            collective_bytes: self.collective_bytes.wrapping_sub(earlier.collective_bytes),
            transfer_bytes: self.transfer_bytes.wrapping_sub(earlier.transfer_bytes),
            exchange_bytes: self.exchange_bytes.wrapping_sub(earlier.exchange_bytes),
            received_bytes: self.received_bytes.wrapping_sub(earlier.received_bytes),
            provider_launches: self.provider_launches.wrapping_sub(earlier.provider_launches),
        }
    }

    /// Whether the calls give the GPU no work to count. NCCL launches no kernel for a call with no elements. Another
    /// provider's call is itself a kernel, even if it is a barrier or its size is unknown.
    pub fn is_empty(&self) -> bool {
        self.payload() == 0 && self.provider_launches == 0
    }

    /// Returns the calls' sizes added up. A grouped all-to-all counts with its own size, and not with those of its
    /// sends and receives.
    pub fn payload(&self) -> u64 {
        let transfers = if self.exchange_bytes != 0 { self.exchange_bytes } else { self.transfer_bytes };
        self.collective_bytes.saturating_add(transfers)
    }

    /// Returns the bytes that the grouped all-to-alls receive, if there are any. An all-to-all's own size is what it
    /// sends.
    pub fn received(&self) -> Option<u64> {
        (self.exchange_bytes != 0).then_some(self.received_bytes)
    }
}

/// The work that a pass of counter collection would cover, if it began at a given call or kernel that a selector
/// matched.
#[derive(Clone, Copy)]
pub struct MatchedWork {
    /// The call or kernel that the selector matched. For a send or a receive that is part of an all-to-all, it is that
    /// all-to-all.
    pub lead: Event,
    /// If the selector matched an NCCL call, the totals of hashes and sizes over all calls that are launched with it.
    pub batch: CallSums,
    /// Whether the pass would cover the whole replay of a CUDA graph, whose calls cannot vary in size.
    pub is_whole_graph: bool,
}

impl MatchedWork {
    pub fn call(&self) -> Option<Call> {
        if let Event::Call { call, .. } = self.lead { Some(call) } else { None }
    }

    /// Whether the matched NCCL call is launched by itself, or is an all-to-all made of grouped sends and receives.
    pub fn is_one_operation(&self) -> bool {
        self.call().is_some_and(|call| call.op == Op::AllToAllV || self.batch.shape == fingerprint(call.without_size()))
    }
}

/// The message sizes that have been seen so far for a recurring NCCL call whose size varies.
#[derive(Clone, Debug, PartialEq)]
pub struct VaryingSizes {
    pub seen: SizeBand,
    /// Sizes within the band `seen` that are excluded, because the job also makes the same call with just that size in
    /// every training step.
    pub fixed: Vec<u64>,
}

impl VaryingSizes {
    /// Whether a call of this `size` counts as a repeat of the recurring call whose size varies.
    pub fn holds(&self, size: u64) -> bool {
        self.seen.reaches(size) && !self.fixed.contains(&size)
    }
}

/// The work that one counter measurement is of. Only a selected call or kernel that fits this pattern can supply one of
/// the measurement's CUPTI passes.
#[derive(Clone)]
pub struct WorkPattern {
    pub first: MatchedWork,
    /// The sizes that a matched call may have, or `None` if it must have the size of the call with which the
    /// measurement began.
    pub band: Option<VaryingSizes>,
    /// Whether any of the NCCL calls that are launched together may vary in size from one CUPTI pass to the next.
    pub varies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Same,
    /// The call that the selector matched is as expected, but other calls that are launched with it differ in size.
    OtherSizesInBatch,
    /// The call that the selector matched has another size than expected. It and the calls that are launched with it
    /// differ from the expected ones in nothing but sizes.
    OtherSize,
    Other,
}

impl WorkPattern {
    pub fn new(first: MatchedWork, band: Option<VaryingSizes>) -> WorkPattern {
        WorkPattern { first, varies: band.is_some(), band }
    }

    /// Returns the least and the greatest size that the matched call has been seen to have, if its size varies.
    pub fn sizes(&self) -> Option<(u64, u64)> {
        self.band.as_ref().map(|band| (band.seen.least, band.seen.greatest))
    }

    /// Tells whether the selected `work` is what this pattern describes, differs from that only in sizes, or is other
    /// work.
    pub fn fit(&self, work: &MatchedWork) -> Fit {
        match work.call() {
            _ if work.is_whole_graph != self.first.is_whole_graph => Fit::Other,
            Some(call) => self.fit_call(&call, work.batch),
            None if self.first.lead.is_like(&work.lead) => Fit::Same,
            None => Fit::Other,
        }
    }

    /// Tells whether a selected `call` is the work that this pattern's counter measurement is of, by comparing it with
    /// `self.first`, the match with which the measurement began. `batch` has hashes of all calls that are launched with
    /// `call`: `shape` without their sizes, and `sized` with them.
    ///
    /// Say `first` was an all-reduce of 8 bytes, grouped with one of 16. Then (8, 16) is `Same`, (4, 16) is
    /// `OtherSize`, (8, 32) is `OtherSizesInBatch`, and a group with a broadcast is `Other`. A `band` lets the selected
    /// call have any size in it, and `varies` lets the other calls have any size.
    pub fn fit_call(&self, call: &Call, batch: CallSums) -> Fit {
        let Some(first) = self.first.call() else { return Fit::Other };
        let has_its_size = match &self.band {
            Some(band) => call.size.is_some_and(|size| band.holds(size)),
            None => call.size == first.size,
        };
        if first.without_size() != call.without_size() || self.first.batch.shape != batch.shape {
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
    use rangeshim_protocol::Provider;

    use super::*;

    pub fn call(op: Op, size: u64) -> Call {
        Call { op, size: Some(size), dtype: None, comm: 0, nranks: 2, peer: None }
    }

    /// A group of all-reduces of these sizes.
    fn group(sizes: &[u64]) -> MatchedWork {
        let mut batch = CallSums::default();
        sizes.iter().for_each(|size| batch.add_call(&call(Op::AllReduce, *size)));
        MatchedWork {
            lead: Event::Call {
                call: call(Op::AllReduce, sizes[0]),
                sequence: 0,
                first_use: false,
                place: Default::default(),
            },
            batch,
            is_whole_graph: false,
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
    fn a_call_of_no_bytes_is_empty_only_if_it_is_nccls() {
        let mut sums = CallSums::default();
        sums.add_call(&call(Op::AllReduce, 0));
        assert!(sums.is_empty());
        sums.add_call(&Call { size: None, comm: Provider::DeepEp.implied_comm(0), ..call(Op::AllToAll, 0) });
        assert!(!sums.is_empty());
        assert!(sums.since(sums).is_empty());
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
