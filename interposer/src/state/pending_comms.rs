//! Communicators whose handle NCCL has yet to write: they were made in a group, or do not block.

use crate::base::memory;
use crate::state::comm::Comm;

pub struct PendingComm {
    pub out: HandleSlot,
    pub comm: &'static Comm,
}

/// Where NCCL writes a new handle. Only hooks make one, from the job's own argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct HandleSlot(usize);

impl HandleSlot {
    /// The slot at `index` of the array that starts here.
    pub fn nth(self, index: usize) -> HandleSlot {
        HandleSlot(self.0 + index * size_of::<usize>())
    }

    /// The handle there, or 0. NCCL may write it after the call has returned, and by then we cannot
    /// know that the memory is still the job's; so the kernel reads it, which cannot fault.
    pub fn peek(self) -> usize {
        memory::read_word(self.0).unwrap_or(0)
    }

    /// The handle there, inside the hook that was given this address.
    pub fn read(self) -> usize {
        // SAFETY: during the call, NCCL itself needs the address to be null or valid.
        if self.0 == 0 { 0 } else { unsafe { (self.0 as *const usize).read_volatile() } }
    }
}
