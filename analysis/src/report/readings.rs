//! The counters that the job has collected by itself, and whether they are all that was asked for.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::note::{FailureKind, NoteKind};
use rangeshim_protocol::reading::{Reading, State};
use rangeshim_protocol::{Op, Selection};

use super::problems::{ProblemKind, Problems, Severity, Shortfall};
use super::records::{RankReading, RunRecords};
use crate::counters::{self, MeasuredRange, RangeNote};
use crate::job::{Job, LatestRequest};

/// A range for each reading that has a pass. Those of earlier requests are kept, and say that they are.
pub fn ranges(records: &RunRecords, latest: &LatestRequest) -> Vec<MeasuredRange> {
    let job = &records.job;
    let with_passes = in_order(records).into_iter().filter(|it| !it.reading.passes.is_empty());
    with_passes
        .map(|it @ RankReading { rank, reading }| {
            let mut range = counters::range_of_reading(job, *rank, reading);
            if !is_current(job, latest, it) {
                range.notes.push(RangeNote::OfAnEarlierRequest(reading.selection_serial));
            } else if reading.series.is_one_of_each && job.is_replaced(*rank) {
                range.notes.push(RangeNote::OfAnEarlierProcess);
            }
            range
        })
        .collect()
}

/// The readings that a report shows, by rank and then by age. It leaves out what `--each` began to read before it knew
/// the step. Whole rows of an earlier phase stay, unless all are broadcasts, with which a job hands out its weights.
fn in_order(records: &RunRecords) -> Vec<&RankReading> {
    let is_false_start = |reading: &Reading| reading.is_outside_step() && reading.state != State::Complete;
    let mut readings = Vec::from_iter(records.readings.iter().filter(|it| !is_false_start(&it.reading)));
    let is_broadcast = |it: &&RankReading| it.reading.range.call().is_some_and(|call| call.op == Op::Broadcast);
    let are_all_start_up = readings.iter().filter(|it| it.reading.is_outside_step()).all(is_broadcast);
    if are_all_start_up && readings.iter().any(|it| !it.reading.is_outside_step()) {
        readings.retain(|it| !it.reading.is_outside_step());
    }
    readings.sort_by_key(|it| (it.rank, it.reading.started));
    readings
}

/// Whether a reading answers the latest request, and the selectors that its rank has had last within that request.
fn is_current(job: &Job, latest: &LatestRequest, RankReading { rank, reading }: &RankReading) -> bool {
    // `rangeshim_arm` names its selectors by the time on the rank's own clock, so those of one rank have an order.
    let is_armed_anew = job.rank(*rank).is_some_and(|rank| {
        rank.journal.request == reading.request && rank.journal.selection_serial > reading.selection_serial
    });
    latest.is_answered_by(*rank, reading.request) && !is_armed_anew
}

/// Adds a problem for each selector whose readings are not all that it asks for, and for readings that were lost.
pub fn check(records: &RunRecords, latest: &LatestRequest, problems: &mut Problems) {
    let job = &records.job;
    check_for_lost_readings(records, problems);
    // A restarted rank carries on the work of the earlier one with its number, so the two are judged together.
    let mut of_selectors = BTreeMap::<_, Vec<&RankReading>>::new();
    for it @ RankReading { rank, reading } in in_order(records) {
        let world = job.successor_of(rank.world);
        of_selectors.entry((world, rank.number, reading.selection_serial, &reading.selector)).or_default().push(it);
        if !reading.dropped.is_empty() {
            problems.warn(ProblemKind::MetricsDropped(reading.dropped.clone()));
        }
    }
    for readings in of_selectors.values() {
        let last = readings[readings.len() - 1];
        let standing = Standing {
            is_running: job.rank(last.rank).is_some_and(|rank| rank.life.is_running()),
            is_current: is_current(job, latest, last),
        };
        if last.reading.series.is_one_of_each {
            let (own, earlier): (Vec<_>, Vec<_>) = readings.iter().partition(|it| it.rank == last.rank);
            check_rows_of_each(&earlier, Standing { is_running: false, is_current: false }, problems);
            check_rows_of_each(&own, standing, problems);
        } else {
            check_count(readings, standing, problems);
        }
    }
}

/// How the readings of one selector stand to the run's present.
#[derive(Clone, Copy)]
struct Standing {
    /// Whether their rank may still take passes.
    is_running: bool,
    /// Whether they answer the latest request. What an earlier one lacks is only a warning.
    is_current: bool,
}

/// Checks that one selector has as many complete `readings` on one rank as its `count=` asks for.
fn check_count(readings: &[&RankReading], standing: Standing, problems: &mut Problems) {
    let RankReading { rank, reading: last } = readings[readings.len() - 1];
    let complete = readings.iter().filter(|it| it.reading.state == State::Complete).count() as u64;
    let asked = last.selector.parse::<Selection>().ok().and_then(|selection| selection.total_ranges());
    // With `count=all` there is always one reading that the job's end cuts off.
    let is_short = complete < asked.unwrap_or(1);
    let severity = if is_short && standing.is_current { Severity::Error } else { Severity::Warning };
    match (shortfall(last, standing), asked) {
        (_, Some(_)) if !is_short => {}
        (Some(shortfall), _) => {
            problems.add(
                severity,
                ProblemKind::ReadingIncomplete { reading: Box::new(last.clone()), shortfall, more_rows: 0 },
            );
        }
        (None, Some(asked)) => {
            problems.add(
                severity,
                ProblemKind::TooFewResults { rank: *rank, selector: last.selector.clone(), complete, asked },
            );
        }
        (None, None) => {}
    }
}

/// Checks the `rows` of one `--each` on one rank. The first incomplete row stands for the others.
fn check_rows_of_each(rows: &[&RankReading], standing: Standing, problems: &mut Problems) {
    let has_a_result = rows.iter().any(|row| row.reading.state == State::Complete);
    let (excused, owed): (Vec<&Reading>, Vec<&Reading>) =
        rows.iter().map(|row| &row.reading).partition(|row| has_a_result && may_stay_incomplete(row));
    let severity_of_owed = if standing.is_current { Severity::Error } else { Severity::Warning };
    for (rows, severity) in [(owed, severity_of_owed), (excused, Severity::Warning)] {
        let mut incomplete = rows.into_iter().filter_map(|row| Some((row, shortfall(row, standing)?)));
        if let Some((first, shortfall)) = incomplete.next() {
            let more_rows = incomplete.count();
            problems.add(
                severity,
                ProblemKind::ReadingIncomplete { reading: Box::new(first.clone()), shortfall, more_rows },
            );
        }
    }
}

/// Whether a row of `--each` may lack its result. A kernel gets a row by coming twice, and need not be part of the step.
fn may_stay_incomplete(row: &Reading) -> bool {
    let failure = if let State::Failed(failure) = &row.state { Some(failure.kind) } else { None };
    match failure {
        Some(FailureKind::NoGpuWork) => true,
        Some(FailureKind::Other) => false,
        Some(FailureKind::JobEnded | FailureKind::TooRare) | None => row.series.per_step.is_none(),
    }
}

/// Why `reading` is not complete, if it is not.
fn shortfall(reading: &Reading, standing: Standing) -> Option<Shortfall> {
    match &reading.state {
        State::Complete => None,
        _ if reading.series.is_passed_over => Some(Shortfall::PassedOver),
        State::Failed(failure) => Some(Shortfall::Failed(failure.clone())),
        _ if standing.is_running => Some(Shortfall::UnderWay),
        _ => Some(Shortfall::JobEnded),
    }
}

/// A journal has its room from the start, so it can tell of passes whose readings a full disk did not take.
fn check_for_lost_readings(records: &RunRecords, problems: &mut Problems) {
    let with_readings: BTreeSet<_> = records.readings.iter().map(|it| it.rank).collect();
    for rank in records.job.ranks().iter().filter(|rank| !with_readings.contains(&rank.id)) {
        let has_passes = rank.journal.ranges.iter().any(|range| range.flags.has(Flags::PASS));
        let has_said_why = rank.journal.notes_of_request().iter().any(|note| note.kind == NoteKind::CountersUnsaved);
        if has_passes && !has_said_why {
            problems.fail(ProblemKind::PassesWithoutResult(rank.id));
        }
    }
}
