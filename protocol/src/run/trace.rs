//! The files of `rangeshim explain`. A *window* is a few training steps in which all ranks trace their GPU work. The
//! files describe the windows, and what each process has traced in them.
//!
//! Rank 0 is the *leader*, which opens and closes the windows. It keeps its latest window in one file, which all
//! processes watch. Times are nanoseconds since the Unix epoch.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use super::request::{Request, RequestKind};

/// The folder of the files of `explain`, inside the run directory.
pub const FOLDER: &str = "traces";
/// The name of the file, in [`FOLDER`], by which rank 0 tells all processes when to trace. It holds the latest
/// [`Window`].
pub const CURRENT: &str = "current";
/// The extension of the file that describes a finished tracing window: a few training steps that all ranks traced.
pub const WINDOW: &str = "window";
/// The extension of the file with one process's [`Trace`] of a few training steps.
pub const TRACE: &str = "trace";
/// The extension of an empty file, which a process keeps while its GPU is still busy with work from before the training
/// steps that are to be traced.
pub const BEHIND: &str = "behind";
/// In one tracing window, a process keeps at most this many records of GPU kernels and copies, and as many of the
/// host's launch calls.
pub const MOST_RECORDS: usize = 1 << 19;
pub const FORMAT: u32 = 3;

/// A few training steps in which all ranks trace their GPU work for `rangeshim explain`. Rank 0 opens and closes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub format: u32,
    /// The serial number of the policy that asked for this tracing.
    pub request: u64,
    /// Which of the profiling requests that rank 0's process has adopted asked for this tracing, counted from 1. See
    /// [`Request::ordinal`].
    #[serde(default)]
    pub ordinal: u64,
    /// Identifies the process that led this tracing as rank 0, since several processes of a job may have a rank 0. The
    /// id is the time at which that process began to look for the job's training step.
    pub leader: u64,
    /// How many times the leading rank 0 has started tracing a few training steps, this time included.
    pub number: u32,
    /// The host of the rank 0 that started this round of tracing.
    pub host: String,
    pub pid: u32,
    pub state: State,
    /// How many training steps the user asked to have traced.
    pub wanted: u32,
    /// About how long one training step takes.
    pub step_ns: u64,
    /// Once tracing has stopped, the range of rank 0's NCCL call numbers in each training step that was traced.
    pub steps: Vec<Range<u64>>,
    /// Whether, when tracing stopped, the job's pattern of NCCL calls had repeated for long enough to be sure that one
    /// repeat is a training step.
    pub is_settled: bool,
    /// Set if the rank that started this round of tracing will start no more, because it is no longer rank 0: it has
    /// joined a larger communicator, and has taken its rank number from that.
    #[serde(default)]
    pub has_resigned: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Open,
    /// This window of tracing has ended, and rank 0 may open another.
    #[default]
    Closed,
    Last,
}

impl Window {
    /// Identifies the profiling request for which this tracing window was opened.
    /// A window is a few training steps in which all ranks trace their GPU work.
    pub fn answers(&self) -> Request {
        match self.format {
            // Files up to format 2 identify the user's request for tracing by one number alone: the serial number of
            // the policy file that held it.
            ..=2 => Request::from_serial(self.request),
            _ => Request { serial: self.request, ordinal: self.ordinal, kind: Some(RequestKind::Explain) },
        }
    }

    /// Returns the prefix of the names of the files from this round of tracing. Such names sort by the rank 0 that
    /// started the round, and then by the round's number.
    pub fn stem(&self) -> String {
        format!("{:016x}-{:03}-", self.leader, self.number)
    }

    pub fn file_in(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}leader.{WINDOW}", self.stem()))
    }

    pub fn trace_in(&self, folder: &Path, host: &str, pid: u32) -> PathBuf {
        folder.join(format!("{}{host}-{pid}.{TRACE}", self.stem()))
    }
}

/// One process's GPU work and its host's launch calls, over the few training steps that `rangeshim explain` traced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub format: u32,
    /// When recording began, in nanoseconds since the Unix epoch. The times in `work` and `calls` count from here.
    pub from: u64,
    /// When recording ended, in nanoseconds since the Unix epoch.
    pub to: u64,
    /// If CUPTI gave no activity records, the reason to show to the user.
    pub unavailable: Option<String>,
    /// How many records of GPU work or of launch calls are missing, because the trace was full or CUPTI lost them.
    pub dropped: u64,
    /// The mangled names of kernels.
    pub names: Vec<String>,
    pub work: Vec<Work>,
    pub calls: Vec<HostCall>,
}

/// A kernel, a copy or a memset on the GPU. It is written as an array of these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Work {
    /// The index of the kernel's name in [`Trace::names`], or `None` for a copy or a memset.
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

impl Serialize for Work {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Work { name, start, end, device, stream, correlation, blocks, node } = self;
        (name, start, end, device, stream, correlation, blocks, node).serialize(serializer)
    }
}

/// A thread's launch of a kernel or a graph, as the hooks saw it. It is written as an array of these fields. Every
/// launch of NCCL's kernels is listed, so on each stream the nth such launch goes with the nth such kernel in
/// [`Trace::work`].
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct HostCall {
    pub thread: u32,
    pub start: i64,
    pub end: i64,
    pub launched: Launched,
    /// The launch's device and CUDA stream, numbered as in [`Work`]. They are recorded only for NCCL's launches, or if
    /// the process has several ranks.
    pub place: Option<(u32, u32)>,
}

impl Serialize for HostCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let HostCall { thread, start, end, launched, place } = self;
        (thread, start, end, launched, place).serialize(serializer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Launched {
    NcclKernel,
    NcclGraph,
    Other,
}

/// Reads the file of a [`Window`] or of a [`Trace`].
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_slice(&crate::run::files::read(path)?)?)
}
