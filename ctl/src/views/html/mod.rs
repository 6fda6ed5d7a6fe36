//! A report as one HTML page, with no script and nothing to fetch. The template escapes every value.

mod bandwidth_chart;
mod step;
mod waiting_map;
mod watch;

use std::collections::BTreeMap;

use anyhow::Result;
use minijinja::{Environment, context};
use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::report::Severity;
use rangeshim_analysis::times::Timing;
use serde_json::{Value, json};

use super::compare::Comparison;
use super::each::EachTable;
use super::words::counters::{figures, ranges};
use super::words::{Names, calls, conclusions, flags, next_steps, problems, steps};
use crate::base::output::{cell, significant, time};
use crate::rundir::RunResults;

/// The page shows at most this many each of timed calls, profiled ranges and warnings. JSON and CSV have everything.
const MOST_ROWS: usize = 500;

/// Renders a run's report as HTML, with the `comparison` to another run if there is one.
pub fn page(results: &RunResults, comparison: Option<&Comparison>) -> Result<String> {
    let report = &results.report;
    let names = Names::of(&report.job);
    let all_timings = &report.times.timings;
    let timings = &all_timings[..all_timings.len().min(MOST_ROWS)];
    let mut warnings = problems::sentences(report, Severity::Warning);
    if results.ran_over_stand_ins() {
        warnings.push(conclusions::STAND_INS.into());
    }
    warnings.truncate(MOST_ROWS);
    let compared = |it: &Comparison| json!({"other": it.other_run, "summary": it.summary, "columns": Comparison::COLUMNS, "rows": it.readable_cells()});

    let mut environment = Environment::new();
    environment.add_template("report.html", include_str!("report.html"))?;
    environment.add_template("keys.html", include_str!("keys.html"))?;
    environment.add_template("watch.html", include_str!("watch.html"))?;
    environment.add_template("step.html", include_str!("step.html"))?;
    Ok(environment.get_template("report.html")?.render(context! {
        job => String::from_utf8_lossy(&results.job_words().join(&b' ')),
        run => results.path.file_name().unwrap_or_default().to_string_lossy(),
        ranks => report.ranks().count(),
        conclusions => conclusions::conclusions(report),
        next => next_steps::first(results).map(|next| next.text),
        watch => report.times.watch.as_ref().map(|it| watch::context(it, results)),
        step => report.times.step.as_ref().map(|explained| step::context(report, explained)),
        errors => problems::sentences(report, Severity::Error),
        warnings,
        chart => bandwidth_chart::context(timings),
        map => waiting_map::context(timings, names),
        timings => Vec::from_iter(timings.iter().map(|timing| timing_row(timing, names))),
        timing_notes => flag_notes(timings),
        times => steps::TIMINGS_FOOTNOTE,
        ranges => Vec::from_iter(report.ranges.iter().take(MOST_ROWS).map(|judged| range(judged, names))),
        footnotes => ranges::footnotes(report),
        each_note => ranges::EACH_FOOTNOTE,
        each => EachTable::of(&report.ranges),
        left_out => all_timings.len() - timings.len() + report.ranges.len().saturating_sub(MOST_ROWS),
        comparison => comparison.map(compared),
    })?)
}

/// A footnote that explains each caveat, such as `shared_gpu`, that applies to one of `timings`.
fn flag_notes(timings: &[Timing]) -> Vec<String> {
    let all = timings.iter().flat_map(|timing| &timing.flags);
    let meanings =
        BTreeMap::from_iter(all.map(|flag| (flags::timing_flag_name(*flag), flags::timing_flag_meaning(*flag))));
    meanings.into_iter().map(|(name, meaning)| format!("{name}: {meaning}.")).collect()
}

/// What the template needs for one row in the table of timed NCCL calls.
fn timing_row(timing: &Timing, names: Names) -> Value {
    json!({
        "label": calls::label(&timing.key, timing.sizes),
        "members": steps::timed_ranks(timing, names),
        "kernels": Vec::from_iter(timing.kernels.iter().map(|name| &name.demangled)),
        "facts": calls::facts(&timing.facts, timing.kernels.iter(), names),
        "flags": flags::timing_flag_names(&timing.flags),
        // The cells are: the number of samples, the slowest rank's median time, the transfer time without waiting, the
        // algorithm and bus bandwidths over that transfer, and the ranks that come late.
        "figures": [
            cell(timing.ranks.iter().map(|rank| rank.samples).max()),
            cell(timing.ranks.iter().map(|rank| rank.median_ns).max().map(time)),
            cell(timing.transfer_ns.map(time)),
            cell(timing.bandwidth.algorithm_gb_s.map(significant)),
            cell(timing.bandwidth.bus_gb_s.map(significant)),
            cell(steps::late_ranks(timing, names)),
        ],
    })
}

/// What the template needs to show one profiled range, with its kernels, counters and caveats.
fn range(judged: &JudgedRange, names: Names) -> Value {
    let range = &judged.range;
    let mut facts = calls::facts(&range.facts, range.kernels.iter().map(|kernel| &kernel.name), names);
    facts.extend(range.passes().map(|passes| ("passes", passes.to_string())));
    facts.extend(judged.range_ns.map(|range_ns| ("range", time(range_ns))));
    facts.extend(judged.kernel_ns.map(|kernel_ns| ("kernel", time(kernel_ns))));
    facts.extend(judged.nvlink.as_ref().map(|bytes| ("NVLink", ranges::nvlink(bytes))));
    json!({
        "label": ranges::label(range),
        "kernels": Vec::from_iter(range.kernels.iter().map(|it| json!({"name": it.name.demangled, "launches": it.launches}))),
        "facts": Vec::from_iter(facts.iter().map(|(heading, text)| format!("{heading}: {text}"))),
        "notes": ranges::caveats(judged),
        "findings": Vec::from_iter(judged.findings.iter().map(figures::finding)),
        "figures": ranges::figure_rows(judged),
        "metrics": ranges::metric_rows(judged),
        // A range that `counters --each` has profiled is already summarised in that option's table on the page, so the
        // range's detailed section starts collapsed.
        "folded": range.is_one_of_each(),
    })
}
