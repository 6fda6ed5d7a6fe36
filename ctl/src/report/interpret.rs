//! Gives a range that has been judged its figures and findings.

use rangeshim_protocol::Op;
use rangeshim_protocol::journal::GpuLimits;
use rangeshim_timeline::median;

use super::figures::findings::{self, Evidence};
use super::figures::{self, Setting};
use super::flags::RangeFlag;
use super::judge;
use super::model::Range;
use crate::analysis::facts::SizeRange;

impl Range {
    /// `takes_turns` says whether another process has its GPU too.
    pub(super) fn interpret(&mut self, gpu: GpuLimits, takes_turns: bool) {
        if self.metrics.is_empty() {
            return;
        }
        let ranks = self.ranks_with_one_launch().filter(|_| self.is_all_nccl());
        let launched =
            self.counters.as_ref().and_then(|counters| Some((counters.blocks? / ranks?, "the launch's grid")));
        let channels =
            self.facts.channels.filter(|_| ranks.is_some() && self.calls == 1).map(|it| (it.into(), "NCCL's channels"));
        let setting = Setting { gpu, ranks, blocks: launched.or(channels), has_link_peaks: self.counters.is_some() };
        self.figures = figures::of(&self.samples, setting);
        self.findings = findings::of(&self.figures, &self.evidence(ranks, takes_turns));
    }

    fn evidence(&self, ranks: Option<u64>, takes_turns: bool) -> Evidence<'_> {
        // In a rooted operation, what a rank sends depends on its place in the ring.
        let sender =
            self.lone_operation().filter(|call| self.is_all_nccl() && (call.op.waits_for_all() || call.op == Op::Send));
        let passes = self.counters.iter().flat_map(|it| it.pass_times_ns.iter().zip(&it.pass_waits_ns));
        let waits = passes.filter_map(|(time, wait)| Some((wait.unwrap_or(0), (*time)?)));
        let time_ns = median(waits.clone().map(|(_, time)| time));
        // A series that varies has more sizes than were measured.
        let payloads = self.counters.iter().filter(|it| it.varies).flat_map(|it| &it.pass_bytes).flatten().copied();
        let measured = if self.sizes.varies() { SizeRange::of(payloads) } else { self.sizes };
        let is_twice_too_long =
            |time: u64| time as f64 > 2.0 * judge::longest_ns(self.call, measured.size_max.unwrap_or(u64::MAX));
        Evidence {
            payloads: measured.size_min.zip(self.sizes.size_max),
            received: sender
                .filter(|call| call.op == Op::AllToAllV)
                .map(|_| self.counters.as_ref().and_then(|it| it.received).unwrap_or(u64::MAX)),
            sent_per_byte: sender.map(|call| call.op.bus_factor(call.nranks)),
            protocol: self.facts.protocol.as_deref().filter(|protocol| {
                self.calls == 1 && self.facts.choices.iter().all(|choice| choice.protocol == *protocol)
            }),
            holds_all_ranks: ranks.is_some() && ranks == self.nranks.map(u64::from),
            waited_ns: median(waits)
                .map(|(wait, time)| (time, wait.min(time)))
                .filter(|_| self.flags.contains(&RangeFlag::Waited)),
            waited_for_turns: takes_turns
                && self.flags.contains(&RangeFlag::Waited)
                && time_ns.is_none_or(is_twice_too_long),
            late_peer: self.counters.as_ref().and_then(|it| it.late_peer).map(|late| (late.rank, late.late_ns)),
        }
    }
}
