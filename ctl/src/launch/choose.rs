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
        "nothing is selected, and choosing takes a launch of its own, which a dry run or a task of srun or mpirun \
         cannot make. Give --select; `rangeshim list` in place of this command shows selectors"
    );
    Ok(())
}

/// If `policy` selects no NCCL calls to profile, runs the job once to choose a selector, and puts that in `policy`.
/// This is for subcommands whose processes on different nodes need to synchronise only while they make this choice.
pub fn fill_in(run: &Run, job: &Job, policy: &mut Policy) -> Result<()> {
    if policy.select.is_empty() {
        // The user has given no `--select`, so all of the job's `rangeshim` processes run it once, together, to choose
        // a collective to profile. If `srun` or `mpirun` has started one for each rank, number 0 coordinates them.
        policy.select = Peers::with(run, 0, |peers| selection(run, peers, job, &policy.ranks))?;
    }
    Ok(())
}

/// Runs the job until its NCCL calls repeat, and selects the collective on `ranks` that moves most bytes in a training
/// step. One node makes the choice, and every node returns that same selection.
pub fn selection(run: &Run, peers: &Peers, job: &Job, ranks: &Ranks) -> Result<Selection> {
    output::say("nothing is selected, so the job runs once first, until its collectives repeat");
    // These are the options of a trial run of the job, which finds its repeating NCCL calls. `settle` is how long the
    // calls must go on repeating before that run is ended, and `None` means the default.
    let options = Options { settle: None, limit: survey::LIMIT, stall_timeout: run.stall_timeout, kernels: false };
    let survey = survey::run(peers, job.clone(), &run.dir.path.join(rundir::SURVEY_FOLDER), &options)?;
    // Fail if a signal such as Ctrl-C has cut the job's trial run short, so that we do not choose a collective to
    // profile from an incomplete list of its NCCL calls.
    peers.supervisor.check()?;
    let own_choice = match survey {
        Some(survey) => Some(busiest_selector(&survey, ranks)?),
        None => None,
    };
    // Only the job's leading node has chosen which collective to profile, and `own_choice` is `None` on the others.
    // `agree` waits for all nodes, and gives each of them that choice, as a `--select` selector.
    let selector = peers.agree(own_choice)?.context("no node has chosen a selector")?;
    Ok(selector.parse()?)
}

/// Picks what to profile from `survey`, a trial run that has recorded the job's NCCL calls. Returns the selector for
/// the series of like calls (same operation, type, communicator and size) that moves most bytes between ranks, among
/// those in which one of `ranks` takes part, and tells the user of the choice. Fails if there is no such series.
fn busiest_selector(survey: &Survey, ranks: &Ranks) -> Result<String> {
    let listing = survey.listing();
    survey.check_has_calls(&listing)?;
    // This tells whether a rank is one of those to profile. `--ranks` may name it by its global number, or by its
    // number within its node.
    let is_chosen = |id: &RankId| {
        survey.job.rank(*id).is_some_and(|rank| ranks.contains(id.number, rank.journal.identity.local_rank))
    };
    let moves_data = |series: &&ListedSeries| series.call.nranks > 1 && series.sizes.greatest != Some(0);
    // A series is a set of like NCCL calls. `listing` has those of the training step first, with the most bytes first.
    // So this finds the busiest series that moves data between ranks and involves a rank to profile.
    let row = listing.series.iter().filter(moves_data).find(|series| series.ranks.iter().any(is_chosen));
    let row = row.with_context(|| {
        format!("rank {ranks} moved no data to or from another rank; `rangeshim list` shows what each rank did")
    })?;
    survey.warn_of_gaps(&listing);
    // Tell the user why this collective was chosen for profiling. Calls that are in no training step were ranked by
    // the bytes of one call.
    let is_in_a_step = row.per_step.is_some_and(|calls| calls > 0);
    let why = if is_in_a_step { "moves most bytes in a step" } else { "is the largest" };
    output::say(format_args!("chose --select {}, which {why}", row.selector));
    Ok(row.selector.to_string())
}
