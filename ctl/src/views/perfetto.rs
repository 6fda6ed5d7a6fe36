//! Writes the timed NCCL launches as a trace in Chrome's JSON format, which Perfetto opens. Each rank has a track, with
//! a row (a *lane*) for each communicator. After `explain`, a rank also has lanes for its other kernels and its memory
//! copies.

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use anyhow::{Result, ensure};
use rangeshim_analysis::series::LaunchShape;
use rangeshim_analysis::times::{Activity, Overview, Recordings, Timed, TimedRanks};
use rangeshim_protocol::{KernelName, size};
use serde_json::{Value, json};

use super::words::{Names, calls};
use crate::base::output;
use crate::rundir::RunResults;

/// The trace begins this long before the first launch of the first rank that is written, which leaves room for ranks
/// that began earlier.
const MARGIN_NS: i64 = 60_000_000_000;
/// Rounding can make a kernel seem to start up to this long before the previous one has ended. So little overlap does
/// not move it to another row of the trace.
const ROUNDING_NS: i64 = 100;
/// Times are written as floats, so two slices that only touch could seem to overlap. A gap of this length prevents
/// that.
const GAP_BETWEEN_SLICES_NS: i64 = 2;
/// Perfetto shows each row of a rank as a thread. The row's thread id is the rank's process id in the trace times this,
/// plus the row's index, so that ranks do not share thread ids.
const THREAD_IDS_PER_RANK: u64 = 256;

/// Prints the run's timed NCCL launches on standard output, as a trace for Perfetto. It is no error if the reader
/// closes the pipe early.
pub fn print(results: &RunResults) -> Result<()> {
    let has_times = !results.report.times.timings.is_empty();
    ensure!(has_times, "this run has no times for a trace; `rangeshim run --time` takes them");
    output::stream(|stdout| write_trace(results, BufWriter::new(stdout)))
}

/// Writes the run's timed NCCL launches to `out` as a Perfetto trace, in which each rank is a process.
///
/// The ranks' files are read twice, so that only a few ranks' times (`Timed`) are in memory at once. `first_look` fills
/// `overview`, which matches collectives across ranks and aligns their clocks. `second_look` writes one rank after
/// another. It does not warn of damaged files, because the report does.
fn write_trace(results: &RunResults, out: impl Write) -> io::Result<()> {
    let names = Names::of(&results.report.job);
    // If `rangeshim explain` has traced some training steps (`window`), their kernel traces are read along with the
    // times of NCCL's calls.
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
    let mut zero_of_first_rank = None;
    let mut outcome = Ok(());
    let write_rank = |timed: Timed| {
        // Each rank measures its times from a zero of its own. This is where that zero lies on a time axis common to
        // all ranks.
        let own_zero = overview.zero_of(&timed);
        // The trace's time 0 is `MARGIN_NS` before that of the first rank to be written, which leaves room for ranks
        // that began earlier.
        let first_zero = *zero_of_first_rank.get_or_insert(own_zero);
        let offset_ns = own_zero.wrapping_sub(first_zero).saturating_add(MARGIN_NS);
        // The pid is the rank's place in the sorted `ranks`, from 1, because Perfetto takes 0 for Linux's idle task.
        let pid = 1 + ranks.partition_point(|rank| *rank < timed.rank) as u64;
        // This closure is called for each rank and cannot stop that loop. So after a write has failed, it keeps the
        // error in `outcome` and writes no more.
        if outcome.is_ok() {
            outcome = Track { events: &mut events, pid, offset_ns, lanes: Vec::new() }.write(timed, &overview, names);
        }
    };
    times.second_look(std::convert::identity, write_rank);
    outcome?;
    events.end()
}

/// Writes the JSON array of trace events, one on each line.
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

/// Writes one rank's trace events. To Perfetto the rank is a process, and each of its rows (lanes) a thread.
struct Track<'a, W> {
    events: &'a mut EventWriter<W>,
    pid: u64,
    /// What is added to this rank's times to put them on the time axis that all ranks share.
    offset_ns: i64,
    lanes: Vec<Lane>,
}

/// One row in a rank's track. Slices in one lane must not overlap, so overlapping kernels go in several lanes of the
/// same name.
struct Lane {
    name: String,
    /// When the last slice in this row of the trace ends.
    busy_until: i64,
}

/// Where a slice of the trace begins: in which row, given as Perfetto's thread id, and at what time in nanoseconds.
#[derive(Clone, Copy)]
struct SliceStart {
    tid: u64,
    time: i64,
}

impl<W: Write> Track<'_, W> {
    /// Writes one rank's track: its name and position, its traced kernels and copies if any, and its timed NCCL
    /// launches.
    fn write(mut self, mut timed: Timed, overview: &Overview, names: Names) -> io::Result<()> {
        let pid = self.pid;
        let name = format!("{} on {}", names.rank(timed.rank), timed.header.host);
        self.events.add(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
        // Keep the ranks in the order of their numbers. Without a sort index, Perfetto puts the rank with most slices
        // first, which is one that has extra slices for waiting.
        self.events
            .add(json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid - 1}}))?;
        self.write_activity(timed.activity.take().unwrap_or_default())?;
        timed.samples.sort_by_key(|sample| sample.start);
        self.write_launches(&timed, overview)
    }

    /// Writes a slice for each piece of GPU work that `explain` has traced beside the timed NCCL launches: compute
    /// kernels, memory copies, and NCCL kernels that were not timed.
    fn write_activity(&mut self, mut activity: Activity) -> io::Result<()> {
        activity.kernels.sort_by_key(|kernel| kernel.during.start);
        for kernel in activity.kernels {
            let args = json!({"kernel": kernel.name.demangled, "blocks": kernel.blocks});
            self.add_to_lane("compute", kernel.during, &kernel.name.base, args)?;
        }
        self.write_intervals("copies", "copy", activity.copies)?;
        self.write_intervals("other NCCL", "NCCL kernel", activity.other_nccl)
    }

    /// Writes a slice named `name` for each of `intervals`, in the rank's rows of the trace that are named `lane`.
    fn write_intervals(&mut self, lane: &str, name: &str, mut intervals: Vec<Range<i64>>) -> io::Result<()> {
        intervals.sort_by_key(|during| during.start);
        for during in intervals {
            self.add_to_lane(lane, during, name, json!({}))?;
        }
        Ok(())
    }

    /// Writes a slice for each timed NCCL launch of one rank, in the trace's row for its communicator. If the kernel
    /// has waited for other ranks, a second slice inside the first shows for how long.
    fn write_launches(&mut self, timed: &Timed, overview: &Overview) -> io::Result<()> {
        // Each sample is one launch, and refers by index to its kind (its call, kernel and call site). So each kind's
        // kernel name is demangled only once.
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
                "layer": timed.layer(sample.layer).map(ToString::to_string),
                "protocol": kind.choice.as_ref().map(ToString::to_string),
            });
            let label = calls::label_of_launch(&kind.call, LaunchShape::of(kind), sample.size.map(size::format));
            let lane = match kind.call.comm_number() {
                Some(number) => format!("comm={number}"),
                None => format!("provider={}", kind.call.provider().name()),
            };
            let start = self.add_to_lane(&lane, sample.start..sample.end(), &label, args)?;
            if let Some(waited_ns @ 1..) = waited_ns {
                self.add_slice(start, waited_ns, "waiting for peers", json!({}))?;
            }
        }
        Ok(())
    }

    /// Writes a slice named `name` in a row named `lane_name`. `during` is its start and end by the rank's own clock.
    /// Returns where the slice begins, so that the caller can nest another in it.
    fn add_to_lane(&mut self, lane_name: &str, during: Range<i64>, name: &str, args: Value) -> io::Result<SliceStart> {
        // Adding `offset_ns` converts a time on this rank's own clock to the trace's time, which all ranks share.
        let start_ns = during.start.saturating_add(self.offset_ns).max(0);
        let length_ns = during.end.abs_diff(during.start);
        // Slices in one row (lane) of the Perfetto trace must not overlap. So this finds a row of that name that is
        // free at `start_ns`, or adds another.
        let index = self.free_lane(lane_name, start_ns)?;
        // Times are written as floats, so slices that touch could seem to overlap. The slice is moved to leave a tiny
        // gap.
        let earliest_ns = self.lanes[index].busy_until.saturating_add(GAP_BETWEEN_SLICES_NS);
        let start = SliceStart { tid: self.thread_id(index), time: start_ns.max(earliest_ns) };
        self.lanes[index].busy_until = start.time.saturating_add_unsigned(length_ns);
        self.add_slice(start, length_ns, name, args)?;
        Ok(start)
    }

    /// The index of the rank's first row called `name` whose last slice has ended by `start_ns`. If there is none, it
    /// adds a row, and writes the trace event that names it.
    fn free_lane(&mut self, name: &str, start_ns: i64) -> io::Result<usize> {
        // An overlap of up to `ROUNDING_NS` comes from rounded times, and does not call for another row.
        let is_free = |lane: &Lane| lane.name == name && lane.busy_until.saturating_sub(ROUNDING_NS) <= start_ns;
        if let Some(index) = self.lanes.iter().position(is_free) {
            return Ok(index);
        }
        let index = self.lanes.len();
        self.lanes.push(Lane { name: name.into(), busy_until: i64::MIN });
        let tid = self.thread_id(index);
        self.events
            .add(json!({"ph": "M", "name": "thread_name", "pid": self.pid, "tid": tid, "args": {"name": name}}))?;
        Ok(index)
    }

    fn thread_id(&self, lane_index: usize) -> u64 {
        self.pid * THREAD_IDS_PER_RANK + lane_index as u64
    }

    /// Writes one slice, as a complete event (`"ph": "X"`) of Chrome's trace format, whose times are in microseconds.
    fn add_slice(&mut self, start: SliceStart, length_ns: u64, name: &str, args: Value) -> io::Result<()> {
        let start_us = start.time as f64 / 1e3;
        let length_us = length_ns as f64 / 1e3;
        self.events.add(json!({
            "ph": "X", "name": name, "pid": self.pid, "tid": start.tid, "ts": start_us, "dur": length_us, "args": args
        }))
    }
}
