//! The result of `rangeshim list`: a row for each series (a recurring call), and one for each distinct training step.

use std::cmp::Ordering;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use rangeshim_protocol::KernelName;
use rangeshim_protocol::{Call, Selector};
use rangeshim_timeline::Timeline;
use rangeshim_timeline::history::{History, Stretch};
use rangeshim_timeline::series::{Series, SizeClass};

use super::facts::{CallFacts, SizeRange};
use super::key::{LaunchShape, SeriesKey};
use super::selectors;
use crate::job::{Job, Rank, RankId};
use crate::steps;

pub struct Listing {
    /// A row for each recurring call. Those in the training step come first, the most bytes per step first.
    pub series: Vec<ListedSeries>,
    pub steps: Vec<ListedStep>,
    /// The names of the kernels that the ranks have recorded, if the user asked for kernels.
    pub kernels: Option<BTreeSet<String>>,
    /// Whether the `skip=` of every selector was counted from its rank's first call. It is not if the earliest calls
    /// are gone.
    pub is_exact: bool,
}

/// One recurring call, merged over the ranks of one launch of the job that make it alike.
pub struct ListedSeries {
    pub key: SeriesKey,
    /// The call that `selector` picks.
    pub call: Call,
    pub sizes: SizeRange,
    /// What else is known of the calls. The communicator in it is that of the first of `ranks`.
    pub facts: CallFacts,
    /// How often the first of `ranks` has made this call, among the calls that were read.
    pub calls: u64,
    /// How often the call is made in one training step: 0 if only outside the step, and `None` if no step was found.
    pub per_step: Option<u64>,
    /// This row's share of the bytes that the first of `ranks` moved from the end of warm-up to the end of its last
    /// step, in the steps or between them. If no step was found, it is the share of all bytes.
    pub share: f64,
    pub ranks: Vec<RankId>,
    pub selector: Selector,
    /// Whether this is an all-to-all that leaves out empty transfers. Each rank then makes its own number of sends and
    /// receives, so the `skip=` of `selector` is that of the first of `ranks`.
    pub is_routed: bool,
    /// The bytes that this row's calls move in one training step, or that one call moves if they are in no step.
    bytes: u64,
}

/// One whole training step, merged over the ranks of one launch of the job whose steps are alike.
pub struct ListedStep {
    /// How many calls come before the first step past warm-up.
    pub calls_before: u64,
    pub calls: u64,
    /// Whether those counts include the launches of kernels that are not NCCL's.
    pub reaches_beyond_nccl: bool,
    pub repeats: usize,
    /// The median time from one step's first call to the next's, on the first of `ranks`.
    pub time_ns: Option<u64>,
    pub ranks: Vec<RankId>,
    /// Whether this step may yet prove to be part of a longer one, as a micro-batch is.
    pub may_be_part: bool,
    /// Set if the step holds this many repeats of a shorter pattern, which were taken for micro-batches but might each
    /// be a step.
    pub doubtful_parts: Option<usize>,
    /// The share of the bytes from the first step to the last that was moved by calls that are not part of the
    /// repeating step.
    pub share_outside: f64,
}

impl Listing {
    /// Builds the two tables of `rangeshim list`: a row for each recurring call (`series`), and one for each training
    /// step found (`steps`). Ranks that agree share a row. `histories` holds the ranks of `job` to list, with their
    /// recorded calls, in the order of their ids.
    pub fn new(job: &Job, histories: &[(&Rank, &History)]) -> Listing {
        // For each rank, pick the run of consecutive calls that shows its training step best, and find the step in it.
        let stretches = steps::find(&Vec::from_iter(histories.iter().map(|(_, history)| *history)));
        let mut all_series = BTreeMap::<_, ListedSeries>::new();
        let mut all_steps = BTreeMap::<_, ListedStep>::new();
        for ((rank, _), stretch) in histories.iter().zip(&stretches) {
            // A selector's `skip=` and the number of calls before the first step are counted from the rank's first
            // call. They are exact only if the analysed calls reach back to it. If not, they are ignored when ranks are
            // merged into rows.
            let is_exact = stretch.is_from_start();
            for series in series_of(job, rank, stretch) {
                let selector = (is_exact && !series.is_routed).then(|| selector_terms(&series.selector));
                // Ranks share a row if one launcher numbered them, and they make the same call equally often in a step,
                // with the same selector.
                match all_series.entry((rank.id.world, series.key, series.per_step, selector)) {
                    Entry::Vacant(entry) => _ = entry.insert(series),
                    Entry::Occupied(known) => known.into_mut().merge(series),
                }
            }
            if let Some(step) = step_of(stretch) {
                let key = (rank.id.world, StepKey::of(&step, stretch));
                all_steps.entry(key).or_insert(step).ranks.push(rank.id);
            }
        }
        let mut series = Vec::from_iter(all_series.into_values());
        series.sort_by(ListedSeries::order);
        let mut steps = Vec::from_iter(all_steps.into_values());
        steps.sort_by_key(|step| step.ranks[0]);
        Listing { series, steps, kernels: None, is_exact: stretches.iter().all(Stretch::is_from_start) }
    }

    /// Adds the names of the kernels that the ranks of `job` have launched, except ranks that a restart has replaced.
    pub fn with_kernels(self, job: &Job) -> Listing {
        let names = job.current_ranks().flat_map(|rank| &rank.journal.kernel_names);
        // A kernel that `--comm-kernel` matches is recorded under its mangled name, and the others under their base
        // names.
        Listing { kernels: Some(names.map(|name| KernelName::new(name).base).collect()), ..self }
    }
}

/// What the steps of two ranks must have in common to share a row.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum StepKey {
    /// `before` is known only if the analysed calls reach back to the rank's first.
    Calls { in_step: u64, before: Option<u64> },
    /// The step has all-to-alls that leave out empty transfers, so its number of calls differs between ranks by chance.
    Routed { operations: usize },
}

impl StepKey {
    fn of(listed: &ListedStep, stretch: &Stretch) -> StepKey {
        let Timeline { operations, step, series } = &stretch.timeline;
        let is_routed = series.iter().flat_map(|series| &series.in_step).any(|at| operations[*at].is_routed);
        match step {
            Some(step) if is_routed => StepKey::Routed { operations: step.length() },
            _ => {
                StepKey::Calls { in_step: listed.calls, before: stretch.is_from_start().then_some(listed.calls_before) }
            }
        }
    }
}

/// The only terms in which the selectors for one recurring call can differ between ranks: `skip=`, and whether there is
/// a `comm=`.
fn selector_terms(selector: &Selector) -> (u64, bool) {
    (selector.skip, *selector == selector.clone().on_any_comm())
}

/// Describes the training step found in one rank's `calls`, for `rangeshim list`. `None` if none was found. The `ranks`
/// of the result are left for the caller to fill.
fn step_of(Stretch { calls, timeline }: &Stretch) -> Option<ListedStep> {
    let step = timeline.step.as_ref()?;
    let operations = &timeline.operations;
    // Find the first NCCL call of the first training step past warm-up. `number` is its position among all the rank's
    // calls, from 1. An index into `operations` would not do, since one operation may be several calls.
    let first_call = operations[step.warm()].number;
    let past_the_last_call = calls.last()?.number + 1;
    let next_step = operations.get(step.warm() + step.length()).map_or(past_the_last_call, |next| next.number);
    let with_shares = timeline.series.iter().zip(shares_of_bytes(timeline));
    Some(ListedStep {
        calls_before: first_call - 1,
        calls: next_step - first_call,
        reaches_beyond_nccl: calls.iter().any(|recent| !recent.call.is_nccl()),
        repeats: step.repeats(),
        time_ns: step.time_ns(operations),
        ranks: Vec::new(),
        may_be_part: step.may_be_part,
        doubtful_parts: step.doubtful_parts,
        share_outside: with_shares.filter(|(series, _)| series.in_step.is_empty()).map(|(_, share)| share).sum(),
    })
}

/// Returns each recurring call's share of the bytes that the rank moves from the end of warm-up to the end of its last
/// step, in the order of the timeline's series.
/// An evaluation or a checkpoint between two steps counts, and start-up and shutdown do not. With no step, all calls
/// count.
fn shares_of_bytes(Timeline { operations, step, series }: &Timeline) -> Vec<f64> {
    let counted = step.as_ref().map_or(0..operations.len(), |step| step.warm()..step.pattern.end());
    let bytes_of = |series: &Series| -> u128 {
        let members = series.members.iter().filter(|at| counted.contains(at));
        members.map(|at| u128::from(operations[*at].call.size.unwrap_or(0))).sum()
    };
    let bytes = Vec::from_iter(series.iter().map(bytes_of));
    let all_bytes = bytes.iter().sum::<u128>().max(1);
    bytes.iter().map(|own| *own as f64 / all_bytes as f64).collect()
}

/// A row for each recurring call of one rank. `stretch` holds the consecutive calls that were analysed.
fn series_of(job: &Job, rank: &Rank, stretch: &Stretch) -> Vec<ListedSeries> {
    let with_selectors = stretch.timeline.series.iter().zip(selectors::for_each_series(stretch));
    let mut all =
        Vec::from_iter(with_selectors.map(|(series, selector)| describe(job, rank, stretch, series, selector)));
    for (series, share) in all.iter_mut().zip(shares_of_bytes(&stretch.timeline)) {
        series.share = share;
    }
    // The analysed calls may be only part of the run. Add rows for the kinds of call that are not among them, from the
    // per-kind counts that the rank's journal keeps for the whole run.
    all.extend(series_known_from_tallies(job, rank, stretch));
    all
}

/// The row of `rangeshim list` for `series`, one recurring call of `rank`. `series.members` are its occurrences, and
/// `series.in_step` those within one training step, both as indices into the analysed operations of `stretch`. The
/// row's `share` is left for the caller to fill.
fn describe(job: &Job, rank: &Rank, stretch: &Stretch, series: &Series, selector: Selector) -> ListedSeries {
    let journal = &rank.journal;
    let operations = &stretch.timeline.operations;
    let own = || series.members.iter().map(|at| &operations[*at]);
    let calls = series.members.len() as u64;
    // How often this call is made in one training step. `None` if no step was found, and `Some(0)` if the call is no
    // part of the step.
    let per_step = stretch.timeline.step.is_some().then_some(series.in_step.len() as u64);
    let mean_size = own().map(|it| u128::from(it.call.size.unwrap_or(0))).sum::<u128>() / u128::from(calls);

    // The row of `rangeshim list` describes the same occurrence of the call that `selector` would profile, which is one
    // past warm-up if there is any.
    let example = &operations[selectors::example(series)];
    let mut listed = ListedSeries::new(job, rank, example.call, calls, selector);
    listed.is_routed = example.is_routed;
    listed.key.sizes = series.sizes;
    listed.sizes = SizeRange::of(own().filter_map(|it| it.call.size));
    listed.per_step = per_step;
    // Rows are sorted by `bytes`: what this call moves in one training step, or in one occurrence if it is in no step.
    listed.bytes = (mean_size as u64).saturating_mul(per_step.unwrap_or(1).max(1));
    // An evaluation may make the same call from another source line, so call sites are taken from the training step's
    // calls, if there are any.
    let typical = if series.in_step.is_empty() { &series.members } else { &series.in_step };
    let sites: BTreeSet<_> = typical.iter().filter_map(|at| operations[*at].site).collect();
    listed.facts.sites = sites.iter().filter_map(|site| journal.sites.get(site)).cloned().collect();
    // Where all layers make equal calls, the step may be just one layer's. So layers are taken from all steps after
    // warm-up.
    let warm = stretch.timeline.step.as_ref().filter(|_| !series.in_step.is_empty()).map_or(0, |step| step.warm());
    let layers: BTreeSet<_> =
        series.members.iter().filter(|at| **at >= warm).filter_map(|at| operations[*at].layer).collect();
    listed.facts.layers = layers.iter().filter_map(|layer| journal.layers.get(layer)).collect();
    listed.facts.set_choices(own().filter_map(|it| Some((it.call.size, journal.choices.get(&it.choice?)?))));
    listed
}

/// Rows for the kinds of call that a rank has made, but not among the analysed calls in `stretch`. The rank's journal
/// still has a count of each kind.
fn series_known_from_tallies(job: &Job, rank: &Rank, stretch: &Stretch) -> Vec<ListedSeries> {
    if rank.journal.logged_calls <= stretch.calls.len() as u64 {
        return Vec::new();
    }
    let kind = |call: &Call| (call.provider(), call.op, call.dtype, call.nranks, call.peer);
    let seen: HashSet<_> = stretch.calls.iter().map(|recent| kind(&recent.call)).collect();
    let unseen = rank.journal.tallies.iter().filter(|tally| !seen.contains(&kind(&tally.call)));
    unseen
        .map(|tally| {
            // The selector skips the first call, in which NCCL sets itself up, unless that is the only one.
            let selector = Selector::for_calls_like(&tally.call, u64::from(tally.calls > 1));
            // This kind of call is absent from the analysed calls. So it comes 0 times in a training step, or `None` if
            // no step was found.
            let per_step = stretch.timeline.step.is_some().then_some(0);
            ListedSeries { per_step, ..ListedSeries::new(job, rank, tally.call, tally.calls, selector) }
        })
        .collect()
}

impl ListedSeries {
    /// A row for `calls` calls like `call`, all of one size, with nothing known yet of their part in a step.
    fn new(job: &Job, rank: &Rank, call: Call, calls: u64, selector: Selector) -> ListedSeries {
        let group = job.group_of(rank, call.comm).cloned();
        // The calls of a kernel that is not NCCL's have the library's guess at their number of ranks.
        let call =
            Call { nranks: group.as_ref().filter(|_| !call.is_nccl()).map_or(call.nranks, |it| it.nranks), ..call };
        ListedSeries {
            key: SeriesKey::new(call, LaunchShape::ONE_OPERATION, SizeClass::Fixed(call.size)),
            call,
            sizes: SizeRange::of(call.size.into_iter()),
            facts: CallFacts { group, ..CallFacts::default() },
            calls,
            per_step: None,
            share: 0.0,
            ranks: vec![rank.id],
            selector,
            is_routed: false,
            bytes: call.size.unwrap_or(0),
        }
    }

    /// The order of the rows. The step's calls come first, by their bytes in a step. The others follow by their share,
    /// so that an evaluation's calls come before those of start-up, and then by their size.
    fn order(&self, other: &ListedSeries) -> Ordering {
        let is_outside = |series: &ListedSeries| series.per_step == Some(0);
        let by_share = if is_outside(self) { other.share.total_cmp(&self.share) } else { Ordering::Equal };
        let by_place = is_outside(self).cmp(&is_outside(other));
        by_place.then(by_share).then(other.bytes.cmp(&self.bytes)).then(self.call.cmp(&other.call))
    }

    /// Adds the row for the same recurring call on another rank.
    fn merge(&mut self, other: ListedSeries) {
        self.ranks.extend(other.ranks);
        self.sizes.widen(other.sizes);
        self.facts.merge(other.facts);
    }
}
