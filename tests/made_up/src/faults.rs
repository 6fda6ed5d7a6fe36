//! Random training jobs in which one rank has a fault that hangs them.

use rangeshim_protocol::Op;

use crate::programs::{MadeUpJob, NEVER, PlannedCall, PlannedLaunch};
use crate::random::Random;
use crate::training::{LEAST_DRAWN_SIZE, Numbering, STEPS, training};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Sleeps,
    Dies,
    ExtraCall,
    SkippedCall,
    SwappedCalls,
    OtherSize,
}

pub const FAULTS: [Fault; 6] =
    [Fault::Sleeps, Fault::Dies, Fault::ExtraCall, Fault::SkippedCall, Fault::SwappedCalls, Fault::OtherSize];

pub struct PlantedFault {
    pub seed: u32,
    pub job: MadeUpJob,
    pub fault: Fault,
    /// The faulty rank's place in the job.
    pub culprit: usize,
    /// The launch before which each rank stops.
    pub stops: Vec<usize>,
}

impl PlantedFault {
    /// `None` if the seed's fault does not hang its job, or leaves nothing by which to tell the culprit.
    pub fn new(seed: u32, numbering: Numbering) -> Option<PlantedFault> {
        let mut random = Random::new(seed);
        let mut job = training(&mut random, numbering);
        let culprit = random.below(job.programs.len());
        let fault = FAULTS[random.below(FAULTS.len())];
        let mut stops = vec![NEVER; job.programs.len()];
        let program = &mut job.programs[culprit];
        let per_step = program.len() / STEPS;
        let at = 3 * per_step + random.below(per_step);
        let first = program[at].calls[0];
        let is_between_two = first.peer.is_some() || job.groups[first.group].len() == 2;
        match fault {
            Fault::Sleeps | Fault::Dies => stops[culprit] = at,
            Fault::ExtraCall => {
                let calls = vec![PlannedCall { op: Op::AllReduce, size: 12, peer: None, ..first }];
                program.insert(at, PlannedLaunch { step: program[at].step, calls });
            }
            Fault::SkippedCall => _ = program.remove(at),
            Fault::SwappedCalls => {
                let [one, next] = program.get_disjoint_mut([at, at + 1]).unwrap();
                std::mem::swap(&mut one.calls, &mut next.calls);
            }
            // Nothing tells which of two ranks has drawn the right length.
            Fault::OtherSize if first.size >= LEAST_DRAWN_SIZE && is_between_two => return None,
            Fault::OtherSize => program[at].calls[0].size += 8,
        }
        job.run(&stops).is_a_gpu_busy.then_some(PlantedFault { seed, job, fault, culprit, stops })
    }
}
