//! Random jobs over data, tensor, pipeline and expert groups, with one planted straggler or none.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rangeshim_protocol::Op;

use super::job::Job;
use super::{MS, findings};
use crate::analysis::times::stragglers::Cause;

const JOBS: u32 = 500;
/// As many as `explain` covers by default, and one at each end.
const STEPS: usize = 7;

struct Random(TestRng);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    /// `time`, give or take up to so many percent.
    fn about(&mut self, time: i64, percent: usize) -> i64 {
        time * (1000 - 10 * percent + self.below(20 * percent + 1)) as i64 / 1000
    }
}

struct Training {
    random: Random,
    job: Job,
    /// The sizes of its groups. Neighbours are in one tensor group.
    tensor: usize,
    data: usize,
    stages: usize,
    micro_batches: usize,
    has_experts: bool,
    /// By how many percent sequences differ in length.
    lengths: usize,
    /// A rank, why it is slow, and by how much in each pass through its stage.
    planted: Option<(usize, Cause, i64)>,
}

impl Training {
    fn new(seed: u32) -> Training {
        let mut random = Random(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(8)));
        let (tensor, stages) = ([1, 2, 4][random.below(3)], 1 + random.below(4));
        let data = if tensor * stages == 1 { 2 } else { 1 } + random.below(2);
        let job = Job::new(tensor * data * stages, random.below(3) as u64 * 70 * MS as u64);
        let (micro_batches, has_experts, lengths) =
            (1 + random.below(4), random.below(2) == 0, [0, 10, 25][random.below(3)]);
        Training { random, job, tensor, data, stages, micro_batches, has_experts, lengths, planted: None }
    }

    fn rank(&self, stage: usize, replica: usize, shard: usize) -> usize {
        (stage * self.data + replica) * self.tensor + shard
    }

    fn replicas(&self, stage: usize, shard: usize) -> Vec<usize> {
        (0..self.data).map(|replica| self.rank(stage, replica, shard)).collect()
    }

    /// One micro-batch goes through one stage, forwards or backwards. Each replica's `lengths` is its time for that.
    fn pass(&mut self, stage: usize, lengths: &[i64]) {
        for (replica, length) in lengths.iter().enumerate() {
            let shards: Vec<_> = (0..self.tensor).map(|shard| self.rank(stage, replica, shard)).collect();
            for &rank in &shards {
                let extra = |cause| self.planted.filter(|it| (it.0, it.1) == (rank, cause)).map_or(0, |it| it.2);
                let [host, slower, more] = [Cause::Host, Cause::SlowKernels, Cause::MoreWork].map(extra);
                self.job.idle(rank, self.random.about(MS / 4, 50) + host);
                self.job.compute(rank, "attention", *length as u64, self.random.about(*length, 2));
                self.job.compute(rank, "gemm", 132, self.random.about(2 * MS, 2) + slower);
                (0..more / MS * 2).for_each(|_| self.job.compute(rank, "norm", 8, MS / 2));
            }
            self.job.collective(Op::AllReduce, &shards, self.random.about(MS / 2, 10));
        }
        for shard in (0..self.tensor).filter(|_| self.has_experts) {
            let experts = self.replicas(stage, shard);
            self.job.collective(Op::AllToAllV, &experts, self.random.about(MS / 2, 10));
            for &rank in &experts {
                let load = self.random.about(2 * MS, 30);
                self.job.compute(rank, "expert", load as u64, load);
            }
            self.job.collective(Op::AllToAllV, &experts, self.random.about(MS / 2, 10));
        }
    }

    fn run(&mut self) {
        let (is_buffered, pause) = (self.random.below(2) == 0, self.random.below(4 * STEPS));
        let all = Vec::from_iter(0..self.job.now.len());
        for step in 0..STEPS {
            self.job.begin_step();
            if step == pause {
                self.job.idle(self.random.below(all.len()), 900 * MS);
            }
            let batches: Vec<Vec<_>> = (0..self.micro_batches)
                .map(|_| (0..self.data).map(|_| self.random.about(6 * MS, self.lengths)).collect())
                .collect();
            for order in [Vec::from_iter(0..self.stages), (0..self.stages).rev().collect()] {
                for (lengths, (at, &stage)) in
                    batches.iter().flat_map(|it| order.iter().enumerate().map(move |stage| (it, stage)))
                {
                    self.pass(stage, lengths);
                    for (next, place) in order
                        .get(at + 1)
                        .into_iter()
                        .flat_map(|next| (0..self.tensor * self.data).map(move |it| (next, it)))
                    {
                        self.job.send(self.rank(stage, 0, place), self.rank(*next, 0, place), MS / 5, is_buffered);
                    }
                }
            }
            for (stage, shard) in
                (0..self.stages * self.tensor).map(|at| (at / self.tensor, at % self.tensor)).filter(|_| self.data > 1)
            {
                let replicas = self.replicas(stage, shard);
                self.job.beside(Op::ReduceScatter, &replicas, self.random.about(4 * MS, 10));
                replicas.iter().for_each(|rank| self.job.compute(*rank, "adam", 64, 3 * MS));
                self.job.join(&replicas);
            }
            self.job.collective(Op::AllReduce, &all, MS / 50);
        }
    }
}

#[test]
fn the_planted_straggler_is_the_only_one_named_with_its_cause() {
    let mut misses = [Vec::new(), Vec::new()];
    for seed in 0..JOBS {
        let mut training = Training::new(seed);
        let (rank, cause) = (
            training.random.below(training.job.now.len()),
            [Cause::Host, Cause::SlowKernels, Cause::MoreWork][seed as usize % 3],
        );
        // The rank takes 1.6 to 3 times as long over its stage.
        training.planted = Some((rank, cause, (6 + training.random.below(15)) as i64 * MS));
        training.run();
        for (misses, (is_traced, cause)) in misses.iter_mut().zip([(true, cause), (false, Cause::Unknown)]) {
            let named = Vec::from_iter(
                findings(&training.job, is_traced).stragglers.iter().map(|it| (it.rank as usize, it.cause)),
            );
            assert!(named.iter().all(|it| it.0 == rank), "seed {seed} names {named:?}, and not only rank {rank}");
            misses.extend((named != [(rank, cause)]).then_some((seed, named)));
        }
    }
    println!("missed with a trace, and without: {misses:?}");
    assert!(misses.iter().all(|misses| 100 * misses.len() <= JOBS as usize));
}

#[test]
fn nobody_is_named_in_a_job_without_one() {
    let names_one = |seed: &u32| {
        let mut training = Training::new(*seed);
        training.run();
        [true, false].iter().any(|is_traced| !findings(&training.job, *is_traced).stragglers.is_empty())
    };
    let mistaken: Vec<_> = (JOBS..2 * JOBS).filter(names_one).collect();
    println!("named one: {mistaken:?}");
    assert!(100 * mistaken.len() <= JOBS as usize);
}

#[test]
fn batches_of_drawn_lengths_are_seldom_taken_for_pauses() {
    let has_a_pause = |seed: &u32| {
        let (mut random, mut job) = (Training::new(*seed).random, Job::new(2, 0));
        for _ in 0..=STEPS {
            job.begin_step();
            (0..2).for_each(|rank| job.compute(rank, "gemm", 1, random.about(60 * MS, 66)));
            job.collective(Op::AllReduce, &[0, 1], MS);
        }
        !findings(&job, true).pauses.is_empty()
    };
    let named = (0..JOBS).filter(has_a_pause).count();
    assert!(named <= JOBS as usize / 50, "{named}");
}
