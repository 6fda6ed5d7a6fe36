//! Divides one rank's spans into compute, exposed communication, exposed copies and idle time, which add up to the
//! step. *Exposed* time is not hidden by compute.
//!
//! Each moment counts for the first of those four that is under way in it. An NCCL kernel waits for its peers first,
//! and then transfers:
//!
//! ```text
//! ms        0    10   20   30   40   50   60
//! compute   |=========|
//! NCCL           |....waiting...|transfer|
//! copies                             |=======|
//!
//! compute 20; exposed 30, of which 10 is waiting; copies 10; idle 0. The 10 ms of NCCL beside compute are hidden.
//! ```
//!
//! Outside the trace, compute is known only where it is [estimated to hide](super::hidden) communication. All other
//! time without communication is then counted as idle, until the samples of the host divide it.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use rangeshim_protocol::Op;
use rangeshim_protocol::times::{self, LayerNumber, Sample};

use super::beyond_nccl;
use super::cover::Cover;
use super::hidden;
use super::host_samples::RankSamples;
use super::joins::Joins;
use super::kernels::KernelTimes;
use super::layers::ExposedByLayer;
use super::overview::Overview;
use super::picture::{Lanes, Slice};
use super::replay_times::RankReplays;
use super::sends::AwaitedSends;
use super::spans::{Stretch, Tracing};
use super::timed::{Activity, Timed};
use crate::job::RankId;
use crate::lateness::Noise;
use crate::thresholds::TURNS_IN_ONE_WAIT;

/// Where the time of a step went, on one rank or in one recurring call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parts {
    pub compute_ns: u64,
    /// Communication during which nothing computed.
    pub exposed_ns: u64,
    /// The part of `exposed_ns` in which all of NCCL's running kernels were only waiting for peers.
    pub exposed_wait_ns: u64,
    /// Communication that ran at the same time as compute.
    pub hidden_ns: u64,
    pub copies_ns: u64,
    pub idle_ns: u64,
    /// The part of `exposed_ns` of which it is not known how much was waiting for peers.
    pub unsplit_ns: u64,
    /// The part of `exposed_wait_ns` that did not hold the rank up, since it was in sends or receives posted before
    /// they were needed.
    pub(super) posted_ns: u64,
    /// The part of `exposed_wait_ns` in waits so brief that punctual ranks cause them too.
    pub(super) brief_wait_ns: u64,
    /// The part of `exposed_wait_ns` that held the rank up in sends and receives, as a pipeline's bubble does.
    pub(super) stage_wait_ns: u64,
    /// How long other ranks waited for this one, added up over its launches.
    pub(super) caused_ns: u64,
    /// How long the rank's threads were busy launching work.
    pub(super) host_ns: u64,
    pub(super) launches: u64,
}

impl Parts {
    /// The time in which communication did not hold the rank's GPU up.
    pub(super) fn own_on_the_gpu_ns(&self) -> f64 {
        [self.compute_ns, self.copies_ns, self.idle_ns, self.posted_ns].into_iter().fold(0, u64::saturating_add) as f64
    }

    /// The time that a rank spends on its own work, rather than in communication. The host's launching time counts if
    /// that is longer than the GPU's: a host that is as slow as the other ranks' hosts may still be ahead of them, and
    /// then its GPU waits in NCCL while the host works.
    pub(super) fn own_ns(&self) -> f64 {
        self.own_on_the_gpu_ns().max(self.host_ns as f64)
    }

    /// How long a rank is blocked, waiting for its peers in NCCL. Waiting does not count if compute hides it, or if it
    /// is in a send or receive that was posted before it was needed.
    pub(super) fn held_ns(&self) -> f64 {
        self.exposed_wait_ns.saturating_sub(self.posted_ns) as f64
    }

    pub(super) fn busy_ns(&self) -> f64 {
        self.compute_ns as f64 + self.copies_ns as f64
    }

    /// All the counters, so that sums and quotients can treat them alike.
    fn fields(&mut self) -> [&mut u64; 13] {
        [
            &mut self.compute_ns,
            &mut self.exposed_ns,
            &mut self.exposed_wait_ns,
            &mut self.hidden_ns,
            &mut self.copies_ns,
            &mut self.idle_ns,
            &mut self.unsplit_ns,
            &mut self.posted_ns,
            &mut self.brief_wait_ns,
            &mut self.stage_wait_ns,
            &mut self.caused_ns,
            &mut self.host_ns,
            &mut self.launches,
        ]
    }

    pub(super) fn divided_by(mut self, count: u64) -> Parts {
        self.fields().into_iter().for_each(|field| *field /= count.max(1));
        self
    }

    /// The mean of each counter over `all`.
    pub(super) fn mean(all: impl ExactSizeIterator<Item = Parts>) -> Parts {
        let count = all.len() as u64;
        let mut sum = Parts::default();
        all.for_each(|parts| sum += parts);
        sum.divided_by(count)
    }
}

impl AddAssign for Parts {
    fn add_assign(&mut self, mut other: Parts) {
        for (own, other) in self.fields().into_iter().zip(other.fields()) {
            *own = own.saturating_add(*other);
        }
    }
}

/// One recurring call's share of a typical step's communication.
#[derive(Clone, Default)]
pub struct ShareOfStep {
    pub parts: Parts,
    pub by_layer: ExposedByLayer,
}

impl ShareOfStep {
    pub(super) fn merge(&mut self, other: ShareOfStep) {
        self.parts += other.parts;
        self.by_layer.merge(other.by_layer);
    }
}

/// What one rank did in the spans that were timed on all ranks.
#[derive(Default)]
pub struct RankSteps {
    pub rank: RankId,
    /// For each span (one step or several in a row), where the time of its mean step went.
    pub spans: Vec<Parts>,
    /// Where the time of a step went, as a mean over the steps whose length is nearest to the median.
    pub typical: Parts,
    /// For each of the rank's recurring calls, its share of a typical step's communication.
    pub series: Vec<ShareOfStep>,
    pub kernels: KernelTimes,
    /// A timeline of the step that is nearest to the median. Empty without a trace.
    pub picture: Vec<Slice>,
    /// A timeline of all spans.
    pub whole_picture: Vec<Slice>,
    pub samples: RankSamples,
    pub replays: RankReplays,
}

/// What one of NCCL's kernels is doing.
#[derive(Clone, Copy, PartialEq)]
enum KernelState {
    Waiting,
    WaitingBriefly,
    /// The kernel is a send or receive that holds its rank up while it waits for its peer.
    WaitingForAStage,
    /// The kernel is a send or receive that waits for its peer, but was posted before it was needed and does not hold
    /// its rank up. See [`AwaitedSends`].
    PostedAhead,
    Transferring,
    /// The peers' times for this launch are missing, so waiting cannot be told from transfer.
    Unknown,
}

impl KernelState {
    fn is_waiting(self) -> bool {
        !matches!(self, KernelState::Transferring | KernelState::Unknown)
    }
}

/// A time interval during which one of NCCL's kernels stays in one state, such as waiting or transferring.
struct Segment {
    during: Range<i64>,
    /// Which of the rank's recurring calls the kernel is of, as an index.
    series: Option<usize>,
    /// The number of the call's layer in the rank's file.
    layer: Option<LayerNumber>,
    state: KernelState,
}

/// Works out where the time of `stretch` went on the rank of `timed`. `series` holds its timed launches, grouped by
/// recurring call, and `activity` its traced compute and copies. The rank's GPU is time-sliced with `other_processes`.
pub fn measure(
    timed: &Timed,
    activity: Option<&Activity>,
    series: &[&[&Sample]],
    overview: &Overview,
    stretch: &Stretch,
    other_processes: usize,
) -> RankSteps {
    // The spans' start and end times are on the time axis common to all ranks. They are converted to this rank's own
    // times by subtracting `zero`, the point on that axis from which this rank counts.
    let zero = overview.zero_of(timed);
    let by_own_clock = |during: &Range<i64>| during.start.saturating_sub(zero)..during.end.saturating_sub(zero);
    let spans = Vec::from_iter(stretch.spans.iter().map(|span| by_own_clock(&span.during)));
    // Start by dividing the time into compute, copies and idle time, as if there were no NCCL kernels. `account.sweep`
    // below moves the time of NCCL's kernels to communication.
    let fused = Vec::from_iter(series.iter().flat_map(|it| beyond_nccl::fused_compute(timed, it, &overview.joins)));
    let mut account = TimeAccount::new(&spans, stretch, series, activity.unwrap_or(&Activity::default()), &fused);
    let noise = Noise { negligible_ns: 0.0, turns: TURNS_IN_ONE_WAIT * other_processes as f64 };
    let mut segments = account.count_launches(timed, series, &overview.joins, noise);
    // These are NCCL's kernels in the trace that belong to no timed launch, so their waiting is not known.
    let other_nccl = activity.iter().flat_map(|activity| &activity.other_nccl);
    segments.extend(other_nccl.map(|during| Segment {
        during: during.clone(),
        series: None,
        layer: None,
        state: KernelState::Unknown,
    }));
    if let Some(copies) = activity.map(|it| &it.copies_at_barriers).filter(|copies| !copies.is_empty()) {
        let barriers = Vec::from_iter(timed.samples.iter().filter(|it| timed.kind_of(it).call.op == Op::Barrier));
        let transfers = beyond_nccl::transfers_at_barriers(copies, &barriers, &account.compute).into_iter();
        segments.extend(transfers.map(|during| Segment {
            during,
            series: None,
            layer: None,
            state: KernelState::Transferring,
        }));
    }
    account.sweep(&segments);

    let studied_steps = stretch.steps_in(&stretch.studied);
    // Turns a recurring call's totals into values for one step. Its times were summed over the typical steps. Its
    // number of launches is averaged over all studied steps and rounded, since a launch that ends at a step boundary
    // may be counted in either step.
    let typical_steps = stretch.steps_in(&stretch.typical);
    let per_step = |parts: &Parts| Parts {
        launches: (parts.launches + studied_steps / 2) / studied_steps.max(1),
        ..parts.divided_by(typical_steps)
    };
    let mut shares =
        Vec::from_iter(account.of_series.iter().map(|it| ShareOfStep { parts: per_step(it), ..Default::default() }));
    for (&(series, layer), exposed_ns) in &account.exposed_of_layers {
        shares[series].by_layer.add(timed.layer(layer).cloned(), exposed_ns / typical_steps.max(1));
    }
    let of_spans =
        Vec::from_iter(account.of_spans.iter().zip(&stretch.spans).map(|(it, span)| it.divided_by(span.steps)));
    let mut measured = RankSteps {
        rank: timed.rank,
        typical: Parts::mean(stretch.typical.iter().map(|at| of_spans[*at])),
        spans: of_spans,
        series: shares,
        ..RankSteps::default()
    };
    if timed.host.samples.is_empty() && activity.is_none() {
        return measured;
    }
    let cover = |is_one: fn(KernelState) -> bool| {
        Cover::of(segments.iter().filter(|segment| is_one(segment.state)).map(|segment| segment.during.clone()))
    };
    let nccl = cover(|_| true);
    let is_communicating = |time: i64| nccl.contains(time) && !account.compute.contains(time);
    measured.samples = RankSamples::of(&timed.host, &spans, is_communicating);
    measured.add_sampled_launching(stretch);
    let lanes = Lanes {
        compute: &account.compute,
        copies: Cover::of(activity.iter().flat_map(|activity| activity.copies.iter().cloned())),
        waiting: cover(KernelState::is_waiting),
        transfer: cover(|state| !state.is_waiting()),
    };
    measured.whole_picture = lanes.sampled_slices(by_own_clock(&stretch.during()), &timed.host.samples);
    if let Some(activity) = activity
        && let Some(&nearest) = stretch.typical.first()
    {
        let studied = Vec::from_iter(stretch.studied.iter().map(|at| spans[*at].clone()));
        measured.kernels = KernelTimes::of(&activity.kernels, &nccl, &studied, studied_steps);
        measured.picture = lanes.slices(spans[nearest].start, stretch.spans[nearest].step_ns());
    }
    measured
}

impl RankSteps {
    /// Gives each untraced step the time for which the host launches kernels in the mean step of its phase. One step
    /// has too few samples to tell its own.
    fn add_sampled_launching(&mut self, stretch: &Stretch) {
        for phase in (0..stretch.phases.len()).map(Some).chain([None]) {
            let mut places = stretch.watched_in(phase);
            places.retain(|at| stretch.spans[*at].tracing == Tracing::Untraced);
            let time_ns = stretch.time_in(&places) as f64;
            let launching_ns = self.samples.count_in(&places).launching_ns(time_ns);
            let per_step_ns = launching_ns / stretch.steps_in(&places).max(1) as f64;
            for at in places {
                let step_ns = stretch.spans[at].step_ns();
                // The times between steps are of any length, so there the launching is in proportion.
                let own_ns = if phase.is_some() { per_step_ns } else { launching_ns / time_ns * step_ns as f64 };
                self.spans[at].host_ns = step_ns.min(own_ns as u64);
            }
        }
    }
}

/// Running totals of where the time went, for each span of steps and for each recurring call.
struct TimeAccount<'a> {
    spans: &'a [Range<i64>],
    is_typical: Vec<bool>,
    is_studied: Vec<bool>,
    compute: Cover,
    compute_or_copies: Cover,
    of_spans: Vec<Parts>,
    /// The totals for each recurring call. Times are added up over the typical steps only, and launches over all
    /// studied ones.
    of_series: Vec<Parts>,
    /// The exposed time in the typical steps, by recurring call and by the number of the layer.
    exposed_of_layers: BTreeMap<(usize, Option<LayerNumber>), u64>,
}

impl<'a> TimeAccount<'a> {
    /// Divides the time intervals `spans` into compute, copies and idle time, as if there were no communication.
    /// [`TimeAccount::sweep`] then takes the communication out of the copies and the idle time. `fused` is when
    /// communicating kernels computed.
    fn new(
        spans: &'a [Range<i64>],
        stretch: &Stretch,
        series: &[&[&Sample]],
        activity: &Activity,
        fused: &[Range<i64>],
    ) -> TimeAccount<'a> {
        let traced = || activity.kernels.iter().map(|kernel| kernel.during.clone());
        let traced_compute = Cover::of(traced());
        let hiding = Vec::from_iter(series.iter().flat_map(|launches| hidden::estimate(launches, &traced_compute)));
        let kernels = || traced().chain(hiding.iter().chain(fused).cloned());
        let compute = Cover::of(kernels());
        let compute_or_copies = Cover::of(kernels().chain(activity.copies.clone()));
        let marked = |places: &[usize]| {
            let mut marks = vec![false; spans.len()];
            places.iter().for_each(|at| marks[*at] = true);
            marks
        };
        let host = Cover::of(activity.host_busy.iter().cloned());
        let parts = |span: &Range<i64>| {
            let compute_ns = compute.within(span);
            let busy_ns = compute_or_copies.within(span);
            let idle_ns = span.end.abs_diff(span.start) - busy_ns;
            Parts {
                compute_ns,
                copies_ns: busy_ns - compute_ns,
                idle_ns,
                host_ns: host.within(span),
                ..Parts::default()
            }
        };
        TimeAccount {
            spans,
            is_typical: marked(&stretch.typical),
            is_studied: marked(&stretch.studied),
            of_spans: spans.iter().map(parts).collect(),
            of_series: vec![Parts::default(); series.len()],
            exposed_of_layers: BTreeMap::new(),
            compute,
            compute_or_copies,
        }
    }

    /// Counts each launch in the span of steps in which it ends. Returns the launches that may overlap a span, cut into
    /// intervals of waiting and of transfer.
    fn count_launches(&mut self, timed: &Timed, series: &[&[&Sample]], joins: &Joins, noise: Noise) -> Vec<Segment> {
        let all_spans = self.spans[0].start..self.spans[self.spans.len() - 1].end;
        let sends = AwaitedSends::of(timed, joins, all_spans.start);
        let mut segments = Vec::new();
        for (number, sample) in series.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |it| (at, it))) {
            let kind = timed.kind_of(sample);
            let end = sample.end();
            if end <= all_spans.start || sample.start >= all_spans.end || kind.graph {
                continue;
            }
            let waiting = joins.waiting(kind, sample);
            // A kernel first waits for its peers, and transfers from this moment on.
            let peers_came = sample.start.saturating_add_unsigned(waiting.map_or(0, |waiting| waiting.own_ns));
            // A send or receive that waits for its peer may have been posted early, and need not block its rank. If the
            // rank began another send during that wait, and a peer was waiting for that one, then the rank counts as
            // blocked only from the start of the last such send.
            let held_from =
                if kind.call.op.is_point_to_point() { sends.last_within(sample.start..peers_came) } else { None };
            let held_from = held_from.unwrap_or(sample.start);
            // A polled time can be off by one interval at each of its ends.
            let error_ns = if kind.polled { 2.0 * times::POLL_INTERVAL.as_nanos() as f64 } else { 0.0 };
            let held = if peers_came.saturating_sub(held_from) as f64 <= noise.floor_ns() + error_ns {
                KernelState::WaitingBriefly
            } else if kind.call.op.is_point_to_point() {
                KernelState::WaitingForAStage
            } else {
                KernelState::Waiting
            };
            // Another provider's kernel that only puts data or a signal waits for nobody.
            let is_split =
                waiting.is_some() || (!kind.call.is_nccl() && matches!(kind.call.op, Op::PutSignal | Op::Signal));
            let states = [
                (sample.start..held_from, KernelState::PostedAhead),
                (held_from..peers_came, held),
                (peers_came..end, if is_split { KernelState::Transferring } else { KernelState::Unknown }),
            ];
            let lasting = states.into_iter().filter(|(during, _)| !during.is_empty());
            segments.extend(lasting.map(|(during, state)| Segment {
                during,
                series: Some(number),
                layer: sample.layer,
                state,
            }));

            let at = self.spans.partition_point(|span| span.end < end);
            if self.spans.get(at).is_some_and(|span| span.start < end) {
                // Record how long other ranks waited for this rank's kernel launch, for finding stragglers.
                let caused_ns = waiting.map_or(0, |waiting| waiting.caused_ns);
                self.of_spans[at] += Parts { launches: 1, caused_ns, ..Parts::default() };
                self.of_series[number].launches += u64::from(self.is_studied[at]);
            }
        }
        segments
    }

    /// Goes through time from one start or end of `segments` to the next, and adds each interval in which some NCCL
    /// kernel runs to the totals.
    fn sweep(&mut self, segments: &[Segment]) {
        let lasting = segments.iter().enumerate().filter(|(_, segment)| !segment.during.is_empty());
        let mut edges = Vec::from_iter(lasting.flat_map(|(at, it)| [(it.during.start, at), (it.during.end, at)]));
        edges.sort_unstable();
        let mut under_way = Vec::<&Segment>::new();
        for pair in edges.windows(2) {
            let &[(from, changed), (to, _)] = pair else { continue };
            // `edges` has the start and the end of each interval in `segments`, in order of time. So an interval that
            // is already in `under_way` ends here, and any other begins here.
            match under_way.iter().position(|segment| std::ptr::eq(*segment, &segments[changed])) {
                Some(at) => _ = under_way.swap_remove(at),
                None => under_way.push(&segments[changed]),
            }
            if under_way.is_empty() || from == to {
                continue;
            }
            let first = self.spans.partition_point(|span| span.end <= from);
            for (at, span) in self.spans.iter().enumerate().skip(first).take_while(|(_, span)| span.start < to) {
                self.book_communication(at, from.max(span.start)..to.min(span.end), &under_way);
            }
        }
    }

    /// Adds the interval `during` to the communication time of the steps with index `span`. The same NCCL kernels are
    /// `under_way` throughout it, and their recurring calls share the time evenly.
    fn book_communication(&mut self, span: usize, during: Range<i64>, under_way: &[&Segment]) {
        // Communication is hidden while a compute kernel runs, and exposed otherwise.
        let hidden_ns = self.compute.within(&during);
        let exposed_ns = during.end.abs_diff(during.start) - hidden_ns;
        let exposed_if = |holds: bool| if holds { exposed_ns } else { 0 };
        let states = || under_way.iter().map(|segment| segment.state);
        let is_waiting = states().all(KernelState::is_waiting);
        let has = |state: KernelState| is_waiting && states().any(|own| own == state);
        let parts = Parts {
            exposed_ns,
            hidden_ns,
            // Communication that compute does not hide counts as waiting only if all running NCCL kernels wait. It is
            // `unsplit_ns` if the state of one of them is not known, and `posted_ns` if all are sends or receives that
            // were posted before they were needed.
            exposed_wait_ns: exposed_if(is_waiting),
            stage_wait_ns: exposed_if(has(KernelState::WaitingForAStage) && !has(KernelState::Waiting)),
            brief_wait_ns: exposed_if(
                has(KernelState::WaitingBriefly) && !has(KernelState::Waiting) && !has(KernelState::WaitingForAStage),
            ),
            unsplit_ns: exposed_if(states().any(|state| state == KernelState::Unknown)),
            posted_ns: exposed_if(states().all(|state| state == KernelState::PostedAhead)),
            ..Parts::default()
        };
        // Until now, the time in which NCCL ran without compute was counted as copies or as idle time, and it must be
        // subtracted from those. This is the part of it in which a copy ran, and the rest was counted as idle.
        let beside_copies_ns = self.compute_or_copies.within(&during) - hidden_ns;
        self.of_spans[span] += parts;
        self.of_spans[span].copies_ns -= beside_copies_ns;
        self.of_spans[span].idle_ns -= exposed_ns - beside_copies_ns;
        // Also add this communication time to the totals of the NCCL calls that are running, in equal shares. Those
        // totals cover only the training steps whose length is nearest to the median.
        if self.is_typical[span] {
            let share = parts.divided_by(under_way.len() as u64);
            for (series, layer) in under_way.iter().filter_map(|segment| Some((segment.series?, segment.layer))) {
                self.of_series[series] += share;
                let of_layer = self.exposed_of_layers.entry((series, layer)).or_default();
                *of_layer = of_layer.saturating_add(share.exposed_ns);
            }
        }
    }
}
