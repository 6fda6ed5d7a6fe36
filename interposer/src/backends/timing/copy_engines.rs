//! Times the collectives that NCCL runs on copy engines. Those are waits and copies on the call's stream, with no
//! kernel to put CUDA events around, so the events go around the whole call.
//!
//! Whether a call will launch a kernel is known only afterwards. The start event is therefore recorded on speculation:
//! at a communicator's first call of an op that copy engines can do, and at all later ones once one has had no kernel.

use std::sync::LazyLock;

use rangeshim_protocol::{Call, KernelName, Op, journal};

use super::Timing;
use super::batch::OpenBatch;
use super::kernels::begin_timing;
use super::queue::BatchQueue;
use crate::cuda::driver::{DeviceStream, Driver};
use crate::state::backend::{KernelLaunch, NcclWork};
use crate::state::rank::Rank;
use crate::sync::nonblocking;

static IN_PLACE_OF_A_KERNEL: LazyLock<KernelName> = LazyLock::new(|| KernelName::new(Call::COPY_ENGINES));

/// The communicator's id and the op of `batch`, if it is to be timed and copy engines may carry it.
fn key_of(batch: &OpenBatch) -> Option<(u64, Op)> {
    let call = batch.calls.call;
    let moves_data = call.nranks > 1 && batch.calls.size != Some(0);
    // A non-blocking communicator may enqueue its work after the call has returned.
    let is_enqueued_at_once = !batch.is_replayed && !nonblocking::is_expected();
    (batch.calls.is_chosen && call.may_use_copy_engines() && moves_data && is_enqueued_at_once)
        .then_some((batch.calls.comm_id, call.op))
}

/// Records a start event before the batch at the index `at` of `queue.open`, if it is likely to launch no kernel.
pub fn before_call(queue: &mut BatchQueue, at: usize, rank: &Rank) -> Option<()> {
    if queue.copy_engine_use.get(&key_of(&queue.open[at])?) == Some(&false) {
        return None;
    }
    let driver = Driver::get()?;
    let stream = queue.open[at].first_stream()?;
    let context = driver.context_at(DeviceStream { stream, device: queue.open[at].device })?;
    let work = Some(NcclWork::Kernel(&IN_PLACE_OF_A_KERNEL));
    let launch = KernelLaunch { driver, context, stream, grid: [0; 3], work };
    queue.open[at].around_call = driver.within(context, || begin_timing(queue, at, rank, &launch));
    Some(())
}

impl Timing {
    /// Records the end event after the batch at the index `at` of `queue.open`, if it has launched no kernel. If it has
    /// launched one, the events of [`before_call`] are given up.
    pub(super) fn after_call(&self, queue: &mut BatchQueue, at: usize) -> Option<()> {
        let open = &mut queue.open[at];
        if let Some(key) = key_of(open) {
            *queue.copy_engine_use.entry(key).or_default() |= !open.has_kernel;
        }
        let mut launched = open.around_call.take()?;
        let driver = Driver::get()?;
        if !open.has_kernel && driver.within(launched.context, || driver.record(launched.end, launched.stream)) {
            launched.returned = journal::now();
            self.set_launched(open, launched);
        } else {
            let events = [launched.before_start, Some(launched.start), Some(launched.end)];
            events.into_iter().flatten().for_each(|event| driver.destroy_event(event));
        }
        Some(())
    }
}
