//! A rank's file of timed launches: a JSON value on each line, appended as the GPU gets through them.
//!
//! The first line says whose it is. A [`Kind`] comes before the first [`Sample`] that has its number.

use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Call;

/// The folder of these files, inside the one of journals.
pub const FOLDER: &str = "times";
pub const EXTENSION: &str = "jsonl";
/// Timed launches that may wait to be read on one rank. Each holds two CUDA events.
pub const MOST_PENDING: usize = 1 << 14;
pub const FORMAT: u32 = 1;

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
    /// Its first chosen call, with the size of all its calls, and with no peer if theirs differ.
    pub call: Call,
    /// That call's communicator, as all its members know it.
    pub comm_id: u64,
    pub calls: u32,
    /// Whether its calls differ in op or communicator.
    pub mixed: bool,
    pub graph: bool,
    /// For a graph, its kernels, which tell it from another with the same calls.
    #[serde(default)]
    pub graph_kernels: u32,
    /// The mangled name of its first kernel; empty for a graph.
    pub kernel: String,
}

/// Its kind's number; its call's sequence number; its start, in nanoseconds of GPU time after the
/// first sample's; and the nanoseconds from there to the end of its last kernel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample(pub u32, pub u64, pub i64, pub u64);

/// Gives `visit` each sample with the kinds so far. A last line that was cut off is left out.
pub fn read(path: &Path, mut visit: impl FnMut(&Header, &[Kind], Sample)) -> io::Result<()> {
    let (mut file, mut line, mut kinds) = (BufReader::new(std::fs::File::open(path)?), Vec::new(), Vec::new());
    let mut header: Option<Header> = None;
    while file.read_until(b'\n', &mut line)? != 0 && line.ends_with(b"\n") {
        match &header {
            None => header = Some(serde_json::from_slice(&line)?),
            Some(header) if header.format > FORMAT => {
                return Err(io::Error::other("it has a newer format than this rangeshim reads; upgrade rangeshim"));
            }
            Some(_) if line.starts_with(b"{") => kinds.push(serde_json::from_slice(&line)?),
            Some(header) => match serde_json::from_slice(&line)? {
                sample @ Sample(kind, ..) if (kind as usize) < kinds.len() => visit(header, &kinds, sample),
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
