//! Collects the numbers of one run, under names by which they can be paired with those of another.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::Timing;

use crate::views::words::counters::{figures, ranges};
use crate::views::words::{calls, flags, numbers_of, steps};

/// The key by which a measured quantity of one run is paired with that of the other. It also gives the order of the
/// rows: those about the training step come before those about single calls.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FigureName {
    pub section: Section,
    pub subject: String,
    pub figure: String,
    pub unit: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Step,
    Causes,
    Calls,
}

/// The values that one run has of one quantity. There are several if the same call was measured more than once.
#[derive(Default)]
pub struct Values {
    all: Vec<f64>,
    pub flags: BTreeSet<&'static str>,
}

impl Values {
    /// The median of one run's values of a quantity. There must be at least one value.
    pub fn median(&self) -> f64 {
        let mut sorted = self.all.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }
}

/// All measurements of one run, by the key under which they are compared with those of another run.
#[derive(Default)]
pub struct RunFigures(pub BTreeMap<FigureName, Values>);

impl RunFigures {
    /// Collects the numbers to compare from a report: the parts of its training step, its timed calls and its profiled
    /// ranges.
    pub fn of(report: &Report) -> RunFigures {
        let mut figures = RunFigures::default();
        // Compare only the times that describe the whole job, which have no `rank`: the training step's duration, and
        // its breakdown averaged over all ranks.
        let times_of_the_whole_job = steps::all_times(&report.times).into_iter().filter(|time| time.rank.is_none());
        // Totals over the whole watch say nothing of speed, so they are left out.
        for time in times_of_the_whole_job.filter(|time| !matches!(time.subject.as_str(), "watch" | "cause")) {
            figures.set(Section::Step, &time.subject, time.name, "ns", time.time_ns as f64);
        }
        report.times.timings.iter().for_each(|timing| figures.add_timing(timing));
        report.ranges.iter().for_each(|range| figures.add_range(range, report.is_kernel_replay));
        figures
    }

    /// Sets a quantity of which a run has only one value, and no caveats.
    pub fn set(&mut self, section: Section, subject: &str, figure: &str, unit: &str, value: f64) {
        let name = FigureName { section, subject: subject.into(), figure: figure.into(), unit: unit.into() };
        self.0.insert(name, Values { all: vec![value], flags: BTreeSet::new() });
    }

    /// Adds one measured quantity, named `figure`, of the call that `subject` describes, if it has a `value`.
    fn add(&mut self, subject: &str, figure: &str, unit: &str, value: Option<f64>, flags: &[&'static str]) {
        let Some(value) = value else { return };
        let name =
            FigureName { section: Section::Calls, subject: subject.into(), figure: figure.into(), unit: unit.into() };
        // A run may have measured the same NCCL call several times. All the values are collected, and their median is
        // what gets compared with the other run.
        let values = self.0.entry(name).or_default();
        values.all.push(value);
        values.flags.extend(flags);
    }

    /// Adds three numbers of a timed NCCL call: the slowest rank's time, the time of the transfer without waiting, and
    /// the bus bandwidth over that transfer.
    fn add_timing(&mut self, timing: &Timing) {
        // The two runs' timings are paired by a text that includes their ranks. That text has only rank numbers, and
        // not which set of separately numbered ranks (world) they are in, since two runs of one job may order those
        // sets differently.
        let ranks = numbers_of(timing.ranks.iter().map(|own| own.rank));
        let subject = format!("{}, on ranks {ranks}", calls::subject(&timing.key, timing.sizes));
        let flags = flags::timing_flag_names(&timing.flags);
        let slowest_ns = timing.ranks.iter().map(|rank| rank.median_ns).max();
        self.add(&subject, "time of the slowest rank", "ns", slowest_ns.map(|time| time as f64), &flags);
        self.add(&subject, "transfer", "ns", timing.transfer_ns.map(|time| time as f64), &flags);
        self.add(&subject, "busbw over the transfer", "GB/s", timing.bandwidth.bus_gb_s, &flags);
    }

    /// Adds the raw counters of one profiled range, and the values derived from them.
    fn add_range(&mut self, judged: &JudgedRange, is_kernel_replay: bool) {
        let range = &judged.range;
        // The two runs' measurements are paired by this text. It mentions ncu's kernel replay if that was used, so that
        // counters from kernel replay are never compared with counters that were collected in another way.
        let mut subject = range_subject(judged);
        if is_kernel_replay {
            subject += ", by kernel replay";
        }
        let flags = flags::range_flag_names(judged.flags.iter().copied());
        for figure in &judged.figures {
            self.add(&subject, &figure.name(), figures::unit(figure.unit), figure.value, &flags);
        }
        // If the call's size varied between the passes of counter collection, the raw counters belong to different
        // sizes, and cannot be compared with another run's.
        if !range.varies() {
            for metric in &range.metrics {
                self.add(&subject, &metric.name, &metric.unit, metric.value.as_f64(), &flags);
            }
        }
    }
}

/// The text by which a profiled range is paired with one of another run: its first call, how many more calls it holds,
/// and its rank. Its kernel launches are left out, because changing those may be the very purpose of the second run.
fn range_subject(JudgedRange { range, .. }: &JudgedRange) -> String {
    let mut subject = match range.call() {
        // A call of varying size is named without its least and greatest size, since the other run's may differ.
        Some(call) if range.varies() => call.with_size_as(Some("varying".into())),
        _ => ranges::subject(range),
    };
    if range.recorded.calls > 1 {
        subject += &format!(" and {} more", range.recorded.calls - 1);
    }
    subject += &format!(", rank {}", range.rank.number);
    if let Some(call) = range.call() {
        subject += &format!(" of {}", call.nranks);
    }
    subject
}
