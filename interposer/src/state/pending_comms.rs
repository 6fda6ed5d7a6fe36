//! Communicators whose handle NCCL has yet to write: they were made in a group, or do not block.

use crate::base::memory;
use crate::state::comm::Comm;

pub struct PendingComm {
    pub out: HandleSlot,
    pub comm: &'static Comm,
}

/// The address at which NCCL writes a new `ncclComm_t`. Only hooks make such a slot, from the job's own argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct HandleSlot(usize);

impl HandleSlot {
    /// Returns the slot at `index` of the array of handles that starts at this slot.
    pub fn nth(self, index: usize) -> HandleSlot {
        HandleSlot(self.0 + index * size_of::<usize>())
    }

    /// Returns the handle in the slot, or 0. NCCL may write the handle after its call has returned, when the job may
    /// have freed the memory. So the kernel does the reading, which cannot fault.
    pub fn peek(self) -> usize {
        memory::read_word(self.0).unwrap_or(0)
    }

    /// Returns the handle in the slot. This may be called only inside the hook that was given the slot's address.
    pub fn read(self) -> usize {
        // SAFETY: during the call, NCCL itself needs the address to be null or valid.
        if self.0 == 0 { 0 } else { unsafe { (self.0 as *const usize).read_volatile() } }
    }
}
