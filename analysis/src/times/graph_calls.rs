//! Finds the GPU work of each call in one traced replay of a CUDA graph.
//!
//! Calls and nodes are both in the order of their capture, so as a rule the Nth communicating kernel is that of the Nth
//! call. A call that NCCL runs on copy engines has copies in place of a kernel:
//!
//! ```text
//! calls    allreduce            allgather              allreduce
//! nodes    AllReduce    gemm    copy copy      gemm    AllReduce
//! time     |=======|    |==|....|===|===|      |==|    |=======|
//!                          ^------------^ the all-gather, which waits from the end of the node before it
//! ```

use std::ops::Range;

use rangeshim_protocol::trace::Work;
use rangeshim_protocol::{Call, KernelName, Op};

/// One node that a replay has run.
#[derive(Clone, Copy)]
pub struct RanNode<'a> {
    /// The node's index in the trace's work.
    pub at: usize,
    pub work: &'a Work,
    /// Set if the node is a kernel that communicates.
    pub communicating: Option<&'a KernelName>,
}

/// What has carried out one call.
#[derive(Debug, PartialEq)]
pub enum Carrier {
    /// The kernel with this index in the trace's work.
    Kernel(usize),
    CopyEngines {
        during: Range<i64>,
    },
    /// The call had no kernel, and its copies cannot be told from the job's own.
    Unknown,
}

/// Returns the carrier of each of `calls`, or `None` if the kernels among `nodes` do not fit them.
pub fn carriers(calls: &[Call], nodes: &[RanNode]) -> Option<Vec<Carrier>> {
    let mut without_a_kernel = calls.len().checked_sub(nodes.iter().filter(|it| it.communicating.is_some()).count())?;
    let mut calls = calls.iter().peekable();
    let mut carriers = Vec::new();
    // Each stretch ends in a communicating kernel, except perhaps the last.
    let mut stretches = nodes.split_inclusive(|node| node.communicating.is_some());
    let mut previous_end = None;
    while calls.peek().is_some() {
        let stretch = stretches.next().unwrap_or_default();
        let kernel = stretch.last().and_then(|last| Some((last, last.communicating?)));
        let mut on_copy_engines = 0;
        while without_a_kernel != 0
            && calls
                .next_if(|call| call.may_use_copy_engines() && kernel.is_none_or(|it| !is_for(it.1, call)))
                .is_some()
        {
            on_copy_engines += 1;
            without_a_kernel -= 1;
        }
        carriers.extend(of_copies(stretch, previous_end, on_copy_engines));
        if calls.next().is_some() {
            let (node, _) = kernel?;
            carriers.push(Carrier::Kernel(node.at));
            previous_end = Some(node.work.end);
        }
    }
    (without_a_kernel == 0).then_some(carriers)
}

/// Whether NCCL may have launched `kernel` for `call`, which is one that copy engines can do.
fn is_for(kernel: &KernelName, call: &Call) -> bool {
    kernel.is_nccl() && kernel.base.contains(if call.op == Op::AllGather { "AllGather" } else { "SendRecv" })
}

/// The carriers of this `count` of calls without a kernel, which lie among the nodes in `stretch`. They are known only
/// if that has just as many runs of copies.
fn of_copies(stretch: &[RanNode], mut previous_end: Option<i64>, count: usize) -> Vec<Carrier> {
    let mut found = Vec::new();
    for run in stretch.chunk_by(|one, next| one.work.name.is_none() && next.work.name.is_none()) {
        let start = run.iter().map(|node| node.work.start).chain(previous_end).min().unwrap_or_default();
        previous_end = run.iter().map(|node| node.work.end).max();
        if run[0].work.name.is_none() {
            found.push(Carrier::CopyEngines { during: start..previous_end.unwrap_or(start) });
        }
    }
    if found.len() == count { found } else { (0..count).map(|_| Carrier::Unknown).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Node N of `names` runs from 10N + 5 to 10N + 10, and an empty name is a copy.
    fn carriers_of(ops: &[Op], names: &[&str]) -> Option<Vec<Carrier>> {
        let call = |op: &Op| Call { op: *op, size: Some(8), dtype: None, comm: 0, nranks: 2, peer: None };
        let kernels = Vec::from_iter(names.iter().map(|name| KernelName::new(name)));
        let work = Vec::from_iter((0..).zip(names).map(|(at, name)| Work {
            name: (!name.is_empty()).then_some(0),
            start: 10 * at + 5,
            end: 10 * at + 10,
            ..Work::default()
        }));
        let node =
            |at: usize| RanNode { at, work: &work[at], communicating: Some(&kernels[at]).filter(|it| it.is_nccl()) };
        carriers(&Vec::from_iter(ops.iter().map(call)), &Vec::from_iter((0..names.len()).map(node)))
    }

    #[test]
    fn a_call_on_copy_engines_gets_its_copies_and_the_other_calls_keep_their_kernels() {
        use Carrier::*;
        const REDUCE: &str = "ncclDevKernel_AllReduce";
        const GATHER: &str = "ncclDevKernel_AllGather";
        let ops = [Op::AllReduce, Op::AllGather, Op::AllReduce, Op::AllGather];
        assert_eq!(
            carriers_of(&ops, &[REDUCE, "gemm", "", "", "gemm", REDUCE, GATHER]).unwrap(),
            [Kernel(0), CopyEngines { during: 20..40 }, Kernel(5), Kernel(6)]
        );
        assert_eq!(
            carriers_of(&ops, &[REDUCE, GATHER, REDUCE, "", "gemm", ""]).unwrap(),
            [Kernel(0), Kernel(1), Kernel(2), Unknown]
        );
        assert_eq!(carriers_of(&ops, &[REDUCE, "", ""]), None);
        assert_eq!(carriers_of(&ops[..1], &[REDUCE, REDUCE]), None);
    }
}
