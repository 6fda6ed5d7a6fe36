//! `rangeshim list`: prints the job's collectives, each with a selector to paste after `--select`.

use std::process::ExitCode;

use anyhow::Result;
use rangeshim_analysis::job::UnseenRanks;
use rangeshim_protocol::{CommKernels, Policy, silence};

use crate::base::output;
use crate::cli::{self, Format};
use crate::launch::peers::Peers;
use crate::launch::supervise::Supervisor;
use crate::launch::survey::{self, Options, Survey};
use crate::launch::{Launch, Scope};
use crate::rundir::{CommandName, Manifest};
use crate::views::json::ListingJson;
use crate::views::words::{Names, problems, unseen};
use crate::views::{csv, text};

/// Runs `rangeshim list`: runs the job until its NCCL calls repeat (a *survey*), and prints those calls.
pub fn command(arguments: &cli::List) -> Result<ExitCode> {
    let start = &arguments.start;
    let manifest = Manifest::new(CommandName::List, &start.job, &Policy::default());
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    let options = Options {
        settle: arguments.settle,
        limit: arguments.limit.unwrap_or(survey::LIMIT),
        stall_timeout: start.stall_timeout,
        kernels: arguments.kernels,
    };
    if launch.is_dry_run() {
        return launch.dry_run(|run_path| [survey::prepare(launch.job.clone(), run_path, &options)]);
    }
    let comm_kernels = launch.manifest.comm_kernels();
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    let leading_task = 0;
    Peers::with(&run, leading_task, |peers| {
        // Run the job to see which NCCL calls it makes. Of the job's `rangeshim` processes, only the leading one gets
        // the result, and prints it. The others just run their ranks, and get `None`.
        let exit_code = match survey::run(peers, launch.job, &run.dir.path, &options)? {
            Some(survey) => {
                warn_of_unmatched(&comm_kernels, &survey);
                let unseen = survey.job.unseen_ranks();
                unseen::sentences(&unseen, Names::of(&survey.job), Some(&launch.manifest))
                    .iter()
                    .for_each(output::warn);
                print_listing(&survey, &unseen, arguments)?
            }
            None => ExitCode::SUCCESS,
        };
        // Barrier: none of the job's `rangeshim` processes exits before the listing is printed, because srun or mpirun
        // may end them all as soon as one has ended.
        peers.barrier()?;
        Ok(exit_code)
    })
}

/// Warns of each glob of `--comm-kernel` that has matched no kernel, unless a rank's journal is only a stale copy.
fn warn_of_unmatched(comm_kernels: &CommKernels, survey: &Survey) {
    let ranks = survey.job.ranks();
    if !ranks.iter().any(|rank| rank.has_only_a_stale_copy()) {
        for glob in silence::unmatched_globs(comm_kernels, ranks.iter().map(|rank| &rank.journal)) {
            output::warn(problems::unmatched_comm_kernel(&glob));
        }
    }
}

/// Prints the NCCL calls that `survey` has seen, and with `--kernels` the job's kernels. Fails if there is nothing to
/// list. The exit code is a failure if the job has failed or stalled.
fn print_listing(survey: &Survey, unseen: &[UnseenRanks], arguments: &cli::List) -> Result<ExitCode> {
    let listing = if arguments.kernels { survey.listing().with_kernels(&survey.job) } else { survey.listing() };
    let names = Names::of(&survey.job);
    // After a signal such as Ctrl-C, the NCCL calls seen so far are still listed. If there are none, the command ends
    // as interrupted.
    if let Some(signal) = survey.outcome.interrupted
        && listing.series.is_empty()
    {
        return Err(signal.into());
    }
    let has_kernels = listing.kernels.as_ref().is_some_and(|kernels| !kernels.is_empty());
    if !has_kernels {
        survey.check_has_calls(&listing)?;
    }
    match arguments.format {
        Format::Table => output::result(text::listing(&listing, names))?,
        Format::Json => output::json(&ListingJson::of(&listing, unseen, names))?,
        Format::Csv => output::csv(csv::listing(&listing, names))?,
    }
    survey.warn_of_gaps(&listing);
    Ok(if survey.outcome.has_stalled() || survey.job_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
