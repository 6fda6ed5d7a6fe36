//! What a report says first: the causes that `explain` has found, or which rank `--time` has found slow.

use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::{CannotTell, CauseKind, RankPauses, Straggler, WaitingKernel, Watch};

use super::explain::causes::{self, some_ranks};
use super::names::Names;
use super::numbers::shortened;
use crate::base::output::time;

/// This many stragglers get a sentence each. The rest are only listed.
const STRAGGLERS_TOLD: usize = 2;
/// A cause gets a sentence if it has this share of the time, or if it blames some ranks.
const LEAST_TOLD_SHARE: f64 = 0.02;

pub const STAND_INS: &str = "This ran over CPU stand-ins for CUDA and NCCL. No GPU was used, and nothing was measured.";

/// The sentences with which a report begins. The most important comes first.
pub fn conclusions(report: &Report) -> Vec<String> {
    let times = &report.times;
    let mut all = times.watch.as_ref().map_or_else(|| late_ranks(report), |watch| cause_sentences(watch, report));
    let is_uneven = times
        .watch
        .iter()
        .flat_map(|watch| &watch.causes)
        .any(|cause| matches!(cause.kind, CauseKind::Pause { .. } | CauseKind::Imbalance { .. }));
    if let Some(why) = cannot_tell(report) {
        let which = if times.stragglers.is_empty() { "a" } else { "another" };
        all.push(format!("Whether {which} rank is slow cannot be told: {why}."));
    } else if times.stragglers.is_empty() && !times.timings.is_empty() && !is_uneven {
        all.push("No rank is steadily slower than the others.".into());
    }
    all
}

fn cause_sentences(watch: &Watch, report: &Report) -> Vec<String> {
    let told = watch.causes.iter().filter(|cause| {
        cause.share >= LEAST_TOLD_SHARE || matches!(cause.kind, CauseKind::Straggler | CauseKind::Pause { .. })
    });
    told.map(|cause| causes::sentence(cause, report)).collect()
}

/// The sentences on the stragglers and pauses that times alone show.
fn late_ranks(report: &Report) -> Vec<String> {
    let names = Names::of(&report.job);
    let times = &report.times;
    // The stragglers are sorted worst first. The first few get a sentence each, and the rest share one.
    let (told, listed) = times.stragglers.split_at(times.stragglers.len().min(STRAGGLERS_TOLD));
    let mut all = Vec::from_iter(told.iter().map(|straggler| straggler_sentence(straggler, names)));
    if !listed.is_empty() {
        all.push(format!("Also slow: {}.", some_ranks(&Vec::from_iter(listed.iter().map(|it| it.rank)), names)));
    }
    all.extend(times.pauses.split_first().map(|(longest, others)| pause_sentence(longest, others, names)));
    all
}

/// Why the report cannot tell whether some rank is a straggler, if it cannot.
pub fn cannot_tell(report: &Report) -> Option<String> {
    match (report.times.cannot_tell?, &report.times.waiting_kernel) {
        (CannotTell::UnknownKernelWaits, Some(kernel)) => Some(waits_in(kernel, Names::of(&report.job))),
        (why, _) => Some(reason(why).into()),
    }
}

fn waits_in(WaitingKernel { name, waiting, .. }: &WaitingKernel, names: Names) -> String {
    format!(
        "{} {} for others in the kernel {}, which is not known to communicate. It takes long only where it starts early, \
         and ends on the ranks together",
        some_ranks(waiting, names),
        if waiting.len() == 1 { "waits" } else { "wait" },
        shortened(name.short()),
    )
}

fn reason(why: CannotTell) -> &'static str {
    match why {
        CannotTell::NotAllCallsTimed => "not every call of every rank was timed",
        CannotTell::JournalMissing => "a rank's journal is missing",
        CannotTell::RankWithoutTimes => "a rank has no times",
        CannotTell::NoStep => "no step shows in the first rank's latest calls",
        CannotTell::GraphsTimedWhole => "CUDA graphs were timed whole",
        CannotTell::UnknownKernelWaits => "ranks wait in a kernel that is not known to communicate",
        CannotTell::MayWaitOutsideTheTrace => {
            "in steps that were not traced, ranks may have waited in a kernel that is not known to communicate"
        }
        CannotTell::PeersAssumed => "several ranks seem late for a kernel that does not tell whom it waits for",
        CannotTell::TooFewSteps => "too few steps were timed on all ranks",
        CannotTell::TooManyCallsUnmatched => "too many calls could not be matched with those of their peers",
        CannotTell::StepsDifferTooMuch => "the steps differ too much; more of them would tell",
    }
}

/// The sentence that names a straggler. Waiting that compute hides looks like a cost too, so that is an upper bound.
fn straggler_sentence(straggler: &Straggler, names: Names) -> String {
    format!(
        "Rank {} is a straggler, and costs up to {}{}: only a trace, as `rangeshim explain` takes, can tell why.",
        names.number(straggler.rank),
        time(straggler.cost_ns),
        if straggler.phase.is_some() { " a step" } else { " at a time" }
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
        _ => {
            format!("{own}; so did {}, for less.", some_ranks(&Vec::from_iter(others.iter().map(|it| it.rank)), names))
        }
    }
}
