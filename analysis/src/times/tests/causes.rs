//! Random jobs with a start-up, evaluations, logging and checkpoints, watched for 20 s with one planted fault or none.

use std::ops::Range;

use rangeshim_made_up::Random;
use rangeshim_protocol::hosts::{HostState, HostWriter};
use rangeshim_protocol::{Frame, Op};

use super::MS;
use super::job::PlayedJob;
use super::recorded::RecordedJob;
use crate::times::cover::Cover;
use crate::times::{CauseKind, SlowCause, Timed, Watch};

const JOBS: u32 = 300;
const START_UP: i64 = 3000 * MS;
const WATCH: i64 = 20_000 * MS;
/// The lines of the job's script.
const USUAL_LINE: u32 = 10;
const FAULTY_LINE: u32 = 20;
const CHECKPOINT_LINE: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LoaderOnOneRank,
    LoaderOnAllRanks,
    SlowKernel,
    Pause,
    LateInTurn,
    UnevenLengths,
}

const FAULTS: [Fault; 6] = [
    Fault::LoaderOnOneRank,
    Fault::LoaderOnAllRanks,
    Fault::SlowKernel,
    Fault::Pause,
    Fault::LateInTurn,
    Fault::UnevenLengths,
];

struct Training {
    random: Random,
    job: PlayedJob,
    ranks: Vec<usize>,
    fault: Option<Fault>,
    culprit: usize,
    layers: i64,
    layer_ns: i64,
    /// How long the fault delays the mean step.
    delay_ns: i64,
    /// When each rank's host stalled, and at which line.
    stalls: Vec<Vec<(Range<i64>, u32)>>,
    /// How much of the time the fault has added.
    lost_ns: i64,
}

impl Training {
    fn play(seed: u32, fault: Option<Fault>) -> Training {
        let mut random = Random::new(seed);
        let takes_turns = matches!(fault, Some(Fault::LateInTurn | Fault::UnevenLengths));
        let count = if takes_turns { 4 } else { 2 } + random.below(4);
        let (layers, layer_ns) = (1 + random.below(5) as i64, (10 + random.below(20) as i64) * MS);
        let mut training = Training {
            job: PlayedJob::new(count, random.below(3) as u64 * 70 * MS as u64),
            ranks: Vec::from_iter(0..count),
            culprit: random.below(count),
            delay_ns: layers * layer_ns * (25 + random.below(20) as i64) / 10,
            stalls: vec![Vec::new(); count],
            lost_ns: 0,
            random,
            fault,
            layers,
            layer_ns,
        };
        training.run();
        training
    }

    fn run(&mut self) {
        let mut draw = |least: usize| least + self.random.below(least);
        let (pause_every, evaluate_every, checkpoint_every) = (draw(5), draw(20), draw(60));
        (0..30).for_each(|number| self.collective(Op::Broadcast, 1000 + number));
        self.ranks.clone().into_iter().for_each(|rank| _ = self.job.idle(rank, START_UP));
        for step in 1.. {
            self.step(if step % pause_every == 0 { pause_every as i64 * self.delay_ns } else { 0 });
            if step % 10 == 0 {
                self.collective(Op::AllReduce, 4);
            }
            for _ in (0..12).filter(|_| step % evaluate_every == 0) {
                self.compute("forward", self.layer_ns / 2);
                self.collective(Op::AllGather, 64 << 10);
            }
            if step % checkpoint_every == 0 {
                self.ranks.clone().into_iter().for_each(|rank| self.stall(rank, 300 * MS, CHECKPOINT_LINE));
            }
            if self.job.now[0] > START_UP + WATCH {
                break;
            }
        }
    }

    fn step(&mut self, pause_ns: i64) {
        let Training { culprit, delay_ns, .. } = *self;
        let last = self.random.below(self.ranks.len());
        let others = self.ranks.len() as i64 - 1;
        for rank in self.ranks.clone() {
            self.job.idle(rank, self.random.about(2 * MS, 50));
            match self.fault {
                Some(Fault::LoaderOnOneRank) if rank == culprit => self.stall(rank, delay_ns, FAULTY_LINE),
                Some(Fault::LoaderOnAllRanks) => self.stall(rank, delay_ns, FAULTY_LINE),
                Some(Fault::SlowKernel) if rank == culprit => self.job.compute(rank, "norm", 1, delay_ns),
                Some(Fault::SlowKernel) => self.job.compute(rank, "norm", 1, 1000),
                Some(Fault::Pause) if rank == culprit => self.stall(rank, pause_ns, FAULTY_LINE),
                Some(Fault::LateInTurn) if rank == last => self.stall(rank, delay_ns, FAULTY_LINE),
                // Spreading this evenly would gain `delay_ns`.
                Some(Fault::UnevenLengths) if rank == last => {
                    self.job.compute(rank, "attention", 64, delay_ns * (others + 1) / others)
                }
                _ => {}
            }
        }
        self.lost_ns += if self.fault == Some(Fault::Pause) { pause_ns } else { delay_ns };
        for layer in 0..self.layers {
            self.compute("gemm", self.layer_ns);
            self.collective(Op::ReduceScatter, if layer == 0 { 12 << 20 } else { 8 << 20 });
        }
    }

    fn compute(&mut self, name: &'static str, time: i64) {
        self.ranks.iter().for_each(|rank| self.job.compute(*rank, name, 132, self.random.about(time, 3)));
    }

    fn collective(&mut self, op: Op, size: u64) {
        self.job.size = size;
        self.job.collective(op, &self.ranks, self.random.about(50_000 + size as i64 / 10, 10));
    }

    fn stall(&mut self, rank: usize, time: i64, line: u32) {
        let during = self.job.idle(rank, self.random.about(time, 5));
        self.stalls[rank].push((during, line));
    }

    /// What `explain` makes of the job, of which it has traced three seconds.
    fn watch(&mut self) -> Watch {
        for (timed, stalls) in self.job.ranks.iter_mut().zip(&self.stalls) {
            sample_the_host(timed, stalls, &mut self.random);
            keep_the_trace(timed, START_UP + 2000 * MS..START_UP + 5000 * MS);
        }
        RecordedJob::of(&self.job).study().1.watch.unwrap()
    }
}

pub fn sample_the_host(timed: &mut Timed, stalls: &[(Range<i64>, u32)], random: &mut Random) {
    let busy = Cover::of(timed.activity.iter().flat_map(|it| &it.kernels).map(|kernel| kernel.during.clone()));
    let mut writer = HostWriter::default();
    let (mut time, end) = (0, timed.samples.last().unwrap().end());
    while time < end {
        let stall =
            stalls.get(stalls.partition_point(|(during, _)| during.end <= time)).filter(|it| it.0.contains(&time));
        let frame =
            Frame { file: "train.py".into(), line: Some(stall.map_or(USUAL_LINE, |it| it.1)), function: "main".into() };
        let is_launching = stall.is_none() && busy.contains(time) && random.below(4) == 0;
        writer.add(
            time,
            &[&frame],
            HostState { is_gpu_idle: Some(!busy.contains(time)), is_launching, ..HostState::default() },
        );
        time += random.about(10 * MS, 50);
    }
    timed.host = writer.take_line().unwrap();
}

/// Leaves a rank with a trace only of the time `during`.
pub fn keep_the_trace(timed: &mut Timed, during: Range<i64>) {
    timed.activity.as_mut().unwrap().kernels.retain(|kernel| during.contains(&kernel.during.end));
    let untraced = timed.samples.iter_mut().filter(|sample| !during.contains(&sample.end()));
    untraced.flat_map(|sample| &mut sample.extra).for_each(|extra| extra.launch = None);
    timed.settle();
}

fn blames(kind: &CauseKind) -> bool {
    matches!(kind, CauseKind::Straggler | CauseKind::Imbalance { .. } | CauseKind::Pause { .. })
}

/// Whether the first cause is the planted one, with its ranks, its line or kernel, and its share to within 10 points.
fn is_right(training: &Training, watch: &Watch) -> bool {
    let first = &watch.causes[0];
    let blames_the_culprit = first.ranks.iter().map(|rank| rank.number as usize).eq([training.culprit]);
    let has_the_line = first.lines.first().is_some_and(|blamed| blamed.line.site.line == Some(FAULTY_LINE));
    let has_the_kernel = |name: &str| first.kernel.as_ref().is_some_and(|(kernel, _)| kernel.base == name);
    let is_planted = match (training.fault.unwrap(), &first.kind) {
        (Fault::LoaderOnOneRank, CauseKind::Straggler) => blames_the_culprit && has_the_line,
        (Fault::LoaderOnAllRanks, CauseKind::Host { .. }) => has_the_line,
        (Fault::SlowKernel, CauseKind::Straggler) => blames_the_culprit && has_the_kernel("norm"),
        (Fault::Pause, CauseKind::Pause { .. }) => blames_the_culprit && has_the_line,
        (Fault::LateInTurn, CauseKind::Imbalance { .. }) => has_the_line,
        (Fault::UnevenLengths, CauseKind::Imbalance { .. }) => has_the_kernel("attention"),
        _ => false,
    };
    let gain = training.lost_ns as f64 / (training.job.now[0] - START_UP) as f64;
    is_planted && (first.share - gain).abs() < 0.1
}

#[test]
fn the_planted_fault_is_the_first_cause_and_no_other_blames_a_rank() {
    let (mut missed, mut invented) = (Vec::new(), Vec::new());
    for seed in 0..JOBS {
        let fault = FAULTS[seed as usize % FAULTS.len()];
        let mut training = Training::play(seed, Some(fault));
        let watch = training.watch();
        assert!((watch.causes.iter().map(|cause| cause.share).sum::<f64>() - 1.0).abs() < 1e-9);
        let causes = Vec::from_iter(watch.causes.iter().map(|it| (it.kind.clone(), it.share, it.ranks.len())));
        if !is_right(&training, &watch) {
            missed.push((seed, fault, causes));
        } else if watch.causes[1..].iter().any(|cause| blames(&cause.kind)) {
            invented.push((seed, fault, causes));
        }
    }
    println!("missed {missed:.2?}\ninvented {invented:.2?}");
    assert!(100 * missed.len() <= JOBS as usize && 100 * invented.len() <= JOBS as usize);
}

#[test]
fn without_a_fault_compute_comes_first_and_nobody_is_blamed() {
    let is_wrong = |seed: &u32| {
        let causes = Training::play(*seed, None).watch().causes;
        causes[0].kind != CauseKind::Compute || causes.iter().any(|cause| blames(&cause.kind))
    };
    let wrong = Vec::from_iter((JOBS..JOBS + 100).filter(is_wrong));
    println!("wrong on {wrong:?}");
    assert!(wrong.len() <= 1);
}

#[test]
fn the_time_between_two_bursts_of_timed_calls_is_left_out() {
    let mut training = Training::play(0, Some(Fault::LoaderOnOneRank));
    let rest = START_UP + 8000 * MS..START_UP + 14_000 * MS;
    for timed in &mut training.job.ranks {
        sample_the_host(timed, &training.stalls[timed.rank.number as usize], &mut training.random);
        timed.samples.retain(|sample| !rest.contains(&sample.end()));
        timed.samples.iter_mut().for_each(|sample| sample.extra = None);
        let first = timed.samples.iter_mut().find(|sample| sample.end() >= rest.end).unwrap();
        first.extra.get_or_insert_default().rested_ns = Some(6000 * MS as u64);
        timed.settle();
    }
    let watch = RecordedJob::of(&training.job).without_traces().study().1.watch.unwrap();
    assert!(is_right(&training, &watch) && watch.is_in_bursts, "{:?}", watch.causes);
    // Of the other 14 s, the first step and those that the rest cuts short are left out too.
    assert!((12_000..14_000).contains(&(watch.watched_ns as i64 / MS)), "{}", watch.watched_ns);
}

#[test]
fn a_pause_on_a_busy_gpu_gets_a_line_only_if_the_rank_is_not_at_that_line_in_other_steps() {
    for (line, expected) in [(FAULTY_LINE, vec![Some(FAULTY_LINE)]), (USUAL_LINE, vec![])] {
        let mut job = PlayedJob::new(2, 0);
        let mut pauses = [Vec::new(), Vec::new()];
        for step in 1..=100 {
            (0..2).for_each(|rank| job.compute(rank, "gemm", 1, 50 * MS));
            if step % 20 == 10 {
                pauses[1].push((job.now[1]..job.now[1] + 1000 * MS, line));
                job.compute(1, "gemm", 1, 1000 * MS);
            }
            job.collective(Op::AllReduce, &[0, 1], MS);
        }
        job.ranks.iter_mut().zip(&pauses).for_each(|(timed, own)| sample_the_host(timed, own, &mut Random::new(0)));
        let causes = RecordedJob::of(&job).study().1.watch.unwrap().causes;
        let pause = causes.iter().find(|cause| matches!(cause.kind, CauseKind::Pause { .. })).unwrap();
        assert_eq!(Vec::from_iter(pause.lines.iter().map(|blamed| blamed.line.site.line)), expected);
    }
}

#[test]
fn slow_kernels_in_the_traced_phase_explain_a_busy_gpu_in_a_costlier_phase() {
    let cause_if = |is_its_host: bool| {
        let mut job = PlayedJob::new(2, 0);
        for _ in 0..150 {
            (0..2).for_each(|rank| job.compute(rank, "gemm", 132, [30 * MS, 40 * MS][rank]));
            job.size = 8 << 20;
            job.collective(Op::AllReduce, &[0, 1], MS);
        }
        for _ in 0..80 {
            (0..2).for_each(|rank| job.compute(rank, "forward", 132, 10 * MS));
            if is_its_host {
                _ = job.idle(1, 50 * MS)
            } else {
                job.compute(1, "forward", 132, 50 * MS)
            }
            job.size = 64 << 10;
            job.collective(Op::AllGather, &[0, 1], MS);
        }
        for timed in &mut job.ranks {
            sample_the_host(timed, &[], &mut Random::new(0));
            keep_the_trace(timed, 500 * MS..1000 * MS);
        }
        let found = RecordedJob::of(&job).study().1;
        let [straggler] = &found.stragglers[..] else { panic!("{:?}", found.stragglers) };
        assert_eq!((straggler.rank.number, straggler.cost_ns as i64 / MS), (1, 50));
        (straggler.cause, straggler.kernel.as_ref().map(|kernel| kernel.short().to_owned()))
    };
    assert_eq!(cause_if(false), (SlowCause::SlowKernels, Some("gemm".into())));
    assert_eq!(cause_if(true), (SlowCause::Host, None));
}
