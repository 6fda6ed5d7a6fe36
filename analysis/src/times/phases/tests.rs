use rangeshim_made_up::Random;
use rangeshim_protocol::Op::{AllGather, AllReduce, AllToAll, Broadcast, Recv, ReduceScatter, Send};

use super::*;
use crate::times::tests::job::PlayedJob;

const MS: i64 = 1_000_000;
const LARGE: u64 = 8 << 20;

/// The rhythm of a job that makes `calls`, each after so many milliseconds.
fn rhythm(calls: impl IntoIterator<Item = (i64, Op, u64)>) -> Rhythm {
    let mut job = PlayedJob::new(2, 0);
    for (milliseconds, op, size) in calls {
        job.idle(0, milliseconds * MS);
        job.size = size;
        job.collective(op, &[0, 1], 0);
    }
    Rhythm::of(&job.ranks[0])
}

/// Each phase's launches in a step, its usual step in milliseconds, and whether it trains.
fn phases(rhythm: &Rhythm) -> Vec<(usize, i64, bool)> {
    let usual = |phase: &Phase| rangeshim_timeline::median(phase.steps.iter().map(|it| (it.end - it.start) as u64));
    rhythm.phases.iter().map(|phase| (phase.launches, usual(phase).unwrap() as i64 / MS, phase.trains)).collect()
}

/// A step of 70 ms, through six equal layers and an embedding.
fn sharded_step() -> Vec<(i64, Op, u64)> {
    let mut calls = [(5, AllGather, LARGE), (5, ReduceScatter, LARGE)].repeat(6);
    calls.push((10, ReduceScatter, LARGE / 2));
    calls
}

#[test]
fn a_step_is_neither_one_layer_nor_the_steps_between_two_logs() {
    let ten_steps = [sharded_step().repeat(10), vec![(0, AllReduce, 4); 2]].concat();
    assert_eq!(phases(&rhythm(ten_steps.repeat(8))), [(13, 70, true)]);
}

#[test]
fn broadcasts_compiling_and_the_first_steps_are_start_up() {
    let loading = vec![(1, Broadcast, LARGE); 200];
    let found = rhythm([loading, vec![(30_000, AllGather, LARGE)], sharded_step().repeat(20)].concat());
    assert_eq!(phases(&found), [(13, 70, true)]);
    assert!((30_200..30_400).contains(&(found.during.start / MS)), "{:?}", found.during);
}

#[test]
fn evaluations_between_steps_are_a_second_phase() {
    let evaluation = vec![(20, AllGather, LARGE / 4); 30];
    let found = rhythm([sharded_step().repeat(20), evaluation].concat().repeat(5));
    assert_eq!(phases(&found), [(13, 70, true), (1, 20, false)]);
}

#[test]
fn a_few_equal_layers_and_a_loss_are_one_step_but_five_steps_and_a_log_are_five() {
    let found =
        |repeats| phases(&rhythm([vec![(10, AllReduce, LARGE); repeats], vec![(0, AllReduce, 4)]].concat().repeat(30)));
    assert_eq!([4, 5, 6].map(found), [[(5, 40, true)], [(1, 10, true)], [(7, 60, true)]]);
}

#[test]
fn two_calls_or_none_make_no_phase() {
    assert!(rhythm([]).phases.is_empty() && rhythm([(1, AllReduce, 4); 2]).phases.is_empty());
}

#[test]
fn a_step_of_one_call_stays_the_step_although_it_pauses_as_often_as_it_logs() {
    let ten_steps = [vec![(20, AllReduce, LARGE); 4], vec![(500, AllReduce, LARGE)], vec![(20, AllReduce, LARGE); 5]];
    let ten_steps = [ten_steps.concat(), vec![(0, AllReduce, 4)]].concat();
    assert_eq!(phases(&rhythm(ten_steps.repeat(20))), [(1, 20, true)]);
}

#[test]
fn a_step_in_which_every_call_comes_several_times_is_found_wherever_the_record_ends() {
    let pipeline = [vec![(0, Send, LARGE); 3], vec![(300, Send, LARGE), (5, Send, LARGE)], vec![(5, Recv, LARGE); 4]];
    let experts = [vec![(200, AllToAll, LARGE)], vec![(10, AllToAll, LARGE); 7], vec![(20, AllReduce, 2048); 2]];
    for (step, expected) in [(pipeline.concat(), (9, 325, false)), (experts.concat(), (10, 310, true))] {
        for more in 0..step.len() {
            let found = rhythm([step.repeat(30), step[..more].to_vec()].concat());
            assert_eq!(phases(&found), [expected], "with {more} more");
            assert!(found.during.start < 1000 * MS);
        }
    }
}

/// A step of 60 ms that gathers texts of random lengths and their scores, and then reduces two buckets of gradients.
/// There are as many lengths as `choices`.
fn step_with_texts(choices: usize, random: &mut Random) -> Vec<(i64, Op, u64)> {
    let [prompts, answers] = [360, 500].map(|least| least + 2 * random.below(choices) as u64);
    let gathers = [(30, 16), (0, prompts), (0, 16), (0, answers), (5, 32)].map(|(ms, size)| (ms, AllGather, size));
    [&gathers[..], &[(20, AllReduce, LARGE), (5, AllReduce, LARGE / 2)]].concat()
}

#[test]
fn a_size_that_recurs_by_chance_does_not_make_one_step_of_several() {
    let is_missed = |seed: &u32| {
        let mut random = Random::new(*seed);
        let (choices, steps, logs) = (3 + random.below(20), 10 + random.below(50), random.below(2) == 0);
        let mut calls = Vec::new();
        for number in 1..=steps {
            calls.extend(step_with_texts(choices, &mut random));
            calls.extend((logs && number % 10 == 0).then_some((0, AllGather, 8)));
        }
        phases(&rhythm(calls))[0] != (7, 60, true)
    };
    let missed = Vec::from_iter((0..2000).filter(is_missed));
    assert!(missed.is_empty(), "{} missed: {missed:?}", missed.len());
}

#[test]
fn a_slow_first_step_does_not_make_one_step_of_those_between_two_logs() {
    // DDP reduces all gradients at once in its first step, and then broadcasts the order of its buckets.
    let first = [(100, AllReduce, 2 * LARGE), (0, Broadcast, 88), (500, Broadcast, 8)];
    let step = [(1, Broadcast, 128), (20, AllReduce, LARGE), (5, AllReduce, LARGE / 2)];
    for steps in 8..60 {
        let mut calls = first.to_vec();
        for number in 2..=steps {
            calls.extend(step);
            calls.extend((number % 10 == 0).then_some([(0, AllGather, 8); 2]).into_iter().flatten());
        }
        assert_eq!(phases(&rhythm(calls))[0], (3, 26, true), "after {steps} steps");
    }
}

#[test]
fn a_step_of_two_passes_stays_the_step_although_its_log_seems_to_add_a_little_work() {
    // Each step works for 10 ms and communicates for 60 ms. Its backward pass has a thread of its own.
    let found = |log_ms: i64| {
        let mut job = PlayedJob::new(2, 0);
        let step = [(3, AllGather, LARGE, 30), (7, ReduceScatter, LARGE, 30)];
        for (work_ms, op, size, transfer_ms) in [step.repeat(10), vec![(log_ms, AllReduce, 4, 0)]].concat().repeat(6) {
            job.idle(0, work_ms * MS);
            job.size = size;
            job.collective(op, &[0, 1], transfer_ms * MS);
        }
        job.ranks[0].kinds.iter_mut().for_each(|kind| kind.thread = u32::from(kind.call.op == ReduceScatter));
        phases(&Rhythm::of(&job.ranks[0]))
    };
    // Far more work than that is an optimizer's, after ten micro-batches.
    assert_eq!([40, 200].map(found), [[(2, 70, true)], [(21, 900, true)]]);
}
