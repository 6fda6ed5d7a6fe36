//! Random jobs over data, tensor, pipeline and expert groups, with one planted straggler or none.

use rangeshim_made_up::{Numbering, Random, Shape};
use rangeshim_protocol::Op;

use super::job::PlayedJob;
use super::recorded::RecordedJob;
use super::{MS, findings};
use crate::times::SlowCause;

const JOBS: u32 = 500;
/// As many as `explain` covers by default, and one at each end.
const STEPS: usize = 7;

struct Training {
    random: Random,
    job: PlayedJob,
    /// The sizes of its groups. Neighbours are in one tensor group.
    tensor: usize,
    data: usize,
    stages: usize,
    micro_batches: usize,
    has_experts: bool,
    /// By how many percent sequences differ in length.
    lengths: usize,
    /// A rank, why it is slow, and by how much in each pass through its stage.
    planted: Option<(usize, SlowCause, i64)>,
}

impl Training {
    fn new(seed: u32) -> Training {
        let mut random = Random::new(seed);
        let (tensor, stages) = ([1, 2, 4][random.below(3)], 1 + random.below(4));
        let data = if tensor * stages == 1 { 2 } else { 1 } + random.below(2);
        let job = PlayedJob::new(tensor * data * stages, random.below(3) as u64 * 70 * MS as u64);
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
                let [host, slower, more] = [SlowCause::Host, SlowCause::SlowKernels, SlowCause::MoreWork].map(extra);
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

    /// The place and the cause of each rank that is named as a straggler.
    fn stragglers(&self, numbering: Numbering, is_traced: bool) -> Vec<(usize, SlowCause)> {
        let shape = Shape { tensor: self.tensor, data: self.data, stages: self.stages };
        let mut recorded = RecordedJob::of(&self.job);
        for (place, journal) in recorded.journals.iter_mut().enumerate() {
            journal.identity = numbering.identity(shape, place);
        }
        let (job, found) = if is_traced { recorded } else { recorded.without_traces() }.study();
        let place_of = |id| job.rank(id).unwrap().journal.origin.pid as usize;
        found.stragglers.iter().map(|straggler| (place_of(straggler.rank), straggler.cause)).collect()
    }
}

fn the_planted_straggler_is_the_only_one_named_with_its_cause(numbering: Numbering) {
    let mut misses = [Vec::new(), Vec::new()];
    for seed in 0..JOBS {
        let mut training = Training::new(seed);
        let rank = training.random.below(training.job.now.len());
        let cause = [SlowCause::Host, SlowCause::SlowKernels, SlowCause::MoreWork][seed as usize % 3];
        // The rank takes 1.6 to 3 times as long over its stage.
        training.planted = Some((rank, cause, (6 + training.random.below(15)) as i64 * MS));
        training.run();
        for (misses, (is_traced, cause)) in misses.iter_mut().zip([(true, cause), (false, SlowCause::Unknown)]) {
            let named = training.stragglers(numbering, is_traced);
            assert!(named.iter().all(|it| it.0 == rank), "seed {seed} names {named:?}, and not only rank {rank}");
            misses.extend((named != [(rank, cause)]).then_some((seed, named)));
        }
    }
    println!("missed with a trace, and without: {misses:?}");
    assert!(misses.iter().all(|misses| 100 * misses.len() <= JOBS as usize));
}

#[test]
fn planted_stragglers_are_named_in_one_world() {
    the_planted_straggler_is_the_only_one_named_with_its_cause(Numbering::OneWorld);
}

#[test]
fn planted_stragglers_are_named_where_each_replica_is_numbered_from_0() {
    the_planted_straggler_is_the_only_one_named_with_its_cause(Numbering::EachReplica);
}

#[test]
fn planted_stragglers_are_named_where_each_stage_is_numbered_from_0() {
    the_planted_straggler_is_the_only_one_named_with_its_cause(Numbering::EachStage);
}

#[test]
fn nobody_is_named_in_a_job_without_one() {
    let mut mistaken = Numbering::ALL.map(|_| Vec::new());
    for seed in JOBS..2 * JOBS {
        let mut training = Training::new(seed);
        training.run();
        for (mistaken, numbering) in mistaken.iter_mut().zip(Numbering::ALL) {
            if [true, false].iter().any(|is_traced| !training.stragglers(numbering, *is_traced).is_empty()) {
                mistaken.push(seed);
            }
        }
    }
    println!("named one, with each numbering: {mistaken:?}");
    assert!(mistaken.iter().all(|seeds| 100 * seeds.len() <= JOBS as usize));
}

#[test]
fn batches_of_drawn_lengths_are_seldom_taken_for_pauses() {
    let has_a_pause = |seed: &u32| {
        let (mut random, mut job) = (Training::new(*seed).random, PlayedJob::new(2, 0));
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

#[test]
fn hosts_with_hiccups_seldom_make_a_straggler_in_few_steps() {
    let has_a_straggler = |seed: &u32| {
        let mut random = Random::new(*seed);
        let (ranks, steps) = (Vec::from_iter(0..4 + random.below(2)), 3 + random.below(2));
        let mut job = PlayedJob::new(ranks.len(), 0);
        for _ in 0..steps + 2 {
            job.begin_step();
            for &rank in &ranks {
                let hiccup = if random.below(4) == 0 { random.about(200 * MS, 90) } else { 0 };
                job.idle(rank, random.about(150 * MS, 25) + hiccup);
            }
            job.collective(Op::AllReduce, &ranks, MS);
        }
        !findings(&job, true).stragglers.is_empty()
    };
    let named = (0..4 * JOBS).filter(has_a_straggler).count();
    println!("named one in {named}");
    assert!(100 * named <= 4 * JOBS as usize);
}
