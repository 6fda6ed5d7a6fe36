//! The timed launches as a trace in Chrome's JSON format, which Perfetto opens: a track for each
//! rank, with a lane for each communicator.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::times::{Kind, Sample};
use rangeshim_protocol::{KernelName, size};
use serde_json::{Value, json};

use super::joins::{self, Joins, OperationId};
use super::model::Report;
use super::timed_series::Timed;
use super::timings;
use crate::analysis::model::median;
use crate::rundir;

pub fn print(report: &Report) -> Result<()> {
    ensure!(!report.timings.is_empty(), "this run has no times for a trace; `rangeshim run --time` takes them");
    match write(report, BufWriter::new(io::stdout().lock())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("could not write the result"),
    }
}

fn write(report: &Report, mut out: impl Write) -> io::Result<()> {
    let files = rundir::time_files(&report.run);
    let (joins, mut clock, mut separator) = (Joins::of(&files), Clock::default(), "");
    write!(out, "{{\"displayTimeUnit\": \"ns\", \"traceEvents\": [")?;
    let mut emit = |event: Value| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
    for file in &files {
        // The report has said what is wrong with a damaged file.
        let (Timed { header: Some(header), kinds, mut samples }, _) = Timed::read(file) else { continue };
        // Perfetto takes process 0 for the kernel's idle task.
        let (pid, offset) = (u64::from(header.rank) + 1, clock.offset(header.began, &kinds, &samples));
        emit(
            json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("rank {} on {}", header.rank, header.host)}}),
        )?;
        // Without this Perfetto puts the rank with most slices first, which is one that waited.
        emit(json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": header.rank}}))?;
        let names: Vec<_> = kinds.iter().map(|kind| KernelName::new(&kind.kernel).demangled).collect();
        samples.sort_by_key(|Sample(_, _, start, ..)| *start);
        let mut lanes = Lanes::default();
        for Sample(kind, sequence, start, time, bytes) in samples {
            let (kernel, kind, start) =
                (&names[kind as usize], &kinds[kind as usize], start.saturating_add(offset).max(0));
            let (tid, start, is_new) = lanes.place(kind.call.comm, start, start.saturating_add_unsigned(time));
            let tid = (pid << 8) + tid;
            if is_new {
                emit(
                    json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": format!("comm={}", kind.call.comm)}}),
                )?;
            }
            let waited = joins.transfer_ns(kind, sequence).map(|transfer| time.saturating_sub(transfer));
            let slice = |name: &str, time: u64, args: Value| json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start as f64 / 1e3, "dur": time as f64 / 1e3, "args": args});
            emit(slice(
                &timings::label(kind, bytes.map(size::format)),
                time,
                json!({"sequence": sequence, "bytes": bytes, "kernel": kernel, "waiting_ns": waited,
                       "site": kind.site.as_ref().map(ToString::to_string), "protocol": kind.choice.as_ref().map(ToString::to_string)}),
            ))?;
            waited
                .filter(|waited| *waited != 0)
                .map_or(Ok(()), |waited| emit(slice("waiting for peers", waited, json!({}))))?;
        }
    }
    writeln!(out, "\n]}}")?;
    out.flush()
}

/// Puts all ranks on one time axis. Their clocks differ, but a collective ends on all at about the same moment.
#[derive(Default)]
struct Clock {
    /// The time of day of the first rank's first sample.
    zero: Option<u64>,
    ends: HashMap<OperationId, i64>,
}

impl Clock {
    /// Room for ranks whose first sample lies before the first rank's.
    const MARGIN_NS: i64 = 60_000_000_000;

    fn offset(&mut self, began: u64, kinds: &[Kind], samples: &[Sample]) -> i64 {
        let ends = samples.iter().filter_map(|&Sample(kind, sequence, start, time, _)| {
            Some((joins::id_of(&kinds[kind as usize], sequence)?, start.saturating_add_unsigned(time)))
        });
        let by_ends = median(ends.clone().filter_map(|(key, end)| Some(self.ends.get(&key)?.saturating_sub(end))));
        let by_day = (began.wrapping_sub(*self.zero.get_or_insert(began)) as i64).saturating_add(Clock::MARGIN_NS);
        let offset = by_ends.unwrap_or(by_day);
        for (key, end) in ends {
            if let Entry::Vacant(entry) = self.ends.entry(key) {
                entry.insert(end.saturating_add(offset));
            }
        }
        offset
    }
}

/// Slices in one lane must not overlap. Each lane has its communicator, and the end of its latest slice.
#[derive(Default)]
struct Lanes(Vec<(u32, i64)>);

impl Lanes {
    /// The rounding of starts that follow each other.
    const SLACK_NS: i64 = 100;

    /// The slice's lane, its start there, and whether the lane is new.
    fn place(&mut self, comm: u32, start: i64, end: i64) -> (u64, i64, bool) {
        let free = self.0.iter().position(|(of, busy)| *of == comm && busy.saturating_sub(Lanes::SLACK_NS) <= start);
        let lane = free.unwrap_or_else(|| {
            self.0.push((comm, i64::MIN));
            self.0.len() - 1
        });
        let shifted = start.max(self.0[lane].1.saturating_add(2));
        self.0[lane].1 = end.saturating_add(shifted - start);
        (lane as u64, shifted, free.is_none())
    }
}
