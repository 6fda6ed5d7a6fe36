//! The records of a trace: the GPU's work, and the host's launches of it.

use std::ops::Range;

use serde::{Deserialize, Serialize, Serializer};

/// A kernel, a copy or a memset on the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Work {
    /// The index of the kernel's name in the trace's `names`, or `None` for a copy or a memset.
    pub name: Option<u32>,
    pub start: i64,
    pub end: i64,
    pub device: u32,
    pub stream: u32,
    /// CUPTI's correlation id. It grows with each launch, and is the same for all kernels of one replay of a graph.
    pub correlation: u32,
    /// The number of thread blocks in a kernel's grid.
    pub blocks: u64,
    /// A number that grows with the kernel's position in its CUDA graph. It is 0 outside a graph.
    pub node: u64,
}

/// A thread's launch of a kernel or a graph, as the hooks saw it. It is written as an array of these fields. Every
/// launch of NCCL's kernels is listed, so on each stream the nth such launch goes with the nth such kernel in
/// the trace's `work`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct HostCall {
    pub thread: u32,
    pub start: i64,
    pub end: i64,
    pub launched: Launched,
    /// The launch's device and CUDA stream, numbered as in [`Work`]. They are recorded only for NCCL's launches, or if
    /// the process has several ranks.
    pub place: Option<(u32, u32)>,
    /// How many more launches this entry stands for. `end` is then the end of the last.
    #[serde(default)]
    pub followers: u32,
}

impl HostCall {
    /// A host counts as busy launching work for this long after each launch.
    pub const BUSY_AFTER_NS: i64 = 500_000;

    /// Makes this entry stand for the launch `next` too, and returns true, if neither is NCCL's and one thread has made
    /// them in quick succession.
    pub fn absorb(&mut self, next: &HostCall) -> bool {
        let is_alike = (self.thread, self.launched, self.place) == (next.thread, next.launched, next.place);
        let is_soon = next.end.saturating_sub(self.end) <= HostCall::BUSY_AFTER_NS;
        let follows = is_alike && is_soon && next.launched == Launched::Other;
        if follows {
            self.end = next.end;
            self.followers += 1;
        }
        follows
    }

    /// The time in which these launches show the host to have been busy.
    pub fn busy(&self) -> Range<i64> {
        let last = if self.followers == 0 { self.start } else { self.end };
        self.start..last.saturating_add(HostCall::BUSY_AFTER_NS)
    }
}

impl Serialize for HostCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let HostCall { thread, start, end, launched, place, followers } = self;
        (thread, start, end, launched, place, followers).serialize(serializer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Launched {
    NcclKernel,
    NcclGraph,
    Other,
}
