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

pub const STAND_INS: &str =
    "This ran over CPU stand-ins for CUDA and NCCL. No GPU was used, so nothing was measured on one.";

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
        let which = if times.stragglers.is_empty() { "stragglers" } else { "more stragglers" };
        all.push(format!("Cannot check for {which}: {why}."));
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
        "{} {} for others in the kernel {}, which is not a known communication kernel. It runs long only on ranks that \
         start it early, and ends on all of them together",
        some_ranks(waiting, names),
        if waiting.len() == 1 { "waits" } else { "wait" },
        shortened(name.short()),
    )
}

fn reason(why: CannotTell) -> &'static str {
    match why {
        CannotTell::NotAllCallsTimed => "not every call of every rank was timed",
        CannotTell::JournalMissing => "a rank's journal (its log of NCCL calls) is missing",
        CannotTell::RankWithoutTimes => "a rank saved no timings",
        CannotTell::NoStep => "no repeating step was found in the first rank's latest calls",
        CannotTell::GraphsTimedWhole => "CUDA graphs were timed as a whole, and not call by call",
        CannotTell::UnknownKernelWaits => "ranks wait in a kernel that is not a known communication kernel",
        CannotTell::MayWaitOutsideTheTrace => {
            "in steps that were not traced, ranks may have waited in a kernel that is not a known communication kernel"
        }
        CannotTell::PeersAssumed => {
            "several ranks seem late for a kernel, but it is not known which ranks that kernel waits for"
        }
        CannotTell::TooFewSteps => "too few steps were timed on all ranks",
        CannotTell::TooManyCallsUnmatched => "too many calls could not be matched across ranks",
        CannotTell::StepsDifferTooMuch => "the steps vary too much; measure more of them",
    }
}

/// The sentence that names a straggler. Waiting that compute hides looks like a cost too, so that is an upper bound.
fn straggler_sentence(straggler: &Straggler, names: Names) -> String {
    format!(
        "Rank {} is a straggler, and costs up to {}{}. To find out why, run the job under `rangeshim explain`.",
        names.number(straggler.rank),
        time(straggler.cost_ns),
        if straggler.phase.is_some() { " per step" } else { " at a time" }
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
            format!(
                "{own}. There were shorter pauses on {}.",
                some_ranks(&Vec::from_iter(others.iter().map(|it| it.rank)), names)
            )
        }
    }
}
