//! `report --compare`: says what changed between two runs, and then shows their measurements side by side.
//!
//! The field names of [`Comparison`] and its rows are the keys of `--format json`.

mod figures;
mod watches;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::Serialize;

use self::figures::{FigureName, RunFigures, Section, Values};
use self::watches::{LEAST_CHANGE, MOST_CHANGES_TOLD, WatchedRun, Watches};
use super::words::numbers::share;
use crate::base::output::{self, cell};
use crate::cli::Format;
use crate::rundir::RunResults;

/// The measurements of two runs, paired by the call or the part of a training step that they describe.
#[derive(Serialize)]
pub struct Comparison {
    pub run: String,
    pub other_run: String,
    /// The sentences that say what changed from the other run to this one. The most important comes first.
    pub summary: Vec<String>,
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

    /// By which share of the larger value the two differ, if both runs have one.
    fn change(&self) -> Option<f64> {
        let (value, other) = self.value.zip(self.other_value)?;
        Some(if value == other { 0.0 } else { (value - other).abs() / value.abs().max(other.abs()) })
    }

    /// Whether the values are nanoseconds, which some versions of ncu call `nsecond`.
    fn is_time(&self) -> bool {
        matches!(self.unit.as_str(), "ns" | "nsecond")
    }

    fn readable(&self, number: f64) -> String {
        if self.is_time() { output::time(number as u64) } else { output::significant(number) }
    }

    /// The unit of a [`Self::readable`] number. A time has its own.
    fn unit_after_readable(&self) -> &str {
        if self.is_time() { "" } else { &self.unit }
    }

    fn sentence(&self) -> Option<String> {
        let shown = |number| format!("{} {}", self.readable(number), self.unit_after_readable()).trim_end().to_owned();
        let (now, before) = (shown(self.value?), shown(self.other_value?));
        Some(format!("{}: {} was {before} in the other run, and is {now} in this one.", self.subject, self.figure))
    }

    fn cells(&self, [value, other, ratio]: [String; 3], unit: &str) -> Vec<String> {
        let flags = Vec::from_iter(self.flags.iter().copied()).join(" ");
        vec![self.subject.clone(), self.figure.clone(), value, other, ratio, unit.into(), flags]
    }
}

impl Comparison {
    pub const COLUMNS: [&str; 7] = ["subject", "figure", "this run", "other run", "ratio", "unit", "flags"];

    /// Compares two runs, with a row for each quantity that either has measured. Fails if they have none in common.
    pub fn new(results: &RunResults, other_results: &RunResults) -> Result<Comparison> {
        let run = results.path.display().to_string();
        let other_run = other_results.path.display().to_string();
        let watched = WatchedRun::of(&results.report).zip(WatchedRun::of(&other_results.report));
        let watches = watched.map(|(own, other)| Watches::new(own, other));
        let mut figures = [RunFigures::of(&results.report), RunFigures::of(&other_results.report)];
        if let Some(watches) = &watches {
            add_watches(watches, &mut figures);
        }
        let [RunFigures(own), RunFigures(other)] = figures;
        let have_one_in_common = own.keys().any(|name| other.contains_key(name));
        ensure!(
            have_one_in_common,
            "{run} and {other_run} cannot be compared: they have no measurement of the same call in common"
        );
        let all_names = BTreeSet::from_iter(own.keys().chain(other.keys()));
        let rows: Vec<_> =
            all_names.into_iter().map(|name| ComparedFigure::new(name, own.get(name), other.get(name))).collect();
        let summary = watches.map_or_else(|| largest_changes(&rows), |watches| watches.sentences());
        Ok(Comparison { run, other_run, summary, rows })
    }

    /// The rows for people, in the order of [`Comparison::COLUMNS`]. Numbers are rounded, and a time has the unit that
    /// suits it.
    pub fn readable_cells(&self) -> Vec<Vec<String>> {
        let cells = |row: &ComparedFigure| {
            let [value, other] = [row.value, row.other_value].map(|it| cell(it.map(|number| row.readable(number))));
            row.cells([value, other, cell(row.ratio.map(output::significant))], row.unit_after_readable())
        };
        self.rows.iter().map(cells).collect()
    }

    /// The rows for CSV, with exact numbers.
    fn exact_cells(&self) -> impl Iterator<Item = Vec<String>> {
        self.rows.iter().map(|row| row.cells([row.value, row.other_value, row.ratio].map(cell), &row.unit))
    }

    /// Prints the comparison on standard output. The table has rounded numbers, and JSON and CSV have exact ones.
    pub fn print(&self, format: Format) -> Result<()> {
        match format {
            Format::Json => output::json(self),
            Format::Csv => {
                let header = Self::COLUMNS.map(String::from).to_vec();
                output::csv([header].into_iter().chain(self.exact_cells()))
            }
            Format::Table => {
                let mut table = output::table();
                table.set_header(Self::COLUMNS).add_rows(self.readable_cells());
                let text = format!(
                    "{}\n\nThis run:  {}\nOther run: {}\n\n{}\n",
                    self.summary.join("\n"),
                    self.run,
                    self.other_run,
                    table.trim_fmt()
                );
                output::result(output::plain(&text))
            }
        }
    }
}

/// Adds the mean step and the causes of `watches` to the figures of this run and of the other.
fn add_watches(watches: &Watches, figures: &mut [RunFigures; 2]) {
    for (at, figures) in figures.iter_mut().enumerate() {
        let mean_step_ns = watches.mean_step_ns().map(|pair| pair[at].round());
        if let Some(mean_step_ns) = mean_step_ns {
            figures.set(Section::Step, "step", "mean time", "ns", mean_step_ns);
        }
        for (kind, pair) in watches.causes() {
            match mean_step_ns {
                Some(_) => figures.set(Section::Causes, "cause, in a mean step", kind, "ns", pair[at].round()),
                None => figures.set(Section::Causes, "cause", kind, "% of the time", 100.0 * pair[at]),
            }
        }
    }
}

/// The summary of two runs that are not both of `explain`: the step's time if both have one, and then the figures that
/// differ most.
fn largest_changes(rows: &[ComparedFigure]) -> Vec<String> {
    let (step, others): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.subject == "step" && row.figure == "time");
    // A call that was timed once, or was timed or counted with its waiting, differs from run to run by chance.
    let of_chance = ["first_use", "includes_waiting", "waited", "passes_disagree"];
    let is_steady = |row: &&ComparedFigure| !of_chance.iter().any(|flag| row.flags.contains(flag));
    let mut changes = Vec::from_iter(others.into_iter().filter(is_steady).filter_map(|row| Some((row.change()?, row))));
    let has_steady_figures = !changes.is_empty();
    changes.retain(|(change, _)| *change >= LEAST_CHANGE);
    changes.sort_by(|(one, _), (other, _)| other.total_cmp(one));

    let told = step.into_iter().chain(changes.iter().take(MOST_CHANGES_TOLD).map(|(_, row)| *row));
    let mut all = Vec::from_iter(told.filter_map(ComparedFigure::sentence));
    if !has_steady_figures {
        all.push(
            "Each call that both runs have was timed only once, or includes waiting for peers, so it may differ by \
             chance."
                .into(),
        );
    } else if changes.is_empty() {
        all.push(format!("No stable measurement that both runs have differs by {} or more.", share(LEAST_CHANGE)));
    } else if changes.len() > MOST_CHANGES_TOLD {
        all.push(format!("{} measurements in all differ by {} or more.", changes.len(), share(LEAST_CHANGE)));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(figure: &str, unit: &str, value: f64, other_value: f64) -> ComparedFigure {
        ComparedFigure {
            subject: "allreduce".into(),
            figure: figure.into(),
            unit: unit.into(),
            value: Some(value),
            other_value: Some(other_value),
            ratio: Some(value / other_value),
            flags: BTreeSet::new(),
        }
    }

    #[test]
    fn people_get_times_in_units_that_suit_them_and_csv_gets_nanoseconds() {
        let rows = vec![row("transfer", "ns", 2_500_000.0, 12_500.0)];
        let comparison = Comparison { run: String::new(), other_run: String::new(), summary: Vec::new(), rows };
        assert_eq!(comparison.readable_cells()[0][2..6], ["2.5ms", "12.5µs", "200", ""]);
        assert_eq!(comparison.exact_cells().next().unwrap()[2..6], ["2500000", "12500", "200", "ns"]);
    }

    #[test]
    fn the_raw_counts_of_a_call_that_spun_are_not_told_as_a_change() {
        for flag in ["waited", "passes_disagree"] {
            let spun = ComparedFigure { flags: BTreeSet::from([flag]), ..row("smsp__inst_executed.sum", "", 1e8, 5e4) };
            assert!(largest_changes(&[spun])[0].ends_with("so it may differ by chance."), "{flag}");
        }
    }

    #[test]
    fn with_no_watch_the_steady_figures_that_differ_most_come_first() {
        let once = ComparedFigure { flags: BTreeSet::from(["first_use"]), ..row("time", "ns", 9e9, 1.0) };
        let alike = || row("warps", "%", 50.0, 51.0);
        assert_eq!(
            largest_changes(&[once, row("busbw", "GB/s", 90.0, 100.0), alike(), row("transfer", "ns", 3e6, 1e6)]),
            [
                "allreduce: transfer was 1.0ms in the other run, and is 3.0ms in this one.",
                "allreduce: busbw was 100 GB/s in the other run, and is 90.0 GB/s in this one.",
            ]
        );
        assert_eq!(largest_changes(&[alike()]), ["No stable measurement that both runs have differs by 5% or more."]);
    }
}
