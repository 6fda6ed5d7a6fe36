//! Random jobs over data, tensor, pipeline and expert groups, with one planted fault or none.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rangeshim_protocol::Op;

use super::job::{Act, Job};
use crate::analysis::hangs::member::Life;
use crate::analysis::hangs::{Kind, diagnose};

const STEPS: usize = 6;
/// Sizes of at least this many bytes are drawn anew in each step.
const DRAWN: u64 = 1 << 23;

struct Random(TestRng);

impl Random {
    fn new(seed: u32) -> Random {
        Random(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(8)))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }
}

fn training(random: &mut Random) -> Job {
    let (tensor, data, stages) = ([1, 2, 4][random.below(3)], 2 + random.below(2), 1 + random.below(3));
    let (has_experts, layers, micro_batches) = (random.below(2) == 0, 1 + random.below(2), 1 + random.below(2));
    let mut job = Job::new(tensor * data * stages);
    let mut cut = |stride: usize, size: usize| -> Vec<usize> {
        let firsts = (0..job.programs.len()).filter(|rank| (rank / stride).is_multiple_of(size) && size > 1);
        let groups: Vec<Vec<_>> = firsts.map(|first| (0..size).map(|at| first + at * stride).collect()).collect();
        let places = job.groups.len()..job.groups.len() + groups.len();
        job.groups.extend(groups);
        places.collect()
    };
    let [tensors, shards, experts, pipelines] =
        [(1, tensor), (tensor, data), (tensor, if has_experts { data } else { 1 }), (tensor * data, stages)]
            .map(|it| cut(it.0, it.1));
    for (step, micro_batch) in (0..STEPS).flat_map(|step| (0..micro_batches).map(move |it| (step, it))) {
        let length = DRAWN + random.below(1000) as u64;
        for (stage, is_forward) in (0..stages).map(|it| (it, true)).chain((0..stages).rev().map(|it| (it, false))) {
            let here = |job: &Job, groups: &[usize]| -> Vec<usize> {
                groups.iter().copied().filter(|group| job.groups[*group][0] / (tensor * data) == stage).collect()
            };
            for _ in 0..layers {
                here(&job, &shards).into_iter().for_each(|group| job.collective(step, Op::AllGather, group, 800));
                here(&job, &tensors).into_iter().for_each(|group| job.collective(step, Op::AllReduce, group, length));
                for group in here(&job, &experts) {
                    job.exchange(step, group, |from, to| length + (7 * from + to) as u64);
                }
                for group in here(&job, &shards).into_iter().filter(|_| !is_forward) {
                    job.collective(step, Op::ReduceScatter, group, 1600);
                }
            }
            let next = if is_forward { stage + 1 } else { stage.wrapping_sub(1) };
            for &group in pipelines.iter().filter(|_| next < stages) {
                job.transfer(step, group, (job.groups[group][stage], job.groups[group][next]), length);
            }
        }
        if micro_batch + 1 == micro_batches {
            job.collective(step, Op::AllReduce, 0, 4);
        }
    }
    job
}

#[test]
fn each_of_a_thousand_planted_faults_gets_exactly_its_culprit() {
    let (mut planted, mut wrong) = ([0; 6], Vec::new());
    for seed in 0.. {
        if planted.iter().sum::<usize>() == 1000 {
            break;
        }
        let mut random = Random::new(seed);
        let mut job = training(&mut random);
        let (culprit, fault) = (random.below(job.programs.len()), random.below(planted.len()));
        let (mut stops, program) = (vec![usize::MAX; job.programs.len()], &mut job.programs[culprit]);
        let per_step = program.len() / STEPS;
        let at = 3 * per_step + random.below(per_step);
        let (step, first) = (program[at].0, program[at].1[0]);
        match fault {
            0 | 1 => stops[culprit] = at,
            2 => program.insert(at, (step, vec![Act { op: Op::AllReduce, size: 12, peer: None, ..first }])),
            3 => _ = program.remove(at),
            4 => (program[at].1, program[at + 1].1) = (program[at + 1].1.clone(), program[at].1.clone()),
            // Nothing tells which of two ranks has drawn the right length.
            _ if first.size >= DRAWN && (first.peer.is_some() || job.groups[first.group].len() == 2) => continue,
            _ => program[at].1[0].size += 8,
        }
        let (mut members, hangs) = job.run(&stops);
        if !hangs {
            continue;
        }
        if fault == 1 {
            members[culprit].life = Life::Killed;
            members[culprit].journal.pulse.as_mut().unwrap().pause = None;
        }
        planted[fault] += 1;
        let verdicts = diagnose(&members, 0);
        if verdicts.is_empty() || !verdicts.iter().all(|it| it.culprits == [culprit as u32] && it.holds_a_live_rank) {
            wrong.push((seed, fault, culprit, verdicts.into_iter().map(|it| it.text).collect::<Vec<_>>()));
        }
    }
    assert!(wrong.is_empty(), "{} are wrong, such as {:#?}", wrong.len(), &wrong[..wrong.len().min(6)]);
    assert!(planted.iter().all(|count| *count >= 50), "{planted:?}");
}

#[test]
fn none_of_a_thousand_healthy_jobs_gets_a_verdict_that_would_end_it() {
    for seed in 0..1000 {
        let mut random = Random::new(seed);
        let job = training(&mut random);
        let stops: Vec<_> = job.programs.iter().map(|program| random.below(program.len() + 1)).collect();
        let (mut members, _) = job.run(&stops);
        assert!(diagnose(&members, 0).iter().all(|verdict| verdict.kind == Kind::Missing), "seed {seed}");
        // Those that wait for nobody are about to make their next call.
        for member in members.iter_mut().filter(|member| member.is_idle()) {
            member.journal.pulse.as_mut().unwrap().pause = None;
        }
        assert!(diagnose(&members, 0).is_empty(), "seed {seed}");
    }
}
