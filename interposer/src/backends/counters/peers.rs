//! Lets a pass begin only once its peers have arrived, and tells afterwards whether it waited for one.
//!
//! A kernel that comes first spins until the last member has arrived, and its counts include that. So each rank writes in
//! its journal when its stream reaches the operation, and a rank that takes a pass reads its peers' journals:
//!
//! ```text
//! time      0                     3 ms                3.1 ms
//! rank 0    ready, holds launch   starts its counters, launches      wait_ns: 0, late_peer: rank 1, by 3 ms
//! rank 1                          ready, launches
//! ```

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::{Arrival, Journal, PassLaunch};

use super::arrivals::{self, Meeting};
use crate::base::{clock, wait};
use crate::files::peers::{NodeJournal, open_journal};
use crate::state::rank::Rank;

/// A pass waits at most this long for a peer on this node to arrive at the collective.
const PATIENCE: Duration = Duration::from_secs(1);
/// Once a peer has failed to show up in this many passes in a row, passes on its communicator no longer wait for peers.
const MOST_VAIN_WAITS: u32 = 2;
/// A pass starts this much later for a peer whose arrival cannot be seen, or that still needs its turn on a shared GPU.
const HEAD_START_NS: u64 = 10_000_000;
/// Members of a communicator whose journals were not found are looked for again at this interval.
const SEARCH_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum PeerPlace {
    /// The peer is another rank of this process. Such a rank is held until the pass has opened, so it is never waited
    /// for.
    Sibling,
    /// The peer is in another process, which takes turns with this process on one GPU.
    SameGpu,
    OtherGpu,
}

/// Another member of a communicator, on this node.
struct NodePeer<J> {
    rank: u32,
    place: PeerPlace,
    /// The source of the peer's arrival time. It is first the path of the peer's journal, then that file when open, and
    /// then the arrival that was read from the file.
    evidence: J,
}

impl<J> NodePeer<J> {
    fn with<K>(&self, evidence: K) -> NodePeer<K> {
        NodePeer { rank: self.rank, place: self.place, evidence }
    }
}

/// The other members of a communicator that are on this node.
#[derive(Default)]
struct NodeMembers {
    found: Vec<NodePeer<PathBuf>>,
    searched: Option<Instant>,
    /// Whether a pass on this communicator has ended before.
    have_met: bool,
    /// In how many passes in a row some member has failed to show up.
    vain_waits: u32,
}

impl NodeMembers {
    fn is_whole(&self, meeting: Meeting) -> bool {
        self.found.len() >= meeting.others()
    }

    fn search(&mut self, rank: &Rank, meeting: Meeting) {
        self.found = members_on_node(rank, meeting.comm_id());
        self.searched = Some(Instant::now());
    }
}

/// The members on this node of each communicator, by the communicator's id.
#[derive(Default)]
pub struct MemberTable(HashMap<u64, NodeMembers>);

impl MemberTable {
    /// Opens the journals of the peers that take part in `meeting`, for one pass. Without a `meeting`, no peer can be
    /// watched.
    pub fn peers(&mut self, rank: &Rank, meeting: Option<Meeting>) -> Peers {
        let journal = rank.journal();
        let began = clock::now();
        let mut peers =
            Peers { journal, meeting, began, own: None, seen: Vec::new(), is_whole: false, is_patient: false };
        let Some(meeting) = meeting else { return peers };
        let members = self.0.entry(meeting.comm_id()).or_default();
        let is_due = members.searched.is_none_or(|searched| searched.elapsed() > SEARCH_EVERY);
        if is_due && !members.is_whole(meeting) {
            members.search(rank, meeting);
        }
        peers.own = rank.store.file().and_then(open_journal);
        peers.is_patient = members.vain_waits < MOST_VAIN_WAITS;
        peers.see(members, meeting);
        peers
    }

    /// Works out, after a pass of counters, whether its kernel waited for a peer. `launched` is when the kernel was
    /// launched. `skew_ns` is given if the pass also held kernels of other ranks of this process.
    pub fn judge(&mut self, rank: &Rank, mut peers: Peers, launched: Option<u64>, skew_ns: Option<u32>) -> PeerWait {
        let Some(meeting) = peers.meeting else { return PeerWait::default() };
        let members = self.0.entry(meeting.comm_id()).or_default();
        // At the first search, a peer may not yet have returned from making the communicator.
        if !std::mem::replace(&mut members.have_met, true) && !members.is_whole(meeting) {
            members.search(rank, meeting);
            peers.see(members, meeting);
        }
        let arrivals =
            Vec::from_iter(peers.seen.iter().map(|peer| peer.with(Arrival::read(&peer.evidence, meeting.operation))));
        let all_showed = arrivals.iter().all(|peer| peer.place == PeerPlace::Sibling || peer.evidence.is_some());
        members.vain_waits = if all_showed { 0 } else { members.vain_waits.saturating_add(1) };
        let ready = peers.own.as_ref().and_then(|file| Arrival::read(file, meeting.operation)).map(|own| own.ready);
        PeerWait::of(OwnTimes { ready, launched, skew_ns }, &arrivals, peers.is_whole)
    }
}

/// Finds the other members of the communicator `comm_id` among the journals of this node.
fn members_on_node(rank: &Rank, comm_id: u64) -> Vec<NodePeer<PathBuf>> {
    let (own, others): (Vec<_>, Vec<_>) =
        arrivals::neighbours(rank).into_iter().partition(|it| arrivals::is_of_rank(it, rank));
    let own_gpu = own.first().and_then(|own| own.journal.gpu);
    let mut members = Vec::new();
    for NodeJournal { file, journal } in others {
        if !journal.comms.iter().any(|comm| comm.id == comm_id) {
            continue;
        }
        let place = if journal.origin.pid == std::process::id() {
            PeerPlace::Sibling
        } else if journal.gpu == own_gpu {
            PeerPlace::SameGpu
        } else {
            PeerPlace::OtherGpu
        };
        members.push(NodePeer { rank: journal.identity.rank, place, evidence: file });
    }
    members
}

/// The other ranks of the collective that one pass of counters measures, as far as they are on this node.
pub struct Peers {
    journal: &'static Journal,
    meeting: Option<Meeting>,
    began: u64,
    own: Option<File>,
    seen: Vec<NodePeer<File>>,
    /// Whether `seen` has every other member of the communicator.
    is_whole: bool,
    is_patient: bool,
}

impl Peers {
    fn see(&mut self, members: &NodeMembers, meeting: Meeting) {
        let open = |peer: &NodePeer<PathBuf>| Some(peer.with(open_journal(&peer.evidence)?));
        self.seen = members.found.iter().filter_map(open).collect();
        self.is_whole = self.seen.len() == meeting.others();
    }

    pub fn set_launch(&self, launch: PassLaunch) {
        if let Some(meeting) = self.meeting {
            self.journal.set_launch(meeting.operation, launch);
        }
    }

    /// Reads the arrivals of the peers that are in other processes, as they are now.
    fn in_other_processes(&self) -> impl Iterator<Item = NodePeer<Option<Arrival>>> {
        let others = self.seen.iter().filter(|peer| peer.place != PeerPlace::Sibling);
        others.filter_map(|peer| Some(peer.with(Arrival::read(&peer.evidence, self.meeting?.operation))))
    }

    /// Before the counters start, waits for the peers to arrive. A peer that shares this GPU still needs its turn there, and
    /// one that was not seen may still be on its way, so those get a head start.
    pub fn await_arrival(&self) {
        let patience = if self.is_patient { PATIENCE } else { Duration::ZERO };
        let have_arrived = wait::until(patience, || self.in_other_processes().all(|peer| peer.evidence.is_some()));
        let sharing = self.in_other_processes().filter(|peer| peer.place == PeerPlace::SameGpu);
        let mut head_start_from = sharing.filter_map(|peer| Some(peer.evidence?.ready)).max();
        if !have_arrived || !self.is_whole {
            head_start_from = head_start_from.max(Some(self.began));
        }
        if let Some(from) = head_start_from {
            std::thread::sleep(Duration::from_nanos(HEAD_START_NS.saturating_sub(clock::now().saturating_sub(from))));
        }
    }

    /// Announces that this rank's counters have started, and waits for the peers that are still starting theirs, so
    /// that all launch the collective together. It spins, since a sleep would part the ranks again.
    pub fn start_together(&self) {
        self.set_launch(PassLaunch::At(clock::now()));
        let began = Instant::now();
        let is_held = |peer: NodePeer<Option<Arrival>>| peer.evidence.is_some_and(|arrival| arrival.start().is_none());
        while self.in_other_processes().any(is_held) && began.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
    }
}

/// When this rank reached the collective of a pass and when it launched, to compare with its peers' times.
struct OwnTimes {
    ready: Option<u64>,
    launched: Option<u64>,
    skew_ns: Option<u32>,
}

#[derive(Default)]
pub struct PeerWait {
    /// How long after this rank's launch the last peer arrived, if that is known.
    pub wait_ns: Option<u64>,
    /// The rank of the peer that was last to be ready, and by how many nanoseconds it was later than this rank.
    pub late_peer: Option<(u32, u64)>,
    /// Whether a peer was not even ready when this rank launched, so that the pass is worth taking again. Any other
    /// wait comes from ranks that were all held for a pass and started a little apart, as they would again.
    pub was_too_early: bool,
}

impl PeerWait {
    /// Works out how long this rank's kernel waited for its peers, and which peer was last, from when each rank arrived
    /// at the collective and launched. `is_whole` says that `peers` has every other member of the communicator.
    fn of(own: OwnTimes, peers: &[NodePeer<Option<Arrival>>], is_whole: bool) -> PeerWait {
        let wait_for = |peer: &NodePeer<Option<Arrival>>| match peer.place {
            PeerPlace::Sibling => own.skew_ns.map(u64::from),
            _ => Some(peer.evidence?.start()?.saturating_sub(own.launched?)),
        };
        let takes_turns = peers.iter().any(|peer| peer.place == PeerPlace::SameGpu);
        // A wait of 0 is known only if the kernel cannot have waited for an unseen peer, or for a turn on the GPU.
        let knows_all = is_whole && !takes_turns && peers.iter().all(|peer| wait_for(peer).is_some());
        // A peer that takes passes too is left out: it may be late only because its previous pass paused it for longer.
        let lateness = |peer: &NodePeer<Option<Arrival>>| {
            let arrival = peer.evidence.filter(|arrival| arrival.launch == PassLaunch::Unhindered)?;
            Some((peer.rank, arrival.ready.checked_sub(own.ready?)?))
        };
        let latest_peer = peers.iter().filter_map(lateness).max_by_key(|(_, late_ns)| *late_ns);
        let mut others = peers.iter().filter(|peer| peer.place != PeerPlace::Sibling);
        PeerWait {
            was_too_early: others.any(|peer| peer.evidence.map(|arrival| arrival.ready) > own.launched),
            wait_ns: peers.iter().filter_map(wait_for).max().filter(|wait| knows_all || *wait != 0),
            late_peer: if takes_turns { None } else { latest_peer },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This rank was ready at 1,000 and launched at 5,000. Its peers are ranks 1 and up.
    fn judged(peers: &[(PeerPlace, u64, PassLaunch)], is_whole: bool) -> (Option<u64>, Option<(u32, u64)>) {
        let peers = peers.iter().zip(1..).map(|(&(place, ready, launch), rank)| NodePeer {
            rank,
            place,
            evidence: Some(Arrival { ready, launch }),
        });
        let own = OwnTimes { ready: Some(1000), launched: Some(5000), skew_ns: Some(0) };
        let PeerWait { wait_ns, late_peer, .. } = PeerWait::of(own, &Vec::from_iter(peers), is_whole);
        (wait_ns, late_peer)
    }

    #[test]
    fn a_peer_that_is_late_is_named_and_is_waited_for_only_if_it_comes_after_the_launch() {
        let early = (PeerPlace::OtherGpu, 900, PassLaunch::Unhindered);
        let late = (PeerPlace::OtherGpu, 1200, PassLaunch::Unhindered);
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
