//! Follows which communicators NCCL runs in one queue.
//!
//! A communicator that is split from a parent with `splitShare` uses the parent's resources. Among them is the stream
//! by which NCCL makes each kernel wait for the one before it. So the kernels of the whole *family* run in the order of
//! their calls, even on different streams of the job, and two ranks that call them in opposite orders deadlock.
//!
//! The journal has one flag for this, and so can describe one family for each rank. That is the first to be split. The
//! communicators of a later family seem to have a queue each, so that a cycle among them is missed, and none is made
//! up.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::vars;

/// One communicator's part in the sharing of a queue.
#[derive(Default)]
pub struct QueueSharing {
    /// Whether the communicator has `splitShare`, so that those which are split from it use its queue.
    shares_with_children: AtomicBool,
    is_in_recorded_family: AtomicBool,
}

impl QueueSharing {
    /// Decides, as NCCL does, whether a new communicator has `splitShare`. The environment variable comes first, then
    /// the value that the job has `configured`. A communicator that is made without a configuration has its `parent`'s.
    pub fn configure(&self, configured: Option<c_int>, parent: Option<&QueueSharing>) {
        let variable = vars::get("NCCL_COMM_SPLIT_SHARE_RESOURCES").map(|value| value.parse().unwrap_or(0));
        let shares = match variable.or(configured) {
            Some(value) => value == 1,
            None => parent.is_some_and(|parent| parent.shares_with_children.load(Relaxed)),
        };
        self.shares_with_children.store(shares, Relaxed);
    }

    /// Notes that `child` has been split from this communicator, and returns whether both are to get the journal's
    /// flag. `has_recorded_family` is the rank's record of whether some family has that flag already.
    pub fn split(&self, child: &QueueSharing, has_recorded_family: &AtomicBool) -> bool {
        let is_recorded = self.shares_with_children.load(Relaxed)
            && (self.is_in_recorded_family.load(Relaxed) || !has_recorded_family.swap(true, Relaxed));
        if is_recorded {
            self.is_in_recorded_family.store(true, Relaxed);
            child.is_in_recorded_family.store(true, Relaxed);
        }
        is_recorded
    }
}
