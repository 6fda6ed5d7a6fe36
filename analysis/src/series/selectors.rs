//! Makes all selectors that reports suggest: for a series (a recurring call), the selector that picks one of its
//! operations in another run of the job.
//!
//! A selector has the terms that all the series' calls share, and a `skip=` that leads past warm-up:
//!
//! ```text
//! calls      A B A' | A B A' | A B A'     three steps. A has a fixed size, and A' the same op with varying sizes
//!                              ^   ^
//! for A      op=allreduce,size=4KiB,skip=2
//! for A'     op=allreduce,skip=5          with no size it matches A too, so those are counted
//! ```

use std::collections::{HashMap, HashSet};

use rangeshim_protocol::{Call, Op, Selector};
use rangeshim_timeline::history::Stretch;
use rangeshim_timeline::operations::Operation;
use rangeshim_timeline::series::{Series, SizeClass};

use super::facts::SizeRange;
use super::key::SeriesKey;

/// NCCL and the framework set themselves up in this many steps, which a selector passes over.
const WARM_UP_STEPS: u64 = 2;

/// The operation that a selector is to pick.
#[derive(Clone, Copy)]
struct Pick<'a> {
    series: &'a Series,
    /// The operation's index among the rank's operations.
    at: usize,
}

/// Which terms a selector leaves out, because the occurrences of the recurring call differ in them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct OmittedTerms {
    size: bool,
    comm: bool,
}

impl OmittedTerms {
    /// Which of `size=` and `comm=` a selector must leave out, because the occurrences of the recurring call `series`
    /// differ in them. `at` is the index in `operations` of the occurrence that the selector is to pick.
    fn of(Pick { series, at }: Pick, operations: &[Operation]) -> OmittedTerms {
        OmittedTerms {
            size: !matches!(series.sizes, SizeClass::Fixed(_)),
            comm: series.members.iter().any(|member| operations[*member].call.comm != operations[at].call.comm),
        }
    }

    /// A key that is equal for calls that a selector cannot tell apart, once it leaves out the terms in `self`.
    fn blur(self, call: &Call) -> (OmittedTerms, Call) {
        let size = if self.size { None } else { call.size };
        let comm = if self.comm { 0 } else { call.comm };
        (self, Call { size, comm, ..*call })
    }
}

/// Returns the index of the operation that stands for the recurring call `series`: its first occurrence in the first
/// training step past warm-up. A call outside the steps is represented by its second occurrence, since the first sets
/// NCCL up.
pub fn example(series: &Series) -> usize {
    series.in_step.first().or(series.members.get(1)).copied().unwrap_or(series.members[0])
}

/// A selector for each recurring call in `stretch.timeline.series`, in the same order.
pub fn for_each_series(stretch: &Stretch) -> Vec<Selector> {
    let picks = Vec::from_iter(stretch.timeline.series.iter().map(|series| Pick { series, at: example(series) }));
    for_picks(stretch, &picks)
}

/// A recurring launch (one call or one NCCL group) that was timed, and for which a selector is wanted.
pub struct TimedSeries {
    pub key: SeriesKey,
    /// The sizes of whole launches, each added up over its calls.
    pub sizes: SizeRange,
    /// The sizes of the first call of each launch. A selector picks an NCCL group by its first call.
    pub first_sizes: SizeRange,
    pub launches_per_step: u64,
}

/// A selector with which the user can profile `timed`, a recurring call or NCCL group that has been timed. It picks one
/// occurrence past warm-up.
///
/// `stretch` holds the recorded calls of a rank that makes it. If the occurrence is found there, `skip=` is counted
/// exactly. Otherwise `skip=` is estimated as the matching calls in [`WARM_UP_STEPS`] steps.
pub fn for_timed_series(stretch: Option<&Stretch>, timed: &TimedSeries) -> Selector {
    // First try to find the timed call among the rank's recorded calls, where the selector's `skip=` can be counted
    // rather than estimated.
    let from_calls = stretch.and_then(|stretch| for_picks(stretch, &[find_launch(stretch, timed)?]).pop());
    from_calls.unwrap_or_else(|| {
        let launch = timed.key.launch;
        // `skip=` must count every call that the selector matches, which in an NCCL group may be all its calls or only
        // the first. All are assumed to match if they have one op and communicator, and the group's total size equals
        // this product: the first call's size times the number of calls.
        let in_all = timed.first_sizes.median.and_then(|first| first.checked_mul(launch.operations.into()));
        let does_each_call_match = !launch.is_mixed && in_all == timed.sizes.median;
        let matches_per_launch = if does_each_call_match { launch.operations.into() } else { 1 };
        let skip = WARM_UP_STEPS * timed.launches_per_step * matches_per_launch;
        Selector::for_calls_like(&timed.key.call, skip).with_sizes(timed.first_sizes.bounds())
    })
}

/// Finds `timed`, a recurring call or NCCL group that has been timed, among the recorded operations in `stretch`.
/// Returns the first operation of an occurrence past warm-up, for a selector to pick. `None` if there is no such
/// occurrence, or no training step was found.
fn find_launch<'a>(stretch: &'a Stretch, timed: &TimedSeries) -> Option<Pick<'a>> {
    let operations = &stretch.timeline.operations;
    let past_warm_up = stretch.timeline.step.as_ref()?.warm();
    // Whether `operations[at]` begins a lone call or an NCCL group that matches `timed`. It must equal the first call
    // of `timed` in all but size. The group must have as many operations as `timed`, and a total size between the least
    // and the greatest that were timed.
    let begins_such_a_launch = |at: usize| {
        let first = &operations[at];
        // A timed NCCL group whose sends and receives have different peers has `None` as its peer. The recorded call's
        // peer is then ignored in the comparison below.
        let peer = timed.key.call.peer.and(first.call.peer);
        // The calls of a kernel that is not NCCL's have the library's guess at their number of ranks.
        let nranks = if first.call.is_nccl() { first.call.nranks } else { timed.key.call.nranks };
        if first.joins_group || (Call { size: None, peer, nranks, ..first.call }) != timed.key.call {
            return false;
        }
        let length = 1 + operations[at + 1..].iter().take_while(|later| later.joins_group).count();
        let size = operations[at..at + length].iter().try_fold(0u64, |sum, it| sum.checked_add(it.call.size?));
        length == timed.key.launch.operations as usize && (timed.sizes.least..=timed.sizes.greatest).contains(&size)
    };
    let find_timed_launch_in = |series: &'a Series| {
        // Skip a recurring call of fixed size if `timed` is a single call whose size varies. Their sizes may coincide
        // now and then, but they are different calls.
        let is_fixed = matches!(series.sizes, SizeClass::Fixed(_));
        if timed.key.launch.operations == 1 && !timed.key.has_fixed_size() && is_fixed {
            return None;
        }
        let found = series.members.iter().copied().find(|at| *at >= past_warm_up && begins_such_a_launch(*at))?;
        // For a single call of varying size, `found` is the first occurrence with a size that was timed, which may be
        // far into the run. The selector picks the early occurrence that `rangeshim list` shows instead.
        let at = if timed.key.launch.operations == 1 && !is_fixed { example(series) } else { found };
        Some(Pick { series, at })
    };
    stretch.timeline.series.iter().filter_map(find_timed_launch_in).min_by_key(|pick| pick.at)
}

/// A selector for each of `picks`. A call whose size varies is picked by its position among the calls of its kind, not
/// by size. That position is the same in every run of the job and on every member of the communicator.
fn for_picks(stretch: &Stretch, picks: &[Pick]) -> Vec<Selector> {
    let operations = &stretch.timeline.operations;
    // A selector leaves out the size or the communicator if the occurrences of its call differ in that.
    let omitted = Vec::from_iter(picks.iter().map(|pick| OmittedTerms::of(*pick, operations)));
    let skips = count_earlier_matches(stretch, picks, &omitted);
    let selector = |((pick, omitted), skip): ((&Pick, &OmittedTerms), u64)| {
        if operations[pick.at].is_routed {
            return for_routed_exchange(stretch, &operations[pick.at], *omitted);
        }
        let mut selector = Selector::for_calls_like(&operations[pick.at].call, skip);
        if omitted.size {
            // A call whose size varies is normally picked by `skip=`, its position among similar calls since the job
            // began. If the analysed calls do not reach back that far, that position is wrong, so the selector also
            // gets the range of the call's sizes.
            let sizes = SizeRange::of(pick.series.members.iter().filter_map(|at| operations[*at].call.size));
            selector = selector.with_sizes(if stretch.is_from_start() { None } else { sizes.bounds() });
        }
        if !operations[pick.at].call.is_nccl() {
            // The selector names the provider and no communicator, so it may match that provider's other kernels too.
            selector.skip = count_matches_before(stretch, &operations[pick.at], &selector);
        }
        if omitted.comm { selector.on_any_comm() } else { selector }
    };
    picks.iter().zip(&omitted).zip(skips).map(selector).collect()
}

/// A selector for an all-to-all that leaves out empty transfers. `op=alltoallv` would miss it, so this picks its first
/// send or receive, and the range then holds its whole NCCL group.
fn for_routed_exchange(stretch: &Stretch, exchange: &Operation, omitted: OmittedTerms) -> Selector {
    let mut selector = Selector::for_calls_like(&exchange.call.without_size(), 0).on_transfers();
    if omitted.comm {
        selector = selector.on_any_comm();
    }
    selector.skip = count_matches_before(stretch, exchange, &selector);
    selector
}

fn count_matches_before(stretch: &Stretch, operation: &Operation, selector: &Selector) -> u64 {
    let earlier = stretch.calls.iter().take_while(|recent| recent.number < operation.number);
    earlier.filter(|recent| selector.matches(&recent.call)).count() as u64
}

/// The `skip=` of the selector for each operation in `picks`: how many earlier calls in `stretch` it matches too.
/// `omitted[i]` says whether the selector for `picks[i]` leaves out the size or the communicator.
///
/// After all-reduces of 1, 2 and 1 MiB, another of 1 MiB has `skip=2`, or `skip=3` if its size is left out.
fn count_earlier_matches(stretch: &Stretch, picks: &[Pick], omitted: &[OmittedTerms]) -> Vec<u64> {
    let operations = &stretch.timeline.operations;
    // A picked operation is identified by its call number and its op. The number is not enough, since an all-to-all
    // made of grouped sends and receives has the number of the first of those.
    let name_of = |pick: &Pick| (operations[pick.at].number, operations[pick.at].call.op);
    let picked: HashMap<_, _> = picks.iter().enumerate().map(|(place, pick)| (name_of(pick), place)).collect();
    let last_number = picked.keys().map(|(number, _)| *number).max().unwrap_or(0);
    let ways_to_omit: HashSet<_> = omitted.iter().copied().collect();

    // A selector can match an all-to-all made of grouped sends and receives as a whole, or its single sends and
    // receives. So earlier matches are counted both among the plain `calls` and among such all-to-alls (`exchanges`).
    let calls = stretch.calls.iter().map(|recent| (recent.number, &recent.call));
    let is_whole_exchange = |it: &&Operation| it.call.op == Op::AllToAllV && !it.omits_peers;
    let exchanges = operations.iter().filter(is_whole_exchange).map(|it| (it.number, &it.call));
    let mut counts = HashMap::new();
    let mut skips = vec![0; picks.len()];
    // `counts` tallies the calls so far that a selector could not tell apart. A picked call's `skip=` is its tally just
    // before the call itself is added. Selectors may leave out the size, the communicator or both, so each call is
    // tallied once for each of those `ways_to_omit`.
    for (number, call) in calls.chain(exchanges).filter(|(number, _)| *number <= last_number) {
        if let Some(&place) = picked.get(&(number, call.op)) {
            skips[place] = counts.get(&omitted[place].blur(call)).copied().unwrap_or(0);
        }
        for terms in &ways_to_omit {
            *counts.entry(terms.blur(call)).or_insert(0) += 1;
        }
    }
    skips
}
