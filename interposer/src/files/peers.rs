//! The one way in which a rank hears from ranks of other processes: through files of the run directory.
//!
//! A rank either reads another rank's journal (the record of calls that each rank keeps anyway), or reads a small file,
//! a *notice*, that another rank has written for the purpose:
//!
//! | File | Written by | Tells |
//! |---|---|---|
//! | A journal | Its rank | Which calls the rank has made, and when its CUDA stream reached them |
//! | `starts/POLICY-COMM` | The first rank to see new selectors | At which collective its communicator starts on them |
//! | `traces/current` | The command, or else the first process whose schedule says so | When all ranks trace for `explain` (a *window*), and when its watch ends |
//!
//! Nothing here waits for an answer, so a rank that is missing or dead holds nobody up. A rank that must be the only
//! one to do something takes a [file lock](super::claim).

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rangeshim_protocol::journal::{self, Calls, Snapshot};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::process::Machine;
use rangeshim_protocol::trace::{self, Window};

use super::watched::WatchedFile;
use super::{origin, size_limit};

/// If the run directory has more ranks' journal files than this, a rank reads none of the others'. Every profiled rank
/// would read them all, which could slow a file server.
const MOST_JOURNALS: usize = 256;
/// The folder in the run directory in which a communicator's ranks agree when to start applying a new policy (the
/// selectors and mode). Each file holds the sequence number of the collective at which they start.
const STARTS: &str = "starts";
/// Once in this many polls, the file that says which steps `rangeshim explain` is tracing is read even if `stat` shows
/// no change. That can be rare: the file is always replaced and never changed in place, so `stat` seldom misses a
/// change.
const LOOKS_FOR_EACH_READ: usize = 10;

/// A snapshot of the journal file of a rank on this node, read without the records of individual NCCL calls.
pub struct NodeJournal {
    /// The journal file that the rank has memory-mapped. Unlike a copy on a network file system, it is always up to
    /// date.
    pub file: PathBuf,
    pub journal: Snapshot,
}

/// Reads the journal files of this node's ranks, without their records of individual calls. `own_file` is the calling
/// rank's memory-mapped journal: its folder is the one searched, and it is included in the result.
pub fn journals_on_this_node(own_file: &Path) -> Vec<NodeJournal> {
    let mut files = own_file.parent().and_then(|folder| journal::files_in(folder).ok()).unwrap_or_default();
    // A journal's file name has its host's name, followed by a dash. Other nodes may write to the same folder.
    let host = origin::now().host + "-";
    files.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains(&host)));
    let read = |file: PathBuf| Some(NodeJournal { journal: journal::read_with(&file, Calls::None).ok()?, file });
    files.into_iter().filter_map(read).collect()
}

/// Opens the journal `file` of a rank on this node, so that the caller can poll it for the times at which that rank's
/// CUDA stream reached its NCCL calls.
pub fn open_journal(file: &Path) -> Option<File> {
    File::open(file).ok()
}

/// Reads the journals (the ranks' records of calls) of all other processes of the job that are still running. Reads
/// none if the run directory `run` has more than `MOST_JOURNALS`.
pub fn journals_of_running_processes(run: &Path) -> Vec<Snapshot> {
    let files = journal::files_in(run).unwrap_or_default();
    if files.len() > MOST_JOURNALS {
        return Vec::new();
    }
    let here = Machine::this();
    // A pid identifies this process only if the journal comes from this machine and pid namespace, which `here.has`
    // checks.
    let is_own = |journal: &Snapshot| journal.origin.pid == std::process::id() && here.has(&journal.process());
    let journals = files.iter().filter_map(|file| journal::read(file).ok());
    journals.filter(|journal| !is_own(journal) && Life::of(journal, &here).is_running()).collect()
}

/// Returns the sequence number of the collective from which all ranks of the communicator `comm_id` apply the new
/// policy (selectors and mode) numbered `serial`. That is `proposal`, unless another rank has written its own proposal
/// to the run directory first. A hard link decides who is first, since linking is atomic on NFS too.
pub fn agree_on_start(run: &Path, serial: u64, comm_id: u64, proposal: u64) -> u64 {
    let folder = run.join(STARTS);
    let file = folder.join(format!("{serial:x}-{comm_id:x}"));
    let read = || fs::read_to_string(&file).ok()?.parse().ok();
    let post_and_read = || {
        let origin = origin::now();
        let number = proposal.to_string();
        // A write past `RLIMIT_FSIZE` would kill the job with `SIGXFSZ`.
        size_limit::check_length(number.len()).ok()?;
        let draft = folder.join(format!("{}-{}.partial", origin.host, origin.pid));
        fs::create_dir_all(&folder).and_then(|()| fs::write(&draft, number)).ok()?;
        // The link fails if another rank has made `file` first. Either way, `file` then holds the winning number.
        _ = fs::hard_link(&draft, &file);
        _ = fs::remove_file(draft);
        read()
    };
    // If the run directory cannot be used, this rank goes by its own proposal.
    read().or_else(post_and_read).unwrap_or(proposal)
}

/// The file that says when all ranks trace for `rangeshim explain`, and when its watch ends. All processes poll it.
pub struct WindowNotice {
    traces: PathBuf,
    watched: WatchedFile,
}

impl WindowNotice {
    /// `traces` is the folder in the run directory that holds the files of `rangeshim explain`.
    pub fn in_folder(traces: &Path) -> WindowNotice {
        WindowNotice {
            traces: traces.into(),
            // The file is read when `stat` shows a change, and in any case once in `LOOKS_FOR_EACH_READ` polls.
            watched: WatchedFile::new(traces.join(trace::CURRENT), LOOKS_FOR_EACH_READ),
        }
    }

    pub fn read(&self) -> Option<Window> {
        trace::read(&self.traces.join(trace::CURRENT)).ok()
    }

    /// Reads the latest window, or returns `None` if the file has not changed since the last call.
    pub fn read_if_changed(&mut self) -> Option<io::Result<Window>> {
        self.watched.read_if_changed(trace::read)
    }

    /// Announces `window` to all processes, in place of the last one.
    pub fn post(&self, window: &Window) -> io::Result<()> {
        window.post(&self.traces, size_limit::largest_file())
    }
}

/// Creates or removes an empty file beside `trace_file`, the trace that this process will write. The empty file asks
/// the command to keep the window open, because this process's GPU has not yet reached traced work.
pub fn set_behind(trace_file: &Path, is_behind: bool) {
    let notice = trace_file.with_extension(trace::BEHIND);
    _ = if is_behind { fs::write(notice, "") } else { fs::remove_file(notice) };
}
