//! What the HTML template needs to draw where a training step's time goes.

use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::{ExplainedStep, Overlap, Parts, RankParts, SLICES, Slice, StepSeries, Timing};
use serde_json::{Value, json};

use crate::base::output::{cell, time};
use crate::views::words::numbers::percent;
use crate::views::words::{Names, calls, steps};

/// In a job with more ranks than this, the timeline and the table show only this many, and an extra chart covers all.
const RANKS_SHOWN: usize = 12;
const CHART_COLUMNS: usize = 240;
const SERIES_SHOWN: usize = 100;
/// A time slice of a rank's timeline is drawn at one of this many heights, by how much of the slice the GPU work fills.
const LEVELS: u8 = 15;

/// The template's values for the training step: some ranks' timelines, and the tables of ranks, of NCCL calls and of
/// compute kernels that overlap those calls.
pub fn context(report: &Report, step: &ExplainedStep) -> Value {
    let names = Names::of(&report.job);
    let times = &report.times;
    let is_slow = |it: &RankParts| times.stragglers.iter().any(|straggler| straggler.rank == it.rank);
    let cells = |parts: &Parts| steps::part_times(parts).map(|part| [time(part), percent(part, step.traced_ns)]);
    let rank = |it: &RankParts| {
        // `picture` is one training step of this rank, cut into time slices. It is drawn as two rows: compute kernels
        // and memory copies in the upper, and NCCL's kernels in the lower.
        let upper = lane(&it.picture, |slice| [("compute", slice.compute), ("copies", slice.copies)]);
        let lower = lane(&it.picture, |slice| [("transfer", slice.transfer), ("waiting", slice.waiting)]);
        json!({"rank": names.number(it.rank), "slow": is_slow(it), "lanes": [upper, lower], "cells": cells(&it.parts)})
    };
    let series = times.step_series.iter().take(SERIES_SHOWN);
    json!({
        "steps": step.steps,
        "slices": SLICES,
        "levels": LEVELS,
        "ticks": Vec::from_iter((0..=4).map(|quarter| time(step.pictured_ns / 4 * quarter))),
        "count": step.ranks.len(),
        // Only some ranks get a timeline: the worst stragglers, and an even sample of the others.
        "choice": steps::how_ranks_were_chosen(step, &times.stragglers, RANKS_SHOWN),
        "ranks": Vec::from_iter(steps::telling_ranks(step, &times.stragglers, RANKS_SHOWN).into_iter().map(rank)),
        "mean": cells(&step.mean()),
        "chart": (step.ranks.len() > RANKS_SHOWN).then(|| chart_of_all_ranks(step, &is_slow, names)),
        "series": Vec::from_iter(series.map(|it| series_row(it, &times.timings[it.most_exposed], names))),
        "overlap": Vec::from_iter(step.overlaps.iter().map(overlap_row)),
        "note": steps::sharing_note(&report.job),
    })
}

/// The table row for one NCCL call that recurs in each training step. `most_exposed` is its timing in the process group
/// where it has the most time that compute does not hide.
fn series_row(series: &StepSeries, most_exposed: &Timing, names: Names) -> Value {
    // The process group has a column of its own, so it is left out of the other facts about the call.
    let mut facts = series.facts.clone();
    facts.group = None;
    let mut facts = calls::facts(&facts, std::iter::empty(), names);
    facts.extend(steps::exposed_layers(series).map(|few| ("exposed", few)));
    json!({
        "label": calls::label(&series.key, series.sizes),
        "group": steps::group_of(series, most_exposed, names),
        "facts": facts,
        "selector": series.selector.to_string(),
        "figures": [
            time(series.parts.exposed_ns),
            time(series.parts.exposed_wait_ns),
            time(series.parts.hidden_ns),
            series.per_step.to_string(),
            cell(most_exposed.transfer_ns.map(time)),
            cell(steps::bus_bandwidth(most_exposed)),
        ],
    })
}

/// The table row for a compute kernel that runs beside NCCL's kernels. `total` is its time in one training step, and
/// `figures` are its time alone, its time beside NCCL, and what the difference costs a step.
fn overlap_row(overlap: &Overlap) -> Value {
    json!({
        "name": overlap.name.short(),
        "kernel": overlap.name.demangled,
        "blocks": overlap.blocks,
        "total": time(overlap.total_ns),
        "figures": steps::overlap_cells(overlap),
    })
}

/// The bars of one row of a rank's timeline, whose time slices are `picture`. `contents` gives the two kinds of work
/// that the row shows, each as its CSS class and its share of a slice. A slice has the colour of the greater share, and
/// neighbouring slices that look alike make one bar.
fn lane(picture: &[Slice], contents: fn(&Slice) -> [(&'static str, u8); 2]) -> Vec<Value> {
    let class_and_level = |slice: &Slice| {
        let [(one_class, one_share), (other_class, other_share)] = contents(slice);
        let class = if one_share >= other_share { one_class } else { other_class };
        // The shares run from 0 to 255. Their sum is rounded to the nearest level, so that a slice that is nearly idle
        // looks idle.
        let level_size = u8::MAX / LEVELS;
        (class, one_share.saturating_add(other_share).saturating_add(level_size / 2) / level_size)
    };
    let mut bars = Vec::new();
    let mut x = 0;
    for equal in picture.chunk_by(|one, next| class_and_level(one) == class_and_level(next)) {
        let (class, level) = class_and_level(&equal[0]);
        if level != 0 {
            bars.push(json!({"x": x, "width": equal.len(), "class": class, "level": level}));
        }
        x += equal.len();
    }
    bars
}

/// The template's values for a stacked bar chart of how each rank spends the training step. With more ranks than
/// [`CHART_COLUMNS`], neighbours share a column, which shows the one that is likeliest to hold the others up.
fn chart_of_all_ranks(step: &ExplainedStep, is_slow: &dyn Fn(&RankParts) -> bool, names: Names) -> Value {
    let ranks_in_a_column = step.ranks.len().div_ceil(CHART_COLUMNS);
    let column = |ranks: &[RankParts]| {
        // Several ranks share one column of the chart, so show the one likeliest to hold the others up. Prefer a known
        // straggler (`false` sorts first), and then the rank with the least NCCL time that compute does not overlap
        // (`exposed_ns`), since the rank that arrives last waits least in NCCL.
        let shown = ranks.iter().min_by_key(|it| (!is_slow(it), it.parts.exposed_ns))?;
        Some(
            json!({"rank": names.number(shown.rank), "slow": is_slow(shown), "bars": stacked(&shown.parts, step.traced_ns)}),
        )
    };
    // The axis has five labels: the first rank, the last, and those at the quarters between.
    let ticks = (0..=4).map(|quarter| names.number(step.ranks[quarter * (step.ranks.len() - 1) / 4].rank));
    json!({
        // The template tells the reader how many ranks share a column, if that is more than one.
        "folded": ranks_in_a_column,
        "columns": Vec::from_iter(step.ranks.chunks(ranks_in_a_column).filter_map(column)),
        "ticks": Vec::from_iter(ticks),
    })
}

/// The stacked bars of one rank's column, from the bottom up. Their heights are percentages of the training step's
/// time.
fn stacked(parts: &Parts, step_ns: u64) -> [Value; 5] {
    // The time in NCCL's kernels that no compute overlaps (`exposed_ns`) is drawn as two bars: transferring data, and
    // waiting for other ranks.
    let from_the_bottom = [
        ("compute", parts.compute_ns),
        ("copies", parts.copies_ns),
        ("idle", parts.idle_ns),
        ("transfer", parts.exposed_ns.saturating_sub(parts.exposed_wait_ns)),
        ("waiting", parts.exposed_wait_ns),
    ];
    // The bars are stacked upwards from the bottom of the chart, which is at 100 because SVG's y axis points down.
    let mut y = 100.0;
    from_the_bottom.map(|(class, part_ns)| {
        // A bar's height is a percentage of the training step's time, rounded to one decimal.
        let height = (1000.0 * part_ns as f64 / step_ns.max(1) as f64).round() / 10.0;
        y -= height;
        json!({"class": class, "y": format!("{y:.1}"), "height": height})
    })
}
