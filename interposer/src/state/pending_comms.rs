//! Communicators whose handle NCCL has yet to write, because they were created inside an NCCL group or are
//! non-blocking.

use crate::base::memory;
use crate::state::comm::Comm;

pub struct PendingComm {
    pub out: HandleSlot,
    pub comm: &'static Comm,
}

/// The address at which NCCL writes a new `ncclComm_t`. A value of this type comes only from the pointer that the job
/// passes to one of our hooks.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct HandleSlot(usize);

impl HandleSlot {
    /// Treats this address as the start of an array of `ncclComm_t`, and returns the address of the element at `index`.
    pub fn nth(self, index: usize) -> HandleSlot {
        HandleSlot(self.0 + index * size_of::<usize>())
    }

    /// Returns the `ncclComm_t` at this address, or 0 if it cannot be read. NCCL may write the handle after its call
    /// has returned, when the job may have freed the memory. So it is read through a system call, which cannot crash on
    /// a bad address.
    pub fn peek(self) -> usize {
        memory::read_word(self.0).unwrap_or(0)
    }

    /// Returns the `ncclComm_t` at this address. This may be called only inside the hook to which the job passed the
    /// address.
    pub fn read(self) -> usize {
        // SAFETY: we are inside the NCCL call to which the job passed this address, and NCCL requires it to be null or
        // valid.
        if self.0 == 0 { 0 } else { unsafe { (self.0 as *const usize).read_volatile() } }
    }
}
