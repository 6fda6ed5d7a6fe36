//! Whether a run has the ranks and the profiler ranges that its `rangeshim` command asked for.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use rangeshim_protocol::note::FailureKind;
use rangeshim_protocol::reading::State;
use rangeshim_protocol::{Ranks, silence};

use super::journals::Ranges;
use super::problems::{ProblemKind, Problems, Severity};
use super::records::{Asked, Owed, RunRecords};
use crate::job::{Job, Rank, UnseenRanks};

/// Each rank of the job, and whether each of its selectors must have opened a profiler range.
///
/// A rank whose counter collection is incomplete is excused: that is reported by itself, and has kept the rank's other
/// selectors from being measured. If the rank has given up collecting after a fault, those selectors had no chance.
pub fn ranges_of_ranks(records: &RunRecords) -> impl Iterator<Item = (&Rank, Ranges)> {
    let ranks_with_a_reading = |is_such: fn(&State) -> bool| {
        BTreeSet::from_iter(records.readings.iter().filter(|it| is_such(&it.reading.state)).map(|it| it.rank))
    };
    let incomplete = ranks_with_a_reading(|state| *state != State::Complete);
    let with_a_fault =
        ranks_with_a_reading(|state| matches!(state, State::Failed(failure) if failure.kind == FailureKind::Other));
    records.job.ranks().iter().map(move |rank| {
        let ranges = if with_a_fault.contains(&rank.id) && rank.journal.has_collected {
            Ranges::WerePrevented
        } else if records.owed().ranges && !incomplete.contains(&rank.id) {
            Ranges::AreOwed
        } else {
            Ranges::AreOptional
        };
        (rank, ranges)
    })
}

/// Adds the problems of the run as a whole. `has_results` says whether the run has any profiler range or any timed
/// call.
pub fn check(records: &RunRecords, profiled_ranks: &[Rank], has_results: bool, problems: &mut Problems) {
    let ranks = records.job.ranks();
    let has_no_rank_to_profile = !ranks.iter().any(|rank| rank.journal.chosen);
    // The serial number is 0 for selectors that came from environment variables.
    let follows_a_policy_file = |rank: &Rank| rank.journal.selection_serial != 0 && !rank.journal.selectors.is_empty();
    if has_no_rank_to_profile && ranks.iter().any(follows_a_policy_file) {
        problems.warn(ProblemKind::PolicyChoseNobody { seen: numbers(ranks) });
    }
    // Warn if several `rangeshim` commands seem to have written separate jobs to this run directory: the ranks then
    // fall into several sets that share no communicator.
    let components = records.job.current_components();
    if components.len() > 1 && records.command_count > 1 {
        problems.warn(ProblemKind::SeveralJobs(components.iter().map(|ranks| ranks[0].id.world).collect()));
    }

    // Plain `rangeshim run` does not fail for any one missing result, since its job had to run in any case. But it does
    // fail if the user selected something to profile and nothing at all was measured, which is checked here.
    let has_selection = records.asked.as_ref().is_some_and(|asked| asked.has_selection)
        || ranks.iter().any(|rank| !rank.journal.selectors.is_empty());
    let may_have_more = records.is_under_way() || ranks.iter().any(Rank::has_only_a_stale_copy);
    let is_in_vain = has_selection && !has_results && !may_have_more;
    if records.owed() == Owed::NOTHING && is_in_vain && !problems.has_errors() {
        problems.fail(ProblemKind::NothingMeasured);
    }

    let Some(asked) = &records.asked else { return };
    if has_no_rank_to_profile && asked.owed.ranges {
        // A journal that cannot be read has its own error, and may be that of a rank that was to be profiled.
        if !records.has_unreadable_journals() {
            problems.fail(nobody_chosen(&asked.ranks, &records.job));
        }
    } else if has_no_rank_to_profile && asked.has_selection && records.turns.is_empty() {
        // The user selected something to profile, but no rank of the job was among those asked for. Runs under ncu
        // (`records.turns`) are excluded, since `profiles.rs` has checked their ranks already.
        problems.warn(nobody_chosen(&asked.ranks, &records.job));
    }
    check_listed_ranks(asked, &Vec::from_iter(profiled_ranks.iter().chain(ranks)), problems);
}

/// Warns of the ranks that have left no journal.
pub fn check_unseen_ranks(records: &RunRecords, problems: &mut Problems) {
    let mut all = records.job.unseen_ranks();
    // Each of ncu's passes launches the job anew, as a world of its own. Those worlds mean nothing to a user, so ranks
    // that are unseen in several of them are reported once.
    for unseen in records.turns.iter().flat_map(|turn| turn.job.unseen_ranks()) {
        let unseen = UnseenRanks { world: 0, ..unseen };
        if !all.contains(&unseen) {
            all.push(unseen);
        }
    }
    for unseen in all {
        problems.warn(ProblemKind::RanksUnseen { unseen, started_by: records.started_by });
    }
}

/// Warns of each glob of `--comm-kernel` that has matched no kernel, if the journals of all ranks are there to show it.
pub fn check_comm_kernels(records: &RunRecords, problems: &mut Problems) {
    let Some(asked) = &records.asked else { return };
    let ranks = records.turns.iter().flat_map(|turn| turn.job.ranks()).chain(records.job.ranks());
    if !records.unreadable.is_empty() || ranks.clone().any(Rank::has_only_a_stale_copy) {
        return;
    }
    for glob in silence::unmatched_globs(&asked.comm_kernels, ranks.map(|rank| &rank.journal)) {
        problems.warn(ProblemKind::CommKernelUnmatched(glob));
    }
}

fn numbers(ranks: &[Rank]) -> Ranks {
    Ranks::of(ranks.iter().map(|rank| rank.id.number))
}

/// The problem that `job` has none of the ranks `asked` for.
pub fn nobody_chosen(asked: &Ranks, job: &Job) -> ProblemKind {
    let Some(first) = job.ranks().first() else { return ProblemKind::NoNccl };
    let source = first.journal.identity.source.clone();
    ProblemKind::NobodyChosen { asked: asked.clone(), seen: numbers(job.ranks()), source }
}

/// Adds a problem for the ranks that the user asked for by number and that are not `present`, if some others are.
/// `rangeshim ncu` launches nothing for a rank that its first launch of the job did not show.
fn check_listed_ranks(asked: &Asked, present: &[&Rank], problems: &mut Problems) {
    let absent_from = |listed: &[RangeInclusive<u32>], number: fn(&Rank) -> u32| {
        let taken = BTreeSet::from_iter(present.iter().map(|rank| number(rank)));
        let absent = Vec::from_iter(listed.iter().flat_map(|run| without(run, &taken)));
        (!absent.is_empty()).then_some(absent)
    };
    let missing = match &asked.ranks {
        Ranks::Global(listed) => absent_from(listed, |rank| rank.id.number).map(Ranks::Global),
        Ranks::Local(listed) => absent_from(listed, |rank| rank.journal.identity.local_rank).map(Ranks::Local),
        Ranks::All => None,
    };
    if let Some(missing) = missing
        && present.iter().any(|rank| rank.journal.chosen)
    {
        let severity = if asked.owed.listed_ranks { Severity::Error } else { Severity::Warning };
        problems.add(severity, ProblemKind::ChosenRanksMissing(missing));
    }
}

/// The parts of `run` that are left when the numbers `taken` are cut out. Cutting 2 and 5 out of 0-6 leaves 0-1, 3-4
/// and 6.
fn without(run: &RangeInclusive<u32>, taken: &BTreeSet<u32>) -> Vec<RangeInclusive<u32>> {
    let mut parts = Vec::new();
    let mut next = u64::from(*run.start());
    let cuts = taken.range(run.clone()).map(|number| u64::from(*number));
    for cut in cuts.chain([u64::from(*run.end()) + 1]) {
        if next < cut {
            parts.push(next as u32..=(cut - 1) as u32);
        }
        next = cut + 1;
    }
    parts
}
