//! Random training jobs over data, tensor, pipeline and expert groups.

use rangeshim_protocol::Op;
use rangeshim_protocol::journal::Identity;

use crate::programs::MadeUpJob;
use crate::random::Random;

pub(crate) const STEPS: usize = 6;
/// Sizes of at least this many bytes are drawn anew in each step.
pub(crate) const LEAST_DRAWN_SIZE: u64 = 1 << 23;

/// How many ranks a job has along each dimension. Neighbours are in one tensor group, and each stage's ranks lie
/// together.
#[derive(Clone, Copy)]
pub struct Shape {
    pub tensor: usize,
    pub data: usize,
    pub stages: usize,
}

/// Which ranks of a job one launcher has numbered together, from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numbering {
    OneWorld,
    /// As in fault-tolerant training, where each replica is a job of its own.
    EachReplica,
    /// As for a trainer and a server, which do different work and send to each other.
    EachStage,
}

impl Numbering {
    pub const ALL: [Numbering; 3] = [Numbering::OneWorld, Numbering::EachReplica, Numbering::EachStage];

    /// What the launcher tells the rank at `place` in a job of this `shape`.
    pub fn identity(self, shape: Shape, place: usize) -> Identity {
        let stage_size = shape.tensor * shape.data;
        let (number, world_size) = match self {
            Numbering::OneWorld => (place, stage_size * shape.stages),
            Numbering::EachReplica => {
                (place / stage_size * shape.tensor + place % shape.tensor, shape.tensor * shape.stages)
            }
            Numbering::EachStage => (place % stage_size, stage_size),
        };
        Identity { rank: number as u32, world_size: Some(world_size as u32), ..Identity::default() }
    }
}

pub fn training(random: &mut Random, numbering: Numbering) -> MadeUpJob {
    let shape = Shape { tensor: [1, 2, 4][random.below(3)], data: 2 + random.below(2), stages: 1 + random.below(3) };
    let Shape { tensor, data, stages } = shape;
    let has_experts = random.below(2) == 0;
    let layers = 1 + random.below(2);
    let micro_batches = 1 + random.below(2);

    let mut job = MadeUpJob::new(tensor * data * stages);
    job.identities = (0..job.programs.len()).map(|place| numbering.identity(shape, place)).collect();
    let tensors = cut(&mut job, 1, tensor);
    let shards = cut(&mut job, tensor, data);
    let experts = cut(&mut job, tensor, if has_experts { data } else { 1 });
    let pipelines = cut(&mut job, tensor * data, stages);
    for (step, micro_batch) in (0..STEPS).flat_map(|step| (0..micro_batches).map(move |it| (step, it))) {
        let length = LEAST_DRAWN_SIZE + random.below(1000) as u64;
        for (stage, is_forward) in (0..stages).map(|it| (it, true)).chain((0..stages).rev().map(|it| (it, false))) {
            let [shards, tensors, experts] = [&shards, &tensors, &experts].map(|groups| {
                Vec::from_iter(groups.iter().copied().filter(|group| job.groups[*group][0] / (tensor * data) == stage))
            });
            for _ in 0..layers {
                shards.iter().for_each(|group| job.collective(step, Op::AllGather, *group, 800));
                tensors.iter().for_each(|group| job.collective(step, Op::AllReduce, *group, length));
                experts.iter().for_each(|group| job.exchange(step, *group, |from, to| length + (7 * from + to) as u64));
                if !is_forward {
                    shards.iter().for_each(|group| job.collective(step, Op::ReduceScatter, *group, 1600));
                }
            }
            let next = if is_forward { stage + 1 } else { stage.wrapping_sub(1) };
            if next < stages {
                for &group in &pipelines {
                    job.transfer(step, group, job.groups[group][stage], job.groups[group][next], length);
                }
            }
        }
        if micro_batch + 1 == micro_batches {
            job.collective(step, Op::AllReduce, 0, 4);
        }
    }
    job
}

/// Cuts all ranks into groups of `size` that are `stride` apart, and returns those groups' places.
fn cut(job: &mut MadeUpJob, stride: usize, size: usize) -> Vec<usize> {
    if size == 1 {
        return Vec::new();
    }
    let first_place = job.groups.len();
    for first in (0..job.programs.len()).filter(|rank| (rank / stride).is_multiple_of(size)) {
        job.groups.push((0..size).map(|at| first + at * stride).collect());
    }
    job.cuts.push((stride, size));
    (first_place..job.groups.len()).collect()
}
