//! Reads the CSV of ncu's details page, which has a row for each metric of each range.

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Number, Value};

/// The arguments that make ncu print what [`parse`] reads, after `--import FILE`.
pub const EXPORT: [&str; 7] = ["--csv", "--page", "details", "--print-units", "base", "--print-metric-name", "name"];

/// What ncu measured in one range.
#[derive(Debug)]
pub struct Measured {
    id: String,
    pub pid: u32,
    /// ncu's text for the NVTX ranges that were open at its start.
    nvtx: String,
    pub metrics: Vec<Metric>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Metric {
    pub name: String,
    /// A number, text such as `PolicySpread`, or null where ncu has no value.
    pub value: Value,
    pub unit: String,
}

impl Measured {
    pub fn has_label(&self, label: &str) -> bool {
        self.nvtx.contains(&format!(":{label}:"))
    }
}

pub fn parse(text: &str) -> Result<Vec<Measured>> {
    // Warnings may come before the header, and there is none if nothing was profiled.
    let Some(start) = text.find("\"ID\",") else { return Ok(Vec::new()) };
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(&text.as_bytes()[start..]);
    let header = reader.headers()?.clone();
    let column = |name: &str| {
        header.iter().position(|title| title.contains(name)).with_context(|| format!("it has no column `{name}`"))
    };
    let (pid, name, unit, value) =
        (column("Process ID")?, column("Metric Name")?, column("Metric Unit")?, column("Metric Value")?);
    let nvtx = column("Push/Pop_Range").ok();
    let mut results: Vec<Measured> = Vec::new();
    for row in reader.records() {
        let row = row?;
        let cell = |index: usize| {
            row.get(index).with_context(|| format!("line {} is cut off", row.position().map_or(0, csv::Position::line)))
        };
        if results.last().is_none_or(|last| last.id != row[0]) {
            let (pid, nvtx) = (cell(pid)?.parse().context("a process id is no number")?, nvtx.map(cell).transpose()?);
            results.push(Measured { id: row[0].into(), pid, nvtx: nvtx.unwrap_or("").into(), metrics: Vec::new() });
        }
        let metric = Metric { name: cell(name)?.into(), value: number(cell(value)?), unit: cell(unit)?.into() };
        // Rows without a name hold the advice of ncu's rules, and sections repeat each other's metrics.
        let new = |result: &&mut Measured| {
            !metric.name.is_empty() && result.metrics.iter().all(|known| known.name != metric.name)
        };
        if let Some(result) = results.last_mut().filter(new) {
            result.metrics.push(metric);
        }
    }
    Ok(results)
}

/// The export is made in the C locale. A comma is dropped only where it can be nothing but a
/// thousands separator; anything else stays text rather than become a wrong number.
fn number(text: &str) -> Value {
    let whole = text.split('.').next().unwrap_or(text);
    let grouped = whole.split(',').skip(1).all(|group| group.len() == 3) && !text[whole.len()..].contains(',');
    match text.replace(',', "").parse::<Number>() {
        Ok(number) if grouped => number.into(),
        _ if matches!(text, "" | "n/a" | "nan" | "no data") => Value::Null,
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const SAMPLE: &str = include_str!("../../../tests/ncu-samples/fsdp-reduce-scatter.details.csv");

    #[test]
    fn a_real_export_is_read() {
        let results = parse(&format!("==WARNING== before the header\n{SAMPLE}")).unwrap();
        let [result] = &results[..] else { panic!("{results:?}") };
        assert_eq!((result.pid, result.metrics.len()), (1461, 9));
        assert!(result.has_label("ReduceScatter #2") && !result.has_label("ReduceScatter #"));
        assert_eq!(
            result.metrics[0],
            Metric { name: "dram__bytes_read.sum".into(), value: json!(3.25), unit: "Mbyte".into() }
        );
        assert_eq!(result.metrics[8].value, json!(112_503));
    }

    #[test]
    fn a_cut_off_export_is_an_error() {
        assert!(parse(&SAMPLE[..SAMPLE.len() - 40]).unwrap_err().to_string().contains("cut off"));
    }

    #[test]
    fn a_number_is_never_guessed() {
        assert_eq!(number("3,009,216"), json!(3_009_216));
        assert_eq!(number("1,234.50"), json!(1234.5));
        assert_eq!(number("81,64"), json!("81,64"));
        assert_eq!(number("1.234,50"), json!("1.234,50"));
        assert_eq!(number("n/a"), Value::Null);
    }
}
