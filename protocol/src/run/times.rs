//! A rank's file of timed launches: a JSON value on each line, appended as the GPU gets through them.
//!
//! The first line is a [`Header`], which names the rank. A [`LaunchKind`] comes before the first [`Sample`] that has
//! its number.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::{Deserialize, Serialize, Serializer};

use super::request::Request;
use crate::call::{Call, Choice, Numbering, OperationKey, Site};

/// The folder of the files of times, inside the run directory.
pub const FOLDER: &str = "times";
pub const EXTENSION: &str = "jsonl";
/// At most this many timed launches wait to be read on one rank. Each holds two CUDA events.
pub const MOST_PENDING: usize = 1 << 14;
/// This stands for the sequence number of a grouped all-to-all that cannot be matched with those of the other ranks.
pub const NO_SEQUENCE: u64 = u64::MAX;
pub const FORMAT: u32 = 3;
/// No more than this many lines of one file are read.
const MOST_LINES: usize = 1 << 24;
/// A file with a line of this length is refused.
const LONGEST_LINE: u64 = 16 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub host: String,
    pub pid: u32,
    /// The rank's number when the file was begun.
    pub rank: u32,
    /// The [`Origin::started`](super::journal::Origin::started) of the rank's journal, which tells it from the other ranks
    /// of its process. Formats 1 and 2 have only `rank` for that.
    #[serde(default)]
    pub journal: Option<u64>,
    /// The one request that the file answers. In formats 1 and 2, a file holds the times of all the rank's requests.
    #[serde(default)]
    pub request: Option<Request>,
    /// The time of day when the first sample was enqueued, in the journal's unit.
    pub began: u64,
}

/// What a timed launch held. Many samples share one kind, which the file describes once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaunchKind {
    /// The launch's first chosen call, or the all-to-all that its calls made. It has no peer if the calls' peers
    /// differ. Only format 1 has the size here; later formats have it in each sample.
    pub call: Call,
    /// The id of the communicator of `call`, which is equal on all members.
    pub comm_id: u64,
    pub calls: u32,
    /// Whether the launch's calls differ in op or communicator.
    pub mixed: bool,
    /// Whether the launch is an all-to-all whose shares differ in size.
    #[serde(default)]
    pub uneven: bool,
    pub graph: bool,
    /// How many kernels the graph has, if the launch is a graph's. This tells the graph from another with the same
    /// calls.
    #[serde(default)]
    pub graph_kernels: u32,
    /// The mangled name of the launch's first kernel. It is empty for a graph.
    pub kernel: String,
    /// The line of the job that made `call`, if that is known.
    #[serde(default)]
    pub site: Option<Site>,
    /// The algorithm and protocol that NCCL chose for `call`, if those are known.
    #[serde(default)]
    pub choice: Option<Choice>,
}

/// One timed launch. Its line in the file is an array of these fields.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Sample {
    /// The place of the launch's [`LaunchKind`] among the kinds in the file.
    pub kind: u32,
    /// The sequence number of the call that the launch's kind names.
    pub sequence: u64,
    /// When the launch's first kernel started, in nanoseconds of GPU time after the file's first sample.
    pub start: i64,
    /// The nanoseconds from `start` to the end of the launch's last kernel.
    pub time: u64,
    /// The sizes of all the launch's calls, added up.
    #[serde(default)]
    pub size: Option<u64>,
    #[serde(default)]
    pub extra: Option<Box<Extra>>,
}

impl Serialize for Sample {
    /// Writes the sample as a JSON array. `extra` is left out if there is none, which keeps most lines short.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Sample { kind, sequence, start, time, size, extra } = self;
        match extra {
            None => (kind, sequence, start, time, size).serialize(serializer),
            Some(extra) => (kind, sequence, start, time, size, extra).serialize(serializer),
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

    pub fn transfers(&self) -> &[TransferEnds] {
        self.extra.as_ref().map_or(&[], |extra| &extra.transfers)
    }
}

/// The facts that only some samples have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extra {
    /// The ends of the launch's sends and receives, if it has only a few, all on one communicator, and no other calls.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transfers: Vec<TransferEnds>,
    /// Ties the sample to the journal and to the [trace](crate::run::trace), if it was taken while `explain` was
    /// tracing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<WindowLaunch>,
    /// While `explain` is tracing, the size of the first call of a group, by which a selector can find that group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_size: Option<u64>,
    /// Set if no CUDA events timed the launch. Its time is then 0, and only its kernels in the trace tell the real
    /// time.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_time: bool,
    /// While `explain` is tracing, the groups and single calls inside a graph, in order and with no times.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Sample>,
}

/// Names a send alike at both of its ends: by the sender's and the receiver's places in the communicator, and its
/// sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransferEnds(pub u32, pub u32, pub u64);

impl TransferEnds {
    /// The transfer's key, given the id of its communicator.
    pub fn key(self, comm: u64) -> OperationKey {
        let TransferEnds(from, to, sequence) = self;
        OperationKey { numbering: Numbering::Transfers { comm, from, to }, sequence }
    }
}

/// What ties a sample to its rank's journal and to its process's trace.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowLaunch {
    /// The journal's number for the launch's first call.
    pub number: u64,
    /// The thread that launched the kernels. It did so between the times of day `from` and `to`.
    pub thread: u32,
    pub from: u64,
    pub to: u64,
}

/// The header of a file, or `None` if its first line is not whole yet.
pub fn read_header(path: &Path) -> io::Result<Option<Header>> {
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

/// Reads a file of times, and calls `visit` with each sample and the kinds so far. A last line that was cut off is left
/// out.
pub fn read(path: &Path, visit: &mut dyn FnMut(&Header, &[LaunchKind], Sample)) -> io::Result<()> {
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
            Some(_) if line.starts_with(b"{") => kinds.push(serde_json::from_slice(&line)?),
            Some(header) => {
                let sample: Sample = serde_json::from_slice(&line)?;
                let mut parts = sample.extra.iter().flat_map(|extra| &extra.parts);
                let is_described = |sample: &Sample| (sample.kind as usize) < kinds.len();
                if !is_described(&sample) || !parts.all(is_described) {
                    return Err(io::Error::other("a sample is of a kind that the file has not described"));
                }
                let kind = &kinds[sample.kind as usize];
                visit(header, &kinds, Sample { size: sample.size.or(kind.call.size), ..sample });
            }
        }
    }
    Err(io::Error::other(format!("only its first {MOST_LINES} lines are read")))
}

pub fn append(line: &impl Serialize, to: &mut Vec<u8>) {
    if serde_json::to_writer(&mut *to, line).is_ok() {
        to.push(b'\n');
    }
}
