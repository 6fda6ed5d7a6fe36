//! Random shapes of step, made of blocks of calls that repeat as layers and micro-batches do. Whatever the shape, a rank
//! that is late once in each step is named.

use rangeshim_made_up::Random;
use rangeshim_protocol::Op;

use super::MS;
use super::job::PlayedJob;
use super::recorded::RecordedJob;
use crate::times::CauseKind;

const JOBS: u32 = 400;
const OPS: [Op; 4] = [Op::AllGather, Op::ReduceScatter, Op::AllReduce, Op::AllToAll];

/// Two to four blocks of one to three calls, each block made up to twelve times.
fn draw_step(random: &mut Random) -> Vec<(Op, u64)> {
    let block = |random: &mut Random| {
        let calls = Vec::from_iter((0..=random.below(3)).map(|_| (OPS[random.below(4)], 16 << (6 * random.below(4)))));
        calls.repeat([1, 1, 2, 4, 12][random.below(5)])
    };
    (0..2 + random.below(3)).flat_map(|_| block(random)).collect()
}

#[test]
fn a_rank_that_is_late_once_in_each_step_is_blamed_for_all_its_delay_whatever_the_step_holds() {
    let (mut missed, mut taken_for_pauses) = (Vec::new(), 0);
    for seed in 0..JOBS {
        let mut random = Random::new(seed);
        let step = draw_step(&mut random);
        let late_at = random.below(step.len());
        let mut job = PlayedJob::new(3, 0);
        for (at, &(op, size)) in step.iter().enumerate().cycle().take(20 * step.len() + random.below(step.len())) {
            (0..3).for_each(|rank| job.compute(rank, "gemm", 1, random.about(2 * MS, 3)));
            job.idle(1, if at == late_at { 4 * MS * step.len() as i64 } else { 0 });
            job.size = size;
            job.collective(op, &[0, 1, 2], MS / 10);
        }
        let causes = RecordedJob::of(&job).study().1.watch.unwrap().causes;
        let first = &causes[0];
        let blames_the_rank = first.ranks.iter().map(|rank| rank.number).eq([1]);
        // Equal layers and a few small calls cannot be told from equal steps that log, and pause, now and then.
        let is_a_pause = matches!(first.kind, CauseKind::Pause { .. });
        taken_for_pauses += u32::from(is_a_pause);
        if !(is_a_pause || first.kind == CauseKind::Straggler)
            || !blames_the_rank
            || (first.share - 4.0 / 6.1).abs() > 0.1
        {
            missed.push((seed, Vec::from_iter(causes.into_iter().map(|cause| (cause.kind, cause.share)))));
        }
    }
    println!("{taken_for_pauses} taken for pauses, and missed: {missed:.2?}");
    assert!(100 * missed.len() <= JOBS as usize && 5 * taken_for_pauses <= JOBS);
}
