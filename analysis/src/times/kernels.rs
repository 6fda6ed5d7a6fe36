//! The times of one rank's compute kernels, alone and beside NCCL's. Kernels are alike if their names and grids are.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::KernelName;
use rangeshim_timeline::median;
use rustc_hash::FxBuildHasher;

use super::cover::Cover;
use super::timed::TracedKernel;
use crate::thresholds::BESIDE_NCCL_SHARE;

/// Each rank keeps the details of this many kinds of kernel, which are those that take most time.
const MOST_DETAILED: usize = 48;
/// Each rank keeps the total times of this many kinds of kernel. So many are needed because a kernel that is slow on
/// one rank may be among the shortest on another.
const MOST_TOTALLED: usize = 2048;

/// One rank's compute kernels. In `detailed` and `totals`, the kinds that take most time come first.
#[derive(Default)]
pub struct KernelTimes {
    pub detailed: Vec<KernelTime>,
    totals: Vec<KernelTotal>,
    /// A hash of how often each kernel name is launched in a step. It is equal among the ranks of a pipeline's stage.
    pub workload: u64,
}

/// How often one kind of kernel is launched in a step, and how long a launch takes.
struct KernelTotal {
    /// A hash of the kernel's name and grid size.
    kind: u64,
    /// This is 0 for a kind that ran only outside the steps.
    launches: f32,
    launch_ns: f32,
}

/// A launch of a kernel, and the share of its time that lies in the steps.
struct CountedLaunch<'a> {
    kernel: &'a TracedKernel,
    share: f64,
}

impl<'a> CountedLaunch<'a> {
    fn of(kernel: &'a TracedKernel, steps: &Cover) -> CountedLaunch<'a> {
        let Range { start, end } = kernel.during;
        let during = start..end.max(start.saturating_add(1));
        CountedLaunch { kernel, share: steps.within(&during) as f64 / during.end.abs_diff(start).max(1) as f64 }
    }

    fn time_ns(&self) -> u64 {
        self.kernel.during.end.abs_diff(self.kernel.during.start)
    }
}

/// One kind of kernel on one rank. Launches and totals are those of one step.
#[derive(Clone)]
pub struct KernelTime {
    pub name: Arc<KernelName>,
    pub blocks: u64,
    pub launches: f64,
    pub total_ns: f64,
    /// The mean time of a launch in the steps, or in the rest of the trace if they have none.
    launch_ns: f64,
    /// This kernel's launches during which none of NCCL's kernels ran.
    pub alone: Option<KernelRuns>,
    /// This kernel's launches that ran mostly at the same time as one of NCCL's kernels.
    pub beside: Option<KernelRuns>,
}

#[derive(Clone, Copy)]
pub struct KernelRuns {
    /// How many such launches there are in one step.
    pub launches: f64,
    pub median_ns: u64,
}

impl KernelTime {
    /// Sums up `alike`, which are all the traced launches of one kind of kernel, over `steps` steps. `nccl` is when
    /// NCCL's kernels ran.
    fn of(alike: &[CountedLaunch], nccl: &Cover, steps: u64) -> KernelTime {
        let mut all_ns = 0.0;
        let mut alone = Vec::new();
        let mut beside = Vec::new();
        for launch in alike.iter().filter(|launch| launch.share > 0.0) {
            let time_ns = launch.time_ns();
            all_ns += launch.share * time_ns as f64;
            // Classify this compute kernel by how long NCCL's kernels ran at the same time: not at all (`alone`), or
            // for most of its duration (`beside`). A kernel between those cases is in neither list.
            match nccl.within(&launch.kernel.during) {
                0 => alone.push(time_ns),
                overlap_ns if overlap_ns as f64 >= BESIDE_NCCL_SHARE * time_ns as f64 => beside.push(time_ns),
                _ => {}
            }
        }
        let runs = |times: Vec<u64>| {
            Some(KernelRuns { launches: times.len() as f64 / steps as f64, median_ns: median(times.into_iter())? })
        };
        let launches: f64 = alike.iter().map(|launch| launch.share).sum();
        let mean_of_all_ns = || alike.iter().map(|launch| launch.time_ns() as f64).sum::<f64>() / alike.len() as f64;
        KernelTime {
            name: alike[0].kernel.name.clone(),
            blocks: alike[0].kernel.blocks,
            launches: launches / steps as f64,
            total_ns: all_ns / steps as f64,
            launch_ns: if launches > 0.0 { all_ns / launches } else { mean_of_all_ns() },
            alone: runs(alone),
            beside: runs(beside),
        }
    }

    /// The name and the grid size, which together identify a kind of kernel.
    pub fn key(&self) -> (&str, u64) {
        (&self.name.mangled, self.blocks)
    }
}

impl KernelTimes {
    /// Sums up `kernels` over the time intervals `spans`, which hold `steps` steps in all. `nccl` is when NCCL's
    /// kernels ran.
    ///
    /// All ranks' spans are cut at one rank's moments, so the kernel that follows a step's last call can begin on either
    /// side of the cut. A launch therefore counts with its share inside the spans, and a kind that ran only outside them
    /// still tells how fast this rank runs it.
    pub fn of(kernels: &[TracedKernel], nccl: &Cover, spans: &[Range<i64>], steps: u64) -> KernelTimes {
        let in_steps = Cover::of(spans.iter().cloned());
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for kernel in kernels {
            // Kernels are of one kind if their grid sizes and names are equal. A trace holds each name once, so the
            // name's address stands for it.
            let kind = (kernel.blocks, Arc::as_ptr(&kernel.name));
            alike.entry(kind).or_default().push(CountedLaunch::of(kernel, &in_steps));
        }
        let mut kinds = Vec::from_iter(alike.into_values().map(|alike| KernelTime::of(&alike, nccl, steps)));
        kinds.sort_by(|one, other| {
            (Reverse(one.total_ns as u64), one.key()).cmp(&(Reverse(other.total_ns as u64), other.key()))
        });
        let total = |kind: &KernelTime| KernelTotal {
            kind: FxBuildHasher.hash_one(kind.key()),
            launches: kind.launches as f32,
            launch_ns: kind.launch_ns as f32,
        };
        KernelTimes {
            detailed: kinds.iter().filter(|kind| kind.launches > 0.0).take(MOST_DETAILED).cloned().collect(),
            totals: kinds.iter().take(MOST_TOTALLED).map(total).collect(),
            workload: workload(&kinds),
        }
    }

    /// How many kernels the rank launches in a step.
    pub fn launches(&self) -> f64 {
        self.totals.iter().map(|total| f64::from(total.launches)).sum()
    }

    /// The time that each of the longest kernels takes in a step, whatever its grid.
    pub fn by_name(&self) -> BTreeMap<&str, (&Arc<KernelName>, f64)> {
        let mut totals = BTreeMap::new();
        for kernel in &self.detailed {
            totals.entry(kernel.name.mangled.as_str()).or_insert((&kernel.name, 0.0)).1 += kernel.total_ns;
        }
        totals
    }

    /// The kernel that takes most more time in a step on this rank than on the `usual` one.
    pub fn most_in_excess(&self, usual: &KernelTimes) -> Option<Arc<KernelName>> {
        let usual = usual.by_name();
        let excess = |(key, (name, time_ns)): (&str, (_, f64))| (name, time_ns - usual.get(key).map_or(0.0, |it| it.1));
        let (name, excess_ns) =
            self.by_name().into_iter().map(excess).max_by(|one, other| one.1.total_cmp(&other.1))?;
        (excess_ns > 0.0).then(|| Arc::clone(name))
    }

    /// By how much longer this rank's kernels take in a step than they would at the speed of the `usual` rank. Only the
    /// kinds that both ranks run are counted.
    pub fn slowness_ns(&self, usual: &KernelTimes) -> f64 {
        let extra_ns = |own: &KernelTotal| {
            let same = usual.totals.iter().find(|total| total.kind == own.kind)?;
            Some(f64::from(own.launches * (own.launch_ns - same.launch_ns)))
        };
        self.totals.iter().filter_map(extra_ns).sum()
    }
}

/// A hash of how often each kernel name is launched in a step, for [`KernelTimes::workload`].
fn workload(kinds: &[KernelTime]) -> u64 {
    let mut launches_by_name = BTreeMap::<&str, f64>::new();
    for kind in kinds {
        *launches_by_name.entry(&kind.name.mangled).or_default() += kind.launches;
    }
    let rounded = launches_by_name.into_iter().map(|(name, launches)| (name, launches.round() as u64));
    FxBuildHasher.hash_one(Vec::from_iter(rounded.filter(|(_, launches)| *launches != 0)))
}
