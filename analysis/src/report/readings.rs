//! Counters that the job has collected by itself, and whether they are all that was asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rangeshim_protocol::journal::{Flags, Liveness, Snapshot};
use rangeshim_protocol::note::{FailureKind, NoteKind};
use rangeshim_protocol::reading::{Reading, State};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Op, Selection, metrics};

use super::model::{Range, Report, Spread, Summary};
use super::passes::{number, range_of};
use crate::base::process_tree;
use crate::nvidia::ncu_csv::Metric;
use crate::rundir;

impl Report {
    /// Adds a range for each reading, and returns the ranks that have a reading which is not complete.
    pub(super) fn add_readings(&mut self, run: &Path, journals: &[Snapshot]) -> BTreeSet<u32> {
        let mut readings = Vec::new();
        for file in rundir::reading_files(run) {
            match Reading::read(&file) {
                Ok(reading) => readings.push(reading),
                Err(error) => self.errors.push(format!("{} cannot be read: {error}", file.display())),
            }
        }
        drop_false_starts(&mut readings);
        self.fail_for_lost_readings(&readings, journals);
        readings.sort_by_key(|reading| (reading.rank, reading.started));
        let latest = readings
            .iter()
            .map(|reading| reading.selection_serial)
            .chain(journals.iter().map(|it| it.selection_serial))
            .max();
        let latest_process: BTreeMap<_, _> = readings.iter().map(|it| (it.rank, process_of(it))).collect();
        let mut series = BTreeMap::<_, Vec<&Reading>>::new();
        for reading in &readings {
            series.entry((reading.rank, reading.selection_serial, &reading.selector)).or_default().push(reading);
            if !reading.dropped.is_empty() {
                self.warn(metrics::dropped_message(&reading.dropped));
            }
            let mut range = range_of(reading);
            let is_its = |it: &&Snapshot| writer_of(it) == process_of(reading) && it.identity.rank == reading.rank;
            if let Some(journal) = journals.iter().find(is_its) {
                range.set_group(journal, &self.groups);
            }
            if Some(reading.selection_serial) != latest {
                range.notes.push(earlier(reading.selection_serial));
            } else if reading.series.is_one_of_each && latest_process[&reading.rank] != process_of(reading) {
                range.notes.push("it is of an earlier process of this rank".into());
            }
            if !reading.passes.is_empty() {
                self.ranges.push(range);
            }
        }
        let writers: BTreeMap<_, _> = journals.iter().map(|it| (writer_of(it), it)).collect();
        for ((rank, request, selector), series) in series {
            let complete = series.iter().filter(|reading| reading.state == State::Complete).count() as u64;
            let asked = selector.parse::<Selection>().ok().and_then(|selection| selection.total_ranges());
            let last = series[series.len() - 1];
            let running = writers.get(&process_of(last)).is_some_and(|journal| is_running(journal));
            if last.series.is_one_of_each {
                let (own, earlier): (Vec<_>, Vec<_>) = series.iter().partition(|it| process_of(it) == process_of(last));
                self.note_incomplete_rows(&earlier, false, false);
                self.note_incomplete_rows(&own, running, Some(request) == latest);
                continue;
            }
            match shortfall(last, running) {
                _ if asked.is_some_and(|asked| complete >= asked) => {}
                // With `count=all` there is always one that the job's end cuts off.
                Some(why) if Some(request) == latest && (asked.is_some() || complete == 0) => self.errors.push(why),
                Some(why) => self.warn(why),
                None => {
                    let Some(asked) = asked else { continue };
                    let short = format!("`{selector}` has only {complete} of {asked} results on rank {rank}");
                    if Some(request) == latest { self.errors.push(short) } else { self.warn(short) }
                }
            }
        }
        readings.iter().filter(|reading| reading.state != State::Complete).map(|reading| reading.rank).collect()
    }

    /// A journal has its room from the start, so it can tell of readings that a full disk did not take.
    fn fail_for_lost_readings(&mut self, readings: &[Reading], journals: &[Snapshot]) {
        for journal in journals {
            let unsaved: Vec<_> = journal
                .notes
                .iter()
                .filter(|note| note.kind == NoteKind::CountersUnsaved)
                .map(|note| note.text.clone())
                .collect();
            let has_passes = journal.ranges.iter().any(|range| range.flags.has(Flags::PASS));
            let has_readings = readings.iter().any(|it| process_of(it) == writer_of(journal));
            if has_passes && !has_readings && unsaved.is_empty() {
                self.errors.push(format!(
                    "rank {} took passes of counters, and the run has no result of them",
                    journal.identity.rank
                ));
            }
            self.warnings.retain(|warning| !unsaved.contains(warning));
            self.errors.extend(unsaved);
        }
    }

    /// Of the readings of one `--each`. Kernels are found by coming twice, so some may well not come often enough.
    fn note_incomplete_rows(&mut self, readings: &[&Reading], running: bool, is_latest: bool) {
        let has_result = readings.iter().any(|reading| reading.state == State::Complete);
        let is_excused = |reading: &Reading| match &reading.state {
            State::Failed(why) if why.kind == FailureKind::NoGpuWork => true,
            State::Failed(why) if why.kind == FailureKind::Other => false,
            _ => reading.series.per_step.is_none(),
        };
        for excused in [false, true] {
            let some = readings.iter().filter(|reading| (has_result && is_excused(reading)) == excused);
            let mut reasons = some.filter_map(|reading| shortfall(reading, running));
            let message = match (reasons.next(), reasons.count() as u64) {
                (None, _) => continue,
                (Some(first), 0) => first,
                (Some(first), more) => format!("{first}. {} incomplete", counted(more, "more row is", "more rows are")),
            };
            if is_latest && !excused { self.errors.push(message) } else { self.warn(message) }
        }
    }
}

fn process_of(reading: &Reading) -> (&str, u32) {
    (&reading.host, reading.pid)
}

fn writer_of(journal: &Snapshot) -> (&str, u32) {
    (&journal.origin.host, journal.origin.pid)
}

/// Drops what `--each` began to read before it knew the step. Whole rows of an earlier phase stay, unless all are
/// broadcasts, with which a job hands out its weights.
fn drop_false_starts(readings: &mut Vec<Reading>) {
    readings.retain(|reading| !reading.is_outside_step() || reading.state == State::Complete);
    let is_broadcast = |reading: &Reading| reading.range.call().is_some_and(|call| call.op == Op::Broadcast);
    let is_start_up = readings.iter().filter(|reading| reading.is_outside_step()).all(is_broadcast);
    if is_start_up && readings.iter().any(|reading| !reading.is_outside_step()) {
        readings.retain(|reading| !reading.is_outside_step());
    }
}

fn earlier(request: u64) -> String {
    let time = jiff::Timestamp::from_nanosecond(request.into()).ok().filter(|_| request != 0);
    let when = time.map_or("the job's start".into(), |time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string());
    format!("it answers an earlier policy, of {when}")
}

pub fn unlike(reading: &Reading) -> String {
    format!(
        "{} or more later matches were other calls, so if this one is of start-up, avoid it with skip= or size=",
        reading.unlike
    )
}

pub(super) fn is_running(journal: &Snapshot) -> bool {
    journal.liveness != Liveness::Exited
        && (journal.origin.host != rundir::host() || process_tree::is_alive(journal.origin.pid))
}

/// Why a reading is not complete, if it is not.
fn shortfall(reading: &Reading, running: bool) -> Option<String> {
    let cause = match &reading.state {
        State::Complete => return None,
        _ if reading.series.is_passed_over => "its calls were passed over, and a warning says why",
        State::Failed(why) => &why.text,
        _ if running => "it is still under way",
        _ => "the job ended",
    };
    let (label, done, needed) = (reading.range.label(reading.rank), reading.passes.len(), reading.passes_needed);
    let too_short = cause.starts_with("the job ended");
    let advice = match () {
        () if too_short && needed == 0 && reading.took_turns => ". It was waiting for another rank on the same GPU",
        () if reading.unlike >= 8 => &format!(". {}", unlike(reading)),
        () if too_short => {
            ". Each pass takes another occurrence of the same call: run more steps, or ask for fewer metrics"
        }
        () if reading.range.launches == 0 && cause.contains("no GPU work") => {
            &format!(": {}", range_of(reading).why_empty())
        }
        () => "",
    };
    Some(match needed {
        0 => format!("`{label}` has no counters: {cause}{advice}"),
        _ => format!("`{label}` has {done} of its {}: {cause}{advice}", counted(needed.into(), "pass", "passes")),
    })
}

/// For each call with several complete results on one rank.
pub(super) fn summaries(ranges: &[Range]) -> Vec<Summary> {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for (at, range) in ranges.iter().enumerate() {
        let Some(counters) = range.counters.as_ref().filter(|it| it.missing.is_empty() && !it.varies && !it.each)
        else {
            continue;
        };
        groups.entry((range.rank, &counters.request, &counters.selector, range.subject())).or_default().push(at);
    }
    let spread = |members: &[usize], metric: &Metric| {
        let all = members.iter().flat_map(|at| &ranges[*at].metrics).filter(|other| other.name == metric.name);
        let mut values: Vec<_> = all.filter_map(|other| other.value.as_f64()).collect();
        values.sort_by(f64::total_cmp);
        let middle = (!values.is_empty()).then(|| (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0);
        let [median, min, max] = [middle, values.first().copied(), values.last().copied()].map(number);
        Spread { name: metric.name.clone(), median, min, max, unit: metric.unit.clone() }
    };
    let several = groups.into_iter().filter(|(_, members)| members.len() > 1);
    several
        .map(|((rank, .., subject), members)| Summary {
            label: format!("{subject} rank={rank}"),
            rank,
            results: members.iter().map(|at| ranges[*at].label.clone()).collect(),
            metrics: ranges[members[0]].metrics.iter().map(|metric| spread(&members, metric)).collect(),
            members,
        })
        .collect()
}
