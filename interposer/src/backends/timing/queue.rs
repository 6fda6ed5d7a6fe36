//! Tracks each of a rank's timed NCCL calls or groups (a "batch") from its first call until its CUDA events are read,
//! and keeps the CUDA events that are free.

use std::collections::HashMap;

use rangeshim_protocol::request::RequestKind;
use rangeshim_protocol::{Op, journal};

use super::batch::{BatchPhase, OpenBatch, PendingBatch};
use crate::base::thread::Thread;
use crate::cuda::driver::{Context, CudaEvent, Stream};
use crate::state::rank::Rank;

/// A non-blocking communicator is assumed to have launched all kernels of one NCCL call or group this long after the
/// first.
const LAUNCHING_NS: u64 = 400_000_000;

#[derive(Default)]
pub struct BatchQueue {
    /// The NCCL calls and groups that may get more calls or kernels, oldest first: one for each thread, and one for
    /// each non-blocking communicator.
    pub open: Vec<OpenBatch>,
    /// The timed NCCL calls and groups that have been launched, and whose CUDA events wait to be read.
    pub pending: Vec<PendingBatch>,
    pub spare: Vec<(Context, CudaEvent)>,
    /// A CUDA context for which the background thread is to create CUDA events. Creating an event takes far longer than
    /// recording one.
    pub short_of_events: Option<Context>,
    pub has_seen_a_call: bool,
    /// For each communicator's id and op that copy engines can do, whether any timed call has launched no kernel.
    pub copy_engine_use: HashMap<(u64, Op), bool>,
    /// How many NCCL calls and groups have been given CUDA events for timing.
    pub samples: u64,
    /// When the driver was last asked whether the GPU was idle.
    pub asked: u64,
}

impl BatchQueue {
    pub fn position_of(&self, thread: &Thread) -> Option<usize> {
        self.open.iter().position(|batch| batch.is_of(thread.id()))
    }

    /// Returns the index in `open` of the NCCL call or group for which a non-blocking communicator's own thread is
    /// launching on `stream`. That is the newest one on the stream that is being launched, or that has returned under
    /// the rank's present policy, which `generation` identifies.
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

    /// Removes the NCCL call or group at the index `at` from `open`, since no more kernels will come for it. If it was
    /// timed, its CUDA events now wait to be read.
    pub fn complete(&mut self, rank: &Rank, at: usize) {
        match self.open.remove(at) {
            OpenBatch { request, calls, traced, launched: Some(launched), .. } => {
                self.pending.push(PendingBatch { request, calls, traced, launched })
            }
            // `explain` misses nothing if a call on a communicator of one rank has launched no kernel.
            OpenBatch { request, calls, has_kernel: false, .. }
                if request.kind == Some(RequestKind::Explain) && calls.call.nranks == 1 => {}
            // A selector picked these NCCL calls for timing, but no CUDA events were recorded around them. They are
            // counted as untimed in the rank's journal.
            OpenBatch { calls, .. } if calls.is_chosen => rank.journal().count_untimed(),
            _ => {}
        }
    }

    /// Stops expecting more kernels for each NCCL call or group that has returned to the job, and for which `is_over`
    /// holds.
    pub fn complete_returned(&mut self, rank: &Rank, is_over: impl Fn(&OpenBatch) -> bool) {
        let can_go = |batch: &OpenBatch| matches!(batch.phase, BatchPhase::Returned { .. }) && is_over(batch);
        while let Some(at) = self.open.iter().position(can_go) {
            self.complete(rank, at);
        }
    }

    /// Stops expecting more kernels for those calls on non-blocking communicators whose first kernel was launched long
    /// ago.
    pub fn complete_old(&mut self, rank: &Rank) {
        let now = journal::now();
        self.complete_returned(rank, |batch| {
            batch.launched.is_some_and(|it| now.saturating_sub(it.enqueued) > LAUNCHING_NS)
        });
    }

    /// Gives up the CUDA events of the contexts that are `gone`, and counts the launches that those events were timing
    /// as untimed.
    pub fn forget(&mut self, rank: &Rank, gone: impl Fn(Context) -> bool) {
        // Timed calls on a non-blocking communicator may still be open, awaiting more kernels. Those in a context that
        // is gone are first moved to `pending`, so that the loop below counts them as untimed too.
        self.complete_returned(rank, |batch| batch.launched.is_some_and(|launched| gone(launched.context)));
        for _ in self.pending.extract_if(.., |it| gone(it.launched.context)) {
            rank.journal().count_untimed();
        }
        self.spare.retain(|(of, _)| !gone(*of));
        self.short_of_events.take_if(|context| gone(*context));
    }
}
