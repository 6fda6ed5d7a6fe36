//! Results go to standard output, and messages to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
pub use rangeshim_protocol::spelling::plain;

/// A message. Nobody can be told that standard error is closed, so that is ignored.
pub fn say(message: impl Display) {
    _ = writeln!(io::stderr(), "rangeshim: {}", plain(&message.to_string()));
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

/// A result. A reader that has seen enough, like `head`, is no error.
pub fn result(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("could not write the result"),
    }
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    result(serde_json::to_string_pretty(value)? + "\n")
}

pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    // A spreadsheet would run a cell that starts like a formula.
    let as_text = |cell: &String| match cell.starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err() {
        true => format!("'{}", plain(cell)),
        false => plain(cell),
    };
    rows.into_iter().try_for_each(|row| writer.write_record(row.iter().map(as_text)))?;
    result(writer.into_inner()?)
}

/// A value for a table or CSV, which is empty if there is none.
pub fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn time(nanoseconds: u64) -> String {
    if nanoseconds < 1000 {
        return format!("{nanoseconds}ns");
    }
    format!("{:.1?}", std::time::Duration::from_nanos(nanoseconds))
}

/// Aligned columns with no rules.
pub fn table() -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table
}

pub fn align_right(table: &mut Table, columns: Range<usize>) {
    let chosen = table.column_iter_mut().take(columns.end).skip(columns.start);
    chosen.for_each(|column| column.set_cell_alignment(CellAlignment::Right));
}

/// With three digits that tell, however small it is.
pub fn significant(number: f64) -> String {
    let decimals = if number.is_normal() { (2.0 - number.abs().log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{number:.*}", decimals as usize)
}
