//! Random jobs in which one kernel is slower on one rank. That rank and that kernel must be named, however long the
//! kernel is, and wherever it lies in the step.

use rangeshim_made_up::Random;
use rangeshim_protocol::Op;

use super::causes::keep_the_trace;
use super::job::PlayedJob;
use super::{MS, findings};
use crate::times::{CannotTell, CauseKind, SlowCause, TimesResult, Unexplained};

const JOBS: u32 = 100;
const STEPS: usize = 14;
const RANKS: [usize; 4] = [0, 1, 2, 3];

struct SlowedJob {
    random: Random,
    job: PlayedJob,
    culprit: usize,
    kernel: &'static str,
    extra_ns: i64,
}

impl SlowedJob {
    /// A job in which `kernel` takes one of `extras_ms` longer on one rank.
    fn new(seed: u32, kernel: &'static str, extras_ms: &[i64]) -> SlowedJob {
        let mut random = Random::new(seed);
        let (culprit, extra_ns) = (random.below(RANKS.len()), extras_ms[random.below(extras_ms.len())] * MS);
        SlowedJob { random, job: PlayedJob::new(RANKS.len(), 0), culprit, kernel, extra_ns }
    }

    fn compute(&mut self, rank: usize, kernel: &'static str, usual_ns: i64) {
        let extra_ns = if (rank, kernel) == (self.culprit, self.kernel) { self.extra_ns } else { 0 };
        self.job.compute(rank, kernel, 132, self.random.about(usual_ns, 2) + extra_ns);
    }

    /// Two groups reduce their gradients, and end at different times. So the optimizer's kernel begins just before the
    /// end of the step on some ranks, and just after it on others.
    fn step_of_two_groups(&mut self) {
        RANKS.iter().for_each(|rank| self.compute(*rank, "gemm", 20 * MS));
        self.job.size = 8 << 20;
        for group in [[0, 2], [1, 3]] {
            self.job.collective(Op::ReduceScatter, &group, self.random.about(4 * MS, 50));
        }
        RANKS.iter().for_each(|rank| self.compute(*rank, "adam", MS / 100));
        self.job.size = 4;
        self.job.collective(Op::AllReduce, &RANKS, MS / 10);
    }

    /// Six micro-batches go forwards through four stages and then backwards, with no collective.
    fn step_of_a_pipeline(&mut self) {
        self.job.size = 1 << 20;
        for (kernel, stages) in [("forward", [0, 1, 2, 3]), ("backward", [3, 2, 1, 0])] {
            for (at, stage) in (0..6).flat_map(|_| stages.into_iter().enumerate()) {
                self.compute(stage, kernel, 2 * MS);
                stages.get(at + 1).into_iter().for_each(|next| self.job.send(stage, *next, MS / 5, true));
            }
        }
        RANKS.iter().for_each(|rank| self.compute(*rank, "adam", MS / 100));
    }

    /// The same, and the stages add up their gradients' norms.
    fn step_of_a_pipeline_that_clips(&mut self) {
        self.step_of_a_pipeline();
        self.job.size = 4;
        self.job.collective(Op::AllReduce, &RANKS, MS / 10);
    }

    /// Plays the job, and keeps the trace of about `traced` steps.
    fn study(&mut self, step: fn(&mut SlowedJob), traced: usize) -> TimesResult {
        let mut starts = Vec::new();
        for _ in 0..STEPS {
            starts.push(self.job.now[0]);
            step(self);
        }
        self.job.ranks.iter_mut().for_each(|timed| keep_the_trace(timed, starts[3]..starts[4 + traced] + MS));
        findings(&self.job, true)
    }
}

#[track_caller]
fn assert_all_are_diagnosed(step: fn(&mut SlowedJob), traced: usize, kernel: &'static str, extras_ms: &[i64]) {
    for seed in 0..JOBS {
        let mut slowed = SlowedJob::new(seed, kernel, extras_ms);
        let found = slowed.study(step, traced);
        let named =
            found.stragglers.iter().map(|it| (it.rank.number, it.cause, it.kernel.as_ref().map(|it| it.short())));
        assert_eq!(
            (Vec::from_iter(named), found.cannot_tell),
            (vec![(slowed.culprit as u32, SlowCause::SlowKernels, Some(kernel))], None),
            "seed {seed}, {traced} traced steps, {} ms slower",
            slowed.extra_ns / MS
        );
    }
}

#[test]
fn a_slow_kernel_at_the_edge_of_the_traced_steps_is_named() {
    for traced in 1..=3 {
        assert_all_are_diagnosed(SlowedJob::step_of_two_groups, traced, "adam", &[20, 60]);
    }
}

#[test]
fn a_slow_kernel_that_fills_most_of_the_step_is_not_taken_to_wait_for_its_peers_next_launch() {
    assert_all_are_diagnosed(SlowedJob::step_of_two_groups, 5, "adam", &[150, 300, 600]);
    assert_all_are_diagnosed(SlowedJob::step_of_a_pipeline, 5, "adam", &[150, 300, 600]);
}

#[test]
fn a_slow_stage_is_not_taken_to_wait_for_the_stage_that_it_feeds() {
    for kernel in ["forward", "backward"] {
        assert_all_are_diagnosed(SlowedJob::step_of_a_pipeline_that_clips, 3, kernel, &[6, 12, 24, 40]);
    }
}

#[test]
fn waiting_for_a_slow_stage_is_not_called_a_bubble_if_the_steps_are_too_few_to_compare_the_ranks() {
    let reasons_in = |steps: usize, extra_ms: i64| {
        let mut slowed = SlowedJob::new(0, "adam", &[extra_ms]);
        for _ in 0..steps + 2 {
            slowed.job.begin_step();
            slowed.step_of_a_pipeline();
        }
        let found = findings(&slowed.job, true);
        let reason = found.watch.unwrap().causes.into_iter().find_map(|cause| match cause.kind {
            CauseKind::Unknown(reason) => Some(reason),
            _ => None,
        });
        (found.cannot_tell, reason)
    };
    assert_eq!(reasons_in(2, 300), (Some(CannotTell::TooFewSteps), Some(Unexplained::WaitsInFewSteps)));
    assert_eq!(reasons_in(STEPS, 0), (None, Some(Unexplained::WaitsForStages)));
}
