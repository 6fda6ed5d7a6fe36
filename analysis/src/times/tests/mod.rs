mod causes;
pub(super) mod job;
mod recorded;
mod seeded;
mod servers;
mod shapes;
mod slow_kernel;
mod unknown_waits;

use rangeshim_protocol::Op;

use self::job::PlayedJob;
use self::recorded::RecordedJob;
use super::parts::{self, RankSteps};
use super::phases::Rhythm;
use super::spans::{Coverage, Stretch};
use super::{CannotTell, Overview, Parts, RankPauses, SlowCause, Timed, TimesResult};
use crate::job::RankId;

const MS: i64 = 1_000_000;

/// Plays two ranks whose clocks are an hour apart, for long enough that `steps` steps are covered.
fn pair(steps: usize, step: impl Fn(&mut PlayedJob, usize)) -> PlayedJob {
    let mut job = PlayedJob::new(2, 3_600_000 * MS as u64);
    for number in 0..steps + 2 {
        job.begin_step();
        step(&mut job, number);
    }
    job
}

fn findings(job: &PlayedJob, is_traced: bool) -> TimesResult {
    let recorded = RecordedJob::of(job);
    if is_traced { recorded } else { recorded.without_traces() }.study().1
}

/// Each straggler's number, its cause, and its cost in milliseconds.
fn named(found: &TimesResult) -> Vec<(u32, SlowCause, i64)> {
    found.stragglers.iter().map(|it| (it.rank.number, it.cause, it.cost_ns as i64 / MS)).collect()
}

/// The covered steps, which lack the first and the last, and what each rank did in them. Each kind of launch is a
/// series.
fn measured(job: &PlayedJob) -> (Stretch, Vec<RankSteps>) {
    let mut overview = Overview::default();
    let mut coverage = Coverage::default();
    for timed in &job.ranks {
        overview.add(timed);
        coverage.add(&overview, timed, (timed.rank.number == 0).then(|| Rhythm::listed(timed, &job.steps())));
    }
    overview.align();
    let steps = coverage.stretch(&overview, 3).unwrap();
    let measure = |timed: &Timed| {
        let of_kind = |kind| Vec::from_iter(timed.samples.iter().filter(|sample| sample.kind == kind));
        let by_kind = Vec::from_iter((0..timed.kinds.len() as u32).map(of_kind));
        let series = Vec::from_iter(by_kind.iter().map(Vec::as_slice));
        parts::measure(timed, timed.activity.as_ref(), &series, &overview, &steps, 0)
    };
    let ranks = job.ranks.iter().map(measure).collect();
    (steps, ranks)
}

/// Compute, exposed, waiting, hidden, copies and idle.
fn milliseconds(it: &Parts) -> [u64; 6] {
    [it.compute_ns, it.exposed_ns, it.exposed_wait_ns, it.hidden_ns, it.copies_ns, it.idle_ns]
        .map(|time| time / MS as u64)
}

#[test]
fn each_moment_counts_for_one_part_and_communication_for_its_series() {
    let job = pair(4, |job, _| {
        job.beside(Op::AllGather, &[0, 1], 13 * MS);
        for rank in 0..2 {
            job.compute(rank, "gemm", 1, 10 * MS);
            // Its first 3 ms lie under the all-gather.
            job.copy(rank, 5 * MS);
            job.idle(rank, 7 * MS);
        }
        job.compute(1, "gemm", 1, 20 * MS);
        job.collective(Op::AllReduce, &[0, 1], 4 * MS);
    });
    let (steps, ranks) = measured(&job);
    assert_eq!((steps.spans.len(), steps.typical.len(), steps.spans[0].step_ns()), (4, 3, 46 * MS as u64));
    assert_eq!([0, 1].map(|rank| milliseconds(&ranks[rank].typical)), [[10, 27, 20, 10, 2, 7], [30, 7, 0, 10, 2, 7]]);
    assert_eq!([0, 1].map(|at| milliseconds(&ranks[0].series[at].parts)), [[0, 3, 0, 10, 0, 0], [0, 24, 20, 0, 0, 0]]);
    let gemm = &ranks[1].kernels.detailed[0];
    assert_eq!([gemm.alone, gemm.beside].map(|runs| runs.unwrap().median_ns as i64), [20 * MS, 10 * MS]);
}

#[test]
fn ranks_that_send_to_each_other_wait_for_a_late_third_and_not_for_one_that_is_done_sooner() {
    let study = |late: i64, transfers: [i64; 3]| {
        let mut job = PlayedJob::new(3, 3_600_000 * MS as u64);
        for _ in 0..8 {
            job.begin_step();
            (0..3).for_each(|rank| job.compute(rank, "gemm", 1, 40 * MS));
            job.idle(1, late);
            job.send_to_all(&transfers);
            job.collective(Op::AllReduce, &[0, 1, 2], MS);
        }
        (named(&findings(&job, true)), milliseconds(&measured(&job).1[0].typical)[2])
    };
    assert_eq!(study(60 * MS, [MS; 3]), (vec![(1, SlowCause::Host, 60)], 60));
    assert_eq!(study(0, [60 * MS, MS, 60 * MS]), (vec![], 0));
}

#[test]
fn a_slow_step_is_a_pause_and_is_left_out_of_the_parts() {
    let job = pair(5, |job, number| {
        job.idle(1, if number == 2 { 500 * MS } else { 0 });
        (0..2).for_each(|rank| job.compute(rank, "gemm", 1, 10 * MS));
        job.collective(Op::AllReduce, &[0, 1], MS);
    });
    let found = findings(&job, true);
    assert_eq!(
        (named(&found), found.pauses),
        (vec![], vec![RankPauses { rank: RankId { world: 0, number: 1 }, times: 1, longest_ns: 500 * MS as u64 }])
    );
    assert_eq!(milliseconds(&measured(&job).1[1].typical), [10, 1, 0, 0, 0, 0]);
}

#[test]
fn a_host_that_is_behind_but_no_slower_is_no_straggler() {
    let with_busy_host = |busy: i64| {
        pair(5, move |job, _| {
            let start = job.now[0];
            job.activity(0).host_busy.push(start..start + busy);
            job.idle(1, 30 * MS);
            job.collective(Op::AllReduce, &[0, 1], MS);
        })
    };
    assert_eq!(named(&findings(&with_busy_host(30 * MS), true)), []);
    assert_eq!(named(&findings(&with_busy_host(10 * MS), true)), [(1, SlowCause::Host, 20)]);
}

#[test]
fn a_kernel_that_is_slow_on_one_rank_is_found_among_the_shortest_of_another() {
    let job = pair(5, |job, _| {
        for rank in 0..2 {
            (0..200).for_each(|blocks| job.compute(rank, "gemm", blocks, MS));
            job.compute(rank, "copy", 1, if rank == 1 { 100 * MS } else { 1000 });
        }
        job.collective(Op::AllReduce, &[0, 1], MS);
    });
    assert_eq!(named(&findings(&job, true)), [(1, SlowCause::SlowKernels, 99)]);
}

#[test]
fn turns_on_a_shared_gpu_make_no_straggler() {
    let job = pair(5, |job, _| {
        job.idle(1, 2 * MS);
        job.collective(Op::AllReduce, &[0, 1], MS);
    });
    let stragglers_on = |gpus: [u128; 2]| {
        let mut recorded = RecordedJob::of(&job);
        recorded.journals.iter_mut().zip(gpus).for_each(|(journal, gpu)| journal.gpu = Some(gpu));
        recorded.study().1.stragglers.len()
    };
    assert_eq!([[1, 2], [1, 1]].map(stragglers_on), [1, 0]);
}

#[test]
fn a_receive_that_is_posted_ahead_does_not_hide_its_ranks_own_time() {
    let pipeline = |idle: [i64; 2]| {
        pair(6, move |job, _| {
            let posted = job.now[0];
            for (rank, time) in idle.into_iter().enumerate() {
                job.idle(rank, time);
                job.compute(rank, "gemm", 1, 20 * MS);
                if rank == 0 { job.send(0, 1, MS, false) } else { job.send_to_posted(1, 0, MS, posted) }
            }
            job.collective(Op::AllReduce, &[0, 1], MS);
        })
    };
    assert_eq!(named(&findings(&pipeline([60 * MS, 20 * MS]), true)), [(0, SlowCause::Host, 40)]);
    assert_eq!(named(&findings(&pipeline([60 * MS, 20 * MS]), false)), [(0, SlowCause::Unknown, 40)]);
    assert_eq!([true, false].map(|is_traced| named(&findings(&pipeline([20 * MS; 2]), is_traced))), [[], []]);
}

#[test]
fn a_stragglers_cause_is_told_against_its_own_stage() {
    let pipeline = |slower: i64, later: i64| {
        let mut job = PlayedJob::new(4, 0);
        for _ in 0..8 {
            job.begin_step();
            for rank in 0..2 {
                job.idle(rank, 50 * MS);
                (0..2).for_each(|_| job.compute(rank, "gemm", 1, 10 * MS + if rank == 1 { slower } else { 0 }));
                job.send(rank, rank + 2, MS, false);
                (0..6).for_each(|_| job.compute(rank + 2, "gemm", 1, 10 * MS));
            }
            job.idle(3, later);
            job.collective(Op::AllReduce, &[0, 1, 2, 3], MS);
        }
        named(&findings(&job, true))
    };
    assert_eq!(
        [pipeline(20 * MS, 0), pipeline(0, 50 * MS)],
        [[(1, SlowCause::SlowKernels, 50)], [(3, SlowCause::Host, 40)]]
    );
}

#[test]
fn a_rank_that_stalls_in_every_second_or_third_step_has_pauses() {
    for (every, steps) in [(2, 5), (2, 6), (3, 6), (3, 120)] {
        let job = pair(steps, |job, number| {
            job.idle(1, if number % every == 1 { 150 * MS } else { 0 });
            (0..2).for_each(|rank| job.compute(rank, "gemm", 1, 20 * MS));
            job.collective(Op::AllReduce, &[0, 1], MS);
        });
        let pauses = Vec::from_iter(findings(&job, true).pauses.iter().map(|it| (it.rank.number, it.longest_ns)));
        assert_eq!(pauses, [(1, 150 * MS as u64)], "every {every} of {steps}");
    }
}

#[test]
fn a_kernel_on_a_side_stream_does_not_make_a_receive_one_that_was_posted_ahead() {
    let job = pair(6, |job, _| {
        let began = job.now[1];
        job.idle(1, 40 * MS);
        job.compute(1, "prefetch", 1, 1000);
        job.now[1] = began;
        for rank in 0..2 {
            job.compute(rank, "gemm", 1, 60 * MS);
            job.send(rank, 1 - rank, MS, false);
        }
        job.collective(Op::AllReduce, &[0, 1], MS);
    });
    assert_eq!(named(&findings(&job, true)), []);
}

/// Plays four ranks whose hosts take as many milliseconds as `hosts` says, with one row for each covered step.
fn four_hosts(hosts: &[[i64; 4]]) -> PlayedJob {
    let mut job = PlayedJob::new(4, 0);
    for step in hosts[..1].iter().chain(hosts).chain(&hosts[..1]) {
        job.begin_step();
        (0..4).for_each(|rank| _ = job.idle(rank, step[rank] * MS));
        job.collective(Op::AllReduce, &[0, 1, 2, 3], MS);
    }
    job
}

#[test]
fn a_straggler_is_named_on_few_steps_although_it_is_slower_still_in_one() {
    let hosts = [[150, 170, 460, 130], [180, 140, 850, 150], [130, 160, 440, 190], [160, 150, 450, 120]];
    for steps in [3, 4] {
        let found = findings(&four_hosts(&hosts[..steps]), true);
        let ranks = Vec::from_iter(named(&found).into_iter().map(|(rank, cause, _)| (rank, cause)));
        assert_eq!(ranks, [(2, SlowCause::Host)], "{steps} steps");
    }
}

#[test]
fn a_rank_that_is_last_in_three_steps_by_as_much_as_others_differ_is_not_named() {
    let found = findings(&four_hosts(&[[100, 200, 290, 150], [210, 100, 600, 150], [150, 220, 300, 100]]), true);
    assert_eq!((named(&found), found.cannot_tell), (vec![], Some(CannotTell::StepsDifferTooMuch)));
}

#[test]
fn turns_that_add_up_over_a_step_on_a_shared_gpu_make_no_late_rank() {
    // Rank 1 comes to the last collective 8 ms late, which is less than the time slices of twenty launches can cause.
    let job = pair(6, |job, _| {
        (0..19).for_each(|_| job.collective(Op::AllReduce, &[0, 1], 10 * MS));
        job.idle(1, 8 * MS);
        job.collective(Op::ReduceScatter, &[0, 1], MS);
    });
    let late_ranks_on = |gpus: [u128; 2]| {
        let mut recorded = RecordedJob::of(&job);
        recorded.journals.iter_mut().zip(gpus).for_each(|(journal, gpu)| journal.gpu = Some(gpu));
        let timings = recorded.study().1.timings;
        Vec::from_iter(timings.iter().flat_map(|timing| &timing.late_ranks).map(|late| late.rank.number))
    };
    assert_eq!([[1, 2], [1, 1]].map(late_ranks_on), [vec![1], vec![]]);
}
