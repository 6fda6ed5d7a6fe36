//! The files of `explain`: the windows that the leading rank opens, and what each process has traced in them.
//!
//! Rank 0 leads. It keeps its latest window in one file, which all processes watch. Times are in the journal's unit.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use super::request::{Request, RequestKind};

/// The folder of these files, inside the one of journals.
pub const FOLDER: &str = "traces";
/// In it, the latest window.
pub const CURRENT: &str = "current";
/// The extensions of a window that has closed, and of one process's trace of it.
pub const WINDOW: &str = "window";
pub const TRACE: &str = "trace";
/// That of an empty file, which a process keeps while its GPU is still busy with work from before the window.
pub const BEHIND: &str = "behind";
/// The work that one process keeps of one window, and as many of its launches.
pub const MOST_RECORDS: usize = 1 << 19;
pub const FORMAT: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub format: u32,
    /// The serial number of the policy that asked for it.
    pub request: u64,
    /// The leader's [`Request::ordinal`] for that policy.
    #[serde(default)]
    pub ordinal: u64,
    /// When its leader began to look for the step, which tells leaders apart.
    pub leader: u64,
    /// Its place among that leader's windows.
    pub number: u32,
    /// The leader's process.
    pub host: String,
    pub pid: u32,
    pub state: State,
    /// How many steps were asked for, and about how long one takes.
    pub wanted: u32,
    pub step_ns: u64,
    /// Once it has closed: the numbers of the leader's calls in each step that it has covered.
    pub steps: Vec<Range<u64>>,
    /// Whether the step had by then repeated for long enough to be sure.
    pub is_settled: bool,
    /// Set if the leader has stopped leading, because a larger communicator has given it another number than 0.
    #[serde(default)]
    pub has_resigned: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Open,
    /// Another window may follow.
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

    /// How the names of its files begin. They sort by leader and number.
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

/// What one process did in one window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub format: u32,
    /// When recording began and ended. The times of records count from `from`.
    pub from: u64,
    pub to: u64,
    /// Why CUPTI gave no records, if it gave none.
    pub unavailable: Option<String>,
    /// Records for which there was no room.
    pub dropped: u64,
    /// The mangled names of kernels.
    pub names: Vec<String>,
    pub work: Vec<Work>,
    pub calls: Vec<HostCall>,
}

/// A kernel, a copy or a memset on the GPU. It is written as an array of these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Work {
    /// For a kernel, its place among the names.
    pub name: Option<u32>,
    pub start: i64,
    pub end: i64,
    pub device: u32,
    pub stream: u32,
    /// Grows with each launch, and is the same for all kernels of one replay of a graph.
    pub correlation: u32,
    /// The size of a kernel's grid.
    pub blocks: u64,
    /// Grows with a kernel's place in its graph; 0 outside one.
    pub node: u64,
}

impl Serialize for Work {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Work { name, start, end, device, stream, correlation, blocks, node } = self;
        (name, start, end, device, stream, correlation, blocks, node).serialize(serializer)
    }
}

/// A thread's launch of a kernel or a graph, as the hooks saw it. It is written as an array of these fields.
///
/// Those that hold NCCL's kernels are complete: the first on a stream is that of the first such kernel among the work.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct HostCall {
    pub thread: u32,
    pub start: i64,
    pub end: i64,
    pub launched: Launched,
    /// The device and the stream, as work names them. Only NCCL's work and processes with several ranks need it.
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

/// A [`Window`] or a [`Trace`].
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_slice(&crate::run::files::read(path)?)?)
}
