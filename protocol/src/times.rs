//! A rank's file of timed launches: a JSON value on each line, appended as the GPU gets through them.
//!
//! The first line says whose it is. A [`Kind`] comes before the first [`Sample`] that has its number.

use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Call, Choice, Site};

/// The folder of these files, inside the one of journals.
pub const FOLDER: &str = "times";
pub const EXTENSION: &str = "jsonl";
/// Timed launches that may wait to be read on one rank. Each holds two CUDA events.
pub const MOST_PENDING: usize = 1 << 14;
/// The sequence number of an exchange that cannot be matched with those of the other ranks.
pub const NO_SEQUENCE: u64 = u64::MAX;
pub const FORMAT: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub host: String,
    pub pid: u32,
    pub rank: u32,
    /// The time of day when the first sample was enqueued, in the journal's unit.
    pub began: u64,
}

/// What a launch held.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Kind {
    /// Its first chosen call, with no peer if those of its calls differ; or the exchange that it was. Only format 1 has
    /// the size here, and not in each sample.
    pub call: Call,
    /// That call's communicator, as all its members know it.
    pub comm_id: u64,
    pub calls: u32,
    /// Whether its calls differ in op or communicator.
    pub mixed: bool,
    /// Whether it is an exchange whose shares differ in size.
    #[serde(default)]
    pub uneven: bool,
    pub graph: bool,
    /// For a graph, its kernels, which tell it from another with the same calls.
    #[serde(default)]
    pub graph_kernels: u32,
    /// The mangled name of its first kernel; empty for a graph.
    pub kernel: String,
    /// Of that call, where they are known.
    #[serde(default)]
    pub site: Option<Site>,
    #[serde(default)]
    pub choice: Option<Choice>,
}

/// Its kind's number; its call's sequence number; its start, in nanoseconds of GPU time after the
/// first sample's; the nanoseconds from there to the end of its last kernel; and the size of all its calls.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample(pub u32, pub u64, pub i64, pub u64, #[serde(default)] pub Option<u64>);

/// Gives `visit` each sample with the kinds so far. A last line that was cut off is left out.
pub fn read(path: &Path, mut visit: impl FnMut(&Header, &[Kind], Sample)) -> io::Result<()> {
    let (mut file, mut line, mut kinds) = (BufReader::new(std::fs::File::open(path)?), Vec::new(), Vec::<Kind>::new());
    let mut header: Option<Header> = None;
    while file.read_until(b'\n', &mut line)? != 0 && line.ends_with(b"\n") {
        match &header {
            None => header = Some(serde_json::from_slice(&line)?),
            Some(header) if header.format > FORMAT => {
                return Err(io::Error::other("it has a newer format than this rangeshim reads; upgrade rangeshim"));
            }
            Some(_) if line.starts_with(b"{") => kinds.push(serde_json::from_slice(&line)?),
            Some(header) => match serde_json::from_slice(&line)? {
                Sample(kind, sequence, start, time, size) if (kind as usize) < kinds.len() => {
                    let size = size.or(kinds[kind as usize].call.size);
                    visit(header, &kinds, Sample(kind, sequence, start, time, size));
                }
                _ => return Err(io::Error::other("a sample is of a kind that the file has not described")),
            },
        }
        line.clear();
    }
    Ok(())
}

pub fn append(line: &impl Serialize, to: &mut Vec<u8>) {
    if serde_json::to_writer(&mut *to, line).is_ok() {
        to.push(b'\n');
    }
}
