//! Divides one rank's steps into compute, exposed communication, exposed copies and idle time, which add up.
//!
//! Each moment counts for the first of those that is under way in it. A launch waits for its peers first, and then transfers.

use std::ops::{AddAssign, Range};

use rangeshim_protocol::times::Sample;
use serde::Serialize;

use super::cover::Cover;
use super::joins::Joins;
use super::kernels::{self, KernelTimes};
use super::overview::Steps;
use super::sends::AwaitedSends;
use super::timed::Timed;
use super::traced::Activity;

/// How many slices of one step its picture has.
pub const SLICES: usize = 480;

/// The field names are keys of `--format json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Parts {
    pub compute_ns: u64,
    pub exposed_ns: u64,
    /// The part of that in which all of NCCL's kernels were only waiting for peers.
    pub exposed_wait_ns: u64,
    /// Communication beside compute.
    pub hidden_ns: u64,
    pub copies_ns: u64,
    pub idle_ns: u64,
    /// The part of the exposed time of which it is not known how much is waiting.
    #[serde(skip)]
    pub unsplit_ns: u64,
    /// The part of the waiting that did not hold the rank up: only sends and receives were under way that it had posted ahead.
    #[serde(skip)]
    pub posted_ns: u64,
    /// How long other ranks waited for this one, added up over its launches.
    #[serde(skip)]
    pub caused_ns: u64,
    /// How long its threads were busy launching work.
    #[serde(skip)]
    pub host_ns: u64,
    #[serde(skip)]
    pub launches: u64,
}

impl Parts {
    fn fields(&mut self) -> [&mut u64; 11] {
        let Parts { compute_ns, exposed_ns, exposed_wait_ns, hidden_ns, copies_ns, idle_ns, .. } = self;
        let (unsplit, caused) = (&mut self.unsplit_ns, &mut self.caused_ns);
        [
            compute_ns,
            exposed_ns,
            exposed_wait_ns,
            hidden_ns,
            copies_ns,
            idle_ns,
            unsplit,
            caused,
            &mut self.posted_ns,
            &mut self.host_ns,
            &mut self.launches,
        ]
    }

    pub fn over(mut self, count: u64) -> Parts {
        self.fields().into_iter().for_each(|field| *field /= count.max(1));
        self
    }

    pub fn mean(all: impl ExactSizeIterator<Item = Parts>) -> Parts {
        let (count, mut sum) = (all.len() as u64, Parts::default());
        all.for_each(|parts| sum += parts);
        sum.over(count)
    }

    /// The time in which its GPU was not just communicating.
    pub fn apart_ns(&self) -> u64 {
        self.compute_ns.saturating_add(self.copies_ns).saturating_add(self.idle_ns)
    }
}

impl AddAssign for Parts {
    fn add_assign(&mut self, mut other: Parts) {
        for (own, other) in self.fields().into_iter().zip(other.fields()) {
            *own = own.saturating_add(*other);
        }
    }
}

/// How much of a slice of a step went to each thing, from 0 to 255.
#[derive(Clone, Copy, Default)]
pub struct Slice {
    pub compute: u8,
    pub copies: u8,
    pub waiting: u8,
    pub transfer: u8,
}

/// What one rank did in the steps.
#[derive(Default)]
pub struct RankSteps {
    pub rank: u32,
    /// For one step of each span, and of the typical ones.
    pub spans: Vec<Parts>,
    pub typical: Parts,
    pub kernels: KernelTimes,
    /// Of the most typical step.
    pub picture: Vec<Slice>,
}

/// A stretch of one launch in which it either waits or transfers.
struct Stretch {
    during: Range<i64>,
    series: Option<usize>,
    /// `None` where that is not known.
    waits: Option<bool>,
    /// Whether it is of a send or a receive beside which the rank has later begun a send that a peer was waiting for.
    is_posted: bool,
}

/// Also returns, for each of the rank's `series`, its share of a typical step's communication.
///
/// `zero` is where the rank's times begin on the axis of the steps. With no `activity`, whatever is not communication is idle.
pub fn measure(
    (timed, activity): (&Timed, Option<&Activity>),
    series: &[&[&Sample]],
    joins: &Joins,
    (steps, zero): (&Steps, i64),
) -> (RankSteps, Vec<Parts>) {
    let shifted = |range: &Range<i64>| range.start.saturating_sub(zero)..range.end.saturating_sub(zero);
    let spans: Vec<_> = steps.spans.iter().map(|span| shifted(&span.during)).collect();
    let (none, all_steps) = (Activity::default(), steps.spans.iter().map(|span| span.steps).sum::<u64>());
    let mut tally = Tally::new(&spans, &steps.typical, series.len(), activity.unwrap_or(&none));
    let mut stretches = tally.count_launches(timed, series, joins);
    let others = activity.iter().flat_map(|activity| &activity.other_nccl);
    stretches.extend(others.map(|during| Stretch {
        during: during.clone(),
        series: None,
        waits: None,
        is_posted: false,
    }));
    tally.sweep(&stretches);

    let each: Vec<_> = tally.of_spans.iter().zip(&steps.spans).map(|(parts, span)| parts.over(span.steps)).collect();
    let typical = Parts::mean(steps.typical.iter().map(|at| each[*at]));
    let mut own = RankSteps { rank: timed.header.rank, spans: each, typical, ..RankSteps::default() };
    if let Some(activity) = activity {
        let nccl = Cover::of(stretches.iter().map(|it| it.during.clone()));
        own.kernels = kernels::times(&activity.kernels, &nccl, &spans, all_steps);
        let (first, span) = (&spans[steps.typical[0]], &steps.spans[steps.typical[0]]);
        own.picture = picture((first.start, span.step_ns()), &tally.compute, activity, &stretches);
    }
    let typical_steps = steps.typical.iter().map(|at| steps.spans[*at].steps).sum();
    // Launches are counted over all steps, since one that ends with a step may fall on either side of it.
    let share =
        |parts: Parts| Parts { launches: (parts.launches + all_steps / 2) / all_steps, ..parts.over(typical_steps) };
    (own, tally.of_series.into_iter().map(share).collect())
}

struct Tally<'a> {
    spans: &'a [Range<i64>],
    is_typical: Vec<bool>,
    compute: Cover,
    compute_or_copies: Cover,
    of_spans: Vec<Parts>,
    of_series: Vec<Parts>,
}

impl<'a> Tally<'a> {
    /// As if there were no communication.
    fn new(spans: &'a [Range<i64>], typical: &[usize], series: usize, activity: &Activity) -> Tally<'a> {
        let kernels = || activity.kernels.iter().map(|kernel| kernel.during.clone());
        let (compute, compute_or_copies) = (Cover::of(kernels()), Cover::of(kernels().chain(activity.copies.clone())));
        let host = Cover::of(activity.host_busy.iter().cloned());
        let parts = |span: &Range<i64>| {
            let (compute_ns, busy_ns) = (compute.within(span), compute_or_copies.within(span));
            let (copies_ns, idle_ns) = (busy_ns - compute_ns, span.end.abs_diff(span.start) - busy_ns);
            Parts { compute_ns, copies_ns, idle_ns, host_ns: host.within(span), ..Parts::default() }
        };
        let (of_spans, is_typical) =
            (spans.iter().map(parts).collect(), (0..spans.len()).map(|at| typical.contains(&at)).collect());
        Tally { spans, is_typical, compute, compute_or_copies, of_spans, of_series: vec![Parts::default(); series] }
    }

    /// Counts each launch in the span in which it ends, and returns the stretches of those that may touch a span.
    fn count_launches(&mut self, timed: &Timed, series: &[&[&Sample]], joins: &Joins) -> Vec<Stretch> {
        let (from, to, mut stretches) = (self.spans[0].start, self.spans[self.spans.len() - 1].end, Vec::new());
        let sends = AwaitedSends::of(timed, joins, from);
        for (number, sample) in series.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |it| (at, it))) {
            let (kind, start, end) = (timed.kind_of(sample), sample.start, sample.end());
            if end <= from || start >= to || kind.graph {
                continue;
            }
            let waiting = joins.waiting(kind, sample);
            let middle = start.saturating_add_unsigned(waiting.map_or(0, |it| it.own_ns));
            let stretch = |during, waits, is_posted| Stretch { during, series: Some(number), waits, is_posted };
            let held_from = kind.call.op.is_point_to_point().then(|| sends.last_within(start..middle)).flatten();
            stretches.extend(held_from.map(|from| stretch(start..from, Some(true), true)));
            stretches.push(stretch(held_from.unwrap_or(start)..middle, Some(true), false));
            stretches.push(stretch(middle..end, waiting.map(|_| false), false));
            let at = self.spans.partition_point(|span| span.end < end);
            if self.spans.get(at).is_some_and(|span| span.start < end) {
                self.of_spans[at] +=
                    Parts { launches: 1, caused_ns: waiting.map_or(0, |it| it.caused_ns), ..Parts::default() };
                self.of_series[number].launches += 1;
            }
        }
        stretches
    }

    /// Goes through the times in which the same stretches are under way.
    fn sweep(&mut self, stretches: &[Stretch]) {
        let lasting = stretches.iter().enumerate().filter(|(_, it)| !it.during.is_empty());
        let mut edges: Vec<_> = lasting.flat_map(|(at, it)| [(it.during.start, at), (it.during.end, at)]).collect();
        edges.sort_unstable();
        let mut active = Vec::<&Stretch>::new();
        for pair in edges.windows(2) {
            let ((from, changed), (to, _)) = (pair[0], pair[1]);
            match active.iter().position(|it| std::ptr::eq(*it, &stretches[changed])) {
                Some(at) => _ = active.swap_remove(at),
                None => active.push(&stretches[changed]),
            }
            let first = self.spans.partition_point(|span| span.end <= from);
            for (at, span) in self.spans.iter().enumerate().skip(first).take_while(|(_, span)| span.start < to) {
                if !active.is_empty() && from < to {
                    self.communicate(at, from.max(span.start)..to.min(span.end), &active);
                }
            }
        }
    }

    /// Series that are under way together share the time evenly.
    fn communicate(&mut self, span: usize, during: Range<i64>, active: &[&Stretch]) {
        let (hidden_ns, busy_ns) = (self.compute.within(&during), self.compute_or_copies.within(&during));
        let exposed_ns = during.end.abs_diff(during.start) - hidden_ns;
        let exposed_if = |holds: bool| if holds { exposed_ns } else { 0 };
        let exposed_wait_ns = exposed_if(active.iter().all(|it| it.waits == Some(true)));
        let unsplit_ns = exposed_if(active.iter().any(|it| it.waits.is_none()));
        let posted_ns = exposed_if(active.iter().all(|it| it.is_posted));
        let parts = Parts { exposed_ns, exposed_wait_ns, hidden_ns, unsplit_ns, posted_ns, ..Parts::default() };
        self.of_spans[span] += parts;
        self.of_spans[span].copies_ns -= busy_ns - hidden_ns;
        self.of_spans[span].idle_ns -= exposed_ns - (busy_ns - hidden_ns);
        for series in active.iter().filter_map(|it| it.series).filter(|_| self.is_typical[span]) {
            self.of_series[series] += parts.over(active.len() as u64);
        }
    }
}

fn picture((start, length): (i64, u64), compute: &Cover, activity: &Activity, stretches: &[Stretch]) -> Vec<Slice> {
    let cover = |waits: bool| {
        Cover::of(stretches.iter().filter(|it| (it.waits == Some(true)) == waits).map(|it| it.during.clone()))
    };
    let (copies, waiting, transfer) = (Cover::of(activity.copies.iter().cloned()), cover(true), cover(false));
    let edge = |at: usize| start.saturating_add((u128::from(length) * at as u128 / SLICES as u128) as i64);
    let slice = |at: usize| {
        let during = edge(at)..edge(at + 1);
        let share = |cover: &Cover| {
            (255.0 * cover.within(&during) as f64 / during.end.abs_diff(during.start) as f64).ceil() as u8
        };
        Slice { compute: share(compute), copies: share(&copies), waiting: share(&waiting), transfer: share(&transfer) }
    };
    (0..SLICES).map(slice).collect()
}
