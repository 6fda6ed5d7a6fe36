//! Tells from the trace why a straggler is slow: for its host, for slow kernels, or for more work.

use std::collections::HashMap;
use std::sync::Arc;

use rangeshim_protocol::KernelName;
use rangeshim_timeline::median;

use crate::thresholds::CAUSE_SHARE;
use crate::times::parts::{Parts, RankSteps};
use crate::times::stragglers::median_ns;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlowCause {
    /// The straggler's GPU is idle for longer than other ranks' GPUs.
    Host,
    /// Kernels with the same name and grid take longer on the straggler than on other ranks.
    SlowKernels,
    /// The straggler runs more kernels than other ranks, or larger ones.
    MoreWork,
    Unknown,
}

/// The ranks with which a straggler is compared, to find its cause.
pub struct Standards<'a> {
    /// The indices of the traced spans.
    traced: &'a [usize],
    /// The rank of median speed among those that are not slow.
    usual: &'a RankSteps,
    /// The rank of median speed among the punctual ranks that run the same mix of kernels, keyed by that mix
    /// (`KernelTimes::workload`).
    by_workload: HashMap<u64, &'a RankSteps>,
}

impl<'a> Standards<'a> {
    pub fn new(not_slow: &[&'a RankSteps], traced: &'a [usize]) -> Option<Standards<'a>> {
        let usual_among = |ranks: &[&'a RankSteps]| {
            let by_own_time = ranks.iter().enumerate().map(|(at, rank)| (usual_own_ns(rank, traced) as u64, at));
            median(by_own_time).map(|(_, at)| ranks[at])
        };
        let mut alike = HashMap::<_, Vec<_>>::new();
        not_slow.iter().for_each(|rank| alike.entry(rank.kernels.workload).or_default().push(*rank));
        let by_workload = alike.into_iter().filter_map(|(workload, ranks)| Some((workload, usual_among(&ranks)?)));
        Some(Standards { traced, by_workload: by_workload.collect(), usual: usual_among(not_slow)? })
    }

    /// What accounts for most of the extra time of `straggler`, which adds `cost_ns` to a step, and the kernel to blame
    /// if any is. `None` if the rank was not slow in the trace.
    ///
    /// It is compared with a rank that launches the same kernels, if that is clearly quicker. Otherwise those kernels
    /// may themselves be the cause, and the median rank is taken.
    pub fn cause_of(&self, straggler: &RankSteps, cost_ns: f64) -> Option<(SlowCause, Option<Arc<KernelName>>)> {
        let is_quicker = |other: &&RankSteps| {
            usual_own_ns(straggler, self.traced) - usual_own_ns(other, self.traced) >= cost_ns / 2.0
        };
        let alike = self.by_workload.get(&straggler.kernels.workload).copied();
        let standard = alike.into_iter().chain([self.usual]).find(is_quicker)?;
        let more_of = |part: fn(&Parts) -> f64| {
            median_ns(self.traced.iter().map(|at| part(&straggler.spans[*at]) - part(&standard.spans[*at])))
        };
        let extra_ns = more_of(Parts::own_ns);
        let on_the_gpu_ns = more_of(Parts::busy_ns);
        let slowness_ns = straggler.kernels.slowness_ns(&standard.kernels);
        // Time in which the straggler's GPU runs no compute and no copies is blamed on its host. Extra GPU time is
        // blamed on the same kernels running slower, and what is left of it on the rank having more work.
        let shares = [
            (SlowCause::Host, extra_ns - on_the_gpu_ns),
            (SlowCause::SlowKernels, slowness_ns.min(on_the_gpu_ns)),
            (SlowCause::MoreWork, on_the_gpu_ns - slowness_ns.max(0.0)),
        ];
        let main = shares.into_iter().find(|(_, time_ns)| *time_ns > CAUSE_SHARE * extra_ns.abs());
        let is_on_the_gpu = on_the_gpu_ns > CAUSE_SHARE * extra_ns.abs();
        let kernel = if is_on_the_gpu { straggler.kernels.most_in_excess(&standard.kernels) } else { None };
        Some((main.map_or(SlowCause::Unknown, |(cause, _)| cause), kernel))
    }
}

fn usual_own_ns(rank: &RankSteps, spans: &[usize]) -> f64 {
    median_ns(spans.iter().map(|at| rank.spans[*at].own_ns()))
}
