//! Random shapes of step, made of blocks of calls that repeat as layers and micro-batches do. Whatever the shape, a
//! rank that is late once in each step is a straggler, and one that is late once in several steps pauses.

use rangeshim_made_up::Random;
use rangeshim_protocol::Op;

use super::MS;
use super::causes::sample_the_host;
use super::job::PlayedJob;
use super::recorded::RecordedJob;
use crate::times::{Cause, CauseKind};

const JOBS: u32 = 400;
const OPS: [Op; 4] = [Op::AllGather, Op::ReduceScatter, Op::AllReduce, Op::AllToAll];

/// A few calls, each an op and a size, and how often they are made in a row.
type Block = (Vec<(Op, u64)>, usize);

/// Two to four blocks of one to three calls, each block made up to twelve times.
fn draw_blocks(random: &mut Random) -> Vec<Block> {
    let block = |random: &mut Random| {
        let calls = Vec::from_iter((0..=random.below(3)).map(|_| (OPS[random.below(4)], 16 << (6 * random.below(4)))));
        (calls, [1, 1, 2, 4, 12][random.below(5)])
    };
    (0..2 + random.below(3)).map(|_| block(random)).collect()
}

/// Whether a job whose steps are twelve repeats of one block would make just the same calls: if all other calls are
/// small gathers and all-reduces, as those of logging are, but for as few as a checkpoint makes.
fn may_be_many_steps(blocks: &[Block]) -> bool {
    blocks.iter().enumerate().filter(|(_, (_, repeats))| *repeats == 12).any(|(at, (calls, _))| {
        let others = blocks.iter().enumerate().filter(|(other, _)| *other != at);
        let others = others.flat_map(|(_, (calls, repeats))| calls.repeat(*repeats));
        let largest = calls.iter().map(|(_, size)| *size).max().unwrap();
        let may_log = |(op, size): &(Op, u64)| *size < largest && [Op::AllGather, Op::AllReduce].contains(op);
        others.filter(|call| !may_log(call)).count() <= 2 * calls.len()
    })
}

/// The first cause of a job whose `step` has 2 ms of compute before each call, and `forward_ms` more before the first.
/// The rank `late` stalls once in each step, for twice as long as it computes.
fn first_cause(step: &[(Op, u64)], forward_ms: i64, late: usize, random: &mut Random) -> Cause {
    let late_at = random.below(step.len());
    let mut job = PlayedJob::new(3, 0);
    for (at, &(op, size)) in step.iter().enumerate().cycle().take(20 * step.len() + random.below(step.len())) {
        let compute_ms = 2 + if at == 0 { forward_ms } else { 0 };
        (0..3).for_each(|rank| job.compute(rank, "gemm", 1, random.about(compute_ms * MS, 3)));
        job.idle(late, if at == late_at { 2 * (2 * step.len() as i64 + forward_ms) * MS } else { 0 });
        job.size = size;
        job.collective(op, &[0, 1, 2], MS / 10);
    }
    first_cause_of(job, random)
}

fn first_cause_of(mut job: PlayedJob, random: &mut Random) -> Cause {
    job.ranks.iter_mut().for_each(|timed| sample_the_host(timed, &[], random));
    RecordedJob::of(&job).study().1.watch.unwrap().causes.remove(0)
}

fn blames(cause: &Cause, late: usize) -> bool {
    cause.ranks.iter().map(|rank| rank.number as usize).eq([late]) && (cause.share - 0.66).abs() < 0.1
}

/// Checks that the first cause `is_right` for 99 of 100 random steps, each given by its blocks and by its calls.
fn assert_for_nearly_all(is_right: impl Fn(&[Block], &[(Op, u64)], &mut Random) -> bool) {
    let is_missed = |seed: &u32| {
        let mut random = Random::new(*seed);
        let blocks = draw_blocks(&mut random);
        let step = Vec::from_iter(blocks.iter().flat_map(|(calls, repeats)| calls.repeat(*repeats)));
        !is_right(&blocks, &step, &mut random)
    };
    let missed = Vec::from_iter((0..JOBS).filter(is_missed));
    println!("missed: {missed:?}");
    assert!(100 * missed.len() <= JOBS as usize);
}

#[test]
fn a_rank_that_is_late_once_in_each_step_is_a_straggler_whatever_calls_follow_the_forward_pass() {
    assert_for_nearly_all(|_, step, random| {
        let late = random.below(2);
        let cause = first_cause(step, step.len() as i64, late, random);
        cause.kind == CauseKind::Straggler && blames(&cause, late)
    });
}

#[test]
fn it_is_one_too_where_only_the_calls_show_the_step_unless_they_are_those_of_many_steps() {
    assert_for_nearly_all(|blocks, step, random| {
        let cause = first_cause(step, 0, 1, random);
        // Of a job that makes many steps with the same calls, it is true that the rank pauses.
        let may_pause = may_be_many_steps(blocks) && matches!(cause.kind, CauseKind::Pause { .. });
        (cause.kind == CauseKind::Straggler || may_pause) && blames(&cause, 1)
    });
}

#[test]
fn a_rank_that_stalls_whenever_the_job_logs_pauses_whatever_the_step_holds() {
    assert_for_nearly_all(|_, step, random| {
        let (late, every) = (random.below(2), [5, 8, 10, 20][random.below(4)]);
        let mut job = PlayedJob::new(3, 0);
        for number in 1..=6 * every + 3 {
            for (at, &(op, size)) in step.iter().enumerate() {
                let compute_ns = MS / 2 + if at == 0 { 20 * MS } else { 0 };
                (0..3).for_each(|rank| job.compute(rank, "gemm", 1, random.about(compute_ns, 3)));
                job.size = size << 10;
                job.collective(op, &[0, 1, 2], 0);
            }
            if number % every == 0 {
                job.idle(late, every as i64 * (40 + step.len() as i64) * MS);
                job.size = 4;
                job.collective(Op::AllReduce, &[0, 1, 2], 0);
            }
        }
        let cause = first_cause_of(job, random);
        matches!(cause.kind, CauseKind::Pause { .. }) && blames(&cause, late)
    });
}

#[test]
fn a_rank_that_is_slow_in_training_between_generations_of_any_length_is_named_wherever_the_record_ends() {
    let mut missed = Vec::new();
    for seed in 0..JOBS {
        let mut random = Random::new(seed);
        let mut calls = Vec::new();
        for number in 0..20 {
            let tokens = if seed % 2 == 0 { 15 + number * number * 7 % 26 } else { 15 + random.below(26) };
            calls.extend([(1, Op::AllReduce, 128), (0, Op::AllGather, 48)].repeat(tokens));
            calls.extend([(0, Op::AllGather, 1_200_000), (40, Op::ReduceScatter, 600_000)].repeat(3));
            calls.push((0, Op::AllReduce, 4));
        }
        calls.truncate(calls.len() / 3 + random.below(calls.len() * 2 / 3));
        let mut job = PlayedJob::new(3, 0);
        for (milliseconds, op, size) in calls {
            let noise_percent = if milliseconds < 40 && seed % 4 >= 2 { 60 } else { 3 };
            for rank in 0..3 {
                let time = if (milliseconds, rank) == (40, 1) { 100 * MS } else { milliseconds * MS + MS / 20 };
                job.compute(rank, "gemm", 1, random.about(time, noise_percent));
            }
            job.size = size;
            job.collective(op, &[0, 1, 2], MS / 20);
        }
        let cause = first_cause_of(job, &mut random);
        // The delay takes 54% of the time.
        if cause.kind != CauseKind::Straggler || cause.ranks[0].number != 1 || (cause.share - 0.54).abs() > 0.1 {
            missed.push(seed);
        }
    }
    assert!(100 * missed.len() <= JOBS as usize, "missed: {missed:?}");
}
