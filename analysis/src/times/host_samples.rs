//! One rank's samples of its host, sorted into spans.

use std::ops::{AddAssign, Range};

use rangeshim_protocol::hosts::{self, HostRecord, HostSample};
use rangeshim_timeline::median;

use super::host_lines::{HostLine, LineFinder, Purpose};
use crate::thresholds::{FEWEST_HOST_SAMPLES, LEAST_SAMPLED_SHARE};

pub const INTERVAL_NS: f64 = hosts::INTERVAL.as_nanos() as f64;

/// The samples that were taken `during` a time. `samples` must be in order of time.
pub fn samples_within<'a>(samples: &'a [HostSample], during: &Range<i64>) -> &'a [HostSample] {
    let later = &samples[samples.partition_point(|sample| sample.time < during.start)..];
    &later[..later.partition_point(|sample| sample.time < during.end)]
}

#[derive(Clone, Copy)]
pub struct SampledMoment {
    /// An index into [`RankSamples::lines`].
    pub line: Option<u32>,
    /// The index into [`RankSamples::lines`] of the outermost line on the sample's stack that the rank runs only in its
    /// unusually long spans, such as the call of an evaluation.
    pub occasional_line: Option<u32>,
    /// Whether the GPU was idle. `None` if that is not known, or if one of NCCL's kernels had the GPU to itself.
    pub is_idle: Option<bool>,
    pub is_launching: bool,
    pub purpose: Option<Purpose>,
}

#[derive(Default)]
pub struct RankSamples {
    pub lines: Vec<HostLine>,
    moments: Vec<SampledMoment>,
    /// Which of `moments` were sampled in each span of the watch, indexed by the span.
    of_spans: Vec<Range<u32>>,
}

impl RankSamples {
    /// Sorts the samples in `record` into `spans`. `is_communicating` tells whether communication was exposed at a time.
    pub fn of(record: &HostRecord, spans: &[Range<i64>], is_communicating: impl Fn(i64) -> bool) -> RankSamples {
        if record.samples.is_empty() {
            return RankSamples::default();
        }
        let mut finder = LineFinder::new(record);
        // A native thread's stack is known only at its launches, so the time before a launch goes to that launch.
        let mut next_launch = hosts::NO_STACK;
        let mut samples = record.samples.clone();
        samples.sort_by_key(|sample| sample.time);
        for sample in samples.iter_mut().rev() {
            if sample.state.is_stack_of_a_launch {
                next_launch = sample.stack;
            } else if sample.stack == hosts::NO_STACK {
                sample.stack = next_launch;
            }
        }
        let within = |span: &Range<i64>| samples_within(&samples, span).iter();
        let length = |span: &Range<i64>| span.end.abs_diff(span.start);
        let usual_ns = median(spans.iter().map(length)).unwrap_or(0);
        let stacks_in_spans_over = |least_ns: u64| {
            let spans = spans.iter().filter(|span| length(span) > least_ns);
            Vec::from_iter(spans.flat_map(within).map(|sample| sample.stack))
        };
        let [in_all, in_long_spans] = [0, usual_ns.saturating_add(usual_ns / 2)].map(stacks_in_spans_over);
        let occasional = finder.occasional_calls(&in_all, &in_long_spans);
        let mut moments = Vec::new();
        let mut of_spans = Vec::new();
        for span in spans {
            let first = moments.len() as u32;
            moments.extend(within(span).map(|it| SampledMoment {
                line: finder.line_of(it.stack),
                occasional_line: occasional.get(it.stack as usize).and_then(|part| finder.line_of((*part)?)),
                is_idle: if is_communicating(it.time) { None } else { it.state.is_gpu_idle },
                is_launching: it.state.is_launching,
                purpose: finder.purpose_of(it.stack),
            }));
            of_spans.push(first..moments.len() as u32);
        }
        RankSamples { lines: finder.lines, moments, of_spans }
    }

    pub fn in_span(&self, span: usize) -> &[SampledMoment] {
        self.of_spans.get(span).map_or(&[], |places| &self.moments[places.start as usize..places.end as usize])
    }

    pub fn count_in(&self, spans: &[usize]) -> SampleCounts {
        let mut counts = SampleCounts::default();
        for moment in spans.iter().flat_map(|span| self.in_span(*span)) {
            counts += SampleCounts {
                all: 1,
                own: moment.is_idle.is_some().into(),
                idle: (moment.is_idle == Some(true)).into(),
                launching: moment.is_launching.into(),
            };
        }
        counts
    }
}

#[derive(Clone, Copy, Default)]
pub struct SampleCounts {
    all: u64,
    /// The samples that fell in the rank's own time, outside exposed communication, and tell whether the GPU was idle.
    own: u64,
    idle: u64,
    launching: u64,
}

impl AddAssign for SampleCounts {
    fn add_assign(&mut self, other: SampleCounts) {
        self.all += other.all;
        self.own += other.own;
        self.idle += other.idle;
        self.launching += other.launching;
    }
}

impl SampleCounts {
    /// The share of a rank's own time, outside exposed communication, in which these samples found its GPU idle.
    /// `own_ns` is the length of that time. Returns `None` if the samples are too few to tell.
    pub fn idle_share(self, own_ns: f64) -> Option<f64> {
        let is_enough =
            self.own >= FEWEST_HOST_SAMPLES && self.own as f64 * INTERVAL_NS >= LEAST_SAMPLED_SHARE * own_ns;
        is_enough.then(|| self.idle as f64 / self.own as f64)
    }

    /// Estimates how long the host spent launching kernels in the `time_ns` over which these samples were taken.
    pub fn launching_ns(self, time_ns: f64) -> f64 {
        self.launching as f64 * INTERVAL_NS.min(time_ns / self.all.max(1) as f64)
    }
}
