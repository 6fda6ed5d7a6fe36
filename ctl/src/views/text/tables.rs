//! The layouts that the parts of a text report share.

use crate::base::output;
use crate::views::words::calls::Fact;

/// Indented lines, each with its heading in a column of its own.
pub fn headed_lines(lines: impl IntoIterator<Item = Fact>) -> String {
    lines.into_iter().map(|(heading, text)| format!("  {heading:<8} {text}\n")).collect()
}

/// An indented table whose rows have a name, then numbers, and then a unit.
pub fn named_numbers(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = output::table();
    for mut row in rows {
        // The space indents the table.
        row[0].insert(0, ' ');
        table.add_row(row);
    }
    let unit_column = table.column_count().saturating_sub(1);
    output::align_right(&mut table, 1..unit_column);
    table.trim_fmt() + "\n"
}
