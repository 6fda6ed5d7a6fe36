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
//!
//! The kernels of other providers that communicate are treated as NCCL's throughout.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangeshim_protocol::times::{Extra, LaunchKind, Sample, WindowLaunch};
use rangeshim_protocol::trace::{HostCall, Launched, Trace, Work};
use rangeshim_protocol::{Call, KernelName, Op};

use super::beyond_nccl;
use super::graph_calls::{self, Carrier, RanNode};
use super::timed::{Activity, Timed, TracedKernel};
use crate::thresholds::{BRIEF_COPY_NS, GPU_CLOCK_ERROR_NS, LEAST_RECORDED_SHARE};

/// Why a trace that a process has saved is of no use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Untraced {
    /// CUPTI gave no records. Holds the reason that the preloaded library gave, for the user.
    Unavailable(String),
    /// The process has traced launches, and the file of its trace is not there.
    NotSaved,
    /// The file is not there, but the job is still running and may yet save it.
    NotSavedYet,
    RecordsDropped,
    KernelsDoNotFitLaunches,
}

/// Attaches a kernel trace to `ranks`, which are those of one process. `trace` is what the process has saved, if
/// anything, of one window (a few steps traced by `explain`). The launches of other windows are left out. If the trace
/// is of no use, the ranks keep the times of their CUDA events. `demangled` gives the kernel of a mangled name.
pub fn attach_trace(
    ranks: &mut [Timed],
    trace: Option<&Trace>,
    demangled: fn(&str) -> Arc<KernelName>,
) -> Result<(), Untraced> {
    let window = trace.map_or(0..0, |trace| trace.from..trace.to);
    for timed in ranks.iter_mut() {
        // Drop the NCCL launches that were made in another period of tracing than the one that `trace` covers.
        // `launch.from` is the time of day at which the call began. Launches made while nothing was traced have no
        // `launch()`, and are kept.
        timed.samples.retain(|sample| sample.launch().is_none_or(|launch| window.contains(&launch.from)));
    }
    let trace = trace.map(|trace| Trace { work: beyond_nccl::without_early_starts(&trace.work), ..trace.clone() });
    let outcome = trace.map_or(Ok(()), |trace| apply(ranks, TraceIndex::of(&trace, demangled)));
    for untraced in ranks.iter_mut().filter(|timed| timed.activity.is_none()) {
        // This rank has no usable kernel trace. Its NCCL launches that no CUDA events have timed are dropped, because
        // only a trace could have given their times.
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

/// Checks that the trace of `index` is complete and fits the launches of `ranks`. If so, gives each NCCL launch the
/// times of its kernels, and assigns the trace's other kernels and its copies to the ranks that may have launched them.
fn apply(ranks: &mut [Timed], mut index: TraceIndex) -> Result<(), Untraced> {
    let trace = index.trace;
    if let Some(why) = &trace.unavailable {
        return Err(Untraced::Unavailable(why.clone()));
    }
    if trace.dropped != 0 {
        return Err(Untraced::RecordsDropped);
    }
    if index.lacks_kernels() || !ranks.iter().all(|timed| index.fits(timed)) {
        return Err(Untraced::KernelsDoNotFitLaunches);
    }
    // First give each rank the NCCL kernels that it launched. That reveals which CUDA streams it uses, by which the
    // trace's other kernels are then assigned to ranks.
    let streams_of_ranks = Vec::from_iter(ranks.iter_mut().map(|timed| index.retime(timed)));
    for (timed, own) in ranks.iter_mut().zip(&streams_of_ranks) {
        timed.activity = Some(index.activity_of(timed, |stream| own.may_own(stream, &streams_of_ranks)));
    }
    Ok(())
}

/// The offset that converts a time in `trace` to the time base of the rank's launches in `timed`.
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
    /// Whether GPU work on `stream` may be this rank's, among `all` ranks of its process. Ranks that ran NCCL on that
    /// GPU come first, and among those the ranks that used that stream. If several ranks tie, the work counts for each.
    fn may_own(&self, stream: DeviceStream, all: &[RankStreams]) -> bool {
        // This scores how likely it is that `rank` launched a kernel or a copy that ran on `stream`. The strongest sign
        // is that the rank ran NCCL kernels on that GPU, the next that it ran them on that stream, and the weakest that
        // its threads launched anything on that stream.
        let claim = |rank: &RankStreams| {
            let is_its_gpu = rank.of_its_nccl_kernels.iter().any(|(device, _)| *device == stream.0);
            (is_its_gpu, rank.of_its_nccl_kernels.contains(&stream), rank.of_its_threads.contains(&stream))
        };
        all.len() == 1 || all.iter().map(claim).max() == Some(claim(self))
    }
}

/// A CUPTI trace, with NCCL's kernels paired to the host's launch calls that we intercepted. A kernel is named by its
/// index in `trace.work`.
struct TraceIndex<'a> {
    trace: &'a Trace,
    names: Vec<Arc<KernelName>>,
    /// For each of `names`, whether the kernel communicates.
    communicates: Vec<bool>,
    /// All work of each replay of a CUDA graph, by its correlation id, in the order of the graph's nodes.
    replays: BTreeMap<u32, Vec<usize>>,
    /// The NCCL kernels of each launch that has ended, by the thread and the start time of the CUDA API call that made
    /// the launch.
    launches: BTreeMap<(u32, i64), Vec<usize>>,
    /// For each entry of `trace.work`, whether it has been assigned to a timed NCCL launch.
    is_claimed: Vec<bool>,
}

impl<'a> TraceIndex<'a> {
    /// Pairs NCCL's kernels on the GPU (in `trace.work`) with the CUDA API calls that launched them (`trace.calls`).
    /// `launches` maps each such call's thread and start time to its kernels: one, or all of NCCL's in a CUDA graph.
    ///
    /// They are paired by order: kernels run in launch order on each stream, and graphs on each device.
    fn of(trace: &'a Trace, demangled: fn(&str) -> Arc<KernelName>) -> TraceIndex<'a> {
        let names = Vec::from_iter(trace.names.iter().map(|name| demangled(name)));
        let communicates =
            (0..).zip(&names).map(|(at, name)| name.is_nccl() || trace.of_providers.contains(&at)).collect();
        let mut replays = BTreeMap::<u32, Vec<usize>>::new();
        for (at, work) in trace.work.iter().enumerate().filter(|(_, work)| work.node != 0) {
            replays.entry(work.correlation).or_default().push(at);
        }
        replays.values_mut().for_each(|nodes| nodes.sort_by_key(|at| trace.work[*at].node));
        let is_claimed = vec![false; trace.work.len()];
        let mut index = TraceIndex { trace, names, communicates, replays, launches: BTreeMap::new(), is_claimed };
        // The trace's NCCL kernels are put in a queue for each device and stream, in the order in which they ran, to be
        // paired with the host's launch calls. Kernels of CUDA graphs have one queue for each device (with the stream
        // `None`), in which an entry holds all NCCL kernels of one graph launch.
        let mut queues = BTreeMap::<_, BTreeMap<i64, Vec<usize>>>::new();
        for (at, work) in trace.work.iter().enumerate() {
            if index.communicating(work).is_some() {
                let is_in_a_graph = work.node != 0;
                let queue = queues.entry((work.device, (!is_in_a_graph).then_some(work.stream))).or_default();
                // The key keeps the queue of NCCL kernels in launch order. For a kernel outside any CUDA graph, it is
                // the start time. For a kernel in a graph, it is CUPTI's correlation id, which all kernels of one graph
                // launch share, and which grows with each launch.
                queue.entry(if is_in_a_graph { work.correlation.into() } else { work.start }).or_default().push(at);
            }
        }
        // Go through the CUDA API calls that launched an NCCL kernel, or a CUDA graph with NCCL kernels, in order. Each
        // is paired with the earliest unpaired NCCL kernel on its stream, or the earliest unpaired graph on its device.
        // A call stays unpaired if its stream was not recorded, or if no such kernel or graph is left.
        let of_nccl = trace.calls.iter().filter(|call| call.launched != Launched::Other);
        for &HostCall { thread, start, launched, place, .. } in of_nccl {
            let queue = place.map(|(device, stream)| (device, (launched == Launched::NcclKernel).then_some(stream)));
            if let Some((_, mut kernels)) = queue.and_then(|queue| queues.get_mut(&queue)?.pop_first()) {
                // `node` grows with a kernel's position in its CUDA graph.
                kernels.sort_by_key(|at| trace.work[*at].node);
                index.launches.insert((thread, start), kernels);
            }
        }
        index
    }

    fn name_of(&self, work: &Work) -> Option<&Arc<KernelName>> {
        self.names.get(work.name? as usize)
    }

    /// The name of `work`, if it is a kernel that communicates.
    fn communicating(&self, work: &Work) -> Option<&KernelName> {
        let at = work.name? as usize;
        self.communicates.get(at)?.then(|| &*self.names[at])
    }

    /// What has carried out each of `calls` in the replay of a CUDA graph that has the communicating `kernels`.
    fn carriers(&self, calls: &[Call], kernels: &[usize]) -> Option<Vec<Carrier>> {
        let replay = self.replays.get(&self.trace.work[*kernels.first()?].correlation)?;
        let node = |&at: &usize| {
            let work = &self.trace.work[at];
            RanNode { at, work, communicating: self.communicating(work) }
        };
        graph_calls::carriers(calls, &Vec::from_iter(replay.iter().map(node)))
    }

    /// The indices in `trace.work` of the NCCL kernels that `thread` launched during one timed NCCL call, which lasted
    /// from the time of day `from` until `to`.
    fn kernels_of(&self, WindowLaunch { thread, from, to, .. }: WindowLaunch) -> Vec<usize> {
        let [from, to] = [from, to].map(|time| time.wrapping_sub(self.trace.from) as i64);
        self.launches.range((thread, from)..=(thread, to.max(from))).flat_map(|(_, kernels)| kernels).copied().collect()
    }

    /// Whether the trace has far fewer kernels than the host had launched, up to the launch of the last NCCL kernel
    /// that was recorded. CUPTI can lose all the kernels of one thread.
    fn lacks_kernels(&self) -> bool {
        let last = self.launches.keys().map(|(_, start)| *start).max();
        let earlier = self.trace.calls.iter().filter(|call| Some(call.start) <= last);
        let launched: u64 = earlier.map(|call| 1 + u64::from(call.followers)).sum();
        // Count the GPU work that CUPTI has recorded, to compare it with the number of launches by the host. Copies and
        // memsets, which have no name, count only inside a CUDA graph (`node != 0`), because the host's count includes
        // launches of graphs.
        let recorded = self.trace.work.iter().filter(|work| work.name.is_some() || work.node != 0).count();
        (recorded as f64) < LEAST_RECORDED_SHARE * launched as f64
    }

    /// Whether the pairing of kernels with launches holds up for the rank `timed`. Some launches must have kernels, and
    /// no kernel may have another name than was seen at its launch, or have begun before its launch.
    fn fits(&self, timed: &Timed) -> bool {
        let mut has_found_one = false;
        let mut has_missed_one = false;
        for sample in &timed.samples {
            // Skip an NCCL launch that was made while CUPTI was not tracing. Only the others have a `launch()`: the
            // thread and the time by which their kernels are found in the trace.
            let Some(launch) = sample.launch() else { continue };
            let kind = timed.kind_of(sample);
            let Some(first) = self.kernels_of(launch).first().map(|at| &self.trace.work[*at]) else {
                // The trace has no kernel for this launch. That casts doubt on the trace only if the launch was of a
                // CUDA graph or of one of NCCL's own kernels, because we look for no other kernels.
                has_missed_one |= kind.graph || !kind.call.is_nccl() || KernelName::new(&kind.kernel).is_nccl();
                continue;
            };
            let has_its_name = kind.graph || self.name_of(first).is_some_and(|name| name.mangled == kind.kernel);
            // `launch.from` is a time of day, while the trace's times count from `trace.from`. Both are in nanoseconds.
            let launched_at = launch.from.wrapping_sub(self.trace.from) as i64;
            if !has_its_name || first.start.saturating_add(GPU_CLOCK_ERROR_NS) < launched_at {
                return false;
            }
            has_found_one = true;
        }
        has_found_one || !has_missed_one
    }

    /// Replaces the CUDA-event times of one rank's NCCL launches (`timed.samples`) by the times of their kernels in the
    /// trace, and marks those kernels as assigned (`is_claimed`). A CUDA graph's launch becomes a sample for each NCCL
    /// call in it (its `parts`), where possible. A traced launch with no kernel in the trace is dropped, since its
    /// times go by another clock, unless it ran on copy engines and so has no other times.
    ///
    /// Returns the streams of the rank's NCCL kernels, and those on which its threads launched anything. They tell
    /// which of the trace's other kernels and copies are this rank's.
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
            // An NCCL launch that was made while CUPTI was not tracing has no kernel in the trace, so it keeps the
            // times that CUDA events measured.
            let Some(launch) = sample.launch() else {
                timed.samples.push(sample);
                continue;
            };
            threads.insert(launch.thread);
            if timed.kind_of(&sample).kernel == Call::COPY_ENGINES {
                timed.samples.push(sample);
                continue;
            }
            let kernels = self.kernels_of(launch);
            streams
                .of_its_nccl_kernels
                .extend(kernels.iter().map(|at| (trace.work[*at].device, trace.work[*at].stream)));

            let is_graph = timed.kind_of(&sample).graph;
            let mut in_graph = sample.extra.as_mut().map(|extra| std::mem::take(&mut extra.parts)).unwrap_or_default();
            in_graph.retain(|part| launches_a_kernel(timed.kind_of(part), part));
            // An ordinary NCCL launch gets the times of its kernel, which is marked as assigned to it. A CUDA graph
            // whose kernels do not fit its calls cannot be split into those, so it is timed as a whole. Its kernels
            // stay unassigned, and later count as NCCL work of no known call.
            let calls = Vec::from_iter(in_graph.iter().map(|part| timed.kind_of(part).call));
            let Some(carriers) = is_graph.then(|| self.carriers(&calls, &kernels)).flatten() else {
                kernels.iter().for_each(|at| self.is_claimed[*at] = !is_graph);
                timed.samples.extend(with_times_of(sample, &kernels));
                continue;
            };
            timed.split_replays.extend(with_times_of(sample, &kernels));
            for (mut part, carrier) in in_graph.into_iter().zip(carriers) {
                part.extra.get_or_insert_with(Box::<Extra>::default).launch = Some(launch);
                let kernel = &mut timed.kinds[part.kind as usize].kernel;
                match carrier {
                    Carrier::Kernel(at) => {
                        self.is_claimed[at] = true;
                        *kernel = self.name_of(&trace.work[at]).map(|name| name.mangled.clone()).unwrap_or_default();
                        timed.samples.extend(with_times_of(part, &[at]));
                    }
                    Carrier::CopyEngines { during } => {
                        *kernel = Call::COPY_ENGINES.into();
                        let time = during.end.abs_diff(during.start);
                        timed.samples.push(Sample { start: during.start.saturating_add(shift), time, ..part });
                    }
                    Carrier::Unknown => {}
                }
            }
        }
        let of_its_threads = trace.calls.iter().filter(|call| threads.contains(&call.thread));
        streams.of_its_threads = of_its_threads.filter_map(|call| call.place).collect();
        streams
    }

    /// The traced GPU work of the rank `timed` that belongs to no timed NCCL launch. `may_own` says whether work on a
    /// stream may be this rank's.
    fn activity_of(&self, timed: &Timed, may_own: impl Fn(DeviceStream) -> bool) -> Activity {
        let shift = shift(self.trace, timed);
        let shifted = |start: i64, end: i64| start.saturating_add(shift)..end.saturating_add(shift);
        let mut activity = Activity::default();
        let is_barrier =
            |work: &Work| self.communicating(work).and_then(|it| it.family).is_some_and(|it| it.op == Op::Barrier);
        let at_barriers = beyond_nccl::copies_at_barriers(&self.trace.work, is_barrier);
        for ((work, is_claimed), is_at_a_barrier) in self.trace.work.iter().zip(&self.is_claimed).zip(at_barriers) {
            // Skip the kernels that are already assigned to a timed NCCL launch (`is_claimed`), and any work on a
            // stream that belongs to another rank of the process.
            if *is_claimed || !may_own((work.device, work.stream)) {
                continue;
            }
            let during = shifted(work.start, work.end);
            match self.name_of(work) {
                None if is_at_a_barrier => activity.copies_at_barriers.push(during),
                None if work.end.abs_diff(work.start) < BRIEF_COPY_NS => {}
                None => activity.copies.push(during),
                Some(_) if self.communicating(work).is_some() => activity.other_nccl.push(during),
                Some(name) => activity.kernels.push(TracedKernel {
                    name: name.clone(),
                    blocks: work.blocks,
                    is_replayed: work.node != 0,
                    during,
                }),
            }
        }
        // Find this rank's launch calls on the host, by their CUDA stream (`place`). A call whose stream was not
        // recorded is attributed to every rank of the process.
        let launches = self.trace.calls.iter().filter(|call| call.place.is_none_or(&may_own));
        activity.host_busy = launches.map(HostCall::busy).map(|busy| shifted(busy.start, busy.end)).collect();
        activity
    }
}

/// Whether NCCL launches a kernel for this call. It does not for a call of no bytes, or for a collective of one rank.
fn launches_a_kernel(kind: &LaunchKind, sample: &Sample) -> bool {
    sample.size != Some(0) && (kind.call.nranks > 1 || !kind.call.op.is_collective())
}
