//! Attaches a process's trace to its ranks. Each timed launch gets the times of its own kernels, and the rest of the
//! trace becomes the ranks' compute and copies.
//!
//! CUPTI's records do not say which NCCL call a kernel is of. Two things lead there:
//!
//! ```text
//! sample            has its thread, and the times between which that was inside the NCCL call
//!   -> host launch  is that thread's launch between those times, and has a stream
//!   -> kernel       the Nth of NCCL's kernels on a stream is that of the Nth such launch on it
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangeshim_protocol::KernelName;
use rangeshim_protocol::times::{Extra, LaunchKind, Sample, WindowLaunch};
use rangeshim_protocol::trace::{HostCall, Launched, Trace, Work};

use super::timed::{Activity, Timed, TracedKernel};
use crate::thresholds::{GPU_CLOCK_ERROR_NS, HOST_BUSY_AFTER_A_LAUNCH_NS, LEAST_RECORDED_SHARE};

/// Why a trace that a process has saved is of no use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Untraced {
    /// CUPTI gave no records. Holds the library's reason, for the user.
    Unavailable(String),
    RecordsDropped,
    KernelsDoNotFitLaunches,
}

/// `ranks` are those of one process, and `trace` is what it has saved of a window, if anything. The samples of other
/// windows are left out. If the trace is of no use, the ranks keep the times of their CUDA events.
pub fn attach_trace(ranks: &mut [Timed], trace: Option<&Trace>) -> Result<(), Untraced> {
    let window = trace.map_or(0..0, |trace| trace.from..trace.to);
    for timed in ranks.iter_mut() {
        timed.samples.retain(|sample| sample.launch().is_none_or(|launch| window.contains(&launch.from)));
    }
    let outcome = trace.map_or(Ok(()), |trace| apply(ranks, trace));
    for untraced in ranks.iter_mut().filter(|timed| timed.activity.is_none()) {
        untraced.drop_launches_without_times();
    }
    outcome
}

impl Timed {
    /// Leaves out the launches that no CUDA events have timed. Only a trace could have told their times.
    pub fn drop_launches_without_times(&mut self) {
        self.samples.retain(|sample| !sample.extra.as_ref().is_some_and(|extra| extra.lacks_time));
    }
}

fn apply(ranks: &mut [Timed], trace: &Trace) -> Result<(), Untraced> {
    if let Some(why) = &trace.unavailable {
        return Err(Untraced::Unavailable(why.clone()));
    }
    if trace.dropped != 0 {
        return Err(Untraced::RecordsDropped);
    }
    let mut index = TraceIndex::of(trace);
    if index.lacks_kernels() || !ranks.iter().all(|timed| index.fits(timed)) {
        return Err(Untraced::KernelsDoNotFitLaunches);
    }
    let streams_of_ranks = Vec::from_iter(ranks.iter_mut().map(|timed| index.retime(timed)));
    for (timed, own) in ranks.iter_mut().zip(&streams_of_ranks) {
        timed.activity = Some(index.activity_of(timed, |stream| own.may_own(stream, &streams_of_ranks)));
    }
    Ok(())
}

/// What is added to a time of the trace to make it one of the rank's.
fn shift(trace: &Trace, timed: &Timed) -> i64 {
    trace.from.wrapping_sub(timed.header.began) as i64
}

/// A device, and a stream on it, as CUPTI numbers them.
type DeviceStream = (u32, u32);

/// The streams that one rank of a process is known to have used.
#[derive(Default)]
struct RankStreams {
    of_its_nccl_kernels: BTreeSet<DeviceStream>,
    of_its_threads: BTreeSet<DeviceStream>,
}

impl RankStreams {
    /// Whether work on `stream` may be this rank's, among `all` ranks of its process. The GPU decides first, and then the
    /// stream. Work of which neither tells belongs to all the ranks that remain.
    fn may_own(&self, stream: DeviceStream, all: &[RankStreams]) -> bool {
        let claim = |rank: &RankStreams| {
            let is_its_gpu = rank.of_its_nccl_kernels.iter().any(|(device, _)| *device == stream.0);
            (is_its_gpu, rank.of_its_nccl_kernels.contains(&stream), rank.of_its_threads.contains(&stream))
        };
        all.len() == 1 || all.iter().map(claim).max() == Some(claim(self))
    }
}

/// A trace, with NCCL's kernels paired to the launches that the hooks saw. Kernels are known by their place in its work.
struct TraceIndex<'a> {
    trace: &'a Trace,
    names: Vec<Arc<KernelName>>,
    /// NCCL's kernels of each launch that has ended, by the launch's thread and start.
    launches: BTreeMap<(u32, i64), Vec<usize>>,
    /// For each piece of work, whether a sample has taken it.
    is_claimed: Vec<bool>,
}

impl<'a> TraceIndex<'a> {
    /// Kernels run in the order of their launches on each stream, and graphs in that order on each device.
    fn of(trace: &'a Trace) -> TraceIndex<'a> {
        let names = trace.names.iter().map(|name| Arc::new(KernelName::new(name))).collect();
        let mut index =
            TraceIndex { trace, names, launches: BTreeMap::new(), is_claimed: vec![false; trace.work.len()] };
        // Each stream has a queue of its lone kernels, and each device one of its graphs, under the stream `None`.
        let mut queues = BTreeMap::<_, BTreeMap<i64, Vec<usize>>>::new();
        for (at, work) in trace.work.iter().enumerate() {
            if index.name_of(work).is_some_and(|name| name.is_nccl()) {
                let is_in_a_graph = work.node != 0;
                let queue = queues.entry((work.device, (!is_in_a_graph).then_some(work.stream))).or_default();
                queue.entry(if is_in_a_graph { work.correlation.into() } else { work.start }).or_default().push(at);
            }
        }
        let of_nccl = trace.calls.iter().filter(|call| call.launched != Launched::Other);
        for &HostCall { thread, start, launched, place, .. } in of_nccl {
            let queue = place.map(|(device, stream)| (device, (launched == Launched::NcclKernel).then_some(stream)));
            if let Some((_, mut kernels)) = queue.and_then(|queue| queues.get_mut(&queue)?.pop_first()) {
                kernels.sort_by_key(|at| trace.work[*at].node);
                index.launches.insert((thread, start), kernels);
            }
        }
        index
    }

    fn name_of(&self, work: &Work) -> Option<&Arc<KernelName>> {
        self.names.get(work.name? as usize)
    }

    /// NCCL's kernels that a thread launched while it was inside one timed call.
    fn kernels_of(&self, WindowLaunch { thread, from, to, .. }: WindowLaunch) -> Vec<usize> {
        let [from, to] = [from, to].map(|time| time.wrapping_sub(self.trace.from) as i64);
        self.launches.range((thread, from)..=(thread, to.max(from))).flat_map(|(_, kernels)| kernels).copied().collect()
    }

    /// Whether far fewer kernels were recorded than had been launched before the last of NCCL's that has ended. CUPTI can
    /// lose all the kernels of one thread.
    fn lacks_kernels(&self) -> bool {
        let last = self.launches.keys().map(|(_, start)| *start).max();
        let launched = self.trace.calls.iter().filter(|call| Some(call.start) <= last).count();
        let recorded = self.trace.work.iter().filter(|work| work.name.is_some() || work.node != 0).count();
        (recorded as f64) < LEAST_RECORDED_SHARE * launched as f64
    }

    /// Whether the pairing holds up for the launches of `timed`. Some must have kernels, and no kernel may have another
    /// name than the hooks saw, or have begun before its launch.
    fn fits(&self, timed: &Timed) -> bool {
        let mut has_found_one = false;
        let mut has_missed_one = false;
        for sample in &timed.samples {
            let Some(launch) = sample.launch() else { continue };
            let kind = timed.kind_of(sample);
            let Some(first) = self.kernels_of(launch).first().map(|at| &self.trace.work[*at]) else {
                has_missed_one |= kind.graph || KernelName::new(&kind.kernel).is_nccl();
                continue;
            };
            let has_its_name = kind.graph || self.name_of(first).is_some_and(|name| name.mangled == kind.kernel);
            let launched_at = launch.from.wrapping_sub(self.trace.from) as i64;
            if !has_its_name || first.start.saturating_add(GPU_CLOCK_ERROR_NS) < launched_at {
                return false;
            }
            has_found_one = true;
        }
        has_found_one || !has_missed_one
    }

    /// Gives each sample of `timed` the time of its kernels, and puts the calls in a graph in the graph's place. A sample
    /// that has no kernel in the trace is left out, since its times go by another clock.
    fn retime(&mut self, timed: &mut Timed) -> RankStreams {
        let trace = self.trace;
        let shift = shift(trace, timed);
        let with_times_of = |sample: Sample, kernels: &[usize]| {
            let start = kernels.iter().map(|at| trace.work[*at].start).min()?;
            let end = kernels.iter().map(|at| trace.work[*at].end).max()?;
            Some(Sample { start: start.saturating_add(shift), time: end.abs_diff(start), ..sample })
        };
        let mut streams = RankStreams::default();
        let mut threads = BTreeSet::new();
        for mut sample in std::mem::take(&mut timed.samples) {
            let Some(launch) = sample.launch() else {
                timed.samples.push(sample);
                continue;
            };
            let kernels = self.kernels_of(launch);
            threads.insert(launch.thread);
            streams
                .of_its_nccl_kernels
                .extend(kernels.iter().map(|at| (trace.work[*at].device, trace.work[*at].stream)));

            let is_graph = timed.kind_of(&sample).graph;
            let mut in_graph = sample.extra.as_mut().map(|extra| std::mem::take(&mut extra.parts)).unwrap_or_default();
            in_graph.retain(|part| launches_a_kernel(timed.kind_of(part), part));
            if !is_graph || in_graph.len() != kernels.len() {
                kernels.iter().for_each(|at| self.is_claimed[*at] = !is_graph);
                timed.samples.extend(with_times_of(sample, &kernels));
                continue;
            }
            for (mut part, at) in in_graph.into_iter().zip(kernels) {
                self.is_claimed[at] = true;
                let name = self.name_of(&trace.work[at]).map(|name| name.mangled.clone());
                timed.kinds[part.kind as usize].kernel = name.unwrap_or_default();
                part.extra.get_or_insert_with(Box::<Extra>::default).launch = Some(launch);
                timed.samples.extend(with_times_of(part, &[at]));
            }
        }
        let of_its_threads = trace.calls.iter().filter(|call| threads.contains(&call.thread));
        streams.of_its_threads = of_its_threads.filter_map(|call| call.place).collect();
        streams
    }

    /// The work that no sample has taken, on the streams that the rank of `timed` `may_own`.
    fn activity_of(&self, timed: &Timed, may_own: impl Fn(DeviceStream) -> bool) -> Activity {
        let shift = shift(self.trace, timed);
        let shifted = |start: i64, end: i64| start.saturating_add(shift)..end.saturating_add(shift);
        let mut activity = Activity::default();
        for (work, is_claimed) in self.trace.work.iter().zip(&self.is_claimed) {
            if *is_claimed || !may_own((work.device, work.stream)) {
                continue;
            }
            let during = shifted(work.start, work.end);
            match self.name_of(work) {
                None => activity.copies.push(during),
                Some(name) if name.is_nccl() => activity.other_nccl.push(during),
                Some(name) => activity.kernels.push(TracedKernel { name: name.clone(), blocks: work.blocks, during }),
            }
        }
        let launches = self.trace.calls.iter().filter(|call| call.place.is_none_or(&may_own));
        let busy = |call: &HostCall| shifted(call.start, call.start.saturating_add(HOST_BUSY_AFTER_A_LAUNCH_NS));
        activity.host_busy = launches.map(busy).collect();
        activity
    }
}

/// NCCL launches nothing for a call of no bytes, or for a collective of one rank.
fn launches_a_kernel(kind: &LaunchKind, sample: &Sample) -> bool {
    sample.size != Some(0) && (kind.call.nranks > 1 || !kind.call.op.is_collective())
}
