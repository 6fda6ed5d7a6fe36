//! From a journal's bytes to a [`Snapshot`]. No count or offset in the file is trusted.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use zerocopy::IntoBytes;

use super::layout::{self, Journal, RangeRecord};
use super::live;
use super::snapshot::*;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is not a rangeshim journal")]
    Foreign,
    #[error("it has format version {0}, newer than the {v} that this rangeshim reads; upgrade rangeshim", v = layout::VERSION)]
    Newer(u64),
    #[error("it is cut off after {0} of {all} bytes", all = Journal::BYTES)]
    CutOff(u64),
}

/// The journal files in `folder`.
pub fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let files = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(files.filter(|file| file.extension().is_some_and(|extension| extension == super::EXTENSION)).collect())
}

/// Reads a journal file. It is copied rather than mapped, so it may be on any file system.
pub fn read(path: &Path) -> Result<Snapshot, ReadError> {
    Ok(copy(path)?.snapshot())
}

/// Copies a journal file into memory. A record that its rank was writing meanwhile is left out.
pub fn copy(path: &Path) -> Result<Box<Journal>, ReadError> {
    if !path.metadata()?.is_file() {
        return Err(ReadError::Foreign);
    }
    let file = File::open(path)?;
    let mut journal = load(&file)?;
    if get(&journal.header.exited) == 0 && get(&journal.header.copied) == 0 {
        live::drop_torn_records(&mut journal, |bytes, offset| file.read_exact_at(bytes, offset as u64))?;
    }
    Ok(journal)
}

/// Reads a journal that nobody is writing. It takes at most [`Journal::BYTES`].
pub fn decode(source: impl Read) -> Result<Snapshot, ReadError> {
    Ok(load(source)?.snapshot())
}

fn load(source: impl Read) -> Result<Box<Journal>, ReadError> {
    let mut journal = Journal::in_memory().ok_or(io::Error::from(io::ErrorKind::OutOfMemory))?;
    let length = io::copy(&mut source.take(Journal::BYTES as u64), &mut journal.as_mut_bytes())?;
    match (get(&journal.header.magic), get(&journal.header.version)) {
        (magic, _) if magic != layout::MAGIC && length >= 8 => Err(ReadError::Foreign),
        (_, version) if version > layout::VERSION => Err(ReadError::Newer(version)),
        _ if length < Journal::BYTES as u64 => Err(ReadError::CutOff(length)),
        _ => Ok(journal),
    }
}

fn get(cell: &AtomicU64) -> u64 {
    cell.load(Acquire)
}

fn read_call(record: &layout::RingRecord) -> Option<Recent> {
    let number = Some(get(&record.number)).filter(|number| *number != 0)?;
    Some(Recent { number, call: record.call.get()?, sequence: get(&record.sequence) })
}

impl Journal {
    pub fn snapshot(&self) -> Snapshot {
        let header = &self.header;
        let select = header.select.get();
        let selectors = select.split_terminator(';').zip(header.matches.iter().zip(&header.made));
        let comms = self.comms.iter().take(get(&header.comms) as usize);
        let recent = self.read_ring();
        let latest_in_ring = |comm: u32| recent.iter().rfind(|entry| entry.call.comm == comm).copied();
        let names = &self.names[..self.names.len().min(get(&header.name_bytes) as usize)];
        Snapshot {
            origin: Origin {
                host: header.host.get(),
                pid: get(&header.pid) as u32,
                program: header.program.get(),
                started: get(&header.started),
                original: Some(header.original.get()).filter(|path| !path.is_empty()).map(Into::into),
            },
            identity: Identity {
                rank: get(&header.rank) as u32,
                local_rank: get(&header.local_rank) as u32,
                world_size: Some(get(&header.world_size) as u32).filter(|size| *size != 0),
                source: header.rank_source.get(),
            },
            gpu: Some(u128::from(get(&header.gpu[0])) << 64 | u128::from(get(&header.gpu[1])))
                .filter(|uuid| *uuid != 0),
            liveness: match (get(&header.exited), get(&header.copied)) {
                (0, 0) => Liveness::Current,
                (0, time) => Liveness::Copied(time),
                _ => Liveness::Exited,
            },
            chosen: get(&header.chosen) != 0,
            request: get(&header.request),
            waiting: get(&header.waiting) != 0,
            joining: get(&header.joining) != 0,
            selectors: selectors
                .map(|(text, (matches, made))| Progress {
                    selector: text.into(),
                    matches: get(matches),
                    ranges: get(made),
                })
                .collect(),
            comms: (0..)
                .zip(comms)
                .map(|(index, record)| Communicator {
                    id: get(&record.id),
                    nranks: get(&record.nranks) as u32,
                    rank: get(&record.rank) as u32,
                    ended: get(&record.ended) != 0,
                    collectives: get(&record.collectives),
                    latest: read_call(&record.latest).or_else(|| latest_in_ring(index)),
                })
                .collect(),
            tallies: self.read_tallies(),
            recent,
            ranges: self.ranges.iter().filter_map(|record| self.read_range(record)).collect(),
            ranges_made: get(&header.ranges),
            untallied: get(&header.untallied),
            untimed: get(&header.untimed),
            captured: get(&header.captured),
            kernel_names: names
                .split(|cell| cell.load(Acquire) == 0)
                .map(layout::text_at)
                .filter(|name| !name.is_empty())
                .collect(),
            notes: self.notes.iter().map(|note| note.get()).filter(|note| !note.is_empty()).collect(),
        }
    }

    fn read_tallies(&self) -> Vec<Tally> {
        let used = self.tallies.iter().filter(|record| get(&record.calls) != 0);
        let mut tallies: Vec<_> =
            used.filter_map(|record| Some(Tally { call: record.call.get()?, calls: get(&record.calls) })).collect();
        tallies.sort_by_key(|tally| (Reverse(tally.call.size.unwrap_or(0).saturating_mul(tally.calls)), tally.call));
        tallies
    }

    fn read_ring(&self) -> Vec<Recent> {
        let mut recent: Vec<_> = self.ring.iter().filter_map(read_call).collect();
        recent.sort_by_key(|entry| entry.number);
        recent
    }

    fn read_range(&self, record: &RangeRecord) -> Option<Range> {
        let state =
            [RangeState::Open, RangeState::Closed].into_iter().find(|state| *state as u64 == get(&record.state))?;
        let kernels = record.kernels.iter().map(get).filter(|word| *word != 0).filter_map(|word| {
            let name = layout::text_at(self.names.get((word >> 32) as usize..)?);
            Some(Kernel { name, launches: (word as u32).into() })
        });
        Some(Range {
            state,
            flags: Flags(get(&record.flags) & u64::from(u32::MAX)),
            skew_ns: (get(&record.flags) >> 32) as u32,
            subject: match get(&record.subject) {
                layout::CALL => Subject::Call(record.call.get()?),
                layout::APP => Subject::App,
                kernel => Subject::Kernel(layout::text_at(self.names.get((kernel - layout::KERNEL) as usize..)?)),
            },
            sequence: get(&record.sequence),
            selector: get(&record.selector) as usize,
            occurrence: get(&record.occurrence),
            calls: get(&record.calls),
            launches: get(&record.launches),
            kernels: kernels.collect(),
        })
    }
}
