//! What can be known of a kernel that communicates, and of one launch of it.

use crate::call::dtype::Dtype;

/// How much a kernel computes besides communicating.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Computing {
    Nothing,
    /// It also does something cheap, such as a norm or a weighted sum.
    Little,
    /// Most of its time is compute, such as a whole GEMM.
    Mostly,
}

/// The arguments of one kernel launch.
pub trait KernelArguments {
    /// Returns all bytes of the argument with this `index`, or `None` if there is none or the driver cannot tell.
    fn bytes(&self, index: usize) -> Option<&[u8]>;
}

/// What a kernel's name and arguments tell of one launch. Whatever cannot be trusted is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LaunchFacts {
    /// The size in bytes, as nccl-tests counts it.
    pub size: Option<u64>,
    pub dtype: Option<Dtype>,
    /// How many ranks take part.
    pub nranks: Option<u32>,
    /// The launching rank's number among those.
    pub member: Option<u32>,
}
