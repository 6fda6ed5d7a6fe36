//! Which ranks of a world that is gone ended first. A launcher ends the other workers once it has seen one fail.

use std::collections::BTreeMap;

use super::member::{Life, Member};

/// Three beats of a journal's pulse. Processes that were ended together differ by one.
const MARGIN_NS: u64 = 75_000_000;

/// Those that ended at work and clearly before most others of their machine. `is_awaited` tells whether another rank
/// has made a call that lacks theirs.
pub fn first_to_end(members: &[Member], is_awaited: impl Fn(usize) -> bool) -> Vec<usize> {
    let mut machines = BTreeMap::<u64, Vec<(u64, usize)>>::new();
    for (member, pulse) in members.iter().enumerate().filter_map(|(at, it)| Some((at, it.journal.pulse?))) {
        machines.entry(pulse.machine).or_default().push((pulse.latest_ns, member));
    }
    // Each machine has a first of its own, and a rank may exit early because it is done.
    let needs_no_proof = |member: usize| machines.len() == 1 && members[member].life == Life::Killed;
    let mut first = Vec::new();
    for mut endings in machines.values().cloned() {
        endings.sort_unstable();
        let gap = endings.windows(2).position(|pair| pair[1].0 - pair[0].0 > MARGIN_NS);
        let early = gap.filter(|last| 2 * (last + 1) <= endings.len()).map_or(&[][..], |last| &endings[..=last]);
        first.extend(early.iter().map(|(_, member)| *member));
    }
    first.retain(|it| {
        members[*it].has_ended() && !members[*it].had_been_waiting() && (needs_no_proof(*it) || is_awaited(*it))
    });
    first.sort_unstable();
    first
}
