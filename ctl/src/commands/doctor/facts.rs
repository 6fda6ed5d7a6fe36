//! The facts about this machine that a maintainer needs beside the checks. They hold no host name, no GPU's UUID, and
//! of the environment only variables that steer how data moves, since users paste them into public bug reports.

use std::collections::BTreeMap;

use serde::Serialize;

use super::gpus::{Gpus, Occupancy};
use super::nccl::nccl_version_in;
use crate::nvidia::machine::{self, ComputeMode, Inventory};

/// The environment variables that are reported are those whose names begin like this.
const VARIABLES: [&str; 9] = [
    "NCCL_P2P_",
    "NCCL_SHM_",
    "NCCL_CUMEM_",
    "NCCL_NTHREADS",
    "NCCL_MIN_",
    "NCCL_MAX_",
    "NCCL_CTA_POLICY",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
];
/// Those variables hold numbers and short words. A longer value is something else, and is left out.
const LONGEST_VALUE: usize = 10;

/// The key `machine` of `--format json`. The field names are its keys.
#[derive(Serialize)]
pub struct Facts {
    rangeshim: &'static str,
    architecture: &'static str,
    linux: String,
    driver: Option<String>,
    cuda: Option<String>,
    /// The version of the NCCL that the built-in job uses, which need not be the one that the check `nccl` looks at.
    nccl: Option<String>,
    gpus: Vec<GpuFacts>,
    variables: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct GpuFacts {
    index: usize,
    model: String,
    mig: bool,
    coherent_with_host: bool,
    compute_mode: ComputeMode,
    occupancy: Occupancy,
    processes: Option<usize>,
    used_bytes: Option<u64>,
    nvlink_peers: Vec<usize>,
}

impl Facts {
    /// Gathers the facts. No job of ours may be running, or its GPUs would count as busy.
    pub fn gather(inventory: Option<&Inventory>, gpus: &Gpus) -> Facts {
        let gpu_facts = gpus.all.iter().map(|gpu| GpuFacts {
            index: gpu.index,
            model: gpu.model.clone(),
            mig: gpu.is_mig,
            coherent_with_host: gpu.is_coherent_with_host,
            compute_mode: gpu.compute_mode,
            occupancy: gpus.occupancy(gpu),
            processes: gpus.process_count(gpu),
            used_bytes: gpus.used_memory(gpu),
            nvlink_peers: gpus
                .all
                .iter()
                .filter(|peer| gpus.have_nvlink_between(gpu, peer))
                .map(|it| it.index)
                .collect(),
        });
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, value)| {
                VARIABLES.iter().any(|start| name.starts_with(start)) && value.len() <= LONGEST_VALUE
            });
        Facts {
            rangeshim: env!("CARGO_PKG_VERSION"),
            architecture: std::env::consts::ARCH,
            linux: rustix::system::uname().release().to_string_lossy().into_owned(),
            driver: inventory.and_then(|it| it.driver_version.clone()),
            cuda: inventory.map(|it| it.cuda_version.clone()),
            nccl: inventory.and_then(|_| nccl_version_in(&machine::nccl().ok()?).ok()?),
            gpus: gpu_facts.collect(),
            variables: variables.collect(),
        }
    }
}
