//! Two runs side by side. The field names are the keys of `--format json`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::model::Report;
use super::{flags, step_text};
use crate::base::output::{self, cell};
use crate::cli::Format;

#[derive(Serialize)]
pub struct Comparison {
    pub run: String,
    pub other_run: String,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    subject: String,
    figure: String,
    unit: String,
    /// Null where that run lacks it.
    value: Option<f64>,
    other_value: Option<f64>,
    /// `value` over `other_value`.
    ratio: Option<f64>,
    /// Of either run.
    flags: BTreeSet<&'static str>,
}

/// By subject, figure and unit: each value, and its flags.
type Figures = BTreeMap<[String; 3], (Vec<f64>, BTreeSet<&'static str>)>;

fn figures(report: &Report) -> Figures {
    let mut figures = Figures::new();
    let mut add = |key: [&str; 3], value: Option<f64>, flags: &[&'static str]| {
        let Some(value) = value else { return };
        let known = figures.entry(key.map(String::from)).or_default();
        known.0.push(value);
        known.1.extend(flags);
    };
    for (_, subject, name, time) in step_text::figures(report).iter().filter(|(rank, ..)| rank.is_none()) {
        add([subject, name, "ns"], Some(*time as f64), &[]);
    }
    for timing in &report.timings {
        let subject = format!("{}, on ranks {}", timing.subject, timing.members);
        let flags = flags::names(&timing.flags);
        let slowest = timing.ranks.iter().map(|rank| rank.time_ns).max();
        add([&subject, "time of the slowest rank", "ns"], slowest.map(|time| time as f64), &flags);
        add([&subject, "transfer", "ns"], timing.transfer_ns.map(|time| time as f64), &flags);
        add([&subject, "busbw over the transfer", "GB/s"], timing.bandwidth.busbw_gb_s, &flags);
    }
    for range in &report.ranges {
        // Only the number of launches may differ: that can be what a change was for.
        let source = if report.kernel_replay { ", by kernel replay" } else { "" };
        let calls = if range.calls > 1 { format!(" and {} more", range.calls - 1) } else { String::new() };
        let among = range.nranks.map(|nranks| format!(" of {nranks}")).unwrap_or_default();
        let varying = range.call.filter(|_| range.varies()).map(|call| call.with_size_as(Some("varying".into())));
        let subject =
            format!("{}{calls}, rank {}{among}{source}", varying.as_deref().unwrap_or(range.subject()), range.rank);
        for figure in &range.figures {
            add([&subject, &figure.name, figure.unit], Some(figure.value), &flags::names(&range.flags));
        }
        // Where sizes vary, raw counts are of whichever size their pass had.
        for metric in range.metrics.iter().filter(|_| !range.varies()) {
            add([&subject, &metric.name, &metric.unit], metric.value.as_f64(), &flags::names(&range.flags));
        }
    }
    figures
}

impl Comparison {
    pub const COLUMNS: [&str; 7] = ["subject", "figure", "this run", "other run", "ratio", "unit", "flags"];

    pub fn new(report: &Report, other: &Report) -> Result<Comparison> {
        let (run, other_run) = (report.run.display().to_string(), other.run.display().to_string());
        let both = [report, other].map(figures);
        ensure!(
            both[0].keys().any(|key| both[1].contains_key(key)),
            "{run} and {other_run} have no figure of the same call in common"
        );
        let row = |key: &[String; 3]| {
            let [value, other_value] = both.each_ref().map(|figures| {
                let mut values = figures.get(key)?.0.clone();
                values.sort_by(f64::total_cmp);
                Some((values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0)
            });
            let ratio = value.zip(other_value).map(|(value, other)| value / other).filter(|ratio| ratio.is_finite());
            let flags =
                both.iter().filter_map(|figures| figures.get(key)).flat_map(|(_, flags)| flags).copied().collect();
            let [subject, figure, unit] = key.clone();
            Row { subject, figure, unit, value, other_value, ratio, flags }
        };
        let keys: BTreeSet<_> =
            both.iter().flat_map(BTreeMap::keys).map(|key| (!key[0].starts_with("step"), key)).collect();
        Ok(Comparison { rows: keys.into_iter().map(|(_, key)| row(key)).collect(), run, other_run })
    }

    /// The rows, with each number as `show` gives it.
    pub fn cells(&self, show: fn(f64) -> String) -> Vec<Vec<String>> {
        let cells = |row: &Row| {
            let [value, other, ratio] = [row.value, row.other_value, row.ratio].map(|number| cell(number.map(show)));
            let flags = row.flags.iter().copied().collect::<Vec<_>>().join(" ");
            vec![row.subject.clone(), row.figure.clone(), value, other, ratio, row.unit.clone(), flags]
        };
        self.rows.iter().map(cells).collect()
    }

    pub fn print(&self, format: Format) -> Result<()> {
        match format {
            Format::Json => output::json(self),
            Format::Csv => output::csv(
                [Self::COLUMNS.map(String::from).to_vec()].into_iter().chain(self.cells(|it| it.to_string())),
            ),
            Format::Table => {
                let mut table = output::table();
                table.set_header(Self::COLUMNS).add_rows(self.cells(output::significant));
                output::result(output::plain(&format!(
                    "This run:  {}\nOther run: {}\n\n{}\n",
                    self.run,
                    self.other_run,
                    table.trim_fmt()
                )))
            }
        }
    }
}
