//! Random training jobs with one planted fault or none, as one world and as several whose ranks have equal numbers.

use rangeshim_made_up::{FAULTS, Fault, Numbering, PlantedFault, Random, training};
use rangeshim_protocol::journal::Streams;
use rangeshim_protocol::life::Life;

use super::{pause, ranks_after, verdicts};
use crate::hangs::{Verdict, VerdictKind, diagnose};
use crate::job::Job;

fn each_of_a_thousand_planted_faults_gets_exactly_its_culprit(numbering: Numbering) {
    let mut counts = [0; FAULTS.len()];
    let mut wrong = Vec::new();
    let mut with_several_worlds = 0;
    for planted in (0..).filter_map(|seed| PlantedFault::new(seed, numbering)).take(1000) {
        let mut ranks = ranks_after(&planted.job, &planted.stops);
        if planted.fault == Fault::Dies {
            ranks[planted.culprit].life = Life::Killed;
            ranks[planted.culprit].journal.pulse.pause = None;
        }
        let job = Job::new(ranks);
        let culprit = job.ranks().iter().find(|rank| rank.journal.origin.pid as usize == planted.culprit).unwrap().id;
        let is_right = |verdict: &Verdict| verdict.culprits == [culprit] && verdict.holds_a_live_rank;
        let found = diagnose(&job);
        if found.is_empty() || !found.iter().all(is_right) {
            wrong.push(format!("seed {}, {:?} of {culprit:?}: {found:?}", planted.seed, planted.fault));
        }
        counts[planted.fault as usize] += 1;
        with_several_worlds += usize::from(job.worlds().len() > 1);
    }
    assert!(wrong.is_empty(), "{} are wrong, such as {:#?}", wrong.len(), &wrong[..wrong.len().min(6)]);
    assert!(counts.iter().all(|count| *count >= 50), "{counts:?}");
    assert_eq!(with_several_worlds >= 600, numbering != Numbering::OneWorld, "{with_several_worlds}");
}

#[test]
fn planted_faults_get_their_culprits_in_one_world() {
    each_of_a_thousand_planted_faults_gets_exactly_its_culprit(Numbering::OneWorld);
}

#[test]
fn planted_faults_get_their_culprits_where_each_replica_is_numbered_from_0() {
    each_of_a_thousand_planted_faults_gets_exactly_its_culprit(Numbering::EachReplica);
}

#[test]
fn planted_faults_get_their_culprits_where_each_stage_is_numbered_from_0() {
    each_of_a_thousand_planted_faults_gets_exactly_its_culprit(Numbering::EachStage);
}

#[test]
fn none_of_a_thousand_healthy_jobs_gets_a_verdict_that_would_end_it() {
    for (seed, numbering) in (0..1000).flat_map(|seed| Numbering::ALL.map(|numbering| (seed, numbering))) {
        let mut random = Random::new(seed);
        let job = training(&mut random, numbering);
        let stops = Vec::from_iter(job.programs.iter().map(|program| random.below(program.len() + 1)));
        let mut ranks = ranks_after(&job, &stops);
        assert!(verdicts(&ranks).iter().all(|it| it.kind == VerdictKind::Missing), "seed {seed}, {numbering:?}");
        // Those that wait for nobody are about to make their next call.
        for rank in &mut ranks {
            if pause(rank).streams == Streams::Idle {
                rank.journal.pulse.pause = None;
            }
        }
        assert_eq!(verdicts(&ranks), [], "seed {seed}, {numbering:?}");
    }
}
