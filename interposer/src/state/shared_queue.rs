//! Follows which communicators NCCL runs in one queue.
//!
//! A communicator that is split from a parent with `splitShare`, or shrunk from one with `shrinkShare`, uses the
//! parent's resources. Among them is the stream by which NCCL makes each kernel wait for the one before it. So the
//! kernels of the whole *family* run in the order of their calls, even on different streams of the job, and two ranks
//! that call them in opposite orders deadlock.

use once_cell::race::OnceBox;
use rangeshim_protocol::vars;

/// Which of a communicator's children use its queue.
#[derive(Clone, Copy, Default)]
pub struct Shares {
    pub with_splits: bool,
    pub with_shrinks: bool,
}

/// One communicator's part in the sharing of a queue.
#[derive(Default)]
pub struct QueueSharing {
    shares: OnceBox<Shares>,
    /// The index of the communicator whose queue this one uses, once it is known to share one.
    owner: OnceBox<u32>,
}

impl QueueSharing {
    /// Decides, as NCCL does, with which children a new communicator shares its queue. The environment variables come
    /// first, then what the job has `configured`. A communicator that is made without a configuration has its
    /// `parent`'s.
    pub fn configure(&self, configured: Option<Shares>, parent: Option<&QueueSharing>) {
        let given = configured.or(parent.map(QueueSharing::shares)).unwrap_or_default();
        let is_on = |variable: &str, given: bool| vars::get(variable).map_or(given, |value| value == "1");
        _ = self.shares.set(Box::new(Shares {
            with_splits: is_on("NCCL_COMM_SPLIT_SHARE_RESOURCES", given.with_splits),
            with_shrinks: is_on("NCCL_COMM_SHRINK_SHARE_RESOURCES", given.with_shrinks),
        }));
    }

    pub fn shares(&self) -> Shares {
        self.shares.get().copied().unwrap_or_default()
    }

    /// Notes that `child` uses the queue of this communicator, which has the index `own_index`. Returns the index of
    /// the family's first communicator.
    pub fn share_with(&self, child: &QueueSharing, own_index: u32) -> u32 {
        let owner = *self.owner.get_or_init(|| Box::new(own_index));
        _ = child.owner.set(Box::new(owner));
        owner
    }
}
