//! Chooses what to profile when the user has given no `--select`. The job is run one extra time to learn its collectives.

use anyhow::{Context, Result, ensure};
use rangeshim_analysis::job::RankId;
use rangeshim_analysis::series::listing::ListedSeries;
use rangeshim_protocol::{Policy, Ranks, Selection};

use super::job::Job;
use super::peers::Peers;
use super::role::Role;
use super::survey::{self, Options, Survey};
use super::{Launch, Run};
use crate::base::output;
use crate::rundir;

/// Fails if nothing is selected and the job cannot be run an extra time to choose a selector. That is so in a dry run, and
/// when this process is itself one rank of `srun` or `mpirun`.
pub fn check_possible(launch: &Launch, policy: &Policy) -> Result<()> {
    let can_run_an_extra_time = !matches!(launch.role, Role::Rank { .. }) && !launch.is_dry_run();
    ensure!(
        !policy.select.is_empty() || can_run_an_extra_time,
        "nothing is selected, and choosing takes a launch of its own; `rangeshim list` in the same place shows selectors"
    );
    Ok(())
}

/// If `policy` selects nothing, runs the job once to choose a selector, and puts that in `policy`. This is for commands
/// whose nodes need to keep in step only for this choice.
pub fn fill_in(run: &Run, job: &Job, policy: &mut Policy) -> Result<()> {
    if policy.select.is_empty() {
        policy.select = Peers::with(run, 0, |peers| selection(run, peers, job, &policy.ranks))?;
    }
    Ok(())
}

/// Runs the job until its NCCL calls repeat, and selects the collective of `ranks` that moves most bytes in a training
/// step. The leading node chooses, and every node returns its choice.
pub fn selection(run: &Run, peers: &Peers, job: &Job, ranks: &Ranks) -> Result<Selection> {
    output::say("nothing is selected, so the job runs once first, until its collectives repeat");
    let options = Options { settle: None, limit: survey::LIMIT, stall_timeout: run.stall_timeout, kernels: false };
    let survey = survey::run(peers, job.clone(), &run.dir.path.join(rundir::SURVEY_FOLDER), &options)?;
    peers.supervisor.check()?;
    let own_choice = match survey {
        Some(survey) => Some(busiest_selector(&survey, ranks)?),
        None => None,
    };
    let selector = peers.agree(own_choice)?.context("no node has chosen a selector")?;
    Ok(selector.parse()?)
}

/// Returns the selector of the series of NCCL calls that moves most bytes between ranks, among the series in which one of
/// `ranks` takes part. Tells the user of the choice.
fn busiest_selector(survey: &Survey, ranks: &Ranks) -> Result<String> {
    let listing = survey.listing();
    survey.check_has_calls(&listing)?;
    let is_chosen = |id: &RankId| {
        survey.job.rank(*id).is_some_and(|rank| ranks.contains(id.number, rank.journal.identity.local_rank))
    };
    let moves_data = |series: &&ListedSeries| series.call.nranks > 1 && series.call.size != Some(0);
    // The listing begins with the series of the training step, in the order of their bytes.
    let row = listing.series.iter().filter(moves_data).find(|series| series.ranks.iter().any(is_chosen));
    let row = row.with_context(|| {
        format!("rank {ranks} moved no data to or from another rank; `rangeshim list` shows what each rank did")
    })?;
    survey.warn_of_gaps(&listing);
    let why = if row.per_step.is_some() { "moves most bytes in a step" } else { "is the largest" };
    output::say(format_args!("chose --select {}, which {why}", row.selector));
    Ok(row.selector.to_string())
}
