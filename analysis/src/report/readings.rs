//! The counters that the job has collected by itself, and whether they are all that was asked for.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::note::{FailureKind, NoteKind};
use rangeshim_protocol::reading::{Reading, State};
use rangeshim_protocol::{Op, Selection};

use super::problems::{ProblemKind, Problems, Severity, Shortfall};
use super::records::{RankReading, RunRecords};
use crate::counters::{self, MeasuredRange, RangeNote};
use crate::job::Job;
use crate::requests::LatestRequest;

/// A range for each reading (one result of in-job counter collection) that has at least one pass. Those taken for an
/// earlier profiling request are kept, with a caveat that says so.
pub fn ranges(records: &RunRecords, latest: &LatestRequest) -> Vec<MeasuredRange> {
    let job = &records.job;
    let with_passes = in_order(records).into_iter().filter(|it| !it.reading.passes.is_empty());
    with_passes
        .map(|it @ RankReading { rank, reading }| {
            let mut range = counters::range_of_reading(job, *rank, reading);
            if !is_current(job, latest, it) {
                range.notes.push(RangeNote::OfAnEarlierRequest(reading.selection_serial));
            } else if reading.series.is_one_of_each && job.is_replaced(*rank) {
                // Under `--each`, a restarted rank measures every call anew. So the results of the process that it has
                // replaced get a caveat that says so.
                range.notes.push(RangeNote::OfAnEarlierProcess);
            }
            range
        })
        .collect()
}

/// The readings (results of in-job counter collection) that a report shows, by rank and then by age.
///
/// `--each` measures every distinct call, and some prove not to be in the training step (`is_outside_step`). Their
/// readings are dropped if incomplete. The complete ones are dropped too if all are broadcasts, with which a job hands
/// out its weights at start-up, unless nothing else would be left to show.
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

/// Whether a result of counter collection was taken for the latest profiling request, and with the selectors that its
/// rank had last within that request.
fn is_current(job: &Job, latest: &LatestRequest, RankReading { rank, reading }: &RankReading) -> bool {
    // Whether the job has replaced this rank's selectors, by calling `rangeshim_arm`, since these counters were
    // collected. `selection_serial` is then the time of that call on the rank's own clock, so a greater one is later.
    let is_armed_anew = job.rank(*rank).is_some_and(|rank| {
        rank.journal.request == reading.request && rank.journal.selection_serial > reading.selection_serial
    });
    latest.is_answered_by(*rank, reading.request) && !is_armed_anew
}

/// Adds a problem for each selector that has fewer complete counter results than it asks for, and for counter results
/// that were lost.
pub fn check(records: &RunRecords, latest: &LatestRequest, problems: &mut Problems) {
    let job = &records.job;
    check_for_lost_readings(records, problems);
    // A restarted rank carries on the work of the earlier process with the same rank number, so the two are judged
    // together.
    let mut of_selectors = BTreeMap::<_, Vec<&RankReading>>::new();
    for it @ RankReading { rank, reading } in in_order(records) {
        // If a restart has replaced the launch that this rank belongs to, its results count for the launch that
        // replaced it.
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
        // `--each` collects counters for every distinct call, so there is no `count=` to reach, and each row is checked
        // instead. Rows that the rank left incomplete before a restart get only a warning.
        if last.reading.series.is_one_of_each {
            let (own, earlier): (Vec<_>, Vec<_>) = readings.iter().partition(|it| it.rank == last.rank);
            check_rows_of_each(&earlier, Standing { is_running: false, is_current: false }, problems);
            check_rows_of_each(&own, standing, problems);
        } else {
            check_count(readings, standing, problems);
        }
    }
}

/// Whether one selector's counter results may still grow, and whether they are still the ones asked for.
#[derive(Clone, Copy)]
struct Standing {
    /// Whether the rank is still running, and so may take more passes of counter collection.
    is_running: bool,
    /// Whether the results are for the latest profiling request. What an earlier request lacks is only a warning.
    is_current: bool,
}

/// Adds a problem if one selector has fewer complete counter results on one rank than its `count=` asks for. `readings`
/// are its results, the oldest first. Too few is an error, or only a warning if the selector has since been replaced
/// (`standing.is_current` is false).
fn check_count(readings: &[&RankReading], standing: Standing, problems: &mut Problems) {
    let RankReading { rank, reading: last } = readings[readings.len() - 1];
    let complete = readings.iter().filter(|it| it.reading.state == State::Complete).count() as u64;
    let asked = last.selector.parse::<Selection>().ok().and_then(|selection| selection.total_ranges());
    // Whether there are fewer complete counter results than the selector's `count=` asks for. Under `count=all`
    // (`asked` is `None`) one is enough, since the job's end interrupts the last collection.
    let is_short = complete < asked.unwrap_or(1);
    let severity = if is_short && standing.is_current { Severity::Error } else { Severity::Warning };
    // Report an incomplete last result with its reason. If the last is complete but there are too few, report their
    // number. Nothing is reported once a numeric `count=` is met, but under `count=all` an incomplete last result
    // always is.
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

/// Checks that the `rows` of counters that one `--each` has collected on one rank are complete. Only the first
/// incomplete row of each severity is reported, with a count of the others.
fn check_rows_of_each(rows: &[&RankReading], standing: Standing, problems: &mut Problems) {
    let has_a_result = rows.iter().any(|row| row.reading.state == State::Complete);
    // Split the rows (one for each distinct call or kernel) by whether missing counters are only a warning (`excused`)
    // or may be an error (`owed`). A row is excused if it has no GPU work or may never come again, provided that some
    // row is complete.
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

/// Whether it is no error that `row`, one distinct call or kernel that `--each` measures, lacks its counters. That is
/// so if it has no GPU work to count. It is also so if it did not come often enough, and is not known to be part of the
/// training step: any kernel that is launched twice gets a row, and may never come again. Any other failure is an
/// error.
fn may_stay_incomplete(row: &Reading) -> bool {
    let failure = if let State::Failed(failure) = &row.state { Some(failure.kind) } else { None };
    match failure {
        Some(FailureKind::NoGpuWork) => true,
        Some(FailureKind::Other) => false,
        // The call did not occur often enough to collect all its counters, or has not yet. That is excused only if it
        // is not known how often the call occurs in a training step.
        Some(FailureKind::JobEnded | FailureKind::TooRare) | None => row.series.per_step.is_none(),
    }
}

/// Why the collection of counters in `reading` is not complete, if it is not.
fn shortfall(reading: &Reading, standing: Standing) -> Option<Shortfall> {
    match &reading.state {
        State::Complete => None,
        // The preloaded library collected no counters at the measured call's latest occurrence, because it could not
        // open a profiler range there.
        _ if reading.series.is_passed_over => Some(Shortfall::PassedOver),
        State::Failed(failure) => Some(Shortfall::Failed(failure.clone())),
        _ if standing.is_running => Some(Shortfall::UnderWay),
        _ => Some(Shortfall::JobEnded),
    }
}

/// Adds an error for each rank whose journal shows passes of counter collection, but which has saved no counters and
/// has not said why. A journal is preallocated, so it is written even when a full disk takes no other file.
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
