//! What the page's template needs to draw a step.

use serde_json::{Value, json};

use super::conclusions::{percent, telling_ranks};
use super::model::Report;
use super::step::{RankStep, Step};
use super::step_text::{busbw_text, group_text, overlap_cells, part_times};
use crate::analysis::times::parts::{Parts, SLICES, Slice};
use crate::base::output::{cell, time};

/// Of more ranks than this, the picture and the table show a choice, and a chart has all.
const RANKS_SHOWN: usize = 12;
const CHART_COLUMNS: usize = 240;
const SERIES_SHOWN: usize = 100;
/// A slice is drawn in one of so many shades, by how much of it is filled.
const SHADES: u8 = 3;

pub fn context(report: &Report, step: &Step) -> Value {
    let is_slow = |rank: &RankStep| report.stragglers.iter().any(|slow| slow.rank == rank.rank);
    let cells = |parts: &Parts| part_times(parts).map(|part| [time(part), percent(part, step.time_ns)]);
    let rank = |it: &RankStep| {
        let lanes = [
            bars(&it.picture, [("compute", |it| it.compute), ("copies", |it| it.copies)]),
            bars(&it.picture, [("transfer", |it| it.transfer), ("waiting", |it| it.waiting)]),
        ];
        json!({"rank": it.rank, "slow": is_slow(it), "lanes": lanes, "cells": cells(&it.parts)})
    };
    let series = step.series.iter().take(SERIES_SHOWN).map(|it| {
        let times = [it.exposed_ns, it.exposed_wait_ns, it.hidden_ns].map(time);
        let rest = [it.per_step.to_string(), cell(it.transfer_ns.map(time)), cell(busbw_text(it))];
        let facts = it.facts.lines([].into_iter()).into_iter().filter(|(name, _)| *name != "group");
        json!({"label": it.label, "group": group_text(it), "facts": Vec::from_iter(facts), "selector": it.selector, "figures": ([times, rest].concat())})
    });
    let overlap = step.overlap.iter().map(|it| {
        json!({"name": it.short_name, "kernel": it.kernel, "blocks": it.blocks, "total": time(it.total_ns), "figures": overlap_cells(it)})
    });
    json!({
        "steps": step.steps,
        "slices": SLICES,
        "ticks": (0..=4).map(|at| time(step.pictured_ns / 4 * at)).collect::<Vec<_>>(),
        "count": step.ranks.len(),
        "ranks": telling_ranks(step, &report.stragglers, RANKS_SHOWN).into_iter().map(rank).collect::<Vec<_>>(),
        "mean": cells(&step.mean()),
        "chart": (step.ranks.len() > RANKS_SHOWN).then(|| chart(step, &is_slow)),
        "series": series.collect::<Vec<_>>(),
        "overlap": overlap.collect::<Vec<_>>(),
        "note": report.sharing_note(),
    })
}

type Share = (&'static str, fn(&Slice) -> u8);

/// One lane, in which each slice has the colour of whichever of two things fills more of it.
fn bars(picture: &[Slice], [first, second]: [Share; 2]) -> Vec<Value> {
    let look = |slice: &Slice| {
        let (one, other) = (first.1(slice), second.1(slice));
        (if one >= other { first.0 } else { second.0 }, one.saturating_add(other).div_ceil(u8::MAX / SHADES))
    };
    let (mut all, mut x) = (Vec::new(), 0);
    for run in picture.chunk_by(|one, next| look(one) == look(next)) {
        let (class, shade) = look(&run[0]);
        all.extend((shade != 0).then(|| json!({"x": x, "width": run.len(), "class": class, "shade": shade})));
        x += run.len();
    }
    all
}

/// A column of parts for each rank. Of several ranks in one column, a straggler is shown, or else the least exposed.
fn chart(step: &Step, is_slow: &dyn Fn(&RankStep) -> bool) -> Value {
    let folded = step.ranks.len().div_ceil(CHART_COLUMNS);
    let column = |ranks: &[RankStep]| {
        let it = ranks.iter().min_by_key(|it| (!is_slow(it), it.parts.exposed_ns))?;
        let Parts { compute_ns, copies_ns, idle_ns, exposed_ns, exposed_wait_ns, .. } = it.parts;
        let parts = [
            ("compute", compute_ns),
            ("copies", copies_ns),
            ("idle", idle_ns),
            ("transfer", exposed_ns.saturating_sub(exposed_wait_ns)),
            ("waiting", exposed_wait_ns),
        ];
        let mut y = 100.0;
        let bars = parts.map(|(class, part)| {
            let height = (1000.0 * part as f64 / step.time_ns.max(1) as f64).round() / 10.0;
            y -= height;
            json!({"class": class, "y": format!("{y:.1}"), "height": height})
        });
        Some(json!({"rank": it.rank, "slow": is_slow(it), "bars": bars}))
    };
    let ticks = (0..=4).map(|at| step.ranks[at * (step.ranks.len() - 1) / 4].rank);
    json!({"folded": folded, "columns": step.ranks.chunks(folded).filter_map(column).collect::<Vec<_>>(), "ticks": ticks.collect::<Vec<_>>()})
}
