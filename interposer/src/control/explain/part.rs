//! One process's part in one window: it times every NCCL call, and has CUPTI record all other work.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangeshim_cupti::Cupti;
use rangeshim_protocol::trace::{self, Window};
use rangeshim_protocol::{Policy, Selection, files};

use super::leader;
use crate::backends::tracing::Recording;
use crate::base::log;
use crate::control::{background, policy};
use crate::files::store;
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::state::refusal::EarlyEnd;
use crate::sync::capture;

/// How long the GPU may take from one call to the next, besides two steps. A receive can stay posted for good.
const DRAINING: Duration = Duration::from_secs(1);

pub struct Part {
    pub window: Window,
    file: PathBuf,
    cupti: Result<&'static Cupti, String>,
    began: Instant,
    /// When a GPU was last seen to finish a call, and how far each had got.
    progress: (Instant, Vec<Option<u64>>),
    /// With the number of each rank's last call before it.
    recording: Option<(Recording, Vec<u64>)>,
    /// Whether it has told the leader to wait for its GPU.
    is_behind: bool,
    /// The number of each rank's last call when the window closed.
    closed: Option<Vec<u64>>,
}

impl Part {
    pub fn new(window: Window, folder: &Path, cupti: Result<&'static Cupti, String>) -> Part {
        let origin = store::origin();
        let file = window.trace_in(folder, &origin.host, origin.pid);
        let (began, progress) = (Instant::now(), (Instant::now(), Vec::new()));
        Part { window, file, cupti, began, progress, recording: None, is_behind: false, closed: None }
    }

    /// Begins to record, or reads what the GPU has finished. A host can be many steps ahead of its GPU.
    pub fn catch_up(&mut self, process: &Process) {
        background::tick_backends(process);
        let backlogs = Vec::from_iter(process.ranks().map(Rank::backlog));
        if backlogs != self.progress.1 {
            self.progress = (Instant::now(), backlogs);
        }
        // CUPTI would give us the kernels that are left of an earlier window as if they were of this one.
        let is_clear = self.has_no_backlog() || self.is_stuck();
        if let (None, None, true, Some(_no_capture)) = (&self.recording, &self.closed, is_clear, capture::exclude()) {
            self.recording = Some((Recording::start(self.cupti.clone()), calls_made(process)));
            select(process, Selection::every_call());
        }
        let is_behind = self.recording.as_ref().is_none_or(|(_, before)| !has_finished(process, before, 1));
        self.set_behind(is_behind);
    }

    pub fn has_no_backlog(&self) -> bool {
        self.progress.1.iter().all(Option::is_none)
    }

    fn is_stuck(&self) -> bool {
        self.progress.0.elapsed() > DRAINING + Duration::from_nanos(self.window.step_ns.saturating_mul(2))
    }

    fn set_behind(&mut self, is_behind: bool) {
        let sign = self.file.with_extension(trace::BEHIND);
        _ = match (std::mem::replace(&mut self.is_behind, is_behind), is_behind) {
            (false, true) => fs::write(sign, ""),
            (true, false) => fs::remove_file(sign),
            _ => Ok(()),
        };
    }

    /// Whether its leader should have closed it long ago, and so must be gone.
    pub fn is_overdue(&self) -> bool {
        self.began.elapsed() > 2 * leader::longest(&self.window)
    }

    pub fn close(&mut self, process: &Process) {
        self.closed.get_or_insert_with(|| calls_made(process));
    }

    /// Whether it is closed, and the GPU has got through its calls.
    pub fn has_drained(&self, process: &Process) -> bool {
        self.closed.as_ref().is_some_and(|calls| has_finished(process, calls, 0) || self.is_stuck())
    }

    /// See [`Recording::try_to_end`].
    pub fn try_to_end(&self) -> bool {
        self.recording.as_ref().is_none_or(|(recording, _)| recording.try_to_end())
    }

    /// Saves the trace. Its file also tells that the process's times of this window are written. No stream may be under
    /// capture meanwhile.
    pub fn finish(mut self, process: &Process) {
        self.set_behind(false);
        let (Some((recording, _)), file) = (self.recording, self.file) else { return };
        let trace = recording.finish();
        select(process, Selection::default());
        background::tick_backends(process);
        if let Err(error) = files::write_json(&file, &trace, store::largest_file()) {
            log::warn(format_args!("the trace {} could not be saved, and the job runs on: {error}", file.display()));
        }
    }
}

fn calls_made(process: &Process) -> Vec<u64> {
    process.ranks().map(|rank| rank.journal().logged_calls()).collect()
}

/// Whether each rank's GPU has got so many calls `past` its number among `calls`, or has nothing timed left to do.
fn has_finished(process: &Process, calls: &[u64], past: u64) -> bool {
    process.ranks().zip(calls).all(|(rank, number)| rank.backlog().is_none_or(|finished| finished >= number + past))
}

/// Changes what is selected, unless a policy of another mode has come meanwhile.
fn select(process: &Process, select: Selection) {
    if process.policy().mode.explains() {
        let policy = Policy { select, ..process.policy().clone() };
        policy::install(process, policy, &[], EarlyEnd::PolicyReplaced);
    }
}

/// Whether some process's GPU has yet to reach the work that was launched in `window`.
pub fn is_any_behind(window: &Window, folder: &Path) -> bool {
    let signs = files::with_extension(folder, trace::BEHIND).unwrap_or_default();
    signs.iter().filter_map(|sign| sign.file_name()?.to_str()).any(|name| name.starts_with(&window.stem()))
}
