//! Compares ranks over the steps of one phase, to find those that slow the steps down.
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
//! *pauses*. The usual rank is the median one, unless most ranks are slow. A pipeline's bubble is waiting on every
//! stage, and so sets no stage apart.

use rangeshim_timeline::median;

use super::parts::Parts;
use super::spans::Span;
use crate::lateness::{self, Noise};
use crate::thresholds::*;

/// The time that one rank has cost the others in one span. Both are given by their indices.
#[derive(Clone, Copy)]
pub struct Delay {
    pub rank: usize,
    pub span: usize,
    pub lost_ns: f64,
}

/// A rank, by its index, that adds `cost_ns` to most steps.
#[derive(Clone, Copy)]
pub struct SteadyDelay {
    pub rank: usize,
    pub cost_ns: f64,
}

#[derive(Default)]
pub struct Compared {
    pub stragglers: Vec<SteadyDelay>,
    pub pauses: Vec<Delay>,
    /// Whether there is no straggler, but a rank that would be one if the steps did not differ so much.
    pub is_unsure: bool,
    /// The indices of the ranks that have delayed the steps most in total.
    pub costliest: Vec<usize>,
}

/// How the ranks were measured.
#[derive(Clone, Copy)]
pub struct Conditions {
    pub is_traced: bool,
    /// The greatest number of other processes with which any of the ranks shares its time-sliced GPU.
    pub other_processes: usize,
    /// If the steps are mostly replays of graphs, how many traced steps have shown what the ranks do inside those.
    pub traced_replays: Option<usize>,
}

/// Finds the ranks that slow the steps in `spans` down, of which there must be [`FEWEST_STEPS`] or more. `ranks` has
/// the parts of each of those spans, for all the ranks that can wait for each other.
///
/// Each rank is compared with the usual rank, which gives its *cost*: the delay that it adds to a step. A rank is a
/// straggler if it has a cost in most steps, and that cost is more than chance would give.
pub fn compare(ranks: &[Vec<Parts>], spans: &[Span], conditions: Conditions) -> Compared {
    let mut comparison = Comparison::new(ranks, &Vec::from_iter(0..ranks.len()), spans, conditions);
    let quick_ranks = comparison.quick_ranks(ranks);
    if QUICK_RANKS_PART * quick_ranks.len() >= ranks.len() {
        comparison = Comparison::new(ranks, &quick_ranks, spans, conditions);
    }
    let steady_costs = Vec::from_iter(comparison.excesses.iter().map(|excess| comparison.steady_cost(excess)));
    let far_behind = far_behind_in_every_step(ranks);
    let is_sure = |at: usize| far_behind == Some(at) || comparison.stands_out(&comparison.excesses[at]);
    let sure_costs = Vec::from_iter(steady_costs.iter().enumerate().map(|(at, cost)| cost.filter(|_| is_sure(at))));
    let worst_ns = sure_costs.iter().flatten().copied().fold(0.0, f64::max);

    let is_unsure = worst_ns == 0.0 && steady_costs.iter().any(Option::is_some);
    let mut found = Compared { is_unsure, costliest: comparison.costliest(), ..Compared::default() };
    for (rank, cost) in sure_costs.into_iter().enumerate() {
        if let Some(cost_ns) = cost.filter(|cost_ns| *cost_ns >= LEAST_SHARE_OF_THE_WORST * worst_ns) {
            found.stragglers.push(SteadyDelay { rank, cost_ns });
        }
        found.pauses.extend(comparison.pauses(rank, cost.unwrap_or(0.0)));
    }
    found
}

/// The delays in `spans` that are too few and too unlike to be compared with each other, such as those of evaluations
/// and checkpoints. A delay counts if it is large beside its span and beside `step_ns`, the job's usual step.
pub fn lone_delays(ranks: &[Vec<Parts>], spans: &[Span], step_ns: f64, conditions: Conditions) -> Vec<Delay> {
    let comparison = Comparison::new(ranks, &Vec::from_iter(0..ranks.len()), spans, conditions);
    let least_ns = |span: &Span| {
        comparison.chance_cost_ns.max(LEAST_PAUSE_SHARE * step_ns).max(LEAST_LONE_DELAY_SHARE * span.length_ns() as f64)
    };
    let mut delays = Vec::new();
    for (rank, excess) in comparison.excesses.iter().enumerate() {
        let all = excess.cost_ns.iter().enumerate().map(|(span, cost_ns)| Delay { rank, span, lost_ns: *cost_ns });
        delays.extend(all.filter(|delay| delay.lost_ns >= least_ns(&spans[delay.span])));
    }
    delays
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
fn far_behind_in_every_step(ranks: &[Vec<Parts>]) -> Option<usize> {
    if ranks.len() < FEWEST_RANKS_FOR_A_GAP {
        return None;
    }
    let time_of = |at: usize, span: usize| ranks[at][span].own_ns();
    let slowest = (0..ranks.len()).max_by(|one, other| time_of(*one, 0).total_cmp(&time_of(*other, 0)))?;
    let (mut least_gap_ns, mut ranges_ns) = (f64::INFINITY, Vec::new());
    for span in 0..ranks[slowest].len() {
        let others = || (0..ranks.len()).filter(|at| *at != slowest).map(|at| time_of(at, span));
        let next_slowest_ns = others().fold(0.0, f64::max);
        least_gap_ns = least_gap_ns.min(time_of(slowest, span) - next_slowest_ns);
        ranges_ns.push(next_slowest_ns - others().fold(f64::INFINITY, f64::min));
    }
    (least_gap_ns > LEAST_GAP_IN_RANGES * median_ns(ranges_ns.into_iter())).then_some(slowest)
}

/// The median of times in nanoseconds. Of an even number, it is the lower of the middle two.
pub fn median_ns(times: impl Iterator<Item = f64>) -> f64 {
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
    /// For each of `ranks`, how it differs in each span from the median of the ranks at the indices
    /// `standard`. `own_ns` is a rank's time per step outside communication, and `held_ns` its time waiting for peers.
    ///
    /// A rank that works 10 ms longer than the median rank, waits 8 ms less, and has kept peers waiting for 9 ms
    /// (`caused_ns`) costs the step the least of the three, 8 ms.
    fn of_each(ranks: &[Vec<Parts>], standard: &[usize]) -> Vec<Excess> {
        let span_count = ranks[0].len();
        let mut excesses = Vec::from_iter(ranks.iter().map(|_| Excess::default()));
        for span in 0..span_count {
            // These two lines give the median rank's working time and waiting time. Of an even number of ranks, we want
            // the quicker of the middle two, which works less and waits more. `median_ns` returns the lower of the
            // middle two values, so the waiting times are negated to get the higher.
            let usual_own_ns = median_ns(standard.iter().map(|at| ranks[*at][span].own_ns()));
            let usual_held_ns = -median_ns(standard.iter().map(|at| -ranks[*at][span].held_ns()));
            for (rank, excess) in ranks.iter().zip(&mut excesses) {
                // The waiting that a rank causes in a collective at the boundary of two training steps may be recorded
                // under either step. So the steps just before and after this one are searched for it too.
                let near = &rank[span.saturating_sub(1)..span_count.min(span + 2)];
                let caused_ns = near.iter().map(|parts| parts.caused_ns).max().unwrap_or(0) as f64;
                let more_by_itself = rank[span].own_ns() - usual_own_ns;
                let less_waiting = usual_held_ns - rank[span].held_ns();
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
    /// How many steps have each added something to what is known of the ranks.
    measured_steps: f64,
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
    fn new(ranks: &[Vec<Parts>], standard: &[usize], spans: &'a [Span], conditions: Conditions) -> Comparison<'a> {
        let step_ns = median_ns(spans.iter().map(|span| span.step_ns() as f64));
        let launches =
            ranks.iter().filter_map(|rank| median(rank.iter().map(|it| it.launches))).max().unwrap_or(0) as f64;
        // Processes that share a GPU run in time slices, whose order can make one rank look slow by chance. This is how
        // many slices that can cost a rank in one training step. A shorter delay counts as noise.
        let turns = match conditions.other_processes {
            0 => 0.0,
            others => TURNS_AT_A_LAUNCH * launches + TURNS_AT_A_STEPS_ENDS * others as f64,
        };
        let negligible_share = if conditions.is_traced { LEAST_COST_SHARE } else { LEAST_UNTRACED_COST_SHARE };
        let excesses = Excess::of_each(ranks, standard);

        let mut lengths = Vec::from_iter(spans.iter().map(Span::step_ns));
        lengths.sort_unstable();
        // This is the longest step time in the quicker half of the training steps, or in the quickest two if that is
        // more. It is the baseline for finding a rank's occasional delays, which have not lengthened those steps.
        let longest_quick = lengths[(lengths.len() / 2).max(2).min(lengths.len()) - 1];
        Comparison {
            spans,
            step_ns,
            chance_cost_ns: Noise { negligible_ns: 0.0, turns }.floor_ns(),
            least_cost_ns: Noise { negligible_ns: negligible_share * step_ns, turns }.floor_ns(),
            variance: excesses.iter().map(|excess| excess.spread_ns().powi(2)).sum(),
            excesses,
            measured_steps: spans.len().min(conditions.traced_replays.unwrap_or(usize::MAX)) as f64,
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
        let span_count = self.measured_steps;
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

    /// The occasional long delays that the rank at the index `rank` has caused, beyond its `steady_ns` in each step.
    ///
    /// A delay must make a step longer than usual by far more than steps vary anyway. But delays in every other step
    /// would distort both the median step and this rank's own variation. So the usual time is first taken from the
    /// quicker half of the steps, and the variation from the other ranks. The median step and the variation
    /// of all ranks are tried too, and count if they find more.
    fn pauses(&self, rank: usize, steady_ns: f64) -> Vec<Delay> {
        let excess = &self.excesses[rank];
        // A rank's occasional delays are judged against the noise in the other ranks' times, so its own variance is
        // subtracted from the sum over all ranks. That noise is taken to be at least twice the range of the step times
        // in the quicker half of the training steps.
        let other_ranks = (self.excesses.len().max(2) - 1) as f64;
        let others_spread_ns = ((self.variance - excess.spread_ns().powi(2)).max(0.0) / other_ranks).sqrt();
        let quick_spread_ns = others_spread_ns.max(2.0 * self.quick_steps.scatter_ns);
        let beyond = |usual_ns: f64, spread_ns: f64| {
            let least_ns = self.least_cost_ns.max(PAUSE_SPREADS * spread_ns);
            let pause = |(at, (cost_ns, span)): (usize, (&f64, &Span))| {
                // A step has lost no more than the time by which it was in fact longer than usual.
                let lost_per_step_ns = (cost_ns - steady_ns).min(span.step_ns() as f64 - usual_ns);
                let lost_ns = lost_per_step_ns * span.steps as f64;
                let is_a_pause = lost_per_step_ns >= least_ns && lost_ns >= LEAST_PAUSE_SHARE * usual_ns;
                is_a_pause.then_some(Delay { rank, span: at, lost_ns })
            };
            Vec::from_iter(excess.cost_ns.iter().zip(self.spans).enumerate().filter_map(pause))
        };
        let found = beyond(self.quick_steps.longest_ns, quick_spread_ns);
        let by_the_median = beyond(self.step_ns, self.common_spread_ns());
        if found.len() >= by_the_median.len() { found } else { by_the_median }
    }

    /// The indices of the ranks that steadily spend far less time by themselves than the median rank, and wait that
    /// much longer in collectives. A pipeline's stage that has less to do waits in receives, and is not among them.
    fn quick_ranks(&self, ranks: &[Vec<Parts>]) -> Vec<usize> {
        let is_quick = |at: &usize| {
            let own_ns = Vec::from_iter(self.excesses[*at].own_ns.iter().map(|more_ns| -more_ns));
            let waited = ranks[*at].iter().map(|parts| parts.held_ns() - parts.stage_wait_ns as f64);
            let lead = Excess {
                cost_ns: waited.zip(&own_ns).map(|(waited_ns, own_ns)| waited_ns.min(*own_ns)).collect(),
                own_ns,
            };
            self.steady_cost(&lead).is_some_and(|lead_ns| lead_ns >= QUICK_RANKS_MARGIN * self.least_cost_ns)
                && self.stands_out(&lead)
        };
        (0..ranks.len()).filter(is_quick).collect()
    }

    /// The indices of the ranks whose total delay to the steps is over [`SUSPECT_SHARE_OF_THE_WORST`] of the greatest.
    /// A rank is left out if it has never delayed a step by more than the time slices of a shared GPU can.
    fn costliest(&self) -> Vec<usize> {
        let total_ns = |excess: &Excess| excess.cost_ns.iter().sum::<f64>();
        let least_ns = SUSPECT_SHARE_OF_THE_WORST * self.excesses.iter().map(total_ns).fold(0.0, f64::max);
        let is_costly = |excess: &Excess| {
            total_ns(excess) > least_ns && excess.cost_ns.iter().any(|cost_ns| *cost_ns > self.chance_cost_ns)
        };
        (0..self.excesses.len()).filter(|at| is_costly(&self.excesses[*at])).collect()
    }
}
