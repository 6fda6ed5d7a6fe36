//! Chooses the GPUs on which `doctor` runs the built-in job, so that it keeps off those of other jobs.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::nvidia::machine::{ComputeMode, Gpu};
use crate::nvidia::nvml::Nvml;

/// A GPU with more memory than this in use has a user, even if a container hides the process. An idle GPU uses a few
/// MiB, and a CUDA context alone takes more than this on the GPUs that NCCL is used on.
const MOST_MEMORY_OF_A_FREE_GPU: u64 = 128 << 20;
/// How long the driver gets to release a GPU after our own job has ended.
const RELEASE_TIME: Duration = Duration::from_secs(2);

/// Whether another process uses a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Occupancy {
    Free,
    Busy,
    /// NVML is missing, or does not tell.
    Unknown,
}

impl Occupancy {
    fn of(processes: Option<usize>, used_memory: Option<u64>) -> Occupancy {
        match (processes, used_memory) {
            (Some(1..), _) => Occupancy::Busy,
            (_, Some(bytes)) if bytes > MOST_MEMORY_OF_A_FREE_GPU => Occupancy::Busy,
            (_, Some(_)) => Occupancy::Free,
            // An empty list of processes proves nothing, since a container may hide them.
            (_, None) => Occupancy::Unknown,
        }
    }
}

/// This machine's GPUs, and the means to see who uses them.
pub struct Gpus<'a> {
    pub all: &'a [Gpu],
    nvml: Option<Nvml>,
    /// Whether the user allows us on GPUs that are not known to be free.
    pub may_use_busy: bool,
}

impl<'a> Gpus<'a> {
    pub fn new(all: &'a [Gpu], may_use_busy: bool) -> Gpus<'a> {
        Gpus { all, nvml: if all.is_empty() { None } else { Nvml::open() }, may_use_busy }
    }

    /// The pids of the processes that NVML sees on `gpu` now, ours included.
    pub fn processes(&self, gpu: &Gpu) -> Option<Vec<u32>> {
        self.nvml.as_ref()?.processes(gpu.uuid?)
    }

    pub fn process_count(&self, gpu: &Gpu) -> Option<usize> {
        self.processes(gpu).map(|pids| pids.len())
    }

    pub fn used_memory(&self, gpu: &Gpu) -> Option<u64> {
        self.nvml.as_ref()?.used_memory(gpu.uuid?)
    }

    /// Whether `gpu` has a user now. No job of ours may be running.
    pub fn occupancy(&self, gpu: &Gpu) -> Occupancy {
        Occupancy::of(self.process_count(gpu), self.used_memory(gpu))
    }

    /// Whether all the `gpus` on which our job has just ended are free again, or become so in a moment.
    pub fn become_free(&self, gpus: &[&Gpu]) -> bool {
        let start = Instant::now();
        while gpus.iter().any(|gpu| self.occupancy(gpu) == Occupancy::Busy) {
            if start.elapsed() > RELEASE_TIME {
                return false;
            }
            std::thread::sleep(RELEASE_TIME / 20);
        }
        true
    }

    pub fn have_nvlink_between(&self, one: &Gpu, other: &Gpu) -> bool {
        let ask = || self.nvml.as_ref()?.have_nvlink_between(one.uuid?, other.uuid?);
        one.index != other.index && ask() == Some(true)
    }

    /// The GPUs that a job may be measured on now, of which there is at least one, or else the reason why there is
    /// none.
    pub fn for_measuring(&self) -> Result<Vec<&'a Gpu>, &'static str> {
        let whole = Vec::from_iter(self.all.iter().filter(|gpu| !gpu.is_mig));
        if whole.is_empty() {
            return Err("the GPUs are MIG instances, whose links count for the whole GPU and so for other jobs too");
        }
        self.choose(whole, |occupancy| occupancy == Occupancy::Free)
    }

    /// As [`Gpus::for_measuring`], for a job that is small and brief. That may also run where NVML does not tell.
    pub fn for_profiling(&self) -> Result<Vec<&'a Gpu>, &'static str> {
        self.choose(self.all.iter().collect(), |occupancy| occupancy != Occupancy::Busy)
    }

    /// Those of `gpus` whose occupancy `is_acceptable`, and whose compute mode lets our job run without keeping another
    /// out. The user's `--use-busy-gpus` leaves only the question whether ours can run.
    fn choose(&self, gpus: Vec<&'a Gpu>, is_acceptable: fn(Occupancy) -> bool) -> Result<Vec<&'a Gpu>, &'static str> {
        let mut chosen = gpus.clone();
        chosen.retain(|gpu| self.may_use_busy || is_acceptable(self.occupancy(gpu)));
        if chosen.is_empty() {
            let all_are_busy = gpus.iter().all(|gpu| self.occupancy(gpu) == Occupancy::Busy);
            return Err(if all_are_busy { ALL_ARE_BUSY } else { USERS_ARE_UNKNOWN });
        }
        chosen.retain(|gpu| match gpu.compute_mode {
            ComputeMode::Default => true,
            ComputeMode::ExclusiveProcess => self.may_use_busy && self.occupancy(gpu) != Occupancy::Busy,
            ComputeMode::Prohibited => false,
        });
        match chosen[..] {
            [] => Err(NONE_IS_SHARABLE),
            [only] if only.compute_mode != ComputeMode::Default => Err(TWO_RANKS_CANNOT_SHARE),
            _ => Ok(chosen),
        }
    }
}

const ALL_ARE_BUSY: &str = "other processes use every GPU; --use-busy-gpus runs the built-in job beside them";
const USERS_ARE_UNKNOWN: &str =
    "NVML does not tell whether other processes use the GPUs; --use-busy-gpus runs the built-in job anyway";
const NONE_IS_SHARABLE: &str = "the GPUs' compute mode admits one process or none, so the built-in job could keep \
                                another from starting; --use-busy-gpus runs it on free ones in EXCLUSIVE_PROCESS";
const TWO_RANKS_CANNOT_SHARE: &str = "two ranks would have to share a GPU whose compute mode is EXCLUSIVE_PROCESS";

/// A large set of `gpus` of which each pair `is_linked`, so that any ring through them keeps to those links. That is
/// all GPUs on a board with NVSwitches, and two where they are bridged in pairs.
pub fn fully_linked<T: Copy>(gpus: &[T], is_linked: impl Fn(T, T) -> bool) -> Vec<T> {
    let mut largest = Vec::new();
    for first in 0..gpus.len() {
        let mut set = Vec::new();
        for &gpu in &gpus[first..] {
            if set.iter().all(|&member| is_linked(member, gpu)) {
                set.push(gpu);
            }
        }
        if set.len() > largest.len() {
            largest = set;
        }
    }
    largest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_free_only_if_its_memory_says_so() {
        assert_eq!(Occupancy::of(Some(0), Some(1 << 20)), Occupancy::Free);
        assert_eq!(Occupancy::of(None, Some(0)), Occupancy::Free);
        assert_eq!(Occupancy::of(Some(0), Some(1 << 30)), Occupancy::Busy);
        assert_eq!(Occupancy::of(Some(1), None), Occupancy::Busy);
        assert_eq!(Occupancy::of(Some(0), None), Occupancy::Unknown);
    }

    #[test]
    fn every_pair_of_the_chosen_gpus_is_linked() {
        assert_eq!(fully_linked(&[0, 1, 2, 3], |_, _| true), [0, 1, 2, 3]);
        assert_eq!(fully_linked(&[1, 2, 3], |one, other| one / 2 == other / 2), [2, 3]);
        let cube_mesh = |one: u32, other: u32| one / 4 == other / 4 || one % 4 == other % 4;
        assert_eq!(fully_linked(&[0, 1, 4, 5, 6, 7], cube_mesh), [4, 5, 6, 7]);
        assert_eq!(fully_linked(&[0, 1], |_, _| false), [0]);
    }
}
