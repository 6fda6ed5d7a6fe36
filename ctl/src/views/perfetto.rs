//! The timed launches as a trace in Chrome's JSON format, which Perfetto opens: a track for each rank, with a lane for
//! each communicator, and after `explain` for its other kernels and its copies.

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::{KernelName, size};
use serde_json::{Value, json};

use super::model::Report;
use super::timed_files::TimedFiles;
use super::timings;
use crate::analysis::times::joins::Joins;
use crate::analysis::times::overview::Overview;
use crate::analysis::times::timed::Timed;

/// Room for ranks whose first sample lies before the first rank's.
const MARGIN_NS: i64 = 60_000_000_000;

pub fn print(report: &Report) -> Result<()> {
    ensure!(!report.timings.is_empty(), "this run has no times for a trace; `rangeshim run --time` takes them");
    match write(report, BufWriter::new(io::stdout().lock())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("could not write the result"),
    }
}

/// The report has said what is wrong with a damaged file.
fn write(report: &Report, mut out: impl Write) -> io::Result<()> {
    let (mut files, mut overview) = (TimedFiles::of(&report.run, report.window.clone()), Overview::default());
    files.first_look(|timed| overview.add(timed));
    overview.finish(0);
    let mut written = write!(out, "{{\"displayTimeUnit\": \"ns\", \"traceEvents\": [");
    let (mut first_zero, mut separator) = (None, "");
    let mut emit = |event: Value| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
    files.second_look(
        |timed| timed,
        |timed| {
            let zero = overview.zero_of(&timed);
            let offset = zero.wrapping_sub(*first_zero.get_or_insert(zero)).saturating_add(MARGIN_NS);
            // Perfetto takes process 0 for the kernel's idle task.
            let track = Track { emit: &mut emit, pid: u64::from(timed.header.rank) + 1, offset, lanes: Vec::new() };
            if written.is_ok() {
                written = track.write(timed, &overview.joins);
            }
        },
    );
    written?;
    writeln!(out, "\n]}}")?;
    out.flush()
}

/// One rank's events.
struct Track<'a> {
    emit: &'a mut dyn FnMut(Value) -> io::Result<()>,
    pid: u64,
    /// What puts its times on the common axis.
    offset: i64,
    /// Slices in one lane must not overlap. Each lane has its name, and the end of its latest slice.
    lanes: Vec<(String, i64)>,
}

impl Track<'_> {
    /// The rounding of starts that follow each other.
    const SLACK_NS: i64 = 100;

    fn write(mut self, Timed { header, kinds, mut samples, activity }: Timed, joins: &Joins) -> io::Result<()> {
        let (pid, name) = (self.pid, format!("rank {} on {}", header.rank, header.host));
        (self.emit)(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
        // Without this Perfetto puts the rank with most slices first, which is one that waited.
        (self.emit)(json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": header.rank}}))?;
        let mut activity = activity.unwrap_or_default();
        activity.kernels.sort_by_key(|kernel| kernel.during.start);
        for kernel in activity.kernels {
            let args = json!({"kernel": kernel.name.demangled, "blocks": kernel.blocks});
            self.add("compute", kernel.during, &kernel.name.base, args)?;
        }
        for (lane, name, mut all) in
            [("copies", "copy", activity.copies), ("other NCCL", "NCCL kernel", activity.other_nccl)]
        {
            all.sort_by_key(|during| during.start);
            all.into_iter().try_for_each(|during| self.add(lane, during, name, json!({})).map(drop))?;
        }
        let names: Vec<_> = kinds.iter().map(|kind| KernelName::new(&kind.kernel).demangled).collect();
        samples.sort_by_key(|sample| sample.start);
        for sample in samples {
            let (kernel, kind) = (&names[sample.kind as usize], &kinds[sample.kind as usize]);
            let waited = joins.waiting(kind, &sample).map(|waiting| waiting.own_ns);
            let args = json!({"sequence": sample.sequence, "bytes": sample.size, "kernel": kernel, "waiting_ns": waited,
                "site": kind.site.as_ref().map(ToString::to_string), "protocol": kind.choice.as_ref().map(ToString::to_string)});
            let label = timings::label(kind, sample.size.map(size::format));
            let place = self.add(&format!("comm={}", kind.call.comm), sample.start..sample.end(), &label, args)?;
            if let Some(waited @ 1..) = waited {
                self.slice(place, waited, "waiting for peers", json!({}))?;
            }
        }
        Ok(())
    }

    /// Puts a slice in the first free lane of that name. Returns that lane, and the slice's start in it.
    fn add(&mut self, lane: &str, during: Range<i64>, name: &str, args: Value) -> io::Result<(u64, i64)> {
        let (start, time) = (during.start.saturating_add(self.offset).max(0), during.end.abs_diff(during.start));
        let free = self.lanes.iter().position(|(of, busy)| of == lane && busy.saturating_sub(Track::SLACK_NS) <= start);
        let at = free.unwrap_or(self.lanes.len());
        let tid = (self.pid << 8) + at as u64;
        if free.is_none() {
            self.lanes.push((lane.into(), i64::MIN));
            (self.emit)(
                json!({"ph": "M", "name": "thread_name", "pid": self.pid, "tid": tid, "args": {"name": lane}}),
            )?;
        }
        let start = start.max(self.lanes[at].1.saturating_add(2));
        self.lanes[at].1 = start.saturating_add_unsigned(time);
        self.slice((tid, start), time, name, args).map(|()| (tid, start))
    }

    fn slice(&mut self, (tid, start): (u64, i64), time: u64, name: &str, args: Value) -> io::Result<()> {
        let (start, time) = (start as f64 / 1e3, time as f64 / 1e3);
        (self.emit)(
            json!({"ph": "X", "name": name, "pid": self.pid, "tid": tid, "ts": start, "dur": time, "args": args}),
        )
    }
}
