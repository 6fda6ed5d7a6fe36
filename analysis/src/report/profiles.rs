//! Pairs what ncu has measured for one rank with the profiler ranges in the journal of the same process.

use rangeshim_protocol::Marker;
use rangeshim_protocol::journal::{self, Flags, RangeKernel, RangeState, Subject};

use super::problems::{ProblemKind, Problems, Severity};
use super::records::{NcuResult, NcuTurn};
use super::{journals, owed};
use crate::counters::{MeasuredRange, MetricSource, NcuPasses, NoGpuWork, NoResult, RangeNote};
use crate::job::{Rank, RankId};

/// Metrics that are zero only if no kernel ran.
const SIGNS_OF_WORK: [&str; 3] = ["smsp__inst_executed.sum", "sm__cycles_active.max", "sm__cycles_active.avg"];

/// A rank that ncu has profiled, and its profiler ranges.
pub struct Profile {
    pub rank: Rank,
    pub ranges: Vec<MeasuredRange>,
}

/// The results of `turn`, the launches of the job under ncu that profile one rank. `None` if they never got as far as
/// that rank. `marker` says how the ranges were signalled to ncu.
pub fn of_turn(turn: &NcuTurn, marker: Marker, problems: &mut Problems) -> Option<Profile> {
    if let Some(timeout) = &turn.stalled_after {
        problems.fail(ProblemKind::TurnStalled { ranks: turn.ranks.clone(), timeout: timeout.clone() });
    } else if !turn.is_finished && turn.results.is_empty() {
        problems.fail(ProblemKind::TurnUnfinished(turn.ranks.clone()));
    }
    if turn.results.is_empty() && (turn.stalled_after.is_some() || !turn.is_finished) {
        return None;
    }
    // ncu launches the job anew for each of its passes. So this collects the profiled rank's processes, one from each
    // pass.
    let passes = Vec::from_iter(turn.job.ranks().iter().filter(|rank| rank.journal.chosen));
    let is_measured = |rank: &&&Rank| turn.results.iter().any(|result| result.pid == rank.journal.origin.pid);
    // Use the profiled rank's process that ncu's results name by pid. If they name none, use its process in ncu's first
    // pass.
    let Some(&rank) = passes.iter().find(is_measured).or(passes.first()) else {
        turn.ncu_errors.iter().for_each(|error| problems.fail(ProblemKind::NcuError(error.clone())));
        // Report that the job had none of the ranks to profile. But if no rank got as far as NCCL and ncu has printed
        // errors, those errors already explain it.
        if turn.ncu_errors.is_empty() || !turn.job.ranks().is_empty() {
            problems.fail(owed::nobody_chosen(&turn.ranks, &turn.job));
        }
        return None;
    };
    pass_on_messages(turn, rank, problems);

    // ncu combines the counters of its passes as if they were of one collective, so all passes must have held the same
    // work.
    let mut ranges = match passes.iter().find_map(|pass| first_difference(rank, pass)) {
        Some(ranges) => {
            problems.fail(ProblemKind::PassesDiffer { number: rank.id.number, ranges: Box::new(ranges) });
            rank.journal.ranges.iter().map(|range| MeasuredRange::of_rank(&turn.job, rank, range)).collect()
        }
        None => paired_ranges(turn, rank, &passes, marker, problems),
    };
    // The `world` in a rank's id says which launch of the job it is of. Here those are just the launches for ncu's
    // passes, which mean nothing to a user, so the rank is always reported as being of world 0.
    let id = RankId { world: 0, ..rank.id };
    ranges.iter_mut().for_each(|range| range.rank = id);
    Some(Profile { rank: Rank { id, ..rank.clone() }, ranges })
}

/// Adds to `problems` the library's and ncu's messages from `turn`, the launches under ncu that have profiled `rank`.
fn pass_on_messages(turn: &NcuTurn, rank: &Rank, problems: &mut Problems) {
    // ncu ends the job at a range that it cannot profile, so the selectors never saw the calls after that one.
    let has_failed_at_a_range = !turn.ncu_errors.is_empty() && turn.results.len() < rank.journal.ranges.len();
    let ranges = if has_failed_at_a_range { journals::Ranges::WerePrevented } else { journals::Ranges::AreOwed };
    journals::check(rank, ranges, problems);
    // Also report the warnings that the preloaded library recorded on the job's other ranks, which ncu did not profile.
    let others = turn.job.ranks().iter().filter(|other| !other.journal.chosen);
    for note in others.flat_map(|other| &other.journal.notes) {
        problems.warn(ProblemKind::LibraryNote(note.clone()));
    }
    if !turn.dropped_metrics.is_empty() {
        problems.add_printed(Severity::Warning, ProblemKind::MetricsDropped(turn.dropped_metrics.clone()));
    }
    let severity = if turn.results.is_empty() { Severity::Error } else { Severity::Warning };
    turn.ncu_errors.iter().for_each(|error| problems.add(severity, ProblemKind::NcuError(error.clone())));
}

/// The ranges of `rank`, each with its result from ncu or with the reason why it has none. `passes` are that rank's
/// processes in all of ncu's passes, each of which launches the job anew.
fn paired_ranges(
    turn: &NcuTurn,
    rank: &Rank,
    passes: &[&Rank],
    marker: Marker,
    problems: &mut Problems,
) -> Vec<MeasuredRange> {
    let mut unpaired = Vec::from_iter(turn.results.iter().filter(|result| result.pid == rank.journal.origin.pid));
    // ncu's results carry our NVTX labels only if both kinds of marker are used: with NVTX alone, ncu starts at the
    // outer NVTX range, before the label is pushed. Without labels, results are paired with ranges by their order,
    // which needs exactly as many results as ranges.
    let goes_by_order = marker != Marker::Both && unpaired.len() as u64 == rank.journal.ranges_made;
    let mut ranges = Vec::new();
    for (at, recorded) in rank.journal.ranges.iter().enumerate() {
        let label = recorded.label(rank.id.number);
        let place = unpaired.iter().position(|result| goes_by_order || result.has_label(&label));
        let result = place.map(|place| unpaired.remove(place));
        // Under kernel replay, ncu ends the job inside the last profiled kernel's launch, before the rank has recorded
        // that launch. So if ncu has a result, `as_replayed` fills in what the rank would have recorded.
        let recorded = if turn.is_kernel_replay && result.is_some() { as_replayed(recorded) } else { recorded.clone() };
        let mut range = MeasuredRange::of_rank(&turn.job, rank, &recorded);
        match usable(turn, &recorded, result) {
            Ok(result) => {
                range.metrics.clone_from(&result.metrics);
                range.source = MetricSource::Ncu(NcuPasses {
                    count: turn.is_finished.then_some(turn.passes),
                    report: turn.report.clone(),
                    sm_clock: turn.sm_clock,
                    is_kernel_replay: turn.is_kernel_replay,
                });
                // `skew_ns` is how far apart the kernels of ranks in one process were launched, which inflates the
                // count of SM cycles. It is not known which of ncu's passes counted the cycles, so the greatest skew of
                // any pass is used.
                let skews = passes.iter().filter_map(|pass| Some(pass.journal.ranges.get(at)?.skew_ns));
                range.recorded.skew_ns = skews.max().unwrap_or(0);
            }
            Err(why) => {
                range.notes.push(RangeNote::NoResult(why));
                let log = turn.log.clone();
                problems.fail(ProblemKind::RangeWithoutResult {
                    number: rank.id.number,
                    range: Box::new(recorded),
                    why,
                    log,
                });
            }
        }
        ranges.push(range);
    }
    ranges
}

/// Under kernel replay, ncu ends the job inside the last kernel's launch, before the journal has that launch. This is
/// `range` as it would have ended.
fn as_replayed(range: &journal::Range) -> journal::Range {
    let (Subject::Kernel(name), 0) = (&range.subject, range.launches) else { return range.clone() };
    let kernels = vec![RangeKernel { name: name.clone(), launches: 1 }];
    journal::Range { state: RangeState::Closed, launches: 1, kernels, ..range.clone() }
}

/// The first profiler range whose work differs between `one` and `other`, which are the same rank in two of ncu's
/// passes. Both records of that range are returned.
fn first_difference(one: &Rank, other: &Rank) -> Option<[journal::Range; 2]> {
    let work = |range: &journal::Range| (range.label(one.id.number), range.sequence, range.launches);
    let pairs = one.journal.ranges.iter().zip(&other.journal.ranges).map(|(one, other)| [one, other]);
    let mut closed = pairs.filter(|pair| pair.iter().all(|range| range.state == RangeState::Closed));
    closed.find(|[one, other]| work(one) != work(other)).map(|pair| pair.map(journal::Range::clone))
}

/// ncu's `result` for `range`, if it is of that range's GPU work. A range with no kernel has counters too, which look
/// like a result.
fn usable<'a>(
    turn: &NcuTurn,
    range: &journal::Range,
    result: Option<&'a NcuResult>,
) -> Result<&'a NcuResult, NoResult> {
    let metrics = result.iter().flat_map(|result| &result.metrics);
    let signs = metrics.filter(|metric| SIGNS_OF_WORK.contains(&metric.name.as_str()));
    // This is `Some(true)` if any metric that only a running kernel raises is above 0, and `None` if none was
    // collected.
    let has_counted_work = signs.filter_map(|metric| metric.value.as_f64()).map(|value| value > 0.0).max();
    if turn.is_kernel_replay && range.flags.has(Flags::GRAPH) {
        Err(NoResult::InsideAGraph)
    } else if result.is_none() && range.state == RangeState::Open {
        // The job stopped inside the range, perhaps before its first launch. That says nothing of the call's work.
        Err(NoResult::MissingFromNcu)
    } else if range.launches == 0 && has_counted_work != Some(true) {
        Err(NoResult::NoGpuWork(NoGpuWork::of(range)))
    } else if has_counted_work == Some(false) {
        Err(NoResult::NoWorkCounted)
    } else {
        result.ok_or(NoResult::MissingFromNcu)
    }
}
