//! What a report says first and last: which rank is slow, what communication costs, and what to run next.

use rangeshim_analysis::job::RankId;
use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::{CannotTell, ExplainedStep, RankPauses, SlowCause, Straggler};
use rangeshim_protocol::spelling::counted;

use super::names::Names;
use super::numbers::percent;
use crate::base::output::time;
use crate::base::shell;
use crate::rundir::RunResults;

/// This many stragglers get a sentence each. The rest are only listed.
const STRAGGLERS_TOLD: usize = 2;
/// A sentence lists at most this many ranks. If there are more, it only says how many.
const MOST_LISTED: usize = 8;

pub const STAND_INS: &str = "This ran over CPU stand-ins for CUDA and NCCL. No GPU was used, and nothing was measured.";

/// The sentences with which a report begins. The most important comes first.
pub fn conclusions(report: &Report) -> Vec<String> {
    let names = Names::of(&report.job);
    let times = &report.times;
    // The stragglers are sorted worst first. The first few get a sentence each, and the rest share one.
    let (told, listed) = times.stragglers.split_at(times.stragglers.len().min(STRAGGLERS_TOLD));
    let mut all =
        Vec::from_iter(told.iter().map(|straggler| straggler_sentence(straggler, times.step.as_ref(), names)));
    if !listed.is_empty() {
        all.push(format!("Nearly as slow: {}.", some_ranks(listed.iter().map(|it| it.rank), names)));
    }
    all.extend(times.step.as_ref().map(step_sentence));
    if let Some(why) = times.cannot_tell {
        all.push(format!("Whether a rank is slow cannot be told: {}.", cannot_tell(why)));
    } else if times.stragglers.is_empty() && !times.timings.is_empty() {
        all.push("No rank is steadily slower than the others.".into());
    }
    // Unlike a straggler, a rank with pauses has held the others up in some steps only. The longest pause is first.
    all.extend(times.pauses.split_first().map(|(longest, others)| pause_sentence(longest, others, names)));
    all
}

/// The words for `why` the report cannot tell whether some rank is a straggler.
pub fn cannot_tell(why: CannotTell) -> &'static str {
    match why {
        CannotTell::NotAllCallsTimed => "not every call of every rank was timed",
        CannotTell::JournalMissing => "a rank's journal is missing",
        CannotTell::RankWithoutTimes => "a rank has no times",
        CannotTell::NoStepInTheLeadersCalls => "no step shows in the first rank's latest calls",
        CannotTell::GraphsTimedWhole => "CUDA graphs were timed whole",
        CannotTell::TooFewSteps => "too few steps were timed on all ranks",
        CannotTell::TooManyCallsUnmatched => "too many calls could not be matched with those of their peers",
        CannotTell::StepsDifferTooMuch => "the steps differ too much; more of them would tell",
    }
}

/// The sentence that names a straggler, what it costs each training step, and why it is slow.
fn straggler_sentence(straggler: &Straggler, step: Option<&ExplainedStep>, names: Names) -> String {
    let why = match straggler.cause {
        SlowCause::Host => "its host is late, and leaves its GPU idle",
        SlowCause::SlowKernels => "the same kernels take longer on it",
        SlowCause::MoreWork => "it has more work on its GPU",
        SlowCause::Unknown if step.is_some() => "no one cause stands out",
        SlowCause::Unknown => "only a trace, as `rangeshim explain` takes, can tell why",
    };
    // The training step's duration is known only if `rangeshim explain` has traced the job's kernels. Without a trace,
    // the time that a straggler adds to each step is given as an upper bound.
    let cost = match step {
        Some(step) => format!("{} of the {} step", time(straggler.cost_ns), time(step.time_ns)),
        None => format!("up to {} a step", time(straggler.cost_ns)),
    };
    format!("Rank {} is a straggler, and costs {cost}: {why}.", names.number(straggler.rank))
}

/// The sentence on how much of the training step goes to communication that compute does not hide.
fn step_sentence(step: &ExplainedStep) -> String {
    let mean = step.mean();
    // `unsplit_ns` is the communication not hidden by compute (exposed) of which we do not know how much was waiting
    // for peers. If that is over a twentieth of all exposed time, the waiting is given as a lower bound.
    let at_least = if mean.unsplit_ns > mean.exposed_ns / 20 { "at least " } else { "" };
    format!(
        "Communication costs {} of the {} step: {} is exposed, {at_least}{} of it waiting for peers; {} is hidden.",
        percent(mean.exposed_ns, step.time_ns),
        time(step.time_ns),
        time(mean.exposed_ns),
        time(mean.exposed_wait_ns),
        time(mean.hidden_ns)
    )
}

/// The sentence on the rank that held the job up with the `longest` pause, which also names the `others` that paused.
fn pause_sentence(longest: &RankPauses, others: &[RankPauses], names: Names) -> String {
    let rank = names.number(longest.rank);
    let own = match longest.times {
        1 => format!("Rank {rank} paused once, for {}", time(longest.longest_ns)),
        times => format!("Rank {rank} paused {times} times, for up to {}", time(longest.longest_ns)),
    };
    match others {
        [] => format!("{own}."),
        _ => format!("{own}; so did {}, for less.", some_ranks(others.iter().map(|it| it.rank), names)),
    }
}

fn some_ranks(ranks: impl ExactSizeIterator<Item = RankId>, names: Names) -> String {
    if ranks.len() > MOST_LISTED { counted(ranks.len() as u64, "rank", "ranks") } else { names.ranks(ranks) }
}

/// After `explain`, the shell command that profiles the NCCL call with the most time that compute does not hide.
pub fn next_command(results: &RunResults) -> Option<String> {
    let series = results.report.times.step_series.first()?;
    let job = Vec::from_iter(results.job_words().iter().map(|word| shell::quote(word))).join(" ");
    // The suggested command ends in the job's command line, or in the placeholder `JOB` if that is not known. A run
    // directory that holds several jobs has only the first one's.
    let job = if job.is_empty() || results.report.holds_several_jobs() { "JOB" } else { &job };
    // The suggested command profiles rank 0 by default. It needs `--ranks` only if its selector was worked out from
    // another rank's calls.
    let ranks = if series.rank.number == 0 { String::new() } else { format!(" --ranks {}", series.rank.number) };
    Some(format!("rangeshim counters --select {}{ranks} -- {job}", series.selector))
}
