//! What the text, HTML and CSV reports have in common when they show timed NCCL calls and a training step.

use rangeshim_analysis::job::{Job, RankId};
use rangeshim_analysis::times::{ExplainedStep, Overlap, Parts, RankParts, StepSeries, Straggler, TimesResult, Timing};

use super::names::Names;
use super::numbers::share;
use super::{calls, causes};
use crate::base::output::{significant, time};

pub const TIMINGS_FOOTNOTE: &str = "Times are medians of GPU time, and waits are means. Both leave out the first call, \
    which includes NCCL's set-up.\nTransfer is the time on the rank that arrived last, and so waited for \
    nobody.\nalgbw and busbw are in GB/s, as in nccl-tests, and are computed from the time in the same row.";

/// The names in CSV of the parts into which a training step's time is split, in the order of [`part_times`].
const PART_NAMES: [&str; 6] = ["compute", "exposed", "exposed_wait", "copies", "idle", "hidden"];

/// The times of the `parts` of a training step, in the order of the tables' columns.
pub fn part_times(parts: &Parts) -> [u64; 6] {
    [parts.compute_ns, parts.exposed_ns, parts.exposed_wait_ns, parts.copies_ns, parts.idle_ns, parts.hidden_ns]
}

/// The caveat on a training step's times if some ranks of `job` share a GPU, or `None` if none does. Ranks that a
/// restart has replaced do not count.
pub fn sharing_note(job: &Job) -> Option<&'static str> {
    let sharing = job.current_ranks().filter(|rank| rank.gpu.is_shared);
    // `other_processes` counts the other processes on a rank's GPU. If it is 0 for all, the sharing ranks are in one
    // process, and their kernels run at the same time. Separate processes are time-sliced.
    Some(match sharing.map(|rank| rank.gpu.other_processes).max()? {
        0 => {
            "Ranks shared one GPU, so their kernels slowed each other, and the times do not reflect a real \
             interconnect."
        }
        _ => {
            "Ranks took turns on one GPU, so the times include other ranks' turns, and do not reflect a real \
             interconnect."
        }
    })
}

/// The ranks that have timed this recurring NCCL call, as `0-3`.
pub fn timed_ranks(timing: &Timing, names: Names) -> String {
    names.list(timing.ranks.iter().map(|own| own.rank))
}

/// The ranks that come late to this recurring NCCL call and keep the others waiting, as `1,3`, if there are any.
pub fn late_ranks(timing: &Timing, names: Names) -> Option<String> {
    (!timing.late_ranks.is_empty()).then(|| names.list(timing.late_ranks.iter().map(|late| late.rank)))
}

/// The bus bandwidth of `timing`, in GB/s.
pub fn bus_bandwidth(timing: &Timing) -> Option<String> {
    timing.bandwidth.bus_gb_s.map(|rate| if rate < 0.01 { "<0.01".into() } else { significant(rate) })
}

/// Names the process group in which the recurring call `series` has the most time that compute does not hide, and says
/// how many groups make that call if there are several. `most_exposed` is the call's timing in that group.
pub fn group_of(series: &StepSeries, most_exposed: &Timing, names: Names) -> String {
    let group = match &series.facts.group {
        Some(group) => names.group_with_world(group),
        None => format!("ranks {}", timed_ranks(most_exposed, names)),
    };
    if series.group_count > 1 { format!("{group} (1 of {} groups)", series.group_count) } else { group }
}

/// Says which few layers hold the exposed time of `series`, if a few do.
pub fn exposed_layers(series: &StepSeries) -> Option<String> {
    let few = series.exposed_by_layer.in_few_layers()?;
    Some(format!("{} of the exposed time is in {}", share(few.share), calls::layers(&few.layers)?))
}

/// Three table cells for a compute kernel: its time alone, its time while an NCCL kernel runs too, and what the
/// difference adds up to in a training step.
pub fn overlap_cells(overlap: &Overlap) -> [String; 3] {
    let sign = if overlap.cost_ns < 0 { "-" } else { "" };
    [time(overlap.alone_ns), time(overlap.beside_ns), format!("{sign}{}", time(overlap.cost_ns.unsigned_abs()))]
}

/// Chooses up to `most` ranks to show, sorted by rank. At most half of them are the worst stragglers. The others are
/// spread evenly from the rank with the least exposed communication (not hidden by compute) to the one with the most.
pub fn telling_ranks<'a>(step: &'a ExplainedStep, stragglers: &[Straggler], most: usize) -> Vec<&'a RankParts> {
    let worst = &stragglers[..stragglers.len().min(most / 2)];
    let (mut shown, mut others): (Vec<_>, Vec<_>) =
        step.ranks.iter().partition(|it| worst.iter().any(|straggler| straggler.rank == it.rank));
    others.sort_by_key(|it| it.parts.exposed_ns);
    let room = (most - shown.len()).min(others.len());
    // Fill the `room` that is left in the list with evenly spaced ranks of `others`, from its first to its last.
    // `max(1)` avoids a division by zero if there is room for only one.
    shown.extend((0..room).map(|at| others[at * (others.len() - 1) / (room - 1).max(1)]));
    shown.sort_by_key(|it| it.rank);
    shown
}

/// The sentence that says which ranks [`telling_ranks`] has chosen, or `None` if it has left none out.
pub fn how_ranks_were_chosen(step: &ExplainedStep, stragglers: &[Straggler], most: usize) -> Option<String> {
    let worst = match stragglers.len() {
        0 => "",
        1 => "the straggler, and ",
        _ => "the worst stragglers, and ",
    };
    let count = step.ranks.len();
    (count > most)
        .then(|| format!("Shown are {worst}a sample from least to most exposed. --format json has all {count} ranks."))
}

/// One duration for CSV and for comparing runs: a training step, a part of one, or what a straggler costs it.
pub struct StepTime {
    /// The rank that this time is of, or `None` if the time is the whole step's or a mean over all ranks.
    pub rank: Option<RankId>,
    pub subject: String,
    pub name: &'static str,
    pub time_ns: u64,
}

/// Lists what each straggler costs, the time of each cause, the training step's time and its parts on each rank, and
/// the exposed, waiting and hidden time of each NCCL call in the step.
pub fn all_times(times: &TimesResult) -> Vec<StepTime> {
    let mut all = Vec::new();
    let mut add =
        |rank, subject: &str, name, time_ns| all.push(StepTime { rank, subject: subject.into(), name, time_ns });
    for straggler in &times.stragglers {
        add(Some(straggler.rank), "straggler", "cost", straggler.cost_ns);
    }
    if let Some(watch) = &times.watch {
        add(None, "watch", "time", watch.watched_ns);
        for cause in watch.causes_by_kind() {
            add(None, "cause", causes::kind_name(&cause.kind), (cause.share * watch.watched_ns as f64) as u64);
        }
    }
    let Some(step) = &times.step else { return all };
    // The first argument is the rank that a time belongs to. It is `None` for a time of the whole job, such as the
    // training step's duration or a mean over all ranks.
    add(None, "step", "time", step.time_ns);
    if step.traced_ns != step.time_ns {
        add(None, "step", "traced_time", step.traced_ns);
    }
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
