//! Lets a pass begin only once its peers have arrived, and tells afterwards whether it waited for one.
//!
//! A kernel that comes first spins until the last member has arrived, and its counts include that.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::{Arrival, Journal, PassLaunch};

use super::arrivals::{self, Meeting};
use crate::base::{clock, wait};
use crate::state::rank::Rank;

/// The longest wait for a peer on this node.
const PATIENCE: Duration = Duration::from_secs(1);
/// After so many such waits in a row for a peer that never showed, its communicator is not waited for.
const MOST_VAIN_WAITS: u32 = 2;
/// What a peer is given whose arrival cannot be seen, or that still needs its turn on the GPU once it has arrived.
const HEAD_START_NS: u64 = 10_000_000;
/// How often members that were not found are looked for again.
const SEARCH_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum PeerPlace {
    /// In this process. It is held until the pass has opened, so it is never waited for.
    Sibling,
    /// In another process that takes turns with this one on a GPU.
    SameGpu,
    OtherGpu,
}

/// The other members of a communicator that are on this node.
#[derive(Default)]
struct NodeMembers {
    found: Vec<(u32, PeerPlace, PathBuf)>,
    searched: Option<Instant>,
    /// Whether a pass with them has ended.
    have_met: bool,
    vain_waits: u32,
}

impl NodeMembers {
    fn is_whole(&self, meeting: Meeting) -> bool {
        self.found.len() >= meeting.others()
    }

    fn search(&mut self, rank: &Rank, meeting: Meeting) {
        (self.found, self.searched) = (members_on_node(rank, meeting.comm_id()), Some(Instant::now()));
    }
}

/// By a communicator's id.
#[derive(Default)]
pub struct MemberTable(HashMap<u64, NodeMembers>);

impl MemberTable {
    /// The peers of a pass. Without a `meeting`, none of them can be seen.
    pub fn peers(&mut self, rank: &Rank, meeting: Option<Meeting>) -> Peers {
        let (journal, began) = (rank.journal(), clock::now());
        let mut peers =
            Peers { journal, meeting, began, own: None, seen: Vec::new(), is_whole: false, is_patient: false };
        let Some(meeting) = meeting else { return peers };
        let members = self.0.entry(meeting.comm_id()).or_default();
        let is_due = members.searched.is_none_or(|searched| searched.elapsed() > SEARCH_EVERY);
        if is_due && !members.is_whole(meeting) {
            members.search(rank, meeting);
        }
        peers.own = rank.store.file().and_then(|file| File::open(file).ok());
        peers.is_patient = members.vain_waits < MOST_VAIN_WAITS;
        peers.see(members, meeting);
        peers
    }

    /// After the pass, which was `launched` at that time. `skew_ns` is given if it held the kernels of siblings.
    pub fn judge(&mut self, rank: &Rank, mut peers: Peers, launched: Option<u64>, skew_ns: Option<u32>) -> PeerWait {
        let Some(meeting) = peers.meeting else { return PeerWait::default() };
        let members = self.0.entry(meeting.comm_id()).or_default();
        // Before their first meeting, a peer may not yet have returned from making the communicator.
        if !std::mem::replace(&mut members.have_met, true) && !members.is_whole(meeting) {
            members.search(rank, meeting);
            peers.see(members, meeting);
        }
        let arrivals = Vec::from_iter(
            peers.seen.iter().map(|(rank, place, file)| (*rank, *place, Arrival::read(file, meeting.operation))),
        );
        let all_showed = arrivals.iter().all(|(_, place, arrival)| *place == PeerPlace::Sibling || arrival.is_some());
        members.vain_waits = if all_showed { 0 } else { members.vain_waits.saturating_add(1) };
        let ready = peers.own.as_ref().and_then(|file| Arrival::read(file, meeting.operation)).map(|own| own.ready);
        PeerWait::of(OwnTimes { ready, launched, skew_ns }, &arrivals, peers.is_whole)
    }
}

fn members_on_node(rank: &Rank, comm_id: u64) -> Vec<(u32, PeerPlace, PathBuf)> {
    let (own, others): (Vec<_>, Vec<_>) =
        arrivals::neighbours(rank).into_iter().partition(|(file, _)| Some(&**file) == rank.store.file());
    let gpu = own.first().and_then(|(_, journal)| journal.gpu);
    let members = others.into_iter().filter(|(_, journal)| journal.comms.iter().any(|comm| comm.id == comm_id));
    members
        .map(|(file, journal)| match () {
            () if journal.origin.pid == std::process::id() => (journal.identity.rank, PeerPlace::Sibling, file),
            () if journal.gpu == gpu => (journal.identity.rank, PeerPlace::SameGpu, file),
            () => (journal.identity.rank, PeerPlace::OtherGpu, file),
        })
        .collect()
}

/// The peers of one pass.
pub struct Peers {
    journal: &'static Journal,
    meeting: Option<Meeting>,
    began: u64,
    own: Option<File>,
    seen: Vec<(u32, PeerPlace, File)>,
    /// Whether those are all of them.
    is_whole: bool,
    is_patient: bool,
}

impl Peers {
    fn see(&mut self, members: &NodeMembers, meeting: Meeting) {
        let open = |(rank, place, file): &(u32, PeerPlace, PathBuf)| Some((*rank, *place, File::open(file).ok()?));
        self.seen = members.found.iter().filter_map(open).collect();
        self.is_whole = self.seen.len() == meeting.others();
    }

    pub fn set_launch(&self, launch: PassLaunch) {
        if let Some(meeting) = self.meeting {
            self.journal.set_launch(meeting.operation, launch);
        }
    }

    fn in_other_processes(&self) -> impl Iterator<Item = (PeerPlace, Option<Arrival>)> {
        let others = self.seen.iter().filter(|(_, place, _)| *place != PeerPlace::Sibling);
        others.filter_map(|(_, place, file)| Some((*place, Arrival::read(file, self.meeting?.operation))))
    }

    /// Before the counters start.
    pub fn await_arrival(&self) {
        let patience = if self.is_patient { PATIENCE } else { Duration::ZERO };
        let have_arrived = wait::until(patience, || self.in_other_processes().all(|(_, arrival)| arrival.is_some()));
        let sharing = self.in_other_processes().filter(|(place, _)| *place == PeerPlace::SameGpu);
        let latest = sharing.filter_map(|(_, arrival)| Some(arrival?.ready));
        if let Some(from) = latest.chain((!have_arrived || !self.is_whole).then_some(self.began)).max() {
            std::thread::sleep(Duration::from_nanos(HEAD_START_NS.saturating_sub(clock::now().saturating_sub(from))));
        }
    }

    /// After the counters have started, waits for the peers that are starting theirs. A sleep would part them again.
    pub fn start_together(&self) {
        self.set_launch(PassLaunch::At(clock::now()));
        let (began, is_held) =
            (Instant::now(), |(_, arrival): (_, Option<Arrival>)| arrival.is_some_and(|it| it.start().is_none()));
        while self.in_other_processes().any(is_held) && began.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
    }
}

/// This rank's part in a pass.
struct OwnTimes {
    ready: Option<u64>,
    launched: Option<u64>,
    skew_ns: Option<u32>,
}

#[derive(Default)]
pub struct PeerWait {
    /// These two are as in a `Pass`.
    pub wait_ns: Option<u64>,
    pub late_peer: Option<(u32, u64)>,
    /// Whether a peer was not even ready at the launch. Otherwise any wait comes from ranks that were all held for a
    /// pass and started a little apart, as they would again.
    pub was_too_early: bool,
}

impl PeerWait {
    fn of(own: OwnTimes, peers: &[(u32, PeerPlace, Option<Arrival>)], is_whole: bool) -> PeerWait {
        let wait_for = |&(_, place, arrival): &(u32, PeerPlace, Option<Arrival>)| match place {
            PeerPlace::Sibling => own.skew_ns.map(u64::from),
            _ => Some(arrival?.start()?.saturating_sub(own.launched?)),
        };
        let has_turns = peers.iter().any(|(_, place, _)| *place == PeerPlace::SameGpu);
        // Otherwise it may also have waited for a peer that was not seen, or for one's turn.
        let is_all = is_whole && !has_turns && peers.iter().all(|peer| wait_for(peer).is_some());
        // A peer that takes passes too may be late only because its last one paused it longer.
        let lateness = peers.iter().filter_map(|(rank, _, arrival)| {
            Some((*rank, arrival.filter(|it| it.launch == PassLaunch::Unhindered)?.ready.checked_sub(own.ready?)?))
        });
        let mut others = peers.iter().filter(|(_, place, _)| *place != PeerPlace::Sibling);
        PeerWait {
            was_too_early: others.any(|(.., arrival)| arrival.map(|it| it.ready) > own.launched),
            wait_ns: peers.iter().filter_map(wait_for).max().filter(|wait| is_all || *wait != 0),
            late_peer: lateness.max_by_key(|(_, late_ns)| *late_ns).filter(|_| !has_turns),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This rank was ready at 1,000 and launched at 5,000. Its peers are ranks 1 and up.
    fn judged(peers: &[(PeerPlace, u64, PassLaunch)], is_whole: bool) -> (Option<u64>, Option<(u32, u64)>) {
        let peers =
            peers.iter().zip(1..).map(|(&(place, ready, launch), rank)| (rank, place, Some(Arrival { ready, launch })));
        let own = OwnTimes { ready: Some(1000), launched: Some(5000), skew_ns: Some(0) };
        let PeerWait { wait_ns, late_peer, .. } = PeerWait::of(own, &Vec::from_iter(peers), is_whole);
        (wait_ns, late_peer)
    }

    #[test]
    fn a_peer_that_is_late_is_named_and_is_waited_for_only_if_it_comes_after_the_launch() {
        let (early, late) =
            ((PeerPlace::OtherGpu, 900, PassLaunch::Unhindered), (PeerPlace::OtherGpu, 1200, PassLaunch::Unhindered));
        assert_eq!(
            [judged(&[early], true), judged(&[early, late], true)],
            [(Some(0), None), (Some(0), Some((2, 200)))]
        );
        assert_eq!(judged(&[(PeerPlace::OtherGpu, 1200, PassLaunch::At(5300))], true), (Some(300), None));
        assert_eq!(judged(&[(PeerPlace::Sibling, 9000, PassLaunch::Unhindered)], true), (Some(0), Some((1, 8000))));
    }

    #[test]
    fn no_wait_is_known_only_if_every_peer_is_seen_and_has_a_gpu_of_its_own() {
        assert_eq!(judged(&[(PeerPlace::OtherGpu, 900, PassLaunch::Unhindered)], false), (None, None));
        assert_eq!(judged(&[(PeerPlace::OtherGpu, 900, PassLaunch::Held)], true), (None, None));
        assert_eq!(judged(&[(PeerPlace::SameGpu, 1200, PassLaunch::Unhindered)], true), (None, None));
        assert_eq!(judged(&[(PeerPlace::SameGpu, 6000, PassLaunch::Unhindered)], false), (Some(1000), None));
    }
}
