//! A whole report as text: its conclusions, its profiled ranges, its timed calls, and what to do next.

use std::collections::HashSet;

use rangeshim_analysis::report::Report;

use super::{ranges, step, timings};
use crate::base::{output, shell};
use crate::rundir::RunResults;
use crate::views::each::EachTable;
use crate::views::words::{self, Names, causes, conclusions, next_steps};

const TIMINGS_SHOWN: usize = 20;
/// If `explain` got no kernel trace, it shows the times of NCCL calls instead. It shows only this many calls, because
/// its answer must still fit one screen.
const TIMINGS_SHOWN_BY_EXPLAIN: usize = 1;

/// The text that `rangeshim report` prints by default.
pub fn report(results: &RunResults) -> String {
    let report = &results.report;
    // Each paragraph ends in a newline, and an empty line stands between two.
    let mut paragraphs = Vec::new();
    paragraphs.push(lines(conclusions::conclusions(report)));
    paragraphs.extend(report.times.watch.as_ref().map(|watch| lines(causes::coverage(watch, report))));
    paragraphs.extend(report.times.watch.as_ref().and_then(step::phases_table));
    paragraphs.extend(range_paragraphs(report));
    paragraphs.extend(time_paragraphs(results));
    if report.ranges.iter().any(|it| !it.range.metrics.is_empty() && it.range.is_one_of_each()) {
        paragraphs.push(lines([words::counters::ranges::EACH_FOOTNOTE]));
    }
    paragraphs.extend(words::counters::ranges::footnotes(report).into_iter().map(|note| lines([note])));
    if results.ran_over_stand_ins() {
        paragraphs.push(lines([conclusions::STAND_INS]));
    }
    // List Nsight Compute's report files. All profiled ranges of one rank are in one file, and the ranges are sorted by
    // rank, so `dedup` removes every repeat.
    let mut ncu_reports = Vec::from_iter(report.ranges.iter().filter_map(|it| Some(&it.range.ncu()?.report)));
    ncu_reports.dedup();
    paragraphs.push(lines(ncu_reports.iter().map(|file| format!("Nsight Compute report: {}", file.display()))));
    paragraphs
        .push(lines(results.nsys_reports.iter().map(|file| format!("Nsight Systems report: {}", file.display()))));
    paragraphs.extend(next_step(results));
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    output::plain(&paragraphs.join("\n"))
}

fn lines(all: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    all.into_iter().map(|line| format!("{line}\n")).collect()
}

/// A paragraph for each profiled range, one for each summary over repeated ranges, and one for the table of `--each`.
fn range_paragraphs(report: &Report) -> Vec<String> {
    let names = Names::of(&report.job);
    // If one call's counters were collected several times, a summary table has each metric's median and extremes. The
    // profiled ranges in such a summary are then only described, without metrics of their own.
    let summarised_ranges: HashSet<_> = report.summaries.iter().flat_map(|summary| &summary.members).collect();
    let mut paragraphs = Vec::new();
    for (at, judged) in report.ranges.iter().enumerate().filter(|(_, it)| !it.range.is_one_of_each()) {
        let numbers = if summarised_ranges.contains(&at) { String::new() } else { ranges::numbers(judged) };
        paragraphs.push(ranges::description(judged, names) + &numbers);
    }
    paragraphs.extend(report.summaries.iter().map(|summary| ranges::summary(summary, &report.ranges)));
    paragraphs.extend(EachTable::of(&report.ranges).as_ref().map(ranges::each));
    paragraphs
}

/// The report's paragraphs on time, which are the first of these that applies:
///
/// - If `rangeshim explain` has found a training step, its breakdown.
/// - If no NCCL call was timed, a line that says so, or nothing if the report has profiled ranges or errors.
/// - A paragraph for each timed call, up to a limit, with those that took most time first.
fn time_paragraphs(results: &RunResults) -> Vec<String> {
    let report = &results.report;
    let timings = &report.times.timings;
    if let Some(explained) = &report.times.step {
        return step::paragraphs(report, explained);
    }
    if timings.is_empty() {
        let nothing = match report.is_under_way {
            // The line that says that nothing was measured is left out if the report has profiled ranges or errors to
            // show.
            _ if !report.ranges.is_empty() || report.has_failed() => return Vec::new(),
            true if !results.has_a_request => return vec![lines([nothing_requested(results)])],
            true => {
                "Nothing has been measured yet, and the job is still running. A new policy can take a minute to give \
                 results, so run `rangeshim report` again soon."
            }
            false => "Nothing was measured: this run made no profiler range, and timed no call.",
        };
        return vec![lines([nothing])];
    }
    let is_of_explain = report.times.watch.is_some();
    let shown = if is_of_explain { TIMINGS_SHOWN_BY_EXPLAIN } else { TIMINGS_SHOWN };
    let names = Names::of(&report.job);
    let mut paragraphs = Vec::from_iter(timings.iter().take(shown).map(|timing| timings::timing(timing, names)));
    if timings.len() > shown {
        paragraphs
            .push(format!("{} more, which took less time, are in --format json and csv.\n", timings.len() - shown));
    }
    paragraphs.push(lines([words::steps::TIMINGS_FOOTNOTE]));
    paragraphs
}

/// Says that a running job has been asked for nothing, and how to ask it, if it can be asked.
fn nothing_requested(results: &RunResults) -> String {
    let how_to_ask = match results.manifest.as_ref().map(|manifest| &manifest.policy_file) {
        Some(Some(file)) => {
            format!("To see where its time goes, run `rangeshim policy set {} --explain`.", shell::path(file))
        }
        Some(None) => "It was started without --policy, so it cannot be asked now.".into(),
        None => "If it was started with RANGESHIM_POLICY, ask it with `rangeshim policy set FILE --explain`.".into(),
    };
    format!(
        "The job is running, and no measurement has been requested. {how_to_ask}\n\
         To see where each rank is, run `rangeshim status {}`.",
        shell::path(&results.path)
    )
}

/// The last paragraph after `explain`, which says what to do about the largest cause.
fn next_step(results: &RunResults) -> Option<String> {
    let next = next_steps::first(results)?;
    let sharing_note = words::steps::sharing_note(&results.report.job).map(String::from);
    Some(lines(sharing_note.into_iter().chain(next.purpose).chain([next.text])))
}
