//! A run's results as data, and the problems that keep them from being all that was asked for.
//!
//! The CLI reads a run directory into [`RunRecords`], and [`Report::new`] makes the report of that.

mod journals;
mod owed;
mod problems;
mod profiles;
mod readings;
mod records;

use rangeshim_protocol::journal::{Flags, RangeState};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::request::RequestKind;
use rangeshim_protocol::trace;

use self::problems::Problems;
pub use self::problems::{Problem, ProblemKind, Severity, Shortfall};
pub use self::records::{Asked, NcuResult, NcuTurn, Owed, RankReading, RunRecords, StartedBy};
use crate::counters::{self, JudgedRange, MeasuredRange, NoGpuWork, NoResult, RangeNote, Summary};
use crate::job::{Job, Rank, UnseenRanks};
use crate::requests::LatestRequest;
use crate::times::{NoStep, TimesGap, TimesResult, Untraced};

pub struct Report {
    pub job: Job,
    /// The ranks that ncu has profiled. The job was launched separately for each of them, so they are not in `job`.
    pub profiled_ranks: Vec<Rank>,
    /// The profiled ranges, in the order of their ranks.
    pub ranges: Vec<JudgedRange>,
    pub summaries: Vec<Summary>,
    pub times: TimesResult,
    /// Whether ncu's metrics are of single kernels, from `--replay kernel`, rather than of ranges.
    pub is_kernel_replay: bool,
    /// Whether a rank or a `rangeshim` process may still add results to the run directory.
    pub is_under_way: bool,
    /// Whether a stall guard has ended the job.
    pub has_hung: bool,
    pub problems: Vec<Problem>,
}

impl Report {
    /// Builds the report. `times` are the timing results for the `latest` profiling request. They are `None` if the
    /// caller has not read the files of times, which can take minutes.
    pub fn new(records: RunRecords, latest: &LatestRequest, times: Option<TimesResult>) -> Report {
        let mut problems = Problems::default();
        records.unreadable.iter().for_each(|fault| problems.fail(ProblemKind::Unreadable(fault.clone())));
        owed::check_unseen_ranks(&records, &mut problems);

        let mut ranges = Vec::new();
        let mut profiled_ranks = Vec::new();
        // ncu profiles one rank at a time. Each `turn` holds the results for one rank, from all the launches of the job
        // that ncu needed for it.
        for turn in &records.turns {
            if let Some(profile) = profiles::of_turn(turn, records.marker(), &mut problems) {
                ranges.extend(profile.ranges);
                profiled_ranks.push(profile.rank);
            }
        }
        for (rank, owed) in owed::ranges_of_ranks(&records) {
            journals::check(rank, owed, &mut problems);
            ranges.extend(marked_ranges(&records.job, rank));
        }
        if times.as_ref().is_some_and(|times| !times.timings.is_empty()) {
            journals::check_peers_of_kernels(&records.job, &mut problems);
        }
        // Add the profiled ranges whose GPU counters the job collected in its own processes, without ncu.
        ranges.extend(readings::ranges(&records, latest));
        readings::check(&records, latest, &mut problems);
        ranges.sort_by_key(|range| range.rank);
        let ranges = Vec::from_iter(ranges.into_iter().map(counters::judge));

        let has_results = !ranges.is_empty() || records.has_times;
        // Report a problem if the run lacks ranks or results that the user's `rangeshim` command asked for.
        owed::check(&records, &profiled_ranks, has_results, &mut problems);
        // A job that runs on may yet launch a kernel that the user has named. But once the watch of `explain` is over,
        // that kernel comes too late for its answer.
        let window = times.as_ref().and_then(|times| times.window.as_ref());
        if !records.is_under_way() || window.is_some_and(|window| window.state == trace::State::Last) {
            owed::check_comm_kernels(&records, &mut problems);
        }
        if let Some(times) = &times {
            check_times(&records, latest, times, &mut problems);
        }
        Report {
            summaries: counters::summaries(&ranges),
            ranges,
            profiled_ranks,
            times: times.unwrap_or_default(),
            is_kernel_replay: records.turns.iter().any(|turn| turn.is_kernel_replay),
            is_under_way: records.is_under_way(),
            has_hung: records.has_hung,
            problems: problems.into(),
            job: records.job,
        }
    }

    /// The ranks that the report is of: those that ncu has profiled, and then the job's.
    pub fn ranks(&self) -> impl Iterator<Item = &Rank> + Clone {
        self.profiled_ranks.iter().chain(self.job.ranks())
    }

    /// Whether several `rangeshim` processes have put jobs that share no communicator in the one run directory.
    pub fn holds_several_jobs(&self) -> bool {
        self.problems.iter().any(|problem| matches!(problem.kind, ProblemKind::SeveralJobs(_)))
    }

    /// The ranks that have left no journal, although communicators show that they exist.
    pub fn unseen_ranks(&self) -> impl Iterator<Item = &UnseenRanks> {
        self.problems.iter().filter_map(|problem| match &problem.kind {
            ProblemKind::RanksUnseen { unseen, .. } => Some(unseen),
            _ => None,
        })
    }

    /// Whether the run is not the result that was asked for. This alone decides a report's exit code.
    pub fn has_failed(&self) -> bool {
        self.problems.iter().any(|problem| problem.severity == Severity::Error)
    }
}

/// The profiler ranges in the journal of `rank`, except the passes of in-job counter collection. Those are reported
/// from the saved counter values instead.
fn marked_ranges<'a>(job: &'a Job, rank: &'a Rank) -> impl Iterator<Item = MeasuredRange> {
    rank.journal.ranges.iter().filter(|recorded| !recorded.flags.has(Flags::PASS)).map(|recorded| {
        let mut range = MeasuredRange::of_rank(job, rank, recorded);
        if recorded.launches == 0 && recorded.state == RangeState::Closed {
            range.notes.push(RangeNote::NoResult(NoResult::NoGpuWork(NoGpuWork::of(recorded))));
        }
        range
    })
}

/// Adds a problem for each gap in the timing results `times`, and one if `explain` was asked for and has no whole
/// answer.
fn check_times(records: &RunRecords, latest: &LatestRequest, times: &TimesResult, problems: &mut Problems) {
    for gap in &times.gaps {
        let severity = if let TimesGap::WithoutJournal(_) = gap { Severity::Error } else { Severity::Warning };
        let gap = match gap {
            TimesGap::Untraced { ranks, why: Untraced::NotSaved } if records.job.is_running() => {
                TimesGap::Untraced { ranks: ranks.clone(), why: Untraced::NotSavedYet }
            }
            _ => gap.clone(),
        };
        problems.add(severity, ProblemKind::TimesGap(gap));
    }
    // Whether the command that made the run must fail if there is nothing to account for.
    let is_answer_owed = records.owed().step;
    let is_asked_for = is_answer_owed || latest.request.kind == Some(RequestKind::Explain) || times.window.is_some();
    let is_over = times.window.as_ref().is_some_and(|window| window.state == trace::State::Last);
    let is_under_way = records.job.is_running() && !is_over;
    // Only a window says that the watch has ended, so without the windows it is not known whether the job ended first.
    let has_lost_windows =
        times.window.is_none() && times.gaps.iter().any(|gap| matches!(gap, TimesGap::Untraced { .. }));
    match times.no_step {
        _ if !is_asked_for => {}
        Some(_) if is_under_way && !is_answer_owed => problems.warn(ProblemKind::NoAnswerYet),
        Some(why) => {
            let why = match (why, records.failed_with) {
                (NoStep::NoNccl, _) if records.has_unreadable_journals() => NoStep::JournalsMissing,
                (NoStep::EndedTooSoon | NoStep::NoKernelLaunched, _) if records.has_hung => NoStep::Hung,
                (NoStep::EndedTooSoon, Some(exit_code)) => NoStep::Crashed(exit_code),
                _ => why,
            };
            problems.add(if is_answer_owed { Severity::Error } else { Severity::Warning }, ProblemKind::NoStep(why));
        }
        None if is_under_way => problems.warn(ProblemKind::StillWatching),
        None if !is_over && records.has_hung => problems.warn(ProblemKind::WatchCutShortByHang),
        None if !is_over && !has_lost_windows && latest.request.kind.is_some() => {
            // A rank that leaves through `_exit`, as the workers of `multiprocessing` do, looks killed. So where a
            // command has started the job, only the exit code says that it has crashed.
            let killed = records.job.current_ranks().filter(|it| it.life == Life::Killed && records.command_count == 0);
            let killed = killed.map(|rank| rank.id).collect();
            problems.warn(ProblemKind::WatchCutShort { killed, exit_code: records.failed_with });
        }
        None => {}
    }
}
