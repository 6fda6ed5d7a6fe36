//! Random jobs over data, tensor, pipeline and expert groups, with one planted fault or none.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rangeshim_protocol::Op;

use super::job::{Act, Job};
use super::processes;
use crate::analysis::hangs::member::Life;
use crate::analysis::hangs::{Verdict, VerdictKind, diagnose};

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
        job.cuts.extend((size > 1).then_some((stride, size)));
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

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Sleeps,
    Dies,
    ExtraCall,
    SkippedCall,
    SwappedCalls,
    OtherSize,
}

const FAULTS: [Fault; 6] =
    [Fault::Sleeps, Fault::Dies, Fault::ExtraCall, Fault::SkippedCall, Fault::SwappedCalls, Fault::OtherSize];

/// A job that hangs.
struct Planted {
    seed: u32,
    job: Job,
    fault: Fault,
    culprit: usize,
    /// The launch before which each rank stops.
    stops: Vec<usize>,
}

impl Planted {
    fn new(seed: u32) -> Option<Planted> {
        let mut random = Random::new(seed);
        let mut job = training(&mut random);
        let (culprit, fault) = (random.below(job.programs.len()), FAULTS[random.below(FAULTS.len())]);
        let (mut stops, program) = (vec![usize::MAX; job.programs.len()], &mut job.programs[culprit]);
        let per_step = program.len() / STEPS;
        let at = 3 * per_step + random.below(per_step);
        let (step, first) = (program[at].0, program[at].1[0]);
        // Nothing tells which of two ranks has drawn the right length.
        let is_untold = first.size >= DRAWN && (first.peer.is_some() || job.groups[first.group].len() == 2);
        match fault {
            Fault::Sleeps | Fault::Dies => stops[culprit] = at,
            Fault::ExtraCall => {
                program.insert(at, (step, vec![Act { op: Op::AllReduce, size: 12, peer: None, ..first }]))
            }
            Fault::SkippedCall => _ = program.remove(at),
            Fault::SwappedCalls => {
                (program[at].1, program[at + 1].1) = (program[at + 1].1.clone(), program[at].1.clone())
            }
            Fault::OtherSize if is_untold => return None,
            Fault::OtherSize => program[at].1[0].size += 8,
        }
        let (_, hangs) = job.run(&stops);
        hangs.then_some(Planted { seed, job, fault, culprit, stops })
    }

    /// What is wrong with these verdicts, if anything is.
    fn objection(&self, verdicts: &[Verdict]) -> Option<String> {
        let is_right = |it: &Verdict| it.culprits == [self.culprit as u32] && it.holds_a_live_rank;
        let (Planted { seed, fault, culprit, .. }, texts) = (self, Vec::from_iter(verdicts.iter().map(|it| &it.text)));
        (verdicts.is_empty() || !verdicts.iter().all(is_right))
            .then(|| format!("{seed}, {fault:?} {culprit}: {texts:?}"))
    }
}

#[test]
fn each_of_a_thousand_planted_faults_gets_exactly_its_culprit() {
    let (mut counts, mut wrong) = ([0; FAULTS.len()], Vec::new());
    for planted in (0..).filter_map(Planted::new).take(1000) {
        let (mut members, _) = planted.job.run(&planted.stops);
        if planted.fault == Fault::Dies {
            members[planted.culprit].life = Life::Killed;
            members[planted.culprit].journal.pulse.pause = None;
        }
        counts[planted.fault as usize] += 1;
        wrong.extend(planted.objection(&diagnose(&members, 0)));
    }
    assert!(wrong.is_empty(), "{} are wrong, such as {:#?}", wrong.len(), &wrong[..wrong.len().min(6)]);
    assert!(counts.iter().all(|count| *count >= 50), "{counts:?}");
}

/// Jobs of this many ranks at most are run as processes.
const PROCESSES: usize = 8;

/// How many jobs of each kind are.
fn sample_size() -> usize {
    std::env::var("STRESS_CASES").map_or(2, |cases| cases.parse().unwrap())
}

#[test]
fn a_sample_of_each_fault_gets_its_culprit_as_real_processes() {
    for fault in FAULTS {
        let all = (0..).filter_map(Planted::new).filter(|it| it.fault == fault && it.job.programs.len() <= PROCESSES);
        for planted in all.take(sample_size()) {
            let last_act = if fault == Fault::Dies { "exit:0" } else { "await:never" };
            let running = processes::Running::start(&planted.job, &planted.stops, last_act);
            // A busy machine can leave other ranks behind for a while, but the hang lasts.
            running.look_until(|verdicts| planted.objection(verdicts));
        }
    }
}

#[test]
fn a_sample_of_healthy_jobs_runs_to_its_end_as_real_processes_with_no_fault_found() {
    let all = (0..).map(|seed| training(&mut Random::new(seed))).filter(|job| job.programs.len() <= PROCESSES);
    for job in all.take(sample_size()) {
        let mut running = processes::Running::start(&job, &[usize::MAX; PROCESSES], "");
        while running.outcome().is_none() {
            let verdicts = running.verdicts();
            assert!(verdicts.iter().all(|verdict| verdict.kind == VerdictKind::Missing), "{verdicts:?}");
        }
        assert!(running.outcome().unwrap().success() && running.verdicts().is_empty());
    }
}

#[test]
fn none_of_a_thousand_healthy_jobs_gets_a_verdict_that_would_end_it() {
    for seed in 0..1000 {
        let mut random = Random::new(seed);
        let job = training(&mut random);
        let stops: Vec<_> = job.programs.iter().map(|program| random.below(program.len() + 1)).collect();
        let (mut members, _) = job.run(&stops);
        assert!(diagnose(&members, 0).iter().all(|verdict| verdict.kind == VerdictKind::Missing), "seed {seed}");
        // Those that wait for nobody are about to make their next call.
        for member in members.iter_mut().filter(|member| member.is_idle()) {
            member.journal.pulse.pause = None;
        }
        assert!(diagnose(&members, 0).is_empty(), "seed {seed}");
    }
}
