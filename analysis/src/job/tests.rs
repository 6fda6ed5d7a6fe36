use rangeshim_protocol::journal::{Communicator, Joining, Pulse, Snapshot};
use rangeshim_protocol::life::Life;

use super::*;

/// A communicator's id, its size, and a rank's place in it.
type Membership = (u64, u32, u32);

/// A live rank on one machine, where it ran from `uptime` for 10 ns. The time of day runs backwards.
pub fn record(number: u32, world_size: Option<u32>, comms: &[Membership], uptime: u64) -> RankRecord {
    let mut journal = Snapshot::default();
    journal.identity.rank = number;
    journal.identity.world_size = world_size;
    journal.origin.started = 1000 - uptime;
    journal.pulse = Pulse { clock: 1, first_ns: uptime, latest_ns: uptime + 10, ..Pulse::default() };
    for (index, &(id, nranks, rank)) in (0..).zip(comms) {
        journal.comms.push(Communicator { index, id, nranks, rank, ..Communicator::default() });
    }
    RankRecord { journal, life: Life::Alive, file: Default::default() }
}

pub fn one_of_a_pair(number: u32, world_size: u32, id: u64, uptime: u64) -> RankRecord {
    record(number, Some(world_size), &[(id, 2, number % 2)], uptime)
}

/// Gives each rank its place in `records` for a pid, and kills those at the places `killed`.
pub fn job(records: impl IntoIterator<Item = RankRecord>, killed: &[u32]) -> Job {
    let numbered = (0..).zip(records).map(|(pid, mut record)| {
        record.journal.origin.pid = pid;
        record.life = if killed.contains(&pid) { Life::Killed } else { Life::Alive };
        record
    });
    Job::new(numbered.collect())
}

/// Each world's pids, and whether it is replaced.
fn worlds(job: &Job) -> Vec<(Vec<u32>, bool)> {
    let pids = |world| job.ranks_of_world(world).iter().map(|rank| rank.journal.origin.pid).collect();
    job.worlds().iter().enumerate().map(|(number, world)| (pids(number), world.is_replaced)).collect()
}

#[test]
fn attempts_are_in_the_order_of_uptime_whatever_the_time_of_day_and_even_with_one_id() {
    for [first, second] in [[7, 8], [7, 7]] {
        let ranks = [(1, second, 50), (0, second, 50), (0, first, 5), (1, first, 5)];
        let job = job(ranks.map(|(number, id, uptime)| one_of_a_pair(number, 2, id, uptime)), &[2, 3]);
        assert_eq!(worlds(&job), [(vec![2, 3], true), (vec![1, 0], false)]);
        assert!(job.ranks().iter().all(|rank| job.group_of(rank, 0).unwrap().members().is_some()));
    }
}

#[test]
fn a_world_that_has_lost_a_rank_is_replaced_only_by_one_that_began_afterwards() {
    let is_replaced_by_one_at = |uptime| {
        let ranks = [(0, 7, 5), (1, 7, 5), (0, 8, uptime), (1, 8, uptime)];
        job(ranks.map(|(number, id, uptime)| one_of_a_pair(number, 2, id, uptime)), &[1]).worlds()[0].is_replaced
    };
    assert_eq!([9, 50].map(is_replaced_by_one_at), [false, true]);
}

#[test]
fn the_launchers_count_of_restarts_comes_first() {
    let mut records = [one_of_a_pair(0, 1, 7, 5), one_of_a_pair(0, 1, 8, 50)];
    records[0].journal.pulse = Pulse { clock: 2, restarts: 1, ..Pulse::default() };
    assert_eq!(worlds(&job(records, &[])), [(vec![1], true), (vec![0], false)]);
}

fn joining(number: u32, world_size: u32, id: u64, uptime: u64) -> RankRecord {
    let mut record = record(number, Some(world_size), &[], uptime);
    record.journal.joining = Some(Joining { id, nranks: 3, is_split: false });
    record
}

#[test]
fn attempts_that_never_got_past_joining_are_apart_if_one_followed_the_other() {
    let second_at = |uptime| [joining(2, 3, 7, 5), joining(0, 3, 8, uptime), joining(1, 3, 8, uptime)];
    assert_eq!(worlds(&job(second_at(50), &[0])), [(vec![0], true), (vec![1, 2], false)]);
    assert_eq!(worlds(&job(second_at(6), &[])), [(vec![1, 2, 0], false)]);
}

#[test]
fn live_ranks_with_equal_numbers_that_make_one_communicator_can_wait_for_each_other() {
    let job = job([joining(0, 1, 7, 5), joining(0, 1, 7, 6)], &[]);
    assert_eq!((job.worlds().len(), job.current_components().len()), (2, 1));
}

#[test]
fn pairs_of_one_launch_are_one_world() {
    let ranks = [(0, 7, 5), (1, 7, 5), (2, 8, 6), (3, 8, 6)];
    let job = job(ranks.map(|(number, id, uptime)| one_of_a_pair(number, 4, id, uptime)), &[]);
    assert_eq!((worlds(&job), job.current_components().len()), (vec![(vec![0, 1, 2, 3], false)], 1));
}

#[test]
fn a_trainer_and_its_server_are_two_worlds_of_one_component_in_any_order_of_starting() {
    for (trainer_at, server_at, server_size) in [(5, 6, None), (6, 5, None), (5, 6, Some(2)), (6, 5, Some(4))] {
        let bridge = |place| (9, 3, place);
        let job = job(
            [
                record(0, Some(4), &[(7, 4, 0), bridge(0)], trainer_at),
                record(1, Some(4), &[(7, 4, 1)], trainer_at),
                record(2, Some(4), &[(7, 4, 2)], trainer_at),
                record(3, Some(4), &[(7, 4, 3)], trainer_at),
                record(0, server_size, &[(8, 2, 0), bridge(1)], server_at),
                record(1, server_size, &[(8, 2, 1), bridge(2)], server_at),
            ],
            &[4, 5],
        );
        let mut found = worlds(&job);
        found.sort();
        assert_eq!(found, [(vec![0, 1, 2, 3], false), (vec![4, 5], false)]);
        assert_eq!(job.current_components().len(), 1);
    }
}

#[test]
fn replicas_that_are_each_numbered_from_0_are_a_world_each() {
    let replica_rank = |at: u32| {
        let (replica, number) = (at / 2, at % 2);
        record(number, Some(2), &[(20 + u64::from(number), 3, replica), (10 + u64::from(replica), 2, number)], 5)
    };
    let job = job((0..6).map(replica_rank), &[]);
    assert_eq!(worlds(&job), [(vec![0, 1], false), (vec![2, 3], false), (vec![4, 5], false)]);
    assert_eq!(job.group_of(&job.ranks()[0], 0).unwrap().members().unwrap().len(), 3);
}

#[test]
fn a_restarted_trainer_replaces_its_first_attempt_and_not_the_server_that_both_have_joined() {
    let mut records = [
        record(0, Some(1), &[(7, 2, 0)], 5),
        record(0, None, &[(7, 2, 1), (8, 2, 1)], 6),
        record(0, Some(1), &[(8, 2, 0)], 50),
    ];
    records[2].journal.pulse.restarts = 1;
    assert_eq!(worlds(&job(records, &[0])), [(vec![0], true), (vec![1], false), (vec![2], false)]);
}

#[test]
fn ranks_share_a_gpu_only_with_those_that_had_it_at_the_same_time() {
    let shared = |gpus: [u128; 4], killed: &[u32]| {
        let ranks = [(0, 7, 5), (1, 7, 5), (0, 8, 50), (1, 8, 50)];
        let mut records = ranks.map(|(number, id, uptime)| one_of_a_pair(number, 2, id, uptime));
        records.iter_mut().zip(gpus).for_each(|(record, gpu)| record.journal.gpu = Some(gpu));
        Vec::from_iter(job(records, killed).ranks().iter().map(|rank| rank.gpu.other_processes))
    };
    assert_eq!(shared([1, 2, 2, 1], &[0, 1]), [0; 4], "a restart has swapped the GPUs");
    assert_eq!(shared([1, 2, 2, 1], &[]), [1; 4], "two worlds run side by side");
    assert_eq!(shared([1, 1, 1, 2], &[0, 1]), [1, 1, 0, 0]);
}

#[test]
fn a_result_is_its_writers_although_that_was_renumbered_or_began_together_with_a_sibling() {
    let writer_among = |uptimes: [u64; 2], journal_started: u64, number: u32| {
        let job = Job::new((0..).zip(uptimes).map(|(number, uptime)| one_of_a_pair(number, 2, 7, uptime)).collect());
        job.id_of_writer(Writer { host: "", pid: 0, journal_started: Some(journal_started), number }).number
    };
    assert_eq!([995, 994].map(|started| writer_among([5, 6], started, 0)), [0, 1]);
    assert_eq!([0, 1].map(|number| writer_among([5, 5], 995, number)), [0, 1]);
}

#[test]
fn a_server_outlives_its_trainers_restart_with_or_without_a_count_of_restarts_and_whatever_its_size() {
    for (restarts, server_size, killed) in [(0, 2, &[0][..]), (1, 1, &[0]), (0, 1, &[0, 1, 2]), (1, 1, &[0, 1, 2])] {
        let mut records = [
            record(0, Some(1), &[(7, 2, 0)], 5),
            record(0, Some(server_size), &[(7, 2, 1), (8, 2, 1)], 6),
            record(0, Some(1), &[(8, 2, 0)], 50),
        ];
        records[1].journal.pulse.latest_ns = 60;
        records[2].journal.pulse.restarts = restarts;
        assert_eq!(worlds(&job(records, killed)), [(vec![0], true), (vec![1], false), (vec![2], false)]);
    }
}

#[test]
fn a_live_server_is_not_replaced_by_a_restarted_trainer_that_has_yet_to_join_it() {
    let mut records =
        [record(0, Some(1), &[(7, 2, 0)], 5), record(0, Some(1), &[(7, 2, 1)], 6), record(0, Some(1), &[], 50)];
    records[2].journal.pulse.restarts = 1;
    assert_eq!(worlds(&job(records, &[0])), [(vec![0], true), (vec![1], false), (vec![2], false)]);
}

#[test]
fn a_replaced_worlds_work_goes_on_in_the_next_of_its_size_and_not_in_a_later_helper() {
    let pairs =
        [(0, 7, 5), (1, 7, 5), (0, 8, 50), (1, 8, 50)].map(|(number, id, uptime)| one_of_a_pair(number, 2, id, uptime));
    let job = job(pairs.into_iter().chain([record(0, Some(1), &[], 55)]), &[0, 1]);
    assert_eq!([0, 1, 2].map(|world| job.successor_of(world)), [1, 1, 2]);
}
