//! Our own calls to NCCL.

use std::ffi::{CStr, c_int};

use crate::base::thread::Thread;
use crate::loader::scope;
use crate::state::comm::Shape;

pub const SUCCESS: c_int = 0;
/// A non-blocking communicator's answer, and no error.
pub const IN_PROGRESS: c_int = 7;

pub fn accepted(result: c_int) -> bool {
    matches!(result, SUCCESS | IN_PROGRESS)
}

/// The size of a communicator that the job is inside_gate to the NCCL at `nccl_address`, and this rank in it.
pub fn shape(handle: usize, nccl_address: usize) -> Option<Shape> {
    Shape::new(query(c"ncclCommCount", handle, nccl_address)?, query(c"ncclCommUserRank", handle, nccl_address)?)
}

/// The GPU of such a communicator.
pub fn device(handle: usize, nccl_address: usize) -> Option<c_int> {
    query(c"ncclCommCuDevice", handle, nccl_address)
}

/// Whether a non-blocking communicator is still busy. The caller holds `Process::query_lock`.
pub fn is_in_progress(handle: usize, nccl_address: usize) -> bool {
    query(c"ncclCommGetAsyncError", handle, nccl_address) == Some(IN_PROGRESS)
}

fn query(name: &CStr, handle: usize, nccl_address: usize) -> Option<c_int> {
    type Query = unsafe extern "C" fn(usize, &mut c_int) -> c_int;
    let function = scope::beside(name, nccl_address).or_else(|| scope::binding(name, nccl_address))?;
    let mut value = 0;
    // SAFETY: the queries above share this signature. The handle is one that the job is about to use
    // itself, or one that cannot end while the caller holds its lock.
    let call = || unsafe { std::mem::transmute::<usize, Query>(function)(handle, &mut value) };
    (Thread::with(|thread| thread.in_nccl.during(call)) == SUCCESS).then_some(value)
}
