//! Divides a rank's training step into batches. A batch is the NCCL calls that are launched together: one ungrouped
//! call, or a whole group. A pass of counter collection always covers a whole batch.

use rangeshim_protocol::Call;
use rangeshim_timeline::operations::Operation;

use super::work::{CallSums, Fit, WorkPattern};

/// Whether the NCCL calls that are launched together (a batch) have the same message sizes in every training step.
#[derive(Clone, Copy, PartialEq)]
pub enum BatchSizes {
    Fixed,
    Varying,
}

struct StepBatch {
    calls: Vec<Call>,
    sums: CallSums,
    is_fixed: bool,
}

/// The batches of one training step, each of which is one ungrouped NCCL call or one group. Whole replays of CUDA
/// graphs and all-to-alls made of sends and receives are not recognised here: the rank's journal does not show where a
/// graph ends, and such an all-to-all appears as one operation in place of its calls.
#[derive(Default)]
pub struct StepBatches(Vec<StepBatch>);

impl StepBatches {
    /// Cuts the `operations` of one training step into batches: one for each NCCL group or ungrouped call. `is_fixed`
    /// tells whether a call has the same size in every step.
    pub fn of(operations: &[Operation], is_fixed: impl Fn(&Call) -> bool) -> StepBatches {
        let batch = |group: &[Operation]| {
            let calls = Vec::from_iter(group.iter().map(|it| it.call));
            let mut sums = CallSums::default();
            calls.iter().for_each(|call| sums.add_call(call));
            StepBatch { is_fixed: calls.iter().all(&is_fixed), calls, sums }
        };
        StepBatches(operations.chunk_by(|_, next| next.joins_group).map(batch).collect())
    }

    /// Returns how often one training step launches the work that the counter measurement with `pattern` measures: the
    /// number of the step's batches (NCCL groups or ungrouped calls) that fit the pattern. If both `fixed` and
    /// `varying` batches fit, only the varying ones count, because `--each` gives a batch of fixed sizes a measurement
    /// of its own.
    pub fn count(&self, pattern: &WorkPattern) -> u64 {
        // `shape` is a hash of the NCCL calls that are launched together, without their message sizes. So this keeps
        // the training step's launches that have the same calls as the launch being measured, whatever their sizes.
        let with_same_calls = self.0.iter().filter(|batch| batch.sums.shape == pattern.first.batch.shape);
        let with_accepted_sizes = with_same_calls
            .filter(|batch| batch.calls.iter().any(|call| pattern.fit_call(call, batch.sums) == Fit::Same));
        let (fixed, varying): (Vec<_>, Vec<_>) = with_accepted_sizes.partition(|batch| batch.is_fixed);
        if varying.is_empty() { fixed.len() as u64 } else { varying.len() as u64 }
    }

    /// Finds the training step's batch (NCCL group or ungrouped call) whose calls hash to `sums`, and tells whether it
    /// has the same sizes in every step. Returns `None` if the step has no such batch.
    pub fn sizes_of(&self, sums: CallSums) -> Option<BatchSizes> {
        // An NCCL group or ungrouped call is recognised by a hash of its calls. If its message sizes are fixed, that is
        // `sized`, which includes them. If they vary, it is `shape`, which leaves them out.
        if self.0.iter().any(|batch| batch.is_fixed && batch.sums.sized == sums.sized) {
            return Some(BatchSizes::Fixed);
        }
        let varies = self.0.iter().any(|batch| !batch.is_fixed && batch.sums.shape == sums.shape);
        varies.then_some(BatchSizes::Varying)
    }
}
