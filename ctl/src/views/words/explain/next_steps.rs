//! What to do about a cause that `explain` has found: a line to read, or the command that profiles the right kernel on
//! the right rank.

use rangeshim_analysis::job::RankId;
use rangeshim_analysis::times::{Cause, CauseKind};

use super::causes;
use crate::base::{output, secrets, shell};
use crate::rundir::RunResults;

pub struct NextStep {
    /// What `text` is for, if it is a command.
    pub purpose: Option<String>,
    pub text: String,
}

/// The next step for the largest cause.
pub fn first(results: &RunResults) -> Option<NextStep> {
    Some(for_cause(results.report.times.watch.as_ref()?.causes.first()?, results))
}

pub fn for_cause(cause: &Cause, results: &RunResults) -> NextStep {
    let advice = |text: &str| NextStep { purpose: None, text: text.into() };
    // Until that kernel's waiting is known as such, every share is in doubt but that of a named straggler.
    if let Some(kernel) = &results.report.times.waiting_kernel
        && cause.kind != CauseKind::Straggler
    {
        let name = quoted_if_a_glob(&causes::kernel_glob(&kernel.name));
        return command("find the late rank", &format!("explain --comm-kernel {name}"), results);
    }
    let series = &results.report.times.step_series;
    match (&cause.kind, &cause.kernel, cause.lines.first()) {
        (CauseKind::Unknown(why), ..) => advice(causes::unexplained(*why).1),
        (CauseKind::Transfer { .. }, ..) => {
            // A series may be exposed only because it waits for a late rank, and then its counters would say nothing.
            let transfer_ns =
                |at: &usize| series[*at].parts.exposed_ns.saturating_sub(series[*at].parts.exposed_wait_ns);
            match (0..series.len()).rev().max_by_key(transfer_ns).map(|at| &series[at]) {
                Some(costliest) => {
                    counters("the series that costs most", &costliest.selector.to_string(), costliest.rank, results)
                }
                None => advice("`rangeshim list` shows the job's calls, and how to select each."),
            }
        }
        (kind, Some((kernel, rank)), _) => {
            let what = if *kind == CauseKind::Compute { "the kernel that costs most" } else { "that kernel" };
            counters(what, &causes::kernel_selector(kernel), *rank, results)
        }
        (_, None, Some(blamed)) => {
            let site = &blamed.line.site;
            let place = site.line.map_or(format!("what comes before the launch in {}", site.function), |line| {
                format!("{}:{line}", site.file)
            });
            advice(&output::plain(&format!("Read {place}").replace('\n', " ")))
        }
        (CauseKind::Compute, None, None) => advice("A trace of a whole step would name the kernels."),
        (_, None, None) => advice("`rangeshim report --format perfetto` shows what each rank did."),
    }
}

/// The command that collects the counters of `what`, which `selector` picks on `rank`.
fn counters(what: &str, selector: &str, rank: RankId, results: &RunResults) -> NextStep {
    let ranks = if rank.number == 0 { String::new() } else { format!(" --ranks {}", rank.number) };
    command(&format!("profile {what}"), &format!("counters --select {}{ranks}", quoted_if_a_glob(selector)), results)
}

fn quoted_if_a_glob(text: &str) -> String {
    if text.contains(['*', '?']) { shell::quote(text.as_bytes()) } else { text.into() }
}

/// The command that runs the job again under rangeshim with these `arguments`, in order to do `what`.
fn command(what: &str, arguments: &str, results: &RunResults) -> NextStep {
    let job = Vec::from_iter(results.job_words().iter().map(|word| shell::quote(word))).join(" ");
    // A run directory that holds several jobs has only the first one's command line.
    let job = if job.is_empty() || results.report.holds_several_jobs() { "JOB" } else { &job };
    let masked = if job.contains(secrets::MASK) { ", with your secrets in the place of ***" } else { "" };
    NextStep { purpose: Some(format!("To {what}{masked}:")), text: format!("rangeshim {arguments} -- {job}") }
}
