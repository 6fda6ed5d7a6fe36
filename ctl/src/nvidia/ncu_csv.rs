//! Reads ncu's CSV.

use anyhow::{Context, Result, ensure};
use rangeshim_analysis::counters::Metric;
use rangeshim_analysis::report::NcuResult;
use rangeshim_protocol::metrics::UNLISTED;
use rangeshim_protocol::spelling;

use super::ncu_numbers::DecimalMark;

/// The arguments that make ncu print what [`parse`] reads, after `--import FILE`.
pub const EXPORT: [&str; 7] = ["--csv", "--page", "details", "--print-units", "base", "--print-metric-name", "name"];

/// Where the header begins, and what separates its cells. A spreadsheet saves it with its own quoting and separators.
fn find_header(text: &str) -> Option<(usize, u8)> {
    let mut starts =
        [0].into_iter().chain(text.match_indices(['\n', '\r', '\u{feff}']).map(|(at, end)| at + end.len()));
    starts.find_map(|start| {
        let rest = text[start..].strip_prefix("\"ID\"").or_else(|| text[start..].strip_prefix("ID"))?;
        Some((start, rest.bytes().next().filter(|byte| b",;\t|".contains(byte))?))
    })
}

/// Either page: `details`, with a row for each metric, or `raw`, with a row of units and a column for each.
pub fn parse(text: &str) -> Result<Vec<NcuResult>> {
    // Warnings may come before the header, and there is none if nothing was profiled.
    let is_message = |line: &str| line.starts_with("==") || spelling::trim(line).is_empty();
    let Some((start, separator)) = find_header(text) else {
        ensure!(text.lines().next().is_none_or(is_message), "it has no header that begins with the column `ID`");
        return Ok(Vec::new());
    };
    let mut reader =
        csv::ReaderBuilder::new().flexible(true).delimiter(separator).from_reader(&text.as_bytes()[start..]);
    let (header, rows) = (reader.headers()?.clone(), reader.records().collect::<Result<Vec<_>, _>>()?);
    let column = |name: &str| {
        header.iter().position(|title| title.contains(name)).with_context(|| format!("it has no column `{name}`"))
    };
    let (pid, nvtx) = (column("Process ID")?, column("Push/Pop_Range").ok());
    let details = match column("Metric Name") {
        Ok(name) => Some([name, column("Metric Unit")?, column("Metric Value")?]),
        Err(_) => None,
    };
    // A row of details ends after the last cell that it has.
    let whole = details.map_or(header.len(), |columns| 1 + columns.into_iter().chain(nvtx).fold(pid, usize::max));
    // Each metric of a row: its name, its unit and its value.
    let cells = |row: &csv::StringRecord| -> Result<Vec<[String; 3]>> {
        ensure!(row.len() >= whole, "line {} is cut off", row.position().map_or(0, csv::Position::line));
        if let Some(columns) = details {
            return Ok(vec![columns.map(|at| row[at].to_owned())]);
        }
        let metrics = (0..whole).filter(|at| header[*at].contains("__"));
        Ok(metrics.map(|at| [&header[at], rows[0].get(at).unwrap_or(""), &row[at]].map(String::from)).collect())
    };
    let rows = rows
        .iter()
        .skip(usize::from(details.is_none()))
        .map(|row| Ok((row, cells(row)?)))
        .collect::<Result<Vec<_>>>()?;
    let counters =
        rows.iter().flat_map(|(_, cells)| cells).filter(|[name, ..]| !UNLISTED.iter().any(|it| name.starts_with(it)));
    let decimal = DecimalMark::of(counters.map(|[.., value]| value.as_str()));
    let mut results = Vec::new();
    let mut latest_id = None;
    for (row, cells) in rows {
        if latest_id.replace(row[0].to_owned()).as_deref() != Some(&row[0]) {
            let (pid, nvtx) = (row[pid].parse().context("a process id is no number")?, nvtx.map_or("", |at| &row[at]));
            results.push(NcuResult { pid, nvtx: nvtx.into(), metrics: Vec::new() });
        }
        let Some(result) = results.last_mut() else { continue };
        for [name, unit, value] in cells {
            // Rows without a name hold the advice of ncu's rules, and sections repeat each other's metrics.
            if !name.is_empty() && result.metrics.iter().all(|known| known.name != name) {
                let (value, unit) = decimal.read(&value, &unit);
                result.metrics.push(Metric { name, value, unit });
            }
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sample(name: &str) -> String {
        std::fs::read_to_string(format!("{}/../tests/ncu-samples/{name}.csv", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    /// As ncu writes it under a locale such as German.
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
