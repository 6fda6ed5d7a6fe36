//! The top level of a report's JSON.

use rangeshim_analysis::job::Rank;
use rangeshim_analysis::report::Severity;
use rangeshim_analysis::times::{RankPauses, SlowCause, Straggler};
use serde::Serialize;

use super::causes::{CauseJson, IdleJson, PhaseJson};
use super::ranges::{RangeJson, SummaryJson};
use super::step::StepJson;
use super::timings::TimingJson;
use super::unseen::UnseenRanksJson;
use crate::rundir::RunResults;
use crate::views::words::{Names, conclusions, next_steps, problems};

#[derive(Serialize)]
pub struct ReportJson<'a> {
    run: String,
    command: Option<&'static str>,
    job: Vec<String>,
    stand_ins: bool,
    kernel_replay: bool,
    ranges: Vec<RangeJson<'a>>,
    summaries: Vec<SummaryJson<'a>>,
    timings: Vec<TimingJson<'a>>,
    watched_ns: Option<u64>,
    causes: Vec<CauseJson<'a>>,
    phases: Vec<PhaseJson<'a>>,
    idle: Option<IdleJson<'a>>,
    step: Option<StepJson<'a>>,
    stragglers: Vec<StragglerJson>,
    stragglers_unknown: Option<String>,
    waiting_kernel: Option<&'a str>,
    pauses: Vec<PausesJson>,
    next: Option<String>,
    nsys_reports: Vec<String>,
    ranks: Vec<RankJson<'a>>,
    unseen_ranks: Vec<UnseenRanksJson>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

#[derive(Serialize)]
struct StragglerJson {
    rank: u32,
    world: Option<usize>,
    cause: &'static str,
    cost_ns: u64,
}

#[derive(Serialize)]
struct PausesJson {
    rank: u32,
    world: Option<usize>,
    times: usize,
    longest_ns: u64,
}

#[derive(Serialize)]
struct RankJson<'a> {
    rank: u32,
    world: Option<usize>,
    local_rank: u32,
    rank_source: &'a str,
    host: &'a str,
    pid: u32,
    chosen: bool,
    calls: u64,
    ranges: u64,
}

impl ReportJson<'_> {
    /// The JSON of a run's whole report. `ranges` are the profiled ranges, `timings` the timed NCCL calls, `step` the
    /// breakdown of the training step, and `next` what to do about the largest of the `causes`.
    pub fn of(results: &RunResults) -> ReportJson<'_> {
        let report = &results.report;
        let times = &report.times;
        let names = Names::of(&report.job);
        let mut ranks = Vec::from_iter(report.ranks());
        ranks.sort_by_key(|rank| rank.id.number);
        ReportJson {
            run: results.path.display().to_string(),
            command: results.manifest.as_ref().map(|manifest| manifest.command.as_str()),
            job: results.job_words().iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect(),
            stand_ins: results.ran_over_stand_ins(),
            kernel_replay: report.is_kernel_replay,
            ranges: report.ranges.iter().map(|range| RangeJson::of(range, names)).collect(),
            summaries: report.summaries.iter().map(|summary| SummaryJson::of(summary, &report.ranges)).collect(),
            timings: times.timings.iter().map(|timing| TimingJson::of(timing, names)).collect(),
            watched_ns: times.watch.as_ref().map(|watch| watch.watched_ns),
            causes: times.watch.iter().flat_map(|watch| &watch.causes).map(|it| CauseJson::of(it, results)).collect(),
            phases: times.watch.iter().flat_map(|watch| &watch.phases).map(PhaseJson::of).collect(),
            idle: times.watch.as_ref().and_then(IdleJson::of),
            step: StepJson::of(times, names),
            stragglers: times.stragglers.iter().map(|it| straggler(it, names)).collect(),
            // If the timings cannot show whether any rank is a straggler, this key says why, and is otherwise null.
            stragglers_unknown: conclusions::cannot_tell(report),
            waiting_kernel: times.waiting_kernel.as_ref().map(|kernel| kernel.name.demangled.as_str()),
            pauses: times.pauses.iter().map(|it| pauses(it, names)).collect(),
            next: next_steps::first(results).map(|next| next.text),
            nsys_reports: results.nsys_reports.iter().map(|path| path.display().to_string()).collect(),
            ranks: ranks.into_iter().map(|it| rank(it, names)).collect(),
            unseen_ranks: report.unseen_ranks().map(|it| UnseenRanksJson::of(it, names)).collect(),
            warnings: problems::sentences(report, Severity::Warning),
            errors: problems::sentences(report, Severity::Error),
        }
    }
}

/// The JSON of a rank that steadily slows the job: why it is slow, and what it costs each training step.
fn straggler(&Straggler { rank, cause, cost_ns, .. }: &Straggler, names: Names) -> StragglerJson {
    let cause = match cause {
        SlowCause::Host => "host",
        SlowCause::SlowKernels => "slow_kernels",
        SlowCause::MoreWork => "more_work",
        SlowCause::Unknown => "unknown",
    };
    StragglerJson { rank: rank.number, world: names.world(rank), cause, cost_ns }
}

fn pauses(&RankPauses { rank, times, longest_ns }: &RankPauses, names: Names) -> PausesJson {
    PausesJson { rank: rank.number, world: names.world(rank), times, longest_ns }
}

/// The JSON of one rank's process. `rank_source` says where its rank number came from, `chosen` whether it was picked
/// for profiling, and `world` which separately numbered set of ranks it is in, if the job has several.
fn rank(rank: &Rank, names: Names) -> RankJson<'_> {
    let journal = &rank.journal;
    RankJson {
        rank: rank.id.number,
        world: names.world(rank.id),
        local_rank: journal.identity.local_rank,
        rank_source: &journal.identity.source,
        host: &journal.origin.host,
        pid: journal.origin.pid,
        chosen: journal.chosen,
        calls: rank.calls(),
        ranges: journal.ranges_made,
    }
}
