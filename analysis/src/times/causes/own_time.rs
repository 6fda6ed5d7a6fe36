//! Divides the time that ranks spend by themselves, outside communication, into compute and idle time.
//!
//! Samples of the host tell that for every moment, but they take a GPU for busy from a kernel's launch to its end,
//! which for short kernels is far longer than they run. The trace has the kernels' exact times, which tracing hardly
//! changes, but only for a few steps. So the trace speaks for the steps that are like the traced ones, and samples for
//! the rest.

use crate::thresholds::{EQUAL_COMPUTE_RATIO, LIKE_A_TRACED_STEP_RATIO, TRACING_COST_NS};
use crate::times::parts::RankSteps;
use crate::times::spans::{Stretch, Tracing};

#[derive(Default)]
pub struct OwnTime {
    pub compute_ns: f64,
    pub idle_ns: f64,
    /// Idle time in traced steps that tracing may have caused.
    pub of_tracing_ns: f64,
    /// Time of which neither a trace nor samples tell.
    pub unseen_ns: f64,
}

/// What one rank's traced steps of one phase show.
struct TracedSteps {
    mean_compute_ns: f64,
    most_compute_ns: f64,
    are_equal: bool,
    longest_own_ns: f64,
}

impl TracedSteps {
    fn of(rank: &RankSteps, traced: &[usize]) -> Option<TracedSteps> {
        let computes = || traced.iter().map(|at| rank.spans[*at].busy_ns());
        let most_compute_ns = computes().reduce(f64::max)?;
        Some(TracedSteps {
            mean_compute_ns: computes().sum::<f64>() / traced.len() as f64,
            most_compute_ns,
            are_equal: computes().all(|compute_ns| EQUAL_COMPUTE_RATIO * compute_ns >= most_compute_ns),
            longest_own_ns: traced.iter().map(|at| rank.spans[*at].own_ns()).fold(0.0, f64::max),
        })
    }
}

impl OwnTime {
    /// Adds the own time of `rank` in some spans of one phase, each given by its index and by the share of it to add.
    /// `traced` are the indices of that phase's spans that have a trace.
    pub fn add(&mut self, rank: &RankSteps, stretch: &Stretch, shares: &[(usize, f64)], traced: &[usize]) {
        let traced_steps = TracedSteps::of(rank, traced);
        let mut alike = Vec::new();
        let mut others = Vec::new();
        for &(at, share) in shares {
            let parts = &rank.spans[at];
            let steps = share * stretch.spans[at].steps as f64;
            let is_alike = |it: &TracedSteps| parts.own_on_the_gpu_ns() <= LIKE_A_TRACED_STEP_RATIO * it.longest_own_ns;
            if stretch.spans[at].tracing == Tracing::Traced && traced_steps.is_some() {
                let idle_ns = parts.own_on_the_gpu_ns() - parts.busy_ns();
                let of_tracing_ns = idle_ns.min(TRACING_COST_NS * rank.kernels.launches());
                self.compute_ns += steps * parts.busy_ns();
                self.of_tracing_ns += steps * of_tracing_ns;
                self.idle_ns += steps * (idle_ns - of_tracing_ns);
            } else if traced_steps.as_ref().is_some_and(is_alike) {
                alike.push((at, steps));
            } else {
                others.push((at, steps));
            }
        }
        self.add_untraced(rank, stretch, &alike, traced_steps.as_ref());
        self.add_untraced(rank, stretch, &others, None);
    }

    /// Adds the own time of `rank` in untraced spans, each given by its index and by how many of its steps to add.
    fn add_untraced(
        &mut self,
        rank: &RankSteps,
        stretch: &Stretch,
        spans: &[(usize, f64)],
        like: Option<&TracedSteps>,
    ) {
        let own_ns: f64 = spans.iter().map(|(at, steps)| steps * rank.spans[*at].own_on_the_gpu_ns()).sum();
        let steps: f64 = spans.iter().map(|(_, steps)| steps).sum();
        let places = Vec::from_iter(spans.iter().map(|(at, _)| *at));
        let sampled_ns = places.iter().map(|at| stretch.spans[*at].steps as f64 * rank.spans[*at].own_on_the_gpu_ns());
        let busy_ns = rank.samples.count_in(&places).idle_share(sampled_ns.sum()).map(|idle| (1.0 - idle) * own_ns);
        let compute_ns = match (like, busy_ns) {
            (Some(traced), Some(busy_ns)) if !traced.are_equal => busy_ns.min(steps * traced.most_compute_ns),
            (Some(traced), _) => own_ns.min(steps * traced.mean_compute_ns),
            (None, Some(busy_ns)) => busy_ns,
            (None, None) => return self.unseen_ns += own_ns,
        };
        self.compute_ns += compute_ns;
        self.idle_ns += own_ns - compute_ns;
    }
}
