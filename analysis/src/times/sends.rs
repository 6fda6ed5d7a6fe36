//! Tells a receive that holds its rank up from one that was only posted ahead, on a stream of its own.
//!
//! ```text
//! stream 1   |------------- receive, waiting -------------|
//! stream 2        |compute| |send|
//!                           ^ a peer was waiting for this send, so the receive had not held the rank up until here
//! ```
//!
//! Only a send that a peer waits for shows this. Other kernels do not, since a rank that is held up can still run them
//! on a side stream.

use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_protocol::times::Sample;

use super::joins::Joins;
use super::timed::Timed;
use crate::thresholds::{KERNEL_ORDER_ERROR_NS, KERNEL_ORDER_ERROR_SHARE};

/// When a rank began the sends that its peers were waiting for, in order.
pub struct AwaitedSends(Vec<i64>);

impl AwaitedSends {
    /// Finds the sends of the rank `timed` that a peer was waiting for, and that begin at the time `from` or later.
    pub fn of(timed: &Timed, joins: &Joins, from: i64) -> AwaitedSends {
        let is_awaited_send = |sample: &&Sample| {
            let kind = timed.kind_of(sample);
            // An NCCL group is described by its first call, so one that begins with a receive and is mixed may hold a
            // send.
            let may_send = kind.call.op == Op::Send || (kind.call.op == Op::Recv && kind.mixed);
            // `caused_ns` is how long a peer waited for this launch. It must be more than the error of the measurement.
            may_send && joins.waiting(kind, sample).is_some_and(|it| it.caused_ns > KERNEL_ORDER_ERROR_NS as u64)
        };
        let sends = timed.samples.iter().filter(|sample| sample.start >= from).filter(is_awaited_send);
        let mut starts = Vec::from_iter(sends.map(|sample| sample.start));
        starts.sort_unstable();
        AwaitedSends(starts)
    }

    /// The start of the last send that a peer was waiting for, among those that begin within `wait` and clearly before
    /// its end.
    pub fn last_within(&self, wait: Range<i64>) -> Option<i64> {
        let length = wait.end.saturating_sub(wait.start);
        // Measured start times are inexact. A send that was queued behind the waiting NCCL kernel, on the same stream,
        // may seem to start up to `error_ns` before the wait ended.
        let error_ns = KERNEL_ORDER_ERROR_NS + (length as f64 * KERNEL_ORDER_ERROR_SHARE) as i64;
        // Count the sends that started clearly before the wait ended. `self.0` holds their start times, sorted.
        let clearly_before_the_end = self.0.partition_point(|start| *start < wait.end.saturating_sub(error_ns));
        self.0[..clearly_before_the_end].last().copied().filter(|start| *start > wait.start)
    }
}
