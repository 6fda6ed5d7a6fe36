//! Figures and findings on machines that rangeshim has never run on: nodes of 8 GPUs, and several nodes.
//!
//! **The counts in these tests are worked out from NCCL's source, and are not measured.** `traffic.rs` says how.

mod misleading;
mod routes;
mod traffic;

use rangeshim_protocol::journal::{self, Liveness, RangeKernel, RangeState, Subject};
use rangeshim_protocol::reading::{Pass, Reading, State, Value};
use rangeshim_protocol::{Call, Choice, Metrics, Op};

use self::traffic::Traffic;
use super::figures::findings::Rule;
use super::*;
use crate::job::RankId;

const MIB: u64 = 1 << 20;
/// The collectives of data parallelism, with and without sharding.
const OPS: [Op; 3] = [Op::AllReduce, Op::AllGather, Op::ReduceScatter];

/// One collective on one rank, and what it moves.
#[derive(Clone, Copy, Debug)]
struct Collective {
    op: Op,
    payload: u64,
    nranks: u32,
    algorithm: &'static str,
    protocol: &'static str,
    traffic: Traffic,
    time_ns: u64,
}

impl Collective {
    /// The range with the counts that `preset` asks for, and with no word yet of who has collected them.
    fn range(&self, preset: &str) -> MeasuredRange {
        let Collective { op, nranks, payload, .. } = *self;
        let call = Call { op, size: Some(payload), dtype: None, comm: 0, nranks, peer: None };
        let recorded = journal::Range {
            state: RangeState::Closed,
            calls: 1,
            launches: 1,
            kernels: vec![RangeKernel { name: "ncclDevKernel".into(), launches: 1 }],
            choice: Some(Choice::new(self.algorithm, self.protocol, 16)),
            ..journal::Range::new(Subject::Call(call), 0, 0, 0)
        };
        let wanted = preset.parse::<Metrics>().unwrap().wanted();
        let counts = self.traffic.counts(payload, self.time_ns).into_iter();
        let collected = counts.filter(|(name, _)| wanted.iter().any(|metric| metric.name == *name));
        let metric = |(name, value): (&str, f64)| Metric { name: name.into(), value: value.into(), unit: "".into() };
        MeasuredRange {
            metrics: collected.map(metric).collect(),
            ..MeasuredRange::new(RankId::default(), Liveness::Exited, &recorded)
        }
    }

    /// The range as `rangeshim ncu --metrics PRESET` gives it.
    fn under_ncu(&self, preset: &str) -> MeasuredRange {
        let ncu = NcuPasses { count: Some(1), report: Default::default(), sm_clock: None, is_kernel_replay: false };
        MeasuredRange { source: MetricSource::Ncu(ncu), ..self.range(preset) }
    }

    /// The range as `rangeshim counters --metrics PRESET` gives it.
    fn under_counters(&self, preset: &str) -> MeasuredRange {
        let range = self.range(preset);
        let value =
            |it: &Metric| Value { name: it.name.clone(), value: it.value.as_f64(), unit: it.unit.clone(), pass: None };
        let pass = Pass { time_ns: Some(self.time_ns), bytes: Some(self.payload), wait_ns: Some(0), ..Pass::default() };
        let reading = Reading {
            format: 0,
            host: String::new(),
            pid: 0,
            rank: 0,
            started: 0,
            journal: None,
            request: Default::default(),
            selection_serial: 0,
            selector: String::new(),
            range: range.recorded.clone(),
            bytes: self.payload,
            unlike: 0,
            state: State::Complete,
            last: true,
            passes_needed: 1,
            passes: vec![pass],
            metrics: range.metrics.iter().map(value).collect(),
            pending: Vec::new(),
            dropped: Vec::new(),
            mixed_kernels: false,
            took_turns: false,
            cupti: None,
            series: Default::default(),
        };
        MeasuredRange { source: MetricSource::Counters(Box::new(CounterPasses { reading, late_peer: None })), ..range }
    }
}

fn rules(judged: &JudgedRange) -> Vec<Rule> {
    judged.findings.iter().map(|finding| finding.rule).collect()
}

/// The value of the figure `name`, or `None` if it is withheld. The range must have that figure.
fn figure(judged: &JudgedRange, name: &str) -> Option<f64> {
    judged.figures.iter().find(|figure| figure.name() == name).expect(name).value
}

#[track_caller]
fn assert_near(value: Option<f64>, expected: f64) {
    assert!(value.is_some_and(|value| (value / expected - 1.0).abs() < 0.01), "{value:?} is not {expected}");
}
