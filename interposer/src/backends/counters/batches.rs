//! The batches of a rank's step: its calls, as they are launched together. A pass holds a whole batch.

use rangeshim_protocol::Call;
use rangeshim_timeline::operations::Operation;

use super::work::{CallSums, Fit, WorkPattern};

struct StepBatch {
    calls: Vec<Call>,
    sums: CallSums,
    is_fixed: bool,
}

/// The journal does not show where a graph ends, and an exchange is one operation in place of its calls. So batches with
/// those are not found here.
#[derive(Default)]
pub struct StepBatches(Vec<StepBatch>);

impl StepBatches {
    /// `operations` are one step's, and `is_fixed` tells whether a call has its size in every step.
    pub fn of(operations: &[Operation], is_fixed: impl Fn(&Call) -> bool) -> StepBatches {
        let batch = |group: &[Operation]| {
            let (calls, mut sums) = (Vec::from_iter(group.iter().map(|it| it.call)), CallSums::default());
            calls.iter().for_each(|call| sums.add_call(call));
            StepBatch { is_fixed: calls.iter().all(&is_fixed), calls, sums }
        };
        StepBatches(operations.chunk_by(|_, next| next.joins_group).map(batch).collect())
    }

    /// How many batches in a step a reading of `pattern` stands for. If some that fit it vary in size, only those count,
    /// since each batch of a fixed size gets a reading of its own.
    pub fn count(&self, pattern: &WorkPattern) -> u64 {
        let alike = self.0.iter().filter(|batch| batch.sums.shape == pattern.first.batch.shape);
        let fitting =
            alike.filter(|batch| batch.calls.iter().any(|call| pattern.fit_call(call, batch.sums) == Fit::Same));
        let (fixed, varying): (Vec<_>, Vec<_>) = fitting.partition(|batch| batch.is_fixed);
        if varying.is_empty() { fixed.len() as u64 } else { varying.len() as u64 }
    }

    /// Whether all sizes of such a batch are the same in every step, if the step has one.
    pub fn is_fixed(&self, sums: CallSums) -> Option<bool> {
        let is_it = |batch: &&StepBatch| {
            if batch.is_fixed { batch.sums.sized == sums.sized } else { batch.sums.shape == sums.shape }
        };
        self.0.iter().filter(is_it).map(|batch| batch.is_fixed).max()
    }
}
