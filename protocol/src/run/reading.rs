//! A reading: one set of counters for one collective, which a rank collects over several of its
//! occurrences. The rank replaces its file after every pass, so that file is also its progress.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::format2;
use super::note::Failure;
use super::request::Request;
use crate::call::Choice;
use crate::run::journal::Range;

/// The folder of readings, inside the run directory.
pub const FOLDER: &str = "counters";
pub const FORMAT: u32 = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub format: u32,
    pub host: String,
    pub pid: u32,
    pub rank: u32,
    /// When the reading was begun, in the journal's unit of time.
    pub started: u64,
    /// The [`Origin::started`](super::journal::Origin::started) of the rank's journal, which tells it from the other ranks
    /// of its process. Formats 1 and 2 have only `rank` for that.
    #[serde(default)]
    pub journal: Option<u64>,
    pub request: Request,
    /// Names the selectors that were in force, as
    /// [`Snapshot::selection_serial`](super::journal::Snapshot::selection_serial) does.
    pub selection_serial: u64,
    pub selector: String,
    /// The range of the reading's first pass, with the calls and kernels that it held.
    pub range: Range,
    /// The sizes of the NCCL calls in the reading's first pass, added up.
    pub bytes: u64,
    /// How many matches since the latest pass were passed over, because they were other calls than the reading's first.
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
    /// The metrics that a preset asked for, and that this GPU lacks.
    pub dropped: Vec<String>,
    /// Whether some pass launched other kernels than the first did.
    pub mixed_kernels: bool,
    /// Whether the reading had to wait, because another rank had this GPU's counters first.
    pub took_turns: bool,
    pub cupti: Option<PathBuf>,
    #[serde(default, flatten)]
    pub series: SeriesFacts,
}

/// What a reading tells of the recurring call that it measures. Format 1 has none of this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SeriesFacts {
    /// Whether the reading was made by `--each`.
    pub is_one_of_each: bool,
    /// Under `--each`, how often the reading's calls come in a step, if that is known. It is 0 if they have proved to
    /// be no part of the step.
    pub per_step: Option<u64>,
    /// Whether the calls' sizes vary from pass to pass. Each metric then comes from one pass, and goes with that pass's
    /// payload.
    pub varies: bool,
    /// The least and the greatest size that the matched call has had so far, if its size varies. The passes may span
    /// fewer sizes.
    pub sizes: Option<(u64, u64)>,
    /// Under `--each`, whether the reading's latest match was refused a range.
    pub is_passed_over: bool,
    /// The metrics that were left out, because they need equal work in several passes and the sizes vary.
    pub left_out: Vec<String>,
    /// How many passes were taken again because their kernel had waited for a late peer.
    pub retakes: u32,
    /// Whether the reading is of format 1, whose writer never checked when the peers arrived. The reader sets this
    /// field.
    #[serde(skip)]
    pub were_peers_unwatched: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The reading has no pass yet, because another rank on the same GPU has the GPU's counters.
    Waiting,
    Collecting,
    Complete,
    Failed(Failure),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    /// How many matches the selector had before the match of this pass.
    pub occurrence: u64,
    /// The GPU time from the start of the pass's first kernel to the end of the last one launched.
    pub time_ns: Option<u64>,
    /// The payload of the pass's calls.
    pub bytes: Option<u64>,
    /// How many thread blocks the pass's kernels had in all.
    pub blocks: Option<u64>,
    /// The bytes that the pass's grouped all-to-alls received, if it had any. `bytes` counts what they sent.
    pub received: Option<u64>,
    pub choice: Option<Choice>,
    /// How long after this rank's launch the last peer arrived, if that is known.
    pub wait_ns: Option<u64>,
    /// The rank of the peer that was last to be ready, and by how many nanoseconds it was later than this rank.
    pub late_peer: Option<(u32, u64)>,
    /// How long opening and closing the pass held the job's thread.
    pub pause_ns: Option<u64>,
}

impl Pass {
    /// Even ranks that start together are this far apart, so a shorter wait does not count.
    const JITTER_NS: u64 = 20_000;

    /// Whether the pass's kernel is known to have spun for a peer for over a tenth of its time.
    pub fn has_waited(&self) -> bool {
        self.wait_ns.is_some_and(|wait| wait > Pass::JITTER_NS.max(self.time_ns.unwrap_or(0) / 10))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Value {
    pub name: String,
    /// The metric's value, or `None` if there is no number, as for the hit rate of no accesses.
    pub value: Option<f64>,
    pub unit: String,
    /// The index of the pass that counted the metric, if sizes vary from pass to pass. A metric that others are divided
    /// by then has one value for each pass that needs it.
    #[serde(default)]
    pub pass: Option<usize>,
}

impl Reading {
    /// Whether `--each` took the reading's calls for a part of the step, which they have proved not to be.
    pub fn is_outside_step(&self) -> bool {
        self.series.per_step == Some(0)
    }

    /// Reads a reading's file of any format up to today's.
    pub fn read(path: &Path) -> io::Result<Reading> {
        let mut reading: serde_json::Value = serde_json::from_slice(&crate::run::files::read(path)?)?;
        match reading["format"].as_u64() {
            Some(..=2) => upgrade_from_format_2(&mut reading),
            Some(format) if format > FORMAT.into() => {
                return Err(io::Error::other("it has a newer format than this rangeshim reads; upgrade rangeshim"));
            }
            _ => {}
        }
        let mut reading: Reading = serde_json::from_value(reading)?;
        reading.series.were_peers_unwatched = reading.format == 1;
        Ok(reading)
    }
}

/// Converts a reading of format 1 or 2, which has a bare serial number for its request, and a bare sentence for a
/// failure.
fn upgrade_from_format_2(reading: &mut serde_json::Value) {
    if let Some(serial) = reading["request"].as_u64() {
        reading["request"] = json!(Request::from_serial(serial));
        reading["selection_serial"] = json!(serial);
    }
    if let Some(text) = reading["state"]["failed"].as_str() {
        reading["state"] = json!(State::Failed(format2::failure(text.to_owned())));
    }
}
