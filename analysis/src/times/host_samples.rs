//! One rank's samples of its host, sorted into spans.

use std::ops::{AddAssign, Range};

use rangeshim_protocol::hosts::{self, HostRecord, HostSample};
use rangeshim_timeline::median;

use super::host_lines::{HostLine, HostWait, LineFinder, Purpose};
use crate::thresholds::{FEWEST_HOST_SAMPLES, LEAST_SAMPLED_SHARE};

pub const INTERVAL_NS: f64 = hosts::INTERVAL.as_nanos() as f64;

/// The samples that were taken `during` a time. `samples` must be in order of time.
pub fn samples_within<'a>(samples: &'a [HostSample], during: &Range<i64>) -> &'a [HostSample] {
    let later = &samples[samples.partition_point(|sample| sample.time < during.start)..];
    &later[..later.partition_point(|sample| sample.time < during.end)]
}

#[derive(Clone, Copy)]
pub struct SampledMoment {
    time: i64,
    /// An index into [`RankSamples::lines`].
    pub line: Option<u32>,
    /// The index into [`RankSamples::lines`] of the outermost line on the sample's stack that the rank runs only in its
    /// unusually long spans, such as the call of an evaluation.
    pub occasional_line: Option<u32>,
    /// Whether the GPU was idle. `None` if that is not known, or if one of NCCL's kernels had the GPU to itself.
    pub is_idle: Option<bool>,
    pub is_launching: bool,
    pub purpose: Option<Purpose>,
    /// Whether a CUDA graph was running that was timed whole.
    is_in_a_replay: bool,
    /// Whether the host was in a collective and launched nothing, as in one of Gloo's.
    is_awaiting_peers: bool,
}

#[derive(Default)]
pub struct RankSamples {
    pub lines: Vec<HostLine>,
    moments: Vec<SampledMoment>,
    /// Which of `moments` were sampled in each span of the watch, indexed by the span.
    of_spans: Vec<Range<u32>>,
}

impl RankSamples {
    /// Sorts the samples in `record` into `spans`. `is_communicating` tells whether communication was exposed at a
    /// time.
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
                time: it.time,
                line: finder.line_of(it.stack),
                occasional_line: occasional.get(it.stack as usize).and_then(|part| finder.line_of((*part)?)),
                is_idle: if is_communicating(it.time) { None } else { it.state.is_gpu_idle },
                is_launching: it.state.is_launching,
                purpose: finder.purpose_of(it.stack),
                is_in_a_replay: false,
                is_awaiting_peers: finder.wait_of(it.stack) == Some(HostWait::Peers) && !it.state.is_launching,
            }));
            of_spans.push(first..moments.len() as u32);
        }
        RankSamples { lines: finder.lines, moments, of_spans }
    }

    pub fn mark_replays(&mut self, is_replaying: impl Fn(i64) -> bool) {
        self.moments.iter_mut().for_each(|moment| moment.is_in_a_replay = is_replaying(moment.time));
    }

    /// Takes samples during replays out of the rank's own time. `share` gives, for the index of a span, how much of its
    /// replays is communication. When that ran is not known, so the samples are picked evenly.
    pub fn count_replays_as_communication(&mut self, share: impl Fn(usize) -> f64) {
        let mut owed = 0.5;
        for (span, places) in self.of_spans.iter().enumerate() {
            let moments = &mut self.moments[places.start as usize..places.end as usize];
            for moment in moments.iter_mut().filter(|moment| moment.is_in_a_replay) {
                owed += share(span);
                if owed >= 1.0 {
                    owed -= 1.0;
                    moment.is_idle = None;
                }
            }
        }
    }

    /// Takes the samples in the host's collectives out of the rank's own time, in each span in which it `has_waited`.
    pub fn count_host_waits_as_communication(&mut self, has_waited: impl Fn(usize) -> bool) {
        for (_, places) in self.of_spans.iter().enumerate().filter(|(span, _)| has_waited(*span)) {
            let moments = &mut self.moments[places.start as usize..places.end as usize];
            moments.iter_mut().filter(|moment| moment.is_awaiting_peers).for_each(|moment| moment.is_idle = None);
        }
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
                awaiting_peers: (moment.is_awaiting_peers && moment.is_idle == Some(true)).into(),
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
    /// The samples in which the host waited in a collective, and its GPU was idle.
    pub awaiting_peers: u64,
}

impl AddAssign for SampleCounts {
    fn add_assign(&mut self, other: SampleCounts) {
        self.all += other.all;
        self.own += other.own;
        self.idle += other.idle;
        self.launching += other.launching;
        self.awaiting_peers += other.awaiting_peers;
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

    /// The share of all these samples that so many of them are.
    pub fn share_of(self, samples: f64) -> f64 {
        samples / self.all.max(1) as f64
    }

    /// Estimates how long the host spent launching kernels in the `time_ns` over which these samples were taken.
    pub fn launching_ns(self, time_ns: f64) -> f64 {
        self.launching as f64 * INTERVAL_NS.min(time_ns / self.all.max(1) as f64)
    }
}
