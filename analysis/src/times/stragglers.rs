//! Finds the ranks that slow a job down.
//!
//! All ranks take the same time over a step, and each spends it either by itself or in communication. Whoever waits for
//! a slow rank, through however many communicators or stages, spends the extra time waiting in NCCL. The root of those
//! waits is the rank that spends the extra time by itself:
//!
//! ```text
//!          by itself   waiting   excess over the usual rank   cost
//! rank 0   60 ms       30 ms     0                            0
//! rank 1   90 ms       0         30 ms                        30 ms: it waits that much less, and others wait for it
//! rank 2   60 ms       30 ms     0                            0
//! ```
//!
//! A rank is a straggler if its cost (the delay that it adds to a step) is steady, and stands out from the spread
//! between steps or from that between the other ranks. One that costs much in only a few steps is said to have
//! *pauses*. A pipeline's bubble is waiting on every stage, and so sets no stage apart.

use std::collections::{BTreeSet, HashMap};

use rangeshim_timeline::median;

use super::overview::{CoveredSteps, Span};
use super::parts::{Parts, RankSteps};
use crate::job::RankId;
use crate::lateness::{self, Noise};
use crate::thresholds::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Straggler {
    pub rank: RankId,
    pub cause: SlowCause,
    /// The time that the rank adds to each step. Without a kernel trace this is an upper bound.
    pub cost_ns: u64,
}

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

/// A rank that held the others up in some steps only.
#[derive(Clone, Debug, PartialEq)]
pub struct RankPauses {
    pub rank: RankId,
    pub times: usize,
    pub longest_ns: u64,
}

#[derive(Default)]
pub struct SlowRanks {
    /// The ranks that slow most steps down.
    pub stragglers: Vec<Straggler>,
    /// The ranks that held the others up in some steps only.
    pub pauses: Vec<RankPauses>,
    /// Whether there is no straggler, but a rank that would be one if the steps did not differ so much.
    pub is_unsure: bool,
    /// The ranks that can be the cause of waiting: the stragglers, or else the ranks that have delayed the steps most
    /// in total.
    pub suspects: BTreeSet<RankId>,
}

/// How the ranks were measured.
#[derive(Clone, Copy)]
pub struct Conditions {
    pub is_traced: bool,
    /// The greatest number of other processes with which any of the ranks shares its time-sliced GPU.
    pub other_processes: usize,
}

/// Finds the ranks that slow the training steps down: `stragglers`, which do so in most steps, and ranks with
/// occasional `pauses`. `ranks` are all the ranks that can wait for each other. `steps.spans` must have
/// [`FEWEST_STEPS`] entries or more.
///
/// Each rank is compared with the median rank, which gives its *cost*: the delay that it adds to a step. A rank is a
/// straggler if it has a cost in most steps, and that cost is more than chance would give and not far below the worst
/// rank's.
pub fn find(ranks: &[RankSteps], steps: &CoveredSteps, conditions: Conditions) -> SlowRanks {
    let comparison = Comparison::new(ranks, &steps.spans, conditions);
    let steady_costs = Vec::from_iter(comparison.excesses.iter().map(|excess| comparison.steady_cost(excess)));
    let far_behind = far_behind_in_every_step(ranks);
    let is_sure = |at: usize| far_behind == Some(at) || comparison.stands_out(&comparison.excesses[at]);
    let sure_costs = Vec::from_iter(steady_costs.iter().enumerate().map(|(at, cost)| cost.filter(|_| is_sure(at))));
    let worst_ns = sure_costs.iter().flatten().copied().fold(0.0, f64::max);
    let is_named = |cost_ns: f64| cost_ns >= LEAST_SHARE_OF_THE_WORST * worst_ns;
    let not_named = ranks.iter().zip(&sure_costs).filter(|(_, cost)| !cost.is_some_and(is_named));
    // To find out why a straggler is slow, it will be compared with a typical rank. These are the candidates for that.
    let standards = Standards::new(ranks, not_named.map(|(rank, _)| rank));

    // We cannot tell whether the job has a straggler if some rank delays most training steps, but no rank's delay
    // stands out from the random variation between steps.
    let is_unsure = worst_ns == 0.0 && steady_costs.iter().any(Option::is_some);
    let mut found = SlowRanks { is_unsure, ..SlowRanks::default() };
    for ((rank, excess), cost) in ranks.iter().zip(&comparison.excesses).zip(sure_costs) {
        match cost {
            Some(cost_ns) if is_named(cost_ns) => {
                let cause = match conditions.is_traced {
                    true => cause(rank, standards.for_straggler(rank, cost_ns)),
                    false => SlowCause::Unknown,
                };
                found.stragglers.push(Straggler { rank: rank.rank, cause, cost_ns: cost_ns as u64 });
            }
            // This rank delays the training steps far less than the worst rank does. It is not reported as a straggler,
            // because it may only be waiting for that rank.
            Some(_) => {}
            // A rank that is no straggler may still have kept the other ranks waiting in a few training steps.
            None => found.pauses.extend(comparison.pauses(rank.rank, excess)),
        }
    }
    // A rank may be late for a collective merely because another rank has kept it waiting. So the report may blame
    // only these suspects for being late: the stragglers or, if there are none, the ranks that have delayed the
    // training steps most.
    found.suspects = match found.stragglers.is_empty() {
        true => costliest(ranks, &comparison),
        false => found.stragglers.iter().map(|straggler| straggler.rank).collect(),
    };
    found
}

/// The index in `ranks` of the rank that spends by far the most time outside communication in every step, if there is
/// one. This finds a straggler on three or four steps, where one odd step is enough to defeat the t-test of
/// [`Comparison::stands_out`]. The differences between the other ranks show what chance can do.
///
/// ```text
/// ms       rank 0   rank 1   rank 2   rank 3   rank 2's gap to the next   range of the others
/// step 1   150      170      460      130      290                        40
/// step 2   180      140      850      150      670                        40
/// step 3   130      160      440      190      250                        60
/// ```
///
/// Rank 2 is returned, since its least gap (250 ms) is over [`LEAST_GAP_IN_RANGES`] times the median range (40 ms).
fn far_behind_in_every_step(ranks: &[RankSteps]) -> Option<usize> {
    if ranks.len() < FEWEST_RANKS_FOR_A_GAP {
        return None;
    }
    let time_of = |at: usize, span: usize| own_ns(&ranks[at].spans[span]);
    let slowest = (0..ranks.len()).max_by(|one, other| time_of(*one, 0).total_cmp(&time_of(*other, 0)))?;
    let (mut least_gap_ns, mut ranges_ns) = (f64::INFINITY, Vec::new());
    for span in 0..ranks[slowest].spans.len() {
        let others = || (0..ranks.len()).filter(|at| *at != slowest).map(|at| time_of(at, span));
        let next_slowest_ns = others().fold(0.0, f64::max);
        least_gap_ns = least_gap_ns.min(time_of(slowest, span) - next_slowest_ns);
        ranges_ns.push(next_slowest_ns - others().fold(f64::INFINITY, f64::min));
    }
    (least_gap_ns > LEAST_GAP_IN_RANGES * median_ns(ranges_ns.into_iter())).then_some(slowest)
}

/// The ranks whose total delay to the steps is over [`SUSPECT_SHARE_OF_THE_WORST`] of the greatest. A rank is left out
/// if it has never delayed a step by more than the time slices of a shared GPU can.
fn costliest(ranks: &[RankSteps], comparison: &Comparison) -> BTreeSet<RankId> {
    let total_ns = |excess: &Excess| excess.cost_ns.iter().sum::<f64>();
    let least_ns = SUSPECT_SHARE_OF_THE_WORST * comparison.excesses.iter().map(total_ns).fold(0.0, f64::max);
    let is_costly = |excess: &Excess| {
        total_ns(excess) > least_ns && excess.cost_ns.iter().any(|cost_ns| *cost_ns > comparison.chance_cost_ns)
    };
    ranks.iter().zip(&comparison.excesses).filter(|(_, excess)| is_costly(excess)).map(|(rank, _)| rank.rank).collect()
}

/// The time that a rank spends on its own work in a step, rather than in communication. The host's launching time
/// counts if that is longer than the GPU's: a host that is as slow as the other ranks' hosts may still be ahead of
/// them, and then its GPU waits in NCCL while the host works.
fn own_ns(parts: &Parts) -> f64 {
    let on_the_gpu = [parts.compute_ns, parts.copies_ns, parts.idle_ns, parts.posted_ns];
    on_the_gpu.into_iter().fold(0, u64::saturating_add).max(parts.host_ns) as f64
}

/// How long a rank is blocked in one training step, waiting for its peers in NCCL. Waiting does not count if compute
/// hides it, or if it is in a send or receive that was posted before it was needed (`posted_ns`).
fn held_ns(parts: &Parts) -> f64 {
    parts.exposed_wait_ns.saturating_sub(parts.posted_ns) as f64
}

/// The median of times in nanoseconds. Of an even number, it is the lower of the middle two.
fn median_ns(times: impl Iterator<Item = f64>) -> f64 {
    median(times.map(|time| time as i64)).unwrap_or(0) as f64
}

/// How one rank differs from the median rank, in each span (one step or several in a row).
#[derive(Default)]
struct Excess {
    /// How much more time the rank spends outside communication.
    own_ns: Vec<f64>,
    /// The delay that the rank adds to the step: the part of its extra time (`own_ns`) that other ranks spent waiting
    /// for it.
    cost_ns: Vec<f64>,
}

impl Excess {
    /// For each of `ranks`, how it differs from the median rank in each of `span_count` spans (one step or several in a
    /// row). `own_ns` is a rank's time per step outside communication, and `held_ns` its time waiting for peers.
    ///
    /// A rank that works 10 ms longer than the median rank, waits 8 ms less, and has kept peers waiting for 9 ms
    /// (`caused_ns`) costs the step the least of the three, 8 ms.
    fn of_each(ranks: &[RankSteps], span_count: usize) -> Vec<Excess> {
        let mut excesses = Vec::from_iter(ranks.iter().map(|_| Excess::default()));
        for span in 0..span_count {
            // These two lines give the median rank's working time and waiting time. Of an even number of ranks, we want
            // the quicker of the middle two, which works less and waits more. `median_ns` returns the lower of the
            // middle two values, so the waiting times are negated to get the higher.
            let usual_own_ns = median_ns(ranks.iter().map(|rank| own_ns(&rank.spans[span])));
            let usual_held_ns = -median_ns(ranks.iter().map(|rank| -held_ns(&rank.spans[span])));
            for (rank, excess) in ranks.iter().zip(&mut excesses) {
                // The waiting that a rank causes in a collective at the boundary of two training steps may be recorded
                // under either step. So the steps just before and after this one are searched for it too.
                let near = &rank.spans[span.saturating_sub(1)..span_count.min(span + 2)];
                let caused_ns = near.iter().map(|parts| parts.caused_ns).max().unwrap_or(0) as f64;
                let more_by_itself = own_ns(&rank.spans[span]) - usual_own_ns;
                let less_waiting = usual_held_ns - held_ns(&rank.spans[span]);
                excess.own_ns.push(more_by_itself);
                excess.cost_ns.push(more_by_itself.min(less_waiting).min(caused_ns));
            }
        }
        excesses
    }

    /// Estimates the standard deviation of `own_ns` from step to step. The fifth of the values that are furthest from
    /// the median is left out, since those may be one-off delays. For normal noise, the rest lie on average about half
    /// a standard deviation from the median.
    fn spread_ns(&self) -> f64 {
        let centre = median_ns(self.own_ns.iter().copied());
        let mut distances = Vec::from_iter(self.own_ns.iter().map(|own| (own - centre).abs()));
        distances.sort_by(f64::total_cmp);
        distances.truncate(distances.len() - distances.len() / 5);
        2.0 * distances.iter().sum::<f64>() / distances.len() as f64
    }
}

/// How each rank differs from the median rank, and the scales by which those differences are judged.
struct Comparison<'a> {
    spans: &'a [Span],
    excesses: Vec<Excess>,
    step_ns: f64,
    /// A punctual rank can delay a step by this much, through jitter or the time slices of a shared GPU.
    chance_cost_ns: f64,
    /// A rank that delays a step by less than this is never reported as a straggler, or for a pause.
    least_cost_ns: f64,
    /// The sum over all ranks of the square of [`Excess::spread_ns`].
    variance: f64,
    quick_steps: QuickSteps,
}

/// The quicker half of the steps. A rank's occasional delays have not touched those, even if one comes in every other
/// step.
struct QuickSteps {
    longest_ns: f64,
    /// The difference between the longest and the shortest step time in the quicker half of the steps.
    scatter_ns: f64,
}

impl<'a> Comparison<'a> {
    /// Compares `ranks` over the steps in `spans`, and works out the least delay that can be told from noise.
    fn new(ranks: &[RankSteps], spans: &'a [Span], conditions: Conditions) -> Comparison<'a> {
        let step_ns = median_ns(spans.iter().map(|span| span.step_ns() as f64));
        let launches = ranks.iter().map(|rank| rank.typical.launches).max().unwrap_or(0) as f64;
        // Processes that share a GPU run in time slices, whose order can make one rank look slow by chance. This is how
        // many slices that can cost a rank in one training step. A shorter delay counts as noise.
        let turns = match conditions.other_processes {
            0 => 0.0,
            others => TURNS_AT_A_LAUNCH * launches + TURNS_AT_A_STEPS_ENDS * others as f64,
        };
        let negligible_share = if conditions.is_traced { LEAST_COST_SHARE } else { LEAST_UNTRACED_COST_SHARE };
        let excesses = Excess::of_each(ranks, spans.len());

        let mut lengths = Vec::from_iter(spans.iter().map(Span::step_ns));
        lengths.sort_unstable();
        // This is the longest step time in the quicker half of the training steps, or in the quickest two if that is
        // more. It is the baseline for finding a rank's occasional delays, which have not lengthened those steps.
        let longest_quick = lengths[(lengths.len() / 2).max(2) - 1];
        Comparison {
            spans,
            step_ns,
            chance_cost_ns: Noise { negligible_ns: 0.0, turns }.floor_ns(),
            least_cost_ns: Noise { negligible_ns: negligible_share * step_ns, turns }.floor_ns(),
            variance: excesses.iter().map(|excess| excess.spread_ns().powi(2)).sum(),
            excesses,
            quick_steps: QuickSteps {
                longest_ns: longest_quick as f64,
                scatter_ns: (longest_quick - lengths[0]) as f64,
            },
        }
    }

    /// The root mean square, over the ranks, of the standard deviation between steps of a rank's extra time outside
    /// communication.
    fn common_spread_ns(&self) -> f64 {
        (self.variance / self.excesses.len() as f64).sqrt()
    }

    /// The median delay that a rank adds to a step, if that is large enough to report and comes in most steps.
    fn steady_cost(&self, excess: &Excess) -> Option<f64> {
        let cost_ns = median_ns(excess.cost_ns.iter().copied());
        // `cost_ns` is the median delay that the rank adds to a training step. To tell whether that delay is steady,
        // count the spans (one step or several in a row) that the rank has delayed by at least a set share of it.
        let slow_spans = excess.cost_ns.iter().filter(|own| **own >= SLOW_STEP_SHARE * cost_ns).count();
        let is_steady = lateness::is_steady(slow_spans as f64, self.spans.len() as f64);
        (cost_ns >= self.least_cost_ns && is_steady).then_some(cost_ns)
    }

    /// Whether a rank's median extra time outside communication is more than chance would give, in the manner of a
    /// t-test.
    fn stands_out(&self, excess: &Excess) -> bool {
        let span_count = self.spans.len() as f64;
        // The noise in this test is the standard deviation, from step to step, of the rank's extra time outside
        // communication. If that of the average rank is greater, it is used instead.
        let spread_ns = excess.spread_ns().max(self.common_spread_ns());
        let standard_error_ns = spread_ns / span_count.min(MOST_INDEPENDENT_STEPS).sqrt();
        // This is by how many standard errors a rank must be slower than the median rank to be a straggler. More are
        // needed with few training steps, which give a poor estimate of the variance, and with many ranks, of which one
        // often looks slow by chance.
        let errors_needed = LEAST_STANDARD_ERRORS
            + ERRORS_FOR_FEW_STEPS / (span_count - 1.0)
            + ERRORS_FOR_MANY_RANKS * (self.excesses.len() as f64).ln();
        median_ns(excess.own_ns.iter().copied()) >= errors_needed * standard_error_ns
    }

    /// The occasional long delays that `rank`, which is no steady straggler, has caused. `None` if there are none.
    ///
    /// A delay must make a step longer than usual by far more than steps vary anyway. But delays in every other step
    /// would distort both the median step and this rank's own variation. So the usual time is first taken from the
    /// quicker half of the steps, and the variation from the other ranks. If that finds no delay, the median step and
    /// the variation of all ranks are tried.
    fn pauses(&self, rank: RankId, excess: &Excess) -> Option<RankPauses> {
        // A rank's occasional delays are judged against the noise in the other ranks' times, so its own variance is
        // subtracted from the sum over all ranks. That noise is taken to be at least twice the range of the step times
        // in the quicker half of the training steps.
        let other_ranks = (self.excesses.len().max(2) - 1) as f64;
        let others_spread_ns = ((self.variance - excess.spread_ns().powi(2)).max(0.0) / other_ranks).sqrt();
        let quick_spread_ns = others_spread_ns.max(2.0 * self.quick_steps.scatter_ns);
        self.pauses_beyond(rank, excess, self.quick_steps.longest_ns, quick_spread_ns)
            .or_else(|| self.pauses_beyond(rank, excess, self.step_ns, self.common_spread_ns()))
    }

    /// Counts the spans of steps that `rank` has made far longer than a step of `usual_ns`, given that steps differ by
    /// `spread_ns` anyway. `None` if there are none.
    fn pauses_beyond(&self, rank: RankId, excess: &Excess, usual_ns: f64, spread_ns: f64) -> Option<RankPauses> {
        let least_ns = self.least_cost_ns.max(PAUSE_SPREADS * spread_ns);
        let pause_ns = |(cost_ns, span): (&f64, &Span)| {
            // `cost_ns` estimates by how much the rank has delayed each training step in `span`. It is capped at the
            // time by which those steps were in fact longer than usual.
            let lost_per_step_ns = cost_ns.min(span.step_ns() as f64 - usual_ns);
            let lost_ns = lost_per_step_ns * span.steps as f64;
            (lost_per_step_ns >= least_ns && lost_ns >= LEAST_PAUSE_SHARE * usual_ns).then_some(lost_ns as u64)
        };
        let lengths = Vec::from_iter(excess.cost_ns.iter().zip(self.spans).filter_map(pause_ns));
        Some(RankPauses { rank, times: lengths.len(), longest_ns: lengths.into_iter().max()? })
    }
}

fn usual_own_ns(rank: &RankSteps) -> f64 {
    median_ns(rank.spans.iter().map(own_ns))
}

/// The ranks with which a straggler is compared, to find its cause.
struct Standards<'a> {
    /// The rank of median speed among all.
    usual: &'a RankSteps,
    /// For each mix of kernels (`KernelTimes::workload`), the rank of median speed among those that run it and are not
    /// slow.
    by_workload: HashMap<u64, &'a RankSteps>,
}

impl<'a> Standards<'a> {
    /// Picks the ranks with which a straggler is compared to find its cause: the rank of median speed among `all`, and
    /// for each mix of kernels (`workload`) the rank of median speed among those of `not_slow` that run it.
    fn new(all: &'a [RankSteps], not_slow: impl Iterator<Item = &'a RankSteps>) -> Standards<'a> {
        // This returns the median one of `ranks`, by the time that each spends outside communication in a training
        // step.
        let usual_among = |ranks: Vec<&'a RankSteps>| {
            let by_own_time = ranks.iter().enumerate().map(|(at, rank)| (usual_own_ns(rank) as u64, at));
            ranks[median(by_own_time).map_or(0, |(_, at)| at)]
        };
        let mut alike = HashMap::<_, Vec<_>>::new();
        not_slow.for_each(|rank| alike.entry(rank.kernels.workload).or_default().push(rank));
        let by_workload = alike.into_iter().map(|(workload, ranks)| (workload, usual_among(ranks))).collect();
        Standards { usual: usual_among(all.iter().collect()), by_workload }
    }

    /// The rank to compare `straggler` with, to find why it is slow. That is a rank that launches the same kernels, if
    /// it is quicker by at least half of `cost_ns`, the delay that the straggler adds to a step. Otherwise those
    /// kernels may themselves be the cause, and the median rank of all is taken.
    fn for_straggler(&self, straggler: &RankSteps, cost_ns: f64) -> &'a RankSteps {
        let alike = self.by_workload.get(&straggler.kernels.workload).copied();
        alike.filter(|alike| usual_own_ns(straggler) - usual_own_ns(alike) >= cost_ns / 2.0).unwrap_or(self.usual)
    }
}

/// What accounts for most of the extra time that `straggler` spends outside communication, compared with the rank
/// `standard`.
fn cause(straggler: &RankSteps, standard: &RankSteps) -> SlowCause {
    // This gives how much longer `straggler` spends than the rank `standard` on one `part` of a training step, such as
    // compute. It is the median over all steps.
    let more_of = |part: fn(&Parts) -> f64| {
        median_ns(straggler.spans.iter().zip(&standard.spans).map(|(own, usual)| part(own) - part(usual)))
    };
    let extra_ns = more_of(own_ns);
    let on_the_gpu_ns = more_of(|parts| parts.compute_ns as f64 + parts.copies_ns as f64);
    let slowness_ns = straggler.kernels.slowness_ns(&standard.kernels);
    // Split the straggler's extra time per training step among three causes. Time in which its GPU runs no compute and
    // no copies is blamed on the host. Extra GPU time is blamed on the same kernels running slower (`slowness_ns`), and
    // what is left of it on the rank having more work.
    let shares = [
        (SlowCause::Host, extra_ns - on_the_gpu_ns),
        (SlowCause::SlowKernels, slowness_ns.min(on_the_gpu_ns)),
        (SlowCause::MoreWork, on_the_gpu_ns - slowness_ns.max(0.0)),
    ];
    let main = shares.into_iter().find(|(_, time_ns)| *time_ns > CAUSE_SHARE * extra_ns.abs());
    main.map_or(SlowCause::Unknown, |(cause, _)| cause)
}
