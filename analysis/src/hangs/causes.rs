//! From the roots of the waits to verdicts: who is to blame for each, and a sentence that says so.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::cause::{Cause, MOST, Words};
use super::member::{Life, Member};
use super::waits::{Obstacle, Root, Waits};
use super::{Verdict, VerdictKind, disagreements, endings, named};
use crate::analysis::model::replay::Part;

const LOOK_FOR: &str = "Look for a fault in the network or a GPU, or for a kernel that never ends.";

pub struct Causes<'a> {
    members: &'a [Member],
    waits: &'a Waits,
    words: Words<'a>,
    world: usize,
}

impl<'a> Causes<'a> {
    pub fn new(members: &'a [Member], waits: &'a Waits, world: usize) -> Causes<'a> {
        Causes { members, waits, words: Words::new(members), world }
    }

    /// `differing` are the calls of operations that have ended although they disagree.
    pub fn verdicts(&self, differing: &[Vec<Part>]) -> Vec<Verdict> {
        let mut verdicts = match self.crash() {
            Some(verdict) => vec![verdict],
            None => merged(self.of_roots()).into_iter().filter_map(|cause| self.verdict(cause)).collect(),
        };
        for cause in
            merged(differing.iter().map(|calls| disagreements::mismatch(&self.words, calls, Vec::new())).collect())
        {
            let verdict = self.with_victims(cause, &BTreeSet::new());
            if !verdicts.iter().any(|known| (known.kind, &known.culprits) == (verdict.kind, &verdict.culprits)) {
                verdicts.push(verdict);
            }
        }
        verdicts
    }

    /// If the whole world has ended after some of its ranks did, the others were cut off wherever they happened to be.
    fn crash(&self) -> Option<Verdict> {
        let is_awaited = |member| self.waits.awaiting(member).next().is_some();
        let culprits = self.waits.is_gone.then(|| endings::first_to_end(self.members, is_awaited))?;
        let how = if self.members[*culprits.first()?].life == Life::Killed { "died" } else { "exited" };
        let text =
            format!("Missing: {} {how} first, and the other ranks ended afterwards.", self.words.named(&culprits));
        let behind = self.waits.behind(&culprits, &[]);
        Some(self.with_victims(
            Cause { kind: VerdictKind::Missing, culprits, members: Vec::new(), obstacles: Vec::new(), text },
            &behind,
        ))
    }

    fn of_roots(&self) -> Vec<Cause> {
        let (mut causes, mut missing, mut cycles) = (Vec::new(), BTreeMap::<Life, Vec<usize>>::new(), 0);
        // Ranks that have come to everything that they started, and are held up all the same.
        let is_stuck = |member: &usize| {
            let may_be = self.waits.is_gone || matches!(self.members[*member].life, Life::Alive | Life::Unknown);
            may_be && self.members[*member].is_stuck() && self.waits.holding(*member).next().is_none()
        };
        let stuck: Vec<_> = (0..self.members.len()).filter(is_stuck).collect();
        for root in self.waits.roots() {
            match root {
                Root::Rank(member) if is_stuck(&member) => {}
                Root::Rank(member) => missing.entry(self.members[member].life).or_default().push(member),
                Root::Obstacle(at) => causes.extend(self.obstacle(at)),
                Root::Cycle { members, obstacles } if cycles < MOST => {
                    cycles += 1;
                    causes.push(disagreements::cycle(&self.words, self.waits, members, obstacles));
                }
                Root::Cycle { .. } => {}
            }
        }
        // A rank may have died between making a call and running it.
        let halted = self.halted_beside(&stuck);
        for member in &halted {
            missing.entry(self.members[*member].life).or_default().push(*member);
        }
        for (life, culprits) in missing {
            let also_behind = if culprits.iter().any(|it| halted.contains(it)) { stuck.as_slice() } else { &[] };
            causes.extend(self.missing(life, culprits, also_behind));
        }
        if halted.is_empty() && !stuck.is_empty() {
            causes.push(self.stuck(stuck));
        }
        causes
    }

    /// `None` while the ranks concerned are still making calls.
    fn verdict(&self, cause: Cause) -> Option<Verdict> {
        let behind = self.waits.behind(&cause.members, &cause.obstacles);
        let is_at_rest = cause.members.iter().all(|member| self.members[*member].is_at_rest());
        let is_victim = |member: &&usize| cause.kind != VerdictKind::Missing || !cause.culprits.contains(member);
        let waiting = || behind.iter().filter(is_victim).map(|it| &self.members[*it]).filter(|it| it.may_be_waiting());
        let is_certain = cause.kind == VerdictKind::Mismatch || (is_at_rest && waiting().next().is_some());
        let may_await_unseen = cause.kind == VerdictKind::Stuck && self.lack_a_peers_journal(&cause.members);
        let holds_a_live_rank =
            is_at_rest && !may_await_unseen && waiting().any(|it| it.life == Life::Alive && it.pause().is_some());
        is_certain.then(|| Verdict { holds_a_live_rank, ..self.with_victims(cause, &behind) })
    }

    /// Whether some member of a communicator that these use has no journal. That one may only be at work on something else.
    fn lack_a_peers_journal(&self, users: &[usize]) -> bool {
        let mut seen = HashMap::<u64, u32>::new();
        for comm in self.members.iter().flat_map(|member| &member.journal.comms) {
            *seen.entry(comm.id).or_default() += 1;
        }
        users.iter().map(|user| &self.members[*user]).any(|user| {
            // A journal that is there may have no room for all its communicators.
            let is_world_larger =
                |nranks: u32| user.journal.identity.world_size.unwrap_or(0).max(nranks) as usize > self.members.len();
            user.journal
                .comms
                .iter()
                .any(|comm| seen[&comm.id] < comm.nranks && is_world_larger(comm.nranks) && !user.has_left(comm))
        })
    }

    fn with_victims(&self, cause: Cause, behind: &BTreeSet<usize>) -> Verdict {
        let culprits = BTreeSet::from_iter(cause.culprits);
        let ranks = |members: &mut dyn Iterator<Item = &usize>| members.map(|it| self.members[*it].rank()).collect();
        let (waiting, mut culprits): (_, Vec<_>) =
            (ranks(&mut behind.difference(&culprits)), ranks(&mut culprits.iter()));
        for obstacle in cause.obstacles.iter().filter(|_| cause.kind == VerdictKind::Joining) {
            if let Obstacle::Making { unseen, .. } = &self.waits.obstacles[*obstacle] {
                culprits.extend(unseen);
            }
        }
        Verdict { kind: cause.kind, culprits, waiting, world: self.world, text: cause.text, holds_a_live_rank: false }
    }

    /// The ranks that were killed or frozen at work, in a communicator that one of the `stuck` still uses.
    fn halted_beside(&self, stuck: &[usize]) -> Vec<usize> {
        let is_halted = |it: &Member| it.life == Life::Frozen || (it.life == Life::Killed && !it.had_been_waiting());
        let mut halted = Vec::from_iter((0..self.members.len()).filter(|it| is_halted(&self.members[*it])));
        let waiters = stuck.iter().map(|it| &self.members[*it]).filter(|it| !halted.is_empty() && !it.has_ended());
        let in_use: BTreeSet<_> = waiters
            .flat_map(|it| it.journal.comms.iter().filter(|comm| !it.has_left(comm)).map(|comm| comm.id))
            .collect();
        halted.retain(|it| self.members[*it].journal.comms.iter().any(|comm| !comm.ended && in_use.contains(&comm.id)));
        halted
    }

    fn missing(&self, life: Life, mut culprits: Vec<usize>, also_behind: &[usize]) -> Option<Cause> {
        // One that was ended in mid-step together with the others may have been about to come.
        let is_gone = self.waits.is_gone;
        let was_cut_off = |it: &Member| is_gone && it.pause().is_none();
        culprits.retain(|member| self.members[*member].is_at_rest() && !was_cut_off(&self.members[*member]));
        culprits.sort_unstable();
        culprits.dedup();
        culprits.first()?;
        let obstacle = culprits.iter().find_map(|member| self.waits.awaiting(*member).next());
        let waiter = obstacle.and_then(|it| it.waiting().first().copied()).or(also_behind.first().copied())?;
        let is = if culprits.len() == 1 { "is" } else { "are" };
        let state = match life {
            Life::Alive => format!("{is} running outside NCCL"),
            Life::Frozen => format!("{is} stopped or frozen"),
            Life::Unknown => format!("{is} no longer heard from"),
            _ if is_gone => "stayed outside NCCL until the job ended".into(),
            Life::Killed => "died first".into(),
            Life::Exited => "exited first".into(),
        };
        let (kind, awaited) = match obstacle {
            Some(obstacle) => {
                let kind = if matches!(obstacle, Obstacle::Making { .. }) {
                    VerdictKind::Joining
                } else {
                    VerdictKind::Missing
                };
                (kind, self.words.missed_text(obstacle, waiter, &culprits))
            }
            None => (VerdictKind::Missing, format!("the latest calls of {}", self.words.named(&[waiter]))),
        };
        let absent =
            Vec::from_iter(culprits.iter().copied().filter(|it| obstacle.is_none_or(|at| at.awaited().contains(it))));
        let who = if absent == culprits { String::new() } else { format!(" {}", self.words.named(&absent)) };
        let mut text = format!("{kind:?}: {} {state}, and{who} never came to {awaited}.", self.words.named(&culprits));
        if absent.len() > 1 && obstacle.is_some_and(|it| kind == VerdictKind::Missing && it.waiting().len() == 1) {
            text += &format!(" Or else {} has made one call more than the rest.", self.words.named(&[waiter]));
        }
        Some(Cause { kind, members: [&culprits, also_behind].concat(), culprits, obstacles: Vec::new(), text })
    }

    fn obstacle(&self, at: usize) -> Option<Cause> {
        let obstacle = &self.waits.obstacles[at];
        let (joining, present, unseen) = match obstacle {
            Obstacle::Operation(blocked) => {
                return blocked.is_mismatch.then(|| disagreements::mismatch(&self.words, &blocked.calls, vec![at]));
            }
            Obstacle::Making { joining, present, unseen, .. } => (joining, present, unseen),
        };
        let what = self.words.obstacle_text(obstacle, present[0]);
        let text = match (unseen.is_empty(), present.len() == joining.nranks as usize) {
            (false, _) => {
                format!("Joining: {} never reached NCCL, and never came to {what}.", named(unseen.iter().copied()))
            }
            (true, true) => format!("Joining: {what} does not end, although all have come to it."),
            (true, false) => {
                format!(
                    "Joining: only {} came to {what}, and nothing tells who else should.",
                    self.words.named(present)
                )
            }
        };
        Some(Cause {
            kind: VerdictKind::Joining,
            culprits: Vec::new(),
            members: present.clone(),
            obstacles: vec![at],
            text,
        })
    }

    fn stuck(&self, stuck: Vec<usize>) -> Cause {
        let inside: Vec<_> = stuck
            .iter()
            .copied()
            .filter(|it| self.members[*it].pause().is_some_and(|pause| pause.is_inside_nccl))
            .collect();
        let on_gpu: Vec<_> = stuck.iter().copied().filter(|it| inside.binary_search(it).is_err()).collect();
        let places = [(&inside, "inside an NCCL call"), (&on_gpu, "with work on the GPU")];
        let told = places
            .iter()
            .filter(|(who, _)| !who.is_empty())
            .map(|(who, place)| format!("{} {place}", self.words.named(who)));
        let is_part = stuck.len() < self.members.len();
        let is_awaited = stuck.iter().any(|member| self.waits.awaiting(*member).next().is_some());
        let (culprits, rest) = match (inside.is_empty(), on_gpu.is_empty()) {
            _ if self.lack_a_peers_journal(&stuck) => {
                (Vec::new(), "A peer has no journal, and may be all that holds this up.")
            }
            // A call that has not returned has launched nothing, so its peers' kernels wait for it.
            (false, false) => (inside.clone(), LOOK_FOR),
            (false, true) if is_part => (Vec::new(), "Nothing tells for whom; it may be making a communicator."),
            // The few that are further on may wait at the same place, or have made a call too many long ago.
            _ if is_awaited && 2 * stuck.len() > self.members.len() => (Vec::new(), LOOK_FOR),
            _ if is_part => (stuck.clone(), LOOK_FOR),
            _ => (Vec::new(), LOOK_FOR),
        };
        let level = if is_awaited || rest != LOOK_FOR { "" } else { ", although all that have a journal have come" };
        let text = format!("Stuck: {}{level}. {rest}", Vec::from_iter(told).join(", and "));
        Cause { kind: VerdictKind::Stuck, culprits, members: stuck, obstacles: Vec::new(), text }
    }
}

/// One cause for each kind and set of culprits, and no more than a screen holds.
fn merged(causes: Vec<Cause>) -> Vec<Cause> {
    let mut merged = Vec::<Cause>::new();
    for cause in causes {
        if let Some(known) =
            merged.iter_mut().find(|known| (known.kind, &known.culprits) == (cause.kind, &cause.culprits))
        {
            known.members.extend(cause.members);
            known.obstacles.extend(cause.obstacles);
        } else if merged.iter().filter(|known| known.kind == cause.kind).count() < MOST {
            merged.push(cause);
        }
    }
    merged
}
