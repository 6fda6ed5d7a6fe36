//! The files of `explain`: the windows that the leading rank opens, and what each process has traced in them.
//!
//! Rank 0 leads. It keeps its latest window in one file, which all processes watch. Times are in the journal's unit.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use super::request::{Request, RequestKind};

/// The folder of the files of `explain`, inside the run directory.
pub const FOLDER: &str = "traces";
/// The name of the file, in [`FOLDER`], that holds the leader's latest window.
pub const CURRENT: &str = "current";
/// The extension of the file of a window that has closed.
pub const WINDOW: &str = "window";
/// The extension of one process's trace of a window.
pub const TRACE: &str = "trace";
/// The extension of an empty file, which a process keeps while its GPU is still busy with work from before the window.
pub const BEHIND: &str = "behind";
/// One process keeps at most this many kernels and copies of one window, and as many launches.
pub const MOST_RECORDS: usize = 1 << 19;
pub const FORMAT: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub format: u32,
    /// The serial number of the policy that asked for the window.
    pub request: u64,
    /// The leader's [`Request::ordinal`] for that policy.
    #[serde(default)]
    pub ordinal: u64,
    /// When the window's leader began to look for the step. This tells leaders apart.
    pub leader: u64,
    /// The window's place among its leader's windows, from 1.
    pub number: u32,
    /// The host of the leader's process.
    pub host: String,
    pub pid: u32,
    pub state: State,
    /// How many steps the user asked for.
    pub wanted: u32,
    /// About how long one step takes.
    pub step_ns: u64,
    /// Once the window has closed, the numbers of the leader's calls in each step that the window covered.
    pub steps: Vec<Range<u64>>,
    /// Whether the step had repeated for long enough to be sure, by the time that the window closed.
    pub is_settled: bool,
    /// Set if the leader has stopped leading, because a larger communicator has given it another number than 0.
    #[serde(default)]
    pub has_resigned: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Open,
    /// The window has closed, and another may follow.
    #[default]
    Closed,
    Last,
}

impl Window {
    /// The request that the window answers.
    pub fn answers(&self) -> Request {
        match self.format {
            ..=2 => Request::from_serial(self.request),
            _ => Request { serial: self.request, ordinal: self.ordinal, kind: Some(RequestKind::Explain) },
        }
    }

    /// Returns how the names of the window's files begin. Such names sort by leader and then by number.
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

/// The GPU work and the launches of one process, in one window of `explain`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub format: u32,
    /// When recording began. The times of records count from here.
    pub from: u64,
    /// When recording ended.
    pub to: u64,
    /// If CUPTI gave no records, the reason for the user.
    pub unavailable: Option<String>,
    /// How many records were left out because there was no room.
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
    /// A number that grows with a kernel's place in its graph. It is 0 outside a graph.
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
    /// The device and the stream, numbered as in [`Work`]. Only NCCL's work and processes with several ranks need them.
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
