//! What a range's metrics mean: which time they belong to, which rates follow, and what casts doubt on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::{Call, Op, size};
use rangeshim_timeline::median;
use serde::Serialize;

use super::figures::counts::{self, Sample};
use super::flags::RangeFlag;
use super::model::{Range, Report};

/// A kernel that takes longer than this latency and this bus bandwidth explain has mostly spun.
const LATENCY_NS: f64 = 500_000.0;
const BYTES_IN_A_NS: f64 = 10.0;
/// No GPU's clock is faster, so a kernel took at least its cycles at this rate.
const CYCLES_IN_A_NS: f64 = 3.0;

/// By how much a kernel's own time may be off, as a part of it.
const MOST_DOUBT: f64 = 0.1;

/// How far apart the kernels of two streams may start although they were let go together.
const STREAM_SKEW_NS: f64 = 5_000.0;

#[derive(Serialize)]
pub struct Rate {
    pub name: String,
    pub gb_s: f64,
    /// Its denominator.
    pub over: &'static str,
}

/// A rank's bytes on NVLink.
#[derive(Serialize)]
pub struct Link {
    sent_user_bytes: u64,
    sent_overhead_bytes: u64,
    /// What it would send if NCCL used a ring, and every neighbour were on NVLink.
    ring_bytes: Option<u64>,
    /// A peer that came first may have delivered more before counting began.
    received_bytes: Option<u64>,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (user, overhead) = (size::format(self.sent_user_bytes), size::format(self.sent_overhead_bytes));
        write!(f, "sent {user} of user data and {overhead} of protocol overhead")?;
        self.ring_bytes.map_or(Ok(()), |ring| write!(f, "; assuming a ring, it should send {}", size::format(ring)))?;
        self.received_bytes
            .map_or(Ok(()), |bytes| write!(f, "; received {}, which may be incomplete", size::format(bytes)))
    }
}

/// The time past which a launch of calls with so many bytes must have waited.
pub fn longest_ns(call: Option<Call>, bytes: u64) -> f64 {
    LATENCY_NS + call.map_or(1.0, |call| call.op.bus_factor(call.nranks).max(1.0)) * bytes as f64 / BYTES_IN_A_NS
}

impl Report {
    pub(super) fn note_sharing(&mut self, journals: &[Snapshot]) {
        let mut users = BTreeMap::<_, BTreeMap<_, _>>::new();
        for journal in journals {
            self.gpu_limits.insert(journal.identity.rank, journal.gpu_limits);
            if let Some(gpu) = journal.gpu {
                users.entry(gpu).or_default().insert(journal.identity.rank, journal.origin.pid);
            }
        }
        for ranks in users.values().filter(|ranks| ranks.len() > 1) {
            let processes = ranks.values().collect::<BTreeSet<_>>().len();
            self.sharing.extend(ranks.keys().map(|rank| (*rank, processes)));
        }
    }
}

impl Range {
    fn metric(&self, name: &str) -> Option<f64> {
        self.metrics.iter().find(|metric| metric.name == name)?.value.as_f64()
    }

    /// For how long the busiest SM worked, from its cycles and the clock that was measured.
    fn busy_ns(&self) -> Option<f64> {
        Some(self.metric("sm__cycles_active.max")? / self.sm_clock?.steady_ghz()?)
    }

    /// Whether it holds NCCL's kernels alone.
    pub(super) fn is_all_nccl(&self) -> bool {
        !self.graph && !self.kernels.is_empty() && self.kernels.iter().all(|kernel| kernel.name.starts_with("nccl"))
    }

    /// How many ranks have a kernel in it, if each has just one. Several are those of one collective, on one GPU.
    pub(super) fn ranks_with_one_launch(&self) -> Option<u64> {
        let is_one_call_of_siblings =
            self.flags.contains(&RangeFlag::OtherRanks) && self.calls == 1 && self.is_all_nccl();
        (self.launches == 1 || is_one_call_of_siblings).then_some(self.launches)
    }

    /// The kernel's own time under app-range. Of several ranks' kernels the first works or spins until the last has
    /// started, so the true time is at most that skew shorter than the one that is given.
    fn own_time_ns(&self) -> Option<u64> {
        let has_several = self.flags.contains(&RangeFlag::OtherRanks);
        let (busy, skew) = (self.busy_ns()?, f64::from(self.skew_ns) + if has_several { STREAM_SKEW_NS } else { 0.0 });
        (skew <= MOST_DOUBT * (busy - skew)).then_some(busy as u64)
    }

    /// `sharing` is the number of processes on its GPU, if another rank has the same.
    pub(super) fn judge(&mut self, kernel_replay: bool, sharing: Option<usize>) {
        let is_one_launch = self.ranks_with_one_launch().is_some();
        let lone_call = self.call.filter(|_| self.calls == 1 && is_one_launch && !self.graph);
        let spun = |call: Call| {
            Some(self.metric("sm__cycles_active.max")? / CYCLES_IN_A_NS > longest_ns(Some(call), call.size?))
        };
        let doubts = [
            (
                RangeFlag::OtherKernels,
                self.call.is_some() && self.kernels.iter().any(|kernel| !kernel.name.starts_with("nccl")),
            ),
            (RangeFlag::Waited, self.counters.is_none() && lone_call.and_then(spun) == Some(true)),
            (RangeFlag::SharedGpu, sharing.is_some()),
            (RangeFlag::LaunchedApart, is_one_launch && self.busy_ns().is_some() && self.own_time_ns().is_none()),
            (RangeFlag::ClockVaried, !kernel_replay && self.sm_clock.is_some_and(|clock| clock.steady_ghz().is_none())),
        ];
        let has_cycles = lone_call.and_then(spun).is_some();
        self.flags.extend(doubts.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag));
        if self.counters.is_none() && self.calls != 0 && !self.metrics.is_empty() {
            self.notes.extend(self.how_far_judged(has_cycles));
        }
        self.flags.extend(self.counters.iter().flat_map(|counters| &counters.flags));

        self.range_ns = self.metric("gpu__time_duration.sum").map(|time| time as u64);
        let steady = is_one_launch && !self.has_spun();
        self.kernel_ns = match &self.counters {
            Some(counters) => median(counters.pass_times_ns.iter().flatten().copied()).filter(|_| steady),
            None if kernel_replay => self.range_ns,
            None => self.own_time_ns().filter(|_| steady),
        };
        let takes_turns = sharing.is_some_and(|processes| processes > 1);
        self.set_samples(self.kernel_ns.filter(|_| !takes_turns || self.busy_ns().is_some()));
        let totals = self.metrics.iter().filter(|metric| metric.unit == "byte" && metric.name.ends_with(".sum"));
        let rate = |name: &String| {
            Some(Rate {
                name: name.clone(),
                gb_s: counts::find(&self.samples, name)?.per_ns()?,
                over: "kernel's own time",
            })
        };
        self.rates = totals.filter_map(|metric| rate(&metric.name)).collect();
        let sent =
            self.metric("nvltx__bytes.sum").zip(self.metric("nvltx__bytes_data_user.sum")).filter(|_| !self.varies());
        // In a rooted operation the share of a rank depends on its place in the ring.
        let ring = |call: Call| {
            Some((call.size? as f64 * call.op.bus_factor(call.nranks)) as u64).filter(|_| call.op.waits_for_all())
        };
        self.link = sent.map(|(all, user)| Link {
            sent_user_bytes: user as u64,
            sent_overhead_bytes: (all - user) as u64,
            ring_bytes: lone_call.and_then(ring),
            received_bytes: self.metric("nvlrx__bytes.sum").map(|bytes| bytes as u64),
        });
    }

    /// ncu has the cycles of one pass, and each of the others is another launch of the job, with waits of its own.
    fn how_far_judged(&self, has_cycles: bool) -> Option<String> {
        match (has_cycles, self.passes.unwrap_or(1)) {
            (true, ..=1) => None,
            (true, passes) => Some(format!(
                "only one of its {passes} passes was judged for waiting; the others' counts may include spinning"
            )),
            (false, _) => Some("it was not judged for waiting, so its counts may include spinning for a peer".into()),
        }
    }

    /// Leaves its samples with a time only if `time_ns` says that there is a sound one, and with the payload of all the
    /// ranks that were counted only if nothing else was.
    fn set_samples(&mut self, time_ns: Option<u64>) {
        if self.counters.is_none() {
            let values = self.metrics.iter().filter_map(|it| Some((it.name.clone(), it.value.as_f64()?))).collect();
            self.samples = vec![Sample { values, payload: self.lone_operation().and_then(|call| call.size), time_ns }];
        }
        let ranks = if self.flags.contains(&RangeFlag::OtherRanks) { self.ranks_with_one_launch() } else { Some(1) };
        let ranks = ranks.filter(|_| self.is_all_nccl());
        for sample in &mut self.samples {
            sample.time_ns = time_ns.and(sample.time_ns);
            sample.payload = sample
                .payload
                .zip(ranks)
                .and_then(|(bytes, ranks)| bytes.checked_mul(ranks))
                .filter(|bytes| *bytes != 0);
        }
    }

    /// The call or the exchange, if it holds just one.
    pub(super) fn lone_operation(&self) -> Option<Call> {
        let most_calls = |call: &Call| if call.op == Op::AllToAllV { 2 * u64::from(call.nranks) } else { 1 };
        self.call.filter(|call| self.calls <= most_calls(call) && !self.graph)
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::journal::{self, Liveness, RangeKernel, Subject};
    use serde_json::json;

    use super::*;
    use crate::nvidia::clock::ClockRange;
    use crate::nvidia::ncu_csv::Metric;

    fn judged(kernel: &str, cycles: u64, kernel_replay: bool, shares: bool) -> Range {
        let mut range = measured(kernel, cycles);
        range.judge(kernel_replay, shares.then_some(2));
        range
    }

    fn measured(kernel: &str, cycles: u64) -> Range {
        let call = Call { op: Op::AllReduce, size: Some(4 << 20), dtype: None, comm: 0, nranks: 4, peer: None };
        let kernels = vec![RangeKernel { name: kernel.into(), launches: 1 }];
        let recorded =
            journal::Range { calls: 1, launches: 1, kernels, ..journal::Range::new(Subject::Call(call), 0, 0, 0) };
        let mut range = Range::of_rank(0, Liveness::Exited, &recorded);
        let metrics = [
            ("gpu__time_duration.sum", 1 << 20, "ns"),
            ("sm__cycles_active.max", cycles, "cycle"),
            ("nvltx__bytes.sum", 7 << 20, "byte"),
            ("nvltx__bytes_data_user.sum", 6 << 20, "byte"),
            ("nvlrx__bytes.sum", 5 << 20, "byte"),
        ];
        range.metrics = metrics
            .map(|(name, value, unit)| Metric { name: name.into(), value: json!(value), unit: unit.into() })
            .into();
        range
    }

    #[test]
    fn link_bytes_stand_beside_what_a_ring_would_send() {
        let expected = "sent 6MiB of user data and 1MiB of protocol overhead; assuming a ring, it should send 6MiB; \
                        received 5MiB, which may be incomplete";
        assert_eq!(judged("ncclDevKernel", 9, false, false).link.unwrap().to_string(), expected);
    }

    #[test]
    fn rates_need_the_kernels_own_time_and_a_gpu_of_its_own() {
        assert_eq!(judged("ncclDevKernel", 9, true, false).rates[0].gb_s, 7.0);
        assert!(
            judged("ncclDevKernel", 9, false, false).rates.is_empty()
                && judged("ncclDevKernel", 9, true, true).rates.is_empty()
        );
    }

    #[test]
    fn cycles_give_the_kernels_time_only_at_a_steady_clock_and_without_waiting() {
        let timed = |cycles, least_mhz| {
            let mut range = measured("ncclDevKernel", cycles);
            range.sm_clock = Some(ClockRange { least_mhz, greatest_mhz: 2000 });
            range.judge(false, None);
            (range.kernel_ns, range.rates.first().map(|rate| rate.gb_s), range.flags)
        };
        assert_eq!(timed(1 << 18, 2000), (Some(1 << 17), Some(56.0), vec![]));
        assert_eq!(timed(1 << 18, 1500), (None, None, vec![RangeFlag::ClockVaried]));
        assert_eq!(timed(128_000_000, 2000), (None, None, vec![RangeFlag::Waited]));
    }

    #[test]
    fn the_kernels_of_two_ranks_give_a_time_only_if_their_skew_is_a_small_part_of_it() {
        let timed = |cycles, skew_ns| {
            let mut range = measured("ncclDevKernel", cycles);
            range.sm_clock = Some(ClockRange { least_mhz: 2000, greatest_mhz: 2000 });
            (range.launches, range.flags, range.skew_ns) = (2, vec![RangeFlag::OtherRanks], skew_ns);
            range.judge(false, None);
            (range.kernel_ns, range.flags.contains(&RangeFlag::LaunchedApart))
        };
        assert_eq!(
            [timed(560_000, 0), timed(560_000, 25_000), timed(20_000, 0)],
            [(Some(280_000), false), (None, true), (None, true)]
        );
    }

    #[test]
    fn under_ncu_it_is_said_how_many_passes_were_judged() {
        let notes = |passes, metrics: usize| {
            let mut range = Range { passes: Some(passes), ..measured("ncclDevKernel", 9) };
            range.notes.clear();
            range.metrics.truncate(metrics);
            range.judge(false, None);
            range.notes.join(" ")
        };
        assert!(
            notes(1, 2).is_empty()
                && notes(8, 2).starts_with("only one of its 8")
                && notes(1, 1).contains("not judged")
        );
    }

    #[test]
    fn each_doubt_has_its_flag() {
        assert_eq!(judged("ncclDevKernel", 300_000, false, false).flags, []);
        assert_eq!(
            judged("gemm", 128_000_000, false, true).flags,
            [RangeFlag::OtherKernels, RangeFlag::Waited, RangeFlag::SharedGpu]
        );
    }
}
