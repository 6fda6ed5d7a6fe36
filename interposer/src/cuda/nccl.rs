//! Our own calls to NCCL.

use std::ffi::{CStr, c_int};

use crate::base::thread::Thread;
use crate::loader::scope;

/// An `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct NcclResult(pub c_int);

impl NcclResult {
    const SUCCESS: NcclResult = NcclResult(0);
    pub const INVALID_USAGE: NcclResult = NcclResult(5);
    /// A non-blocking communicator's answer, and no error.
    pub const IN_PROGRESS: NcclResult = NcclResult(7);

    pub fn is_accepted(self) -> bool {
        matches!(self, NcclResult::SUCCESS | NcclResult::IN_PROGRESS)
    }
}

macro_rules! define_entry_points {
    ($($_op:ident $_name:literal $_size:ident $_partner:ident { $($function:ident $_arguments:tt)* })*) => {
        /// The functions whose calls go to the copy of NCCL that made their communicator.
        #[allow(non_camel_case_types, clippy::enum_variant_names, reason = "these are NCCL's names")]
        #[derive(Clone, Copy)]
        pub enum EntryPoint { $($($function,)*)* ncclCommGetAsyncError }
    };
}

rangeshim_protocol::nccl_operations!(define_entry_points);

impl EntryPoint {
    pub const COUNT: usize = EntryPoint::ncclCommGetAsyncError as usize + 1;
}

/// A communicator's size, and this member's place in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub nranks: u32,
    pub rank: u32,
}

impl Shape {
    pub fn new(nranks: c_int, rank: c_int) -> Option<Shape> {
        (0..nranks).contains(&rank).then_some(Shape { nranks: nranks as u32, rank: rank as u32 })
    }
}

/// The size of a communicator that the job is passing to the NCCL at `nccl_address`, and this rank in it.
pub fn shape(handle: usize, nccl_address: usize) -> Option<Shape> {
    Shape::new(query(c"ncclCommCount", handle, nccl_address)?, query(c"ncclCommUserRank", handle, nccl_address)?)
}

/// The GPU of a communicator that the job is passing to the NCCL at `nccl_address`.
pub fn device(handle: usize, nccl_address: usize) -> Option<c_int> {
    query(c"ncclCommCuDevice", handle, nccl_address)
}

/// The version of the NCCL at `nccl_address`, as 22809 for 2.28.9.
pub fn version(nccl_address: usize) -> Option<c_int> {
    type GetVersion = extern "C" fn(&mut c_int) -> NcclResult;
    let (function, mut version) = (scope::function_beside(c"ncclGetVersion", nccl_address)?, 0);
    // SAFETY: that is the function's signature.
    (unsafe { std::mem::transmute::<usize, GetVersion>(function) }(&mut version) == NcclResult::SUCCESS)
        .then_some(version)
}

/// Whether a non-blocking communicator is still busy. The caller holds `Process::query_lock`.
pub fn is_in_progress(handle: usize, nccl_address: usize) -> bool {
    query(c"ncclCommGetAsyncError", handle, nccl_address) == Some(NcclResult::IN_PROGRESS.0)
}

fn query(name: &CStr, handle: usize, nccl_address: usize) -> Option<c_int> {
    type Query = unsafe extern "C" fn(usize, &mut c_int) -> NcclResult;
    let function = scope::function_beside(name, nccl_address).or_else(|| scope::linked_target(name, nccl_address))?;
    let mut value = 0;
    // SAFETY: the queries above share this signature. The handle is one that the job is about to use
    // itself, or one that cannot end while the caller holds its lock.
    let call = || unsafe { std::mem::transmute::<usize, Query>(function)(handle, &mut value) };
    (Thread::with(|thread| thread.in_nccl.during(call)) == NcclResult::SUCCESS).then_some(value)
}
