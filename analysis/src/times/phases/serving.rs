//! The steps of an inference server, and the time in which it has no requests.
//!
//! A job *serves* if its time goes to [passes](super::passes) through one model that differ in size, and that often
//! keep one size for a while, as decoding does. A step runs from the end of one pass to the end of the next, less any
//! time without requests:
//!
//! ```text
//! |prompts|graph A|graph A|graph B|graph B|      idle      |prompts|graph B|graph B|
//! ```

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::ops::Range;

use rangeshim_protocol::{Op, Site};

use super::captures;
use super::gaps::{self, Gap, GapState};
use super::passes::{self, Launch, Pass, calls_in, size_of};
use crate::thresholds::*;
use crate::times::timed::Timed;

/// At most this many of a rank's long launches are kept, which bounds the memory for a long watch of many ranks.
const MOST_LONG_LAUNCHES: usize = 1024;

/// How a server launches the steps of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Launching {
    /// It replays the graph with this [number](rangeshim_protocol::times::Extra::graph).
    Graph(u32),
    /// It launches them eagerly or in pieces, as it does with prompts.
    Prompts,
    /// It captures a graph, after any warm-up that this needs.
    Capture,
}

#[derive(Clone, Debug)]
pub struct StepKind {
    pub launching: Launching,
    /// How many launches and calls the first such step makes, and the op and the size of its last launch.
    pub launches: usize,
    pub calls: usize,
    pub marker: (Op, u64),
    /// The total size of the calls in the graph that these steps replay. It is `None` without a graph, or if a size is
    /// unknown.
    pub size: Option<u64>,
    /// The line at which the first call of these steps' graph was captured.
    pub site: Option<Site>,
}

#[derive(Clone, Debug)]
pub struct ServedStep {
    /// From the end of the step before to the end of this one.
    pub since_previous: Range<i64>,
    /// How long the server had no requests at the beginning of `since_previous`.
    idle_ns: u64,
    /// An index into [`Serving::kinds`].
    pub kind: usize,
    /// When the step's first launch began, and the id of its communicator.
    launched_at: i64,
    comm_id: u64,
    begins_with_a_stall: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Serving {
    /// The server's steps, in order of time. There is at least one.
    pub steps: Vec<ServedStep>,
    pub kinds: Vec<StepKind>,
    /// The index of each kind, by how it is launched, and by the calls, kernels and size of its graph. A job may give
    /// an executable graph new contents, so its number alone does not identify it.
    known_kinds: BTreeMap<(Launching, u32, u32, Option<u64>), usize>,
}

/// A long time in which a rank had work with the communicator `comm_id`, while another rank may have seemed to have
/// none.
pub struct Occupied {
    pub during: Range<i64>,
    pub comm_id: u64,
}

impl ServedStep {
    pub fn during(&self) -> Range<i64> {
        self.since_previous.start.saturating_add_unsigned(self.idle_ns)..self.since_previous.end
    }
}

impl Serving {
    /// The steps of `timed` after its start-up, if it is a server's rank.
    pub fn of(timed: &Timed) -> Option<Serving> {
        if !timed.replays_graphs() {
            return None;
        }
        let launches = passes::launches(timed, captures::end_of_start_up(timed).unwrap_or(i64::MIN));
        let passes = passes::cut(&launches);
        if !are_of_a_server(&passes, &launches) {
            return None;
        }
        let gaps = gaps::before(&passes, &launches, timed);
        if has_other_work(&passes, &launches, &gaps) {
            return None;
        }
        let mut serving = Serving::default();
        for (number, (pass, gap)) in passes.iter().zip(&gaps).enumerate() {
            let own = &launches[pass.launches.clone()];
            let graph = pass.graph.map(|at| launches[at]);
            let is_a_warm_up = gaps.get(number + 1).is_some_and(|next| next.captured_until.is_some());
            let launching = match graph.and_then(|it| it.sample.graph()) {
                Some(number) => Launching::Graph(number),
                None if is_a_warm_up => Launching::Capture,
                None => Launching::Prompts,
            };
            if let Some(end) = gap.captured_until {
                serving.add_capture(own, end);
            }
            let kind = serving.kind_of(launching, own, graph);
            serving.add_pass(kind, own, gap);
        }
        serving.fit_to_the_trace(timed);
        (!serving.is_training_in_buckets()).then_some(serving)
    }

    /// Whether the steps look like those of training with a graph for each bucket of sequence lengths: all are graphs,
    /// and they come in a random order. A server runs its prompts without a whole graph, or keeps each size for a
    /// while, or makes most steps with its smallest graph.
    fn is_training_in_buckets(&self) -> bool {
        let kinds = || self.steps.iter().map(|step| &self.kinds[step.kind]);
        if kinds().any(|kind| kind.launching == Launching::Prompts) {
            return false;
        }
        // A graph is known by its size, since a server may take turns with two of one size. Its number stands in for
        // that.
        let graphs = kinds().filter(|kind| kind.launching != Launching::Capture);
        let graphs = Vec::from_iter(graphs.map(|kind| kind.size.ok_or(kind.launching)));
        let mut shares = BTreeMap::<_, f64>::new();
        graphs.iter().for_each(|graph| *shares.entry(graph).or_default() += 1.0 / graphs.len() as f64);
        let changes = graphs.windows(2).filter(|pair| pair[0] != pair[1]).count() as f64;
        let changes_by_chance = graphs.len() as f64 * (1.0 - shares.values().map(|share| share * share).sum::<f64>());
        let decoding_share = match shares.first_key_value() {
            Some((Ok(_smallest), share)) => *share,
            _ => shares.values().copied().fold(0.0, f64::max),
        };
        changes > LEAST_RANDOM_CHANGES * changes_by_chance && decoding_share < LEAST_DECODING_SHARE
    }

    /// Moves the ends of the traced steps onto the trace's clock. That of the CUDA events differs from it by enough to
    /// put a step's last calls into the next. No launch's calls end after its event, so the closest of them shows by
    /// how much.
    fn fit_to_the_trace(&mut self, timed: &Timed) {
        let traced = timed.samples.iter().filter(|sample| sample.launch().is_some()).chain(&timed.split_replays);
        let traced_ends = BTreeMap::from_iter(traced.map(|sample| ((sample.kind, sample.sequence), sample.end())));
        let both_ends =
            timed.in_windows.iter().filter_map(|it| Some((it.end(), *traced_ends.get(&(it.kind, it.sequence))?)));
        let both_ends = BTreeMap::from_iter(both_ends);
        let Some(lead) = both_ends.iter().map(|(by_event, traced)| traced.saturating_sub(*by_event)).max() else {
            return;
        };
        let fitted = |time: i64| match both_ends.contains_key(&time) {
            true => time.saturating_add(lead.clamp(-GPU_CLOCK_ERROR_NS, GPU_CLOCK_ERROR_NS)),
            false => time,
        };
        for step in &mut self.steps {
            step.since_previous = fitted(step.since_previous.start)..fitted(step.since_previous.end);
        }
    }

    /// The index of the kind of a step that makes `launches`, and is known by the replay `graph`.
    fn kind_of(&mut self, launching: Launching, launches: &[Launch], graph: Option<Launch>) -> usize {
        let (calls, kernels, size) =
            graph.map_or((0, 0, None), |it| (it.kind.calls, it.kind.graph_kernels, it.sample.size));
        *self.known_kinds.entry((launching, calls, kernels, size)).or_insert_with(|| {
            let last = launches[launches.len() - 1];
            let replays = Vec::from_iter(launches.iter().copied().filter(|launch| launch.kind.graph));
            self.kinds.push(StepKind {
                launching,
                launches: launches.len(),
                calls: calls_in(launches),
                marker: (last.kind.call.op, last.sample.size.unwrap_or(0)),
                size: graph.and(size_of(&replays)),
                site: graph.and_then(|it| it.kind.site.clone()),
            });
            self.kinds.len() - 1
        })
    }

    fn add_pass(&mut self, kind: usize, launches: &[Launch], gap: &Gap) {
        let start = self.steps.last().map_or(gap.during.start, |step| step.since_previous.end);
        let idle_until = if gap.state == GapState::WithoutRequests {
            gap.during.end.saturating_sub(gap.preparing_ns)
        } else {
            start
        };
        self.steps.push(ServedStep {
            since_previous: start..launches[launches.len() - 1].sample.end().max(start),
            idle_ns: idle_until.saturating_sub(start).max(0) as u64,
            kind,
            launched_at: gap.during.end,
            comm_id: launches[0].kind.comm_id,
            begins_with_a_stall: gap.state == GapState::Stalled,
        });
    }

    /// Adds a capture that lasts from the latest step until `end`, of a pass like the one that makes `launches`. It is
    /// one step with its warm-up.
    fn add_capture(&mut self, launches: &[Launch], end: i64) {
        let kind = self.kind_of(Launching::Capture, launches, None);
        let Some(latest) = self.steps.last_mut() else { return };
        let start = latest.since_previous.end;
        if latest.kind == kind {
            latest.since_previous.end = end.max(start);
        } else {
            let capture = ServedStep {
                since_previous: start..end.max(start),
                idle_ns: 0,
                kind,
                launched_at: start,
                begins_with_a_stall: false,
                ..*latest
            };
            self.steps.push(capture);
        }
    }

    /// Ends each time without requests where a peer is `occupied` with the next step. One of the two was late from then
    /// on.
    pub fn end_idle_times_at(&mut self, occupied: impl Iterator<Item = Occupied>) {
        for Occupied { during, comm_id } in occupied {
            let next = self.steps.partition_point(|step| step.launched_at <= during.start);
            let Some(step) = self.steps.get_mut(next) else { continue };
            if step.launched_at <= during.end && step.comm_id == comm_id {
                let peers_gap_ns = during.start.saturating_sub(step.since_previous.start);
                step.idle_ns = if peers_gap_ns < SHORTEST_IDLE_NS { 0 } else { step.idle_ns.min(peers_gap_ns as u64) };
            }
        }
    }

    pub fn during(&self) -> Range<i64> {
        self.steps[0].during().start..self.steps[self.steps.len() - 1].since_previous.end
    }
}

/// When the rank `timed` was stalled, or in a launch so long that it may have waited there. Empty unless it is a
/// server's.
pub fn occupied(timed: &Timed) -> Vec<Occupied> {
    let Some(serving) = Serving::of(timed) else { return Vec::new() };
    let mut long = passes::launches(timed, i64::MIN);
    long.retain(|launch| launch.sample.time >= SHORTEST_IDLE_NS as u64 / 2);
    long.sort_by_key(|launch| Reverse(launch.sample.time));
    let in_a_launch = |it: &Launch| Occupied { during: it.sample.start..it.sample.end(), comm_id: it.kind.comm_id };
    let stalled = serving.steps.into_iter().filter(|step| step.begins_with_a_stall);
    let stalled = stalled.map(|step| Occupied { during: step.since_previous, comm_id: step.comm_id });
    long.iter().take(MOST_LONG_LAUNCHES).map(in_a_launch).chain(stalled).collect()
}

/// Whether `passes` are those of a server. A training job's graphs keep one size, or differ in their calls, or take
/// turns, as those of the forward and the backward pass do.
fn are_of_a_server(passes: &[Pass], launches: &[Launch]) -> bool {
    let calls_of = |pass: &Pass| calls_in(&launches[pass.launches.clone()]);
    let graph_of = |pass: &Pass| pass.graph.map(|at| launches[at].sample.graph());
    let replays = || passes.iter().filter(|pass| pass.graph.is_some());
    let Some(smallest) = replays().min_by_key(|pass| pass.size.unwrap_or(u64::MAX)) else { return false };
    let is_of_a_larger_batch = |(at, pass): (usize, &Pass)| {
        let slack = if pass.graph.is_some() { 0 } else { calls_of(smallest) / GAP_SLACK_PART };
        let is_larger = match pass.size.zip(smallest.size) {
            Some((size, least)) => size as f64 >= LEAST_BATCH_RATIO * least as f64,
            // Without sizes, any change is a sign of another size, unless two graphs are only used in turn.
            None => {
                pass.graph.is_none() || (at >= 2 && passes[at - 2..at].iter().all(|it| graph_of(it) != graph_of(pass)))
            }
        };
        is_larger && calls_of(pass).abs_diff(calls_of(smallest)) <= slack
    };
    let keeps_its_size = |pair: &&[Pass]| pair[1].compare_graph_with(&pair[0], launches) == Some(Ordering::Equal);
    let repeats = passes.windows(2).filter(keeps_its_size).count();
    calls_of(smallest) > 1
        && repeats as f64 >= LEAST_REPEATED_SHARE * replays().count() as f64
        && passes.iter().enumerate().any(is_of_a_larger_batch)
}

/// Whether much of the time goes to communication outside the `passes` and to the work around it, as in a job that also
/// trains.
fn has_other_work(passes: &[Pass], launches: &[Launch], gaps: &[Gap]) -> bool {
    let end_of = |at: usize| launches[at].sample.end();
    let end = end_of(launches.len() - 1);
    let busy = gaps.iter().filter(|gap| gap.has_other_launches && gap.state == GapState::Working);
    let between_ns: f64 = busy.map(|gap| gap.during.end.abs_diff(gap.during.start) as f64).sum();
    // The record of a running server may end within a pass, which can follow a long time without requests.
    let after = &launches[passes[passes.len() - 1].launches.end..];
    let after_ns = after.first().map_or(0, |first| end.abs_diff(first.sample.start)) as f64;
    between_ns + after_ns > MOST_OTHER_WORK_SHARE * end.abs_diff(launches[0].sample.start) as f64
}
