//! The sentence for each warning and error of a report.

use std::collections::HashSet;

use indicatif::HumanCount;
use rangeshim_analysis::counters::NoGpuWork;
use rangeshim_analysis::job::Membership;
use rangeshim_analysis::report::{Problem, ProblemKind, Report, Severity, Shortfall};
use rangeshim_analysis::times::{NoStep, TimesGap, Untraced};
use rangeshim_protocol::note::{Failure, FailureKind};
use rangeshim_protocol::reading::Reading;
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Ranks, journal, metrics, silence, times, trace};

use super::counters::ranges;
use super::names::Names;
use super::unseen;
use crate::nvidia::ncu_advice;

pub const NO_NCCL: &str = "no process of the job made an NCCL communicator. It may have ended before that, have one rank, \
                           or have been started in a way that drops LD_PRELOAD";

/// Each pass of counter collection needs the same call to come again. If a result is incomplete and its selector has
/// since matched this many other calls, the report suggests that the call occurs only at start-up.
const MATCHES_THAT_SUGGEST_START_UP: u64 = 8;

/// The sentences for the problems of `report` that have this `severity`.
pub fn sentences(report: &Report, severity: Severity) -> Vec<String> {
    sentences_for(report, |problem| problem.severity == severity)
}

/// The sentences for the problems of `report` that are `wanted`. A sentence that is equal for several ranks comes once.
pub fn sentences_for(report: &Report, wanted: impl Fn(&Problem) -> bool) -> Vec<String> {
    let names = Names::of(&report.job);
    let mut said = HashSet::new();
    let all = report.problems.iter().filter(|problem| wanted(problem)).map(|problem| sentence(&problem.kind, names));
    all.filter(|sentence| said.insert(sentence.clone())).collect()
}

/// The warning that `glob`, from `--comm-kernel`, has matched no kernel.
pub fn unmatched_comm_kernel(glob: &str) -> String {
    format!(
        "--comm-kernel `{}` matched no kernel that the job was seen to launch, so it had no effect. A glob must match a \
         whole name; `rangeshim list --kernels` shows the names",
        glob.escape_debug()
    )
}

/// The text of one warning or error.
fn sentence(kind: &ProblemKind, names: Names) -> String {
    match kind {
        ProblemKind::Unreadable(message) => message.clone(),
        ProblemKind::LibraryNote(note) => note.text.clone(),
        ProblemKind::StaleCopy(rank) => format!(
            "the journal of {} is a stale copy: the rank stopped before it copied its latest calls to the network \
             file system, so those are unknown",
            names.rank(*rank)
        ),
        // Some `--select` selectors got fewer profiled ranges on a rank than they ask for. `silence::explain` works out
        // why from that rank's journal of calls.
        ProblemKind::SelectorsFellShort(journal) => silence::explain(journal).concat(),
        ProblemKind::SelectorStillSkips { rank, selector, matches } => format!(
            "`{selector}` has matched {} on {} so far, and is still skipping; the job runs on",
            counted(*matches, "call", "calls"),
            names.rank(*rank)
        ),
        ProblemKind::RangesUndescribed { rank, made, described } => {
            format!("{} made {made} ranges, but its journal has room for only the first {described}", names.rank(*rank))
        }
        ProblemKind::CallsUntimed { rank, count } => format!(
            "{} of {} could not be timed. That happens if a call's kernel cannot be identified, if the GPU has not \
             finished it when the job ends, or if more than {} timings wait to be read. `--time` also skips sends and \
             receives under CUDA_DEVICE_MAX_CONNECTIONS=1, where timing one can hang the job",
            counted(*count, "call", "calls"),
            names.rank(*rank),
            HumanCount(times::MOST_PENDING as u64)
        ),
        ProblemKind::CallsUntallied { rank, count, of_all } => format!(
            "a journal's room for distinct calls ran out: {count} of {}'s {of_all} calls are only counted, \
             without their op or size",
            names.rank(*rank)
        ),
        ProblemKind::SitesLost(rank) => format!(
            "{} called NCCL from more lines than its journal has room for, so some calls have no source line",
            names.rank(*rank)
        ),
        ProblemKind::PeersInDoubt { kernel, membership: Membership::Unknown } => format!(
            "the launches of `{}` cannot be matched across ranks: no set of ranks launches it equally often. \
             So it is not known how long ranks wait in it",
            kernel.escape_debug()
        ),
        ProblemKind::PeersInDoubt { kernel, .. } => format!(
            "`{}` does not tell which ranks it waits for, so rangeshim assumes the largest group whose ranks all \
             launch it equally often. If it spans fewer ranks, its waiting time is overstated",
            kernel.escape_debug()
        ),
        ProblemKind::CommKernelUnmatched(glob) => unmatched_comm_kernel(glob),

        ProblemKind::NoNccl => NO_NCCL.into(),
        ProblemKind::NothingMeasured => {
            "this run had a selection, and measured nothing; `rangeshim list -- JOB` shows which calls the job makes, \
             with a selector for each"
                .into()
        }
        ProblemKind::NoAnswerYet => {
            "the latest policy has no answer yet; the job is still running, so ask again soon".into()
        }
        ProblemKind::StillWatching => {
            "the job is still being measured, so this answer is from what has been seen so far".into()
        }
        ProblemKind::WatchCutShortByHang => {
            "the job hung before the measurement was over, so this answer is from what was seen until then. \
             `rangeshim status` diagnoses the hang"
                .into()
        }
        ProblemKind::WatchCutShort { killed, exit_code } => {
            let how = match exit_code {
                Some(code) => format!("crashed, with exit code {code},"),
                None if !killed.is_empty() => {
                    format!("crashed, was killed or called _exit, on {},", names.ranks(killed.iter().copied()))
                }
                None => "ended".into(),
            };
            format!("the job {how} before the measurement was over, so this answer is from what was seen until then")
        }
        ProblemKind::NobodyChosen { asked, seen, source } => {
            format!("no process was rank {asked}: the ranks seen were {seen}, by {source}")
        }
        ProblemKind::PolicyChoseNobody { seen } => {
            format!("the latest policy has chosen none of the job's ranks, which are {seen}")
        }
        ProblemKind::ChosenRanksMissing(ranks) => format!("this run has nothing from the chosen ranks {ranks}"),
        ProblemKind::SeveralJobs(worlds) => format!(
            "several commands have put {} jobs here that share no communicator, as worlds {}. Each is judged by itself, and \
             the command line is only the first's; give each job an --out of its own",
            worlds.len(),
            Ranks::of(worlds.iter().map(|world| *world as u32))
        ),
        ProblemKind::RanksUnseen { unseen, started_by } => unseen::sentence(unseen, *started_by, names),

        ProblemKind::MetricsDropped(names) => metrics::dropped_message(names),
        ProblemKind::PassesWithoutResult(rank) => {
            format!("{} began to collect counters, but the run directory has no result of them", names.rank(*rank))
        }
        // A `reading` is one measurement of GPU counters, and this one lacks some of its passes. `--each` makes a table
        // with a row for each measurement, and `more_rows` counts its other incomplete rows.
        ProblemKind::ReadingIncomplete { reading, shortfall, more_rows } => match *more_rows as u64 {
            0 => incomplete_reading(reading, shortfall),
            more => {
                format!(
                    "{}. {} incomplete",
                    incomplete_reading(reading, shortfall),
                    counted(more, "more row is", "more rows are")
                )
            }
        },
        ProblemKind::TooFewResults { rank, selector, complete, asked } => {
            format!("`{selector}` has only {complete} of {asked} results on {}", names.rank(*rank))
        }

        // ncu profiles one rank at a time, launching the job anew for each. A rank's "turn" is the launches of the job
        // that profile that rank.
        ProblemKind::TurnStalled { ranks, timeout } => {
            format!(
                "the job stalled for {timeout} while ncu profiled rank {ranks}, and was ended; \
                 `rangeshim status RUN` shows where each rank was"
            )
        }
        ProblemKind::TurnUnfinished(ranks) => {
            format!("the profile of rank {ranks} is unfinished: it is still running, or was interrupted")
        }
        ProblemKind::NcuError(error) => ncu_advice::explain(error),
        ProblemKind::PassesDiffer { number, ranges } => {
            let [one, other] = ranges.each_ref().map(|range| work_in(range, *number));
            format!(
                "the passes did not choose the same work, so no metric is shown: one had {one}, and another had \
                 {other}. ncu starts the job again for each pass, and the selector must pick the same call each time; \
                 `rangeshim counters` needs only one start"
            )
        }
        ProblemKind::RangeWithoutResult { number, range, why, log } => {
            format!("the range `{}` {}. ncu's log is {}", range.label(*number), ranges::no_result(*why), log.display())
        }

        ProblemKind::TimesGap(gap) => gap_in_the_times(gap, names),
        ProblemKind::NoStep(why) => format!("no step was explained: {}", no_step(*why)),
    }
}

/// Describes the work in a profiler `range` of rank `number`: its label, its call's sequence number, and how many
/// kernels it launched.
fn work_in(range: &journal::Range, number: u32) -> String {
    let launches = counted(range.launches, "launch", "launches");
    format!("`{}` at sequence {} with {launches}", range.label(number), range.sequence)
}

/// The message for a result of GPU counters (`reading`) that lacks some of its passes, as "`LABEL` has 2 of its 5
/// passes: CAUSE. ADVICE". Each pass counts some of the metrics on another occurrence of the same call. `shortfall`
/// says why there are no more passes, and `passes_needed` is 0 if collection never began.
///
/// The advice is for the first of these that applies:
///
/// - The job ended before collection began, because another rank was using the GPU's counters.
/// - The selector has since matched many other calls in a row, so the measured call may occur only at start-up.
/// - The job ended too soon.
/// - The profiled range held no GPU work, for which the call's arguments suggest a reason.
fn incomplete_reading(reading: &Reading, shortfall: &Shortfall) -> String {
    let cause = match shortfall {
        Shortfall::PassedOver => "its calls were skipped, and a warning says why",
        Shortfall::Failed(failure) => &failure.text,
        Shortfall::UnderWay => "it is still under way",
        Shortfall::JobEnded => "the job ended",
    };
    let has_job_ended =
        matches!(shortfall, Shortfall::JobEnded | Shortfall::Failed(Failure { kind: FailureKind::JobEnded, .. }));
    let advice = if has_job_ended && reading.passes_needed == 0 && reading.took_turns {
        ". It was waiting for another rank on the same GPU".into()
    } else if reading.unlike >= MATCHES_THAT_SUGGEST_START_UP {
        format!(". {}", may_be_of_start_up(reading))
    } else if has_job_ended {
        ". Each pass takes another occurrence of the same call: run more steps, or ask for fewer metrics".into()
    } else if let Shortfall::Failed(Failure { kind: FailureKind::NoGpuWork, .. }) = shortfall {
        format!(": {}", ranges::no_gpu_work(NoGpuWork::of(&reading.range)))
    } else {
        String::new()
    };
    let progress = match reading.passes_needed {
        0 => "no counters".into(),
        needed => format!("{} of its {}", reading.passes.len(), counted(needed.into(), "pass", "passes")),
    };
    format!("`{}` has {progress}: {cause}{advice}", reading.range.label(reading.rank))
}

/// The advice for an incomplete counter result, `reading`, whose call has not come again although its selector has
/// matched many other calls since.
pub fn may_be_of_start_up(reading: &Reading) -> String {
    format!(
        "{} or more later matches were other calls, so this call may occur only during start-up; if so, avoid it with \
         skip= or size=",
        reading.unlike
    )
}

/// The warning for one `gap` in the run's timed calls or traced training steps, such as ranks that have no trace.
fn gap_in_the_times(gap: &TimesGap, names: Names) -> String {
    let list = |ranks: &[_]| names.list(ranks.iter().copied());
    match gap {
        TimesGap::WithoutJournal(ranks) => {
            format!("ranks {} have saved their timings, but no journal that can be read", list(ranks))
        }
        TimesGap::Untraced { ranks, why } => format!(
            "ranks {} have no trace, so only NCCL's calls were timed, as by `run --time`: {}",
            list(ranks),
            untraced(why)
        ),
        TimesGap::LeftOut(ranks) => {
            format!("ranks {} are left out: they timed no call in most of the measured time", list(ranks))
        }
        TimesGap::ApartFromTheLeader { ranks, leader } => format!(
            "no call of these steps links ranks {} to {}, by whose steps the time is divided. If their own steps \
             differ, the times shown for them are not of one step, and a straggler among them is missed",
            list(ranks),
            names.rank(*leader)
        ),
        TimesGap::OtherReplicas(ranks) => format!(
            "the answer leaves out ranks {}, since they serve requests of their own, at other times",
            list(ranks)
        ),
        TimesGap::Unsettled => {
            "the step had not yet repeated for long, so it may be a micro-batch or part of the start-up".into()
        }
        TimesGap::NoTracedStep => {
            "the trace holds no whole step, so a step's compute and communication times are not shown".into()
        }
        TimesGap::StepOfOneWorld(world) => {
            format!(
                "this run has several worlds (sets of ranks that each count from 0), and the step is \
                 that of world {world}"
            )
        }
    }
}

/// The words for `why` some ranks have no usable kernel trace.
fn untraced(why: &Untraced) -> String {
    match why {
        Untraced::Unavailable(reason) => reason.clone(),
        Untraced::NotSaved => "their files in traces/ have not been saved, or have been lost".into(),
        Untraced::NotSavedYet => "they have not finished tracing yet".into(),
        Untraced::RecordsDropped => format!(
            "records were dropped, by CUPTI or because a process keeps {} at most; ask for fewer --steps",
            HumanCount(trace::MOST_RECORDS as u64)
        ),
        Untraced::KernelsDoNotFitLaunches => {
            "the kernels that CUPTI recorded do not fit the launches that were seen".into()
        }
    }
}

/// The words for `why` `explain` has nothing to account for.
fn no_step(why: NoStep) -> String {
    String::from(match why {
        NoStep::Crashed(code) => return format!("the job crashed, with exit code {code}, before it could be measured"),
        NoStep::Hung => "the job hung before it could be measured. `rangeshim status` diagnoses the hang",
        NoStep::JournalsMissing => "journals are missing or damaged",
        NoStep::NoNccl => NO_NCCL,
        NoStep::NoKernelLaunched => {
            "no NCCL call launched a kernel. Either every communicator has one rank, or the run's folder times/ \
             has been lost"
        }
        NoStep::EndedTooSoon => {
            "the job ended, or stopped making NCCL calls, before all ranks had been measured for any time after its start-up. \
             Give it more steps, or a server some requests"
        }
    })
}
