//! What the text, the page and CSV have in common when they show timings and a step.

use rangeshim_analysis::job::{Job, RankId};
use rangeshim_analysis::times::{ExplainedStep, Overlap, Parts, RankParts, StepSeries, Straggler, TimesResult, Timing};

use super::calls;
use super::names::Names;
use crate::base::output::{significant, time};

pub const TIMINGS_FOOTNOTE: &str = "Times are medians of GPU time, and waits are means, without each row's first use.\nTransfer is the time \
of the rank that came last. Bandwidths are GB/s as in nccl-tests, over the time on their line.";

/// The names of the parts in CSV, in the order of [`part_times`].
const PART_NAMES: [&str; 6] = ["compute", "exposed", "exposed_wait", "copies", "idle", "hidden"];

/// The times of `parts`, in the order of the tables' columns.
pub fn part_times(parts: &Parts) -> [u64; 6] {
    [parts.compute_ns, parts.exposed_ns, parts.exposed_wait_ns, parts.copies_ns, parts.idle_ns, parts.hidden_ns]
}

/// What a reader of a step must know if some of the current ranks of `job` share a GPU.
pub fn sharing_note(job: &Job) -> Option<&'static str> {
    let sharing = job.current_ranks().filter(|rank| rank.gpu.is_shared);
    Some(match sharing.map(|rank| rank.gpu.other_processes).max()? {
        0 => "Ranks shared one GPU, so their kernels slow each other, and the times say nothing of the links.",
        _ => "Ranks took turns on one GPU, so each time includes others' turns, and none says anything of the links.",
    })
}

/// The ranks that have timed a series, as `0-3`.
pub fn timed_ranks(timing: &Timing, names: Names) -> String {
    names.list(timing.ranks.iter().map(|own| own.rank))
}

/// The late ranks of a series, as `1,3`, if it has any.
pub fn late_ranks(timing: &Timing, names: Names) -> Option<String> {
    (!timing.late_ranks.is_empty()).then(|| names.list(timing.late_ranks.iter().map(|late| late.rank)))
}

/// The bus bandwidth of `timing`, in GB/s.
pub fn bus_bandwidth(timing: &Timing) -> Option<String> {
    timing.bandwidth.bus_gb_s.map(|rate| if rate < 0.01 { "<0.01".into() } else { significant(rate) })
}

/// The group in which `series` is most exposed, whose timing is `most_exposed`, and how many more groups make it.
pub fn group_of(series: &StepSeries, most_exposed: &Timing, names: Names) -> String {
    let group = match &series.facts.group {
        Some(group) => names.group_with_world(group),
        None => format!("ranks {}", timed_ranks(most_exposed, names)),
    };
    if series.group_count > 1 { format!("{group} (1 of {} groups)", series.group_count) } else { group }
}

/// A kernel's time alone, its time beside NCCL, and what the difference comes to in a step.
pub fn overlap_cells(overlap: &Overlap) -> [String; 3] {
    let sign = if overlap.cost_ns < 0 { "-" } else { "" };
    [time(overlap.alone_ns), time(overlap.beside_ns), format!("{sign}{}", time(overlap.cost_ns.unsigned_abs()))]
}

/// Up to `most` ranks to show, in order. Half of them at most are the worst stragglers. The others are spread evenly
/// from the least exposed rank to the most.
pub fn telling_ranks<'a>(step: &'a ExplainedStep, stragglers: &[Straggler], most: usize) -> Vec<&'a RankParts> {
    let worst = &stragglers[..stragglers.len().min(most / 2)];
    let (mut shown, mut others): (Vec<_>, Vec<_>) =
        step.ranks.iter().partition(|it| worst.iter().any(|straggler| straggler.rank == it.rank));
    others.sort_by_key(|it| it.parts.exposed_ns);
    let room = (most - shown.len()).min(others.len());
    shown.extend((0..room).map(|at| others[at * (others.len() - 1) / (room - 1).max(1)]));
    shown.sort_by_key(|it| it.rank);
    shown
}

/// One time of the step or of a straggler, for CSV and for comparing runs.
pub struct StepTime {
    /// `None` for a mean over all ranks.
    pub rank: Option<RankId>,
    pub subject: String,
    pub name: &'static str,
    pub time_ns: u64,
}

/// Each time that the stragglers, the step and its series have.
pub fn all_times(times: &TimesResult) -> Vec<StepTime> {
    let mut all = Vec::new();
    let mut add =
        |rank, subject: &str, name, time_ns| all.push(StepTime { rank, subject: subject.into(), name, time_ns });
    for straggler in &times.stragglers {
        add(Some(straggler.rank), "straggler", "cost", straggler.cost_ns);
    }
    let Some(step) = &times.step else { return all };
    add(None, "step", "time", step.time_ns);
    let of_ranks = step.ranks.iter().map(|it| (Some(it.rank), it.parts));
    for (rank, parts) in [(None, step.mean())].into_iter().chain(of_ranks) {
        PART_NAMES.into_iter().zip(part_times(&parts)).for_each(|(name, time_ns)| add(rank, "step", name, time_ns));
    }
    for StepSeries { key, sizes, parts, .. } in &times.step_series {
        let subject = format!("step: {}", calls::subject(key, *sizes));
        add(None, &subject, "exposed", parts.exposed_ns);
        add(None, &subject, "exposed_wait", parts.exposed_wait_ns);
        add(None, &subject, "hidden", parts.hidden_ns);
    }
    all
}
