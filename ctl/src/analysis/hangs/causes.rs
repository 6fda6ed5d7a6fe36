//! From the roots of the waits to verdicts: who is to blame for each, and a sentence that says so.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::Recent;

use super::member::{Life, Member};
use super::waits::{Obstacle, Root, Waits};
use super::{Kind, Verdict, endings, habits, named};
use crate::analysis::model::groups::Groups;
use crate::analysis::model::links::Link;
use crate::analysis::model::replay::{Part, Signature};

/// The most verdicts of one kind, and the most waits of a cycle that are spelled out.
const MOST: usize = 8;

pub struct Causes<'a> {
    members: &'a [Member],
    waits: &'a Waits,
    groups: Groups,
    world: usize,
}

/// A verdict before its victims are known. Ranks are given by their place among the members.
struct Cause {
    kind: Kind,
    culprits: Vec<usize>,
    /// What its victims wait for.
    members: Vec<usize>,
    obstacles: Vec<usize>,
    text: String,
}

impl<'a> Causes<'a> {
    pub fn new(members: &'a [Member], waits: &'a Waits, world: usize) -> Causes<'a> {
        let mut groups = Groups::default();
        members.iter().for_each(|member| groups.add(&member.journal, None));
        Causes { members, waits, groups, world }
    }

    /// `differing` are the calls of operations that have ended although they disagree.
    pub fn verdicts(&self, differing: &[Vec<Part>]) -> Vec<Verdict> {
        let mut verdicts = match self.crash() {
            Some(verdict) => vec![verdict],
            None => merged(self.of_roots()).into_iter().filter_map(|cause| self.verdict(cause)).collect(),
        };
        for cause in merged(differing.iter().map(|calls| self.mismatch(calls, Vec::new())).collect()) {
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
        let culprits =
            self.members.iter().all(Member::has_ended).then(|| endings::first_to_end(self.members, is_awaited))?;
        let how = if self.members[*culprits.first()?].life == Life::Killed { "died" } else { "exited" };
        let text = format!("Missing: {} {how} first, and the other ranks ended afterwards.", self.named(&culprits));
        let behind = self.waits.behind(&culprits, &[]);
        Some(self.with_victims(
            Cause { kind: Kind::Missing, culprits, members: Vec::new(), obstacles: Vec::new(), text },
            &behind,
        ))
    }

    fn of_roots(&self) -> Vec<Cause> {
        let (mut causes, mut missing, mut cycles) = (Vec::new(), BTreeMap::<Life, Vec<usize>>::new(), 0);
        // Ranks that have come to everything that they started, and are held up all the same.
        let is_stuck =
            |member: &usize| self.members[*member].is_stuck() && self.waits.holding(*member).next().is_none();
        let stuck: Vec<_> = (0..self.members.len()).filter(is_stuck).collect();
        for root in self.waits.roots() {
            match root {
                Root::Rank(member) if is_stuck(&member) => {}
                Root::Rank(member) => missing.entry(self.members[member].life).or_default().push(member),
                Root::Obstacle(at) => causes.extend(self.obstacle(at)),
                Root::Cycle { members, obstacles } if cycles < MOST => {
                    cycles += 1;
                    causes.push(self.cycle(members, obstacles));
                }
                Root::Cycle { .. } => {}
            }
        }
        // A rank may have died between making a call and running it.
        let killed =
            self.killed_beside(&Vec::from_iter(stuck.iter().copied().filter(|it| !self.members[*it].has_ended())));
        if !killed.is_empty() {
            missing.entry(Life::Killed).or_default().extend(&killed);
        }
        for (life, culprits) in missing {
            let also_behind = if life == Life::Killed && !killed.is_empty() { stuck.as_slice() } else { &[] };
            causes.extend(self.missing(life, culprits, also_behind));
        }
        if killed.is_empty() && !stuck.is_empty() {
            causes.push(self.stuck(stuck));
        }
        causes
    }

    /// `None` while the ranks concerned are still making calls.
    fn verdict(&self, cause: Cause) -> Option<Verdict> {
        let behind = self.waits.behind(&cause.members, &cause.obstacles);
        let is_at_rest = cause.members.iter().all(|member| self.members[*member].is_at_rest());
        let is_victim = |member: &&usize| cause.kind != Kind::Missing || !cause.culprits.contains(member);
        let waiting = || behind.iter().filter(is_victim).map(|it| &self.members[*it]).filter(|it| it.may_be_waiting());
        let is_certain = cause.kind == Kind::Mismatch || (is_at_rest && waiting().next().is_some());
        let holds_a_live_rank = is_at_rest && waiting().any(|it| it.life == Life::Alive && it.pause().is_some());
        is_certain.then(|| Verdict { holds_a_live_rank, ..self.with_victims(cause, &behind) })
    }

    fn with_victims(&self, cause: Cause, behind: &BTreeSet<usize>) -> Verdict {
        let culprits = BTreeSet::from_iter(cause.culprits);
        let ranks = |members: &mut dyn Iterator<Item = &usize>| members.map(|it| self.members[*it].rank()).collect();
        let (waiting, mut culprits): (_, Vec<_>) =
            (ranks(&mut behind.difference(&culprits)), ranks(&mut culprits.iter()));
        for obstacle in cause.obstacles.iter().filter(|_| cause.kind == Kind::Joining) {
            if let Obstacle::Making { unseen, .. } = &self.waits.obstacles[*obstacle] {
                culprits.extend(unseen);
            }
        }
        Verdict { kind: cause.kind, culprits, waiting, world: self.world, text: cause.text, holds_a_live_rank: false }
    }

    fn named(&self, members: &[usize]) -> String {
        named(members.iter().map(|member| self.members[*member].rank()))
    }

    fn call(&self, Part { member, at }: Part) -> &'a Recent {
        &self.members[member].journal.recent[at]
    }

    /// A call, with its reduction if that is asked for, and its site if that is known.
    fn call_text(&self, part: Part, with_reduction: bool) -> String {
        let (recent, sites) = (self.call(part), &self.members[part.member].journal.sites);
        let reduction =
            recent.details.reduction.filter(|_| with_reduction).map(|it| format!(" with {it:?}").to_lowercase());
        let site = recent.details.site.and_then(|id| sites.get(&id)).map(|site| format!(" at {}", site.short_text()));
        format!("{}{}{}", recent.call, reduction.unwrap_or_default(), site.unwrap_or_default())
    }

    fn group_text(&self, id: u64) -> String {
        self.groups.by_id(id).map_or_else(String::new, |group| format!(" ({group})"))
    }

    /// What `member` is doing in `obstacle`.
    fn obstacle_text(&self, obstacle: &Obstacle, member: usize) -> String {
        match obstacle {
            Obstacle::Operation(blocked) => {
                let own = blocked.waiting.iter().find(|part| part.member == member).unwrap_or(&blocked.waiting[0]);
                format!("{} #{}{}", self.call_text(*own, false), blocked.id.1, self.group_text(blocked.id.0.comm()))
            }
            Obstacle::Making { joining, .. } if joining.is_split => format!("a split{}", self.group_text(joining.id)),
            Obstacle::Making { joining, .. } if joining.nranks == 0 => "the making of a communicator".into(),
            Obstacle::Making { joining, .. } => format!("the making of a communicator of {} ranks", joining.nranks),
        }
    }

    fn killed_beside(&self, stuck: &[usize]) -> Vec<usize> {
        let comms = |member: usize| self.members[member].journal.comms.iter().filter(|it| !it.ended).map(|it| it.id);
        let theirs: BTreeSet<_> = stuck.iter().flat_map(|member| comms(*member)).collect();
        let died_at_work =
            |member: &usize| self.members[*member].life == Life::Killed && !self.members[*member].had_been_waiting();
        (0..self.members.len())
            .filter(died_at_work)
            .filter(|member| comms(*member).any(|id| theirs.contains(&id)))
            .collect()
    }

    fn missing(&self, life: Life, mut culprits: Vec<usize>, also_behind: &[usize]) -> Option<Cause> {
        // One that was ended in mid-step together with the others may have been about to come.
        let is_gone = self.members.iter().all(Member::has_ended);
        let was_cut_off = |it: &Member| is_gone && it.journal.pulse.is_some_and(|pulse| pulse.pause.is_none());
        culprits.retain(|member| self.members[*member].is_at_rest() && !was_cut_off(&self.members[*member]));
        culprits.sort_unstable();
        culprits.dedup();
        culprits.first()?;
        let obstacle = culprits.iter().find_map(|member| self.waits.awaiting(*member).next());
        let waiter = obstacle.and_then(|it| it.waiting().first().copied()).or(also_behind.first().copied())?;
        let is = if culprits.len() == 1 { "is" } else { "are" };
        let state = match life {
            Life::Alive => format!("{is} running outside NCCL"),
            Life::Unknown => format!("{is} no longer heard from"),
            _ if is_gone => "stayed outside NCCL until the job ended".into(),
            Life::Killed => "died first".into(),
            Life::Exited => "exited first".into(),
        };
        let (kind, awaited) = match obstacle {
            Some(obstacle) => {
                let kind = if matches!(obstacle, Obstacle::Making { .. }) { Kind::Joining } else { Kind::Missing };
                (kind, format!("{} of {}", self.obstacle_text(obstacle, waiter), self.named(&[waiter])))
            }
            None => (Kind::Missing, format!("the latest calls of {}", self.named(&[waiter]))),
        };
        let text = format!("{kind:?}: {} {state}, and never came to {awaited}.", self.named(&culprits));
        Some(Cause { kind, members: [&culprits, also_behind].concat(), culprits, obstacles: Vec::new(), text })
    }

    fn obstacle(&self, at: usize) -> Option<Cause> {
        let obstacle = &self.waits.obstacles[at];
        let (joining, present, unseen) = match obstacle {
            Obstacle::Operation(blocked) => {
                return blocked.is_mismatch.then(|| self.mismatch(&blocked.calls, vec![at]));
            }
            Obstacle::Making { joining, present, unseen, .. } => (joining, present, unseen),
        };
        let what = self.obstacle_text(obstacle, present[0]);
        let text = match (unseen.is_empty(), present.len() == joining.nranks as usize) {
            (false, _) => {
                format!("Joining: {} never reached NCCL, and never came to {what}.", named(unseen.iter().copied()))
            }
            (true, true) => format!("Joining: {what} does not end, although all have come to it."),
            (true, false) => {
                format!("Joining: only {} came to {what}, and nothing tells who else should.", self.named(present))
            }
        };
        Some(Cause { kind: Kind::Joining, culprits: Vec::new(), members: present.clone(), obstacles: vec![at], text })
    }

    fn mismatch(&self, calls: &[Part], obstacles: Vec<usize>) -> Cause {
        let mut by_signature = BTreeMap::<Signature, Vec<Part>>::new();
        for part in calls {
            by_signature.entry(Signature::of(self.call(*part))).or_default().push(*part);
        }
        let mut parties = Vec::from_iter(by_signature.into_values());
        parties.sort_by_key(|party| (party.len(), party.iter().map(|part| part.member).min()));
        let members_of = |parts: &[Part]| Vec::from_iter(parts.iter().map(|part| part.member));
        let culprits = match parties.as_slice() {
            [smaller @ .., largest] if smaller.iter().all(|party| party.len() < largest.len()) => {
                members_of(&smaller.concat())
            }
            _ => {
                let up_to = |part: &Part| (part.member, &self.members[part.member].journal.recent[..=part.at], false);
                habits::broken_by(&Vec::from_iter(calls.iter().map(up_to))).unwrap_or_else(|| members_of(calls))
            }
        };
        parties.sort_by_key(|party| !culprits.contains(&party[0].member));
        let reductions: BTreeSet<_> = calls.iter().filter_map(|part| self.call(*part).details.reduction).collect();
        let told = parties.iter().take(MOST).map(|party| {
            format!("{} called {}", self.named(&members_of(party)), self.call_text(party[0], reductions.len() > 1))
        });
        let (first, journal) = (self.call(calls[0]), &self.members[calls[0].member].journal);
        let link = journal.comm(first.call.comm).and_then(|comm| Link::of(&first.call, comm));
        let what = if first.call.op.is_collective() { "collective" } else { "transfer" };
        let group = link.map(|link| self.group_text(link.comm())).unwrap_or_default();
        let text = format!("Mismatch at {what} #{}{group}: {}.", first.sequence, Vec::from_iter(told).join(", and "));
        Cause { kind: Kind::Mismatch, culprits, members: Vec::new(), obstacles, text }
    }

    fn cycle(&self, members: Vec<usize>, obstacles: Vec<usize>) -> Cause {
        let up_to = |member: &usize| {
            let journal = &self.members[*member].journal;
            let own = self.waits.holding(*member).filter_map(|obstacle| match obstacle {
                Obstacle::Operation(blocked) => blocked
                    .waiting
                    .get(blocked.waiting.partition_point(|part| part.member < *member))
                    .map(|part| part.at + 1),
                Obstacle::Making { .. } => None,
            });
            let first = own.min();
            (*member, &journal.recent[..first.unwrap_or(journal.recent.len())], first.is_none())
        };
        let odd = self.minority(&obstacles).or_else(|| habits::broken_by(&Vec::from_iter(members.iter().map(up_to))));
        let (mut member, mut seen, mut hops) = (odd.as_ref().unwrap_or(&members)[0], BTreeSet::new(), Vec::new());
        while seen.insert(member) && hops.len() < MOST {
            // The shortest way back, as far as the next rank shows it.
            let ways = self.waits.holding(member).flat_map(|it| it.awaited().iter().map(move |next| (it, *next)));
            let Some((obstacle, next)) = ways.min_by_key(|(_, next)| (!seen.contains(next), *next)) else { break };
            hops.push(format!("waits in {} for {}", self.obstacle_text(obstacle, member), self.named(&[next])));
            member = next;
        }
        let start = self.named(&odd.as_ref().unwrap_or(&members)[..1]);
        let blame = odd.as_ref().map(|odd| format!(" The odd one out is {}.", self.named(odd))).unwrap_or_default();
        let more = if hops.len() == MOST { ", and so on" } else { "" };
        let text = format!("Cycle: {start} {}{more}.{blame}", hops.join(", which "));
        Cause { kind: Kind::Cycle, culprits: odd.unwrap_or_else(|| members.clone()), members, obstacles, text }
    }

    /// The smaller party, if there are two and each waits for just the other.
    fn minority(&self, obstacles: &[usize]) -> Option<Vec<usize>> {
        let &[one, other] = obstacles else { return None };
        let mut parties = [one, other].map(|at| {
            let obstacle = &self.waits.obstacles[at];
            (BTreeSet::from_iter(obstacle.waiting()), BTreeSet::from_iter(obstacle.awaited().iter().copied()))
        });
        parties.sort_by_key(|(waiting, _)| waiting.len());
        let [(few, awaited_by_few), (many, awaited_by_many)] = parties;
        (few.len() < many.len() && few == awaited_by_many && many == awaited_by_few).then(|| Vec::from_iter(few))
    }

    fn stuck(&self, stuck: Vec<usize>) -> Cause {
        let inside: Vec<_> = stuck
            .iter()
            .copied()
            .filter(|it| self.members[*it].pause().is_some_and(|pause| pause.is_inside_nccl))
            .collect();
        let on_gpu: Vec<_> = stuck.iter().copied().filter(|it| inside.binary_search(it).is_err()).collect();
        let places = [(&inside, "inside an NCCL call"), (&on_gpu, "with work on the GPU")];
        let told =
            places.iter().filter(|(who, _)| !who.is_empty()).map(|(who, place)| format!("{} {place}", self.named(who)));
        let text = format!(
            "Stuck: {}, although all that have a journal have come. Look for a fault in the network or a GPU, or for a kernel that never ends.",
            Vec::from_iter(told).join(", and ")
        );
        // A call that has not returned has launched nothing, so its peers' kernels wait for it.
        let culprits = match (inside.is_empty(), on_gpu.is_empty()) {
            (false, false) => inside,
            _ if stuck.len() < self.members.len() => stuck.clone(),
            _ => Vec::new(),
        };
        Cause { kind: Kind::Stuck, culprits, members: stuck, obstacles: Vec::new(), text }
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
