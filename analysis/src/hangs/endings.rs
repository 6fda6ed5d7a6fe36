//! Which ranks of a world that is gone ended first. A launcher ends the other workers once it has seen one fail.

use std::collections::BTreeMap;

use rangeshim_protocol::journal::Pulse;

use super::member::{Life, Member};

/// Processes that were ended together differ by one beat of their pulses at most, unless their machine is very busy.
const LIKELY_NS: u64 = Pulse::INTERVAL_NS * 3 / 2;
const CLEAR_NS: u64 = Pulse::INTERVAL_NS * 5 / 2;

/// Those that ended at work and clearly before most others of their machine. `is_awaited` tells whether another rank
/// has made a call that lacks theirs.
pub fn first_to_end(members: &[Member], is_awaited: impl Fn(usize) -> bool) -> Vec<usize> {
    let mut machines = BTreeMap::<u64, Vec<(u64, usize)>>::new();
    for (member, pulse) in members.iter().enumerate().map(|(at, it)| (at, it.journal.pulse)) {
        machines.entry(pulse.clock).or_default().push((pulse.latest_ns, member));
    }
    // Each machine has a first of its own, and a rank may exit early because it is done. So may a forked worker, which
    // leaves without `exit`.
    let is_done = |it: &Member| it.journal.joining.is_none() && it.journal.comms.iter().all(|comm| comm.ended);
    let needs_no_proof =
        |member: usize| machines.len() == 1 && members[member].life == Life::Killed && !is_done(&members[member]);
    let mut first = Vec::new();
    for mut endings in machines.values().cloned() {
        endings.sort_unstable();
        let gap_over = |margin| endings.windows(2).position(|pair| pair[1].0 - pair[0].0 > margin);
        let is_one_rank = |last: &usize| *last == 0 && is_awaited(endings[0].1);
        let gap = gap_over(LIKELY_NS).filter(is_one_rank).or_else(|| gap_over(CLEAR_NS));
        let early = gap.filter(|last| 2 * (last + 1) <= endings.len()).map_or(&[][..], |last| &endings[..=last]);
        // A peer that loses its connection to a dead rank can fail before the launcher has noticed either.
        let earliest = early.chunk_by(|one, next| next.0 - one.0 <= LIKELY_NS).next().unwrap_or_default();
        first.extend(earliest.iter().map(|(_, member)| *member));
    }
    first.retain(|it| {
        members[*it].has_ended() && !members[*it].had_been_waiting() && (needs_no_proof(*it) || is_awaited(*it))
    });
    first.sort_unstable();
    first
}
