//! Our own calls to NCCL.

use std::ffi::{CStr, c_int};

use crate::base::thread::Thread;
use crate::loader::scope;

/// An `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct NcclResult(pub c_int);

impl NcclResult {
    pub const SUCCESS: NcclResult = NcclResult(0);
    pub const INVALID_ARGUMENT: NcclResult = NcclResult(4);
    pub const INVALID_USAGE: NcclResult = NcclResult(5);
    /// `ncclRemoteError`: the connection to another rank is lost, as when that rank's process has ended.
    pub const REMOTE_ERROR: NcclResult = NcclResult(6);
    /// `ncclInProgress`: a non-blocking communicator has accepted the call and is still working on it. This is no
    /// error.
    pub const IN_PROGRESS: NcclResult = NcclResult(7);

    pub fn is_accepted(self) -> bool {
        matches!(self, NcclResult::SUCCESS | NcclResult::IN_PROGRESS)
    }

    /// Whether NCCL has rejected a call before doing anything, so that the communicator can go on being used. Other
    /// errors may come after a launch.
    pub fn is_refusal(self) -> bool {
        matches!(self, NcclResult::INVALID_ARGUMENT | NcclResult::INVALID_USAGE)
    }
}

macro_rules! define_entry_points {
    ($($_op:ident $_name:literal $_size:ident $_partner:ident { $($function:ident $_arguments:tt)* })*) => {
        /// The NCCL functions that take a communicator. If the process has several copies of NCCL, a call to one of
        /// these is forwarded to the copy that made the communicator.
        #[allow(non_camel_case_types, clippy::enum_variant_names, reason = "these are NCCL's names")]
        #[derive(Clone, Copy)]
        pub enum EntryPoint { $($($function,)*)* ncclCommGetAsyncError }
    };
}

rangeshim_protocol::nccl_operations!(define_entry_points);

impl EntryPoint {
    pub const COUNT: usize = EntryPoint::ncclCommGetAsyncError as usize + 1;
}

/// A communicator's size, and the rank number that one handle to it has, as `ncclCommUserRank` gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub nranks: u32,
    pub rank: u32,
}

impl Shape {
    pub fn new(nranks: c_int, rank: c_int) -> Option<Shape> {
        (0..nranks).contains(&rank).then_some(Shape { nranks: nranks as u32, rank: rank as u32 })
    }

    /// The shape that is left once `ncclCommShrink` has taken out the `excluded` ranks. The others keep their order.
    pub fn without(self, excluded: &[c_int]) -> Option<Shape> {
        let excluded_before = excluded.iter().filter(|other| **other < self.rank as c_int).count();
        Shape::new(self.nranks as c_int - excluded.len() as c_int, self.rank as c_int - excluded_before as c_int)
    }
}

/// Asks NCCL for the size of the communicator `handle`, and for the handle's rank number in it. `nccl_address` is any
/// address in the copy of NCCL to which the job is passing the handle.
pub fn shape(handle: usize, nccl_address: usize) -> Option<Shape> {
    let nranks = query(c"ncclCommCount", handle, nccl_address)?;
    let rank = query(c"ncclCommUserRank", handle, nccl_address)?;
    Shape::new(nranks, rank)
}

/// Asks NCCL for the GPU of the communicator `handle`. `nccl_address` is any address in the copy of NCCL to which the
/// job is passing the handle.
pub fn device(handle: usize, nccl_address: usize) -> Option<c_int> {
    query(c"ncclCommCuDevice", handle, nccl_address)
}

/// Returns the version of the copy of NCCL that contains `nccl_address`, such as 22809 for 2.28.9.
pub fn version(nccl_address: usize) -> Option<c_int> {
    type GetVersion = extern "C" fn(&mut c_int) -> NcclResult;
    let function = scope::function_beside(c"ncclGetVersion", nccl_address)?;
    // SAFETY: `GetVersion` is the signature of `ncclGetVersion`.
    let get_version = unsafe { std::mem::transmute::<usize, GetVersion>(function) };
    let mut version = 0;
    (get_version(&mut version) == NcclResult::SUCCESS).then_some(version)
}

/// Whether the non-blocking communicator `handle` still reports `ncclInProgress`. The caller must hold
/// `Process::query_lock`, which keeps the job from destroying the communicator meanwhile.
pub fn is_in_progress(handle: usize, nccl_address: usize) -> bool {
    query(c"ncclCommGetAsyncError", handle, nccl_address) == Some(NcclResult::IN_PROGRESS.0)
}

/// Calls NCCL's function `name`, which takes a communicator and writes one `int`, in the copy of NCCL at
/// `nccl_address`. Returns that `int` if the call succeeds.
fn query(name: &CStr, handle: usize, nccl_address: usize) -> Option<c_int> {
    type Query = unsafe extern "C" fn(usize, &mut c_int) -> NcclResult;
    // The function is taken from the library that contains `nccl_address`, or else from the library to which the
    // dynamic linker would bind a call from there.
    let function = scope::function_beside(name, nccl_address).or_else(|| scope::linked_target(name, nccl_address))?;
    let mut value = 0;
    // SAFETY: every `name` that this module passes has the signature `Query`. The communicator is live: either the job
    // is about to use it itself, or our caller holds `Process::query_lock`, which keeps it from being destroyed.
    let call = || unsafe { std::mem::transmute::<usize, Query>(function)(handle, &mut value) };
    // The `in_nccl` flag tells our hooks that any NCCL calls which NCCL makes meanwhile are not the job's.
    (Thread::with(|thread| thread.in_nccl.during(call)) == NcclResult::SUCCESS).then_some(value)
}
