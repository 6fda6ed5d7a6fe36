//! A report as one page, with no script and nothing to fetch. The template escapes every value.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use minijinja::{Environment, context};
use rangeshim_protocol::{Ranks, size};
use serde_json::{Value, json};

use super::compare::Comparison;
use super::each::Table;
use super::model::{Range, Report};
use super::timings::Timing;
use super::{range_text, render, step_html};
use crate::base::output::{cell, significant, time};

/// Colours that stay apart for readers who are colour-blind.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
/// The plot's area inside the chart: left, right, top and bottom.
const AREA: [f64; 4] = [60.0, 500.0, 14.0, 210.0];

/// How much the map and the tables hold. JSON and CSV have everything.
const MAP_COLLECTIVES: usize = 24;
const MAP_COLUMNS: usize = 64;
const ROWS: usize = 500;

pub fn page(report: &Report, comparison: Option<&Comparison>) -> Result<String> {
    let mut environment = Environment::new();
    environment.add_template("report.html", include_str!("report.html"))?;
    environment.add_template("step.html", include_str!("step.html"))?;
    let timings = &report.timings[..report.timings.len().min(ROWS)];
    let flags = timings.iter().flat_map(|timing| &timing.flags);
    let flags: BTreeSet<(&str, &str)> = flags.map(|flag| ((*flag).into(), flag.explain())).collect();
    Ok(environment.get_template("report.html")?.render(context! {
        job => String::from_utf8_lossy(&report.job.join(&b' ')),
        run => report.run.file_name().unwrap_or_default().to_string_lossy(),
        ranks => report.ranks.len(),
        conclusions => report.conclusions(),
        next => report.next,
        step => report.step.as_ref().map(|step| step_html::context(report, step)),
        errors => report.errors,
        warnings => report.warnings.iter().map(String::as_str).chain(report.stand_ins.then_some(render::STAND_INS)).take(ROWS).collect::<Vec<_>>(),
        chart => chart(timings),
        map => map(timings),
        timings => timings.iter().map(timing_row).collect::<Vec<_>>(),
        timing_notes => flags.into_iter().map(|(name, meaning)| format!("{name}: {meaning}.")).collect::<Vec<_>>(),
        times => render::TIMES,
        ranges => report.ranges.iter().take(ROWS).map(range).collect::<Vec<_>>(),
        footnotes => render::footnotes(report),
        each_note => render::EACH,
        each => Table::of(&report.ranges),
        left_out => report.timings.len().saturating_sub(ROWS) + report.ranges.len().saturating_sub(ROWS),
        comparison => comparison.map(|it| json!({"other": it.other_run, "columns": Comparison::COLUMNS, "rows": it.cells(significant)})),
    })?)
}

fn timing_row(timing: &Timing) -> Value {
    let late = timing.late_ranks.as_ref();
    json!({
        "label": timing.label,
        "members": timing.members,
        "kernels": timing.kernels,
        "facts": timing.facts.lines(timing.kernels.iter()),
        "flags": timing.flags,
        "figures": [
            cell(timing.ranks.iter().map(|rank| rank.samples).max()),
            cell(timing.ranks.iter().map(|rank| rank.time_ns).max().map(time)),
            cell(timing.transfer_ns.map(time)),
            cell(timing.bandwidth.algbw_gb_s.map(significant)),
            cell(timing.bandwidth.busbw_gb_s.map(significant)),
            cell(late),
        ],
    })
}

fn range(range: &Range) -> Value {
    let facts = [
        range.passes.map(|passes| format!("passes: {passes}")),
        range.range_ns.map(|ns| format!("range: {}", time(ns))),
        range.kernel_ns.map(|ns| format!("kernel: {}", time(ns))),
        range.link.as_ref().map(|link| format!("NVLink: {link}")),
    ];
    let known = range.facts.lines(range.kernels.iter().map(|kernel| &kernel.name));
    let facts: Vec<_> =
        known.iter().map(|(name, text)| format!("{name}: {text}")).chain(facts.into_iter().flatten()).collect();
    json!({
        "label": range.label,
        "kernels": range.kernels,
        "facts": facts,
        "notes": range.caveats().collect::<Vec<_>>(),
        "findings": range.findings,
        "figures": range_text::figure_rows(range),
        "metrics": range_text::metric_rows(range),
        "folded": range.is_one_of_each(),
    })
}

/// Bus bandwidth over the transfer, against size on a logarithmic axis.
fn chart(timings: &[Timing]) -> Option<Value> {
    let known =
        timings.iter().filter_map(|it| Some((it, it.sizes.size.filter(|size| *size != 0)?, it.bandwidth.busbw_gb_s?)));
    let (smallest, largest) = (known.clone().map(|it| it.1).min()?, known.clone().map(|it| it.1).max()?);
    let (low, high) = (smallest.ilog2().saturating_sub(1), (largest.ilog2() + 2).min(63));
    let fastest = known.clone().map(|it| it.2).fold(f64::MIN_POSITIVE, f64::max);
    let unit = 10f64.powf((fastest / 4.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0].map(|digit| digit * unit).into_iter().find(|step| fastest <= 4.0 * step)?;
    let ([left, right, top, bottom], steps) = (AREA, (fastest / step).ceil());
    let x = |size: u64| left + (right - left) * ((size as f64).log2() - f64::from(low)) / f64::from(high - low);
    let y = |rate: f64| bottom - (bottom - top) * rate / (steps * step);
    let ops: BTreeSet<_> = known.clone().map(|it| it.0.op.unwrap_or_default()).collect();
    let colours: BTreeMap<_, _> = ops.into_iter().zip(COLOURS.into_iter().cycle()).collect();
    let point = |(it, size, rate): (&Timing, u64, f64)| json!({"x": x(size), "y": y(rate), "colour": colours[it.op.unwrap_or_default()], "flagged": !it.flags.is_empty(), "title": format!("{}: {} GB/s", it.label, significant(rate))});
    let sizes = (low..=high).step_by(((high - low) as usize).div_ceil(7)).map(|power| 1u64 << power);
    Some(json!({
        "area": AREA,
        "points": known.map(point).collect::<Vec<_>>(),
        "sizes": sizes.map(|size| json!({"at": x(size), "text": size::format(size)})).collect::<Vec<_>>(),
        "rates": (0..=steps as u32).map(|at| f64::from(at) * step).map(|rate| json!({"at": y(rate), "text": significant(rate)})).collect::<Vec<_>>(),
        "legend": colours,
    }))
}

/// A row for each collective and a column for each rank. Of several ranks in one column, the one that
/// waited least is shown: that is the one that the others wait for.
fn map(timings: &[Timing]) -> Option<Value> {
    let joined: Vec<_> = timings.iter().filter(|timing| timing.transfer_ns.is_some()).take(MAP_COLLECTIVES).collect();
    let ranks: BTreeSet<_> = joined.iter().flat_map(|timing| &timing.ranks).map(|rank| rank.rank).collect();
    let ranks: Vec<_> = ranks.into_iter().collect();
    let columns: Vec<_> = ranks.chunks(ranks.len().div_ceil(MAP_COLUMNS).max(1)).collect();
    let row = |timing: &Timing| {
        let late: Option<Ranks> = timing.late_ranks.as_ref().and_then(|ranks| ranks.parse().ok());
        let cell = |column: &&[u32]| {
            let members =
                timing.ranks.iter().filter(|rank| (column[0]..=column[column.len() - 1]).contains(&rank.rank));
            let (wait, rank, whole) =
                members.filter_map(|it| Some((it.wait_ns?, it.rank, it.total_ns / it.samples.max(1) as u64))).min()?;
            let share = (wait as f64 / whole.max(1) as f64).min(1.0);
            let title = format!("rank {rank} waited {} of {}", time(wait), time(whole));
            Some(
                json!({"share": (100.0 * share).round() as u32, "text": time(wait), "title": title, "late": late.as_ref().is_some_and(|late| late.contains(rank, 0))}),
            )
        };
        json!({"label": timing.label, "cells": columns.iter().map(cell).collect::<Vec<_>>()})
    };
    (!joined.is_empty()).then(|| {
        let heads: Vec<_> = columns.iter().map(|column| column[0]).collect();
        json!({"heads": heads, "folded": columns.len() < ranks.len(), "rows": joined.into_iter().map(row).collect::<Vec<_>>()})
    })
}
