//! Follows ncu's output as it comes: passes the job's lines on, and turns ncu's own into progress.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::base::{output, secrets};

/// What ncu says on healthy runs too. It goes to the log alone.
const ROUTINE: [&str; 7] = [
    "==PROF== Connected to process",
    "==PROF== Disconnected from process",
    "==PROF== Trying to shutdown target application",
    "==PROF== Report:",
    "==PROF== Creating report from application replay data",
    "Running with unmodified GPU clocks",
    "Launching the workload is taking more time than expected",
];

/// What ncu's output has told so far.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub passes: u32,
    pub errors: Vec<String>,
    /// Metrics that this GPU does not give.
    pub refused: Vec<String>,
}

impl Findings {
    /// Reads a line, and says whether the user should see it.
    fn read(&mut self, line: &str) -> bool {
        if line.starts_with("==PROF== Profiling") {
            let pass = line.rsplit_once("replay pass ").and_then(|(_, pass)| pass.trim().parse().ok());
            // Kernel replay ends its line with the total, as in `100% - 8 passes`.
            let pass = pass.or_else(|| line.rsplit_once("% - ")?.1.split(' ').next()?.parse().ok());
            self.passes = self.passes.max(pass.unwrap_or(1));
            return false;
        }
        if let Some(error) = line.strip_prefix("==ERROR==").map(str::trim) {
            let names = error
                .split_once(" metrics: ")
                .or_else(|| error.split_once("Failed to find metric "))
                .map(|(_, names)| names);
            self.refused.extend(
                names
                    .into_iter()
                    .flat_map(|names| names.split(','))
                    .map(|name| name.trim().trim_end_matches('.').into()),
            );
            self.errors.push(error.into());
        }
        !(line.starts_with("==") && ROUTINE.iter().any(|routine| line.contains(routine)))
    }
}

pub struct Console {
    /// Whose passes these are, as in `rank 0`.
    subject: String,
    log: File,
    spinner: ProgressBar,
    findings: Findings,
    /// Whether lines go to the log alone.
    pub quiet: bool,
}

impl Console {
    pub fn new(subject: String, log: File) -> Console {
        let style = ProgressStyle::with_template("{spinner} rangeshim: {msg} ({elapsed})");
        let spinner = ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        spinner.enable_steady_tick(Duration::from_millis(200));
        let console = Console { subject, log, spinner, findings: Findings::default(), quiet: false };
        console.show("running the job up to its first range");
        console
    }

    fn show(&self, state: &str) {
        let message = format!("{}: {state}", self.subject);
        if self.spinner.is_hidden() { output::say(message) } else { self.spinner.set_message(message) }
    }

    /// Logs a line and shows what the user should see of it. Says whether it began a pass.
    pub fn line(&mut self, line: &[u8]) -> bool {
        _ = self.log.write_all(&secrets::mask_own(line));
        // ncu's line may follow one that the job has left unfinished.
        let starts_ncu = |at: &usize| {
            [&b"==PROF=="[..], b"==ERROR==", b"==WARNING=="].iter().any(|tag| line[*at..].starts_with(tag))
        };
        let (jobs, ncus) = line.split_at((0..line.len()).find(starts_ncu).unwrap_or(line.len()));
        let passes = self.findings.passes;
        let shown = if self.findings.read(&String::from_utf8_lossy(ncus)) { line } else { jobs };
        if !self.quiet {
            self.spinner.suspend(|| _ = io::stderr().write_all(shown));
        }
        if self.findings.passes != passes {
            self.show(&format!("pass {}", self.findings.passes));
        }
        self.findings.passes != passes
    }

    pub fn finish(self) -> Findings {
        self.spinner.finish_and_clear();
        self.findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(text: &str) -> (Findings, Vec<&str>) {
        let mut findings = Findings::default();
        let shown = text.lines().filter(|line| findings.read(line)).collect();
        (findings, shown)
    }

    #[test]
    fn a_healthy_run_shows_only_its_passes() {
        let (findings, shown) = follow(include_str!("../../../../tests/ncu-samples/console-eight-passes.txt"));
        assert_eq!(findings, Findings { passes: 8, ..Findings::default() });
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
