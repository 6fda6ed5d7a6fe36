//! Chooses the ranks whose processes are worth looking into when a job hangs.

use std::collections::BTreeSet;

use rangeshim_analysis::hangs::Verdict;
use rangeshim_analysis::job::{Job, Rank, RankId};
use rangeshim_protocol::process::{Machine, ProcessId};
use serde::{Deserialize, Serialize};

/// A rank's process that may be what holds the job up.
#[derive(Serialize, Deserialize)]
pub struct Suspect {
    world: usize,
    rank: u32,
    pub(super) process: ProcessId,
}

impl Suspect {
    /// The ranks that the hang `verdicts` blame. The ranks that wait are suspects too if nobody is blamed, or if they are
    /// the smaller side, which may be the one that has gone wrong.
    pub(super) fn all_in<'a>(job: &Job, verdicts: impl IntoIterator<Item = &'a Verdict>) -> Vec<Suspect> {
        let mut named = BTreeSet::<&RankId>::new();
        for Verdict { culprits, waiting, .. } in verdicts {
            named.extend(culprits);
            if culprits.is_empty() || waiting.len() < culprits.len() {
                named.extend(waiting);
            }
        }
        Suspect::among(named.into_iter().filter_map(|id| job.rank(*id)))
    }

    /// The suspects of `verdicts`, followed by all other ranks of `job` that have stopped making NCCL calls.
    pub(super) fn and_all_others(job: &Job, verdicts: &[Verdict]) -> Vec<Suspect> {
        let mut ranks = Suspect::all_in(job, verdicts);
        let first = BTreeSet::from_iter(ranks.iter().map(Suspect::id));
        ranks.extend(Suspect::among(job.current_ranks().filter(|rank| !first.contains(&rank.id))));
        ranks
    }

    /// Those of `ranks` that have neither ended nor are still making NCCL calls.
    fn among<'a>(ranks: impl Iterator<Item = &'a Rank>) -> Vec<Suspect> {
        let suspect =
            |rank: &Rank| Suspect { world: rank.id.world, rank: rank.id.number, process: rank.journal.process() };
        ranks.filter(|rank| !rank.life.has_ended() && rank.is_at_rest()).map(suspect).collect()
    }

    pub(super) fn id(&self) -> RankId {
        RankId { world: self.world, number: self.rank }
    }

    /// Counts the `suspects` whose processes are on this machine.
    pub fn count_here(suspects: &[Suspect]) -> usize {
        let here = Machine::this();
        suspects.iter().filter(|suspect| here.has(&suspect.process)).count()
    }
}
