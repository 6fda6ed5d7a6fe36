//! Splits the captured output of a job into lines.

use std::io::{BufRead, BufReader, PipeReader, Read};

use anyhow::Result;
use crossbeam_channel::Sender;

/// Output with no line end is passed on once it is this many bytes long, which bounds our memory.
const LONGEST_LINE: usize = 64 << 10;

/// Reads `pipe` to its end, and sends each line to `lines`. A carriage return ends a line too, so that progress bars
/// keep moving.
pub fn read_lines(pipe: PipeReader, lines: &Sender<Vec<u8>>) -> Result<()> {
    let mut reader = BufReader::new(pipe);
    let mut line = Vec::new();
    while let Ok(available) = reader.fill_buf()
        && !available.is_empty()
    {
        let line_end = available.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let length = line_end.map_or(available.len(), |end| end + 1);
        // This moves `length` bytes from the reader's buffer to the end of `line`. It cannot block, since they are
        // buffered.
        (&mut reader).take(length as u64).read_to_end(&mut line)?;
        if line_end.is_some() || line.len() > LONGEST_LINE {
            lines.send(std::mem::take(&mut line))?;
        }
    }
    if !line.is_empty() {
        lines.send(line)?;
    }
    Ok(())
}
