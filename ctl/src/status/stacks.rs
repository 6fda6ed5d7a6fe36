//! Reads the Python stacks of the ranks that may be holding a job up.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_analysis::hangs::Verdict;
use rangeshim_analysis::job::{Job, Rank};
use rangeshim_protocol::process::{Machine, ProcessId};
use serde::{Deserialize, Serialize};

use crate::base::python_stacks;
use crate::views::json::status::StackJson;

/// The Python stacks of at most this many processes are read in each world (a set of ranks that are numbered together).
/// Each takes a tenth of a second or so.
const MOST_READ: usize = 16;

/// A rank's process that may be what holds the job up.
#[derive(Serialize, Deserialize)]
pub struct Suspect {
    world: usize,
    rank: u32,
    process: ProcessId,
}

impl Suspect {
    /// The ranks that the hang `verdicts` blame, in the order of their ids, without those that have ended or are still
    /// making NCCL calls. For a verdict that blames nobody, the ranks that wait are the suspects.
    pub(super) fn all_in(job: &Job, verdicts: &[Verdict]) -> Vec<Suspect> {
        let named = verdicts.iter().flat_map(|it| if it.culprits.is_empty() { &it.waiting } else { &it.culprits });
        let ranks = BTreeSet::from_iter(named).into_iter().filter_map(|id| job.rank(*id));
        let suspect =
            |rank: &Rank| Suspect { world: rank.id.world, rank: rank.id.number, process: rank.journal.process() };
        ranks.filter(|rank| !rank.life.has_ended() && rank.is_at_rest()).map(suspect).collect()
    }

    /// Counts the `suspects` whose processes are on this machine.
    pub fn count_here(suspects: &[Suspect]) -> usize {
        let here = Machine::this();
        suspects.iter().filter(|suspect| here.has(&suspect.process)).count()
    }
}

/// Reads the Python stacks of those `suspects` that are on this machine.
pub fn of_those_here(suspects: &[Suspect]) -> Vec<StackJson> {
    let here = Machine::this();
    let of_one_world = |suspects: &[Suspect]| read(suspects.iter().filter(|it| here.has(&it.process)).take(MOST_READ));
    suspects.chunk_by(|one, next| one.world == next.world).flat_map(of_one_world).collect()
}

/// Reads the stack of each thread of `suspects`. Ranks that have the same stack share an entry. The entries are in the
/// order of the threads within a process, in which the main thread comes first.
fn read<'a>(suspects: impl Iterator<Item = &'a Suspect>) -> Vec<StackJson> {
    // Group the stacks by each thread's index within its process, so that the main threads of all ranks are listed
    // before any other thread.
    let mut by_thread_place = BTreeMap::<usize, Vec<StackJson>>::new();
    for suspect in suspects {
        let stack = |thread, frames, error| StackJson {
            world: suspect.world,
            ranks: vec![suspect.rank],
            thread,
            frames,
            error,
        };
        let own = match python_stacks::of(suspect.process.pid) {
            Ok(threads) => threads.into_iter().map(|(thread, frames)| stack(thread, frames, None)).collect(),
            Err(error) => vec![stack(String::new(), Vec::new(), Some(error))],
        };
        for (place, stack) in own.into_iter().enumerate() {
            by_thread_place.entry(place).or_default().push(stack);
        }
    }
    let mut stacks = Vec::new();
    merge(&mut stacks, by_thread_place.into_values().flatten().collect());
    stacks
}

/// Adds the Python stacks `others` to `stacks`. An entry is one thread's stack, or an `error` for why none could be
/// read, with all the `ranks` to which it applies. Equal entries become one: ranks 0 and 1 with the same stack share
/// it.
///
/// A rank that has a stack is then taken out of the error entries, and entries left with no rank are dropped. Several
/// `rangeshim` processes on one node each try all its ranks, and may be allowed to read only their own.
pub fn merge(stacks: &mut Vec<StackJson>, others: Vec<StackJson>) {
    for other in others {
        let is_equal = |it: &&mut StackJson| {
            it.world == other.world && it.thread == other.thread && it.frames == other.frames && it.error == other.error
        };
        match stacks.iter_mut().find(is_equal) {
            Some(known) => known.ranks = Vec::from_iter(BTreeSet::from_iter([&known.ranks[..], &other.ranks].concat())),
            None => stacks.push(other),
        }
    }
    let readable = stacks.iter().filter(|stack| stack.error.is_none());
    // A job can have several sets of ranks that are numbered separately (worlds), as after a restart. So it takes both
    // the world and the rank number to identify a rank.
    let ranks_with_a_stack: BTreeSet<_> =
        readable.flat_map(|stack| stack.ranks.iter().map(|rank| (stack.world, *rank))).collect();
    for refusal in stacks.iter_mut().filter(|stack| stack.error.is_some()) {
        refusal.ranks.retain(|rank| !ranks_with_a_stack.contains(&(refusal.world, *rank)));
    }
    stacks.retain(|stack| !stack.ranks.is_empty());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::text;

    #[test]
    fn equal_stacks_of_several_tasks_are_shown_once_and_replace_a_refusal() {
        let stack = |ranks: &[u32], error: Option<&str>| StackJson {
            world: 0,
            ranks: ranks.to_vec(),
            thread: "MainThread".into(),
            frames: Vec::from_iter(error.is_none().then(|| "load (train.py:3)".into())),
            error: error.map(String::from),
        };
        let mut stacks = vec![stack(&[2], None), stack(&[1, 3], Some("no permission"))];
        merge(&mut stacks, vec![stack(&[1, 2], None), stack(&[3], Some("no permission"))]);
        assert_eq!(
            Vec::from_iter(stacks.iter().map(text::stack)),
            ["Stack of ranks 1-2, in MainThread:\n  load (train.py:3)", "No stack of rank 3: no permission."]
        );
    }
}
