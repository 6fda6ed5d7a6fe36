//! Prints for the user. A command's results go to standard output, and its messages to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
pub use rangeshim_protocol::spelling::plain;

/// Prints a message for the user on standard error. A failed write is ignored, since there is nowhere to report it.
pub fn say(message: impl Display) {
    _ = writeln!(io::stderr(), "rangeshim: {}", plain(&message.to_string()));
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

/// Writes a command's result to standard output. A reader that closes the pipe early, like `head`, is no error.
pub fn result(bytes: impl AsRef<[u8]>) -> Result<()> {
    stream(|mut stdout| stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()))
}

/// Lets `write` put a result on standard output piece by piece. A reader that closes the pipe early is no error.
pub fn stream(write: impl FnOnce(io::StdoutLock) -> io::Result<()>) -> Result<()> {
    match write(io::stdout().lock()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("could not write the result"),
    }
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    result(serde_json::to_string_pretty(value)? + "\n")
}

/// Writes `rows` to standard output as CSV.
pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        writer.write_record(row.iter().map(|cell| safe_for_spreadsheets(cell)))?;
    }
    result(writer.into_inner()?)
}

/// Puts an apostrophe before a CSV cell that starts like a formula and is no number, so that a spreadsheet does not run
/// it.
fn safe_for_spreadsheets(cell: &str) -> String {
    let looks_like_a_formula = cell.starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err();
    if looks_like_a_formula { format!("'{}", plain(cell)) } else { plain(cell) }
}

/// Formats an optional value as a cell of a table or of CSV. `None` gives an empty cell.
pub fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Formats a duration in the unit that suits it, such as `640ns`, `12.5µs` or `3.0s`.
pub fn time(nanoseconds: u64) -> String {
    if nanoseconds < 1000 {
        return format!("{nanoseconds}ns");
    }
    format!("{:.1?}", std::time::Duration::from_nanos(nanoseconds))
}

/// Returns an empty table that prints as aligned columns, with no borders.
pub fn table() -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table
}

pub fn align_right(table: &mut Table, columns: Range<usize>) {
    let chosen = table.column_iter_mut().take(columns.end).skip(columns.start);
    chosen.for_each(|column| column.set_cell_alignment(CellAlignment::Right));
}

/// Formats a number with at least three significant digits: `1234`, `12.3`, `0.00123`.
pub fn significant(number: f64) -> String {
    const MOST_DECIMALS: f64 = 9.0;
    let power_of_ten = number.abs().log10().floor();
    // To show three significant digits, a number from 1 to 10 needs two decimals, and each further power of ten needs
    // one fewer. Zero, infinity and NaN get no decimals.
    let decimals = if number.is_normal() { (2.0 - power_of_ten).clamp(0.0, MOST_DECIMALS) } else { 0.0 };
    format!("{number:.*}", decimals as usize)
}
