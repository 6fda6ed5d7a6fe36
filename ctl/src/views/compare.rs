//! Shows the measurements of two runs side by side, for `report --compare`.
//!
//! The field names of [`Comparison`] and its rows are the keys of `--format json`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::Timing;
use serde::Serialize;

use super::words::counters::{figures, ranges};
use super::words::{calls, flags, numbers_of, steps};
use crate::base::output::{self, cell};
use crate::cli::Format;
use crate::rundir::RunResults;

/// The measurements of two runs, paired by the call or the part of a training step that they describe.
#[derive(Serialize)]
pub struct Comparison {
    pub run: String,
    pub other_run: String,
    rows: Vec<ComparedFigure>,
}

/// One measured quantity, such as the transfer time of one collective, with its value in each of two runs.
#[derive(Serialize)]
struct ComparedFigure {
    subject: String,
    figure: String,
    unit: String,
    /// The median of this quantity in the first run, or `None` if only the other run has measured it.
    value: Option<f64>,
    other_value: Option<f64>,
    /// `value` divided by `other_value`.
    ratio: Option<f64>,
    /// The names of the caveats, such as `shared_gpu`, that cast doubt on this quantity in either run.
    flags: BTreeSet<&'static str>,
}

/// The key by which a measured quantity of one run is paired with that of the other. It also gives the order of the
/// rows: those about the training step come before those about single calls.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct FigureName {
    section: Section,
    subject: String,
    figure: String,
    unit: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Section {
    Step,
    Calls,
}

/// The values that one run has of one quantity. There are several if the same call was measured more than once.
#[derive(Default)]
struct Values {
    all: Vec<f64>,
    flags: BTreeSet<&'static str>,
}

impl Values {
    /// The median of one run's values of a quantity. There must be at least one value.
    fn median(&self) -> f64 {
        let mut sorted = self.all.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }
}

/// All measurements of one run, by the key under which they are compared with those of another run.
#[derive(Default)]
struct RunFigures(BTreeMap<FigureName, Values>);

impl RunFigures {
    /// Collects the numbers to compare from a report: the parts of its training step, its timed calls and its profiled
    /// ranges.
    fn of(report: &Report) -> RunFigures {
        let mut figures = RunFigures::default();
        // Compare only the times that describe the whole job, which have no `rank`: the training step's duration, and
        // its breakdown averaged over all ranks.
        let times_of_the_whole_job = steps::all_times(&report.times).into_iter().filter(|time| time.rank.is_none());
        for time in times_of_the_whole_job {
            let name = FigureName {
                section: Section::Step,
                subject: time.subject,
                figure: time.name.into(),
                unit: "ns".into(),
            };
            figures.0.entry(name).or_default().all.push(time.time_ns as f64);
        }
        report.times.timings.iter().for_each(|timing| figures.add_timing(timing));
        report.ranges.iter().for_each(|range| figures.add_range(range, report.is_kernel_replay));
        figures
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
            self.add(&subject, &figure.name(), figures::unit(figure.unit), Some(figure.value), &flags);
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

impl ComparedFigure {
    /// Compares the values that two runs have of the quantity `name`. Either run may lack it.
    fn new(name: &FigureName, own: Option<&Values>, other: Option<&Values>) -> ComparedFigure {
        let FigureName { subject, figure, unit, .. } = name.clone();
        let value = own.map(Values::median);
        let other_value = other.map(Values::median);
        let ratio = value.zip(other_value).map(|(value, other)| value / other).filter(|ratio| ratio.is_finite());
        let flags = own.into_iter().chain(other).flat_map(|values| &values.flags).copied().collect();
        ComparedFigure { subject, figure, unit, value, other_value, ratio, flags }
    }
}

impl Comparison {
    pub const COLUMNS: [&str; 7] = ["subject", "figure", "this run", "other run", "ratio", "unit", "flags"];

    /// Compares two runs, with a row for each quantity that either has measured. Fails if they have none in common.
    pub fn new(results: &RunResults, other_results: &RunResults) -> Result<Comparison> {
        let run = results.path.display().to_string();
        let other_run = other_results.path.display().to_string();
        let RunFigures(own) = RunFigures::of(&results.report);
        let RunFigures(other) = RunFigures::of(&other_results.report);
        let have_one_in_common = own.keys().any(|name| other.contains_key(name));
        ensure!(have_one_in_common, "{run} and {other_run} have no figure of the same call in common");
        let all_names = BTreeSet::from_iter(own.keys().chain(other.keys()));
        let rows =
            all_names.into_iter().map(|name| ComparedFigure::new(name, own.get(name), other.get(name))).collect();
        Ok(Comparison { run, other_run, rows })
    }

    /// The rows of the comparison as cells of text, in the order of [`Comparison::COLUMNS`]. `show` formats each
    /// number.
    pub fn cells(&self, show: fn(f64) -> String) -> Vec<Vec<String>> {
        let cells = |row: &ComparedFigure| {
            let [value, other, ratio] = [row.value, row.other_value, row.ratio].map(|number| cell(number.map(show)));
            let flags = Vec::from_iter(row.flags.iter().copied()).join(" ");
            vec![row.subject.clone(), row.figure.clone(), value, other, ratio, row.unit.clone(), flags]
        };
        self.rows.iter().map(cells).collect()
    }

    /// Prints the comparison on standard output. The table has rounded numbers, and JSON and CSV have exact ones.
    pub fn print(&self, format: Format) -> Result<()> {
        match format {
            Format::Json => output::json(self),
            Format::Csv => {
                let header = Self::COLUMNS.map(String::from).to_vec();
                output::csv([header].into_iter().chain(self.cells(|number| number.to_string())))
            }
            Format::Table => {
                let mut table = output::table();
                table.set_header(Self::COLUMNS).add_rows(self.cells(output::significant));
                let text = format!("This run:  {}\nOther run: {}\n\n{}\n", self.run, self.other_run, table.trim_fmt());
                output::result(output::plain(&text))
            }
        }
    }
}
