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
use super::traced::Kernel;

/// Of each rank, so many of the kinds of kernel that take most time are kept in detail, and so many with their totals.
const DETAILED: usize = 48;
const TOTALLED: usize = 2048;
/// A kernel has run beside NCCL if that was under way for so many tenths of it, and alone if for none.
const BESIDE_TENTHS: u64 = 8;

/// Those that take most time come first.
#[derive(Default)]
pub struct KernelTimes {
    pub detailed: Vec<KernelTime>,
    /// A kernel that is slow on one rank may be among the shortest on another.
    totals: Vec<Total>,
    /// A hash of how often each name is launched in a step, which is equal among the ranks of a pipeline's stage.
    pub work: u64,
}

/// In a step.
struct Total {
    /// A hash of the name and the grid.
    kind: u64,
    launches: f32,
    time_ns: f32,
}

#[derive(Clone)]
pub struct KernelTime {
    pub name: Arc<KernelName>,
    pub blocks: u64,
    /// In a step.
    pub launches: f64,
    pub total_ns: f64,
    pub alone: Option<Runs>,
    pub beside: Option<Runs>,
}

#[derive(Clone, Copy)]
pub struct Runs {
    /// In a step.
    pub launches: f64,
    pub median_ns: u64,
}

impl KernelTime {
    pub fn key(&self) -> (&str, u64) {
        (&self.name.mangled, self.blocks)
    }
}

/// For the `kernels` that begin within `spans`, which hold so many `steps`.
pub(super) fn times(kernels: &[Kernel], nccl: &Cover, spans: &[Range<i64>], steps: u64) -> KernelTimes {
    let mut alike = BTreeMap::<_, Vec<&Kernel>>::new();
    for kernel in kernels {
        let span = spans.get(spans.partition_point(|span| span.end <= kernel.during.start));
        if span.is_some_and(|span| span.contains(&kernel.during.start)) {
            alike.entry((kernel.blocks, Arc::as_ptr(&kernel.name))).or_default().push(kernel);
        }
    }
    let summary = |all: Vec<&Kernel>| {
        let times: Vec<_> =
            all.iter().map(|it| (it.during.end.abs_diff(it.during.start), nccl.within(&it.during))).collect();
        let runs = |is_one: fn(u64, u64) -> bool| {
            let own = times.iter().filter(|(time, beside)| is_one(*time, *beside)).map(|(time, _)| *time);
            Some(Runs { launches: own.clone().count() as f64 / steps as f64, median_ns: median(own)? })
        };
        KernelTime {
            name: all[0].name.clone(),
            blocks: all[0].blocks,
            launches: all.len() as f64 / steps as f64,
            total_ns: times.iter().map(|(time, _)| *time as f64).sum::<f64>() / steps as f64,
            alone: runs(|_, beside| beside == 0),
            beside: runs(|time, beside| beside != 0 && beside >= time / 10 * BESIDE_TENTHS),
        }
    };
    let mut all: Vec<_> = alike.into_values().map(summary).collect();
    all.sort_by(|one, other| {
        (Reverse(one.total_ns as u64), one.key()).cmp(&(Reverse(other.total_ns as u64), other.key()))
    });
    let total = |it: &KernelTime| Total {
        kind: FxBuildHasher.hash_one(it.key()),
        launches: it.launches as f32,
        time_ns: it.total_ns as f32,
    };
    let totals = all.iter().take(TOTALLED).map(total).collect();
    let mut by_name = BTreeMap::<&str, f64>::new();
    all.iter().for_each(|it| *by_name.entry(&it.name.mangled).or_default() += it.launches);
    let counts = by_name.into_iter().map(|(name, launches)| (name, launches.round() as u64));
    let work = FxBuildHasher.hash_one(Vec::from_iter(counts.filter(|(_, launches)| *launches != 0)));
    KernelTimes { detailed: all[..all.len().min(DETAILED)].to_vec(), totals, work }
}

/// By how much longer, in a step, the kernels that both ranks run take on the first.
pub(super) fn slowness_ns(own: &KernelTimes, usual: &KernelTimes) -> f64 {
    let extra = |it: &Total| {
        let like = usual.totals.iter().find(|like| like.kind == it.kind)?;
        Some(f64::from(it.time_ns - it.launches * like.time_ns / like.launches))
    };
    own.totals.iter().filter_map(extra).sum()
}
