//! Delays a pass of counter collection until the collective's other ranks on this node (its peers) have reached the
//! collective, and tells afterwards whether the measured kernel still waited for one of them.
//!
//! An NCCL kernel that starts first spins until the last rank has arrived, and its counts include that spinning. So
//! each rank writes in its journal file when its stream reaches the collective, and a rank that collects counters reads
//! its peers' journals:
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

/// Before it starts its counters, a rank waits at most this long for the other ranks on this node to reach the
/// collective.
const PATIENCE: Duration = Duration::from_secs(1);
/// Once some other rank has failed to reach the collective in this many passes of counter collection in a row, passes
/// on that communicator no longer wait for other ranks.
const MOST_VAIN_WAITS: u32 = 2;
/// Counters start this much later if another rank of the collective cannot be seen to have reached it, or shares this
/// GPU and still needs a time slice there.
const HEAD_START_NS: u64 = 10_000_000;
/// If the journal files of some of a communicator's ranks were not found on this node, they are looked for again at
/// this interval.
const SEARCH_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum PeerPlace {
    /// The other rank is in this process. Its thread is held back until this rank's counters have started, so this rank
    /// never waits for it.
    Sibling,
    /// The other rank is in another process, which is time-sliced with this process on one GPU.
    SameGpu,
    OtherGpu,
}

/// Another rank of a communicator, on this node.
struct NodePeer<J> {
    rank: u32,
    place: PeerPlace,
    /// What tells when this other rank reached the collective. It is first the path of that rank's journal, then the
    /// open file, and then the arrival time that was read from the file.
    evidence: J,
}

impl<J> NodePeer<J> {
    fn with<K>(&self, evidence: K) -> NodePeer<K> {
        NodePeer { rank: self.rank, place: self.place, evidence }
    }
}

/// The other ranks of a communicator that are on this node.
#[derive(Default)]
struct NodeMembers {
    found: Vec<NodePeer<PathBuf>>,
    searched: Option<Instant>,
    /// Whether a pass of counter collection on this communicator has ended before.
    have_met: bool,
    /// The number of consecutive passes of counter collection in which some other rank was not seen to reach the
    /// collective.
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

/// For each communicator, by its id, those of its other ranks that are on this node.
#[derive(Default)]
pub struct MemberTable(HashMap<u64, NodeMembers>);

impl MemberTable {
    /// Opens the journals of this node's other ranks in the collective `meeting`, to watch them reach it during one
    /// pass of counter collection. Without a `meeting`, no rank can be watched.
    pub fn peers(&mut self, rank: &Rank, meeting: Option<Meeting>) -> Peers {
        let journal = rank.journal();
        let began = clock::now();
        let mut peers = Peers {
            journal,
            meeting,
            began,
            own: None,
            seen: Vec::new(),
            is_whole: false,
            is_patient: false,
            is_in_graph: false,
        };
        let Some(meeting) = meeting else { return peers };
        let members = self.0.entry(meeting.comm_id()).or_default();
        // Finding a communicator's other ranks means reading every rank's journal file on this node. So it is repeated
        // only after `SEARCH_EVERY`, and only until all have been found (`is_whole`).
        let is_due = members.searched.is_none_or(|searched| searched.elapsed() > SEARCH_EVERY);
        if is_due && !members.is_whole(meeting) {
            members.search(rank, meeting);
        }
        peers.own = rank.store.file().and_then(open_journal);
        // Before it starts its counters, a rank waits for the others to reach the collective. It stops doing so on this
        // communicator once some rank has failed to show up in `MOST_VAIN_WAITS` CUPTI passes in a row.
        peers.is_patient = members.vain_waits < MOST_VAIN_WAITS;
        peers.see(members, meeting);
        peers
    }

    /// Works out, after a pass of counter collection, whether the measured kernel waited for another rank. `launched`
    /// is when the kernel was launched. If the pass also covered kernels of other ranks of this process, `skew_ns` is
    /// how far apart those kernels started.
    pub fn judge(&mut self, rank: &Rank, mut peers: Peers, launched: Option<u64>, skew_ns: Option<u32>) -> PeerWait {
        let Some(meeting) = peers.meeting else { return PeerWait::default() };
        let members = self.0.entry(meeting.comm_id()).or_default();
        // The first search for this communicator's ranks may have missed one that was still creating the communicator.
        // So if any is missing, the search is repeated once, after the first CUPTI pass on that communicator.
        if !std::mem::replace(&mut members.have_met, true) && !members.is_whole(meeting) {
            members.search(rank, meeting);
            peers.see(members, meeting);
        }
        // Read from each other rank's open journal file when that rank reached the collective and launched its kernel.
        // In `arrivals`, a rank's `evidence` is those times, or `None` if it wrote none.
        let arrivals =
            Vec::from_iter(peers.seen.iter().map(|peer| peer.with(Arrival::read(&peer.evidence, meeting.operation))));
        // Check whether every rank that we wait for before starting counters has written when it reached the collective
        // (`evidence`). A `Sibling`, which is a rank in this process, is never waited for.
        let all_showed = arrivals.iter().all(|peer| peer.place == PeerPlace::Sibling || peer.evidence.is_some());
        // Count the CUPTI passes in a row in which some rank never showed up at the collective. From `MOST_VAIN_WAITS`
        // on, this rank no longer waits for the communicator's other ranks before it starts its counters.
        if !peers.is_in_graph {
            members.vain_waits = if all_showed { 0 } else { members.vain_waits.saturating_add(1) };
        }
        let own_arrival =
            peers.own.as_ref().and_then(|file| Arrival::read(file, meeting.operation)).map(|own| own.ready);
        PeerWait::of(OwnTimes { ready: own_arrival, launched, skew_ns }, &arrivals, peers.is_whole)
    }
}

/// Finds the other ranks of the communicator `comm_id`, by reading the journal files of this node's ranks.
fn members_on_node(rank: &Rank, comm_id: u64) -> Vec<NodePeer<PathBuf>> {
    let (own_journal, other_journals): (Vec<_>, Vec<_>) =
        arrivals::neighbours(rank).into_iter().partition(|it| arrivals::is_of_rank(it, rank));
    let own_gpu = own_journal.first().and_then(|own| own.journal.gpu);
    let mut members = Vec::new();
    for NodeJournal { file: journal_path, journal } in other_journals {
        if !own_journal.iter().any(|own| own.journal.shares_comm(comm_id, &journal)) {
            continue;
        }
        let place = if journal.origin.pid == std::process::id() {
            PeerPlace::Sibling
        } else if journal.gpu == own_gpu {
            PeerPlace::SameGpu
        } else {
            PeerPlace::OtherGpu
        };
        members.push(NodePeer { rank: journal.identity.rank, place, evidence: journal_path });
    }
    members
}

/// Those other ranks of a collective that are on this node, while one pass of counter collection measures the
/// collective.
pub struct Peers {
    journal: &'static Journal,
    meeting: Option<Meeting>,
    began: u64,
    own: Option<File>,
    seen: Vec<NodePeer<File>>,
    /// Whether `seen` has every other member of the communicator.
    is_whole: bool,
    is_patient: bool,
    is_in_graph: bool,
}

impl Peers {
    /// Notes that the collective has been cut out of a CUDA graph, and that this rank has now reached it. Only the
    /// ranks that take a pass there cut their graphs, and no other can tell when it arrives. So nobody is awaited: the
    /// others get their head start, and those that are starting their counters by then launch together with this rank.
    pub fn meet_inside_a_graph(&mut self) {
        self.is_in_graph = true;
        self.is_patient = false;
        if let Some(meeting) = self.meeting {
            self.journal.arrive(meeting.operation, self.began);
        }
    }

    /// Opens the journals of `members`, and notes whether they are all the other ranks of the collective `meeting`.
    fn see(&mut self, members: &NodeMembers, meeting: Meeting) {
        let open = |peer: &NodePeer<PathBuf>| Some(peer.with(open_journal(&peer.evidence)?));
        self.seen = members.found.iter().filter_map(open).collect();
        self.is_whole = self.seen.len() == meeting.others();
    }

    /// Writes in this rank's journal whether it is still delaying the measured collective's launch, or when it has
    /// launched, for other ranks that collect counters to read.
    pub fn set_launch(&self, launch: PassLaunch) {
        if let Some(meeting) = self.meeting {
            self.journal.set_launch(meeting.operation, launch);
        }
    }

    /// Reads afresh, for each of the collective's ranks in another process on this node, when it reached the
    /// collective.
    fn in_other_processes(&self) -> impl Iterator<Item = NodePeer<Option<Arrival>>> {
        let others = self.seen.iter().filter(|peer| peer.place != PeerPlace::Sibling);
        others.filter_map(|peer| Some(peer.with(Arrival::read(&peer.evidence, self.meeting?.operation))))
    }

    /// Before the counters start, waits up to `PATIENCE` for the ranks in this node's other processes to reach the
    /// collective, so that the measured kernel does not spin for them.
    ///
    /// Two kinds of rank then get a head start of `HEAD_START_NS`. A rank that shares this GPU still needs a time slice
    /// there, and its head start counts from its arrival. A rank that was not seen may still be on its way, and its
    /// head start counts from the start of this pass. This function sleeps until all head starts are over.
    pub fn await_arrival(&self) {
        // Once earlier passes of counter collection have waited for other ranks in vain, this one does not wait.
        let patience = if self.is_patient { PATIENCE } else { Duration::ZERO };
        // Poll the other processes' journals until each rank has written there that its stream has reached the
        // collective (`evidence` is `Some`), or until `patience` runs out.
        let have_arrived = wait::until(patience, || self.in_other_processes().all(|peer| peer.evidence.is_some()));
        let sharing = self.in_other_processes().filter(|peer| peer.place == PeerPlace::SameGpu);
        let mut head_start_from = sharing.filter_map(|peer| Some(peer.evidence?.ready)).max();
        // A rank that has not reached the collective in time, or whose journal is not on this node (`!is_whole`), may
        // be about to arrive. To give it time, the counters start no sooner than `HEAD_START_NS` after this CUPTI pass
        // `began`.
        if !have_arrived || !self.is_whole {
            head_start_from = head_start_from.max(Some(self.began));
        }
        if let Some(from) = head_start_from {
            std::thread::sleep(Duration::from_nanos(HEAD_START_NS.saturating_sub(clock::now().saturating_sub(from))));
        }
    }

    /// Announces that this rank's counters have started, and waits for the other ranks that are still starting theirs,
    /// so that all launch the collective together. It spins, since ranks would wake from a sleep at different times.
    pub fn start_together(&self) {
        self.set_launch(PassLaunch::At(clock::now()));
        let began = Instant::now();
        // This tells whether another rank is still delaying its launch to start its own counters. Its journal's entry
        // (`evidence`) then shows that it has reached the collective, but has no time for its kernel's start.
        let is_held = |peer: NodePeer<Option<Arrival>>| peer.evidence.is_some_and(|arrival| arrival.start().is_none());
        while self.in_other_processes().any(is_held) && began.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
    }
}

/// When this rank reached the collective that is being measured and when it launched, to compare with other ranks'
/// times.
struct OwnTimes {
    ready: Option<u64>,
    launched: Option<u64>,
    skew_ns: Option<u32>,
}

#[derive(Default)]
pub struct PeerWait {
    /// How long after this rank's launch the last of the other ranks started the collective, if that is known.
    pub wait_ns: Option<u64>,
    /// The number of the other rank that reached the collective last, and by how many nanoseconds it was later than
    /// this rank.
    pub late_peer: Option<(u32, u64)>,
    /// Whether another rank had not even reached the collective when this rank launched, so that the counters are worth
    /// collecting again. Any other wait comes from ranks that all paused to start their counters and then launched a
    /// little apart, which a second try would not cure.
    pub was_too_early: bool,
}

impl PeerWait {
    /// Works out three things about a measured collective, from this rank's times (`own`) and those of the other ranks
    /// on this node (`peers`): how long our kernel waited for the last of them (`wait_ns`, `None` if unknown), which
    /// one reached the collective last and how long after us (`late_peer`), and whether we launched before one had
    /// reached it (`was_too_early`). `is_whole` says that `peers` has every other rank of the communicator.
    fn of(own: OwnTimes, peers: &[NodePeer<Option<Arrival>>], is_whole: bool) -> PeerWait {
        // `wait_for` gives how long our NCCL kernel waited for one other rank: from our launch until that rank's kernel
        // could start, by the times from its journal (`evidence`). For a `Sibling`, a rank in this process, the
        // measured gap between the kernels' starts (`skew_ns`) is used instead.
        let wait_for = |peer: &NodePeer<Option<Arrival>>| match peer.place {
            PeerPlace::Sibling => own.skew_ns.map(u64::from),
            _ => Some(peer.evidence?.start()?.saturating_sub(own.launched?)),
        };
        // Processes on one GPU take turns in time slices, so their times do not show who held up whom, and no rank is
        // named as late.
        let takes_turns = peers.iter().any(|peer| peer.place == PeerPlace::SameGpu);
        // A wait of 0 is reported for the measured kernel only if every other rank's times are known, and no other
        // process shares this GPU, where the kernel could have waited for a time slice.
        let can_rule_out_waiting = is_whole && !takes_turns && peers.iter().all(|peer| wait_for(peer).is_some());
        // `lateness` gives another rank's number and how long after this rank it reached the collective, or `None` if
        // it came first. Ranks that collect counters themselves (not `Unhindered`) are never called late, since their
        // own previous CUPTI pass may be what delayed them.
        let lateness = |peer: &NodePeer<Option<Arrival>>| {
            let arrival = peer.evidence.filter(|arrival| arrival.launch == PassLaunch::Unhindered)?;
            Some((peer.rank, arrival.ready.checked_sub(own.ready?)?))
        };
        let latest_peer = peers.iter().filter_map(lateness).max_by_key(|(_, late_ns)| *late_ns);
        let mut others = peers.iter().filter(|peer| peer.place != PeerPlace::Sibling);
        PeerWait {
            // The measured kernel was launched too early if a rank in another process reached the collective after that
            // launch. `None` compares as less than any time, so a rank that wrote no time of arrival is ignored.
            was_too_early: others.any(|peer| peer.evidence.map(|arrival| arrival.ready) > own.launched),
            wait_ns: peers.iter().filter_map(wait_for).max().filter(|wait| can_rule_out_waiting || *wait != 0),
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
