//! Finds the line of an instruction in a code object's table of lines.
//!
//! Python's own `PyCode_Addr2Line` would crash on a code object that another thread frees meanwhile, so we decode a
//! copy of the table. Each entry covers the next few instructions, and says how far their line is from the one before.

use super::layout::BYTES_PER_INSTRUCTION;

/// One entry of a table of lines.
struct Entry {
    bytecode_bytes: usize,
    /// `None` for instructions that belong to no line.
    line_change: Option<i64>,
}

/// The line of the instruction at the byte `offset`, in a table of Python 3.10. Each entry there is two bytes.
pub fn in_pairs(table: &[u8], first_line: u32, offset: usize) -> Option<u32> {
    const NO_LINE: i8 = i8::MIN;
    let entries = table.as_chunks().0.iter().map(|&[length, change]| Entry {
        bytecode_bytes: length.into(),
        line_change: (change as i8 != NO_LINE).then_some((change as i8).into()),
    });
    line_at(entries, first_line, offset)
}

/// The line of the instruction at the byte `offset`, in a table of Python 3.11 or later. An entry there begins with the
/// only one of its bytes that has the highest bit set. That byte has four bits of form, and three of length.
pub fn in_locations(table: &[u8], first_line: u32, offset: usize) -> Option<u32> {
    let entries = table.chunk_by(|_, next| next & 0x80 == 0).map(|bytes| Entry {
        bytecode_bytes: BYTES_PER_INSTRUCTION * (usize::from(bytes[0] & 0b111) + 1),
        line_change: match bytes[0] >> 3 & 0b1111 {
            0..=9 => Some(0),
            form @ 10..=12 => Some(i64::from(form) - 10),
            13 | 14 => Some(signed_number(&bytes[1..])),
            _ => None,
        },
    });
    line_at(entries, first_line, offset)
}

/// Decodes the number at the start of `bytes`. Each byte has six of its bits, lowest first, and a seventh that says
/// whether more follow. The number's lowest bit is its sign.
fn signed_number(bytes: &[u8]) -> i64 {
    const MOST_BYTES: usize = 6;
    let length = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| MOST_BYTES.min(last + 1));
    let number = bytes[..length].iter().rev().fold(0, |number, byte| number << 6 | i64::from(byte & 0x3f));
    if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
}

fn line_at(entries: impl Iterator<Item = Entry>, first_line: u32, offset: usize) -> Option<u32> {
    let mut line = i64::from(first_line);
    let mut end = 0;
    for entry in entries {
        line += entry.line_change.unwrap_or(0);
        end += entry.bytecode_bytes;
        if offset < end {
            entry.line_change?;
            return u32::try_from(line).ok().filter(|line| *line != 0);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_go_down_and_up_and_have_gaps() {
        let table = [4, 1, 2, 0x80, 0, 127, 2, 3, 2, -5i8 as u8];
        let lines = [0, 2, 4, 6, 8, 10].map(|offset| in_pairs(&table, 10, offset));
        assert_eq!(lines, [Some(11), Some(11), None, Some(141), Some(136), None]);
    }

    #[test]
    fn each_form_of_a_location_is_decoded() {
        // The same line, one line on for two instructions, no line, 100 lines on, and 3 lines back.
        let table = [0x80, 0x12, 0xd9, 4, 9, 0xf8, 0xe8, 0x48, 0x03, 0xf0, 0x07, 0, 1, 1];
        let lines = [0, 2, 4, 6, 8, 10, 12].map(|offset| in_locations(&table, 10, offset));
        assert_eq!(lines, [Some(10), Some(11), Some(11), None, Some(111), Some(108), None]);
    }
}
