//! One process's part in one window, in which CUPTI records all its GPU work.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangeshim_cupti::ActivityApi;
use rangeshim_protocol::files;
use rangeshim_protocol::trace::Window;

use crate::backends::tracing::{TraceRecording, Untraced};
use crate::base::{log, switches};
use crate::files::{origin, peers, size_limit};
use crate::state::backend::Backlog;
use crate::state::process::Process;
use crate::state::rank::Rank;

/// After a period of tracing ends, we stop waiting for the GPU if it finishes no NCCL call for two training steps plus
/// this long. The wait needs a limit because a receive can stay posted for good.
const DRAINING: Duration = Duration::from_secs(1);

pub struct WindowPart {
    pub window: Window,
    file: PathBuf,
    began: Instant,
    /// How far each rank's GPU had got with its timed NCCL calls when last checked, as [`Rank::backlog`] gives it.
    backlogs: Vec<Option<Backlog>>,
    /// When `backlogs` last changed, which shows that a GPU had finished a call.
    progressed_at: Instant,
    recording: TraceRecording,
    /// The number of each rank's last call before tracing began, or `None` until it has begun.
    recording_after: Option<Vec<u64>>,
    /// Whether this process has asked the command not to count traced steps yet, because this process's GPU is still
    /// busy with work from before tracing began.
    is_behind: bool,
    /// The number of each rank's last NCCL call when the period of tracing ended, or `None` until then.
    closed: Option<Vec<u64>>,
}

impl WindowPart {
    /// Joins `window`. Tracing with CUPTI begins later, in [`WindowPart::catch_up`].
    pub fn new(process: &Process, window: Window, folder: &Path, cupti: Result<ActivityApi, Untraced>) -> WindowPart {
        log::debug(format_args!("window {} of explain is open", window.number));
        let origin = origin::now();
        let mut part = WindowPart {
            file: window.trace_in(folder, &origin.host, origin.pid),
            recording: TraceRecording::new(process, cupti, Duration::from_nanos(window.step_ns)),
            window,
            began: Instant::now(),
            backlogs: Vec::new(),
            progressed_at: Instant::now(),
            recording_after: None,
            is_behind: false,
            closed: None,
        };
        // This process's GPU may still be busy with work from before tracing began. This creates a marker file that
        // keeps the command from counting training steps as traced until the GPU has finished that work.
        part.set_behind(true);
        switches::set_window_is_open(true);
        part
    }

    /// Tries to begin tracing if that has yet to be done, and reads how far the GPU has got, since the host can be many
    /// training steps ahead of it. Once the GPU has reached traced work, the command is told that it need not wait for
    /// this process.
    pub fn catch_up(&mut self, process: &Process) {
        if self.recording_after.is_none() && self.closed.is_none() && self.recording.try_to_begin(process) {
            // Only NCCL calls from now on are in the trace, so each rank's present count of calls marks where it
            // begins.
            self.recording_after = Some(calls_made(process));
        }
        // Read the CUDA events of the timed NCCL calls, to learn which call each rank's GPU has finished last (its
        // `backlog`).
        process.tick_backends();
        let backlogs = Vec::from_iter(process.ranks().map(Rank::backlog));
        if backlogs != self.backlogs {
            self.backlogs = backlogs;
            self.progressed_at = Instant::now();
        }
        // Once each rank's GPU has finished the first NCCL call after its untraced ones, the command is told that it
        // need no longer wait for this process before it counts traced training steps.
        if self.recording_after.as_ref().is_some_and(|untraced_calls| has_finished(process, untraced_calls, 1)) {
            self.set_behind(false);
        }
    }

    /// Whether tracing has begun, or is sure never to begin.
    pub fn has_begun(&self) -> bool {
        self.recording_after.is_some()
    }

    pub fn has_no_backlog(&self) -> bool {
        self.backlogs.iter().all(Option::is_none)
    }

    fn is_stuck(&self) -> bool {
        self.progressed_at.elapsed() > DRAINING + Duration::from_nanos(self.window.step_ns.saturating_mul(2))
    }

    /// Creates or removes the file that asks the command not to count traced steps until this process's GPU has caught
    /// up.
    fn set_behind(&mut self, is_behind: bool) {
        if self.is_behind != is_behind {
            self.is_behind = is_behind;
            peers::set_behind(&self.file, is_behind);
        }
    }

    /// Whether the window should have been closed long ago, so that whoever opened it must be gone.
    pub fn is_overdue(&self) -> bool {
        self.began.elapsed() > 2 * self.window.longest()
    }

    pub fn close(&mut self, process: &Process) {
        self.closed.get_or_insert_with(|| calls_made(process));
    }

    /// Whether the period of tracing has ended, and the GPU either has finished the NCCL calls that were made in it or
    /// is stuck.
    pub fn has_drained(&self, process: &Process) -> bool {
        self.closed.as_ref().is_some_and(|calls| has_finished(process, calls, 0) || self.is_stuck())
    }

    /// Tries to detach CUPTI, which may hold the job's threads for a moment. Returns true once the trace can be saved.
    pub fn try_to_end(&mut self, process: &Process) -> bool {
        self.recording.try_to_end(process)
    }

    /// Saves the CUPTI trace. The trace is written last, so a reader that finds its file
    /// knows that the calls' times are written too.
    pub fn finish(mut self, process: &Process) {
        // Remove the marker file, if it is still there, that makes the command wait for this process's GPU to reach
        // traced work.
        self.set_behind(false);
        let file = self.file;
        let trace = self.recording.finish(process);
        switches::set_window_is_open(false);
        process.tick_backends();
        if let Err(error) = files::write_json(&file, &trace, size_limit::largest_file()) {
            log::warn(format_args!("the trace {} could not be saved, and the job runs on: {error}", file.display()));
        }
    }
}

fn calls_made(process: &Process) -> Vec<u64> {
    process.ranks().map(|rank| rank.journal().logged_calls()).collect()
}

/// Whether each rank's GPU has finished a given NCCL call. `calls` has a call number for each rank, and the call in
/// question comes `past` calls after that one. A GPU that has no timed work left counts as having finished.
fn has_finished(process: &Process, calls: &[u64], past: u64) -> bool {
    let has_reached = |rank: &Rank, call: u64| rank.backlog().is_none_or(|it| it.latest_traced_call >= call);
    process.ranks().zip(calls).all(|(rank, number)| has_reached(rank, number + past))
}
