//! Names the ranks that keep the others waiting, or says why their times cannot tell.

use std::collections::BTreeSet;

use super::causes::{LateRanks, RankPauses, SlowCause, Straggler, named};
use super::first_look::StudiedComponent;
use super::parts::{Parts, RankSteps};
use super::replays::Division;
use super::spans::Stretch;
use super::stragglers::Conditions;
use crate::job::RankId;
use crate::thresholds::{FEWEST_LAUNCHES_WITHOUT_STEPS, FEWEST_STEPS, MOST_UNSPLIT_SHARE};

/// Why the times cannot tell whether a rank is slow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CannotTell {
    NotAllCallsTimed,
    JournalMissing,
    RankWithoutTimes,
    NoStep,
    GraphsTimedWhole,
    /// Ranks wait in a kernel that is not known to communicate.
    UnknownKernelWaits,
    /// Ranks may have waited in a kernel that is not known to communicate, during long steps that were not traced.
    MayWaitOutsideTheTrace,
    /// Who is late depends on which ranks a kernel waits for, and that is only assumed.
    PeersAssumed,
    TooFewSteps,
    TooManyCallsUnmatched,
    StepsDifferTooMuch,
}

/// The ranks of one component that keep the others waiting.
#[derive(Default)]
pub struct SlowRanks {
    pub late: LateRanks,
    pub stragglers: Vec<Straggler>,
    pub pauses: Vec<RankPauses>,
    pub suspects: BTreeSet<RankId>,
    /// Why there may be further slow ranks, if there may.
    pub doubt: Option<CannotTell>,
}

/// What holds of the slow ranks that were `found`, if ranks may also wait in a kernel that looks like compute. `doubt`
/// says why they may.
///
/// A rank that is held up in such a kernel looks like a straggler with a busy GPU, so it must not be named. One that is
/// late with an idle GPU cannot be in any kernel meanwhile. The stragglers stand if all of them are of that kind.
pub fn only_late_hosts(found: Result<SlowRanks, CannotTell>, doubt: CannotTell) -> Result<SlowRanks, CannotTell> {
    let SlowRanks { late, stragglers, .. } = found.map_err(|_| doubt)?;
    if stragglers.is_empty() || stragglers.iter().any(|straggler| straggler.cause != SlowCause::Host) {
        return Err(doubt);
    }
    Ok(SlowRanks {
        late: late.only_stragglers(),
        suspects: stragglers.iter().map(|straggler| straggler.rank).collect(),
        stragglers,
        pauses: Vec::new(),
        doubt: Some(doubt),
    })
}

/// Searches `ranks`, which are those of `component` (a set of ranks that communicators connect), for ranks that slow
/// the job down. The error says why their times cannot tell.
pub fn find_slow_ranks(
    component: &StudiedComponent,
    ranks: &[RankSteps],
    division: Division,
) -> Result<SlowRanks, CannotTell> {
    let coverage = &component.coverage;
    let is_traced = !coverage.lacks_a_trace();
    let stretch = match &component.stretch {
        _ if !component.is_timed_whole => Err(CannotTell::NotAllCallsTimed),
        _ if component.ranks.iter().any(|it| it.calls() != 0 && !coverage.has(it.id)) => {
            Err(CannotTell::RankWithoutTimes)
        }
        None => Err(CannotTell::TooFewSteps),
        // Without a kernel trace, a CUDA graph is timed as one launch. Finding a straggler needs compute and
        // communication timed apart, and that launch mixes the two.
        Some(_) if division.is_blind => Err(CannotTell::GraphsTimedWhole),
        Some(it) if it.phases.is_empty() && launches_in(it, ranks) < FEWEST_LAUNCHES_WITHOUT_STEPS => {
            Err(CannotTell::NoStep)
        }
        Some(stretch) if stretch.watched.len() >= FEWEST_STEPS => Ok(stretch),
        _ => Err(CannotTell::TooFewSteps),
    }?;
    let watched = ranks.iter().flat_map(|rank| stretch.watched.iter().map(|at| &rank.spans[*at]));
    let total = |part: fn(&Parts) -> u64| watched.clone().map(|parts| part(parts) as f64).sum::<f64>();
    // Stragglers are found by who waits for whom. So give up if too much of the exposed communication time (which
    // compute does not hide) could not be split into waiting for peers and transferring data.
    if total(|parts| parts.unsplit_ns) > MOST_UNSPLIT_SHARE * total(|parts| parts.exposed_ns) {
        return Err(CannotTell::TooManyCallsUnmatched);
    }
    let other_processes = component.ranks.iter().map(|rank| rank.gpu.other_processes).max().unwrap_or(0);
    let late = LateRanks::find(
        ranks,
        stretch,
        Conditions { is_traced, other_processes, traced_replays: division.traced_steps },
    );
    Ok(SlowRanks {
        stragglers: named::stragglers(ranks, stretch, &late, is_traced),
        pauses: named::pauses(ranks, &late),
        suspects: late.suspects.iter().map(|at| ranks[*at].rank).collect(),
        doubt: late.is_unsure.then_some(CannotTell::StepsDifferTooMuch),
        late,
    })
}

/// How many launches the first of `ranks` has made in the watched spans.
fn launches_in(stretch: &Stretch, ranks: &[RankSteps]) -> u64 {
    ranks.first().map_or(0, |rank| stretch.watched.iter().map(|at| rank.spans[*at].launches).sum())
}
