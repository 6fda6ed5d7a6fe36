//! Shares a process's trace out among its ranks. Their timed launches get the times of their kernels, and all else becomes
//! their activity.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::KernelName;
use rangeshim_protocol::times::{Extra, LaunchKind, Sample, WindowLaunch};
use rangeshim_protocol::trace::{HostCall, Launched, Trace, Work};

use super::timed::Timed;

/// A thread is taken to be at work for so long after it has begun a launch, unless it begins another sooner.
const LONGEST_GAP_NS: i64 = 500_000;
/// By how much the GPU's clock may be behind the host's.
const CLOCK_ERROR_NS: i64 = 2_000_000;

/// The part of the launches that must have kernels. Other streams may be a little behind NCCL's.
const FEWEST_RECORDED: f64 = 0.8;

/// What a traced rank did besides its timed launches.
#[derive(Default)]
pub struct Activity {
    pub kernels: Vec<Kernel>,
    /// With memsets.
    pub copies: Vec<Range<i64>>,
    /// NCCL's kernels that belong to no sample, or to a graph whose calls could not be told apart.
    pub other_nccl: Vec<Range<i64>>,
    /// When its threads were seen to be launching work.
    pub host_busy: Vec<Range<i64>>,
}

#[derive(Clone)]
pub struct Kernel {
    pub name: Arc<KernelName>,
    pub blocks: u64,
    pub during: Range<i64>,
}

/// `ranks` are those of the process that has written `trace`. They stay as they are if its kernels do not fit their
/// launches, and the result says whether they do.
pub fn apply(ranks: &mut [Timed], trace: &Trace) -> bool {
    let mut index = Index::of(trace);
    if index.lacks_kernels() || !ranks.iter().all(|timed| index.fits(timed)) {
        return false;
    }
    let places: Vec<_> = ranks.iter_mut().map(|timed| index.retime(timed)).collect();
    for (timed, own) in ranks.iter_mut().zip(&places) {
        let (mut activity, shift) = (Activity::default(), shift(trace, timed));
        let shifted = |start: i64, end: i64| start.saturating_add(shift)..end.saturating_add(shift);
        let unclaimed = trace.work.iter().zip(&index.is_claimed).filter(|(_, is_claimed)| !**is_claimed);
        for (work, _) in unclaimed.filter(|(work, _)| own.may_own((work.device, work.stream), &places)) {
            let during = shifted(work.start, work.end);
            match index.name_of(work) {
                None => activity.copies.push(during),
                Some(name) if name.is_nccl() => activity.other_nccl.push(during),
                Some(name) => activity.kernels.push(Kernel { name: name.clone(), blocks: work.blocks, during }),
            }
        }
        let calls = trace.calls.iter().filter(|call| call.place.is_none_or(|place| own.may_own(place, &places)));
        activity.host_busy = calls.map(|call| shifted(call.start, call.start.saturating_add(LONGEST_GAP_NS))).collect();
        timed.activity = Some(activity);
    }
    true
}

/// What makes a time of the trace one of the rank's.
fn shift(trace: &Trace, timed: &Timed) -> i64 {
    trace.from.wrapping_sub(timed.header.began) as i64
}

/// Devices with their streams: those on which a rank's NCCL kernels ran, and those that their threads have launched on.
#[derive(Default)]
struct Places {
    of_nccl: BTreeSet<(u32, u32)>,
    of_threads: BTreeSet<(u32, u32)>,
}

impl Places {
    /// By its GPU, or else by its stream. What neither tells belongs to all that remain.
    fn may_own(&self, place: (u32, u32), all: &[Places]) -> bool {
        let fit = |it: &Places| {
            let is_on_gpu = it.of_nccl.iter().any(|(device, _)| *device == place.0);
            (is_on_gpu, it.of_nccl.contains(&place), it.of_threads.contains(&place))
        };
        all.len() == 1 || all.iter().map(fit).max() == Some(fit(self))
    }
}

struct Index<'a> {
    trace: &'a Trace,
    names: Vec<Arc<KernelName>>,
    /// By thread and start, each launch of NCCL's work that has ended, with the places of NCCL's kernels among the work.
    launches: BTreeMap<(u32, i64), Vec<usize>>,
    is_claimed: Vec<bool>,
}

impl<'a> Index<'a> {
    /// Kernels come in the order of their launches on each stream, and graphs on each device.
    fn of(trace: &'a Trace) -> Index<'a> {
        let names = trace.names.iter().map(|name| Arc::new(KernelName::new(name))).collect();
        let mut index = Index { trace, names, launches: BTreeMap::new(), is_claimed: vec![false; trace.work.len()] };
        let mut queues = BTreeMap::<_, BTreeMap<i64, Vec<usize>>>::new();
        for (at, work) in
            trace.work.iter().enumerate().filter(|(_, it)| index.name_of(it).is_some_and(|name| name.is_nccl()))
        {
            let queue = queues.entry((work.device, (work.node == 0).then_some(work.stream))).or_default();
            queue.entry(if work.node == 0 { work.start } else { work.correlation.into() }).or_default().push(at);
        }
        for &HostCall { thread, start, launched, place, .. } in
            trace.calls.iter().filter(|it| it.launched != Launched::Other)
        {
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

    fn kernels_of(&self, WindowLaunch { thread, from, to, .. }: WindowLaunch) -> Vec<usize> {
        let [from, to] = [from, to].map(|time| time.wrapping_sub(self.trace.from) as i64);
        self.launches.range((thread, from)..=(thread, to.max(from))).flat_map(|(_, kernels)| kernels).copied().collect()
    }

    /// Whether far fewer kernels were recorded than had been launched before the last of NCCL's that has ended. CUPTI can
    /// lose all those of one thread.
    fn lacks_kernels(&self) -> bool {
        let last = self.launches.keys().map(|(_, start)| *start).max();
        let launched = self.trace.calls.iter().filter(|call| Some(call.start) <= last).count();
        let recorded = self.trace.work.iter().filter(|work| work.name.is_some() || work.node != 0).count();
        (recorded as f64) < FEWEST_RECORDED * launched as f64
    }

    /// Whether some of a rank's launches have kernels, and none has another's name or one that began before it.
    fn fits(&self, timed: &Timed) -> bool {
        let (mut found, mut missing) = (0, 0);
        for (kind, launch) in timed.samples.iter().filter_map(|sample| Some((timed.kind_of(sample), sample.launch()?)))
        {
            let Some(first) = self.kernels_of(launch).first().map(|at| &self.trace.work[*at]) else {
                missing += usize::from(kind.graph || KernelName::new(&kind.kernel).is_nccl());
                continue;
            };
            let has_its_name = kind.graph || self.name_of(first).is_some_and(|name| name.mangled == kind.kernel);
            if !has_its_name
                || first.start.saturating_add(CLOCK_ERROR_NS) < launch.from.wrapping_sub(self.trace.from) as i64
            {
                return false;
            }
            found += 1;
        }
        found != 0 || missing == 0
    }

    /// Gives each sample the time of its kernels, and puts the calls in a graph in the graph's place. One that has no kernel
    /// in the trace is left out, since its times go by another clock.
    fn retime(&mut self, timed: &mut Timed) -> Places {
        let (trace, shift, mut places, mut threads) =
            (self.trace, shift(self.trace, timed), Places::default(), BTreeSet::new());
        let during = |sample: Sample, kernels: &[usize]| {
            let start = kernels.iter().map(|at| trace.work[*at].start).min()?;
            let end = kernels.iter().map(|at| trace.work[*at].end).max()?;
            Some(Sample { start: start.saturating_add(shift), time: end.abs_diff(start), ..sample })
        };
        for mut sample in std::mem::take(&mut timed.samples) {
            let Some(launch) = sample.launch() else {
                timed.samples.push(sample);
                continue;
            };
            let (kernels, is_graph) = (self.kernels_of(launch), timed.kind_of(&sample).graph);
            threads.insert(launch.thread);
            places.of_nccl.extend(kernels.iter().map(|at| (trace.work[*at].device, trace.work[*at].stream)));
            let mut parts = sample.extra.as_mut().map(|extra| std::mem::take(&mut extra.parts)).unwrap_or_default();
            parts.retain(|part| has_kernel(timed.kind_of(part), part));
            if !is_graph || parts.len() != kernels.len() {
                kernels.iter().for_each(|at| self.is_claimed[*at] = !is_graph);
                timed.samples.extend(during(sample, &kernels));
                continue;
            }
            for (mut part, at) in parts.into_iter().zip(kernels) {
                self.is_claimed[at] = true;
                timed.kinds[part.kind as usize].kernel =
                    self.name_of(&trace.work[at]).map(|name| name.mangled.clone()).unwrap_or_default();
                part.extra.get_or_insert_with(Box::<Extra>::default).launch = Some(launch);
                timed.samples.extend(during(part, &[at]));
            }
        }
        places.of_threads =
            trace.calls.iter().filter(|call| threads.contains(&call.thread)).filter_map(|call| call.place).collect();
        places
    }
}

fn has_kernel(kind: &LaunchKind, sample: &Sample) -> bool {
    sample.size != Some(0) && (kind.call.nranks > 1 || !kind.call.op.is_collective())
}
