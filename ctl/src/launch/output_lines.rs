//! Splits the captured output of a job into lines.

use std::io::{BufRead, BufReader, PipeReader, Read};

use anyhow::Result;
use crossbeam_channel::Sender;

/// Sends what comes through `pipe`, line by line. A carriage return ends a line too, so that progress bars keep moving.
pub fn read_lines(pipe: PipeReader, lines: &Sender<Vec<u8>>) -> Result<()> {
    const LONGEST: usize = 64 << 10;
    let (mut reader, mut line) = (BufReader::new(pipe), Vec::new());
    while let Some(available) = reader.fill_buf().ok().filter(|bytes| !bytes.is_empty()) {
        let end = available.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let length = end.map_or(available.len(), |end| end + 1);
        (&mut reader).take(length as u64).read_to_end(&mut line)?;
        if end.is_some() || line.len() > LONGEST {
            lines.send(std::mem::take(&mut line))?;
        }
    }
    if !line.is_empty() {
        lines.send(line)?;
    }
    Ok(())
}
