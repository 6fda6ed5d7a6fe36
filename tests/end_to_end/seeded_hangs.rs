//! A sample of the seeded hangs that the analysis plays in memory, run as processes under the library.

use std::time::{Duration, Instant};

use rangeshim_analysis::hangs::{self, Verdict, VerdictKind};
use rangeshim_ctl::rundir::lives::Lives;
use rangeshim_ctl::rundir::{self, KeptCalls};
use rangeshim_made_up::{FAULTS, Fault, MadeUpJob, NEVER, Numbering, PlannedCall, PlantedFault, Random, training};

use crate::support::*;

/// Only jobs of at most this many ranks are run as processes.
const MOST_RANKS: usize = 8;

/// How many jobs of each kind are run.
fn sample_size() -> usize {
    std::env::var("STRESS_CASES").map_or(2, |cases| cases.parse().unwrap())
}

/// The stand-in job's steps for `rank`, up to its launch number `stop`.
fn script(job: &MadeUpJob, rank: usize, stop: usize) -> Vec<String> {
    let call = |&PlannedCall { op, group, size, peer }: &PlannedCall| {
        let comm = job.groups[..group].iter().filter(|members| members.contains(&rank)).count();
        let peer = job.groups[group].iter().position(|member| Some(*member) == peer).unwrap_or(0);
        [format!("use:{comm}"), format!("{}:{size}:{peer}", op.name())]
    };
    let program = &job.programs[rank];
    let mut steps = Vec::new();
    for launches in program[..stop.min(program.len())].chunk_by(|one, next| one.step == next.step) {
        for launch in launches {
            let calls = launch.calls.iter().flat_map(call);
            match launch.calls.len() {
                1 => steps.extend(calls),
                _ => steps.extend(["(".into()].into_iter().chain(calls).chain([")".into()])),
            }
        }
        steps.push("sync".into());
    }
    steps
}

/// Starts `job`. All its ranks end with the steps `last_steps`.
fn start(sandbox: &Sandbox, job: &MadeUpJob, stops: &[usize], last_steps: &[String]) -> Running {
    std::fs::create_dir(sandbox.path("run")).unwrap();
    let mut command = sandbox.preloaded(JOB, "dir=run");
    command.args(["-n", &job.programs.len().to_string()]);
    command.args(job.cuts.iter().map(|(stride, size)| format!("cut:{stride}:{size}")));
    for (rank, stop) in stops.iter().enumerate() {
        command.args(script(job, rank, *stop).iter().map(|step| format!("{rank}/{step}")));
    }
    sandbox.start(command.args(last_steps))
}

fn verdicts(sandbox: &Sandbox) -> Vec<Verdict> {
    let loaded = rundir::load_job(&sandbox.path("run"), KeptCalls::ForADiagnosis, &Lives::at_a_glance(&[])).unwrap();
    hangs::diagnose(&loaded.job)
}

#[test]
fn a_sample_of_each_fault_gets_its_culprit() {
    for fault in FAULTS {
        let all = (0..).filter_map(|seed| PlantedFault::new(seed, Numbering::OneWorld));
        let suitable = all.filter(|planted| planted.fault == fault && planted.job.programs.len() <= MOST_RANKS);
        for PlantedFault { seed, job, culprit, stops, .. } in suitable.take(sample_size()) {
            let sandbox = Sandbox::new();
            // Ranks that are done wait for the rest, as they do in a job's last barrier.
            let death = (fault == Fault::Dies).then(|| format!("{culprit}/exit:0"));
            let _running =
                start(&sandbox, &job, &stops, &Vec::from_iter(death.into_iter().chain(["await:never".into()])));
            let is_right = |verdict: &Verdict| {
                verdict.holds_a_live_rank && verdict.culprits.iter().map(|rank| rank.number as usize).eq([culprit])
            };
            // A busy machine can leave other ranks behind for a while, but the hang lasts.
            let deadline = Instant::now() + Duration::from_secs(60);
            loop {
                std::thread::sleep(Duration::from_secs(1));
                let found = verdicts(&sandbox);
                if !found.is_empty() && found.iter().all(is_right) {
                    break;
                }
                assert!(Instant::now() < deadline, "seed {seed}, {fault:?} of rank {culprit}: {found:?}");
            }
        }
    }
}

#[test]
fn a_sample_of_healthy_jobs_runs_to_its_end_with_no_fault_found() {
    let all = (0..).map(|seed| training(&mut Random::new(seed), Numbering::OneWorld));
    for job in all.filter(|job| job.programs.len() <= MOST_RANKS).take(sample_size()) {
        let sandbox = Sandbox::new();
        let mut running = start(&sandbox, &job, &vec![NEVER; job.programs.len()], &[]);
        while !running.has_ended() {
            let found = verdicts(&sandbox);
            assert!(found.iter().all(|verdict| verdict.kind == VerdictKind::Missing), "{found:?}");
        }
        running.wait().succeeded();
        assert_eq!(verdicts(&sandbox), []);
    }
}
