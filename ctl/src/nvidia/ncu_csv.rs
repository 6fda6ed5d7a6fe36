//! Reads the CSV that ncu exports. Each result, which is one profiled range, has an `ID`. There are two layouts:
//!
//! ```text
//! the `details` page: a row for each metric
//!     ID   Process ID   Metric Name              Metric Unit   Metric Value
//!     0    1461         dram__bytes_read.sum     Mbyte         3.25
//!     0    1461         gpu__time_duration.sum   ms            6.26
//!
//! the `raw` page: a column for each metric, and a first row of units
//!     ID   Process ID   dram__bytes_read.sum   gpu__time_duration.sum
//!                       Mbyte                  ms
//!     0    1461         3.25                   6.26
//! ```

use anyhow::{Context, Result, ensure};
use csv::StringRecord;
use rangeshim_analysis::counters::Metric;
use rangeshim_analysis::report::NcuResult;
use rangeshim_protocol::metrics::UNLISTED;
use rangeshim_protocol::spelling;

use super::ncu_numbers::DecimalMark;

/// The arguments that make ncu print what [`parse`] reads, after `--import FILE`.
pub const EXPORT: [&str; 7] = ["--csv", "--page", "details", "--print-units", "base", "--print-metric-name", "name"];

/// The index of the column `ID`, which numbers the results in an export of ncu's.
const ID_COLUMN: usize = 0;

/// Where the table begins in an export of ncu's, and how its cells are separated.
struct TableStart {
    /// The byte offset of the header row.
    offset: usize,
    separator: u8,
}

/// Finds the header row of a CSV export of ncu's, which is the first line that begins with the column `ID`. A file that
/// a spreadsheet has saved again may have a byte order mark, no quotes, and another separator.
fn find_header(text: &str) -> Option<TableStart> {
    // A byte order mark counts as a line end here, so that a header right after it is found.
    let after_line_ends = text.match_indices(['\n', '\r', '\u{feff}']).map(|(at, line_end)| at + line_end.len());
    let mut line_starts = std::iter::once(0).chain(after_line_ends);
    line_starts.find_map(|offset| {
        let line = &text[offset..];
        let after_id = line.strip_prefix("\"ID\"").or_else(|| line.strip_prefix("ID"))?;
        let separator = after_id.bytes().next().filter(|byte| b",;\t|".contains(byte))?;
        Some(TableStart { offset, separator })
    })
}

/// The indices of the columns that are read from an export of ncu's.
struct Columns {
    pid: usize,
    /// The index of the column that names the NVTX ranges around each profiled range, if ncu's export has that column.
    nvtx: Option<usize>,
    page: Page,
}

/// The layout of an export of ncu's.
#[derive(Clone, Copy)]
enum Page {
    /// Each row holds one metric, in the columns with these indices.
    Details { name: usize, unit: usize, value: usize },
    /// Each row holds one profiled range, with a column for each metric. The first row holds the units.
    Raw,
}

/// One metric of one profiled range, as the text that ncu has printed.
struct MetricText<'a> {
    name: &'a str,
    unit: &'a str,
    value: &'a str,
}

/// A row of an export of ncu's, with the metrics that it holds.
struct MetricRow<'a> {
    cells: &'a StringRecord,
    metrics: Vec<MetricText<'a>>,
}

impl Columns {
    /// Finds the columns by their titles in `header`, and tells from the titles whether this is ncu's `details` or
    /// `raw` page.
    fn find(header: &StringRecord) -> Result<Columns> {
        let column = |name: &str| {
            header.iter().position(|title| title.contains(name)).with_context(|| format!("it has no column `{name}`"))
        };
        let pid = column("Process ID")?;
        // This column holds the NVTX ranges around what was profiled. An export need not have it.
        let nvtx = column("Push/Pop_Range").ok();
        // The `details` page has a row for each metric. The `raw` page has a column for each, and so no `Metric Name`.
        let page = match column("Metric Name") {
            Ok(name) => Page::Details { name, unit: column("Metric Unit")?, value: column("Metric Value")? },
            Err(_) => Page::Raw,
        };
        Ok(Columns { pid, nvtx, page })
    }

    /// How many cells a row of ncu's export must have, or else it counts as truncated. On the `details` page ncu leaves
    /// out the empty cells at the end of a row, so on that page only the columns that we read are required.
    fn cells_needed(&self, header: &StringRecord) -> usize {
        match self.page {
            Page::Details { name, unit, value } => {
                let last_column_read = [name, unit, value].into_iter().chain(self.nvtx).fold(self.pid, usize::max);
                last_column_read + 1
            }
            Page::Raw => header.len(),
        }
    }

    /// Picks the name, the unit and the value of each metric out of the `rows` below `header`. Fails if a row is cut
    /// off.
    fn metric_rows<'a>(&self, header: &'a StringRecord, rows: &'a [StringRecord]) -> Result<Vec<MetricRow<'a>>> {
        let cells_needed = self.cells_needed(header);
        // On the `details` page each row holds one metric. On the `raw` page each metric has a column: the first row
        // holds the units, and each later row holds the values for one profiled range.
        let rows_of_units = if matches!(self.page, Page::Raw) { 1 } else { 0 };
        let mut metric_rows = Vec::new();
        for row in rows.iter().skip(rows_of_units) {
            ensure!(row.len() >= cells_needed, "line {} is cut off", row.position().map_or(0, csv::Position::line));
            let metrics = match self.page {
                Page::Details { name, unit, value } => {
                    vec![MetricText { name: &row[name], unit: &row[unit], value: &row[value] }]
                }
                Page::Raw => {
                    let units = &rows[0];
                    // Every metric's name has a double underscore, as in `dram__bytes_read.sum`.
                    let metric_columns = (0..header.len()).filter(|&at| header[at].contains("__"));
                    let metric =
                        |at| MetricText { name: &header[at], unit: units.get(at).unwrap_or(""), value: &row[at] };
                    metric_columns.map(metric).collect()
                }
            };
            metric_rows.push(MetricRow { cells: row, metrics });
        }
        Ok(metric_rows)
    }
}

/// Parses the CSV of ncu's `details` or `raw` page, and returns a result for each range that was profiled.
pub fn parse(text: &str) -> Result<Vec<NcuResult>> {
    let Some(TableStart { offset, separator }) = find_header(text) else {
        // If nothing was profiled, ncu prints no table, and only messages like `==WARNING== …`.
        let is_message = |line: &str| line.starts_with("==") || spelling::trim(line).is_empty();
        ensure!(text.lines().next().is_none_or(is_message), "it has no header that begins with the column `ID`");
        return Ok(Vec::new());
    };
    let mut reader =
        csv::ReaderBuilder::new().flexible(true).delimiter(separator).from_reader(&text.as_bytes()[offset..]);
    let header = reader.headers()?.clone();
    let rows = reader.records().collect::<Result<Vec<_>, _>>()?;
    let columns = Columns::find(&header)?;
    let rows = columns.metric_rows(&header, &rows)?;
    // Whether the numbers have a decimal point or a decimal comma depends on the locale in which they were written.
    let decimal_mark = decimal_mark_of(&rows);
    // The rows of one profiled range follow each other, and have the same `ID`.
    let rows_by_result = rows.chunk_by(|row, next| row.cells[ID_COLUMN] == next.cells[ID_COLUMN]);
    rows_by_result.map(|rows| result_of(rows, &columns, decimal_mark)).collect()
}

/// Works out whether an export of ncu's has decimal points or decimal commas, from the values of its hardware counters.
/// ncu's other values, such as the attributes of the device, are ignored because they need not be numbers.
fn decimal_mark_of(rows: &[MetricRow]) -> DecimalMark {
    let is_counter = |metric: &&MetricText| !UNLISTED.iter().any(|prefix| metric.name.starts_with(prefix));
    let counters = rows.iter().flat_map(|row| &row.metrics).filter(is_counter);
    DecimalMark::of(counters.map(|metric| metric.value))
}

/// Gathers the metrics of one profiled range from `rows`, the rows of ncu's export that have its `ID`. There is at
/// least one.
fn result_of(rows: &[MetricRow], columns: &Columns, decimal_mark: DecimalMark) -> Result<NcuResult> {
    let first_row = rows[0].cells;
    let pid = first_row[columns.pid].parse().context("a process id is no number")?;
    let nvtx = columns.nvtx.map_or("", |at| &first_row[at]);
    let mut metrics: Vec<Metric> = Vec::new();
    for text in rows.iter().flat_map(|row| &row.metrics) {
        // Skip rows without a metric name, which hold the advice of ncu's rules. Also skip a metric that we already
        // have, since ncu's sections repeat each other's metrics.
        if !text.name.is_empty() && metrics.iter().all(|known| known.name != text.name) {
            let (value, unit) = decimal_mark.read(text.value, text.unit);
            metrics.push(Metric { name: text.name.into(), value, unit });
        }
    }
    Ok(NcuResult { pid, nvtx: nvtx.into(), metrics })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sample(name: &str) -> String {
        std::fs::read_to_string(format!("{}/../tests/ncu-samples/{name}.csv", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    /// Rewrites the numbers in an export as ncu writes them under a locale such as German.
    fn with_decimal_commas(text: &str) -> String {
        let is_number = |cell: &str| cell.chars().all(|c| c.is_ascii_digit() || ".,".contains(c)) && cell.len() > 1;
        let swap = |cell: &str| cell.replace('.', ";").replace(',', ".").replace(';', ",");
        text.split('"')
            .map(|cell| if is_number(cell) { swap(cell) } else { cell.into() })
            .collect::<Vec<_>>()
            .join("\"")
    }

    #[test]
    fn every_sample_is_read_in_either_locale() {
        for (file, ranges, name, unit, last) in [
            ("fsdp-reduce-scatter.details", 1, "dram__bytes_read.sum", "byte", json!(3_250_000)),
            ("fsdp-reduce-scatter.details", 1, "gpu__time_duration.sum", "ns", json!(6_260_000)),
            ("fsdp-reduce-scatter.details", 1, "smsp__inst_executed.sum", "inst", json!(112_503)),
            ("fsdp-reduce-scatter.raw", 1, "dram__bytes_read.sum", "byte", json!(3_250_944)),
            ("fsdp-reduce-scatter.raw", 1, "sm__cycles_elapsed.sum.per_second", "hz", json!(13_082_552_569.05)),
            ("allgather-three-ranges.raw", 3, "sm__cycles_active.avg", "cycle", json!(742.26)),
            ("allgather-three-ranges.raw", 3, "launch__func_cache_config", "", json!("CachePreferNone")),
            ("allgather-thousands-separators.raw", 3, "gpu__time_duration.sum", "ns", json!(3_007_232)),
            ("allgather-thousands-separators.raw", 3, "launch__stack_size", "", json!(1744)),
            ("allgather-thousands-separators.raw", 3, "smsp__inst_executed.avg", "inst", json!(85.13)),
        ] {
            for text in [sample(file), with_decimal_commas(&sample(file))] {
                let results = parse(&format!("==WARNING== before the header\n{text}")).unwrap();
                let found = results[results.len() - 1].metrics.iter().find(|metric| metric.name == name).unwrap();
                assert_eq!(
                    (results.len(), &found.value, found.unit.as_str()),
                    (ranges, &last, unit),
                    "{name} in {file}"
                );
            }
        }
    }

    #[test]
    fn a_result_has_its_process_and_its_label() {
        for file in ["fsdp-reduce-scatter.details", "fsdp-reduce-scatter.raw"] {
            let result = parse(&sample(file)).unwrap().remove(0);
            assert!(result.pid == 1461 && result.has_label("ReduceScatter #2") && !result.has_label("ReduceScatter #"));
        }
    }

    #[test]
    fn an_export_that_a_spreadsheet_has_saved_again_reads_the_same_and_another_file_is_named_as_such() {
        let text = sample("fsdp-reduce-scatter.raw");
        for separator in *b",;\t" {
            let mut writer = csv::WriterBuilder::new()
                .delimiter(separator)
                .terminator(csv::Terminator::CRLF)
                .from_writer(Vec::new());
            let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes());
            reader.records().for_each(|row| writer.write_record(&row.unwrap()).unwrap());
            let saved = format!("\u{feff}{}", String::from_utf8(writer.into_inner().unwrap()).unwrap());
            assert_eq!(parse(&saved).unwrap()[0].metrics, parse(&text).unwrap()[0].metrics);
        }
        assert!(parse("Name,Value\na,1\n").unwrap_err().to_string().contains("no header"));
        assert!(parse("==WARNING== No kernels were profiled.\n").unwrap().is_empty());
    }

    #[test]
    fn a_cut_off_export_is_an_error() {
        for text in ["fsdp-reduce-scatter.details", "fsdp-reduce-scatter.raw"].map(sample) {
            assert!(parse(&text[..text.len() - 40]).unwrap_err().to_string().contains("cut off"));
        }
        let reordered = "\"ID\",Metric Value,Metric Unit,Metric Name,Process ID\n0,1\n";
        assert!(parse(reordered).unwrap_err().to_string().contains("cut off"));
    }
}
