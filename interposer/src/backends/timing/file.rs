//! A rank's file of times.

use std::fs::{self, File};
use std::io::{self, Write};

use rangeshim_protocol::times::{self, Header};

use crate::files::store;
use crate::state::rank::Rank;

/// What one rank writes at most: about two million launches.
const MOST_BYTES: u64 = 64 << 20;
/// Far more than the header takes.
const HEADER_ROOM: u64 = 4096;

#[derive(Default)]
pub struct TimesFile {
    file: Option<File>,
    written: u64,
    has_failed: bool,
}

impl TimesFile {
    /// Appends `lines`. `began` is when the rank's first sample was enqueued. A failure ends the rank's timing.
    pub fn append(&mut self, rank: &Rank, lines: &[u8], began: u64) {
        if !self.has_failed
            && !lines.is_empty()
            && let Err(error) = self.write(rank, lines, began)
        {
            self.has_failed = true;
            rank.plan().finish();
            rank.warn(format!("timing has stopped, and the job runs on: {error}"));
        }
    }

    fn write(&mut self, rank: &Rank, lines: &[u8], began: u64) -> io::Result<()> {
        self.written += lines.len() as u64;
        if self.written + HEADER_ROOM > MOST_BYTES.min(store::largest_file()) {
            return Err(io::Error::other("its file is full; use every= to time fewer calls"));
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(create(rank, began)?),
        };
        file.write_all(lines)
    }
}

fn create(rank: &Rank, began: u64) -> io::Result<File> {
    let directory = rank.process.settings.directory.as_ref().ok_or(io::Error::other("RANGESHIM_DIR is not set"))?;
    let (folder, origin, mut line) = (directory.join(times::FOLDER), store::origin(), Vec::new());
    fs::create_dir_all(&folder)?;
    let mut file = File::create_new(folder.join(store::file_name(&origin, rank.slot, times::EXTENSION)))?;
    let header = Header {
        format: times::FORMAT,
        host: origin.host,
        pid: origin.pid,
        rank: rank.identity().rank,
        journal: Some(rank.journal().started()),
        request: None,
        began,
    };
    times::append(&header, &mut line);
    file.write_all(&line)?;
    Ok(file)
}
