//! A *reading*: one set of GPU counters for one collective. A GPU counts only some metrics at once, so a rank collects
//! them in several *passes*, each at another occurrence of the collective. The rank rewrites the reading's file after
//! every pass, so that file also shows its progress.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::format2;
use super::note::Failure;
use super::request::Request;
use crate::call::Choice;
use crate::run::journal::Range;

/// The folder, inside the run directory, of the files of collected GPU counters.
pub const FOLDER: &str = "counters";
pub const FORMAT: u32 = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub format: u32,
    pub host: String,
    pub pid: u32,
    pub rank: u32,
    /// When this collection of counters was begun, in nanoseconds since the Unix epoch.
    pub started: u64,
    /// When the rank's journal was [started](super::journal::Origin::started), which tells the rank from others in the
    /// same process. File formats 1 and 2 have only `rank` for that.
    #[serde(default)]
    pub journal: Option<u64>,
    pub request: Request,
    /// Identifies the set of selectors that was in force, as
    /// [`Snapshot::selection_serial`](super::journal::Snapshot::selection_serial) does.
    pub selection_serial: u64,
    pub selector: String,
    /// The profiler range of the first pass of counter collection, with the NCCL calls and kernels that it held.
    pub range: Range,
    /// The sizes of the NCCL calls in the first pass of counter collection, added up.
    pub bytes: u64,
    /// How many of the selector's latest matches in a row could not be measured, because they were not repeats of the
    /// call whose counters are being collected.
    pub unlike: u64,
    pub state: State,
    /// Whether the rank has no more counters to collect for the profiling request in `request`.
    pub last: bool,
    pub passes_needed: u32,
    pub passes: Vec<Pass>,
    /// The metrics that have been fully collected, with their values.
    pub metrics: Vec<Value>,
    /// The metrics that still need another pass of counter collection.
    pub pending: Vec<String>,
    /// The metrics that came from a preset list such as `dram`, and were dropped because this GPU lacks them.
    pub dropped: Vec<String>,
    /// Whether some pass of counter collection launched other kernels than the first pass did.
    pub mixed_kernels: bool,
    /// Whether this rank had to wait to collect, because another rank was using the same GPU's counters.
    pub took_turns: bool,
    pub cupti: Option<PathBuf>,
    #[serde(default, flatten)]
    pub series: SeriesFacts,
}

/// Facts about the recurring NCCL call for which a set of GPU counters was collected. Files of format 1 have none of
/// them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SeriesFacts {
    /// Whether these counters were collected under `--each`, which measures every distinct call or kernel separately.
    pub is_one_of_each: bool,
    /// Under `--each`, how often the measured call comes in a training step, if that is known. It is 0 if the call has
    /// proved to be no part of the step.
    pub per_step: Option<u64>,
    /// Whether the measured call's size varies between passes of counter collection. Each metric then comes from a
    /// single pass, and goes with the size that the call had in that pass.
    pub varies: bool,
    /// The least and the greatest size in bytes that the measured call has had so far, if its size varies. The
    /// occurrences at which counters were collected may cover less than that.
    pub sizes: Option<(u64, u64)>,
    /// Whether no GPU counters were collected at the measured call's latest occurrence, because no profiler range could
    /// be opened there. It is set only under `--each`, which measures every distinct call.
    pub is_passed_over: bool,
    /// The metrics that were not collected, because they need several collection passes over equal work, and the call's
    /// size varies.
    pub left_out: Vec<String>,
    /// How many passes of counter collection were repeated, because the measured kernel had waited for a late rank.
    pub retakes: u32,
    /// Whether the file is of format 1, whose writer never checked when the other ranks reached the measured
    /// collective. [`Reading::read`] sets this field.
    #[serde(skip)]
    pub were_peers_unwatched: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// No counters have been collected yet, because another rank on the same GPU is using the GPU's counters.
    Waiting,
    Collecting,
    Complete,
    Failed(Failure),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    /// How many calls or kernels the selector had matched before the one that this pass of counter collection measured.
    pub occurrence: u64,
    /// The GPU time from the start of the first kernel in this pass of counter collection to the end of the last one
    /// launched.
    pub time_ns: Option<u64>,
    /// The sizes of the NCCL calls in this pass of counter collection, added up.
    pub bytes: Option<u64>,
    /// How many thread blocks the kernels in this pass of counter collection had in all.
    pub blocks: Option<u64>,
    /// The bytes that were received in this pass of counter collection by all-to-alls made of grouped sends and
    /// receives, if there were any. The field `bytes` counts what they sent.
    pub received: Option<u64>,
    pub choice: Option<Choice>,
    /// How long the measured collective's kernel waited for other ranks, if that is known: the time from this rank's
    /// launch until the last of them started the collective.
    pub wait_ns: Option<u64>,
    /// The rank whose CUDA stream reached the measured collective last, and how many nanoseconds after this rank's it
    /// did so.
    pub late_peer: Option<(u32, u64)>,
    /// How long the job's thread was held up by starting and stopping the counters for this pass.
    pub pause_ns: Option<u64>,
}

impl Pass {
    /// Even ranks that launch a collective together start their kernels this far apart. So a kernel that waited no
    /// longer than this for another rank does not count as having waited.
    const JITTER_NS: u64 = 20_000;

    /// Whether the measured kernel is known to have spun, waiting for another rank, for over a tenth of its time.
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
    /// The index of the collection pass that counted the metric, if the measured call's size varies from pass to pass.
    /// A metric by which others are divided is then counted again in each of their passes, with a `Value` for each.
    #[serde(default)]
    pub pass: Option<usize>,
}

impl Reading {
    /// Whether the measured call has turned out to be no part of the training step, after `--each` (which measures each
    /// distinct call of the step) had begun to collect its counters.
    pub fn is_outside_step(&self) -> bool {
        self.series.per_step == Some(0)
    }

    /// Reads a file of collected GPU counters, in any format up to today's.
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
        // Releases that wrote format 1 never checked when the other ranks reached the measured collective. So such a
        // file cannot tell whether the collective's kernel waited for them.
        reading.series.were_peers_unwatched = reading.format == 1;
        Ok(reading)
    }
}

/// Converts the JSON of a counters file of format 1 or 2 to today's format. Those formats have a bare serial number as
/// `request`, and a bare message for a failure.
fn upgrade_from_format_2(reading: &mut serde_json::Value) {
    if let Some(serial) = reading["request"].as_u64() {
        reading["request"] = json!(Request::from_serial(serial));
        // Today's format has one id for the user's profiling request, and another for the set of selectors in force.
        // Formats 1 and 2 used a single serial number for both.
        reading["selection_serial"] = json!(serial);
    }
    if let Some(text) = reading["state"]["failed"].as_str() {
        reading["state"] = json!(State::Failed(format2::failure(text.to_owned())));
    }
}
