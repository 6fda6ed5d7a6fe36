//! A rank's number in the job: how the communicators that it joins change that number, and whether a rank with that
//! number is to be profiled.

use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::journal::Identity;
use rangeshim_protocol::{Ranks, vars};

use crate::base::log;
use crate::cuda::nccl::Shape;
use crate::files::claim::Claim;
use crate::state::identity::{self, NumberSource};

use super::{Rank, RankState};

impl Rank {
    /// Notes that the rank has joined the new communicator `id`, and updates its number in the job. `shape` is the
    /// communicator's size and the rank's number in it, if known. What happens depends on `number_source`:
    ///
    /// - A `Guess` (the rank had joined no communicator with several ranks) is replaced by `identity`, which the caller
    ///   has worked out from the launcher's variables or from `shape`.
    /// - A number from an earlier communicator is replaced by `shape.rank` if this communicator is larger.
    /// - A number from the launcher stays.
    pub fn join(&self, id: u64, shape: Option<Shape>, identity: Identity) {
        let mut state = self.state.lock();
        // Remember the communicator and the rank's number in it, which later helps to tell the ranks of one process
        // apart. This function runs both before and after NCCL creates a communicator, so a repeated entry is left out.
        let membership = shape.map(|shape| (id, shape)).filter(|new| state.memberships.last() != Some(new));
        state.memberships.extend(membership);
        if state.number_source == NumberSource::Guess {
            state.number_source = NumberSource::of(&identity, id, shape);
            self.assume(&mut state, identity);
        } else if let Some(shape) = shape
            && state.number_source.take_if_larger(id, shape)
        {
            self.renumber(&mut state, shape);
        }
    }

    /// Notes that the rank's communicator `parent` has been shrunk to the communicator `id`. The rank keeps its number.
    pub fn join_shrunk(&self, parent: u64, id: u64) {
        self.state.lock().number_source.follow_shrink(parent, id);
    }

    /// Notes that the rank's communicator `parent` has been grown to the communicator `id`, which may renumber the
    /// rank. If the rank's number was only a guess so far, it takes the one in `identity`.
    pub fn join_grown(&self, parent: u64, id: u64, shape: Shape, identity: Identity) {
        let mut state = self.state.lock();
        if state.number_source == NumberSource::Guess {
            state.number_source = NumberSource::of(&identity, id, Some(shape));
            self.assume(&mut state, identity);
        } else if state.number_source.take_grown(parent, id, shape) {
            // Renumber the rank to its rank in the grown communicator. That communicator either descends from the one
            // that gave the rank its present number, or is larger than that one.
            self.renumber(&mut state, shape);
        }
    }

    /// Changes the rank's number to its rank number in a communicator, which `shape` gives.
    fn renumber(&self, state: &mut RankState, shape: Shape) {
        let identity = Identity { rank: shape.rank, ..state.identity.clone() };
        // Decide anew whether the rank is to be profiled, even if its number is unchanged. It may have been excluded
        // because another process with the same number held the lock file that reserves that number for profiling, and
        // that process may have been renumbered by now.
        self.choose_as(&identity);
        self.assume(state, identity);
    }

    /// Reports a change of the rank's number, of its local rank or of where those came from, if a change is still
    /// unreported. It logs the change, updates any network copy of the rank's journal, and warns if profiler ranges
    /// were made under another number. Returns whether the reported change altered the rank's number.
    ///
    /// This writes files, so it is kept apart from the change itself, which happens under the lock of
    /// `Process::registry`.
    pub fn announce_identity(&self) -> bool {
        // `former_rank` is set only while a change of the rank's number or identity has yet to be reported. It holds
        // the rank number from before that change.
        let Some(former) = self.state.lock().former_rank.take() else { return false };
        let Identity { rank, source, .. } = self.identity();
        log::info(format_args!("rank {rank} by {source}, {}chosen", if self.is_chosen() { "" } else { "not " }));
        // Publishing copies the journal to the run directory, if that directory is on a network file system.
        self.store.publish();
        if former != rank && self.journal().has_ranges() {
            self.warn(format!(
                "rank {rank} made a range as rank {former}, before a communicator told it its rank; set {} in each process, or use skip=",
                vars::RANK
            ));
        }
        former != rank
    }

    /// Returns the size of the communicator `id` and this rank's number in it, if this rank has joined it.
    pub fn shape_in(&self, id: u64) -> Option<Shape> {
        self.state.lock().memberships.iter().find(|(known, _)| *known == id).map(|(_, shape)| *shape)
    }

    pub fn shares_a_comm_with(&self, other: &Rank) -> bool {
        let ids: Vec<_> = self.state.lock().memberships.iter().map(|(id, _)| *id).collect();
        ids.into_iter().any(|id| other.shape_in(id).is_some())
    }

    /// Renumbers this rank on finding that another rank of its process has also joined the communicator `id`. A
    /// launcher gives a whole process one number, which cannot identify two ranks. So this rank takes `shape.rank`, its
    /// number in that communicator, unless its present number already came from a communicator.
    pub fn share_process(&self, id: u64, shape: Shape) {
        let mut state = self.state.lock();

        let mut identity = identity::from_communicator(Some(shape), self.device as u32);
        // Keep a rank number that came from an earlier communicator. Unlike a launcher's number, it belongs to this one
        // rank and not to the whole process.
        if state.identity.source == identity::COMMUNICATOR {
            identity.rank = state.identity.rank;
        } else {
            state.number_source = NumberSource::of(&identity, id, Some(shape));
        }
        self.assume(&mut state, identity);
        // `announce_identity` warns that profiler ranges were made under a wrongly guessed rank number if `former_rank`
        // differs from the present number. This renumbering corrects no wrong guess, so make the two equal.
        if state.former_rank.is_some() {
            state.former_rank = Some(state.identity.rank);
        }
    }

    /// Gives the rank this `identity`. If that is a change, the rank releases the file lock that lets only one process
    /// act as its old rank number, and [`Rank::announce_identity`] reports the change later.
    fn assume(&self, state: &mut RankState, identity: Identity) {
        if state.identity == identity {
            return;
        }
        // Decide whether the user has asked to profile a rank with the new number, and write the number and that
        // decision in the rank's journal.
        self.choose_as(&identity);
        // Remember the old rank number until `announce_identity` has reported the change. If an earlier change is still
        // unreported, the number from before that one is kept.
        state.former_rank = state.former_rank.or(Some(state.identity.rank));
        // Release the file lock, if we hold one, that reserved the old rank number for profiling by this process alone.
        state.claim = None;
        state.identity = identity;
    }

    /// Decides whether the policy asks to measure a rank with this `identity`, and writes the identity and the decision
    /// in the rank's journal.
    fn choose_as(&self, identity: &Identity) {
        let chosen = self.plan().policy.ranks.contains(identity.rank, identity.local_rank);
        // A rank that becomes chosen for profiling may begin to record each NCCL call's source line. So first note its
        // latest call as the last that has no line.
        self.note_where_sites_begin();
        self.chosen.store(chosen, Relaxed);
        self.journal().set_identity(identity, chosen);
    }

    /// Takes the file lock (a `Claim`) that lets only one process make profiler ranges as this rank number, and returns
    /// whether the rank may go on to open its range. If another process has the lock, the result is false, the user is
    /// warned, and this rank is no longer `chosen` for profiling. Only the thread that is opening the range calls this.
    pub fn claim(&self) -> bool {
        // Without a directory for the job's results there is nowhere to put a lock file.
        let Some(directory) = &self.process.settings.directory else { return true };
        if self.state.lock().claim.is_some() {
            return true;
        }
        let identity = self.identity();
        // Take the lock file that reserves this rank number for this process. If the user chose the ranks to profile by
        // their local rank (`Ranks::Local`), it reserves that local rank on this host instead.
        match Claim::take(directory, &identity, matches!(self.plan().policy.ranks, Ranks::Local(_))) {
            Ok(claim) => {
                let mut state = self.state.lock();
                // The file lock reserves the rank number in `identity`. Keep the lock only if no other thread has given
                // the rank another identity since we read that.
                state.claim = (state.identity == identity).then_some(claim);
                true
            }
            Err(refusal) => {
                self.chosen.store(false, Relaxed);
                self.journal().set_identity(&identity, false);
                self.warn(refusal);
                false
            }
        }
    }
}
