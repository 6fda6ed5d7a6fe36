//! Where in its Python code each culprit is.

use std::collections::BTreeMap;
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
