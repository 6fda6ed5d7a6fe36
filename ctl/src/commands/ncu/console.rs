//! Follows ncu's output as it comes: passes the job's lines on to the user, and turns ncu's own lines into a progress
//! display.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::base::{output, secrets};

/// Parts of the lines that ncu prints on healthy runs too. Such lines are logged, and not shown to the user.
const ROUTINE_MESSAGES: [&str; 7] = [
    "==PROF== Connected to process",
    "==PROF== Disconnected from process",
    "==PROF== Trying to shutdown target application",
    "==PROF== Report:",
    "==PROF== Creating report from application replay data",
    "Running with unmodified GPU clocks",
    "Launching the workload is taking more time than expected",
];

/// The tags with which ncu begins its own lines.
const NCU_TAGS: [&[u8]; 3] = [b"==PROF==", b"==ERROR==", b"==WARNING=="];

const SPINNER_TICK: Duration = Duration::from_millis(200);

/// What ncu's output has said so far about its replay passes and errors.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NcuFindings {
    /// The highest replay pass that ncu has reported. It is 0 until ncu reaches a profiler range.
    pub passes: u32,
    pub errors: Vec<String>,
    /// The metrics that ncu has said it cannot collect on this GPU.
    pub refused: Vec<String>,
}

impl NcuFindings {
    /// Notes the replay pass or the error that a `line` of ncu reports. Returns whether the user should see the line,
    /// which is so for all but ncu's progress lines and its `ROUTINE_MESSAGES`.
    fn read(&mut self, line: &str) -> bool {
        // ncu prints this progress line when it profiles a range or a kernel. If the line gives no number of a replay
        // pass, it is taken to be of the first pass.
        if line.starts_with("==PROF== Profiling") {
            self.passes = self.passes.max(pass_number(line).unwrap_or(1));
            return false;
        }
        if let Some(error) = line.strip_prefix("==ERROR==").map(str::trim) {
            self.refused.extend(refused_metrics(error));
            self.errors.push(error.into());
        }
        let is_routine = line.starts_with("==") && ROUTINE_MESSAGES.iter().any(|routine| line.contains(routine));
        !is_routine
    }
}

/// The pass that a progress line of ncu names. Under application replay the line ends as `replay pass 3`. Under kernel
/// replay it ends with the total, as `100% - 8 passes`.
fn pass_number(line: &str) -> Option<u32> {
    if let Some((_, pass)) = line.rsplit_once("replay pass ")
        && let Ok(pass) = pass.trim().parse()
    {
        return Some(pass);
    }
    let (_, total) = line.rsplit_once("% - ")?;
    total.split(' ').next()?.parse().ok()
}

/// The metrics that an error of ncu names as unavailable, as in `… metrics: a, b.` or `Failed to find metric a`.
fn refused_metrics(error: &str) -> Vec<String> {
    let parts = error.split_once(" metrics: ").or_else(|| error.split_once("Failed to find metric "));
    let Some((_, names)) = parts else { return Vec::new() };
    names.split(',').map(|name| name.trim().trim_end_matches('.').into()).collect()
}

/// Logs the output of ncu and of the job under it, and shows the user the job's lines, ncu's errors and a progress
/// spinner.
pub struct NcuConsole {
    /// The rank that is being profiled, as `rank 0`. Each progress message begins with it.
    subject: String,
    log: File,
    spinner: ProgressBar,
    findings: NcuFindings,
    /// While this is set, output is logged and not shown to the user.
    pub is_quiet: bool,
}

impl NcuConsole {
    /// Starts the progress spinner for the rank named `subject`. All output will be appended to `log`.
    pub fn new(subject: String, log: File) -> NcuConsole {
        let style = ProgressStyle::with_template("{spinner} rangeshim: {msg} ({elapsed})");
        let spinner = ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        spinner.enable_steady_tick(SPINNER_TICK);
        let console = NcuConsole { subject, log, spinner, findings: NcuFindings::default(), is_quiet: false };
        console.show_progress("running the job up to the first selected call");
        console
    }

    /// Shows `state` beside the spinner, or as a line of its own if there is no terminal for a spinner.
    fn show_progress(&self, state: &str) {
        let message = format!("{}: {state}", self.subject);
        if self.spinner.is_hidden() { output::say(message) } else { self.spinner.set_message(message) }
    }

    /// Logs a line of ncu or the job, and shows what the user should see of it. Returns whether the line tells of a new
    /// replay pass.
    pub fn take_line(&mut self, line: &[u8]) -> bool {
        // Any secret from our own command line, such as an access token, is masked in the log.
        _ = self.log.write_all(&secrets::mask_own(line));
        // ncu and the job share one output, and ncu's messages begin with a tag such as `==PROF==`. One may follow text
        // that the job has left without a newline, so the line is split at the first tag. With no tag, it is all the
        // job's.
        let has_tag_at = |at: &usize| NCU_TAGS.iter().any(|tag| line[*at..].starts_with(tag));
        let ncu_starts_at = (0..line.len()).find(has_tag_at).unwrap_or(line.len());
        let (from_job, from_ncu) = line.split_at(ncu_starts_at);

        // Note how many replay passes ncu has reported so far. If parsing this line of its output raises that number, a
        // new pass has begun.
        let passes_before = self.findings.passes;
        let shows_ncu_message = self.findings.read(&String::from_utf8_lossy(from_ncu));
        // A line may hold output of the job followed by a message of ncu. If that message is a routine one that we
        // hide, the job's part is still shown.
        let shown = if shows_ncu_message { line } else { from_job };
        if !self.is_quiet {
            self.spinner.suspend(|| _ = io::stderr().write_all(shown));
        }
        let has_begun_a_pass = self.findings.passes != passes_before;
        if has_begun_a_pass {
            self.show_progress(&format!("pass {}", self.findings.passes));
        }
        has_begun_a_pass
    }

    /// Removes the spinner, and returns what ncu's output has said.
    pub fn finish(self) -> NcuFindings {
        self.spinner.finish_and_clear();
        self.findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(text: &str) -> (NcuFindings, Vec<&str>) {
        let mut findings = NcuFindings::default();
        let shown = text.lines().filter(|line| findings.read(line)).collect();
        (findings, shown)
    }

    #[test]
    fn a_healthy_run_shows_only_its_passes() {
        let (findings, shown) = follow(include_str!("../../../../tests/ncu-samples/console-eight-passes.txt"));
        assert_eq!(findings, NcuFindings { passes: 8, ..NcuFindings::default() });
        assert_eq!(shown, [""; 0]);
    }

    #[test]
    fn kernel_replay_tells_its_passes_at_the_end() {
        assert_eq!(follow("==PROF== Profiling \"gemm\" - 0 (1/1): 0%....50%....100% - 9 passes").0.passes, 9);
    }

    #[test]
    fn refused_metrics_are_named() {
        let (findings, shown) = follow(include_str!("../../../../tests/ncu-samples/console-metric-unavailable.txt"));
        assert_eq!(findings.refused, ["nvltx__bytes.avg", "nvltx__bytes.max", "nvltx__bytes.min", "nvltx__bytes.sum"]);
        assert_eq!(findings.errors.len(), 3);
        assert!(shown[0].starts_with("==ERROR== Unable to access"));
    }
}
