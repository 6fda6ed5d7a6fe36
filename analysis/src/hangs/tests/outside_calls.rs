//! Verdicts on ranks that wait on the host, have finished, or are inside a call that manages a communicator.

use std::time::Duration;

use rangeshim_made_up::{MadeUpJob, NEVER};
use rangeshim_protocol::Op;
use rangeshim_protocol::journal::{CallStage, CommCall, LatestCommCall, Streams};
use rangeshim_protocol::life::Life;

use super::{found, pause, ranks_after, summary, verdicts};
use crate::hangs::HostActivity::{self, Blocked, InBarrier, OnItsOwn, Unclear, WaitsForRanks};
use crate::hangs::VerdictKind::{self, Cycle, Joining, Mismatch, Missing, Stuck};
use crate::hangs::{HostView, Reason, StuckAdvice, diagnose, reconsider};
use crate::job::{Job, RankId, RankRecord};

const SECOND: u64 = 1_000_000_000;

/// Has `rank` begin `call` on its communicator with the index `comm`, nine seconds before its latest heartbeat.
pub fn enter(rank: &mut RankRecord, comm: u32, call: CommCall, stage: CallStage) -> &mut LatestCommCall {
    rank.journal.pulse.latest_ns = 10 * SECOND;
    let comm = rank.journal.comms.iter_mut().find(|known| known.index == comm).unwrap();
    comm.ended = matches!(call, CommCall::Destroy | CommCall::Abort);
    comm.latest_comm_call.insert(LatestCommCall { call, stage, began_ns: SECOND, is_held_by_a_graph: false })
}

pub fn exit_cleanly(rank: &mut RankRecord) {
    for comm in Vec::from_iter(rank.journal.comms.iter().map(|comm| comm.index)) {
        enter(rank, comm, CommCall::Destroy, CallStage::Done);
    }
    (rank.life, rank.journal.pulse.pause) = (Life::Exited, None);
}

pub fn view(activity: HostActivity, line: u32) -> HostView {
    HostView { activity, place: Some(format!("train.py:{line}")) }
}

/// Ranks that all make the same eight all-reduces, of which those in `ahead` have begun a ninth.
fn with_some_ahead(count: usize, ahead: &[usize]) -> Vec<RankRecord> {
    let stops = Vec::from_iter((0..count).map(|rank| if ahead.contains(&rank) { NEVER } else { 8 }));
    ranks_after(&MadeUpJob::of_all_reduces(count, 9), &stops)
}

/// The verdicts once the first ranks' processes have shown these `activities`. The other ranks are on other nodes.
fn seen(ranks: Vec<RankRecord>, activities: &[HostActivity]) -> Vec<(VerdictKind, Vec<u32>, Vec<u32>)> {
    let views = (0..).zip(activities).map(|(number, activity)| (RankId { world: 0, number }, view(*activity, 7)));
    let job = Job::new(ranks);
    summary(reconsider(&job, diagnose(&job), &views.collect()))
}

#[test]
fn ranks_that_wait_on_the_host_are_victims_of_whoever_waits_for_nobody() {
    let sleeper_awaited_in_nccl = seen(with_some_ahead(4, &[3]), &[InBarrier, WaitsForRanks, OnItsOwn, Unclear]);
    assert_eq!(sleeper_awaited_in_nccl, [(Missing, vec![2], vec![0, 1, 3])]);
    assert_eq!(seen(with_some_ahead(3, &[]), &[InBarrier, Unclear, InBarrier]), [(Missing, vec![1], vec![0, 2])]);
    assert_eq!(seen(with_some_ahead(2, &[]), &[WaitsForRanks, OnItsOwn]), [(Missing, vec![1], vec![0])]);
}

#[test]
fn an_idle_server_and_a_subgroups_barrier_get_no_verdict() {
    assert_eq!(seen(with_some_ahead(3, &[]), &[Blocked, WaitsForRanks, WaitsForRanks]), []);
    assert_eq!(seen(with_some_ahead(4, &[]), &[InBarrier, Unclear, Unclear, Unclear]), []);
}

#[test]
fn ranks_that_all_wait_for_their_data_stay_the_culprits() {
    assert_eq!(seen(with_some_ahead(4, &[3]), &[OnItsOwn; 4]), [(Missing, vec![0, 1, 2], vec![3])]);
}

#[test]
fn ranks_on_other_nodes_stay_suspects_beside_the_odd_one_out() {
    let local = [Unclear, InBarrier, InBarrier, InBarrier];
    assert_eq!(seen(with_some_ahead(8, &[0]), &local), [(Cycle, vec![0, 4, 5, 6, 7], vec![1, 2, 3])]);
}

#[test]
fn a_rank_that_computes_on_its_gpu_is_the_culprit_of_those_that_wait_on_the_host() {
    let mut job = MadeUpJob::new(4);
    job.groups.push(vec![0, 1, 2]);
    job.collective(0, Op::AllReduce, 1, 64);
    let mut ranks = ranks_after(&job, &[NEVER, 0, 0, 0]);
    (pause(&mut ranks[3]).streams, pause(&mut ranks[3]).launches_kernels) = (Streams::Busy, true);
    assert_eq!(seen(ranks, &[Unclear, InBarrier, InBarrier, Unclear]), [(Missing, vec![3], vec![0, 1, 2])]);
}

#[test]
fn the_root_of_a_gather_on_the_host_is_not_blamed_alone_and_a_rank_in_a_barrier_is() {
    let with_rank_0 = |activity| seen(with_some_ahead(4, &[1, 2, 3]), &[activity, Unclear, Unclear, Unclear]);
    assert_eq!(with_rank_0(WaitsForRanks), [(Cycle, vec![0, 1, 2, 3], vec![])]);
    assert_eq!(with_rank_0(InBarrier), [(Cycle, vec![0], vec![1, 2, 3])]);
}

#[test]
fn between_two_ranks_one_that_is_blocked_on_something_unknown_is_not_blamed_alone() {
    assert_eq!(seen(with_some_ahead(2, &[1]), &[Blocked, Blocked]), [(Missing, vec![0, 1], vec![])]);
    for activity in [Unclear, OnItsOwn] {
        assert_eq!(seen(with_some_ahead(2, &[1]), &[activity, Blocked]), [(Missing, vec![0], vec![1])]);
    }
}

#[test]
fn ranks_that_have_exited_are_victims_only_if_they_are_the_majority_and_have_not_failed() {
    let after_exits = |count, ahead: &[usize], change: fn(&mut RankRecord)| {
        let mut ranks = with_some_ahead(count, ahead);
        for (_, rank) in ranks.iter_mut().enumerate().filter(|(number, _)| !ahead.contains(number)) {
            exit_cleanly(rank);
            change(rank);
        }
        found(&ranks)
    };
    assert_eq!(after_exits(4, &[0], |_| ()), [(Mismatch, vec![0], vec![])]);
    assert_eq!(after_exits(4, &[0, 1, 2], |_| ()), [(Missing, vec![3], vec![0, 1, 2])]);
    assert_eq!(after_exits(4, &[0], |rank| rank.journal.pulse.has_failed = true), [(Missing, vec![1, 2, 3], vec![0])]);
    assert_eq!(after_exits(4, &[0], |rank| rank.life = Life::Killed), [(Mismatch, vec![0, 1, 2, 3], vec![])]);
    assert_eq!(after_exits(2, &[0], |_| ()), [(Mismatch, vec![0, 1], vec![])]);
    // This rank has left in the middle of the loop, with its communicator open.
    assert_eq!(after_exits(2, &[0], |rank| rank.journal.comms[0].ended = false), [(Missing, vec![1], vec![0])]);
}

#[test]
fn a_rank_that_outlived_the_finished_ones_is_named_also_after_its_watchdog_has_ended_it() {
    for (count, culprits) in [(4, vec![0]), (2, vec![0, 1])] {
        let mut ranks = with_some_ahead(count, &[0]);
        ranks[1..].iter_mut().for_each(exit_cleanly);
        (ranks[0].life, ranks[0].journal.pulse.latest_ns) = (Life::Killed, 600 * SECOND);
        assert_eq!(found(&ranks), [(Mismatch, culprits, vec![])]);
    }
}

#[test]
fn a_teardown_is_no_hang_in_its_first_seconds() {
    let mut ranks = with_some_ahead(2, &[]);
    enter(&mut ranks[1], 0, CommCall::Destroy, CallStage::Inside).began_ns = 8 * SECOND;
    assert_eq!(found(&ranks), []);
}

#[test]
fn a_teardown_waits_for_peers_on_its_own_node_alone() {
    let mut ranks = with_some_ahead(3, &[]);
    (0..2).for_each(|rank| _ = enter(&mut ranks[rank], 0, CommCall::Destroy, CallStage::Inside));
    assert_eq!(found(&ranks), [(Missing, vec![2], vec![0, 1])]);
    // Rank 2 may be saving the job's results.
    assert!(!verdicts(&ranks)[0].holds_a_live_rank);
    ranks[2].journal.origin.host = "another".into();
    assert_eq!(found(&ranks), [(Stuck, vec![], vec![0, 1])]);
}

#[test]
fn a_rank_that_kept_a_graph_is_named_also_after_the_job_was_killed() {
    let mut ranks = with_some_ahead(3, &[]);
    for (number, rank) in ranks.iter_mut().enumerate() {
        enter(rank, 0, CommCall::Destroy, CallStage::Inside).is_held_by_a_graph = number == 1;
        rank.life = Life::Killed;
    }
    assert_eq!(found(&ranks), [(Stuck, vec![1], vec![0, 2])]);
}

#[test]
fn a_rank_whose_abort_hangs_is_a_victim_of_the_rank_that_it_was_waiting_for() {
    let mut ranks = with_some_ahead(3, &[0, 1]);
    enter(&mut ranks[0], 0, CommCall::Abort, CallStage::Inside);
    pause(&mut ranks[0]).streams = Streams::Idle;
    assert_eq!(found(&ranks), [(Missing, vec![2], vec![0, 1])]);
}

#[test]
fn a_call_without_blocking_holds_up_only_the_ranks_that_poll_for_it() {
    let mut ranks = with_some_ahead(3, &[]);
    (0..2).for_each(|rank| _ = enter(&mut ranks[rank], 0, CommCall::Split, CallStage::Deferred));
    assert_eq!(found(&ranks), []);
    pause(&mut ranks[0]).is_polling = true;
    assert_eq!(found(&ranks), [(Joining, vec![2], vec![0])]);
}

/// Idle ranks that have made no call for these numbers of seconds.
fn after_pauses_of(seconds: [u64; 2]) -> Vec<RankRecord> {
    let mut ranks = with_some_ahead(2, &[]);
    for (rank, seconds) in ranks.iter_mut().zip(seconds) {
        pause(rank).length = Duration::from_secs(seconds);
    }
    ranks
}

#[test]
fn a_call_that_all_ranks_have_come_to_is_given_a_minute_from_the_last_arrival() {
    for (call, kind) in [(CommCall::Init, Joining), (CommCall::Split, Joining), (CommCall::WindowRegister, Stuck)] {
        let kinds_after = |seconds, lives: [Life; 2]| {
            let mut ranks = after_pauses_of(seconds);
            for (rank, life) in ranks.iter_mut().zip(lives) {
                enter(rank, 0, call, CallStage::Inside);
                rank.life = life;
            }
            Vec::from_iter(found(&ranks).into_iter().map(|(kind, ..)| kind))
        };
        for lives in [[Life::Alive; 2], [Life::Killed; 2]] {
            assert_eq!(kinds_after([9, 9], lives), []);
            assert_eq!(kinds_after([300, 9], lives), []);
            assert_eq!(kinds_after([300, 61], lives), [kind]);
        }
        assert_eq!(kinds_after([9, 9], [Life::Alive, Life::Frozen]), [kind]);
    }
}

#[test]
fn a_short_stay_inside_nccl_is_not_put_down_to_the_hardware_and_ends_no_job() {
    let advice_after = |seconds, inside: usize| {
        let mut ranks = after_pauses_of([seconds; 2]);
        ranks[..inside].iter_mut().for_each(|rank| pause(rank).is_inside_nccl = true);
        let verdict = verdicts(&ranks).remove(0);
        match verdict.reason {
            Reason::Stuck { advice, .. } => (advice, verdict.holds_a_live_rank),
            _ => panic!("the ranks are not stuck"),
        }
    };
    for inside in [1, 2] {
        assert!(matches!(advice_after(9, inside), (StuckAdvice::MayBeConnecting, false)));
    }
    assert!(matches!(advice_after(61, 1), (StuckAdvice::UnseenCommunicator, true)));
    assert!(matches!(advice_after(61, 2), (StuckAdvice::HardwareWithAllPresent, true)));
}

#[test]
fn ranks_that_were_last_seen_in_a_long_wait_were_stuck_only_if_they_did_not_end_well() {
    let found_after = |end: fn(&mut RankRecord)| {
        let mut ranks = with_some_ahead(2, &[]);
        for rank in &mut ranks {
            (pause(rank).streams, pause(rank).was_held_long) = (Streams::Busy, true);
            rank.life = Life::Killed;
            end(rank);
        }
        found(&ranks)
    };
    let stuck = [(Stuck, vec![], vec![0, 1])];
    assert_eq!(found_after(|_| {}), stuck);
    assert_eq!(found_after(|rank| (rank.life, rank.journal.pulse.has_failed) = (Life::Exited, true)), stuck);
    assert_eq!(found_after(|rank| _ = enter(rank, 0, CommCall::Abort, CallStage::Done)), stuck);
    assert_eq!(found_after(|rank| rank.life = Life::Exited), []);
    assert_eq!(found_after(|rank| _ = enter(rank, 0, CommCall::Destroy, CallStage::Done)), []);
}

#[test]
fn level_ranks_are_not_stuck_while_a_peer_may_be_about_to_launch() {
    let mut ranks = with_some_ahead(3, &[]);
    ranks.iter_mut().for_each(|rank| pause(rank).streams = Streams::Busy);
    ranks[2].journal.pulse.pause = None;
    assert_eq!(found(&ranks), []);
}
