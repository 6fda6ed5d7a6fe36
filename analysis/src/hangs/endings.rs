//! Which ranks ended first, in a job that is gone. A launcher ends the other workers once it has seen one fail.
//!
//! A heartbeat thread writes the time in each rank's journal. The last beat is the rank's time of death, to 25 ms, on
//! its own machine's clock:
//!
//! ```text
//! last beat, ms   rank 2: 100   rank 0: 400   rank 1: 410   rank 3: 420
//!                           ^^^^^^^^^^^^^^^ a clear gap, with at most half of the ranks before it: rank 2 was first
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
        by_machine.entry(pulse.clock).or_default().push(Ending { last_beat_ns: pulse.latest_ns, member });
    }
    // On every machine some rank ends first, and a rank may leave early because it is done. So a rank that ended early
    // counts as having crashed only if another rank waits for it, or if it was killed in mid-work in a job that has
    // only one machine.
    let has_one_machine = by_machine.len() == 1;
    let has_crashed = |member: &usize| {
        let rank = component.ranks[*member];
        let was_killed_at_work = rank.life == Life::Killed && !has_ended_its_communicators(rank);
        !rank.ended_while_waiting() && (waits.is_awaited(*member) || (has_one_machine && was_killed_at_work))
    };
    let earliest = by_machine.into_values().flat_map(|endings| earliest_on_one_machine(endings, waits));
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
/// machine's ranks.
fn earliest_on_one_machine(mut endings: Vec<Ending>, waits: &Waits) -> Vec<usize> {
    endings.sort_unstable();
    let gap_ns = |one: &Ending, next: &Ending| next.last_beat_ns - one.last_beat_ns;
    let count_before_a_gap_over =
        |least_ns| endings.windows(2).position(|pair| gap_ns(&pair[0], &pair[1]) > least_ns).map(|last| last + 1);
    // The first rank to end needs a smaller lead over the next to be blamed, if it ended alone and another rank waits
    // for it.
    let is_one_awaited_rank =
        count_before_a_gap_over(LIKELY_EARLIER_NS) == Some(1) && waits.is_awaited(endings[0].member);
    let count = if is_one_awaited_rank { Some(1) } else { count_before_a_gap_over(CLEARLY_EARLIER_NS) };
    let Some(count) = count.filter(|count| 2 * count <= endings.len()) else { return Vec::new() };
    // A peer that loses its connection to a dead rank can fail too, before the launcher has noticed either. So only the
    // earliest cluster of deaths is blamed.
    let mut together = endings[..count].chunk_by(|one, next| gap_ns(one, next) <= LIKELY_EARLIER_NS);
    together.next().unwrap_or_default().iter().map(|ending| ending.member).collect()
}
