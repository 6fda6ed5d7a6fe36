//! Chooses a selector for a command that was given none, by a launch of its own.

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

/// Refuses an empty selection where there can be no launch to choose one.
pub fn check_possible(launch: &Launch, policy: &Policy) -> Result<()> {
    ensure!(
        !(policy.select.is_empty() && (matches!(launch.role, Role::Rank { .. }) || launch.is_dry_run())),
        "nothing is selected, and choosing takes a launch of its own; `rangeshim list` in the same place shows selectors"
    );
    Ok(())
}

/// Fills in an empty selection, for a command that otherwise does not keep in step with its peers.
pub fn fill_in(run: &Run, job: &Job, policy: &mut Policy) -> Result<()> {
    if policy.select.is_empty() {
        policy.select = Peers::with(run, 0, |peers| selection(run, peers, job, &policy.ranks))?;
    }
    Ok(())
}

/// The collective of `ranks` that moves most bytes in a step.
pub fn selection(run: &Run, peers: &Peers, job: &Job, ranks: &Ranks) -> Result<Selection> {
    output::say("nothing is selected, so the job runs once first, until its collectives repeat");
    let options = Options { settle: None, limit: survey::LIMIT, stall_timeout: run.stall_timeout, kernels: false };
    let survey = survey::run(peers, job.clone(), &run.dir.path.join(rundir::SURVEY_FOLDER), &options)?;
    peers.supervisor.check()?;
    let own = match survey {
        Some(survey) => Some(busiest(&survey, ranks)?),
        None => None,
    };
    Ok(peers.agree(own)?.context("no node has chosen a selector")?.parse()?)
}

/// The selector of the series that moves most bytes between ranks, among those that one of `ranks` makes.
fn busiest(survey: &Survey, ranks: &Ranks) -> Result<String> {
    let listing = survey.listing();
    survey.check_has_calls(&listing)?;
    let is_chosen = |id: &RankId| {
        survey.job.rank(*id).is_some_and(|rank| ranks.contains(id.number, rank.journal.identity.local_rank))
    };
    let has_kernel = |series: &&ListedSeries| series.call.nranks > 1 && series.call.size != Some(0);
    let row = listing.series.iter().filter(has_kernel).find(|series| series.ranks.iter().any(is_chosen));
    let row = row.with_context(|| {
        format!("rank {ranks} moved no data to or from another rank; `rangeshim list` shows what each rank did")
    })?;
    survey.warn_of_gaps(&listing);
    let why = if row.per_step.is_some() { "moves most bytes in a step" } else { "is the largest" };
    output::say(format_args!("chose --select {}, which {why}", row.selector));
    Ok(row.selector.to_string())
}
