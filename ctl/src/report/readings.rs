//! Counters that the job has collected by itself, and whether they can be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rangeshim_protocol::journal::{Liveness, Snapshot};
use rangeshim_protocol::reading::{self, Reading, State};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Selection, metrics};
use serde_json::Value;

use super::flags::RangeFlag;
use super::judge;
use super::model::{Counters, Range, Report, Spread, Summary};
use crate::base::{output, process_tree};
use crate::nvidia::ncu_csv::Metric;
use crate::rundir;

/// Passes disagree if the longest took twice the shortest, and longer by more than launches jitter.
const JITTER_NS: u64 = 50_000;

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
        readings.sort_by_key(|reading| (reading.rank, reading.started));
        let latest = readings.iter().map(|reading| reading.request).chain(journals.iter().map(|it| it.request)).max();
        let mut series = BTreeMap::<_, Vec<&Reading>>::new();
        for reading in &readings {
            series.entry((reading.rank, reading.request, &reading.selector)).or_default().push(reading);
            if !reading.dropped.is_empty() {
                self.warn(metrics::dropped_message(&reading.dropped));
            }
            let mut range = range_of(reading);
            let is_its = |it: &&Snapshot| {
                (it.origin.pid, it.identity.rank) == (reading.pid, reading.rank) && it.origin.host == reading.host
            };
            if let Some(journal) = journals.iter().find(is_its) {
                range.set_group(journal, &self.groups);
            }
            if Some(reading.request) != latest {
                range.notes.push(earlier(reading.request));
            }
            if !reading.passes.is_empty() {
                self.ranges.push(range);
            }
        }
        let writers: BTreeMap<_, _> = journals.iter().map(|it| ((&it.origin.host, it.origin.pid), it)).collect();
        for ((rank, request, selector), series) in series {
            let complete = series.iter().filter(|reading| reading.state == State::Complete).count() as u64;
            let asked = selector.parse::<Selection>().ok().and_then(|selection| selection.total_ranges());
            let last = series[series.len() - 1];
            let running = writers.get(&(&last.host, last.pid)).is_some_and(|journal| is_running(journal));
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

fn is_running(journal: &Snapshot) -> bool {
    journal.liveness != Liveness::Exited
        && (journal.origin.host != rundir::host() || process_tree::is_alive(journal.origin.pid))
}

/// Why a reading is not complete, if it is not.
fn shortfall(reading: &Reading, running: bool) -> Option<String> {
    let cause = match &reading.state {
        State::Complete => return None,
        State::Failed(why) => why,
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

fn range_of(reading: &Reading) -> Range {
    let mut range = Range::of_rank(reading.rank, Liveness::Exited, &reading.range);
    let times: Vec<_> = reading.passes.iter().filter_map(|pass| pass.time_ns).collect();
    let (shortest, longest) = (times.iter().copied().min().unwrap_or(0), times.iter().copied().max().unwrap_or(0));
    let (first, last) = (output::time(shortest), output::time(longest));
    // Between several launches, the GPU may also compute, or wait for its own host.
    let is_one_launch = range.calls != 0 && range.launches == 1;
    let doubts = [
        (
            RangeFlag::PassesDisagree,
            longest > 2 * shortest && longest - shortest > JITTER_NS,
            format!(
                "its passes disagree: they took {first} to {last}. Waiting for a peer swamps the counts of a slow one"
            ),
        ),
        (
            RangeFlag::Waited,
            is_one_launch && longest as f64 > judge::longest_ns(range.call, reading.bytes),
            format!(
                "it took up to {last}, too long for its size: it waited for a peer or a slow link, and its counts include the spinning"
            ),
        ),
        (
            RangeFlag::WaitingUnknown,
            range.calls != 0 && !is_one_launch,
            "it holds several launches, so its time cannot tell whether one waited for a peer".into(),
        ),
        (RangeFlag::MixedKernels, reading.mixed_kernels, "its passes did not all launch the same kernels".into()),
        (
            RangeFlag::Incomplete,
            !reading.pending.is_empty(),
            format!(
                "{} left out, because passes are missing",
                counted(reading.pending.len() as u64, "metric is", "metrics are")
            ),
        ),
    ];
    let (flags, notes): (_, Vec<_>) =
        doubts.into_iter().filter(|doubt| doubt.1).map(|(flag, _, note)| (flag, note)).unzip();
    range.notes.extend(notes);
    let metric = |found: &reading::Value| Metric {
        name: found.name.clone(),
        value: number(found.value),
        unit: found.unit.clone(),
    };
    (range.metrics, range.passes) = (reading.metrics.iter().map(metric).collect(), Some(reading.passes.len() as u32));
    range.counters = Some(Counters {
        request: reading.request.to_string(),
        selector: reading.selector.clone(),
        passes_needed: reading.passes_needed,
        occurrences: reading.passes.iter().map(|pass| pass.occurrence).collect(),
        pass_times_ns: reading.passes.iter().map(|pass| pass.time_ns).collect(),
        missing: reading.pending.clone(),
        flags,
        cupti: reading.cupti.as_ref().map(|path| path.display().to_string()),
    });
    range
}

/// Whole numbers stay whole, as in ncu's results.
fn number(value: Option<f64>) -> Value {
    match value {
        Some(value) if value.fract() == 0.0 && value.abs() < 1e15 => (value as i64).into(),
        other => other.into(),
    }
}

/// For each call with several complete results on one rank.
pub(super) fn summaries(ranges: &[Range]) -> Vec<Summary> {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for (at, range) in ranges.iter().enumerate() {
        let Some(counters) = range.counters.as_ref().filter(|counters| counters.missing.is_empty()) else { continue };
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
