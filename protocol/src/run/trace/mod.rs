//! The files by which `rangeshim explain` orders a job's processes to trace, and the traces that they save.
//!
//! A process *watches* from its first NCCL call: it times calls and samples its host. A *window* is a short part of the
//! watch in which all processes also trace their kernels. One file holds the latest [`Window`], and all processes poll
//! it. The command writes it, or else whichever process is first to find that its fixed schedule says so.
//!
//! ```text
//! in the file    nothing    1, open    1, closed    1, last
//! a process      watches    traces     watches      is left alone
//! ```
//!
//! Times are nanoseconds since the Unix epoch.

mod file;
mod records;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::file::Trace;
pub use self::records::{HostCall, Launched, Work};
use super::files;
use super::request::{Request, RequestKind};

/// The folder of the files of `explain`, inside the run directory.
pub const FOLDER: &str = "traces";
/// The name of the file, in [`FOLDER`], that holds the latest [`Window`].
pub const CURRENT: &str = "current";
/// The extension of the file in which each [`Window`] is kept for the report.
pub const WINDOW: &str = "window";
/// The extension of the file with one process's [`Trace`] of one window.
pub const TRACE: &str = "trace";
/// The extension of an empty file, which a process keeps from when it sees an open window until its GPU has reached
/// traced work.
pub const BEHIND: &str = "behind";
/// In one tracing window, a process keeps at most this many records of GPU kernels and copies, and as many of the
/// host's launch calls.
pub const MOST_RECORDS: usize = 1 << 19;
/// A window covers this many more training steps than were asked for: one that is already under way, one by which ranks
/// may be apart, and one that may be slow.
pub const SPARE_STEPS: u32 = 3;
pub const FORMAT: u32 = 3;

/// A short time in which all ranks trace their GPU work for `rangeshim explain`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub format: u32,
    /// The serial number of the policy that asked for this window.
    pub request: u64,
    /// The [ordinal](Request::ordinal) of that request, in the process that wrote this.
    #[serde(default)]
    pub ordinal: u64,
    /// Sets the files of one request apart from those of others in the run directory.
    #[serde(alias = "leader")]
    pub id: u64,
    /// Counts the windows of one request from 1. It is 0 if the watch has ended without any.
    pub number: u32,
    /// The host and the pid of the job's process that wrote this. They are empty and 0 if the command did.
    pub host: String,
    pub pid: u32,
    pub state: State,
    /// How many training steps the user asked to have traced.
    pub wanted: u32,
    /// About how long one training step takes, or 0 if that is not known.
    pub step_ns: u64,
    /// In file format 2, the writer's NCCL call numbers in each training step that was traced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Range<u64>>,
    /// In file format 2, whether the writer was sure that `steps` are training steps.
    #[serde(default, skip_serializing)]
    pub is_settled: bool,
}

/// The stages of a window, in their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Open,
    /// Tracing has ended, and the watch goes on.
    #[default]
    Closed,
    /// The watch has ended too.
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

    /// Returns the prefix of the names of this window's files.
    pub fn stem(&self) -> String {
        format!("{:016x}-{:03}-", self.id, self.number)
    }

    /// How long this window waits for all processes to be tracing, and how long it then waits for their steps.
    pub fn longest(&self) -> Duration {
        /// Traced steps may take this many times as long as others.
        const SLOWDOWN: u64 = 4;
        const LONGEST_STEPS: Duration = Duration::from_secs(3600);
        const MARGIN: Duration = Duration::from_secs(20);
        let steps = u64::from(self.wanted) + u64::from(SPARE_STEPS);
        Duration::from_nanos(self.step_ns.saturating_mul(SLOWDOWN * steps)).min(LONGEST_STEPS) + MARGIN
    }

    /// Saves this window for the report, and makes it the one that all processes obey. No file gets more than
    /// `most_bytes`.
    pub fn post(&self, folder: &Path, most_bytes: u64) -> io::Result<()> {
        files::write_json(&folder.join(format!("{}steps.{WINDOW}", self.stem())), self, most_bytes)?;
        files::write_json(&folder.join(CURRENT), self, most_bytes)
    }

    pub fn trace_in(&self, folder: &Path, host: &str, pid: u32) -> PathBuf {
        folder.join(format!("{}{host}-{pid}.{TRACE}", self.stem()))
    }
}

/// Reads the file of a [`Window`] or of a [`Trace`].
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_slice(&files::read(path)?)?)
}
