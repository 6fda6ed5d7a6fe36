//! Chooses the ranks whose processes are worth looking into when a job hangs.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_analysis::hangs::Verdict;
use rangeshim_analysis::job::{Job, Rank, RankId};
use rangeshim_protocol::process::{Machine, ProcessId};
use serde::{Deserialize, Serialize};

use crate::base::process_tree;

/// A rank's process that may be what holds the job up.
#[derive(Clone, Serialize, Deserialize)]
pub struct Suspect {
    world: usize,
    rank: u32,
    pub(super) process: ProcessId,
}

impl Suspect {
    /// The ranks that the hang `verdicts` blame. The ranks that wait are suspects too if nobody is blamed, or if they
    /// are the smaller side, which may be the one that has gone wrong.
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

    /// The suspects of `verdicts`, followed by all other ranks of `job` that are alive and have stopped making NCCL
    /// calls.
    pub(super) fn and_all_others(job: &Job, verdicts: &[Verdict]) -> Vec<Suspect> {
        let mut ranks = Suspect::all_in(job, verdicts);
        let first = BTreeSet::from_iter(ranks.iter().map(Suspect::id));
        ranks.extend(Suspect::among(job.current_ranks().filter(|rank| !first.contains(&rank.id))));
        ranks
    }

    /// The processes of those culprits of `verdicts` that have yet to reach NCCL, and so have no journal. They are
    /// looked for among the descendants of `launchers`, by the variable that has given the other ranks their numbers.
    pub(super) fn without_a_journal(job: &Job, verdicts: &[Verdict], launchers: &[u32]) -> Vec<Suspect> {
        let unseen = Vec::from_iter(verdicts.iter().flat_map(|it| &it.culprits).filter(|id| job.rank(**id).is_none()));
        let Some(first) = unseen.first() else { return Vec::new() };
        let here = Machine::this();
        let mut peers = job.ranks_of_world(first.world).iter();
        let Some(peer) = peers.find(|rank| rank.life.is_running() && here.has(&rank.journal.process())) else {
            return Vec::new();
        };
        let mut found = BTreeMap::<u32, u32>::new();
        // A shell around a rank has its variables too, but runs another program. The rank's own children come after it.
        let program = process_tree::program_of(peer.journal.origin.pid);
        for (pid, _) in launchers.iter().flat_map(|launcher| process_tree::descendants(*launcher)) {
            let number = process_tree::variable_of(pid, &peer.journal.identity.source).and_then(|it| it.parse().ok());
            if let Some(number) = number
                && process_tree::program_of(pid) == program
            {
                found.entry(number).or_insert(pid);
            }
        }
        let suspect = |id: &RankId| {
            let pid = *found.get(&id.number).filter(|_| id.world == first.world)?;
            let process = ProcessId { pid, existed_at_ns: None, ..peer.journal.process() };
            Some(Suspect { world: id.world, rank: id.number, process })
        };
        unseen.iter().copied().filter_map(suspect).collect()
    }

    /// Makes a suspect of each of `ranks` that has not ended and has stopped making NCCL calls.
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
