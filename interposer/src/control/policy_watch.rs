//! Watches the policy file while the job runs, and puts each new policy into force.
//!
//! Ranks notice a new policy at different moments. So if it selects several ranks, the first to notice publishes, for
//! each communicator, a sequence number that no rank has reached yet. All ranks count the calls that match a selector
//! from there, and so pick the same collectives.
//!
//! ```text
//! rank 1 notices at collective 1000   the job makes 50 between polls, so it publishes 1000 + 4 * 50 + 2 = 1202
//! rank 0 notices at collective 1040   it finds 1202 published, and takes that
//! ```
//!
//! The launches of a kernel that is not NCCL's are numbered too, on its [implied
//! communicator](crate::state::implied_comms), and get a start in the same way. But all ranks that launch the kernel
//! have one id for it, even those of separate groups whose counts are unrelated. [`agree_among_peers`] keeps those
//! apart.

use std::collections::{HashMap, VecDeque};

use rangeshim_protocol::{Policy, Provider, Ranks, policy_file};

use crate::base::hash::stable_id;
use crate::base::log;
use crate::control::policy;
use crate::cuda::nccl::Shape;
use crate::files::peers;
use crate::files::watched::WatchedFile;
use crate::state::comm::{self, Comm};
use crate::state::process::{PolicyFile, Process};
use crate::state::rank::Rank;

/// Every rank notices a change to the policy file within this many polls of the file.
const WINDOW: usize = 4;
/// A communicator's count of collectives is noted at each poll of the policy file, and this many counts are kept.
const MEMORY: usize = 240;
/// A start that another rank has published for a kernel is taken for a peer's if it differs from this rank's proposal
/// by at most this many times the rank's [`lead`], plus `NEAR_LAUNCHES`. Peers' counts differ too, because their hosts
/// run ahead of their GPUs by different amounts.
const NEAR_LEADS: u64 = 4;
const NEAR_LAUNCHES: u64 = 16;
/// At most this many starts are published for one kernel and one block of ranks.
const MOST_STARTS: u64 = 64;

pub struct PolicyWatcher<'a> {
    policy_file: &'a PolicyFile,
    file: WatchedFile,
    last: Result<Policy, String>,
    /// Each communicator's count of collectives at each recent poll of the policy file. The key is the owning rank's
    /// index in this process, and the communicator's index in that rank.
    paces: HashMap<(usize, u32), VecDeque<u64>>,
    looks_since_change: usize,
    is_first_look: bool,
}

impl PolicyWatcher<'_> {
    /// Prepares to watch `policy_file`, starting from the policy that the file held at start-up.
    pub fn new(policy_file: &PolicyFile) -> PolicyWatcher<'_> {
        PolicyWatcher {
            policy_file,
            file: WatchedFile::new(policy_file.file.clone(), WINDOW),
            last: policy_file.first.clone(),
            paces: HashMap::new(),
            looks_since_change: 0,
            is_first_look: true,
        }
    }

    /// Notes how fast each communicator makes collectives, and adopts the policy in the file if that has changed.
    pub fn look(&mut self, process: &'static Process) {
        // Add each live communicator's count of collectives to its history in `paces`. That shows how fast it runs, and
        // so how far ahead a new policy must start. The map is rebuilt, so that ended communicators drop out.
        let mut before = std::mem::take(&mut self.paces);
        for comm in all_comms(process) {
            let mut counts = before.remove(&(comm.rank.slot, comm.index)).unwrap_or_else(|| [0].into());
            counts.push_back(comm.collectives());
            counts.drain(..counts.len().saturating_sub(MEMORY));
            self.paces.insert((comm.rank.slot, comm.index), counts);
        }
        // Ranks agree to start a new policy at a future collective. If the job has stopped making collectives before it
        // got there, start the policy now.
        self.begin_if_overdue(process);
        if std::mem::take(&mut self.is_first_look) {
            self.warn_if_missing(process);
        }
        let Some(now) = self.file.read_if_changed(policy_file::read) else { return };
        let now = now.map_err(|error| error.to_string());
        // The file may have been read again or rewritten with no change, which must not start the policy anew or repeat
        // a warning.
        if self.last == now {
            return;
        }
        self.last = now.clone();
        self.looks_since_change = 0;
        match now {
            Ok(policy) => self.adopt(process, policy.overridden(self.policy_file.variables.clone())),
            // An empty file gets no warning, because `cp` and a shell's `>` empty a file before they write it.
            Err(_) if self.policy_file.file.metadata().is_ok_and(|file| file.len() == 0) => {}
            Err(error) => log::warn(format_args!("{error}. The policy stays as it was")),
        }
    }

    /// Warns if the policy file does not exist. That is allowed, but its name may be misspelt. Only rank 0 warns.
    fn warn_if_missing(&self, process: &Process) {
        let file = &self.policy_file.file;
        let is_rank_0 = process.ranks().any(|rank| rank.identity().rank == 0);
        if is_rank_0 && !process.policy().asks_anything() && !file.exists() {
            log::warn(format_args!(
                "there is no {}. The job runs on without profiling, until that file is written",
                file.display()
            ));
        }
    }

    /// Lets a new policy begin on ranks that will not reach the sequence numbers that all ranks agreed to start it at,
    /// because the job has paused or makes no more collectives. A rank stops waiting for those numbers once every rank
    /// has had time to notice the policy, and none of its own communicators is making collectives.
    fn begin_if_overdue(&mut self, process: &Process) {
        self.looks_since_change += 1;
        for rank in process.ranks().filter(|rank| !rank.plan().policy.select.is_empty()) {
            let plan = rank.plan();
            let mut own_paces = self.paces.iter().filter(|((slot, _), _)| *slot == rank.slot);
            // Ranks agree to start a new policy at a future collective, which a paused job may never reach. After
            // `WINDOW` polls of the policy file, every rank has noticed the policy. If all of this rank's communicators
            // have stopped making collectives, the rank then gives up the agreed start and applies the policy at once.
            if self.looks_since_change >= WINDOW && own_paces.all(|(_, counts)| has_stopped(counts)) {
                plan.agreed_start.waive();
            }
            // The rank's journal shows whether the rank is still waiting for the sequence numbers at which the new
            // policy starts. That tells the user why its selectors have matched nothing yet.
            rank.journal().set_selection_state(plan.selection_serial(), plan.agreed_start.is_waiting());
        }
    }

    /// Puts `policy` into force. If several ranks must pick the same calls, they first agree, for each communicator, on
    /// the sequence number from which the policy applies.
    fn adopt(&self, process: &'static Process, policy: Policy) {
        let is_chosen = |rank: &Rank| policy.ranks.contains(rank.identity().rank, rank.identity().local_rank);
        let profiles_one_rank =
            matches!(&policy.ranks, Ranks::Global(runs) if policy.ranks == Ranks::only(*runs[0].start()));
        // Ranks must agree at which collective the policy starts if it may profile several of them, so that all pick
        // the same calls. They must also agree if they share a process, even if only one is profiled: their threads
        // wait for each other by comparing counts of selector matches.
        let must_agree = !policy.select.is_empty()
            && process.ranks().any(is_chosen)
            && (!profiles_one_rank || process.has_several_ranks());
        // Each communicator that has made a collective needs a sequence number at which the new policy starts.
        let comms = all_comms(process).filter(|comm| must_agree && comm.collectives() != 0);
        // For each communicator, get the sequence number of the collective at which the new policy starts. Every rank
        // proposes one, and all use the first proposal that was written to the run directory.
        let starts: Vec<_> = comms.map(|comm| (comm, self.agree(policy.serial, comm))).collect();
        policy::adopt(process, policy.clone(), &starts);
        for (comm, _) in starts.iter().filter(|(comm, start)| comm.collectives() > *start) {
            let rank = comm.rank.identity().rank;
            comm.rank
                .warn(format!("rank {rank} noticed a new policy late, and may pick other collectives than the rest"));
        }
        // If the run directory is on a network file system, it has only periodic copies of the ranks' journals. Copy
        // them now, or a report made before the next copy would still describe the previous policy.
        if policy.asks_anything() {
            process.ranks().for_each(|rank| rank.store.publish());
        }
        log::info(format_args!("new policy: `{}` on ranks {}", policy.select, policy.ranks));
    }

    /// Returns the sequence number on `comm` from which the policy with this `serial` applies. All ranks of `comm` get
    /// the same number: the one that the first of them has published.
    fn agree(&self, serial: u64, comm: &Comm) -> u64 {
        let counts: Vec<_> = self.paces.get(&(comm.rank.slot, comm.index)).into_iter().flatten().copied().collect();
        let lead = lead(&counts);
        let proposal = comm.collectives() + lead;
        let publish = |id| peers::agree_on_start(&self.policy_file.directory, serial, id, proposal);
        if Provider::of_comm(comm.index) == Provider::Nccl {
            return publish(comm.id);
        }
        let block = comm.known_shape().and_then(|shape| block_of(comm.rank.identity().rank, shape));
        let block = block.map_or(u64::MAX, u64::from);
        agree_among_peers(proposal, lead, |place| publish(stable_id(b"start", [comm.id, block, place])))
    }
}

/// The process's live NCCL communicators, and the implied communicators of its ranks.
fn all_comms(process: &'static Process) -> impl Iterator<Item = &'static Comm> {
    comm::alive().map(|(comm, _)| comm).chain(process.ranks().flat_map(|rank| rank.implied_comms.all()))
}

/// Returns which block of consecutive ranks a kernel on `rank` spans, if the `shape` that the kernel tells fits one.
/// Rank 5 is in block 1 if its kernel says that it is number 1 of 4.
fn block_of(rank: u32, shape: Shape) -> Option<u32> {
    (rank.checked_rem(shape.nranks) == Some(shape.rank)).then(|| rank / shape.nranks)
}

/// Returns the launch of a kernel from which a new policy applies on this rank, whose own `proposal` is `lead` launches
/// ahead of its count. The kernel's starts are published in numbered places. `publish` writes the proposal to a place
/// unless that is taken, and returns what the place then holds.
///
/// A start far from the proposal is another group's. This rank might not reach it for hours, so it tries the next
/// place:
///
/// ```text
/// rank 0 proposes 9050   it publishes that in place 0
/// rank 2 proposes 150    9050 is far off, so it publishes 150 in place 1
/// rank 3 proposes 160    9050 is far off and 150 is near, so it takes 150
/// ```
fn agree_among_peers(proposal: u64, lead: u64, publish: impl FnMut(u64) -> u64) -> u64 {
    let is_near = |start: &u64| start.abs_diff(proposal) <= NEAR_LEADS * lead + NEAR_LAUNCHES;
    (0..MOST_STARTS).map(publish).find(is_near).unwrap_or(proposal)
}

/// Whether a communicator has made no collective for [`WINDOW`] polls longer than it usually pauses. `counts` has its
/// count of collectives at each poll of the policy file.
///
/// A job with long training steps pauses between its bursts of calls. If such a pause counted as a stop, ranks would
/// give up a new policy's agreed start at different moments, and one might do so only after the next burst had begun.
/// So a pause of a length that has come twice before is no stop.
///
/// ```text
/// counts   5 5 5 9 9 9 14 14 14 14    pauses of 2, 2 and now 3 polls: not stopped until the pause reaches 2 + WINDOW
/// ```
fn has_stopped(counts: &VecDeque<u64>) -> bool {
    let counts = Vec::from_iter(counts.iter().copied());
    let mut gaps = Vec::from_iter(counts.chunk_by(u64::eq).map(|unchanged| unchanged.len() - 1));
    let present_gap = gaps.pop().unwrap_or(0);
    gaps.sort_unstable();
    // `gaps` has the lengths of the communicator's earlier pauses between collectives, sorted. Take the second longest
    // as its usual pause, so that one exceptional pause is ignored.
    let usual_gap = gaps.iter().nth_back(1).copied().unwrap_or(0);
    present_gap >= usual_gap + WINDOW
}

/// Returns how many collectives ahead a new policy should start, so that no rank passes that point before noticing the
/// policy, which takes up to [`WINDOW`] polls of the policy file. `counts` has a communicator's count of collectives at
/// each poll, oldest first.
///
/// The number of collectives in `WINDOW` polls is estimated twice: from bursts that recur, as in slow training steps,
/// and from the present rate. The result is the greater estimate plus a margin.
fn lead(counts: &[u64]) -> u64 {
    const MARGIN: u64 = 2;
    // Sample the communicator's running count of collectives at every `WINDOW`th poll of the policy file, newest first.
    // Neighbouring samples then differ by the number of collectives made in `WINDOW` polls.
    let window_ends: Vec<_> = counts.iter().rev().step_by(WINDOW).collect();
    let mut gains_per_window: Vec<_> = window_ends.windows(2).map(|pair| pair[0] - pair[1]).collect();
    gains_per_window.sort_unstable_by(|one, other| other.cmp(one));
    // Estimate how many collectives can come in `WINDOW` polls of the policy file as the third greatest number seen in
    // such a period. That ignores bursts that came only once or twice.
    let recurring_gain = gains_per_window.get(2).copied().unwrap_or(0);
    // The present rate, in collectives for each poll of the policy file, is the smaller of the last two polls'
    // increases, so that a single burst does not set it.
    let gain_per_look = counts.windows(2).rev().take(2).map(|pair| pair[1] - pair[0]).min().unwrap_or(0);
    recurring_gain.max(gain_per_look * WINDOW as u64) + MARGIN
}

#[cfg(test)]
mod tests {
    use super::{Shape, agree_among_peers, block_of};

    #[test]
    fn groups_with_unrelated_counts_of_a_kernel_each_agree_on_a_start_of_their_own() {
        let mut places = std::collections::HashMap::new();
        let starts = [9050, 150, 160, 9020, 70_000]
            .map(|proposal| agree_among_peers(proposal, 50, |place| *places.entry(place).or_insert(proposal)));
        assert_eq!(starts, [9050, 150, 150, 9050, 70_000]);
        assert_eq!(agree_among_peers(150, 50, |_| 9050), 150);
    }

    #[test]
    fn a_kernel_spans_a_block_of_ranks_only_if_the_place_that_it_tells_fits() {
        let unknown = rangeshim_protocol::journal::Communicator::UNKNOWN_RANK;
        let blocks = [(4, 1), (8, 5), (4, 2), (4, unknown), (0, 0)];
        let blocks = blocks.map(|(nranks, rank)| block_of(5, Shape { nranks, rank }));
        assert_eq!(blocks, [Some(1), Some(0), None, None, None]);
    }

    fn lead(gain_at: impl Fn(u64) -> u64) -> u64 {
        super::lead(&(0..100).map(|look| (0..=look).map(&gain_at).sum()).collect::<Vec<_>>())
    }

    #[test]
    fn a_communicator_has_stopped_only_once_its_gap_is_longer_than_those_between_its_steps() {
        let first_stop = |count_at: fn(u64) -> u64| {
            (1..200).find(|last_look| super::has_stopped(&(0..=*last_look).map(count_at).collect()))
        };
        assert_eq!(first_stop(|look| look.min(50)), Some(54));
        assert_eq!(first_stop(|look| if look < 10 { look } else { 10 + (look.min(100) - 10) / 3 }), Some(106));
    }

    #[test]
    fn the_lead_covers_the_pace_and_bursts_that_recur_but_not_one_at_the_start() {
        assert_eq!(lead(|_| 50), 202);
        assert_eq!(lead(|look| if look % 20 == 1 { 300 } else { 0 }), 302);
        assert_eq!(lead(|look| if look < 3 { 5000 } else { 50 }), 202);
    }
}
