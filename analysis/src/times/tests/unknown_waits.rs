//! Jobs with a kernel that waits for peers and is in no table, and jobs with kernels that only look like one.

use rangeshim_made_up::Random;
use rangeshim_protocol::Op;

use super::causes::{keep_the_trace, sample_the_host};
use super::job::PlayedJob;
use super::{MS, findings, named};
use crate::times::{CannotTell, CauseKind, SlowCause, TimesResult, Unexplained};

/// What is found of four ranks, whose clocks are an hour apart, that make 12 steps.
fn study(mut step: impl FnMut(&mut PlayedJob)) -> TimesResult {
    let mut job = PlayedJob::new(4, 3_600_000 * MS as u64);
    for _ in 0..12 {
        job.begin_step();
        step(&mut job);
        job.collective(Op::AllGather, &[0, 1, 2, 3], MS / 10);
    }
    findings(&job, true)
}

/// A kernel that ends on all `members` together, 20 µs after the last has come.
fn spin(job: &mut PlayedJob, members: &[usize]) {
    let end = members.iter().map(|rank| job.now[*rank]).max().unwrap() + MS / 50;
    members.iter().for_each(|rank| job.compute(*rank, "my_spin", 8, end - job.now[*rank]));
}

fn layers(job: &mut PlayedJob, groups: &[&[usize]], mut gemm_ns: impl FnMut(usize) -> i64) {
    for _ in 0..4 {
        (0..4).for_each(|rank| job.compute(rank, "gemm", 132, gemm_ns(rank)));
        groups.iter().for_each(|members| spin(job, members));
    }
}

/// Checks that the kernel is named and nobody is blamed. Returns the ranks that waited, and the share of the time in
/// it.
#[track_caller]
fn waits(found: &TimesResult) -> (Vec<u32>, f64) {
    let kernel = found.waiting_kernel.as_ref().unwrap();
    assert_eq!((kernel.name.short(), found.cannot_tell), ("my_spin", Some(CannotTell::UnknownKernelWaits)));
    assert!(found.stragglers.is_empty() && found.pauses.is_empty());
    assert!(found.timings.iter().all(|timing| timing.late_ranks.is_empty()));
    let causes = &found.watch.as_ref().unwrap().causes;
    let compute = causes.iter().find(|cause| cause.kind == CauseKind::Compute).unwrap();
    assert_eq!(compute.kernel.as_ref().unwrap().0.short(), "gemm");
    let unknown = causes.iter().find(|cause| matches!(cause.kind, CauseKind::Unknown(_))).unwrap();
    assert!(matches!(unknown.kind, CauseKind::Unknown(Unexplained::InAWaitingKernel | Unexplained::WaitsInFewSteps)));
    (kernel.waiting.iter().map(|rank| rank.number).collect(), (100.0 * unknown.share).round())
}

#[test]
fn waiting_for_a_late_host_or_a_slow_gpu_is_unknown_time_in_the_named_kernel() {
    let late_host = study(|job| {
        job.idle(2, 60 * MS);
        layers(job, &[&[0, 1, 2, 3]], |_| 10 * MS);
    });
    assert_eq!(waits(&late_host), (vec![0, 1, 3], 60.0));
    // Each wait is only 60 µs.
    let slow_gpu = study(|job| {
        (0..20).for_each(|_| layers(job, &[&[0, 1, 2, 3]], |rank| if rank == 0 { 180_000 } else { 120_000 }))
    });
    assert_eq!(waits(&slow_gpu), (vec![1, 2, 3], 40.0));
}

#[test]
fn the_partner_of_a_late_rank_is_not_blamed_by_those_outside_their_group() {
    let found = study(|job| {
        job.idle(3, 60 * MS);
        layers(job, &[&[0, 1], &[2, 3]], |_| 10 * MS);
    });
    assert_eq!(waits(&found), (vec![2], 60.0));
}

#[test]
fn waiting_is_found_although_the_late_ranks_clock_is_ahead_and_no_collective_shows_that() {
    let mut job = PlayedJob::new(2, 3 * MS as u64 / 2);
    for _ in 0..12 {
        job.begin_step();
        job.idle(1, 30 * MS);
        (0..2).for_each(|rank| job.compute(rank, "gemm", 132, MS));
        spin(&mut job, &[0, 1]);
        job.send(0, 1, MS / 10, false);
    }
    let found = findings(&job, true);
    assert_eq!(Vec::from_iter(found.waiting_kernel.unwrap().waiting.iter().map(|rank| rank.number)), [0]);
}

#[test]
fn ranks_that_are_late_in_turn_all_wait() {
    let mut random = Random::new(0);
    let found = study(|job| layers(job, &[&[0, 1, 2, 3]], |_| random.about(10 * MS, 60)));
    assert_eq!(waits(&found).0, [0, 1, 2, 3]);
}

#[test]
fn a_kernel_in_which_nobody_waits_for_long_leaves_the_job_balanced() {
    let mut random = Random::new(0);
    let found = study(|job| layers(job, &[&[0, 1, 2, 3]], |_| random.about(10 * MS, 2)));
    assert!(found.waiting_kernel.is_none() && found.cannot_tell.is_none() && found.stragglers.is_empty());
}

#[test]
fn a_kernel_that_is_slower_on_one_rank_does_not_wait() {
    let found =
        study(|job| (0..4).for_each(|rank| job.compute(rank, "gemm", 132, if rank == 1 { 50 * MS } else { 10 * MS })));
    assert_eq!((named(&found), found.waiting_kernel.is_none()), (vec![(1, SlowCause::SlowKernels, 40)], true));
}

#[test]
fn kernels_of_random_or_alternating_lengths_on_ranks_that_drift_apart_do_not_wait() {
    for seed in 0..200 {
        let mut random = Random::new(seed);
        let launches = 1 + random.below(6);
        let found = study(|job| {
            for rank in 0..4 {
                job.idle(rank, if seed % 2 == 0 { random.about(5 * MS, 90) } else { rank as i64 * MS });
                for at in 0..launches {
                    let alternating = if at % 2 == 0 { MS } else { 10 * MS };
                    job.compute(rank, "gemm", 132, if seed % 2 == 0 { random.about(10 * MS, 90) } else { alternating });
                }
            }
        });
        assert!(found.waiting_kernel.is_none(), "seed {seed}");
    }
}

/// Four layers of 14 ms on every rank, each followed by an all-reduce. `attn_ns` gives a rank's time in the first of a
/// layer's two kernels, so the second starts at different times and ends on all ranks together.
fn layers_of_equal_sums(job: &mut PlayedJob, attn_ns: [i64; 4]) {
    for _ in 0..4 {
        for (rank, attn_ns) in attn_ns.into_iter().enumerate() {
            job.compute(rank, "attn", 132, attn_ns);
            job.compute(rank, "mlp", 132, 14 * MS - attn_ns);
        }
        job.collective(Op::AllReduce, &[0, 1, 2, 3], MS / 10);
    }
}

#[test]
fn a_kernel_whose_time_varies_on_the_last_rank_to_come_seldom_seems_to_wait() {
    let is_in_doubt = |seed: &u32| {
        let mut random = Random::new(*seed);
        let found = study(|job| layers_of_equal_sums(job, [(); 4].map(|_| random.about(7 * MS, 70))));
        assert!(found.stragglers.is_empty(), "seed {seed}");
        found.cannot_tell.is_some()
    };
    // In so few steps, the last rank's times are now and then alike by chance.
    let in_doubt = Vec::from_iter((0..100).filter(is_in_doubt));
    assert!(in_doubt.len() <= 5, "{in_doubt:?}");
}

#[test]
fn a_late_host_that_is_waited_for_in_known_calls_is_named_beside_a_kernel_that_seems_to_wait() {
    let found = study(|job| {
        job.idle(3, 40 * MS);
        layers_of_equal_sums(job, [2 * MS, 8 * MS, 2 * MS, 8 * MS]);
    });
    assert_eq!(named(&found), [(3, SlowCause::Host, 40)]);
    assert_eq!(found.cannot_tell, Some(CannotTell::UnknownKernelWaits));
    let causes = found.watch.unwrap().causes;
    let straggler = causes.iter().find(|cause| cause.kind == CauseKind::Straggler).unwrap();
    assert_eq!((100.0 * straggler.share).round(), 41.0);
}

/// What is found of 200 steps of 40 ms, of which 10 early ones are traced. Before every 50th, the hosts of the
/// `pausing` ranks stop for 2 s at line 19. `meet` follows each layer.
fn study_pauses(pausing: &[usize], meet: impl Fn(&mut PlayedJob)) -> TimesResult {
    let mut job = PlayedJob::new(4, 0);
    let mut stalls = vec![Vec::new(); 4];
    job.size = 8 << 20;
    for step in 0..200 {
        for rank in pausing.iter().filter(|_| step % 50 == 40) {
            stalls[*rank].push((job.idle(*rank, 2000 * MS), 19));
        }
        for _ in 0..4 {
            (0..4).for_each(|rank| job.compute(rank, "gemm", 132, 10 * MS));
            meet(&mut job);
        }
        job.collective(Op::AllReduce, &[0, 1, 2, 3], MS / 10);
    }
    for (timed, stalls) in job.ranks.iter_mut().zip(&stalls) {
        sample_the_host(timed, stalls, &mut Random::new(timed.header.pid));
        keep_the_trace(timed, 400 * MS..800 * MS);
    }
    findings(&job, true)
}

#[test]
fn spinning_for_a_rank_that_pauses_outside_the_trace_is_not_compute() {
    let found = study_pauses(&[2], |job| spin(job, &[0, 1, 2, 3]));
    assert_eq!(found.cannot_tell, Some(CannotTell::MayWaitOutsideTheTrace));
    let causes = found.watch.unwrap().causes;
    assert_eq!(causes[0].kind, CauseKind::Unknown(Unexplained::BesideAnIdleRank));
    assert_eq!(causes[0].lines[0].line.site.line, Some(19));
    assert_eq!(causes[1].kind, CauseKind::Compute);
    assert!((0.50..0.55).contains(&causes[0].share) && causes[1].share > 0.44, "{causes:?}");
}

#[test]
fn the_partner_of_a_rank_that_pauses_outside_the_trace_is_not_blamed() {
    let found = study_pauses(&[2], |job| [[0, 1], [2, 3]].iter().for_each(|pair| spin(job, pair)));
    assert_eq!(found.cannot_tell, Some(CannotTell::MayWaitOutsideTheTrace));
    assert!(found.stragglers.is_empty() && found.pauses.is_empty());
}

#[test]
fn a_pause_in_which_no_gpu_is_busy_leaves_no_doubt() {
    let waited_for_in_nccl = study_pauses(&[2], |_| {});
    assert_eq!((waited_for_in_nccl.cannot_tell, waited_for_in_nccl.pauses[0].rank.number), (None, 2));
    assert_eq!(study_pauses(&[0, 1, 2, 3], |job| spin(job, &[0, 1, 2, 3])).cannot_tell, None);
}
