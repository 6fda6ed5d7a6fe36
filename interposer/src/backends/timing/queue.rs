//! A rank's timed batches, from their first call until they are read, and the events that are free.

use rangeshim_protocol::journal;

use super::batch::{BatchPhase, OpenBatch, PendingBatch};
use crate::base::thread::Thread;
use crate::cuda::driver::{Context, CudaEvent, Stream};
use crate::state::rank::Rank;

/// A non-blocking communicator is assumed to have launched all of a batch's kernels this long after the first.
const LAUNCHING_NS: u64 = 400_000_000;

#[derive(Default)]
pub struct BatchQueue {
    /// The batches that may get more calls or kernels, oldest first: one for each thread, and one for each non-blocking
    /// communicator.
    pub open: Vec<OpenBatch>,
    /// Batches that have been launched, and wait to be read.
    pub pending: Vec<PendingBatch>,
    pub spare: Vec<(Context, CudaEvent)>,
    /// A context for which the background thread is to make events. Making an event takes far longer than recording
    /// one.
    pub short_of_events: Option<Context>,
    pub has_seen_a_call: bool,
    /// How many batches have been given events.
    pub samples: u64,
    /// When the GPU was last asked whether it was idle.
    pub asked: u64,
}

impl BatchQueue {
    pub fn position_of(&self, thread: &Thread) -> Option<usize> {
        self.open.iter().position(|batch| batch.is_of(thread.id()))
    }

    /// Returns the place of the open batch for which a non-blocking communicator's own thread is launching on `stream`.
    /// That is the newest such batch of the plan with this `generation`.
    pub fn deferred_on(&self, stream: Stream, generation: u64) -> Option<usize> {
        self.open.iter().rposition(|batch| {
            let is_launching = matches!(batch.phase, BatchPhase::Launching { .. });
            (is_launching || batch.phase == BatchPhase::Returned { generation }) && batch.uses(stream)
        })
    }

    pub fn take_spare(&mut self, context: Context) -> Option<CudaEvent> {
        let at = self.spare.iter().rposition(|(of, _)| *of == context)?;
        Some(self.spare.swap_remove(at).1)
    }

    /// Closes the open batch at the place `at`, for which no more kernels will come. If it was timed, it now waits to
    /// be read.
    pub fn complete(&mut self, rank: &Rank, at: usize) {
        match self.open.remove(at) {
            OpenBatch { request, calls, traced, launched: Some(launched), .. } => {
                self.pending.push(PendingBatch { request, calls, traced, launched })
            }
            OpenBatch { calls, .. } if calls.is_chosen => rank.journal().count_untimed(),
            _ => {}
        }
    }

    /// Completes each batch whose launching call has returned, and for which `is_over` holds.
    pub fn complete_returned(&mut self, rank: &Rank, is_over: impl Fn(&OpenBatch) -> bool) {
        let can_go = |batch: &OpenBatch| matches!(batch.phase, BatchPhase::Returned { .. }) && is_over(batch);
        while let Some(at) = self.open.iter().position(can_go) {
            self.complete(rank, at);
        }
    }

    /// Completes the batches of non-blocking communicators whose first kernel was launched so long ago that no more
    /// will come.
    pub fn complete_old(&mut self, rank: &Rank) {
        let now = journal::now();
        self.complete_returned(rank, |batch| {
            batch.launched.is_some_and(|it| now.saturating_sub(it.enqueued) > LAUNCHING_NS)
        });
    }

    /// Gives up the events of the contexts that are `gone`, and counts the batches that had them as untimed.
    pub fn forget(&mut self, rank: &Rank, gone: impl Fn(Context) -> bool) {
        self.complete_returned(rank, |batch| batch.launched.is_some_and(|launched| gone(launched.context)));
        for _ in self.pending.extract_if(.., |it| gone(it.launched.context)) {
            rank.journal().count_untimed();
        }
        self.spare.retain(|(of, _)| !gone(*of));
        self.short_of_events.take_if(|context| gone(*context));
    }
}
