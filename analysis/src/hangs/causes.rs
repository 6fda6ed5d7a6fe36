//! Turns each root of the wait-for graph into a verdict on the hang: which ranks are to blame, and which are held up.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::Numbering;
use rangeshim_protocol::journal::CommCall;
use rangeshim_protocol::life::Life;

use super::component::{CallPlace, Component};
use super::disagreements::{self, Blame};
use super::rendezvous::Rendezvous;
use super::verdict::{Absence, Reason, StuckAdvice, Verdict, VerdictKind};
use super::waits::{Obstacle, Root, Waits};
use super::{endings, stuck};
use crate::job::Rank;

/// One set of connected ranks gets at most this many verdicts of one kind, which is what fits on a screen.
const MOST_OF_A_KIND: usize = 8;

/// A cause of a hang, before the ranks that it holds up (its victims) have been worked out.
struct RootCause {
    kind: VerdictKind,
    culprits: Vec<usize>,
    /// The ranks at which the waits end. Any rank that waits for one of these, or that waits in one of the blocked
    /// operations in `obstacles`, is held up by this cause.
    members: Vec<usize>,
    obstacles: Vec<usize>,
    reason: Reason,
}

impl RootCause {
    fn new(kind: VerdictKind, Blame { culprits, reason }: Blame) -> RootCause {
        RootCause { kind, culprits, members: Vec::new(), obstacles: Vec::new(), reason }
    }
}

pub struct Causes<'a> {
    pub component: &'a Component<'a>,
    pub waits: &'a Waits,
}

impl<'a> Causes<'a> {
    fn rank(&self, member: usize) -> &'a Rank {
        self.component.ranks[member]
    }

    /// A verdict for each cause of a hang or a crash. Each entry of `differing` holds the ranks' calls for an operation
    /// that has ended although those calls disagree, and is reported as a mismatch.
    pub fn verdicts(&self, differing: &[Vec<CallPlace>]) -> Vec<Verdict> {
        // If some ranks crashed and the whole job then ended, that crash is why the other ranks were left waiting.
        // Causes of a hang are looked for only otherwise.
        let mut verdicts = match self.crash() {
            Some(verdict) => vec![verdict],
            None => merged(self.root_causes()).into_iter().filter_map(|cause| self.verdict_if_certain(cause)).collect(),
        };
        let mismatch =
            |calls: &Vec<_>| RootCause::new(VerdictKind::Mismatch, disagreements::mismatch(self.component, calls));
        for cause in merged(differing.iter().map(mismatch).collect()) {
            // The operation has completed although its ranks' calls disagree, so the mismatch is reported with no
            // waiting ranks.
            let verdict = self.with_victims(cause, &BTreeSet::new());
            if !verdicts.iter().any(|known| known.kind == verdict.kind && known.culprits == verdict.culprits) {
                verdicts.push(verdict);
            }
        }
        verdicts
    }

    /// The verdict for a job that has ended because some of its ranks did. The other ranks were cut off wherever they
    /// happened to be, so what they were waiting for says nothing about the cause.
    fn crash(&self) -> Option<Verdict> {
        if !self.waits.have_all_ranks_ended {
            return None;
        }
        let culprits = endings::first_to_end(self.component, self.waits);
        let reason = Reason::EndedFirst { were_killed: self.rank(*culprits.first()?).life == Life::Killed };
        // These are the ranks that were waiting for the culprits, directly or through other ranks.
        let behind = self.waits.behind(&culprits, &[]);
        Some(self.with_victims(RootCause::new(VerdictKind::Missing, Blame { culprits, reason }), &behind))
    }

    /// A cause for each root of the wait-for graph. Missing ranks whose processes are in the same state share one
    /// cause, and so do all stuck ranks.
    fn root_causes(&self) -> Vec<RootCause> {
        // A rank is stuck if NCCL or its GPU holds it up, although no peer is missing from any operation that it began.
        let (in_comm_calls, stuck): (Vec<usize>, Vec<usize>) = (self.component.members())
            .filter(|member| self.is_stuck(*member))
            .partition(|member| stuck::comm_call_holding(self.rank(*member)).is_some());
        let mut causes = Vec::new();
        for (members, blame) in stuck::in_comm_calls(self.component, &in_comm_calls) {
            causes.push(RootCause { members, ..RootCause::new(VerdictKind::Stuck, blame) });
        }
        let mut missing = BTreeMap::<Life, Vec<usize>>::new();
        let mut cycles = 0;
        for root in self.waits.roots() {
            match root {
                // Skip a rank that NCCL or its GPU holds up although no peer's call is missing. All such ranks are
                // reported together after this loop.
                Root::Rank(member) if self.is_stuck(member) => {}
                Root::Rank(member) => missing.entry(self.rank(member).life).or_default().push(member),
                // A chain of waits ends at a blocked NCCL operation or communicator creation that waits for no known
                // rank, as when the ranks' calls mismatch.
                Root::Obstacle(at) => causes.extend(self.hopeless_obstacle(at)),
                Root::Cycle { members, obstacles } if cycles < MOST_OF_A_KIND => {
                    cycles += 1;
                    let blame = disagreements::cycle(self.component, self.waits, &members, &obstacles);
                    causes.push(RootCause { members, obstacles, ..RootCause::new(VerdictKind::Cycle, blame) });
                }
                Root::Cycle { .. } => {}
            }
        }
        // A rank may have died between making a call and running it. Its peers then only seem to be stuck.
        let halted = self.halted_beside(&stuck);
        for &member in &halted {
            missing.entry(self.rank(member).life).or_default().push(member);
        }
        for (life, culprits) in missing {
            // `halted` are killed or frozen ranks that share a communicator with the `stuck` ranks. If one of them is
            // blamed here, the stuck ranks are reported as waiting for it.
            let stuck_behind =
                if culprits.iter().any(|member| halted.contains(member)) { stuck.as_slice() } else { &[] };
            causes.extend(self.missing(life, culprits, stuck_behind));
        }
        if halted.is_empty() && !stuck.is_empty() && !stuck::may_await_a_launch(self.component, &stuck) {
            let blame = stuck::in_their_work(self.component, self.waits, &stuck);
            causes.push(RootCause { members: stuck, ..RootCause::new(VerdictKind::Stuck, blame) });
        }
        causes
    }

    /// Whether the rank `member` is held up although every operation that it has started has been started by all its
    /// ranks.
    fn is_stuck(&self, member: usize) -> bool {
        let rank = self.rank(member);
        let is_a_victim = self.waits.have_all_ranks_ended || matches!(rank.life, Life::Alive | Life::Unknown);
        let is_held = rank.is_stuck() || self.may_wait_in_an_unknown_kernel(member);
        is_a_victim && is_held && self.waits.holding(member).next().is_none()
    }

    /// Whether the rank `member` keeps others waiting, but may itself be waiting in a kernel that we do not know. That
    /// takes a rank to wait for, which has no GPU work at all. A kernel that all ranks keep running for good is no sign
    /// of it.
    fn may_wait_in_an_unknown_kernel(&self, member: usize) -> bool {
        let does_nothing = |rank: &&Rank| rank.is_idle() && !rank.has_other_gpu_work();
        self.rank(member).has_other_gpu_work()
            && self.waits.is_awaited(member)
            && self.component.ranks.iter().any(does_nothing)
    }

    /// The verdict for `cause`, or `None` if the job may only be slow. Mismatched calls always get a verdict. Any other
    /// cause gets one only if it is surely a hang: some rank that it holds up has stopped making calls with NCCL work
    /// unfinished, and none of the ranks at which the waits end is about to make its next call.
    fn verdict_if_certain(&self, cause: RootCause) -> Option<Verdict> {
        // Collect the ranks involved in this cause, and every rank that waits for it, directly or through other ranks.
        let behind = self.waits.behind(&cause.members, &cause.obstacles);
        // Whether a rank in `behind` counts as held up by this cause. A rank that is blamed for never making its call
        // (`Missing`) does not, since it waits for nothing. Other blamed ranks do, such as those in a cycle of waits.
        let is_victim = |member: &&usize| cause.kind != VerdictKind::Missing || !cause.culprits.contains(member);
        let victims = behind.iter().filter(is_victim).map(|member| self.rank(*member));
        let waiting = Vec::from_iter(victims.filter(|rank| rank.may_be_waiting()));
        let is_hang = !waiting.is_empty() && cause.members.iter().all(|member| self.rank(*member).is_at_rest());
        // Calls that disagree are an error whether or not any rank waits yet.
        if !is_hang && cause.kind != VerdictKind::Mismatch {
            return None;
        }
        // Ranks that seem stuck may be waiting for a peer that has no journal file, and is only busy.
        let may_await_an_unseen_peer = cause.kind == VerdictKind::Stuck
            && cause.culprits.is_empty()
            && stuck::lack_a_peers_journal(self.component, &cause.members);
        // Ranks that wait only to shut down lose nothing by it, while a live rank does the job's last work.
        let is_shutting_down = |rank: &&Rank| rank.overdue_comm_calls().any(|(_, latest)| latest.call.is_teardown());
        let awaits_last_work = matches!(cause.reason, Reason::Absent { absence: Absence::RunningOutsideNccl, .. })
            && waiting.iter().all(is_shutting_down);
        let may_be_connecting = matches!(cause.reason, Reason::Stuck { advice: StuckAdvice::MayBeConnecting, .. });
        // Whether ending the job would free a rank, which is what makes `rangeshim` treat it as hung. The hang must be
        // certain, and the process of at least one waiting rank must still be running.
        let holds_a_live_rank = is_hang
            && !may_await_an_unseen_peer
            && !awaits_last_work
            && !may_be_connecting
            && waiting.iter().any(|rank| rank.life == Life::Alive);
        Some(Verdict { holds_a_live_rank, ..self.with_victims(cause, &behind) })
    }

    /// Makes a verdict of `cause`. `behind` are the ranks that wait for the cause, and those of them that are not to
    /// blame are listed as waiting.
    fn with_victims(&self, cause: RootCause, behind: &BTreeSet<usize>) -> Verdict {
        let blamed = BTreeSet::from_iter(cause.culprits);
        let mut culprits = self.component.ids(&blamed);
        // If the hang is in the creation of a communicator, also blame the ranks that should take part but have left no
        // journal file. `cause.culprits` cannot hold those, since it has indices of ranks with a journal.
        if cause.kind == VerdictKind::Joining {
            for at in cause.obstacles {
                if let Obstacle::Rendezvous(rendezvous) = &self.waits.obstacles[at] {
                    culprits.extend(&rendezvous.unseen);
                }
            }
        }
        let waiting = self.component.ids(behind.difference(&blamed));
        Verdict { kind: cause.kind, culprits, waiting, reason: cause.reason, holds_a_live_rank: false }
    }

    /// The ranks that were killed or frozen in mid-work, and belong to a communicator that one of the `stuck` ranks
    /// still uses.
    fn halted_beside(&self, stuck: &[usize]) -> Vec<usize> {
        // A rank that was killed after a long wait, as by its watchdog, is a victim and not a cause.
        let is_halted =
            |rank: &Rank| rank.life == Life::Frozen || (rank.life == Life::Killed && !rank.ended_while_waiting());
        let mut halted = Vec::from_iter(self.component.members().filter(|member| is_halted(self.rank(*member))));
        if halted.is_empty() {
            return halted;
        }
        let mut ids_in_use = BTreeSet::new();
        for rank in stuck.iter().map(|member| self.rank(*member)).filter(|rank| !rank.life.has_ended()) {
            ids_in_use.extend(rank.journal.all_comms().filter(|comm| !rank.has_left(comm)).map(|comm| comm.id));
        }
        halted
            .retain(|member| self.rank(*member).journal.all_comms().any(|it| !it.ended && ids_in_use.contains(&it.id)));
        halted
    }

    /// The cause for `culprits` that have not reached the call in which other ranks wait. Their processes are all in
    /// the state `life`. `stuck_behind` are ranks that the culprits hold up although the culprits have made every call
    /// needed, as by dying before their kernel ran. `None` if no culprit is left to blame, or no rank waits.
    fn missing(&self, life: Life, mut culprits: Vec<usize>, stuck_behind: &[usize]) -> Option<RootCause> {
        // A rank that may have been about to make the awaited call is not blamed for the hang. One such case is a rank
        // that was still making calls when the whole job was ended, which this closure tests.
        let was_cut_off = |rank: &Rank| {
            self.waits.have_all_ranks_ended && rank.pause().is_none() && !self.component.has_finished(rank)
        };
        // Also do not blame a rank that is still making NCCL calls now (not `is_at_rest`).
        culprits.retain(|member| self.rank(*member).is_at_rest() && !was_cut_off(self.rank(*member)));
        culprits.sort_unstable();
        culprits.dedup();
        if culprits.is_empty() {
            return None;
        }
        // The hang's report gives one example of a wait for the blamed ranks. Pick the first blocked NCCL operation or
        // communicator creation that waits for one of them. If there is none, the example is a rank of `stuck_behind`,
        // which is shown as waiting for all of them.
        let obstacle = culprits.iter().find_map(|member| self.waits.awaiting(*member).next());
        let waiting = obstacle.map(Obstacle::waiting).unwrap_or_default();
        let waiter = *waiting.first().or(stuck_behind.first())?;
        let is_awaited_there = |member: &usize| obstacle.is_none_or(|obstacle| obstacle.awaited().contains(member));
        let awaited = Vec::from_iter(culprits.iter().copied().filter(is_awaited_there));
        let is_making = obstacle.and_then(Obstacle::comm_call).is_some_and(CommCall::makes_a_communicator);
        let kind = if is_making { VerdictKind::Joining } else { VerdictKind::Missing };
        let reason = Reason::Absent {
            absence: self.absence(life, &culprits),
            waiter: self.rank(waiter).id,
            waited_in: obstacle.map(|obstacle| obstacle.as_seen_by(waiter, self.component)),
            absent_since: obstacle.and_then(|obstacle| self.first_missed_before(obstacle, &culprits)),
            // If one rank waits alone for several, the fault may as well be that it has made a call too many.
            may_be_one_call_ahead: kind == VerdictKind::Missing && waiting.len() == 1 && awaited.len() > 1,
            awaited: self.component.ids(&awaited),
        };
        // Every rank that waits for one of these `members`, directly or not, is later reported as held up by this
        // cause.
        let members = [&culprits, stuck_behind].concat();
        Some(RootCause { members, ..RootCause::new(kind, Blame { culprits, reason }) })
    }

    /// What to report of the `missing` ranks, whose processes are in the state `life`.
    fn absence(&self, life: Life, missing: &[usize]) -> Absence {
        let have_finished = missing.iter().all(|member| self.component.has_finished(self.rank(*member)));
        match life {
            Life::Alive => Absence::RunningOutsideNccl,
            Life::Frozen => Absence::Frozen,
            Life::Unknown => Absence::NoLongerHeardFrom,
            Life::Killed | Life::Exited if have_finished => Absence::Exited,
            Life::Killed | Life::Exited if self.waits.have_all_ranks_ended => Absence::OutsideNcclUntilTheEnd,
            Life::Killed => Absence::Died,
            Life::Exited => Absence::Exited,
        }
    }

    /// The sequence number of the first collective that one of the `absent` ranks has not made on the communicator of
    /// the blocked operation `obstacle`. `None` unless that collective comes before the blocked one.
    fn first_missed_before(&self, obstacle: &Obstacle, absent: &[usize]) -> Option<u64> {
        let Obstacle::Operation(blocked) = obstacle else { return None };
        let Numbering::Collectives { comm: id } = blocked.key.numbering else { return None };
        let comms = absent.iter().flat_map(|member| self.rank(*member).journal.all_comms());
        let fewest_made = comms.filter(|comm| comm.id == id).map(|comm| comm.collectives).min()?;
        (fewest_made < blocked.key.sequence).then_some(fewest_made)
    }

    /// The cause for the obstacle with index `at`, which waits for none of the ranks that we have journals of. It is an
    /// operation with mismatched calls, or a rendezvous that never ends.
    fn hopeless_obstacle(&self, at: usize) -> Option<RootCause> {
        let obstacle = &self.waits.obstacles[at];
        let cause = match obstacle {
            Obstacle::Operation(blocked) if blocked.is_mismatch => {
                RootCause::new(VerdictKind::Mismatch, disagreements::mismatch(self.component, &blocked.calls))
            }
            // This blocked operation waits for no known rank, and its ranks' calls agree, so it gives no cause to
            // report.
            Obstacle::Operation(_) => return None,
            Obstacle::Rendezvous(Rendezvous { key, waiting, unseen, arrivals, .. }) => {
                let waited_in = obstacle.as_seen_by(waiting[0], self.component);
                let reason = if !unseen.is_empty() {
                    Reason::NeverReachedNccl(waited_in)
                } else if *arrivals == key.nranks as usize {
                    if stuck::may_be_setting_up(self.component, waiting) {
                        return None;
                    }
                    Reason::RendezvousNeverEnds(waited_in)
                } else {
                    Reason::RendezvousLacksRanks { waited_in, present: self.component.ids(waiting) }
                };
                let kind = if key.call.makes_a_communicator() { VerdictKind::Joining } else { VerdictKind::Stuck };
                let blame = Blame { culprits: Vec::new(), reason };
                RootCause { members: waiting.clone(), ..RootCause::new(kind, blame) }
            }
        };
        Some(RootCause { obstacles: vec![at], ..cause })
    }
}

/// Merges the causes that have the same kind and the same culprits, and keeps at most [`MOST_OF_A_KIND`] of each kind.
fn merged(causes: Vec<RootCause>) -> Vec<RootCause> {
    let mut merged = Vec::<RootCause>::new();
    for cause in causes {
        let is_alike = |known: &&mut RootCause| known.kind == cause.kind && known.culprits == cause.culprits;
        if let Some(known) = merged.iter_mut().find(is_alike) {
            known.members.extend(cause.members);
            known.obstacles.extend(cause.obstacles);
        } else if merged.iter().filter(|known| known.kind == cause.kind).count() < MOST_OF_A_KIND {
            merged.push(cause);
        }
    }
    merged
}
