//! Which ranks ended first, in a job that is gone. A launcher ends the other workers once it has seen one fail.
//!
//! A heartbeat thread writes the time in each rank's journal. The last beat is the rank's time of death, to 25 ms, on
//! its own machine's clock:
//!
//! ```text
//! last beat, ms   rank 2: 100   rank 0: 400   rank 1: 410   rank 3: 420
//!                           ^^^^^^^^^^^^^^^ a clear gap, with at most half of the ranks before it: rank 2 was first
//! ```
//!
//! A rank that NCCL has told of a lost connection may abort at once, and so hide the gap. Such a *victim* is never
//! blamed, and its time of death only shows that the crash came before it:
//!
//! ```text
//! last beat, ms   rank 2: 100   rank 0, a victim: 125   rank 1: 150   rank 3: 160      rank 2 was first
//! ```

use std::collections::BTreeMap;

use rangeshim_protocol::journal::Liveness;
use rangeshim_protocol::life::Life;

use super::component::Component;
use super::waits::Waits;
use crate::job::Rank;
use crate::thresholds::{CLEARLY_EARLIER_NS, LIKELY_EARLIER_NS};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ending {
    last_beat_ns: u64,
    member: usize,
    /// Whether NCCL had told the rank that its connection to another rank was lost.
    is_victim: bool,
}

/// The ranks that ended in mid-work, and clearly before most other ranks on their machine.
pub fn first_to_end(component: &Component, waits: &Waits) -> Vec<usize> {
    // A journal that is only a periodic copy shows its rank as it was up to 20 s before its end. So the copy's last
    // heartbeat is not the time of death.
    if component.ranks.iter().any(|rank| matches!(rank.journal.liveness, Liveness::Copied(_))) {
        return Vec::new();
    }
    // A rank's last heartbeat is its time of death, but only the heartbeats of one machine's clock can be compared.
    let mut by_machine = BTreeMap::<u64, Vec<Ending>>::new();
    for (member, rank) in component.ranks.iter().enumerate() {
        let pulse = rank.journal.pulse;
        let ending = Ending { last_beat_ns: pulse.latest_ns, member, is_victim: pulse.has_lost_a_peer };
        by_machine.entry(pulse.clock).or_default().push(ending);
    }
    // On every machine some rank ends first, and a rank may leave early because it is done. So a rank that ended early
    // counts as having crashed only if another rank waits for it, or if it was killed in mid-work in a job that has
    // only one machine.
    let has_one_machine = by_machine.len() == 1;
    let has_crashed = |member: &usize| {
        let rank = component.ranks[*member];
        let was_killed_at_work = rank.life == Life::Killed && !has_ended_its_communicators(rank);
        !rank.ended_while_waiting()
            && !component.has_finished(rank)
            && (waits.is_awaited(*member) || (has_one_machine && was_killed_at_work))
    };
    let earliest =
        by_machine.into_values().flat_map(|endings| earliest_on_one_machine(endings, waits, has_one_machine));
    let mut first = Vec::from_iter(earliest.filter(has_crashed));
    first.sort_unstable();
    first
}

/// Whether `rank` has ended all its communicators and is making none. That tells a killed rank from a forked worker
/// that is done, which also looks killed since it leaves without `exit`.
fn has_ended_its_communicators(rank: &Rank) -> bool {
    rank.journal.joining.is_none() && rank.journal.comms.iter().all(|comm| comm.ended)
}

/// The ranks that ended before a clear gap among the times of death on one machine, if they are at most half of that
/// machine's ranks. Victims of a lost connection are left out, and so is whoever ended after one of them.
fn earliest_on_one_machine(mut all_endings: Vec<Ending>, waits: &Waits, is_only_machine: bool) -> Vec<usize> {
    all_endings.sort_unstable();
    let (victims, endings): (Vec<Ending>, Vec<Ending>) = all_endings.iter().partition(|ending| ending.is_victim);
    let Some(first) = endings.first() else { return Vec::new() };
    let gap_ns = |one: &Ending, next: &Ending| next.last_beat_ns.saturating_sub(one.last_beat_ns);
    if victims.first().is_some_and(|victim| gap_ns(victim, first) > LIKELY_EARLIER_NS) {
        return Vec::new();
    }
    // The first rank to end needs a smaller lead over the next to be blamed, if another rank waits for it or has lost a
    // connection.
    let is_missed = waits.is_awaited(first.member) || !victims.is_empty();
    let has_ended_alone = match (endings.get(1), victims.first()) {
        (Some(next), _) => gap_ns(first, next) > LIKELY_EARLIER_NS,
        // All other ranks here are victims. The peer that they lost may have been on another machine, if there is one.
        (None, Some(victim)) => is_only_machine || gap_ns(first, victim) > LIKELY_EARLIER_NS,
        (None, None) => false,
    };
    if is_missed && has_ended_alone {
        return vec![first.member];
    }
    let last_before_a_gap = endings.windows(2).position(|pair| gap_ns(&pair[0], &pair[1]) > CLEARLY_EARLIER_NS);
    let count = last_before_a_gap.map(|last| last + 1);
    let Some(count) = count.filter(|count| 2 * count <= all_endings.len()) else { return Vec::new() };
    // A peer that loses its connection to a dead rank can fail too, before the launcher has noticed either, and without
    // our seeing NCCL's error. So only the earliest cluster of deaths is blamed.
    let mut together = endings[..count].chunk_by(|one, next| gap_ns(one, next) <= LIKELY_EARLIER_NS);
    together.next().unwrap_or_default().iter().map(|ending| ending.member).collect()
}
