//! Where in its Python code each culprit is.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::analysis::hangs::named;
use crate::base::python_stacks;

/// The frames of a stack that the text has. JSON has all.
const FRAMES: usize = 12;

/// A stack that a thread of each of these ranks has. The field names are keys of `--format json`.
#[derive(Serialize, Deserialize)]
pub struct Stack {
    pub world: usize,
    pub ranks: Vec<u32>,
    pub thread: String,
    /// From the innermost on.
    pub frames: Vec<String>,
    /// Why there are no frames.
    pub error: Option<String>,
}

/// The stacks of processes on this machine, each given with its rank.
pub fn read(world: usize, processes: impl Iterator<Item = (u32, u32)>) -> Vec<Stack> {
    let mut equal = BTreeMap::<_, (usize, Vec<u32>)>::new();
    for (rank, pid) in processes {
        let threads = match python_stacks::of(pid) {
            Ok(threads) => threads.into_iter().map(|(thread, frames)| (thread, frames, None)).collect(),
            Err(error) => vec![(String::new(), Vec::new(), Some(error))],
        };
        for (place, thread) in threads.into_iter().enumerate() {
            equal.entry(thread).or_insert((place, Vec::new())).1.push(rank);
        }
    }
    let mut stacks = Vec::from_iter(equal);
    stacks.sort_by_key(|(_, (place, ranks))| (*place, ranks[0]));
    stacks
        .into_iter()
        .map(|((thread, frames, error), (_, ranks))| Stack { world, ranks, thread, frames, error })
        .collect()
}

/// Adds what another command has read. Several tasks on one node each try all its ranks, and may read only their own.
pub fn merge(stacks: &mut Vec<Stack>, others: Vec<Stack>) {
    for other in others {
        let is_equal = |it: &&mut Stack| {
            (it.world, &it.thread, &it.frames, &it.error) == (other.world, &other.thread, &other.frames, &other.error)
        };
        match stacks.iter_mut().find(is_equal) {
            Some(known) => known.ranks = Vec::from_iter(BTreeSet::from_iter([&known.ranks[..], &other.ranks].concat())),
            None => stacks.push(other),
        }
    }
    let readable = stacks.iter().filter(|it| it.error.is_none());
    let read: BTreeSet<_> = readable.flat_map(|it| it.ranks.iter().map(|rank| (it.world, *rank))).collect();
    for stack in stacks.iter_mut().filter(|it| it.error.is_some()) {
        stack.ranks.retain(|rank| !read.contains(&(stack.world, *rank)));
    }
    stacks.retain(|stack| !stack.ranks.is_empty());
}

impl Stack {
    /// Whether it is that of a helper thread which only waits for work.
    pub fn is_asleep(&self) -> bool {
        self.thread != "MainThread" && self.frames.first().is_some_and(|frame| frame.contains("/threading.py:"))
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = named(self.ranks.iter().copied());
        if let Some(error) = &self.error {
            return write!(f, "No stack of {ranks}: {error}.");
        }
        write!(f, "Stack of {ranks}, in {}:", self.thread)?;
        // The job's own line may lie far out, behind a framework's.
        let is_shown = |(at, frame): &(usize, &String)| *at < FRAMES || !frame.contains("-packages/");
        let shown: Vec<_> = self.frames.iter().enumerate().filter(is_shown).take(2 * FRAMES).collect();
        shown.iter().try_for_each(|(_, frame)| write!(f, "\n  {frame}"))?;
        match self.frames.len() - shown.len() {
            0 => Ok(()),
            more => write!(f, "\n  ({more} more frames are in --format json)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_stacks_of_several_tasks_are_shown_once_and_replace_a_refusal() {
        let stack = |ranks: &[u32], error: Option<&str>| Stack {
            world: 0,
            ranks: ranks.to_vec(),
            thread: "MainThread".into(),
            frames: Vec::from_iter(error.is_none().then(|| "load (train.py:3)".into())),
            error: error.map(String::from),
        };
        let mut stacks = vec![stack(&[2], None), stack(&[1, 3], Some("no permission"))];
        merge(&mut stacks, vec![stack(&[1, 2], None), stack(&[3], Some("no permission"))]);
        let shown = Vec::from_iter(stacks.iter().map(Stack::to_string));
        assert_eq!(
            shown,
            ["Stack of ranks 1-2, in MainThread:\n  load (train.py:3)", "No stack of rank 3: no permission."]
        );
    }
}
