//! The timed launches as a trace in Chrome's JSON format, which Perfetto opens. Each rank has a track, with a lane for
//! each communicator, and after `explain` also for its other kernels and its copies.

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rangeshim_analysis::series::LaunchShape;
use rangeshim_analysis::times::{Activity, Overview, Recordings, Timed, TimedRanks};
use rangeshim_protocol::{KernelName, size};
use serde_json::{Value, json};

use super::words::{Names, calls};
use crate::rundir::RunResults;

/// The trace begins this long before the first rank's first launch, which leaves room for ranks that began earlier.
const MARGIN_NS: i64 = 60_000_000_000;
/// Rounding can make a launch seem to start this long before the one before it has ended.
const ROUNDING_NS: i64 = 100;

pub fn print(results: &RunResults) -> Result<()> {
    let has_times = !results.report.times.timings.is_empty();
    ensure!(has_times, "this run has no times for a trace; `rangeshim run --time` takes them");
    match write(results, BufWriter::new(io::stdout().lock())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("could not write the result"),
    }
}

/// Reads the times again, and writes them rank by rank. The report has already said what is wrong with a damaged file.
fn write(results: &RunResults, out: impl Write) -> io::Result<()> {
    let names = Names::of(&results.report.job);
    let mut times = results.times_files.times(results.report.times.window.as_ref());
    let mut overview = Overview::default();
    let mut ranks = Vec::new();
    times.first_look(|timed| {
        overview.add(timed);
        ranks.push(timed.rank);
    });
    overview.align();
    ranks.sort_unstable();

    let mut events = EventWriter::begin(out)?;
    let mut first_zero = None;
    let mut outcome = Ok(());
    times.second_look(
        |timed| timed,
        |timed| {
            let zero = overview.zero_of(&timed);
            let offset = zero.wrapping_sub(*first_zero.get_or_insert(zero)).saturating_add(MARGIN_NS);
            // Perfetto takes process 0 for the kernel's idle task.
            let pid = 1 + ranks.partition_point(|rank| *rank < timed.rank) as u64;
            if outcome.is_ok() {
                outcome = Track { events: &mut events, pid, offset, lanes: Vec::new() }.write(timed, &overview, names);
            }
        },
    );
    outcome?;
    events.end()
}

/// Writes the trace's array of events, one on each line.
struct EventWriter<W> {
    out: W,
    separator: &'static str,
}

impl<W: Write> EventWriter<W> {
    fn begin(mut out: W) -> io::Result<EventWriter<W>> {
        write!(out, "{{\"displayTimeUnit\": \"ns\", \"traceEvents\": [")?;
        Ok(EventWriter { out, separator: "" })
    }

    fn add(&mut self, event: Value) -> io::Result<()> {
        write!(self.out, "{}\n{event}", std::mem::replace(&mut self.separator, ","))
    }

    fn end(mut self) -> io::Result<()> {
        writeln!(self.out, "\n]}}")?;
        self.out.flush()
    }
}

/// One rank's events. To Perfetto the rank is a process, and each of its lanes a thread.
struct Track<'a, W> {
    events: &'a mut EventWriter<W>,
    pid: u64,
    /// What is added to the rank's times to put them on the common axis.
    offset: i64,
    lanes: Vec<Lane>,
}

/// Slices in one lane must not overlap, so several lanes may have the same name.
struct Lane {
    name: String,
    busy_until: i64,
}

/// Where a slice begins.
#[derive(Clone, Copy)]
struct SliceStart {
    tid: u64,
    time: i64,
}

impl<W: Write> Track<'_, W> {
    fn write(mut self, mut timed: Timed, overview: &Overview, names: Names) -> io::Result<()> {
        let pid = self.pid;
        let name = format!("{} on {}", names.rank(timed.rank), timed.header.host);
        self.events.add(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
        // Without this, Perfetto puts the rank with most slices first, which is one that has waited.
        self.events
            .add(json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid - 1}}))?;
        self.write_activity(timed.activity.take().unwrap_or_default())?;
        timed.samples.sort_by_key(|sample| sample.start);
        self.write_launches(&timed, overview)
    }

    fn write_activity(&mut self, mut activity: Activity) -> io::Result<()> {
        activity.kernels.sort_by_key(|kernel| kernel.during.start);
        for kernel in activity.kernels {
            let args = json!({"kernel": kernel.name.demangled, "blocks": kernel.blocks});
            self.add_to_lane("compute", kernel.during, &kernel.name.base, args)?;
        }
        for (lane, name, mut all) in
            [("copies", "copy", activity.copies), ("other NCCL", "NCCL kernel", activity.other_nccl)]
        {
            all.sort_by_key(|during| during.start);
            for during in all {
                self.add_to_lane(lane, during, name, json!({}))?;
            }
        }
        Ok(())
    }

    /// Writes a slice for each timed launch, with one inside it for the time that it has waited.
    fn write_launches(&mut self, timed: &Timed, overview: &Overview) -> io::Result<()> {
        let kernel_names = Vec::from_iter(timed.kinds.iter().map(|kind| KernelName::new(&kind.kernel).demangled));
        for sample in &timed.samples {
            let kind = timed.kind_of(sample);
            let waited_ns = overview.waiting(timed, sample).map(|waiting| waiting.own_ns);
            let args = json!({
                "sequence": sample.sequence,
                "bytes": sample.size,
                "kernel": kernel_names[sample.kind as usize],
                "waiting_ns": waited_ns,
                "site": kind.site.as_ref().map(ToString::to_string),
                "protocol": kind.choice.as_ref().map(ToString::to_string),
            });
            let label = calls::label_of_launch(&kind.call, LaunchShape::of(kind), sample.size.map(size::format));
            let start =
                self.add_to_lane(&format!("comm={}", kind.call.comm), sample.start..sample.end(), &label, args)?;
            if let Some(waited_ns @ 1..) = waited_ns {
                self.add_slice(start, waited_ns, "waiting for peers", json!({}))?;
            }
        }
        Ok(())
    }

    /// Puts a slice in the first lane named `lane` that is free by then, or in a new one.
    fn add_to_lane(&mut self, lane: &str, during: Range<i64>, name: &str, args: Value) -> io::Result<SliceStart> {
        let start = during.start.saturating_add(self.offset).max(0);
        let length_ns = during.end.abs_diff(during.start);
        let free =
            self.lanes.iter().position(|it| it.name == lane && it.busy_until.saturating_sub(ROUNDING_NS) <= start);
        let at = free.unwrap_or(self.lanes.len());
        let tid = (self.pid << 8) + at as u64;
        if free.is_none() {
            self.lanes.push(Lane { name: lane.into(), busy_until: i64::MIN });
            self.events
                .add(json!({"ph": "M", "name": "thread_name", "pid": self.pid, "tid": tid, "args": {"name": lane}}))?;
        }
        // Times are written as floats, so slices that only touch could seem to overlap. A gap of 2 ns prevents that.
        let start = SliceStart { tid, time: start.max(self.lanes[at].busy_until.saturating_add(2)) };
        self.lanes[at].busy_until = start.time.saturating_add_unsigned(length_ns);
        self.add_slice(start, length_ns, name, args)?;
        Ok(start)
    }

    fn add_slice(&mut self, start: SliceStart, length_ns: u64, name: &str, args: Value) -> io::Result<()> {
        let [ts, dur] = [start.time as f64, length_ns as f64].map(|nanoseconds| nanoseconds / 1e3);
        self.events.add(
            json!({"ph": "X", "name": name, "pid": self.pid, "tid": start.tid, "ts": ts, "dur": dur, "args": args}),
        )
    }
}
