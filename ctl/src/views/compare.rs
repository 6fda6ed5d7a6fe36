//! Two runs side by side. The field names of [`Comparison`] and its rows are the keys of `--format json`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::Timing;
use serde::Serialize;

use super::words::{Names, calls, figures, flags, ranges, steps};
use crate::base::output::{self, cell};
use crate::cli::Format;
use crate::rundir::RunResults;

#[derive(Serialize)]
pub struct Comparison {
    pub run: String,
    pub other_run: String,
    rows: Vec<ComparedFigure>,
}

#[derive(Serialize)]
struct ComparedFigure {
    subject: String,
    figure: String,
    unit: String,
    /// Null where that run lacks the figure.
    value: Option<f64>,
    other_value: Option<f64>,
    /// `value` divided by `other_value`.
    ratio: Option<f64>,
    /// The flags that the figure has in either run.
    flags: BTreeSet<&'static str>,
}

/// What a figure must have in both runs to be compared. The step's own figures sort first.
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

/// The values that one run has of a figure. A call with several results has several.
#[derive(Default)]
struct Values {
    all: Vec<f64>,
    flags: BTreeSet<&'static str>,
}

impl Values {
    fn median(&self) -> f64 {
        let mut sorted = self.all.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }
}

/// All figures of one run.
#[derive(Default)]
struct RunFigures(BTreeMap<FigureName, Values>);

impl RunFigures {
    fn of(report: &Report) -> RunFigures {
        let mut figures = RunFigures::default();
        for time in steps::all_times(&report.times).into_iter().filter(|time| time.rank.is_none()) {
            let name = FigureName {
                section: Section::Step,
                subject: time.subject,
                figure: time.name.into(),
                unit: "ns".into(),
            };
            figures.0.entry(name).or_default().all.push(time.time_ns as f64);
        }
        report.times.timings.iter().for_each(|timing| figures.add_timing(timing, Names::of(&report.job)));
        report.ranges.iter().for_each(|range| figures.add_range(range, report.is_kernel_replay));
        figures
    }

    /// Adds one figure of a call, if it has a `value`.
    fn add(&mut self, subject: &str, figure: &str, unit: &str, value: Option<f64>, flags: &[&'static str]) {
        let Some(value) = value else { return };
        let name =
            FigureName { section: Section::Calls, subject: subject.into(), figure: figure.into(), unit: unit.into() };
        let values = self.0.entry(name).or_default();
        values.all.push(value);
        values.flags.extend(flags);
    }

    fn add_timing(&mut self, timing: &Timing, names: Names) {
        let subject =
            format!("{}, on ranks {}", calls::subject(&timing.key, timing.sizes), steps::timed_ranks(timing, names));
        let flags = flags::timing_flag_names(&timing.flags);
        let slowest_ns = timing.ranks.iter().map(|rank| rank.median_ns).max();
        self.add(&subject, "time of the slowest rank", "ns", slowest_ns.map(|time| time as f64), &flags);
        self.add(&subject, "transfer", "ns", timing.transfer_ns.map(|time| time as f64), &flags);
        self.add(&subject, "busbw over the transfer", "GB/s", timing.bandwidth.bus_gb_s, &flags);
    }

    /// A range is compared with one that holds the same calls. Its launches may differ: that can be what a change was for.
    fn add_range(&mut self, judged: &JudgedRange, is_kernel_replay: bool) {
        let range = &judged.range;
        let mut subject = match range.call() {
            Some(call) if range.varies() => call.with_size_as(Some("varying".into())),
            _ => ranges::subject(range),
        };
        if range.recorded.calls > 1 {
            subject += &format!(" and {} more", range.recorded.calls - 1);
        }
        subject +=
            &format!(", rank {}{}", range.rank.number, cell(range.call().map(|call| format!(" of {}", call.nranks))));
        if is_kernel_replay {
            subject += ", by kernel replay";
        }
        let flags = flags::range_flag_names(judged.flags.iter().copied());
        for figure in &judged.figures {
            self.add(&subject, &figure.name(), figures::unit(figure.unit), Some(figure.value), &flags);
        }
        // Where sizes vary, raw counts are of whichever size their pass had, and cannot be compared.
        if !range.varies() {
            range.metrics.iter().for_each(|it| self.add(&subject, &it.name, &it.unit, it.value.as_f64(), &flags));
        }
    }
}

impl Comparison {
    pub const COLUMNS: [&str; 7] = ["subject", "figure", "this run", "other run", "ratio", "unit", "flags"];

    pub fn new(results: &RunResults, other_results: &RunResults) -> Result<Comparison> {
        let [run, other_run] = [results, other_results].map(|it| it.path.display().to_string());
        let [RunFigures(own), RunFigures(other)] = [results, other_results].map(|it| RunFigures::of(&it.report));
        let have_one_in_common = own.keys().any(|name| other.contains_key(name));
        ensure!(have_one_in_common, "{run} and {other_run} have no figure of the same call in common");
        let compare = |name: &FigureName| {
            let [value, other_value] = [&own, &other].map(|figures| figures.get(name).map(Values::median));
            let FigureName { subject, figure, unit, .. } = name.clone();
            ComparedFigure {
                subject,
                figure,
                unit,
                value,
                other_value,
                ratio: value.zip(other_value).map(|(value, other)| value / other).filter(|ratio| ratio.is_finite()),
                flags: own.get(name).into_iter().chain(other.get(name)).flat_map(|it| &it.flags).copied().collect(),
            }
        };
        let rows = BTreeSet::from_iter(own.keys().chain(other.keys())).into_iter().map(compare).collect();
        Ok(Comparison { run, other_run, rows })
    }

    /// The rows as text, with each number as `show` gives it.
    pub fn cells(&self, show: fn(f64) -> String) -> Vec<Vec<String>> {
        let cells = |row: &ComparedFigure| {
            let [value, other, ratio] = [row.value, row.other_value, row.ratio].map(|number| cell(number.map(show)));
            let flags = Vec::from_iter(row.flags.iter().copied()).join(" ");
            vec![row.subject.clone(), row.figure.clone(), value, other, ratio, row.unit.clone(), flags]
        };
        self.rows.iter().map(cells).collect()
    }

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
