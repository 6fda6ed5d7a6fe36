//! A profiler range as a rank's journal records it, and the NVTX labels by which a profiler's report names it.

use crate::call::{Call, Choice, KernelName, Layer, Site};
use crate::text::size;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum RangeState {
    Open = 1,
    /// All the profiler range's work was enqueued. This is recorded before the profiler is stopped, since ncu may end
    /// the process inside `cuProfilerStop`.
    Closed = 2,
}

/// A set of facts about a profiler range, one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Flags(pub(super) u64);

impl Flags {
    pub const NONE: Flags = Flags(0);
    /// The range brackets the outermost `ncclGroupEnd`, and so the whole group.
    pub const GROUPED: Flags = Flags(1);
    /// The profiler range ended before it held as many matching calls or kernels as its selector's `span=` asks for.
    pub const CUT_SHORT: Flags = Flags(2);
    /// The range could not end when it should have, and may hold later work.
    pub const EXTENDED: Flags = Flags(4);
    /// NCCL or the driver returned an error inside the range.
    pub const FAILED: Flags = Flags(8);
    /// The range brackets the replay of a CUDA graph, and so the whole graph.
    pub const GRAPH: Flags = Flags(16);
    /// The range is one pass of [GPU counter collection](crate::run::reading), which the job does by itself through
    /// CUPTI.
    pub const PASS: Flags = Flags(32);
    /// The NCCL call that opened the range is the rank's first of that op, size, type and communicator, and so may
    /// include NCCL's set-up.
    pub const FIRST_USE: Flags = Flags(64);
    /// The profiler range also holds NCCL kernels of another rank, which shares this rank's process and CUDA context.
    pub const SIBLINGS: Flags = Flags(128);
    /// The range begins inside a CUDA graph, which was replayed in pieces so that the range holds only what was
    /// selected.
    pub const IN_GRAPH: Flags = Flags(256);

    pub fn with(self, flag: Flags) -> Flags {
        Flags(self.0 | flag.0)
    }

    pub fn without(self, flag: Flags) -> Flags {
        Flags(self.0 & !flag.0)
    }

    pub fn has(self, flag: Flags) -> bool {
        self.0 & flag.0 != 0
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct RangeKernel {
    /// The kernel's mangled name, as the driver gives it.
    pub name: String,
    pub launches: u64,
}

/// What opened a profiler range: an NCCL call, a kernel launch, or the job's own profiler start.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Subject {
    Call(Call),
    /// A launch of the kernel with this mangled name.
    Kernel(String),
    /// The job's own call to start the profiler.
    App,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Range {
    pub state: RangeState,
    pub flags: Flags,
    /// The host's time from the profiler range's first kernel launch to its last. It is set only if the range also
    /// holds kernels of other ranks in this process ([`Flags::SIBLINGS`]), and is 0 if we delayed the ranks' kernels so
    /// that they started together.
    #[serde(default)]
    pub skew_ns: u32,
    pub subject: Subject,
    /// If a call opened the range, that call's sequence number on its communicator.
    pub sequence: u64,
    /// The index, among the policy's selectors, of the one that asked for this range.
    pub selector: usize,
    /// How many calls or kernels the selector had matched before the one that opened this range. As `skip=`, this
    /// number picks the same one again.
    pub occurrence: u64,
    /// How many NCCL calls the range holds.
    pub calls: u64,
    /// How many kernels were launched in the range, including any that `kernels` had no room for.
    pub launches: u64,
    pub kernels: Vec<RangeKernel>,
    /// The place in the job's code that made the NCCL call which opened the range.
    #[serde(default)]
    pub site: Option<Site>,
    /// The layer of the call that opened the range.
    #[serde(default)]
    pub layer: Option<Layer>,
    /// The algorithm and protocol that NCCL chose for the call which opened the range.
    #[serde(default)]
    pub choice: Option<Choice>,
}

impl Range {
    /// A range that is about to open.
    ///
    /// `subject` is the NCCL call, kernel or profiler start that opens the profiler range, and `sequence` is such a
    /// call's number on its communicator. `selector` is the index of the user's selector that asked for the range, and
    /// `occurrence` is how many matches that selector had before this one.
    pub fn new(subject: Subject, sequence: u64, selector: usize, occurrence: u64) -> Range {
        let state = RangeState::Open;
        let flags = Flags::NONE;
        Range {
            state,
            flags,
            skew_ns: 0,
            subject,
            sequence,
            selector,
            occurrence,
            calls: 0,
            launches: 0,
            kernels: Vec::new(),
            site: None,
            layer: None,
            choice: None,
        }
    }

    pub fn call(&self) -> Option<Call> {
        if let Subject::Call(call) = self.subject { Some(call) } else { None }
    }

    /// Returns the further NVTX labels of the range, which name its call's layer and line of Python where those are
    /// known. ncu puts quotes around labels, so quotes inside a label are replaced.
    pub fn labels_of_place(&self) -> impl Iterator<Item = String> {
        let layer = self.layer.as_ref().map(|layer| format!("layer {layer}"));
        let line = self.site.as_ref().filter(|site| site.line.is_some()).map(|site| format!("at {site}"));
        layer.into_iter().chain(line).map(|label| label.replace('"', "?"))
    }

    /// Returns the NVTX label that describes this range: what opened it, its `occurrence` and the rank. The label
    /// avoids the characters that mean something in ncu's NVTX filters.
    pub fn label(&self, rank: u32) -> String {
        let size = self.call().and_then(|call| call.size).map(size::format);
        format!("{} #{} rank={rank}", self.subject_with_size_as(size), self.occurrence)
    }

    /// Returns the part of the range's NVTX label that names the call, kernel or profiler start that opened the range.
    /// It leaves out the occurrence and the rank. `size` is the text to show as a call's size.
    pub fn subject_with_size_as(&self, size: Option<String>) -> String {
        let subject = match &self.subject {
            Subject::Call(call) => call.with_size_as(size),
            // The job opened this profiler range itself, by starting the profiler. `app` is also the word by which a
            // selector asks for such ranges.
            Subject::App => "app".into(),
            Subject::Kernel(name) => {
                let base = KernelName::new(name).base;
                // Only letters and digits are kept, since some other characters mean something in ncu's NVTX filters.
                let plain = base.chars().take(100).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
                "kernel ".chars().chain(plain).collect()
            }
        };
        if self.flags.has(Flags::GRAPH) { format!("whole graph with {subject}") } else { subject }
    }
}
