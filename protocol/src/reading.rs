//! A reading: one set of counters for one collective, which a rank collects over several of its
//! occurrences. The rank replaces its file after every pass, so that file is also its progress.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::journal::Range;

/// The folder of readings, inside the one of journals.
pub const FOLDER: &str = "counters";
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub format: u32,
    pub host: String,
    pub pid: u32,
    pub rank: u32,
    /// When it was begun, in the journal's unit of time.
    pub started: u64,
    /// The serial number of the policy that asked for it.
    pub request: u64,
    pub selector: String,
    /// What its first pass held.
    pub range: Range,
    /// The sizes of the calls in it, added up.
    pub bytes: u64,
    /// Matches since its latest pass that were other calls.
    pub unlike: u64,
    pub state: State,
    /// Whether the rank has nothing more to collect for this request.
    pub last: bool,
    pub passes_needed: u32,
    pub passes: Vec<Pass>,
    /// The metrics whose passes are complete.
    pub metrics: Vec<Value>,
    /// The metrics that still lack a pass.
    pub pending: Vec<String>,
    /// Metrics of presets that this GPU lacks.
    pub dropped: Vec<String>,
    /// Whether some pass launched other kernels than the first did.
    pub mixed_kernels: bool,
    /// Whether another rank had this GPU's counters first.
    pub took_turns: bool,
    pub cupti: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Another rank on the same GPU has its counters.
    Waiting,
    Collecting,
    Complete,
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pass {
    /// The selector's matches before this one.
    pub occurrence: u64,
    /// GPU time from the start of its first kernel to the end of the last one launched.
    pub time_ns: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Value {
    pub name: String,
    /// `None` where there is no number, as for a hit rate of no accesses.
    pub value: Option<f64>,
    pub unit: String,
}

impl Reading {
    /// By rename, so that a reader never sees half of it.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let partial = path.with_extension("partial");
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        std::fs::write(&partial, serde_json::to_vec_pretty(self)?)?;
        std::fs::rename(partial, path)
    }

    pub fn read(path: &Path) -> io::Result<Reading> {
        let value: serde_json::Value = serde_json::from_slice(&std::fs::read(path)?)?;
        if value["format"].as_u64().is_some_and(|format| format > FORMAT.into()) {
            return Err(io::Error::other("it has a newer format than this rangeshim reads; upgrade rangeshim"));
        }
        Ok(serde_json::from_value(value)?)
    }
}
