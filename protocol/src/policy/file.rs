//! The file format of a policy: the settings that say what to profile, on which ranks, and how.
//!
//! A file is the magic number, then three little-endian `u32` (format version, length of the body, CRC-32 of the body),
//! then the body. The body is JSON. It holds the policy's parts as canonical text, so the selector language can grow
//! without a new format version:
//!
//! ```text
//! {"select":"op=allreduce,skip=2","ranks":"0","marker":"both","serial":1798786971096422202,
//!  "mode":{"kind":"counters","metrics":"dram","each":false,"cupti":null}}
//! ```

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file_version1;
use super::mode::{Mode, StepCount};
use super::parts::{Overrides, Policy};
use super::selector::Selection;
use crate::text::spelling::InputError;
use crate::vars;

const MAGIC: &[u8; 8] = b"RSHIMPOL";
const VERSION: u32 = 2;
const MAX_BODY: usize = 64 << 10;
const HEADER: usize = MAGIC.len() + 12;

#[derive(Serialize, Deserialize)]
struct StoredPolicy {
    select: String,
    ranks: String,
    marker: String,
    serial: u64,
    mode: StoredMode,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum StoredMode {
    Markers,
    Counters {
        metrics: String,
        each: bool,
        cupti: Option<PathBuf>,
    },
    Time,
    Explain {
        steps: u32,
        #[serde(default)]
        watch: String,
        cupti: Option<PathBuf>,
    },
}

impl StoredPolicy {
    /// Converts `policy` to the form that its file stores, in which each setting is text that parses back to it.
    fn of(policy: &Policy) -> StoredPolicy {
        let mode = match policy.mode.clone() {
            Mode::Markers => StoredMode::Markers,
            Mode::Counters { metrics, each, cupti } => {
                StoredMode::Counters { metrics: metrics.to_string(), each, cupti }
            }
            Mode::Time => StoredMode::Time,
            Mode::Explain { steps, watch, cupti } => StoredMode::Explain { steps, watch: watch.to_string(), cupti },
        };
        StoredPolicy {
            select: policy.select.to_string(),
            ranks: policy.ranks.to_string(),
            marker: policy.marker.to_string(),
            serial: policy.serial,
            mode,
        }
    }

    /// Turns the settings from a policy file into a [`Policy`], by parsing their texts and checking their numbers.
    fn parse(self) -> Result<Policy, Fault> {
        let mode = match self.mode {
            StoredMode::Markers => Mode::Markers,
            StoredMode::Counters { metrics, each, cupti } => Mode::Counters { metrics: metrics.parse()?, each, cupti },
            StoredMode::Time => Mode::Time,
            StoredMode::Explain { steps: steps @ 1..=StepCount::MOST, watch, cupti } => {
                Mode::Explain { steps, watch: watch.parse()?, cupti }
            }
            StoredMode::Explain { .. } => return Err(Fault::Damaged),
        };
        Ok(Policy {
            // The selectors' parser rejects empty text, which here stands for a policy that selects nothing.
            select: if self.select.is_empty() { Selection::default() } else { self.select.parse()? },
            ranks: self.ranks.parse()?,
            marker: self.marker.parse()?,
            mode,
            serial: self.serial,
        })
    }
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

/// Returns the bytes of a policy file.
pub fn encode(policy: &Policy) -> Result<Vec<u8>, InputError> {
    let body = serde_json::to_vec(&StoredPolicy::of(policy))
        .ok()
        .filter(|body| body.len() <= MAX_BODY)
        .ok_or_else(|| InputError("the policy is too long for its file, or names a path that is not UTF-8".into()))?;
    let words = [VERSION, body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes);
    Ok([MAGIC.as_slice(), words.as_flattened(), &body].concat())
}

/// Decodes a policy file of any version. The header is the magic number and three `u32`: the version, the body's
/// length, and the body's CRC-32.
pub fn decode(bytes: &[u8]) -> Result<Policy, Fault> {
    // Compare only as much of the magic number as the file has. A file that ends inside the magic number is then
    // reported below as cut off, and not as some other kind of file.
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(Fault::Foreign);
    }
    let word = |index: usize| {
        let field = bytes.get(MAGIC.len() + 4 * index..).and_then(|rest| rest.first_chunk());
        field.map(|field| u32::from_le_bytes(*field)).ok_or(Fault::CutOff(bytes.len()))
    };
    let version = match word(0)? {
        0 => return Err(Fault::Damaged),
        known @ ..=VERSION => known,
        newer => return Err(Fault::Newer(newer)),
    };
    let length = word(1)? as usize;
    let checksum = word(2)?;
    let body = &bytes[HEADER..];
    // A body shorter than the header's `length` means a file that was cut off. But no policy is longer than `MAX_BODY`,
    // so a greater `length` means a damaged header instead.
    if body.len() < length && length <= MAX_BODY {
        return Err(Fault::CutOff(bytes.len()));
    }
    if body.len() != length || crc32fast::hash(body) != checksum {
        return Err(Fault::Damaged);
    }
    if version == 1 {
        // The first `?` returns the error for a body that cannot be decoded, and the second that for a setting whose
        // text does not parse.
        return Ok(file_version1::decode(body).ok_or(Fault::Damaged)??);
    }
    serde_json::from_slice::<StoredPolicy>(body).map_err(|_| Fault::Damaged)?.parse()
}

/// Whether the policy file at `path` is missing, or is empty, as `touch` leaves it.
pub fn is_unwritten(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false)) || path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
}

/// Reads the policy file at `path`. However large the file is, reading stops just past a policy's greatest length.
pub fn read(path: &Path) -> Result<Policy, Error> {
    let attempt = || {
        // Only a plain file is read, because opening a FIFO would block the job.
        if !path.metadata()?.is_file() {
            return Err(Fault::Foreign);
        }
        let mut bytes = Vec::new();
        // One byte more than the longest policy is read, so that `decode` notices a file that is too long.
        std::fs::File::open(path)?.take((HEADER + MAX_BODY + 1) as u64).read_to_end(&mut bytes)?;
        decode(&bytes)
    };
    attempt().map_err(|fault| Error { path: path.to_owned(), fault })
}

impl Policy {
    /// Returns the policy in the file that `RANGESHIM_POLICY` names, if it names one, overridden by the other
    /// `RANGESHIM_*` environment variables.
    pub fn from_environment() -> Result<Policy, InputError> {
        let file = vars::path(vars::POLICY).map(|path| read(&path)).transpose();
        let base = file.map_err(|error| InputError(error.to_string()))?.unwrap_or_default();
        Ok(base.overridden(Overrides::default().or_variables()?))
    }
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
        let explain = Policy {
            mode: Mode::Explain { steps: 4, watch: "1.5".parse().unwrap(), cupti: Some("/cupti".into()) },
            ..Policy::default()
        };
        for policy in [sample(), Policy { mode: Mode::Time, ..sample() }, explain, Policy::default()] {
            assert_eq!(decode(&encode(&policy).unwrap()).unwrap(), policy);
        }
    }

    #[test]
    fn the_body_names_its_mode() {
        let body: serde_json::Value = serde_json::from_slice(&encode(&sample()).unwrap()[HEADER..]).unwrap();
        let mode = serde_json::json!({"kind": "counters", "metrics": "dram", "each": true, "cupti": "/cupti"});
        assert_eq!(body["mode"], mode);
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
        assert!(matches!(decode(b"RSHIMPOL\x03\0\0\0"), Err(Fault::Newer(3))));
        let folder = tempfile::tempdir().unwrap();
        assert!(matches!(read(folder.path()).unwrap_err().fault, Fault::Foreign));
    }
}
