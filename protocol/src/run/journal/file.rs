//! Reads journal files of every format version. The files are copied into memory rather than mapped, so they may be on
//! any file system.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::IntoBytes;

use super::layout::{self, Journal};
use super::snapshot::Snapshot;
use super::{format1, live};

/// The ending of a journal's file name.
pub const EXTENSION: &str = "journal";

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is not a rangeshim journal")]
    Foreign,
    #[error("it has format version {0}, newer than the {v} that this rangeshim reads; upgrade rangeshim", v = layout::VERSION)]
    Newer(u64),
    #[error("it is cut off after {0} of {1} bytes")]
    CutOff(u64, u64),
}

/// Which of the NCCL calls that a journal has recorded are to be read.
#[derive(Clone, Copy)]
pub enum Calls {
    None,
    /// The latest calls, as many as a journal holds by default.
    Latest,
    /// All the calls that the journal still holds whose number is greater than this. A rank numbers its calls from 1.
    After(u64),
}

/// The journal files in `folder`.
pub fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    crate::run::files::with_extension(folder, EXTENSION)
}

/// Reads a journal file, with its latest calls.
pub fn read(path: &Path) -> Result<Snapshot, ReadError> {
    read_with(path, Calls::Latest)
}

pub fn read_with(path: &Path, calls: Calls) -> Result<Snapshot, ReadError> {
    let (file, length) = open(path)?;
    snapshot(length, calls, |bytes, offset| file.read_exact_at(bytes, offset as u64))
}

/// Reads the bytes of a journal file.
pub fn decode(file: &[u8]) -> Result<Snapshot, ReadError> {
    let read_at = |bytes: &mut [u8], offset: usize| file.get(offset..).unwrap_or_default().read_exact(bytes);
    snapshot(file.len() as u64, Calls::After(0), read_at)
}

/// Copies a whole journal of today's format into memory. A record that its rank was writing meanwhile is left out.
pub fn copy(path: &Path) -> Result<Box<Journal>, ReadError> {
    copy_with(path, Calls::After(0))
}

/// Copies a journal of today's format into memory, with a ring buffer of calls that is only as long as `calls` needs. A
/// record that the rank was writing meanwhile is left out.
pub fn copy_with(path: &Path, calls: Calls) -> Result<Box<Journal>, ReadError> {
    let (file, length) = open(path)?;
    let journal = load(length, calls, |bytes, offset| file.read_exact_at(bytes, offset as u64))?;
    // The copied header still gives the length of the file's ring buffer of calls. It must give that of the copy's,
    // which may be shorter, so that the copy can be saved as a journal file of its own.
    journal.header.capacity.store(journal.capacity() as u64, Relaxed);
    Ok(journal)
}

/// Returns how many calls a journal of today's format has logged, by reading only that word of the file.
pub fn count_calls(path: &Path) -> Result<u64, ReadError> {
    let mut calls = 0u64;
    open(path)?.0.read_exact_at(calls.as_mut_bytes(), layout::CALLS_AT as u64)?;
    Ok(calls)
}

/// Opens a journal, and returns it with its length. Anything but a plain file is refused, since opening a FIFO would
/// block.
fn open(path: &Path) -> Result<(File, u64), ReadError> {
    if !path.metadata()?.is_file() {
        return Err(ReadError::Foreign);
    }
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    Ok((file, length))
}

/// Reads a journal of any format. `read_at` fills a buffer from an offset in the file, which has `length` bytes.
fn snapshot(length: u64, calls: Calls, mut read_at: impl live::ReadAt) -> Result<Snapshot, ReadError> {
    // Every format starts with two words: the magic number and the version.
    let mut start = [0u64; 2];
    read_at(&mut start.as_mut_bytes()[..length.min(16) as usize], 0)?;
    match start {
        // A wrong magic number means that the file is not a journal. A file too short to hold all 8 bytes of that
        // number falls through, and is reported as cut off instead.
        [magic, _] if magic != layout::MAGIC && length >= 8 => Err(ReadError::Foreign),
        [_, version] if version > layout::VERSION => Err(ReadError::Newer(version)),
        [_, 1] if length < format1::BYTES as u64 => Err(ReadError::CutOff(length, format1::BYTES as u64)),
        [_, 1] => {
            let mut words = vec![0u64; format1::BYTES / 8];
            read_at(words.as_mut_bytes(), 0)?;
            format1::snapshot(&words).ok_or(ReadError::Foreign)
        }
        _ => {
            let mut snapshot = load(length, calls, read_at)?.snapshot();
            // The in-memory copy of the journal may also hold NCCL calls numbered `number` or lower, which the caller
            // has not asked for.
            if let Calls::After(number) = calls {
                snapshot.recent.retain(|recent| recent.number > number);
            }
            Ok(snapshot)
        }
    }
}

/// Copies a journal file of format 2 or later into memory. `read_at` fills a buffer from an offset in the file, which
/// has `length` bytes. If the rank is still writing, records that changed during the copy are left out.
///
/// The file ends in a ring buffer of the rank's latest NCCL calls, and `calls` says which of those the caller needs.
/// The copy's ring buffer is sized to suit, and may hold more than was asked for.
pub(super) fn load(length: u64, calls: Calls, mut read_at: impl live::ReadAt) -> Result<Box<Journal>, ReadError> {
    let check_length = |capacity: usize| match Journal::bytes_for(capacity) as u64 {
        all if length < all => Err(ReadError::CutOff(length, all)),
        _ => Ok(()),
    };
    // A journal's length depends on how many calls its ring buffer holds, which its header tells. Before reading the
    // header, check that the file is at least as long as the smallest possible journal.
    check_length(Journal::FEWEST_CALLS)?;
    let mut word_at = |offset: usize| {
        let mut word = 0u64;
        read_at(word.as_mut_bytes(), offset).map(|()| word)
    };
    let capacity = word_at(layout::CAPACITY_AT)? as usize;
    let logged = word_at(layout::CALLS_AT)?;
    if !capacity.is_power_of_two() || capacity > Journal::MOST_CALLS {
        return Err(ReadError::Foreign);
    }
    check_length(capacity)?;
    let ring_slots = match calls {
        Calls::None => 0,
        Calls::Latest => Journal::DEFAULT_CALLS,
        // A rank numbers its NCCL calls from 1, so the caller wants them all. The in-memory copy then needs a ring
        // buffer as long as the file's.
        Calls::After(0) => capacity,
        // The in-memory copy's ring buffer needs room for the NCCL calls numbered above `number`. It gets
        // `DEFAULT_CALLS` slots more, since the rank may log further calls while its journal is being copied.
        Calls::After(number) => {
            (logged.saturating_sub(number).min(capacity as u64) as usize + Journal::DEFAULT_CALLS).next_power_of_two()
        }
    };
    let mut journal =
        Journal::in_memory(ring_slots.min(capacity)).ok_or(io::Error::from(io::ErrorKind::OutOfMemory))?;
    // The header and all tables lie before the ring buffer, and are read in one piece.
    read_at(&mut journal.as_mut_bytes()[..layout::RING_AT], 0)?;
    // A rank may be writing its journal file as we read it, unless its process has exited, or this file is only a copy,
    // such as a rank periodically saves to a network file system.
    let is_live = journal.header.exited.load(Relaxed) == 0 && journal.header.copied.load(Relaxed) == 0;
    live::read_ring(&mut journal, capacity, is_live, &mut read_at)?;
    if is_live {
        live::drop_torn_records(&mut journal, read_at)?;
    }
    Ok(journal)
}
