//! Compares the members of each communicator. All of it is about calls that the hosts have made:
//! a GPU may be further behind than its host.

use std::collections::{BTreeMap, HashMap, HashSet};

use rangeshim_protocol::journal::{self, RangeState, Snapshot};
use rangeshim_protocol::{Call, Ranks};

use super::named;

/// Findings of one kind that are shown. In a large job, one late rank makes many groups wait.
const SHOWN: usize = 8;

/// The latest collectives of all ranks, by communicator id and sequence number.
#[derive(Default)]
pub struct Comparison {
    first_seen: HashMap<u64, BTreeMap<u64, (u32, Call)>>,
    /// For each communicator, its earliest sequence number at which two ranks differ.
    mismatches: HashMap<u64, (u64, [(u32, Call); 2])>,
}

impl Comparison {
    pub fn add(&mut self, journal: &Snapshot) {
        for recent in journal.recent.iter().filter(|recent| recent.call.op.is_collective()) {
            let Some(comm) = journal.comm(recent.call.comm) else { continue };
            let this = (journal.identity.rank, recent.call);
            let other = *self.first_seen.entry(comm.id).or_default().entry(recent.sequence).or_insert(this);
            // Each rank numbers its communicators by itself.
            let differs = Call { comm: other.1.comm, ..this.1 } != other.1;
            if differs && self.mismatches.get(&comm.id).is_none_or(|(known, _)| recent.sequence < *known) {
                self.mismatches.insert(comm.id, (recent.sequence, [other.min(this), other.max(this)]));
            }
        }
    }

    /// `journals` are those of the latest launch, by rank.
    pub fn findings(&self, journals: &[Snapshot]) -> Vec<String> {
        let present: HashSet<_> = journals.iter().flat_map(|journal| &journal.comms).map(|comm| comm.id).collect();
        let mut mismatches: Vec<_> =
            self.mismatches.iter().filter(|(id, _)| present.contains(id)).map(|(_, found)| found).collect();
        mismatches.sort();
        let mismatches = mismatches.into_iter().map(|(sequence, [(one, its), (other, theirs)])| {
            format!("Mismatch at collective #{sequence}: rank {one} called {its}, and rank {other} called {theirs}.")
        });
        let ranks_where = |holds: fn(&Snapshot) -> bool, what: &str| {
            let ranks: Vec<_> =
                journals.iter().filter(|journal| holds(journal)).map(|journal| journal.identity.rank).collect();
            (!ranks.is_empty()).then(|| format!("{what}: {}.", named(&Ranks::of(ranks).to_string())))
        };
        let in_a_range = |journal: &Snapshot| journal.ranges.iter().any(|range| range.state == RangeState::Open);
        let absent = absent(journals).map(|ranks| format!("Not seen in NCCL: {}.", named(&ranks.to_string())));
        let others = [
            ranks_where(|journal| journal.joining, "Making a communicator"),
            absent,
            ranks_where(in_a_range, "Inside a range"),
        ];
        mismatches.take(SHOWN).chain(behind(journals)).chain(others.into_iter().flatten()).collect()
    }
}

/// The ranks that those who are making a communicator may be waiting for.
pub fn absent(journals: &[Snapshot]) -> Option<Ranks> {
    let waiting = journals.iter().filter(|journal| journal.joining);
    let world = waiting.filter_map(|journal| journal.identity.world_size).max()?.min(1 << 20);
    let has = |rank: &u32| journals.binary_search_by_key(rank, |journal| journal.identity.rank).is_ok();
    let absent: Vec<_> = (0..world).filter(|rank| !has(rank)).collect();
    (!absent.is_empty()).then(|| Ranks::of(absent))
}

/// For each communicator, the members that have made the fewest collective calls.
fn behind(journals: &[Snapshot]) -> Vec<String> {
    let (mut members, now) = (HashMap::<u64, BTreeMap<u64, Vec<_>>>::new(), journal::now());
    for journal in journals.iter().filter(|journal| !journal.is_stale(now)) {
        for comm in &journal.comms {
            members.entry(comm.id).or_default().entry(comm.collectives).or_default().push((
                journal.identity.rank,
                comm.index,
                comm,
            ));
        }
    }
    let mut findings: Vec<_> = members
        .values()
        .filter(|by_count| by_count.len() > 1)
        .filter_map(|by_count| {
            let ((fewest, late), (most, early)) = (by_count.first_key_value()?, by_count.last_key_value()?);
            let [late_ranks, early_ranks] = [late, early].map(|group| named(&Ranks::of(group.iter().map(|(rank, ..)| *rank)).to_string()));
            let latest = early[0].2.latest.map(|latest| format!(", up to {} #{}", latest.call, latest.sequence)).unwrap_or_default();
            let text = format!("Behind on comm={}: {late_ranks} made {fewest} of the {most} collective calls of {early_ranks}{latest}.", late[0].1);
            Some((late[0].0, text))
        })
        .collect();
    findings.sort();
    findings.into_iter().take(SHOWN).map(|(_, text)| text).collect()
}
