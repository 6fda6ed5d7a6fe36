//! The kernels that communicate and are not NCCL's: how to know them by name, and what a launch's arguments tell.

use super::dtype::Dtype;
use super::op::Op;
use super::provider::Provider;

/// What is known of a kernel that communicates from its name alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Family {
    pub provider: Provider,
    /// A kernel that waits for all its peers has an op that [waits for all](Op::waits_for_all). One that waits for
    /// one peer, or for none, has a one-sided op.
    pub op: Op,
    pub computing: Computing,
}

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

impl Family {
    /// Returns the family of the kernel with this `signature`, which is its whole demangled name. `base` is the
    /// function's own name.
    pub(super) fn of(signature: &str, base: &str) -> Option<Family> {
        let (provider, op) = match base {
            "cross_device_reduce_1stage" | "cross_device_reduce_2stage" => (Provider::Vllm, Op::AllReduce),
            "one_shot_all_reduce_kernel" => (Provider::Torch, Op::AllReduce),
            "barrier_kernel" => (Provider::Torch, Op::Barrier),
            "notify_dispatch" if signature.contains("deep_ep::") => (Provider::DeepEp, Op::AllToAll),
            _ => return None,
        };
        Some(Family { provider, op, computing: Computing::Nothing })
    }

    /// Returns the family of a kernel that the user has named with `--comm-kernel`.
    pub(super) fn of_users_kernel(_base: &str) -> Family {
        Family { provider: Provider::User, op: Op::Collective, computing: Computing::Nothing }
    }

    /// Reads what it can from one launch of the kernel of this family with this `signature`.
    pub(super) fn read_launch(&self, _signature: &str, _arguments: &dyn KernelArguments) -> LaunchFacts {
        LaunchFacts::default()
    }
}
