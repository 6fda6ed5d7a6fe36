//! The one way in which a rank hears from ranks of other processes: through files of the run directory.
//!
//! A rank either reads a peer's journal, which the peer keeps anyway, or reads a notice that a peer has posted:
//!
//! | File | Written by | Tells |
//! |---|---|---|
//! | A journal | Its rank | Which calls the rank has made, and when its stream arrived at them |
//! | `starts/POLICY-COMM` | The first rank to notice a policy | At which collective all members begin that policy |
//! | `traces/current` | The leader of `explain` | Which window is open |
//! | `traces/*.behind` | Each process in a window | That its GPU has yet to reach the window's work |
//!
//! Nothing here waits for an answer, so a peer that is missing or dead holds nobody up. A rank that must be the only
//! one to do something takes a [claim](super::claim).

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rangeshim_protocol::files;
use rangeshim_protocol::journal::{self, Calls, Snapshot};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::process::Machine;
use rangeshim_protocol::trace::{self, State, Window};

use super::watched::WatchedFile;
use super::{origin, size_limit};

/// Reading more journals than this, on every chosen rank, could slow a file server.
const MOST_JOURNALS: usize = 256;
/// The folder in the run directory that holds the sequence numbers at which ranks have agreed to begin a policy.
const STARTS: &str = "starts";
/// The file of the latest window is read at one look in this many even if its attributes are unchanged. The file is
/// never changed in place, so the attributes are seldom wrong.
const LOOKS_FOR_EACH_READ: usize = 10;

/// The journal of a rank on this node, without its calls.
pub struct NodeJournal {
    /// The file that the rank has mapped, and so keeps up to date.
    pub file: PathBuf,
    pub journal: Snapshot,
}

/// Reads the journals that processes of this node have mapped in the same folder as `own_file`, including that one.
pub fn journals_on_this_node(own_file: &Path) -> Vec<NodeJournal> {
    let mut files = own_file.parent().and_then(|folder| journal::files_in(folder).ok()).unwrap_or_default();
    let host = origin::now().host + "-";
    files.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains(&host)));
    let read = |file: PathBuf| Some(NodeJournal { journal: journal::read_with(&file, Calls::None).ok()?, file });
    files.into_iter().filter_map(read).collect()
}

/// Opens the journal `file` of a rank on this node, so that its arrivals can be read again and again.
pub fn open_journal(file: &Path) -> Option<File> {
    File::open(file).ok()
}

/// Reads the journals of all other processes that are still running. In a large job it reads none.
pub fn journals_of_running_processes(run: &Path) -> Vec<Snapshot> {
    let files = journal::files_in(run).unwrap_or_default();
    if files.len() > MOST_JOURNALS {
        return Vec::new();
    }
    let here = Machine::this();
    let is_own = |journal: &Snapshot| journal.origin.pid == std::process::id() && here.has(&journal.process());
    let journals = files.iter().filter_map(|file| journal::read(file).ok());
    journals.filter(|journal| !is_own(journal) && Life::of(journal, &here).is_running()).collect()
}

/// Returns the sequence number at which the members of the communicator `comm_id` begin the policy `serial`. That is
/// `proposal`, unless another member has posted one first. A hard link decides who is first, since linking is atomic on
/// NFS too.
pub fn agree_on_start(run: &Path, serial: u64, comm_id: u64, proposal: u64) -> u64 {
    let folder = run.join(STARTS);
    let file = folder.join(format!("{serial:x}-{comm_id:x}"));
    let read = || fs::read_to_string(&file).ok()?.parse().ok();
    let post_and_read = || {
        let origin = origin::now();
        let number = proposal.to_string();
        size_limit::check_length(number.len()).ok()?;
        let draft = folder.join(format!("{}-{}.partial", origin.host, origin.pid));
        fs::create_dir_all(&folder).and_then(|()| fs::write(&draft, number)).ok()?;
        _ = fs::hard_link(&draft, &file);
        _ = fs::remove_file(draft);
        read()
    };
    read().or_else(post_and_read).unwrap_or(proposal)
}

/// The file in which the leader of `explain` posts its latest window, and which all processes watch.
pub struct WindowNotice {
    traces: PathBuf,
    watched: WatchedFile,
}

impl WindowNotice {
    /// `traces` is the folder of the files of `explain`.
    pub fn in_folder(traces: &Path) -> WindowNotice {
        WindowNotice {
            traces: traces.into(),
            watched: WatchedFile::new(traces.join(trace::CURRENT), LOOKS_FOR_EACH_READ),
        }
    }

    pub fn read(&self) -> Option<Window> {
        trace::read(&self.traces.join(trace::CURRENT)).ok()
    }

    /// Reads the posted window, or returns `None` if the file has not changed since the last call.
    pub fn read_if_changed(&mut self) -> Option<io::Result<Window>> {
        self.watched.read_if_changed(trace::read)
    }

    /// Posts `window` in place of the last one. A window that has closed first gets a file of its own, for the report.
    pub fn post(&self, window: &Window) -> io::Result<()> {
        if window.state != State::Open {
            files::write_json(&window.file_in(&self.traces), window, size_limit::largest_file())?;
        }
        files::write_json(&self.traces.join(trace::CURRENT), window, size_limit::largest_file())
    }
}

/// Posts or withdraws the notice that the GPU of the process that will write `trace_file` has yet to reach its window.
pub fn set_behind(trace_file: &Path, is_behind: bool) {
    let notice = trace_file.with_extension(trace::BEHIND);
    _ = if is_behind { fs::write(notice, "") } else { fs::remove_file(notice) };
}

/// Whether any process has posted, in the folder `traces`, that its GPU has yet to reach the work of `window`.
pub fn is_any_behind(window: &Window, traces: &Path) -> bool {
    let notices = files::with_extension(traces, trace::BEHIND).unwrap_or_default();
    notices.iter().filter_map(|notice| notice.file_name()?.to_str()).any(|name| name.starts_with(&window.stem()))
}
