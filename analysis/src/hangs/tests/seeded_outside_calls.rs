//! Random training jobs with one fault that lies outside their collectives: on the host, at their end, or in a call
//! that manages a communicator.

use rangeshim_made_up::{MadeUpJob, NEVER, Numbering, PlannedCall, PlannedLaunch, Random, training};
use rangeshim_protocol::Op;
use rangeshim_protocol::journal::{CallStage, CommCall, Streams};

use super::outside_calls::{enter, exit_cleanly, view};
use super::{pause, ranks_after};
use crate::hangs::{HostActivity, HostViews, diagnose, reconsider};
use crate::job::{Job, RankId, RankRecord};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    SkipsHostBarrier,
    ExtraHostBarrier,
    SleepsBeforeHostBarrier,
    SkipsCallBeforeHostBarrier,
    /// The others stop at one line, which is not known to be a barrier.
    SkipsUnknownBarrier,
    ExtraCallAtTheEnd,
    ExtraCallWhileOthersDestroy,
    KeepsGraph,
    SkipsWindow,
    NeverJoins,
    SleepsAfterOthersRefusedCalls,
}

const FAULTS: [Fault; 11] = {
    use Fault::*;
    [
        SkipsHostBarrier,
        ExtraHostBarrier,
        SleepsBeforeHostBarrier,
        SkipsCallBeforeHostBarrier,
        SkipsUnknownBarrier,
        ExtraCallAtTheEnd,
        ExtraCallWhileOthersDestroy,
        KeepsGraph,
        SkipsWindow,
        NeverJoins,
        SleepsAfterOthersRefusedCalls,
    ]
};

/// The step before which the faults in mid-training come.
const STEP: usize = 3;

/// Where each rank of `job` stops if it waits for all others before [`STEP`].
fn stops_at_the_step(job: &MadeUpJob) -> Vec<usize> {
    job.programs.iter().map(|program| program.partition_point(|launch| launch.step < STEP)).collect()
}

/// The ranks of `job` once `fault` of the rank `culprit` has hung them, and what their processes show.
fn hang(mut job: MadeUpJob, fault: Fault, culprit: usize, random: &mut Random) -> (Vec<RankRecord>, HostViews) {
    let at_the_step = stops_at_the_step(&job);
    let mut stops = vec![NEVER; job.programs.len()];
    match fault {
        Fault::SkipsHostBarrier | Fault::SkipsUnknownBarrier | Fault::SkipsWindow => {
            stops = at_the_step;
            stops[culprit] = NEVER;
        }
        Fault::ExtraHostBarrier | Fault::SleepsAfterOthersRefusedCalls => stops[culprit] = at_the_step[culprit],
        Fault::SleepsBeforeHostBarrier | Fault::NeverJoins => stops = at_the_step,
        Fault::ExtraCallAtTheEnd | Fault::ExtraCallWhileOthersDestroy => {
            let calls = vec![PlannedCall { op: Op::AllReduce, group: 0, size: 4, peer: None }];
            job.programs[culprit].push(PlannedLaunch { step: usize::MAX, calls });
        }
        Fault::SkipsCallBeforeHostBarrier => {
            // The barrier comes before the step's last call, which is the only one of all ranks.
            stops = at_the_step.iter().map(|stop| stop - 1).collect();
            stops[culprit] -= 1;
        }
        Fault::KeepsGraph => {}
    }
    let mut ranks = ranks_after(&job, &stops);
    let mut views = HostViews::new();
    for (number, rank) in ranks.iter_mut().enumerate() {
        let is_culprit = number == culprit;
        let is_in_nccl = pause(rank).streams == Streams::Busy;
        let mut activity = HostActivity::Blocked;
        match (fault, is_culprit) {
            // A rank that waits in `dist.barrier()` over NCCL has the same stack as one that waits in Gloo's.
            _ if is_in_nccl && random.below(2) == 0 => activity = HostActivity::InBarrier,
            (Fault::SkipsHostBarrier | Fault::SleepsBeforeHostBarrier, false) | (Fault::ExtraHostBarrier, true) => {
                activity = HostActivity::InBarrier;
            }
            (Fault::SkipsCallBeforeHostBarrier, _) => activity = HostActivity::InBarrier,
            (Fault::SleepsBeforeHostBarrier | Fault::NeverJoins | Fault::SleepsAfterOthersRefusedCalls, true) => {
                activity = HostActivity::OnItsOwn
            }
            (Fault::ExtraCallAtTheEnd, false) => exit_cleanly(rank),
            (Fault::ExtraCallWhileOthersDestroy | Fault::KeepsGraph, false) => {
                enter(rank, 0, CommCall::Destroy, CallStage::Inside);
            }
            (Fault::KeepsGraph, true) => {
                enter(rank, 0, CommCall::Finalize, CallStage::Inside).is_held_by_a_graph = true
            }
            (Fault::SkipsWindow, false) => _ = enter(rank, 0, CommCall::WindowRegister, CallStage::Inside),
            (Fault::NeverJoins, false) => begin_another_world(rank),
            (Fault::SleepsAfterOthersRefusedCalls, false) => add_a_refused_call(rank, random),
            _ => {}
        }
        views.insert(RankId { world: 0, number: number as u32 }, view(activity, if is_in_nccl { 9 } else { 7 }));
    }
    (ranks, views)
}

/// Has `rank` poll for a second communicator of all ranks, which it has begun to make without blocking.
fn begin_another_world(rank: &mut RankRecord) {
    let mut comm = rank.journal.comms[0].clone();
    (comm.index, comm.id, comm.collectives) = (999, 999, 0);
    rank.journal.comms.push(comm);
    enter(rank, 999, CommCall::Init, CallStage::Deferred);
    pause(rank).is_polling = true;
}

fn add_a_refused_call(rank: &mut RankRecord, random: &mut Random) {
    let at = random.below(rank.journal.recent.len());
    let mut refused = rank.journal.recent[at];
    (refused.call.size, refused.details.is_withdrawn) = (Some(12_345), true);
    rank.journal.recent.insert(at, refused);
}

#[test]
fn in_a_thousand_hangs_no_innocent_rank_is_named_without_the_culprit() {
    let mut wrong = Vec::new();
    let mut named_alone = [0; FAULTS.len()];
    for (seed, fault) in (0..100 * FAULTS.len() as u32).zip(FAULTS.into_iter().cycle()) {
        let mut random = Random::new(seed);
        let job = training(&mut random, Numbering::OneWorld);
        let count = job.programs.len();
        let culprit = random.below(count);
        let (ranks, views) = hang(job, fault, culprit, &mut random);
        let job = Job::new(ranks);
        let found = reconsider(&job, diagnose(&job), &views);
        let named =
            Vec::from_iter(found.iter().map(|it| Vec::from_iter(it.culprits.iter().map(|id| id.number as usize))));
        let ends_the_job = found.iter().any(|verdict| verdict.holds_a_live_rank);
        if named.len() != 1 || !named[0].contains(&culprit) || ends_the_job == (fault == Fault::SleepsBeforeHostBarrier)
        {
            wrong.push(format!("seed {seed}, {fault:?} of rank {culprit} of {count}: {named:?}"));
        }
        named_alone[fault as usize] += usize::from(named == [[culprit]]);
    }
    assert!(wrong.is_empty(), "{} are wrong, such as {:#?}", wrong.len(), &wrong[..wrong.len().min(12)]);
    // In the other cases either of two sides could be right, and both are named.
    for (fault, count) in FAULTS.into_iter().zip(named_alone) {
        let least_of_100 = match fault {
            Fault::SkipsUnknownBarrier => 0,
            Fault::SkipsCallBeforeHostBarrier => 60,
            Fault::SleepsBeforeHostBarrier
            | Fault::KeepsGraph
            | Fault::NeverJoins
            | Fault::SleepsAfterOthersRefusedCalls => 100,
            _ => 85,
        };
        assert!(count >= least_of_100, "{fault:?}: {named_alone:?}");
    }
}
