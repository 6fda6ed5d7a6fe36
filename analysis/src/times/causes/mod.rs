//! The answer of `explain`: all the watched time, divided among its causes.
//!
//! 1. `late_ranks` finds who keeps the others waiting, and in which shape.
//! 2. `ledger` adds up the time of each span as the punctual ranks spend it, with `waits` and `own_time`.
//! 3. This file makes a cause of each sum, with the ranks, the `lines` and the kernel behind it.

mod delays;
mod late_ranks;
mod ledger;
mod lines;
pub mod named;
mod own_time;
mod phase_times;
mod slow_cause;
mod untraced_waits;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::KernelName;

pub use self::late_ranks::LateRanks;
use self::late_ranks::LeftOver;
use self::ledger::Ledger;
pub use self::lines::BlamedLine;
use self::lines::LineTally;
pub use self::named::{RankPauses, Straggler};
pub use self::phase_times::{GraphPhase, PhaseKind, PhaseTimes};
pub use self::slow_cause::SlowCause;
pub use self::untraced_waits::UntracedWaits;
use super::parts::RankSteps;
use super::picture::{self, Slice};
use super::spans::{Stretch, Tracing};
use super::stragglers::{Delay, median_ns};
use super::unknown_waits::WaitingKernel;
use crate::job::RankId;

/// The stretch of a job that `explain` has watched, and where its time went.
pub struct Watch {
    pub watched_ns: u64,
    /// How long the job had been making timed calls when the stretch began.
    pub start_up_ns: u64,
    /// From the beginning of the stretch to its end. It exceeds `watched_ns` by the time that tracing disturbed, and
    /// by that without requests.
    pub whole_ns: u64,
    /// The parts of the stretch that are not accounted for, in nanoseconds from its beginning.
    pub left_out: Vec<Range<u64>>,
    /// Whether traced steps are accounted for, because too few others were seen.
    pub includes_traced_steps: bool,
    /// Whether the job made so many calls that they were timed only in bursts. The time between those is left out.
    pub is_in_bursts: bool,
    /// The largest first. Their shares add up to 1.
    pub causes: Vec<Cause>,
    pub phases: Vec<PhaseTimes>,
    /// Set if the job is a server.
    pub idle: Option<Idle>,
    /// Each rank's timeline of the whole stretch, in the order of the ranks' ids.
    pub pictures: Vec<(RankId, Vec<Slice>)>,
}

/// The time in which a server had no requests. It is no part of the watched time.
pub struct Idle {
    pub time_ns: u64,
    pub times: usize,
    /// Where the host of the rank that defines the steps was meanwhile.
    pub lines: Vec<BlamedLine>,
}

/// What the record does not show of the ranks' work on their GPUs.
#[derive(Clone, Copy)]
pub struct BlindSpots<'a> {
    pub lacks_a_trace: bool,
    /// Whether much of the time is in replays of graphs that no trace divides.
    pub is_inside_graphs: bool,
    pub waiting_kernel: Option<&'a WaitingKernel>,
}

#[derive(Clone, Debug)]
pub struct Cause {
    pub kind: CauseKind,
    pub share: f64,
    /// The ranks to blame, in the order of their ids.
    pub ranks: Vec<RankId>,
    pub lines: Vec<BlamedLine>,
    /// The kernel to profile, and the rank to profile it on.
    pub kernel: Option<(Arc<KernelName>, RankId)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CauseKind {
    Straggler,
    Imbalance {
        is_on_hosts: bool,
    },
    Pause {
        times: usize,
        usual_ns: u64,
        /// After how many steps a pause usually recurs, if there are enough to tell.
        every_steps: Option<u64>,
    },
    Host {
        /// Set for the host time that is left once a stall, which takes most of it, has been made a cause of its own.
        is_beside_a_stall: bool,
    },
    Transfer {
        /// The share of the watched time, within this cause's, in waits that are too slight to blame anyone for.
        waiting_share: f64,
    },
    Compute,
    /// Holds the largest of the reasons.
    Unknown(Unexplained),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unexplained {
    /// NCCL's kernels ran, and only a trace can tell whether compute hid them.
    UntracedCommunication,
    /// Neither a trace nor samples tell whether the GPUs computed or were idle.
    UnseenOwnTime,
    /// The GPUs were idle in traced steps, perhaps because of the tracing.
    IdleWhileTraced,
    /// Calls could not be matched with those of their peers.
    UnmatchedCalls,
    /// Ranks waited for each other in too few steps to tell whose fault that is.
    WaitsInFewSteps,
    /// Ranks waited in sends and receives, and not for a slow rank, as in a pipeline's bubble.
    WaitsForStages,
    /// CUDA graphs ran, and no trace shows what they did.
    InsideGraphs,
    /// A kernel ran that waits for peers, and is not known to communicate. It is the cause's kernel.
    InAWaitingKernel,
    /// Some untraced steps were long, with one rank's GPU idle and its peers' GPUs busy for the extra time. The peers
    /// may have been waiting for that rank in an unknown kernel. The cause's lines are those of the idle rank.
    BesideAnIdleRank,
}

impl Watch {
    /// Accounts for the watched spans of `stretch`. `stragglers` are those that [`named::stragglers`] has made of
    /// `late`.
    pub fn of(
        ranks: &mut [RankSteps],
        leader: RankId,
        stretch: &Stretch,
        late: &LateRanks,
        stragglers: &[Straggler],
        blind_spots: BlindSpots,
    ) -> Watch {
        let is_traced = !blind_spots.lacks_a_trace;
        let whole = stretch.during();
        let picture_of = |rank: &mut RankSteps| {
            let mut slices = std::mem::take(&mut rank.whole_picture);
            picture::limit_compute(&mut slices, ledger::computing_share(rank, stretch, late, is_traced));
            (rank.rank, slices)
        };
        let pictures = ranks.iter_mut().map(picture_of).collect();
        let mut causes = CauseMaker { ranks, stretch, late, is_traced, blind_spots }.causes(stragglers);
        causes.retain(|cause| cause.share > 0.0);
        // Each span's parts are whole nanoseconds of its mean step, so their sum can fall a little short.
        let all: f64 = causes.iter().map(|cause| cause.share).sum();
        causes.iter_mut().for_each(|cause| cause.share /= all);
        causes.sort_by(|one, other| other.share.total_cmp(&one.share));

        let during = |at: &usize| &stretch.spans[*at].during;
        let since_start = |time: i64| time.abs_diff(whole.start);
        let starts = stretch.watched.iter().map(|at| during(at).start).chain([whole.end]);
        let ends = [whole.start].into_iter().chain(stretch.watched.iter().map(|at| during(at).end));
        Watch {
            watched_ns: stretch.time_in(&stretch.watched),
            start_up_ns: stretch.start_up_ns,
            whole_ns: since_start(whole.end),
            left_out: ends
                .zip(starts)
                .filter(|(end, start)| end < start)
                .map(|it| since_start(it.0)..since_start(it.1))
                .collect(),
            includes_traced_steps: stretch.watched.iter().any(|at| stretch.spans[*at].tracing == Tracing::Traced),
            is_in_bursts: stretch.is_in_bursts,
            causes,
            phases: phase_times::of(stretch, ranks.iter().find(|rank| rank.rank == leader)),
            idle: stretch.is_of_a_server().then(|| Idle::of(ranks, leader, stretch)),
            pictures,
        }
    }

    /// The causes, with those of one kind added up under the largest of them.
    pub fn causes_by_kind(&self) -> Vec<Cause> {
        let mut all = Vec::<Cause>::new();
        for cause in &self.causes {
            match all.iter_mut().find(|known| discriminant(&known.kind) == discriminant(&cause.kind)) {
                Some(known) => known.share += cause.share,
                None => all.push(cause.clone()),
            }
        }
        all
    }
}

impl Idle {
    fn of(ranks: &[RankSteps], leader: RankId, stretch: &Stretch) -> Idle {
        let spans = stretch.without_requests();
        let mut lines = LineTally::new(ranks);
        if let Some(leader) = ranks.iter().position(|rank| rank.rank == leader) {
            spans.iter().for_each(|span| lines.add(leader, *span, 1.0));
        }
        Idle { time_ns: stretch.time_in(&spans), times: spans.len(), lines: lines.finish_as_shares_of(0.0) }
    }
}

struct CauseMaker<'a> {
    ranks: &'a [RankSteps],
    stretch: &'a Stretch,
    late: &'a LateRanks,
    is_traced: bool,
    blind_spots: BlindSpots<'a>,
}

impl CauseMaker<'_> {
    /// The causes of every kind, whether or not any time went to it.
    fn causes(&self, stragglers: &[Straggler]) -> Vec<Cause> {
        let Ledger { waits, own, transfer_ns, unsplit_ns, beside_an_idle_rank_ns, lines } =
            Ledger::of(self.ranks, self.stretch, self.late, self.is_traced);
        let left_over_if =
            |kinds: &[LeftOver]| if kinds.contains(&self.late.left_over) { waits.left_over_ns } else { 0.0 };
        let slight_waits_ns = waits.brief_ns + left_over_if(&[LeftOver::Slight]);
        let communication_ns = transfer_ns + slight_waits_ns;
        let exposed_ns = if self.is_traced { communication_ns } else { 0.0 };
        let in_a_waiting_kernel_ns = own.compute_ns * self.share_of_the_waiting_kernel();
        let why_unsplit =
            if self.blind_spots.is_inside_graphs { Unexplained::InsideGraphs } else { Unexplained::UnmatchedCalls };
        // Waiting for a slow stage looks just like a bubble, until the ranks have been compared.
        let bubble_ns = if self.late.rules_out_others() { waits.for_stages_ns } else { 0.0 };
        let undecided_waits_ns = left_over_if(&[LeftOver::TooFewStepsToTell]) + (waits.for_stages_ns - bubble_ns);
        let unexplained = [
            (Unexplained::UntracedCommunication, communication_ns - exposed_ns),
            (Unexplained::UnseenOwnTime, own.unseen_ns),
            (Unexplained::IdleWhileTraced, own.of_tracing_ns),
            (why_unsplit, unsplit_ns),
            (Unexplained::InAWaitingKernel, in_a_waiting_kernel_ns),
            (Unexplained::BesideAnIdleRank, beside_an_idle_rank_ns),
            (Unexplained::WaitsInFewSteps, undecided_waits_ns),
            (Unexplained::WaitsForStages, bubble_ns),
        ];
        let largest = unexplained.into_iter().fold(unexplained[0], |most, it| if it.1 > most.1 { it } else { most });
        let waiting_kernel = self.blind_spots.waiting_kernel.filter(|_| largest.0 == Unexplained::InAWaitingKernel);
        let worst = stragglers.first();
        let [host, other_host_work] = self.hosts(own.idle_ns + waits.bound_by_host_ns, lines.finish());
        vec![
            Cause {
                ranks: Vec::from_iter(BTreeSet::from_iter(stragglers.iter().map(|straggler| straggler.rank))),
                lines: stragglers.iter().flat_map(|straggler| straggler.lines.first()).cloned().collect(),
                kernel: worst.and_then(|worst| Some((worst.kernel.clone()?, worst.rank))),
                ..self.plain(CauseKind::Straggler, waits.for_stragglers_ns)
            },
            self.pauses(waits.for_pauses_ns),
            self.imbalance(left_over_if(&[LeftOver::Imbalance, LeftOver::ImbalanceOnHosts])),
            host,
            other_host_work,
            self.plain(CauseKind::Transfer { waiting_share: self.share(slight_waits_ns) }, exposed_ns),
            Cause {
                kernel: self.kernel_with_most(|times| times.iter().sum()),
                ..self.plain(CauseKind::Compute, own.compute_ns - in_a_waiting_kernel_ns)
            },
            Cause {
                kernel: waiting_kernel.and_then(|it| Some((it.name.clone(), *it.waiting.first()?))),
                lines: if largest.0 == Unexplained::BesideAnIdleRank { self.lines_of_idle_ranks() } else { Vec::new() },
                ..self.plain(CauseKind::Unknown(largest.0), unexplained.iter().map(|(_, time_ns)| time_ns).sum())
            },
        ]
    }

    /// Where the hosts were that left their GPUs idle while peers may have waited for them outside the trace.
    fn lines_of_idle_ranks(&self) -> Vec<BlamedLine> {
        let mut tally = LineTally::new(self.ranks);
        self.late.untraced_waits.idle.iter().for_each(|delay| tally.add(delay.rank, delay.span, 1.0));
        tally.finish()
    }

    /// The share of the punctual ranks' compute that is in a kernel which waits for peers.
    fn share_of_the_waiting_kernel(&self) -> f64 {
        let Some(kernel) = self.blind_spots.waiting_kernel else { return 0.0 };
        let punctual = || kernel.times_ns.iter().enumerate().filter(|(at, _)| !self.late.awaited.contains(at));
        let all_ns: f64 = punctual().map(|(_, (_, all_ns))| all_ns).sum();
        punctual().map(|(_, (own_ns, _))| own_ns).sum::<f64>() / all_ns.max(1.0)
    }

    fn share(&self, time_ns: f64) -> f64 {
        time_ns / self.stretch.time_in(&self.stretch.watched).max(1) as f64
    }

    fn plain(&self, kind: CauseKind, time_ns: f64) -> Cause {
        Cause { kind, share: self.share(time_ns), ranks: Vec::new(), lines: Vec::new(), kernel: None }
    }

    /// A cause that blames the late ranks of `delays`, with the lines at which they were late.
    fn blaming(&self, delays: &[Delay], kind: CauseKind, time_ns: f64) -> Cause {
        let is_on_gpus = delays::is_on_the_host(self.ranks, self.stretch, delays) == Some(false);
        let lines = match kind {
            _ if !is_on_gpus => delays::lines_of(self.ranks, delays),
            CauseKind::Pause { .. } => delays::lines_only_in(self.ranks, delays),
            _ => Vec::new(),
        };
        Cause {
            ranks: Vec::from_iter(BTreeSet::from_iter(delays.iter().map(|delay| self.ranks[delay.rank].rank))),
            lines,
            ..self.plain(kind, time_ns)
        }
    }

    /// Divides the time that hosts leave the GPUs idle at `lines`. If most of it is a stall at one line, mending that
    /// gains no more than the stall's own time, so the hosts' other work is a second cause.
    fn hosts(&self, time_ns: f64, mut lines: Vec<BlamedLine>) -> [Cause; 2] {
        let cause = |is_beside_a_stall, part: f64, mut lines: Vec<BlamedLine>| {
            lines.iter_mut().for_each(|line| line.share /= part);
            let ranks = self.ranks.iter().map(|rank| rank.rank).collect();
            Cause { ranks, lines, ..self.plain(CauseKind::Host { is_beside_a_stall }, part * time_ns) }
        };
        let stall_share = lines.first().filter(|line| line.is_a_stall && line.share > 0.5).map(|line| line.share);
        let others = if stall_share.is_some() { lines.split_off(1) } else { Vec::new() };
        let share = stall_share.unwrap_or(1.0);
        [cause(false, share, lines), cause(true, 1.0 - share, others)]
    }

    fn pauses(&self, time_ns: f64) -> Cause {
        let pauses = &self.late.pauses;
        let spans = Vec::from_iter(BTreeSet::from_iter(pauses.iter().map(|pause| pause.span)));
        let steps_between =
            |pair: &[usize]| self.stretch.spans[pair[0]..pair[1]].iter().map(|it| it.steps).sum::<u64>();
        let has_steps = !self.stretch.phases.is_empty();
        let kind = CauseKind::Pause {
            times: spans.len(),
            usual_ns: median_ns(pauses.iter().map(|pause| pause.lost_ns)) as u64,
            every_steps: rangeshim_timeline::median(spans.windows(2).map(steps_between))
                .filter(|_| has_steps && spans.len() > 2),
        };
        self.blaming(pauses, kind, time_ns)
    }

    fn imbalance(&self, time_ns: f64) -> Cause {
        let is_on_hosts = self.late.left_over == LeftOver::ImbalanceOnHosts;
        let range = |times: &[f64]| {
            let least_ns =
                if times.len() < self.ranks.len() { 0.0 } else { times.iter().copied().fold(f64::INFINITY, f64::min) };
            times.iter().copied().fold(0.0, f64::max) - least_ns
        };
        let kernel = if is_on_hosts { None } else { self.kernel_with_most(range) };
        Cause { kernel, ..self.blaming(&self.late.turns, CauseKind::Imbalance { is_on_hosts }, time_ns) }
    }

    /// The traced kernel whose times in a step, one for each rank that runs it, have the highest `score`. It comes with
    /// the first rank that runs it.
    fn kernel_with_most(&self, score: impl Fn(&[f64]) -> f64) -> Option<(Arc<KernelName>, RankId)> {
        let mut kernels = BTreeMap::new();
        for rank in self.ranks {
            for (key, (name, time_ns)) in rank.kernels.by_name() {
                kernels.entry(key).or_insert((name, rank.rank, Vec::new())).2.push(time_ns);
            }
        }
        kernels
            .retain(|_, (name, ..)| self.blind_spots.waiting_kernel.is_none_or(|it| it.name.short() != name.short()));
        let scored = kernels.into_values().map(|(name, rank, times)| (score(&times), name, rank));
        scored.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, name, rank)| (Arc::clone(name), rank))
    }
}
