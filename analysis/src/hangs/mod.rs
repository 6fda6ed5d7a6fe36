//! Why a world hangs: replays its ranks' calls, and follows the waits to their roots.

mod cause;
mod causes;
mod disagreements;
mod endings;
mod habits;
pub mod member;
#[cfg(test)]
mod tests;
mod waits;

use rangeshim_protocol::{Call, Op, Ranks};
use serde::{Deserialize, Serialize};

use self::causes::Causes;
use self::member::Member;
use self::waits::{Obstacle, Root, Waits};
use super::model::replay::{self, Part};

/// NCCL has buffers of this size between two ranks, so a smaller send may end before its receive has begun.
const BUFFERED_BYTES: u64 = 4 << 20;

/// A rank that has made so many more sends to one peer is not held up by the first of them.
const LATER_SENDS: usize = 16;

/// One root cause. The field names are keys of `--format json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// Empty where the journals cannot tell.
    pub culprits: Vec<u32>,
    pub waiting: Vec<u32>,
    pub world: usize,
    pub text: String,
    /// Whether a rank that is alive is held up by it.
    #[serde(skip)]
    pub holds_a_live_rank: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VerdictKind {
    Missing,
    Mismatch,
    Cycle,
    Joining,
    Stuck,
}

/// `members` are those of the world numbered `world`, by rank.
pub fn diagnose(members: &[Member], world: usize) -> Vec<Verdict> {
    let journals: Vec<_> = members.iter().map(|member| &member.journal).collect();
    let play = |sends_are_buffered: bool| {
        let has_ended = |Part { member, at }| {
            let recent = &journals[member].recent[at];
            let is_buffered = recent.call.op == Op::Send && recent.call.size.is_some_and(|size| size <= BUFFERED_BYTES);
            members[member].is_past(recent) || (sends_are_buffered && is_buffered)
        };
        let outcome = replay::run(&journals, has_ended);
        (Waits::new(members, outcome.blocked), outcome.differing)
    };
    let (mut waits, mut differing) = play(false);
    // A cycle through a small send may never have held anyone up. If something later does, that is the cause.
    let sends = sends_in_cycles(members, &waits).into_iter();
    let fewest_repeats = sends.map(|send| repeats_of(members, send)).min().unwrap_or(0);
    if fewest_repeats > 0 {
        let (later, its_differing) = play(true);
        if fewest_repeats >= LATER_SENDS || has_other_roots(members, &later) {
            (waits, differing) = (later, its_differing);
        }
    }
    Causes::new(members, &waits, world).verdicts(&differing)
}

fn sends_in_cycles(members: &[Member], waits: &Waits) -> Vec<Part> {
    let obstacles = waits.roots().into_iter().flat_map(|root| match root {
        Root::Cycle { obstacles, .. } => obstacles,
        _ => Vec::new(),
    });
    let parts = obstacles.flat_map(|at| match &waits.obstacles[at] {
        Obstacle::Operation(blocked) => blocked.waiting.clone(),
        Obstacle::Making { .. } => Vec::new(),
    });
    parts.filter(|part| members[part.member].journal.recent[part.at].call.op == Op::Send).collect()
}

/// How often its rank has gone on to make the same send, as in a job that relies on the buffers in every step.
fn repeats_of(members: &[Member], Part { member, at }: Part) -> usize {
    let calls = &members[member].journal.recent[at..];
    calls[1..].iter().filter(|later| Call { size: calls[0].call.size, ..later.call } == calls[0].call).count()
}

/// Whether some rank that waits for nothing is at the root of a wait.
fn has_other_roots(members: &[Member], waits: &Waits) -> bool {
    waits.roots().iter().any(|root| matches!(root, Root::Rank(member) if !members[*member].is_held()))
}

/// `rank 3` or `ranks 0-2`.
pub fn named(ranks: impl IntoIterator<Item = u32>) -> String {
    const LONGEST: usize = 60;
    let ranks = Vec::from_iter(ranks);
    let list = Ranks::of(ranks.iter().copied()).to_string();
    match list.get(..LONGEST).and_then(|start| start.rsplit_once(',')) {
        Some((start, _)) => format!("{} ranks ({start},…)", ranks.len()),
        None => format!("{} {list}", if list.contains([',', '-']) { "ranks" } else { "rank" }),
    }
}
