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

/// The folder of readings, inside the one of journals.
pub const FOLDER: &str = "counters";
pub const FORMAT: u32 = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub format: u32,
    pub host: String,
    pub pid: u32,
    pub rank: u32,
    /// When it was begun, in the journal's unit of time.
    pub started: u64,
    /// The [`Origin::started`](super::journal::Origin::started) of the rank's journal, which tells it from the other ranks
    /// of its process. Formats 1 and 2 have only `rank` for that.
    #[serde(default)]
    pub journal: Option<u64>,
    pub request: Request,
    /// The [`Snapshot::selection_serial`](super::journal::Snapshot::selection_serial) of its selector.
    pub selection_serial: u64,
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
    #[serde(default, flatten)]
    pub series: SeriesFacts,
}

/// What a reading tells of the calls that it is of. Format 1 has none of this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SeriesFacts {
    /// Whether it is one of the readings of `--each`.
    pub is_one_of_each: bool,
    /// Under `--each`, how often its batch comes in a step, where that is known; 0 if it has proved to be no part of the step.
    pub per_step: Option<u64>,
    /// Whether its sizes vary, so that each metric is of one pass, and of that pass's payload.
    pub varies: bool,
    /// The least and the greatest size that its first call has had so far, if that varies. Its passes may span fewer.
    pub sizes: Option<(u64, u64)>,
    /// Under `--each`, whether its latest match was refused a range.
    pub is_passed_over: bool,
    /// Metrics that need equal work in several passes, which it cannot give them.
    pub left_out: Vec<String>,
    /// Passes that were taken again because they had waited.
    pub retakes: u32,
    /// Set by the reader for format 1, which never looked at when the peers arrived.
    #[serde(skip)]
    pub were_peers_unwatched: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Another rank on the same GPU has its counters.
    Waiting,
    Collecting,
    Complete,
    Failed(Failure),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    /// The selector's matches before this one.
    pub occurrence: u64,
    /// GPU time from the start of its first kernel to the end of the last one launched.
    pub time_ns: Option<u64>,
    /// The payload of its calls, and the thread blocks of its kernels.
    pub bytes: Option<u64>,
    pub blocks: Option<u64>,
    /// What its exchanges took in, if it had one. Their payload is what they sent.
    pub received: Option<u64>,
    pub choice: Option<Choice>,
    /// How long after its launch the last peer arrived, where that is known.
    pub wait_ns: Option<u64>,
    /// The peer that was last to be ready, and how long after this rank, if it was later.
    pub late_peer: Option<(u32, u64)>,
    /// How long opening and closing it held the job's thread.
    pub pause_ns: Option<u64>,
}

impl Pass {
    /// Ranks that start together are this far apart.
    const JITTER_NS: u64 = 20_000;

    /// Whether it is known to have spun for a peer for over a tenth of its time.
    pub fn has_waited(&self) -> bool {
        self.wait_ns.is_some_and(|wait| wait > Pass::JITTER_NS.max(self.time_ns.unwrap_or(0) / 10))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Value {
    pub name: String,
    /// `None` where there is no number, as for a hit rate of no accesses.
    pub value: Option<f64>,
    pub unit: String,
    /// Where sizes vary, the place of the pass that counted it. A metric that others are divided by comes once for each.
    #[serde(default)]
    pub pass: Option<usize>,
}

impl Reading {
    /// Whether `--each` took it for a part of the step, which it has proved not to be.
    pub fn is_outside_step(&self) -> bool {
        self.series.per_step == Some(0)
    }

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

/// Formats 1 and 2 have a serial number for the request, and a sentence for a failure.
fn upgrade_from_format_2(reading: &mut serde_json::Value) {
    if let Some(serial) = reading["request"].as_u64() {
        reading["request"] = json!(Request::from_serial(serial));
        reading["selection_serial"] = json!(serial);
    }
    if let Some(text) = reading["state"]["failed"].as_str() {
        reading["state"] = json!(State::Failed(format2::failure(text.to_owned())));
    }
}
