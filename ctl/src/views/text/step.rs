//! A step on one screen, and as rows for CSV.

use rangeshim_protocol::spelling::counted;

use super::conclusions::telling_ranks;
use super::model::Report;
use super::step::{Overlap, Series, Step};
use crate::analysis::times::parts::Parts;
use crate::base::output::{self, cell, significant, time};

const RANKS_SHOWN: usize = 4;
const SERIES_SHOWN: usize = 4;
const KERNELS_SHOWN: usize = 2;
/// In characters.
const LONGEST_NAME: usize = 70;

pub const TURNS: &str =
    "Ranks took turns on one GPU, so each time includes others' turns, and none says anything of the links.";
pub const SHARED: &str =
    "Ranks shared one GPU, so their kernels slow each other, and the times say nothing of the links.";

pub const PART_NAMES: [&str; 6] = ["compute", "exposed", "exposed_wait", "copies", "idle", "hidden"];

pub fn part_times(parts: &Parts) -> [u64; 6] {
    [parts.compute_ns, parts.exposed_ns, parts.exposed_wait_ns, parts.copies_ns, parts.idle_ns, parts.hidden_ns]
}

impl Report {
    pub(super) fn sharing_note(&self) -> Option<&'static str> {
        self.sharing.values().max().map(|processes| if *processes > 1 { TURNS } else { SHARED })
    }
}

/// A paragraph for the ranks, one for the series, and one for overlap if there is any.
pub fn paragraphs(report: &Report, step: &Step) -> Vec<String> {
    let row = |name: String, parts: &Parts| [name].into_iter().chain(part_times(parts).map(time)).collect();
    let shown = telling_ranks(step, &report.stragglers, RANKS_SHOWN);
    let mean = (shown.len() < step.ranks.len()).then(|| row(format!("mean of {}", step.ranks.len()), &step.mean()));
    let ranks = shown.into_iter().map(|it| row(format!("rank {}", it.rank), &it.parts)).chain(mean);
    let title = format!("over {}", counted(step.steps, "step", "steps"));
    let mut all = vec![table(&[&title, "compute", "exposed", "(waiting)", "copies", "idle", "hidden"], ranks, 1..7)];

    let more = step.series.len().checked_sub(SERIES_SHOWN).filter(|more| *more != 0);
    let more =
        more.map(|more| format!("{more} more series, and all ranks, are in `rangeshim report --format html`.\n"));
    let rows = step.series.iter().take(SERIES_SHOWN).map(series_row);
    all.push(table(&["exposed", "hidden", "busbw", "calls", "series"], rows, 0..4) + &more.unwrap_or_default());
    if !step.overlap.is_empty() {
        let rows = step
            .overlap
            .iter()
            .take(KERNELS_SHOWN)
            .map(|it| [&overlap_cells(it)[..], &[shortened(&it.short_name)]].concat());
        all.push(table(&["alone", "beside NCCL", "cost a step", "kernel"], rows, 0..3));
    }
    all
}

fn series_row(series: &Series) -> Vec<String> {
    let protocol = series.facts.protocols().map(|protocol| format!(", {protocol}")).unwrap_or_default();
    let telling = series.facts.sites.iter().min_by_key(|site| site.file.contains("-packages/") || site.line.is_none());
    let site = telling.map(|site| format!("\n  {}", shortened(&site.to_string()))).unwrap_or_default();
    let more =
        series.facts.sites.len().checked_sub(1).filter(|more| *more != 0).map(|more| format!(", and {more} more"));
    let text = format!("{}, {}{protocol}{site}{}", series.label, group_text(series), more.unwrap_or_default());
    let busbw = cell(busbw_text(series).map(|rate| rate + " GB/s"));
    vec![time(series.exposed_ns), time(series.hidden_ns), busbw, series.per_step.to_string(), text]
}

/// In GB/s.
pub fn busbw_text(series: &Series) -> Option<String> {
    series.bandwidth.busbw_gb_s.map(|rate| if rate < 0.01 { "<0.01".into() } else { significant(rate) })
}

pub fn group_text(series: &Series) -> String {
    let group = series.facts.group_text.clone().unwrap_or_else(|| format!("ranks {}", series.members));
    if series.groups > 1 { format!("{group} (1 of {} groups)", series.groups) } else { group }
}

/// Its time alone, its time beside NCCL, and what the difference comes to in a step.
pub fn overlap_cells(overlap: &Overlap) -> [String; 3] {
    let sign = if overlap.cost_ns < 0 { "-" } else { "" };
    [time(overlap.alone_ns), time(overlap.beside_ns), format!("{sign}{}", time(overlap.cost_ns.unsigned_abs()))]
}

fn shortened(text: &str) -> String {
    let text = text.replace('\n', " ");
    text.char_indices().nth(LONGEST_NAME).map_or(text.clone(), |(at, _)| format!("{}…", &text[..at]))
}

fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>, numbers: std::ops::Range<usize>) -> String {
    let mut table = output::table();
    table.add_row(header.to_vec()).add_rows(rows);
    output::align_right(&mut table, numbers);
    table.trim_fmt() + "\n"
}

/// Each time that the step and the stragglers have, in nanoseconds: its rank if it has one, its subject, and its name.
pub fn figures(report: &Report) -> Vec<(Option<u32>, String, &'static str, u64)> {
    let stragglers = report.stragglers.iter().map(|it| (Some(it.rank), "straggler".into(), "cost", it.cost_ns));
    let mut all: Vec<_> = stragglers.collect();
    let Some(step) = &report.step else { return all };
    all.push((None, "step".into(), "time", step.time_ns));
    for (rank, parts) in [(None, step.mean())].into_iter().chain(step.ranks.iter().map(|it| (Some(it.rank), it.parts)))
    {
        all.extend(
            PART_NAMES.into_iter().zip(part_times(&parts)).map(|(name, time)| (rank, "step".into(), name, time)),
        );
    }
    for it in &step.series {
        let times = [("exposed", it.exposed_ns), ("exposed_wait", it.exposed_wait_ns), ("hidden", it.hidden_ns)];
        all.extend(times.map(|(name, time)| (None, format!("step: {}", it.subject), name, time)));
    }
    all
}
