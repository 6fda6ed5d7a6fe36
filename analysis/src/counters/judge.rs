//! What a range's metrics mean: which time they belong to, which rates follow, and what casts doubt on them.
//!
//! A profiler's range can last 100 times as long as the kernel in it, so rates are only ever taken over the kernel's
//! own time. When the job collects its own counters, CUDA events give that time. Under ncu it comes from the cycles of
//! the busiest SM:
//!
//! ```text
//! sm__cycles_active.max   260,000 cycles
//! SM clock                2.0 GHz, read while the range was open   ->   130 µs
//! ```
//!
//! A kernel that has spun for a peer gets no time, since the spinning would be in it.

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::reading::{Pass, Reading};
use rangeshim_timeline::median;

use super::doubts::{RangeFlag, RangeNote};
use super::evidence;
use super::figures::counts::{self, CountedWork};
use super::figures::findings::{self, Finding};
use super::figures::{self, Figure, misleading};
use super::nvlink::NvlinkBytes;
use super::range::MeasuredRange;
use crate::thresholds::{FASTEST_CYCLES_A_NS, MOST_TIME_ERROR_SHARE, STREAM_SKEW_NS};

const CYCLES: &str = "sm__cycles_active.max";

pub struct JudgedRange {
    /// The range as it was measured, with the caveats that [`judge`] has added to its `notes`.
    pub range: MeasuredRange,
    pub flags: Vec<RangeFlag>,
    /// The length of the profiler's range.
    pub range_ns: Option<u64>,
    /// How long the kernel itself ran, if that is known and can be trusted.
    pub kernel_ns: Option<u64>,
    /// The values of `range.metrics`, each with the payload and the time of the kernels that it was counted over.
    pub counted: Vec<CountedWork>,
    pub rates: Vec<Rate>,
    pub nvlink: Option<NvlinkBytes>,
    pub figures: Vec<Figure>,
    pub findings: Vec<Finding>,
}

/// A metric that counts bytes, divided by the kernel's own time.
pub struct Rate {
    pub metric: String,
    pub gb_s: f64,
}

impl JudgedRange {
    /// Whether the range's counters are likely to include spinning for a peer.
    pub fn has_spun(&self) -> bool {
        tell_of_spinning(&self.flags)
    }

    /// The raw metric `name` for each byte of payload, unless that could mislead.
    pub fn per_payload_byte(&self, name: &str) -> Option<f64> {
        evidence::circumstances_of(&self.range, &self.counted, self.has_spun())
            .per_payload_byte(counts::find(&self.counted, name)?)
    }
}

fn tell_of_spinning(flags: &[RangeFlag]) -> bool {
    flags.iter().any(|flag| flag.tells_of_spinning())
}

/// Works out what the metrics of `range` mean: the doubts about them, the kernel's own time, the rates and other
/// derived numbers, and the conclusions that those support.
pub fn judge(mut range: MeasuredRange) -> JudgedRange {
    range.notes.extend(how_far_waiting_was_judged(&range));
    range.notes.extend(doubt_of_instructions(&range));
    let flags = flags_of(&range);
    // This metric times the whole profiler range, which can last far longer than the kernel in it. The two are equal
    // only under ncu's kernel replay.
    let range_ns = range.metric("gpu__time_duration.sum").map(|time| time as u64);
    let kernel_ns = match range.reading() {
        _ if range.ncu().is_some_and(|ncu| ncu.is_kernel_replay) => range_ns,
        // There is no single kernel time if a rank launched several kernels. And the time cannot be trusted if the
        // kernel spun, waiting for a peer.
        _ if range.ranks_with_one_launch().is_none() || tell_of_spinning(&flags) => None,
        // The job collected the counters itself, and timed the kernel with CUDA events in each pass of collection.
        Some(_) => range.median_pass_ns(),
        None => time_from_cycles_ns(&range),
    };
    // On a GPU that is time-sliced between processes, a measured time includes the other processes' slices, unless it
    // comes from SM cycles.
    let is_time_its_own = range.gpu.other_processes == 0 || busy_ns(&range).is_some();
    let counted = counted_work(&range, if is_time_its_own { kernel_ns } else { None });

    let circumstances = evidence::circumstances_of(&range, &counted, tell_of_spinning(&flags));
    let mut figures = Vec::new();
    let mut findings = Vec::new();
    if !range.metrics.is_empty() {
        figures = figures::of(&counted, &evidence::setting_of(&range));
        let reasons = misleading::withhold(&mut figures, &counted, circumstances);
        range.notes.extend(reasons.into_iter().map(RangeNote::FiguresWithheld));
        findings = findings::of(&figures, &evidence::evidence_of(&range, flags.contains(&RangeFlag::Waited)));
    }
    let rates = rates(&range, &counted);
    let nvlink = NvlinkBytes::of(&range, circumstances, &findings);
    JudgedRange { range, flags, range_ns, kernel_ns, counted, rates, nvlink, figures, findings }
}

/// The doubts that apply to the numbers of `range`, including those that its `notes` imply.
fn flags_of(range: &MeasuredRange) -> Vec<RangeFlag> {
    let has_one_launch_each = range.ranks_with_one_launch().is_some();
    let clock = range.ncu().filter(|ncu| !ncu.is_kernel_replay).and_then(|ncu| ncu.sm_clock);
    let doubts = [
        (RangeFlag::FirstUse, range.recorded.flags.has(Flags::FIRST_USE)),
        (RangeFlag::OtherRanks, range.holds_siblings()),
        (RangeFlag::OtherKernels, range.call().is_some() && range.has_other_kernels()),
        // Under ncu, a kernel has waited for a peer if it ran for more SM cycles than its size explains.
        (RangeFlag::Waited, range.reading().is_none() && has_too_many_cycles(range) == Some(true)),
        (RangeFlag::SharedGpu, range.gpu.is_shared),
        (
            // The range holds kernels of several ranks, which started so far apart that the count of SM cycles cannot
            // be used as the kernel's time.
            RangeFlag::LaunchedApart,
            has_one_launch_each && busy_ns(range).is_some() && time_from_cycles_ns(range).is_none(),
        ),
        (RangeFlag::ClockVaried, clock.is_some_and(|clock| clock.steady_ghz().is_none())),
    ];
    let holding = doubts.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag);
    holding.chain(range.notes.iter().filter_map(RangeNote::flag)).collect()
}

/// Whether the kernel of a lone call was busy for longer than its size explains. `None` if that cannot be told.
fn has_too_many_cycles(range: &MeasuredRange) -> Option<bool> {
    let least_time_ns = range.metric(CYCLES)? / FASTEST_CYCLES_A_NS;
    Some(least_time_ns > range.longest_without_waiting_ns(range.lone_call()?.size?))
}

/// A caveat if ncu's metrics of an NCCL call cannot rule out that it waited for a peer. Waiting shows as more SM cycles
/// than the call's size explains.
///
/// - `NotJudgedForWaiting`: that test (`has_too_many_cycles`) could not be made.
/// - `OnePassJudged`: ncu took several passes, each a run of the job with its own waits, and counted cycles in one.
fn how_far_waiting_was_judged(range: &MeasuredRange) -> Option<RangeNote> {
    // This caveat is only for NCCL calls that ncu has measured. Counters that the job collected itself (`reading`) are
    // checked for waiting in `passes.rs`, and a range with no NCCL call or no metrics needs no such check.
    if range.reading().is_some() || range.recorded.calls == 0 || range.metrics.is_empty() {
        return None;
    }
    if has_too_many_cycles(range).is_none() {
        return Some(RangeNote::NotJudgedForWaiting);
    }
    range.passes().filter(|passes| *passes > 1).map(|passes| RangeNote::OnePassJudged { passes })
}

/// A caveat if ncu has counted the instructions of a call with peers, and that call is not known to have waited. ncu
/// does not see when peers arrive. Waits too short to show in the cycles have added 75% to the instructions.
fn doubt_of_instructions(range: &MeasuredRange) -> Option<RangeNote> {
    let has_instructions = range.metrics.iter().any(|metric| metric.name.contains("inst_executed"));
    let has_peers = range.recorded.calls != 0 && range.call().is_none_or(|call| call.nranks != 1);
    let is_in_doubt = range.ncu().is_some() && has_peers && has_too_many_cycles(range) != Some(true);
    (has_instructions && is_in_doubt).then_some(RangeNote::InstructionsMaySpin)
}

/// Returns how long the GPU's busiest SM worked during `range`: its active cycles, divided by the measured clock rate.
fn busy_ns(range: &MeasuredRange) -> Option<f64> {
    Some(range.metric(CYCLES)? / range.ncu()?.sm_clock?.steady_ghz()?)
}

/// The kernel's own time under ncu. If the range holds several ranks' kernels, the first spins until the last has
/// started. So the time is given only if the gap between those starts is a small part of it.
fn time_from_cycles_ns(range: &MeasuredRange) -> Option<u64> {
    let busy_ns = busy_ns(range)?;
    let skew_ns = f64::from(range.recorded.skew_ns) + if range.holds_siblings() { STREAM_SKEW_NS } else { 0.0 };
    (skew_ns <= MOST_TIME_ERROR_SHARE * (busy_ns - skew_ns)).then_some(busy_ns as u64)
}

/// Pairs the counter values of `range` with the payload and the time of the work that they were counted for, so that
/// they can be divided by those. There is one entry, or one for each pass of counter collection if call sizes vary.
///
/// `trusted_ns` is the kernel's time, or `None` if that cannot be trusted, and then no entry has a time. An entry has
/// no payload if that is 0 or not known, or if kernels that compute were counted too.
fn counted_work(range: &MeasuredRange, trusted_ns: Option<u64>) -> Vec<CountedWork> {
    let mut counted = match range.reading() {
        // The job has collected these counters itself, in several passes that each measured another occurrence of the
        // call. So the payloads and the times are taken from those passes.
        Some(reading) => work_of_passes(reading),
        None => {
            let values = range.metrics.iter().filter_map(|it| Some((it.name.clone(), it.value.as_f64()?))).collect();
            vec![CountedWork {
                values,
                payload: range.lone_operation().and_then(|call| call.size),
                time_ns: trusted_ns,
            }]
        }
    };
    // How many ranks' payloads the counters cover. That is one, unless the range also holds kernels of other ranks in
    // this process (`holds_siblings`). Then it is known only if each rank has launched one kernel.
    let counted_ranks = match range.holds_siblings() {
        _ if !range.only_communicates() => None,
        true => range.ranks_with_one_launch(),
        false => Some(1),
    };
    for work in &mut counted {
        // Keep this entry's own time, but drop it if the range has no trustworthy kernel time, so that no rate is
        // derived from it.
        work.time_ns = trusted_ns.and(work.time_ns);
        let of_all_ranks = work.payload.zip(counted_ranks).and_then(|(bytes, ranks)| bytes.checked_mul(ranks));
        work.payload = of_all_ranks.filter(|bytes| *bytes != 0);
    }
    counted
}

/// The counter values in `reading`, with the payload of one rank and the kernel time that they were counted over. There
/// is one entry for all passes of counter collection, or one for each pass if the calls' sizes vary.
fn work_of_passes(reading: &Reading) -> Vec<CountedWork> {
    // The names and values of the metrics that were collected in the pass of counter collection with index `pass`.
    // Metrics record their pass only if the calls' sizes vary. Otherwise `None` gives them all.
    let values = |pass: Option<usize>| {
        let own = reading.metrics.iter().filter(|metric| metric.pass == pass);
        own.filter_map(|metric| Some((metric.name.clone(), metric.value?))).collect()
    };
    if reading.series.varies {
        let work = |(at, pass): (usize, &Pass)| CountedWork {
            values: values(Some(at)),
            payload: pass.bytes,
            time_ns: pass.time_ns,
        };
        return reading.passes.iter().enumerate().map(work).collect();
    }
    let time_ns = median(reading.passes.iter().filter_map(|pass| pass.time_ns));
    vec![CountedWork { values: values(None), payload: Some(reading.bytes), time_ns }]
}

/// A rate in GB/s for each metric that adds up bytes, if the kernels that it was counted over have a trustworthy time.
fn rates(range: &MeasuredRange, counted: &[CountedWork]) -> Vec<Rate> {
    let totals = range.metrics.iter().filter(|metric| metric.unit == "byte" && metric.name.ends_with(".sum"));
    let rate = |name: &String| Some(Rate { metric: name.clone(), gb_s: counts::find(counted, name)?.per_ns()? });
    totals.filter_map(|metric| rate(&metric.name)).collect()
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::journal::{self, Liveness, RangeKernel, RangeState, Subject};
    use rangeshim_protocol::{Call, KernelName, Op, Provider};
    use serde_json::json;

    use super::*;
    use crate::counters::range::LaunchedKernel;
    use crate::counters::{ClockRange, Metric, MetricSource, NcuPasses};
    use crate::job::{GpuUse, RankId};

    const SHARED: GpuUse = GpuUse {
        limits: journal::GpuLimits { sms: None, dram_bytes_a_second: None },
        is_shared: true,
        other_processes: 1,
    };

    fn ncu() -> NcuPasses {
        NcuPasses { count: Some(1), report: Default::default(), sm_clock: None, is_kernel_replay: false }
    }

    fn at_clock(least_mhz: u32) -> NcuPasses {
        NcuPasses { sm_clock: Some(ClockRange { least_mhz, greatest_mhz: 2000 }), ..ncu() }
    }

    /// A range with one 4 MiB all-reduce on 4 ranks, whose `kernel` kept the busiest SM working for `cycles`.
    fn measured(kernel: &str, cycles: u64, ncu: NcuPasses) -> MeasuredRange {
        let call = Call { op: Op::AllReduce, size: Some(4 << 20), dtype: None, comm: 0, nranks: 4, peer: None };
        let kernels = vec![RangeKernel { name: kernel.into(), launches: 1 }];
        let opened = journal::Range::new(Subject::Call(call), 0, 0, 0);
        let recorded = journal::Range { state: RangeState::Closed, calls: 1, launches: 1, kernels, ..opened };
        let metrics = [
            ("gpu__time_duration.sum", 1 << 20, "ns"),
            (CYCLES, cycles, "cycle"),
            ("nvltx__bytes.sum", 7 << 20, "byte"),
            ("nvltx__bytes_data_user.sum", 6 << 20, "byte"),
            ("nvlrx__bytes.sum", 5 << 20, "byte"),
            ("nvlrx__bytes_data_user.sum", 4 << 20, "byte"),
        ];
        MeasuredRange {
            metrics: metrics
                .map(|(name, value, unit)| Metric { name: name.into(), value: json!(value), unit: unit.into() })
                .into(),
            source: MetricSource::Ncu(ncu),
            ..MeasuredRange::new(RankId::default(), Liveness::Exited, &recorded)
        }
    }

    #[test]
    fn link_bytes_stand_beside_what_a_ring_would_send() {
        let expected = NvlinkBytes {
            sent_user_data: 6 << 20,
            sent_overhead: 1 << 20,
            sent_by_a_ring: Some(6 << 20),
            is_plain_ring: false,
            received: Some(5 << 20),
            received_user_data: Some(4 << 20),
        };
        assert_eq!(judge(measured("ncclDevKernel", 9, ncu())).nvlink, Some(expected));
    }

    #[test]
    fn rates_need_the_kernels_own_time_and_a_gpu_of_its_own() {
        let replayed = || measured("ncclDevKernel", 9, NcuPasses { is_kernel_replay: true, ..ncu() });
        assert_eq!(judge(replayed()).rates[0].gb_s, 7.0);
        assert!(judge(measured("ncclDevKernel", 9, ncu())).rates.is_empty());
        assert!(judge(MeasuredRange { gpu: SHARED, ..replayed() }).rates.is_empty());
    }

    #[test]
    fn cycles_give_the_kernels_time_only_at_a_steady_clock_and_without_waiting() {
        let timed = |cycles, least_mhz| {
            let judged = judge(measured("ncclDevKernel", cycles, at_clock(least_mhz)));
            (judged.kernel_ns, judged.rates.first().map(|rate| rate.gb_s), judged.flags)
        };
        assert_eq!(timed(1 << 18, 2000), (Some(1 << 17), Some(56.0), vec![]));
        assert_eq!(timed(1 << 18, 1500), (None, None, vec![RangeFlag::ClockVaried]));
        assert_eq!(timed(128_000_000, 2000), (None, None, vec![RangeFlag::Waited]));
    }

    #[test]
    fn the_kernels_of_two_ranks_give_a_time_only_if_their_skew_is_a_small_part_of_it() {
        let timed = |cycles, skew_ns| {
            let mut range = measured("ncclDevKernel", cycles, at_clock(2000));
            range.recorded = journal::Range { launches: 2, flags: Flags::SIBLINGS, skew_ns, ..range.recorded };
            let judged = judge(range);
            (judged.kernel_ns, judged.flags.contains(&RangeFlag::LaunchedApart))
        };
        assert_eq!(
            [timed(560_000, 0), timed(560_000, 25_000), timed(20_000, 0)],
            [(Some(280_000), false), (None, true), (None, true)]
        );
    }

    #[test]
    fn under_ncu_it_is_said_how_many_passes_were_judged() {
        let notes = |passes, metrics: usize| {
            let mut range = measured("ncclDevKernel", 9, NcuPasses { count: Some(passes), ..ncu() });
            range.metrics.truncate(metrics);
            judge(range).range.notes
        };
        assert_eq!(notes(1, 2), []);
        assert_eq!(
            [notes(8, 2), notes(1, 1)],
            [[RangeNote::OnePassJudged { passes: 8 }], [RangeNote::NotJudgedForWaiting]]
        );
    }

    #[test]
    fn the_kernel_of_another_providers_call_is_no_other_kernel_whatever_its_name() {
        let judged = |kernels: &[&str]| {
            let mut range = measured(kernels[0], 9, NcuPasses { is_kernel_replay: true, ..ncu() });
            let call = Call { comm: Provider::User.implied_comm(0), ..range.call().unwrap() };
            range.recorded.subject = Subject::Call(call);
            let more = kernels[1..].iter().map(|name| LaunchedKernel { name: KernelName::new(name), launches: 1 });
            range.kernels.extend(more);
            let judged = judge(range);
            (judged.flags, judged.counted[0].payload, judged.nvlink.unwrap().sent_by_a_ring)
        };
        assert_eq!(judged(&["my_all_reduce"]), (vec![], Some(4 << 20), None));
        assert_eq!(judged(&["my_all_reduce", "gemm"]), (vec![RangeFlag::OtherKernels], None, None));
    }

    #[test]
    fn each_doubt_has_its_flag() {
        assert_eq!(judge(measured("ncclDevKernel", 300_000, ncu())).flags, []);
        assert_eq!(
            judge(MeasuredRange { gpu: SHARED, ..measured("gemm", 128_000_000, ncu()) }).flags,
            [RangeFlag::OtherKernels, RangeFlag::Waited, RangeFlag::SharedGpu]
        );
    }
}
