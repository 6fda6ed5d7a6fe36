//! Verdicts on made-up jobs.

mod job;
mod processes;
mod seeded;

use rangeshim_protocol::journal::{Joining, Pause, Streams};
use rangeshim_protocol::{Op, Reduction};

use self::job::{Act, Job};
use super::member::{Life, Member};
use super::{VerdictKind, diagnose};

const ALL: usize = usize::MAX;

fn found(members: &[Member]) -> Vec<(VerdictKind, Vec<u32>, Vec<u32>)> {
    diagnose(members, 0).into_iter().map(|it| (it.kind, it.culprits, it.waiting)).collect()
}

fn pause(member: &mut Member) -> &mut Pause {
    member.journal.pulse.pause.as_mut().unwrap()
}

/// So many ranks that have all made so many all-reduces.
fn level(ranks: usize, calls: usize) -> Job {
    let mut job = Job::new(ranks);
    (0..calls).for_each(|step| job.collective(step, Op::AllReduce, 0, 64));
    job
}

#[test]
fn waits_are_followed_through_crossed_groups_to_one_rank() {
    let mut job = Job::new(4);
    job.groups.extend([vec![0, 1], vec![2, 3], vec![0, 2], vec![1, 3]]);
    (1..5).for_each(|group| job.collective(0, Op::AllReduce, group, 64));
    let verdicts = diagnose(&job.run(&[ALL, ALL, 0, ALL]).0, 0);
    assert_eq!((verdicts.len(), &verdicts[0].culprits[..], &verdicts[0].waiting[..]), (1, &[2][..], &[0, 1, 3][..]));
    assert!(verdicts[0].text.starts_with("Missing: rank 2 is running outside NCCL"), "{}", verdicts[0].text);
}

#[test]
fn two_communicators_in_opposite_orders_are_a_cycle_whose_minority_is_named() {
    for (ranks, culprits, waiting) in [(2, vec![0, 1], vec![]), (3, vec![1], vec![0, 2])] {
        let mut job = Job::new(ranks);
        job.groups.push(job.groups[0].clone());
        (0..2).for_each(|group| job.collective(0, Op::AllReduce, group, 64));
        job.programs[1].reverse();
        let mut members = job.run(&[ALL; 3]).0;
        assert_eq!(found(&members), [(VerdictKind::Cycle, culprits, waiting)]);
        // On a stream each, both can run.
        for recent in members.iter_mut().flat_map(|member| &mut member.journal.recent) {
            recent.details.stream = recent.call.comm.into();
        }
        assert_eq!(found(&members)[0].0, VerdictKind::Stuck);
    }
}

#[test]
fn a_job_that_relies_on_buffered_sends_has_no_cycle() {
    let mut job = Job::new(2);
    for (step, rank) in (0..3).flat_map(|step| [(step, 0), (step, 1)]) {
        let act = |op| (0, vec![Act { op, group: 0, size: 8 + step, peer: Some(1 - rank) }]);
        job.programs[rank].extend([act(Op::Send), act(Op::Recv)]);
    }
    job.collective(0, Op::AllReduce, 0, 64);
    let mut members = job.run(&[ALL, 6]).0;
    pause(&mut members[1]).launches_kernels = true;
    assert_eq!(found(&members), [(VerdictKind::Missing, vec![1], vec![0])]);
    assert_eq!(found(&job.run(&[2, 2]).0), [(VerdictKind::Cycle, vec![0, 1], vec![])]);
}

#[test]
fn another_reduction_is_told_and_ends_no_job() {
    let mut members = level(3, 2).run(&[ALL; 3]).0;
    for (member, reduction) in members.iter_mut().zip([Reduction::Sum, Reduction::Max, Reduction::Sum]) {
        member.journal.recent[0].details.reduction = Some(reduction);
    }
    let verdicts = diagnose(&members, 0);
    assert_eq!((verdicts.len(), &verdicts[0].culprits[..], verdicts[0].holds_a_live_rank), (1, &[1][..], false));
    assert!(verdicts[0].text.contains("rank 1 called allreduce 64B float32 comm=0 with max"), "{}", verdicts[0].text);
}

#[test]
fn level_ranks_are_stuck_only_while_nccl_or_the_gpu_holds_them() {
    let mut members = level(3, 2).run(&[ALL; 3]).0;
    assert_eq!(found(&members), []);
    members.iter_mut().for_each(|member| pause(member).streams = Streams::Busy);
    assert_eq!(found(&members), [(VerdictKind::Stuck, vec![], vec![0, 1, 2])]);
    pause(&mut members[1]).is_inside_nccl = true;
    assert_eq!(found(&members), [(VerdictKind::Stuck, vec![1], vec![0, 2])]);
    (members[1].life, members[1].journal.pulse.pause) = (Life::Killed, None);
    assert_eq!(found(&members), [(VerdictKind::Missing, vec![1], vec![0, 2])]);
    [0, 2].into_iter().for_each(|rank| pause(&mut members[rank]).launches_kernels = true);
    assert_eq!(found(&members), []);
}

#[test]
fn the_many_that_are_stuck_are_not_blamed_for_the_few_that_are_further_on() {
    for (calls, culprits) in [([1, 1, 2, 1], vec![]), ([2, 2, 1, 2], vec![2])] {
        let mut members = level(4, 2).run(&calls).0;
        members.iter_mut().for_each(|member| pause(member).streams = Streams::Busy);
        assert_eq!(
            found(&members).into_iter().map(|it| (it.0, it.1)).collect::<Vec<_>>(),
            [(VerdictKind::Stuck, culprits)]
        );
    }
}

#[test]
fn a_forked_worker_that_has_ended_its_communicators_and_left_early_has_not_crashed() {
    let mut members = level(2, 2).run(&[ALL; 2]).0;
    for (member, end_ns) in members.iter_mut().zip([2_000_000_000, 1_000_000_000]) {
        (member.life, member.journal.pulse.latest_ns) = (Life::Killed, end_ns);
    }
    assert_eq!(found(&members), [(VerdictKind::Missing, vec![1], vec![])]);
    members[1].journal.comms.iter_mut().for_each(|comm| comm.ended = true);
    assert_eq!(found(&members), []);
}

#[test]
fn a_rank_without_a_journal_is_not_blamed_and_dead_ranks_end_no_job() {
    let mut members = level(3, 2).run(&[ALL, ALL, 1]).0;
    assert_eq!(found(&members[..2]), [(VerdictKind::Stuck, vec![], vec![0, 1])]);
    assert!(!diagnose(&members[..2], 0)[0].holds_a_live_rank);
    members.iter_mut().for_each(|member| member.life = Life::Killed);
    let verdicts = diagnose(&members, 0);
    assert_eq!((&verdicts[0].culprits[..], verdicts[0].holds_a_live_rank), (&[2][..], false));
}

#[test]
fn after_a_crash_the_rank_that_ended_first_is_named_and_after_an_interrupt_nobody() {
    let ending_at = |life, milliseconds: [u64; 4]| {
        let mut members = level(4, 2).run(&[ALL, 1, ALL, ALL]).0;
        for (member, time) in members.iter_mut().zip(milliseconds) {
            let pulse = &mut member.journal.pulse;
            (member.life, pulse.pause, pulse.latest_ns) = (life, None, time * 1_000_000);
        }
        Vec::from_iter(found(&members).into_iter().map(|(_, culprits, _)| culprits))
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
fn a_rank_that_its_watchdog_has_aborted_is_a_victim_although_it_died_first() {
    let mut members = level(3, 2).run(&[ALL, ALL, 1]).0;
    for (member, time) in members.iter_mut().zip([1, 5, 5]) {
        (member.life, member.journal.pulse.latest_ns) = (Life::Killed, time * 1_000_000_000);
    }
    members[0].journal.comms[0].ended = true;
    (pause(&mut members[0]).streams, pause(&mut members[0]).was_held_long) = (Streams::Idle, true);
    assert_eq!(found(&members), [(VerdictKind::Missing, vec![2], vec![0, 1])]);
}

#[test]
fn a_rank_far_behind_is_found_although_the_others_journals_no_longer_reach_back() {
    let mut job = Job::new(2);
    (0..50).for_each(|_| job.collective(0, Op::AllReduce, 0, 64));
    let mut members = job.run(&[ALL, 5]).0;
    members[0].journal.recent.drain(..40);
    members[1].journal.recent.clear();
    assert_eq!(found(&members), [(VerdictKind::Missing, vec![1], vec![0])]);
    assert!(diagnose(&members, 0)[0].text.ends_with("#40 (ranks 0-1) of rank 0, or to any since #5."));
}

#[test]
fn a_sentence_says_of_each_culprit_only_what_holds_for_it() {
    let mut job = Job::new(4);
    job.groups.extend([vec![0, 2], vec![1, 3]]);
    (1..3).for_each(|group| job.collective(0, Op::AllReduce, group, 64));
    let text = diagnose(&job.run(&[0, 0, ALL, ALL]).0, 0).remove(0).text;
    assert!(text.starts_with("Missing: ranks 0-1 are running outside NCCL, and rank 0 never came to"), "{text}");
    let text = diagnose(&level(4, 2).run(&[1, 1, ALL, 1]).0, 0).remove(0).text;
    assert!(text.ends_with("Or else rank 2 has made one call more than the rest."), "{text}");
}

#[test]
fn a_rank_that_was_killed_after_a_wait_is_missing_once_the_others_wait_for_it() {
    let mut members = level(3, 2).run(&[ALL, ALL, 1]).0;
    members[2].life = Life::Killed;
    (pause(&mut members[2]).streams, pause(&mut members[2]).was_held_long) = (Streams::Busy, true);
    assert_eq!(found(&members), [(VerdictKind::Missing, vec![2], vec![0, 1])]);
}

#[test]
fn one_rank_that_makes_a_communicator_out_of_turn_is_the_odd_one() {
    let mut members = level(3, 9).run(&[ALL, 8, ALL]).0;
    members[1].journal.joining = Some(Joining { id: 7, nranks: 3, is_split: false });
    assert_eq!(found(&members), [(VerdictKind::Cycle, vec![1], vec![0, 2])]);
}

#[test]
fn ranks_that_make_different_first_communicators_may_be_of_two_launches() {
    let mut members = level(2, 0).run(&[ALL; 2]).0;
    for (member, id) in members.iter_mut().zip([7, 8]) {
        member.journal.joining = Some(Joining { id, nranks: 2, is_split: false });
    }
    let has_doubt = |members: &[Member]| diagnose(members, 0)[0].text.contains("of different launches");
    assert_eq!((found(&members)[0].0, has_doubt(&members)), (VerdictKind::Cycle, false));
    members.iter_mut().for_each(|member| member.journal.comms.clear());
    assert_eq!((found(&members)[0].0, has_doubt(&members)), (VerdictKind::Cycle, true));
}
