//! A rank's file of timed launches. A *launch* here is one NCCL call, NCCL group or CUDA graph replay. Each line is a
//! JSON value, and is appended once the GPU has finished the launch.
//!
//! The first line is a [`Header`], which names the rank. A [`LaunchKind`] or a [`Layer`] comes before the first
//! [`Sample`] that has its number. Under `rangeshim explain` there are also lines with [samples of the
//! host](super::hosts).

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use super::hosts::HostRecord;
use super::request::Request;
use crate::call::{Call, Choice, Layer, Numbering, OperationKey, Site};

/// The folder, inside the run directory, of the ranks' files of timed NCCL calls.
pub const FOLDER: &str = "times";
pub const EXTENSION: &str = "jsonl";
/// On one rank, at most this many timed launches of NCCL work may be waiting for their times to be read. Each holds two
/// CUDA events.
pub const MOST_PENDING: usize = 1 << 14;
/// The sequence number that is stored for an all-to-all made of grouped sends and receives, if its real number is
/// unknown. Such an all-to-all cannot be paired with those of the other ranks.
pub const NO_SEQUENCE: u64 = u64::MAX;
pub const FORMAT: u32 = 3;
/// The launches that are [polled](LaunchKind::polled) are looked at this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Where a rank makes very many collectives, `explain` times them in bursts of this many, and rests in between.
pub const BURST: u64 = 1 << 14;
/// No more than this many lines of one file are read.
const MOST_LINES: usize = 1 << 24;
/// A file with a line of this length is refused.
const LONGEST_LINE: u64 = 16 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub host: String,
    pub pid: u32,
    /// The rank's number when the file was begun. A rank can be renumbered later, when it joins a larger communicator.
    pub rank: u32,
    /// When the rank's journal was [started](super::journal::Origin::started), which tells the rank from others in the
    /// same process. File formats 1 and 2 have only `rank` for that.
    #[serde(default)]
    pub journal: Option<u64>,
    /// The one profiling request for which these times were taken. In formats 1 and 2, a file holds the times of all
    /// the rank's requests.
    #[serde(default)]
    pub request: Option<Request>,
    /// When the file's first timed launch was enqueued, in nanoseconds since the Unix epoch.
    pub began: u64,
}

/// Describes the calls and kernels of a timed launch: one NCCL call, NCCL group or CUDA graph replay. Many [`Sample`]s
/// share one description, which the file holds once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaunchKind {
    /// The NCCL call that stands for the timed launch: the first of its calls that was selected for timing, or the
    /// all-to-all that its sends and receives make up. Its `peer` is `None` if the launch's calls have different peers.
    /// Its `size` is set only in file format 1; later formats have the size in each [`Sample`].
    pub call: Call,
    /// The id of the communicator of `call`, which is equal on all its ranks.
    pub comm_id: u64,
    pub calls: u32,
    /// Whether the NCCL calls that were launched and timed together differ in op or communicator.
    pub mixed: bool,
    /// Whether the timed work is an all-to-all whose sends and receives differ in size.
    #[serde(default)]
    pub uneven: bool,
    pub graph: bool,
    /// How many kernels the CUDA graph has, if the timed launch is a graph's replay. This tells apart two graphs with
    /// the same NCCL calls.
    #[serde(default)]
    pub graph_kernels: u32,
    /// The mangled name of the launch's first kernel. It is empty for a graph.
    pub kernel: String,
    /// The place in the job's code that made `call`, if that is known.
    #[serde(default)]
    pub site: Option<Site>,
    /// The algorithm and protocol that NCCL chose for `call`, if those are known.
    #[serde(default)]
    pub choice: Option<Choice>,
    /// Whether the launch was timed by asking the driver again and again how far the GPU had got. Its times then go by
    /// the host's clock, and are only as exact as [`POLL_INTERVAL`].
    #[serde(default)]
    pub polled: bool,
    /// Tells apart the threads that make equal launches, such as those of the forward and the backward pass.
    #[serde(default)]
    pub thread: u32,
}

/// The place of a [`Layer`] among those that a file names, from 1.
pub type LayerNumber = std::num::NonZeroU32;

/// A line that holds samples of the host.
#[derive(Serialize, Deserialize)]
pub struct HostLine {
    pub host_samples: HostRecord,
}

/// The timing of one launch of NCCL work: a call, a group or a CUDA graph replay. Its line in the file is an array of
/// these fields.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Sample {
    /// The index of the [`LaunchKind`] that describes this launch, among those in the file.
    pub kind: u32,
    /// The sequence number, on its communicator, of the NCCL call that stands for this timed launch
    /// ([`LaunchKind::call`]).
    pub sequence: u64,
    /// When the launch's first kernel started, in nanoseconds of GPU time after the file's first timed launch.
    pub start: i64,
    /// The nanoseconds from `start` to the end of the launch's last kernel.
    pub time: u64,
    /// The sizes in bytes of all the NCCL calls that were timed together in this launch, added up.
    #[serde(default)]
    pub size: Option<u64>,
    #[serde(default)]
    pub extra: Option<Box<Extra>>,
    #[serde(default)]
    pub layer: Option<LayerNumber>,
}

impl Serialize for Sample {
    /// Writes the sample as a JSON array. The last fields are left out if they are not set, which keeps lines short.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Sample { kind, sequence, start, time, size, extra, layer } = self;
        match (extra, layer) {
            (None, None) => (kind, sequence, start, time, size).serialize(serializer),
            (Some(extra), None) => (kind, sequence, start, time, size, extra).serialize(serializer),
            (_, Some(layer)) => (kind, sequence, start, time, size, extra, layer).serialize(serializer),
        }
    }
}

impl Sample {
    pub fn end(&self) -> i64 {
        self.start.saturating_add_unsigned(self.time)
    }

    pub fn launch(&self) -> Option<WindowLaunch> {
        self.extra.as_ref()?.launch
    }

    pub fn graph(&self) -> Option<u32> {
        self.extra.as_ref()?.graph
    }

    pub fn transfers(&self) -> &[TransferEnds] {
        self.extra.as_ref().map_or(&[], |extra| &extra.transfers)
    }
}

/// The fields of a timing [`Sample`] that only some samples have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extra {
    /// The sender, receiver and sequence number of each send or receive in the timed launch. This is empty unless the
    /// launch has only a few, all on one communicator, and no other calls.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transfers: Vec<TransferEnds>,
    /// Ties this timing to its call in the rank's journal and to its kernels in the [trace](crate::run::trace), if it
    /// was taken while `rangeshim explain` was tracing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<WindowLaunch>,
    /// The size of the first call in a timed NCCL group, by which a selector can find that group. It is recorded only
    /// while `rangeshim explain` is tracing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_size: Option<u64>,
    /// The sample's `start`, less the time at which the host enqueued the launch. It is least when the GPU was idle,
    /// and is then the lead of the GPU's times over the host's. `rangeshim explain` records each second's least values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lead: Option<i64>,
    /// Set on the first launch of a [burst](BURST): for about how long before it the host timed no calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rested_ns: Option<u64>,
    /// Which executable CUDA graph was replayed. `rangeshim explain` numbers a rank's graphs in the order of their
    /// first replays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graph: Option<u32>,
    /// Set in file format 2 if no CUDA events timed the launch. The sample's `time` is then 0, and only the launch's
    /// kernels in the CUPTI trace tell the real time.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_time: bool,
    /// The NCCL groups and single calls inside a replayed CUDA graph, in order and with no times. They are recorded
    /// only while `rangeshim explain` is tracing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Sample>,
}

/// Identifies a send and its receive alike on both ranks: by the sender's and the receiver's rank numbers in the
/// communicator, and the send's sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransferEnds(pub u32, pub u32, pub u64);

impl TransferEnds {
    /// Returns the key that identifies this send and its receive on both ranks, given the id of their communicator.
    pub fn key(self, comm: u64) -> OperationKey {
        let TransferEnds(from, to, sequence) = self;
        OperationKey { numbering: Numbering::Transfers { comm, from, to }, sequence }
    }
}

/// What ties a timed launch to its NCCL call in the rank's journal, and to its kernels in the process's CUPTI trace.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowLaunch {
    /// The number of the launch's first NCCL call, among all the calls in the rank's journal.
    pub number: u64,
    /// The host thread that launched the timed kernels. It did so between the wall-clock times in the fields `from` and
    /// `to`.
    pub thread: u32,
    pub from: u64,
    pub to: u64,
}

/// The header of a file, or `None` if its first line is not whole yet.
pub fn read_header(path: &Path) -> io::Result<Option<Header>> {
    // Check that `path` is a plain file, since opening a FIFO would block. `length` fails for anything else.
    super::files::length(path)?;
    let mut line = Vec::new();
    let is_whole = read_line(&mut BufReader::with_capacity(1024, std::fs::File::open(path)?), &mut line)?;
    Ok(if is_whole { Some(serde_json::from_slice(&line)?) } else { None })
}

/// Reads the next line of `file` into `line`, and says whether it is whole.
fn read_line(file: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    if file.take(LONGEST_LINE).read_until(b'\n', line)? as u64 == LONGEST_LINE {
        return Err(io::Error::other(format!("it has a line of over {}", crate::text::size::format(LONGEST_LINE))));
    }
    Ok(line.ends_with(b"\n"))
}

/// Reads a rank's file of timings, and calls `visit` with each [`Sample`] and the [`LaunchKind`]s read so far. Samples
/// of the host are added to `host`, and the layers that samples name by number to `layers`. A last line that was cut
/// off is left out.
pub fn read(
    path: &Path,
    host: &mut HostRecord,
    layers: &mut Vec<Layer>,
    visit: &mut dyn FnMut(&Header, &[LaunchKind], Sample),
) -> io::Result<()> {
    // Check that `path` is a plain file, since opening a FIFO would block. `length` fails for anything else.
    crate::run::files::length(path)?;
    let mut file = BufReader::with_capacity(128 << 10, std::fs::File::open(path)?);
    let mut line = Vec::new();
    let mut kinds = Vec::<LaunchKind>::new();
    let mut header: Option<Header> = None;
    for _ in 0..MOST_LINES {
        if !read_line(&mut file, &mut line)? {
            return Ok(());
        }
        match &header {
            None => header = Some(serde_json::from_slice(&line)?),
            Some(header) if header.format > FORMAT => {
                return Err(io::Error::other("it has a newer format than this rangeshim reads; upgrade rangeshim"));
            }
            Some(_) if line.starts_with(b"{\"host_samples\"") => {
                host.append(serde_json::from_slice::<HostLine>(&line)?.host_samples);
            }
            Some(_) if line.starts_with(b"{\"layers\"") => layers.push(serde_json::from_slice(&line)?),
            // Any other line with a JSON object describes NCCL calls that were timed, once for all their
            // timings. A line with an array is one such timing.
            Some(_) if line.starts_with(b"{") => kinds.push(serde_json::from_slice(&line)?),
            Some(header) => {
                let sample: Sample = serde_json::from_slice(&line)?;
                // The timing of a CUDA graph's replay may hold further samples, its `parts`, for the NCCL calls inside
                // the graph.
                let mut parts = sample.extra.iter().flat_map(|extra| &extra.parts);
                let is_described = |sample: &Sample| (sample.kind as usize) < kinds.len();
                if !is_described(&sample) || !parts.all(is_described) {
                    return Err(io::Error::other("a sample is of a kind that the file has not described"));
                }
                let kind = &kinds[sample.kind as usize];
                // File format 1 stores the size of the timed NCCL calls in `kind`, the description that many timings
                // share. Later formats store it in each timing (`sample`).
                visit(header, &kinds, Sample { size: sample.size.or(kind.call.size), ..sample });
            }
        }
    }
    Err(io::Error::other(format!("only its first {MOST_LINES} lines are read")))
}

/// Appends `line` to the buffer `to`, as one line of JSON.
pub fn append(line: &impl Serialize, to: &mut Vec<u8>) {
    if serde_json::to_writer(&mut *to, line).is_ok() {
        to.push(b'\n');
    }
}
