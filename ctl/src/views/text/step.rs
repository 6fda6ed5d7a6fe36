//! Where a training step's time goes, as text that fits one screen.

use std::ops::Range;

use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::{ExplainedStep, Overlap, Parts, PhaseKind, StepSeries, Timing, Watch};
use rangeshim_protocol::Site;
use rangeshim_protocol::spelling::counted;

use crate::base::output::{self, cell, time};
use crate::views::words::numbers::{share, shortened};
use crate::views::words::{Names, calls, causes, phases, steps};

const RANKS_SHOWN: usize = 4;
const SERIES_SHOWN: usize = 4;
const KERNELS_SHOWN: usize = 2;
const GRAPHS_SHOWN: usize = 4;

const RANKS_CAPTION: &str = "GPU time in a typical step. Communication is hidden while compute overlaps it, and \
    otherwise exposed.\n(waiting) is the part of the exposed time that is spent waiting for other ranks.\n";
const SERIES_CAPTION: &str = "Collectives, most exposed first. Times are the ranks' mean per step, and busbw is bus bandwidth as in nccl-tests.\n";
const OVERLAPS_CAPTION: &str = "Compute kernels that overlap NCCL's kernels, and how much that slows them.\n";

/// The tables of a training step: one of its ranks, one of its NCCL calls, and one of the compute kernels that overlap
/// those calls, if any do.
pub fn paragraphs(report: &Report, step: &ExplainedStep) -> Vec<String> {
    let mut all =
        vec![RANKS_CAPTION.to_owned() + &ranks_table(report, step), SERIES_CAPTION.to_owned() + &series_table(report)];
    if !step.overlaps.is_empty() {
        let row = |it: &Overlap| steps::overlap_cells(it).into_iter().chain([shortened(it.name.short())]).collect();
        let rows = step.overlaps.iter().take(KERNELS_SHOWN).map(row);
        all.push(
            OVERLAPS_CAPTION.to_owned() + &table(&["alone", "beside NCCL", "cost per step", "kernel"], rows, 0..3),
        );
    }
    all
}

/// The table of a server's phases. Of its graphs, it has those that take most time.
pub fn phases_table(watch: &Watch) -> Option<String> {
    watch.idle.as_ref()?;
    let graphs = watch.phases.iter().filter(|phase| phase.kind == PhaseKind::Graph);
    let left_out = Vec::from_iter(graphs.skip(GRAPHS_SHOWN));
    let shown = watch.phases.iter().filter(|phase| !left_out.iter().any(|other| std::ptr::eq(*other, *phase)));
    let mut rows = Vec::from_iter(shown.map(|phase| phases::phase_cells(phase).to_vec()));
    if !left_out.is_empty() {
        let part = share(left_out.iter().map(|phase| phase.share).sum());
        let steps = left_out.iter().map(|phase| phase.count).sum::<u64>().to_string();
        let more = counted(left_out.len() as u64, "more graph", "more graphs");
        rows.push(vec![part, steps, String::new(), String::new(), format!("{more}, in --format json and html")]);
    }
    Some(table(&phases::PHASES_HEADER, rows.into_iter(), 0..4))
}

/// A table of how a few ranks spend the training step. If some ranks are left out, a last row has the mean of all, and
/// a line below it says how the others were chosen.
fn ranks_table(report: &Report, step: &ExplainedStep) -> String {
    let names = Names::of(&report.job);
    let row =
        |name: String, parts: &Parts| Vec::from_iter([name].into_iter().chain(steps::part_times(parts).map(time)));
    // The ranks shown are the worst stragglers, and an even sample of the others.
    let shown = steps::telling_ranks(step, &report.times.stragglers, RANKS_SHOWN);
    let mut rows = Vec::from_iter(shown.iter().map(|it| row(names.rank(it.rank), &it.parts)));
    let choice = steps::how_ranks_were_chosen(step, &report.times.stragglers, RANKS_SHOWN);
    if choice.is_some() {
        rows.push(row(format!("mean of {}", step.ranks.len()), &step.mean()));
    }
    let mut title = format!("over {}", counted(step.steps, "traced step", "traced steps"));
    let served = report.times.watch.iter().filter(|watch| watch.idle.is_some());
    if let Some(phase) = served.zip(step.phase).find_map(|(watch, at)| watch.phases.get(at)) {
        title += &format!(" of {}", causes::phase_name(phase));
    }
    // Communication is hidden while compute runs too, and otherwise exposed. "(waiting)" is the part of the exposed
    // time in which NCCL's kernels only wait for peers.
    table(&[&title, "compute", "exposed", "(waiting)", "copies", "idle", "hidden"], rows.into_iter(), 1..7)
        + &choice.map(|sentence| sentence + "\n").unwrap_or_default()
}

/// A table of the NCCL calls that cost the training step most.
fn series_table(report: &Report) -> String {
    let names = Names::of(&report.job);
    let all = &report.times.step_series;
    // Each row is an NCCL call of the training step, those with the most exposed time (not hidden by compute) first. If
    // several process groups make the call, `most_exposed` indexes its timing in the group where that time is greatest.
    let rows = all.iter().take(SERIES_SHOWN).map(|it| series_row(it, &report.times.timings[it.most_exposed], names));
    let mut text = table(&["exposed", "hidden", "busbw", "calls", "collective"], rows, 0..4);
    if all.len() > SERIES_SHOWN {
        let more = counted((all.len() - SERIES_SHOWN) as u64, "more collective", "more collectives");
        text += &format!("For {more}, and for all ranks, run `rangeshim report --format html`.\n");
    }
    text
}

/// The table row for one NCCL call that recurs in each training step (`series`). Its cells are: the call's time that
/// compute does not hide (exposed), its hidden time, its bus bandwidth, its count in a step, and a description.
///
/// Several process groups may make the call. `most_exposed` is its timing in the one with the most exposed time.
fn series_row(series: &StepSeries, most_exposed: &Timing, names: Names) -> Vec<String> {
    let mut text =
        format!("{}, {}", calls::label(&series.key, series.sizes), steps::group_of(series, most_exposed, names));
    if let Some(protocols) = calls::protocols(&series.facts) {
        text += &format!(", {protocols}");
    }
    if let Some(layers) = calls::layers(&series.facts.layers) {
        text += &format!("\n  layers: {layers}");
        text.extend(steps::exposed_layers(series).map(|few| format!("; {few}")));
    }
    // Only one of the places in the source that make the call is shown. The user's own code is preferred to a
    // library's: an installed Python package, or native code, which has no line number.
    let is_of_a_library = |site: &&Site| site.file.contains("-packages/") || site.line.is_none();
    if let Some(site) = series.facts.sites.iter().min_by_key(is_of_a_library) {
        // The framework's line says more than the function next to NCCL does, and there is no room for both.
        let place = match &site.inside {
            Some(inside) => format!("{}, inside {}", shortened(&site.short_text()), shortened(&inside.short_text())),
            None => shortened(&site.to_string()),
        };
        text += &format!("\n  {place}");
    }
    if series.facts.sites.len() > 1 {
        text += &format!(", and {} more", series.facts.sites.len() - 1);
    }
    let bandwidth = cell(steps::bus_bandwidth(most_exposed).map(|rate| rate + " GB/s"));
    vec![time(series.parts.exposed_ns), time(series.parts.hidden_ns), bandwidth, series.per_step.to_string(), text]
}

/// A table whose `number_columns` are aligned to the right.
fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>, number_columns: Range<usize>) -> String {
    let mut table = output::table();
    table.add_row(header.to_vec()).add_rows(rows);
    output::align_right(&mut table, number_columns);
    table.trim_fmt() + "\n"
}
