//! What to do about a cause that `explain` has found: a line to read, or the command that profiles the right kernel on
//! the right rank.

use std::path::Path;

use rangeshim_analysis::job::RankId;
use rangeshim_analysis::times::{Cause, CauseKind};

use super::causes;
use crate::base::{output, secrets, shell};
use crate::rundir::{self, Manifest, RunResults};

pub struct NextStep {
    /// What `text` is for, if it is a command.
    pub purpose: Option<String>,
    pub text: String,
}

/// The next step for the largest cause, or for the hang if the job has hung.
pub fn first(results: &RunResults) -> Option<NextStep> {
    let watch = results.report.times.watch.as_ref()?;
    if results.report.has_hung {
        return Some(NextStep {
            purpose: Some("The job hung, and was ended. To see which rank held it up:".into()),
            text: format!("rangeshim status {}", shell::path(&results.path)),
        });
    }
    Some(for_cause(watch.causes.first()?, results))
}

pub fn for_cause(cause: &Cause, results: &RunResults) -> NextStep {
    let advice = |text: &str| NextStep { purpose: None, text: naming_the_run(text, &results.path) };
    // Until that kernel's waiting is known as such, every share is in doubt but that of a named straggler.
    if let Some(kernel) = &results.report.times.waiting_kernel
        && cause.kind != CauseKind::Straggler
    {
        let name = quoted_if_a_glob(&causes::kernel_glob(&kernel.name));
        return command("find the late rank", "explain", &format!("--comm-kernel {name}"), results);
    }
    let series = &results.report.times.step_series;
    match (&cause.kind, &cause.kernel, cause.lines.first()) {
        (CauseKind::Unknown(_), ..) if results.report.unseen_ranks().next().is_some() => {
            advice("Run the job again so that every rank leaves a journal. The warning about those ranks says how.")
        }
        (CauseKind::Unknown(why), ..) => advice(causes::unexplained(*why).1),
        (CauseKind::Transfer { .. }, ..) => {
            // A series may be exposed only because it waits for a late rank, and then its counters would say nothing.
            let transfer_ns =
                |at: &usize| series[*at].parts.exposed_ns.saturating_sub(series[*at].parts.exposed_wait_ns);
            match (0..series.len()).rev().max_by_key(transfer_ns).map(|at| &series[at]) {
                Some(costliest) => {
                    counters("the collective that costs most", &costliest.selector.to_string(), costliest.rank, results)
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

/// Returns `advice` with the path `run` in any `rangeshim report` that it suggests. Without a path, that command finds
/// only the latest run under the working directory.
fn naming_the_run(advice: &str, run: &Path) -> String {
    advice.replace("`rangeshim report", &format!("`{}", rundir::report_line(run)))
}

/// The command that collects the counters of `what`, which `selector` picks on `rank`.
fn counters(what: &str, selector: &str, rank: RankId, results: &RunResults) -> NextStep {
    let ranks = if rank.number == 0 { String::new() } else { format!(" --ranks {}", rank.number) };
    command(&format!("profile {what}"), "counters", &format!("--select {}{ranks}", quoted_if_a_glob(selector)), results)
}

fn quoted_if_a_glob(text: &str) -> String {
    if text.contains(['*', '?']) { shell::quote(text.as_bytes()) } else { text.into() }
}

/// The command that runs the job again under rangeshim's `subcommand` with these `arguments`, in order to do `what`.
fn command(what: &str, subcommand: &str, arguments: &str, results: &RunResults) -> NextStep {
    let job = Vec::from_iter(results.job_words().iter().map(|word| shell::quote(word))).join(" ");
    // A run directory that holds several jobs has only the first one's command line.
    let job = if job.is_empty() || results.report.holds_several_jobs() { "JOB" } else { &job };
    let masked = if job.contains(secrets::MASK) { ", with your secrets in the place of ***" } else { "" };
    let manifest = results.manifest.as_ref();
    let kept = manifest.map(|manifest| kept_flags(manifest, subcommand, &results.path)).unwrap_or_default();
    let place = manifest.map(where_to_run).unwrap_or_default();
    NextStep {
        purpose: Some(format!("To {what}{place}{masked}:")),
        text: format!("rangeshim {subcommand} {arguments}{kept} -- {job}"),
    }
}

/// The flags of the run in `run` without which `subcommand` would not work on the same job. Each has a space in front.
fn kept_flags(manifest: &Manifest, subcommand: &str, run: &Path) -> String {
    let mut flags = String::new();
    let mut add = |name: &str, value: &[u8]| flags += &format!(" {name} {}", shell::line(&[value]));
    if let Some(globs) = &manifest.comm_kernels {
        add("--comm-kernel", globs.as_bytes());
    }
    if let Some(cupti) = &manifest.cupti {
        add("--cupti", cupti.as_bytes());
    }
    if let Some(nodes) = manifest.nodes {
        add("--nodes", nodes.to_string().as_bytes());
    }
    // Several nodes or tasks need a new run directory that all of them see, so it goes beside the present one. Under
    // `srun` or `mpirun` they find one without `--out`, but only if the working directory is shared.
    let has_default_name = manifest.step.as_ref().is_some_and(|step| run.ends_with(step));
    if manifest.has_several_commands() && !has_default_name {
        let run = run.components().as_path().as_os_str().as_encoded_bytes();
        add("--out", &[run, b"-", subcommand.as_bytes()].concat());
    }
    flags
}

/// The words that say where to type the next command, if the job needs it more than once.
fn where_to_run(manifest: &Manifest) -> String {
    match manifest.nodes {
        _ if manifest.step.is_some() => ", put this behind the same srun or mpirun".into(),
        Some(nodes @ 2..) => format!(", run this on each of the {nodes} nodes, with that node's own job line after --"),
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Policy;

    use super::*;
    use crate::rundir::CommandName;

    #[test]
    fn a_suggested_report_names_its_run() {
        let advice = naming_the_run("`rangeshim report --format perfetto` shows it.", Path::new("/my run"));
        assert_eq!(advice, "`rangeshim report '/my run' --format perfetto` shows it.");
    }

    #[test]
    fn the_tasks_of_srun_get_a_new_out_only_if_they_had_one() {
        let mut manifest = Manifest::new(CommandName::Explain, &[], &Policy::default());
        manifest.step = Some("slurm-7.0".into());
        let flags = |run: &str| kept_flags(&manifest, "counters", Path::new(run));
        assert_eq!(flags("/home/rangeshim-runs/slurm-7.0"), "");
        assert_eq!(flags("/shared/run/"), " --out /shared/run-counters");
    }
}
