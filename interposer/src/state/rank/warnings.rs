//! A rank's warnings to the user, which go to standard error and to its journal.

use rangeshim_protocol::note::{Note, NoteKind};
use rangeshim_protocol::{Ranks, silence};

use crate::base::log;

use super::Rank;

impl Rank {
    /// Warns on standard error and in the rank's journal, unless the same warning has been given since the policy last
    /// changed.
    pub fn warn(&self, message: String) {
        self.note(NoteKind::Warning, message);
    }

    /// Gives the warning `message` on standard error and in the rank's journal, where `rangeshim` commands can act on
    /// its `kind`. No warning is repeated until the policy changes.
    pub fn note(&self, kind: NoteKind, message: String) {
        /// A rank gives at most this many warnings of each kind until its policy changes.
        const MOST_OF_A_KIND: usize = 16;
        let note = Note { kind, text: message };
        let mut state = self.state.lock();
        let of_its_kind = state.warnings.iter().filter(|earlier| earlier.kind == kind).count();
        if of_its_kind < MOST_OF_A_KIND && !state.warnings.contains(&note) {
            self.journal().note(kind, &note.text);
            state.warnings.push(note.clone());
            drop(state);
            log::warn(format_args!("{}", note.text));
        }
    }

    /// Tells the user why the job made fewer profiler ranges than they asked for. A rank that was chosen for profiling
    /// warns of each selector that fell short. Rank 0, if not chosen, warns if none of the chosen ranks exists. Nothing
    /// is said if there are no selectors, or in the `explain` mode, whose selector is not the user's.
    ///
    /// This runs at `exit`, and also when the last communicator ends, since not every process leaves through `exit`.
    pub fn explain_silence(&self) {
        let policy = self.plan().policy;
        if policy.select.is_empty() || policy.mode.explains() {
            return;
        }
        let snapshot = self.journal().snapshot();
        if self.is_chosen() {
            for reason in silence::explain(&snapshot) {
                self.note(NoteKind::SelectorFellShort, reason);
            }
        } else if snapshot.identity.rank == 0
            && let Ranks::Global(runs) = &policy.ranks
        {
            // Find the job's size, to check whether any rank that the user chose to profile exists. If the launcher
            // gave no size, the size of this rank's largest communicator stands in.
            let largest = snapshot.comms.iter().map(|comm| comm.nranks).max();
            let world_size = snapshot.identity.world_size.or(largest).unwrap_or(1);
            if runs.iter().all(|run| *run.start() >= world_size) {
                self.warn(format!(
                    "nothing was profiled: the chosen ranks are {}, but the job's world size is {world_size}",
                    policy.ranks
                ));
            }
        }
    }
}
