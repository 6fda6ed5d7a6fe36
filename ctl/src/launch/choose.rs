//! Chooses what to profile when the user has given no `--select`. The job is run one extra time to learn its
//! collectives.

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

/// Fails if the user has selected nothing to profile, and the job cannot be run an extra time to choose a collective
/// for them. It cannot in a dry run, or when `srun` or `mpirun` has started one `rangeshim` process for each rank.
pub fn check_possible(launch: &Launch, policy: &Policy) -> Result<()> {
    let can_run_an_extra_time = !matches!(launch.role, Role::Rank { .. }) && !launch.is_dry_run();
    ensure!(
        !policy.select.is_empty() || can_run_an_extra_time,
        "nothing is selected, and choosing takes a launch of its own; `rangeshim list` in the same place shows selectors"
    );
    Ok(())
}

/// If `policy` selects no NCCL calls to profile, runs the job once to choose a selector, and puts that in `policy`.
/// This is for subcommands whose processes on different nodes need to synchronise only while they make this choice.
pub fn fill_in(run: &Run, job: &Job, policy: &mut Policy) -> Result<()> {
    if policy.select.is_empty() {
        // `Peers::with` waits for the job's other `rangeshim` processes. The 0 makes process 0 their leader, if `srun`
        // or `mpirun` has started one for each rank.
        policy.select = Peers::with(run, 0, |peers| selection(run, peers, job, &policy.ranks))?;
    }
    Ok(())
}

/// Runs the job until its NCCL calls repeat, and selects the collective on `ranks` that moves most bytes in a training
/// step. One node makes the choice, and every node returns that same selection.
pub fn selection(run: &Run, peers: &Peers, job: &Job, ranks: &Ranks) -> Result<Selection> {
    output::say("nothing is selected, so the job runs once first, until its collectives repeat");
    // These are the options of the trial run (the survey) that finds the job's repeating NCCL calls. `settle: None`
    // takes the default for how long those must go on repeating.
    let options = Options { settle: None, limit: survey::LIMIT, stall_timeout: run.stall_timeout, kernels: false };
    let survey = survey::run(peers, job.clone(), &run.dir.path.join(rundir::SURVEY_FOLDER), &options)?;
    // If a signal such as Ctrl-C has cut the run short, this fails, so that nothing is chosen from a part of the calls.
    peers.supervisor.check()?;
    let own_choice = match survey {
        Some(survey) => Some(busiest_selector(&survey, ranks)?),
        None => None,
    };
    // Only the leading node has chosen a selector, and `own_choice` is `None` on the others. `agree` waits for all
    // nodes, and gives each of them that selector.
    let selector = peers.agree(own_choice)?.context("no node has chosen a selector")?;
    Ok(selector.parse()?)
}

/// Picks what to profile from `survey`, a trial run that has recorded the job's NCCL calls. Returns the selector for
/// the series of like calls (same operation, type, communicator and size) that moves most bytes between ranks, among
/// those in which one of `ranks` takes part, and tells the user of the choice. Fails if there is no such series.
fn busiest_selector(survey: &Survey, ranks: &Ranks) -> Result<String> {
    let listing = survey.listing();
    survey.check_has_calls(&listing)?;
    // `ranks` may name ranks by their global number, or by their number on their node.
    let is_chosen = |id: &RankId| {
        survey.job.rank(*id).is_some_and(|rank| ranks.contains(id.number, rank.journal.identity.local_rank))
    };
    let moves_data = |series: &&ListedSeries| series.call.nranks > 1 && series.call.size != Some(0);
    // A series is a set of like NCCL calls. The listing has those of the training step first, in order of the bytes
    // that they move, so the first series that fits is the busiest.
    let row = listing.series.iter().filter(moves_data).find(|series| series.ranks.iter().any(is_chosen));
    let row = row.with_context(|| {
        format!("rank {ranks} moved no data to or from another rank; `rangeshim list` shows what each rank did")
    })?;
    survey.warn_of_gaps(&listing);
    // `per_step` is `None` if no repeating training step was found.
    let why = if row.per_step.is_some() { "moves most bytes in a step" } else { "is the largest" };
    output::say(format_args!("chose --select {}, which {why}", row.selector));
    Ok(row.selector.to_string())
}
