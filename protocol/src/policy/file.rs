//! The policy on disk. This is the only module that uses bincode, which is unmaintained.
//!
//! A file is the magic number, then three little-endian `u32` (format version, length of the body,
//! CRC-32 of the body), then the body. The body holds the policy's parts as canonical text, so the
//! selector language can grow without a new format version. For `--explain` and `--each`, the body ends in two more
//! such `u32`: the number of steps, and 1 for `--each`. Version 0.1.0 passes those over.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::policy::{Metrics, Mode, Policy, Selection, StepCount};
use crate::text::spelling::InputError;

const MAGIC: &[u8; 8] = b"RSHIMPOL";
const VERSION: u32 = 1;
const MAX_BODY: usize = 64 << 10;
const HEADER: usize = MAGIC.len() + 12;

#[derive(Serialize, Deserialize)]
struct Body {
    select: String,
    ranks: String,
    marker: String,
    metrics: String,
    cupti: Option<PathBuf>,
    time: bool,
    serial: u64,
}

/// Why a policy file could not be used.
#[derive(Debug, thiserror::Error)]
#[error("policy file {}: {fault}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is not a rangeshim policy file; make one with `rangeshim policy set`")]
    Foreign,
    #[error("it is cut off after {0} bytes; write it again with `rangeshim policy set`")]
    CutOff(usize),
    #[error("it has format version {0}, newer than the {VERSION} that this rangeshim reads; upgrade rangeshim")]
    Newer(u32),
    #[error("it is damaged; write it again with `rangeshim policy set`")]
    Damaged,
    #[error("{0}")]
    Content(#[from] InputError),
}

fn config() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<MAX_BODY>()
}

pub fn encode(policy: &Policy) -> Result<Vec<u8>, InputError> {
    let body = Body {
        select: policy.select.to_string(),
        ranks: policy.ranks.to_string(),
        marker: policy.marker.to_string(),
        metrics: policy.mode.metrics().to_string(),
        cupti: policy.mode.cupti().map(Path::to_owned),
        time: policy.mode == Mode::Time,
        serial: policy.serial,
    };
    let mut body = bincode::serde::encode_to_vec(&body, config())
        .ok()
        .filter(|body| body.len() <= MAX_BODY / 2)
        .ok_or_else(|| InputError("the policy is too long for its file, or names a path that is not UTF-8".into()))?;
    if policy.mode.explains() || policy.mode.reads_each() {
        body.extend([policy.mode.steps().0, policy.mode.reads_each().into()].map(u32::to_le_bytes).as_flattened());
    }
    let words = [VERSION, body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes);
    Ok([MAGIC.as_slice(), words.as_flattened(), &body].concat())
}

pub fn decode(bytes: &[u8]) -> Result<Policy, Fault> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(Fault::Foreign);
    }
    let word = |index: usize| {
        let field = bytes.get(MAGIC.len() + 4 * index..).and_then(|rest| rest.first_chunk());
        field.map(|field| u32::from_le_bytes(*field)).ok_or(Fault::CutOff(bytes.len()))
    };
    match word(0)? {
        VERSION => {}
        0 => return Err(Fault::Damaged),
        newer => return Err(Fault::Newer(newer)),
    }
    let (length, checksum, body) = (word(1)? as usize, word(2)?, &bytes[HEADER..]);
    if body.len() < length && length <= MAX_BODY {
        return Err(Fault::CutOff(bytes.len()));
    }
    if body.len() != length || crc32fast::hash(body) != checksum {
        return Err(Fault::Damaged);
    }
    let (body, used): (Body, _) = bincode::serde::decode_from_slice(body, config()).map_err(|_| Fault::Damaged)?;
    let (words, _) = bytes[HEADER + used..].as_chunks();
    let [steps, each] = [0, 1].map(|at| words.get(at).copied().map_or(0, u32::from_le_bytes));
    let metrics = if body.metrics.is_empty() { Metrics::default() } else { body.metrics.parse()? };
    Ok(Policy {
        select: if body.select.is_empty() { Selection::default() } else { body.select.parse()? },
        ranks: body.ranks.parse()?,
        marker: body.marker.parse()?,
        mode: Mode::from_settings(StepCount(steps.min(StepCount::MOST)), body.time, metrics, each != 0, body.cupti),
        serial: body.serial,
    })
}

/// Whether there is no such file yet, or only an empty one, as `touch` makes.
pub fn is_unwritten(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false)) || path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
}

pub fn read(path: &Path) -> Result<Policy, Error> {
    let attempt = || {
        // Opening a FIFO would block the job.
        if !path.metadata()?.is_file() {
            return Err(Fault::Foreign);
        }
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take((HEADER + MAX_BODY + 1) as u64).read_to_end(&mut bytes)?;
        decode(&bytes)
    };
    attempt().map_err(|fault| Error { path: path.to_owned(), fault })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Marker;

    fn sample() -> Policy {
        Policy {
            select: "send,skip=2;recv".parse().unwrap(),
            ranks: "1,4-6".parse().unwrap(),
            marker: Marker::Nvtx,
            mode: Mode::Counters { metrics: "dram".parse().unwrap(), each: true, cupti: Some("/cupti".into()) },
            serial: 7,
        }
    }

    #[test]
    fn a_policy_reads_back() {
        let explain = Policy { mode: Mode::Explain { steps: 4, cupti: Some("/cupti".into()) }, ..Policy::default() };
        for policy in [sample(), Policy { mode: Mode::Time, ..sample() }, explain, Policy::default()] {
            assert_eq!(decode(&encode(&policy).unwrap()).unwrap(), policy);
        }
    }

    #[test]
    fn every_prefix_is_cut_off() {
        let bytes = encode(&sample()).unwrap();
        for length in 0..bytes.len() {
            assert!(matches!(decode(&bytes[..length]), Err(Fault::CutOff(at)) if at == length));
        }
    }

    #[test]
    fn no_flipped_bit_goes_unnoticed() {
        let bytes = encode(&sample()).unwrap();
        for bit in 0..bytes.len() * 8 {
            let mut changed = bytes.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(&changed).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn foreign_and_newer_files_are_told_apart() {
        assert!(matches!(decode(b"op=allreduce\n"), Err(Fault::Foreign)));
        assert!(matches!(decode(b"RSHIMPOL\x02\0\0\0"), Err(Fault::Newer(2))));
        let folder = tempfile::tempdir().unwrap();
        assert!(matches!(read(folder.path()).unwrap_err().fault, Fault::Foreign));
    }
}
