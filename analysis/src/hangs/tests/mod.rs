//! Verdicts on made-up jobs.

mod outside_calls;
mod seeded;
mod seeded_outside_calls;

use rangeshim_made_up::{MadeUpJob, NEVER, PlannedCall, PlannedLaunch};
use rangeshim_protocol::journal::{Joining, Pause, Streams};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::{Op, Reduction};

use super::{Reason, Verdict, VerdictKind, diagnose};
use crate::job::{Job, RankId, RankRecord};

/// The live ranks of `job` when it has run as far as `stops` let it.
fn ranks_after(job: &MadeUpJob, stops: &[usize]) -> Vec<RankRecord> {
    let alive = |journal| RankRecord { journal, life: Life::Alive, file: Default::default() };
    job.run(stops).journals.into_iter().map(alive).collect()
}

fn verdicts(ranks: &[RankRecord]) -> Vec<Verdict> {
    diagnose(&Job::new(ranks.into()))
}

fn found(ranks: &[RankRecord]) -> Vec<(VerdictKind, Vec<u32>, Vec<u32>)> {
    summary(verdicts(ranks))
}

/// The kind of each verdict, and the numbers of its culprits and of those that wait.
fn summary(verdicts: Vec<Verdict>) -> Vec<(VerdictKind, Vec<u32>, Vec<u32>)> {
    let numbers = |ids: Vec<RankId>| ids.iter().map(|id| id.number).collect();
    verdicts.into_iter().map(|it| (it.kind, numbers(it.culprits), numbers(it.waiting))).collect()
}

fn pause(rank: &mut RankRecord) -> &mut Pause {
    rank.journal.pulse.pause.as_mut().unwrap()
}

#[test]
fn waits_are_followed_through_crossed_groups_to_one_rank() {
    let mut job = MadeUpJob::new(4);
    job.groups.extend([vec![0, 1], vec![2, 3], vec![0, 2], vec![1, 3]]);
    (1..5).for_each(|group| job.collective(0, Op::AllReduce, group, 64));
    let ranks = ranks_after(&job, &[NEVER, NEVER, 0, NEVER]);
    assert_eq!(found(&ranks), [(VerdictKind::Missing, vec![2], vec![0, 1, 3])]);
}

#[test]
fn two_communicators_in_opposite_orders_are_a_cycle_whose_minority_is_named() {
    for (count, culprits, waiting) in [(2, vec![0, 1], vec![]), (3, vec![1], vec![0, 2])] {
        let mut job = MadeUpJob::new(count);
        job.groups.push(job.groups[0].clone());
        (0..2).for_each(|group| job.collective(0, Op::AllReduce, group, 64));
        job.programs[1].reverse();
        let mut ranks = ranks_after(&job, &[NEVER; 3]);
        assert_eq!(found(&ranks), [(VerdictKind::Cycle, culprits, waiting)]);
        // On a stream each, both can run.
        for recent in ranks.iter_mut().flat_map(|rank| &mut rank.journal.recent) {
            recent.details.stream = recent.call.comm.into();
        }
        assert_eq!(found(&ranks)[0].0, VerdictKind::Stuck);
    }
}

#[test]
fn a_job_that_relies_on_buffered_sends_has_no_cycle() {
    let mut job = MadeUpJob::new(2);
    for (step, rank) in (0..3).flat_map(|step| [(step, 0), (step, 1)]) {
        let act = |op| PlannedLaunch {
            step: 0,
            calls: vec![PlannedCall { op, group: 0, size: 8 + step, peer: Some(1 - rank) }],
        };
        job.programs[rank].extend([act(Op::Send), act(Op::Recv)]);
    }
    job.collective(0, Op::AllReduce, 0, 64);
    let mut ranks = ranks_after(&job, &[NEVER, 6]);
    pause(&mut ranks[1]).launches_kernels = true;
    assert_eq!(found(&ranks), [(VerdictKind::Missing, vec![1], vec![0])]);
    assert_eq!(found(&ranks_after(&job, &[2, 2])), [(VerdictKind::Cycle, vec![0, 1], vec![])]);
}

#[test]
fn another_reduction_is_told_and_ends_no_job() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(3, 2), &[NEVER; 3]);
    for (rank, reduction) in ranks.iter_mut().zip([Reduction::Sum, Reduction::Max, Reduction::Sum]) {
        rank.journal.recent[0].details.reduction = Some(reduction);
    }
    let [verdict] = &verdicts(&ranks)[..] else { panic!("not one verdict") };
    assert_eq!((&verdict.culprits[..], verdict.holds_a_live_rank), (&[RankId { world: 0, number: 1 }][..], false));
    assert!(matches!(verdict.reason, Reason::Mismatch { do_reductions_differ: true, .. }), "{verdict:?}");
}

#[test]
fn level_ranks_are_stuck_only_while_nccl_or_the_gpu_holds_them() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(3, 2), &[NEVER; 3]);
    assert_eq!(found(&ranks), []);
    ranks.iter_mut().for_each(|rank| pause(rank).streams = Streams::Busy);
    assert_eq!(found(&ranks), [(VerdictKind::Stuck, vec![], vec![0, 1, 2])]);
    pause(&mut ranks[1]).is_inside_nccl = true;
    assert_eq!(found(&ranks), [(VerdictKind::Stuck, vec![1], vec![0, 2])]);
    (ranks[1].life, ranks[1].journal.pulse.pause) = (Life::Killed, None);
    assert_eq!(found(&ranks), [(VerdictKind::Missing, vec![1], vec![0, 2])]);
    [0, 2].into_iter().for_each(|rank| pause(&mut ranks[rank]).launches_kernels = true);
    assert_eq!(found(&ranks), []);
}

#[test]
fn the_many_that_are_stuck_are_not_blamed_for_the_few_that_are_further_on() {
    for (calls, culprits) in [([1, 1, 2, 1], vec![]), ([2, 2, 1, 2], vec![2])] {
        let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(4, 2), &calls);
        ranks.iter_mut().for_each(|rank| pause(rank).streams = Streams::Busy);
        assert_eq!(
            found(&ranks).into_iter().map(|it| (it.0, it.1)).collect::<Vec<_>>(),
            [(VerdictKind::Stuck, culprits)]
        );
    }
}

#[test]
fn a_forked_worker_that_has_ended_its_communicators_and_left_early_has_not_crashed() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(2, 2), &[NEVER; 2]);
    for (rank, end_ns) in ranks.iter_mut().zip([2_000_000_000, 1_000_000_000]) {
        (rank.life, rank.journal.pulse.latest_ns) = (Life::Killed, end_ns);
    }
    assert_eq!(found(&ranks), [(VerdictKind::Missing, vec![1], vec![])]);
    ranks[1].journal.comms.iter_mut().for_each(|comm| comm.ended = true);
    assert_eq!(found(&ranks), []);
}

#[test]
fn a_rank_without_a_journal_is_not_blamed_and_dead_ranks_end_no_job() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(3, 2), &[NEVER, NEVER, 1]);
    assert_eq!(found(&ranks[..2]), [(VerdictKind::Stuck, vec![], vec![0, 1])]);
    assert!(!verdicts(&ranks[..2])[0].holds_a_live_rank);
    ranks.iter_mut().for_each(|rank| rank.life = Life::Killed);
    assert_eq!((&found(&ranks)[0].1[..], verdicts(&ranks)[0].holds_a_live_rank), (&[2][..], false));
}

#[test]
fn after_a_crash_the_rank_that_ended_first_is_named_and_after_an_interrupt_nobody() {
    let ending_at = |life, milliseconds: [u64; 4]| {
        let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(4, 2), &[NEVER, 1, NEVER, NEVER]);
        for (rank, time) in ranks.iter_mut().zip(milliseconds) {
            let pulse = &mut rank.journal.pulse;
            (rank.life, pulse.pause, pulse.latest_ns) = (life, None, time * 1_000_000);
        }
        Vec::from_iter(found(&ranks).into_iter().map(|(_, culprits, _)| culprits))
    };
    assert_eq!(ending_at(Life::Killed, [400, 410, 100, 420]), [[2]]);
    assert_eq!(ending_at(Life::Killed, [400, 350, 400, 400]), [[1]]);
    assert_eq!(ending_at(Life::Killed, [400, 150, 100, 400]), [[2]]);
    assert!(ending_at(Life::Killed, [400, 400, 350, 400]).is_empty());
    assert_eq!(ending_at(Life::Exited, [400, 100, 410, 420]), [[1]]);
    assert!(
        ending_at(Life::Exited, [400, 410, 100, 420]).is_empty()
            && ending_at(Life::Killed, [400, 390, 410, 420]).is_empty()
    );
}

#[test]
fn a_rank_that_aborts_on_a_lost_connection_is_not_blamed_and_does_not_hide_the_crash() {
    let culprits = |milliseconds: &[u64], victims: &[usize]| {
        let count = milliseconds.len();
        let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(count, 2), &vec![NEVER; count]);
        for (number, (rank, time)) in ranks.iter_mut().zip(milliseconds).enumerate() {
            let pulse = &mut rank.journal.pulse;
            (rank.life, pulse.pause, pulse.latest_ns) = (Life::Killed, None, time * 1_000_000);
            pulse.has_lost_a_peer = victims.contains(&number);
        }
        Vec::from_iter(found(&ranks).into_iter().flat_map(|(_, culprits, _)| culprits))
    };
    assert_eq!(culprits(&[125, 150, 100, 160], &[0]), [2]);
    assert_eq!(culprits(&[125, 400, 100, 400], &[0]), [2]);
    assert_eq!(culprits(&[110, 120, 100, 105], &[0, 1, 3]), [2]);
    assert_eq!(culprits(&[90, 100], &[0]), [1]);
    // The lost peer ended slowly, or the network failed: whoever ended after the victim was not first.
    assert_eq!(culprits(&[100, 400, 400, 400], &[0]), [0; 0]);
    assert_eq!(culprits(&[100, 200, 500, 500], &[0]), [0; 0]);
    assert_eq!(culprits(&[100, 400], &[0, 1]), [0; 0]);
    // The launcher ended the others too soon to tell them from the rank that crashed.
    assert_eq!(culprits(&[110, 120, 100, 125], &[0]), [0; 0]);
}

#[test]
fn a_rank_that_its_watchdog_has_aborted_is_a_victim_although_it_died_first() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(3, 2), &[NEVER, NEVER, 1]);
    for (rank, time) in ranks.iter_mut().zip([1, 5, 5]) {
        (rank.life, rank.journal.pulse.latest_ns) = (Life::Killed, time * 1_000_000_000);
    }
    ranks[0].journal.comms[0].ended = true;
    (pause(&mut ranks[0]).streams, pause(&mut ranks[0]).was_held_long) = (Streams::Idle, true);
    assert_eq!(found(&ranks), [(VerdictKind::Missing, vec![2], vec![0, 1])]);
}

#[test]
fn a_rank_far_behind_is_found_although_the_others_journals_no_longer_reach_back() {
    let mut job = MadeUpJob::new(2);
    (0..50).for_each(|_| job.collective(0, Op::AllReduce, 0, 64));
    let mut ranks = ranks_after(&job, &[NEVER, 5]);
    ranks[0].journal.recent.drain(..40);
    ranks[1].journal.recent.clear();
    assert_eq!(found(&ranks), [(VerdictKind::Missing, vec![1], vec![0])]);
}

#[test]
fn a_rank_that_was_killed_after_a_wait_is_missing_once_the_others_wait_for_it() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(3, 2), &[NEVER, NEVER, 1]);
    ranks[2].life = Life::Killed;
    (pause(&mut ranks[2]).streams, pause(&mut ranks[2]).was_held_long) = (Streams::Busy, true);
    assert_eq!(found(&ranks), [(VerdictKind::Missing, vec![2], vec![0, 1])]);
}

#[test]
fn one_rank_that_makes_a_communicator_out_of_turn_is_the_odd_one() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(3, 9), &[NEVER, 8, NEVER]);
    ranks[1].journal.joining = Some(Joining { id: 7, nranks: 3, is_split: false });
    assert_eq!(found(&ranks), [(VerdictKind::Cycle, vec![1], vec![0, 2])]);
}

#[test]
fn ranks_that_make_different_first_communicators_may_be_of_two_launches() {
    let mut ranks = ranks_after(&MadeUpJob::of_all_reduces(2, 0), &[NEVER; 2]);
    for (rank, id) in ranks.iter_mut().zip([7, 8]) {
        rank.journal.joining = Some(Joining { id, nranks: 2, is_split: false });
    }
    let has_doubt = |ranks: &[RankRecord]| {
        matches!(verdicts(ranks)[0].reason, Reason::Cycle { may_be_separate_launches: true, .. })
    };
    assert_eq!((found(&ranks)[0].0, has_doubt(&ranks)), (VerdictKind::Cycle, false));
    ranks.iter_mut().for_each(|rank| rank.journal.comms.clear());
    assert_eq!((found(&ranks)[0].0, has_doubt(&ranks)), (VerdictKind::Cycle, true));
}
