//! Ranks that have all made their calls, but other calls or in another order. The blame goes to the odd ones out.

use std::collections::{BTreeMap, BTreeSet};

use super::cause::{Cause, MOST, Words};
use super::waits::{Obstacle, Waits};
use super::{VerdictKind, habits};
use crate::analysis::model::replay::{Part, Signature};

pub fn mismatch(words: &Words, calls: &[Part], obstacles: Vec<usize>) -> Cause {
    let mut by_signature = BTreeMap::<Signature, Vec<Part>>::new();
    for part in calls {
        by_signature.entry(Signature::of(words.call(*part))).or_default().push(*part);
    }
    let mut parties = Vec::from_iter(by_signature.into_values());
    parties.sort_by_key(|party| (party.len(), party.iter().map(|part| part.member).min()));
    let members_of = |parts: &[Part]| Vec::from_iter(parts.iter().map(|part| part.member));
    let culprits = match parties.as_slice() {
        [smaller @ .., largest] if smaller.iter().all(|party| party.len() < largest.len()) => {
            members_of(&smaller.concat())
        }
        _ => {
            let up_to = |part: &Part| (part.member, &words.members[part.member].journal.recent[..=part.at], false);
            habits::broken_by(&Vec::from_iter(calls.iter().map(up_to))).unwrap_or_else(|| members_of(calls))
        }
    };
    parties.sort_by_key(|party| !culprits.contains(&party[0].member));
    let reductions: BTreeSet<_> = calls.iter().filter_map(|part| words.call(*part).details.reduction).collect();
    let told = parties.iter().take(MOST).map(|party| {
        format!("{} called {}", words.named(&members_of(party)), words.call_text(party[0], reductions.len() > 1))
    });
    let (first, journal) = (words.call(calls[0]), &words.members[calls[0].member].journal);
    let what = if first.call.op.is_collective() { "collective" } else { "transfer" };
    let group = journal.comm(first.call.comm).map(|comm| words.group_text(comm.id)).unwrap_or_default();
    let text = format!("Mismatch at {what} #{}{group}: {}.", first.sequence, Vec::from_iter(told).join(", and "));
    Cause { kind: VerdictKind::Mismatch, culprits, members: Vec::new(), obstacles, text }
}

pub fn cycle(words: &Words, waits: &Waits, members: Vec<usize>, obstacles: Vec<usize>) -> Cause {
    let up_to = |member: &usize| {
        let journal = &words.members[*member].journal;
        let own = waits.holding(*member).filter_map(|obstacle| match obstacle {
            Obstacle::Operation(blocked) => blocked
                .waiting
                .get(blocked.waiting.partition_point(|part| part.member < *member))
                .map(|part| part.at + 1),
            Obstacle::Making { .. } => None,
        });
        let first = own.min();
        (*member, &journal.recent[..first.unwrap_or(journal.recent.len())], first.is_none())
    };
    let odd = minority(waits, &obstacles).or_else(|| habits::broken_by(&Vec::from_iter(members.iter().map(up_to))));
    let (mut member, mut seen, mut hops) = (odd.as_ref().unwrap_or(&members)[0], BTreeSet::new(), Vec::new());
    while seen.insert(member) && hops.len() < MOST {
        // The shortest way back, as far as the next rank shows it.
        let ways = waits.holding(member).flat_map(|it| it.awaited().iter().map(move |next| (it, *next)));
        let Some((obstacle, next)) = ways.min_by_key(|(_, next)| (!seen.contains(next), *next)) else { break };
        hops.push(format!("waits in {} for {}", words.obstacle_text(obstacle, member), words.named(&[next])));
        member = next;
    }
    let start = words.named(&odd.as_ref().unwrap_or(&members)[..1]);
    let blame = odd.as_ref().map(|odd| format!(" The odd one out is {}.", words.named(odd))).unwrap_or_default();
    let more = if hops.len() == MOST { ", and so on" } else { "" };
    let mut text = format!("Cycle: {start} {}{more}.{blame}", hops.join(", which "));
    // Ranks that have no communicator yet are in one world only because their numbers fit together.
    if members.iter().all(|member| words.members[*member].journal.comms.is_empty()) {
        text += " Or else they are of different launches, each of which lacks ranks.";
    }
    Cause { kind: VerdictKind::Cycle, culprits: odd.unwrap_or_else(|| members.clone()), members, obstacles, text }
}

/// The smaller party, if there are two and each waits for just the other.
fn minority(waits: &Waits, obstacles: &[usize]) -> Option<Vec<usize>> {
    let &[one, other] = obstacles else { return None };
    let mut parties = [one, other].map(|at| {
        let obstacle = &waits.obstacles[at];
        (BTreeSet::from_iter(obstacle.waiting()), BTreeSet::from_iter(obstacle.awaited().iter().copied()))
    });
    parties.sort_by_key(|(waiting, _)| waiting.len());
    let [(few, awaited_by_few), (many, awaited_by_many)] = parties;
    (few.len() < many.len() && few == awaited_by_many && many == awaited_by_few).then(|| Vec::from_iter(few))
}
