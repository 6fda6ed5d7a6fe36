//! Groups the Python stacks of a job's ranks, so that each distinct stack is shown once.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_analysis::job::RankId;
use rangeshim_protocol::process::Machine;

use super::hosts::{self, RankProcess};
use super::suspects::Suspect;
use crate::views::json::status::StackJson;

/// The stack of each thread of `processes`, and of the DataLoader workers for which any of the `suspects` waits. Ranks
/// that have the same stack share an entry. The main threads of all ranks come first.
pub fn of(processes: &[RankProcess], suspects: &[Suspect]) -> Vec<StackJson> {
    let stack = |rank: RankId, thread: &str, frames: &[String], error: Option<&String>| StackJson {
        world: rank.world,
        ranks: vec![rank.number],
        thread: thread.into(),
        frames: frames.to_vec(),
        error: error.cloned(),
    };
    let is_suspect = |process: &RankProcess| suspects.iter().any(|suspect| suspect.id() == process.rank);
    let mut by_thread_place = BTreeMap::<usize, Vec<StackJson>>::new();
    for process in processes {
        let own = match &process.threads {
            Ok(threads) => threads.iter().map(|it| stack(process.rank, &it.name, &it.frames, None)).collect(),
            Err(error) if is_suspect(process) => vec![stack(process.rank, "", &[], Some(error))],
            Err(_) => Vec::new(),
        };
        for (place, stack) in own.into_iter().enumerate() {
            by_thread_place.entry(place).or_default().push(stack);
        }
    }
    let mut stacks = Vec::new();
    merge(&mut stacks, by_thread_place.into_values().flatten().collect());
    merge(&mut stacks, on_other_nodes(suspects));
    let workers = hosts::busy_workers(processes.iter().filter(|process| is_suspect(process)));
    stacks.extend(workers.iter().map(|(rank, worker)| stack(*rank, &worker.name, &worker.frames, None)));
    stacks
}

/// An entry for each of the first few other nodes that have `suspects`, which says where to read their stacks.
fn on_other_nodes(suspects: &[Suspect]) -> Vec<StackJson> {
    const MOST_NODES: usize = 3;
    let here = Machine::this();
    let mut by_node = BTreeMap::<(usize, &str), BTreeSet<u32>>::new();
    for suspect in suspects.iter().filter(|suspect| !here.has(&suspect.process)) {
        by_node.entry((suspect.id().world, &suspect.process.host)).or_default().insert(suspect.id().number);
    }
    let entry = |((world, host), ranks): ((usize, &str), BTreeSet<u32>)| StackJson {
        world,
        ranks: ranks.into_iter().collect(),
        thread: String::new(),
        frames: Vec::new(),
        error: Some(format!("stacks can be read only on a rank's own node, so run `rangeshim status` on {host}")),
    };
    by_node.into_iter().take(MOST_NODES).map(entry).collect()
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
            Vec::from_iter(stacks.iter().map(|stack| text::stack(stack, text::Depth::Whole))),
            ["Stack of ranks 1-2, in MainThread:\n  load (train.py:3)", "No stack of rank 3: no permission."]
        );
    }
}
