//! Tells from environment variables which NVIDIA profiler the job runs under, and which CUDA settings it has. Each
//! variable is read only once.

use once_cell::race::OnceBool;
use rangeshim_protocol::vars;

/// Whether the job runs under Nsight Compute, which sets one of two variables in the processes that it profiles.
pub fn under_ncu() -> bool {
    static ANSWER: OnceBool = OnceBool::new();
    let signs = ["NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NV_NSIGHT_INJECTION_PORT_BASE"];
    ANSWER.get_or_init(|| signs.into_iter().find_map(vars::get).is_some())
}

pub fn under_nsys() -> bool {
    static ANSWER: OnceBool = OnceBool::new();
    ANSWER.get_or_init(|| vars::get("NSYS_PROFILING_SESSION_ID").is_some())
}

/// Whether the job runs under nsys, with the setting that lets an NVTX range start a capture even if the range's name
/// is not a registered string. The names of our ranges are not registered.
pub fn nsys_captures_by_nvtx() -> bool {
    static ANSWER: OnceBool = OnceBool::new();
    ANSWER
        .get_or_init(|| under_nsys() && vars::get("NSYS_NVTX_PROFILER_REGISTER_ONLY").is_some_and(|value| value == "0"))
}

/// Whether `CUDA_LAUNCH_BLOCKING` is on, so that each launch returns only once its kernel has ended.
pub fn launches_block() -> bool {
    static ANSWER: OnceBool = OnceBool::new();
    ANSWER.get_or_init(|| vars::get("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value != "0"))
}

/// Whether `CUDA_DEVICE_MAX_CONNECTIONS` is 1, as Megatron asks for, so that all streams of a GPU share one hardware
/// queue.
pub fn has_one_queue() -> bool {
    static ANSWER: OnceBool = OnceBool::new();
    ANSWER.get_or_init(|| vars::get("CUDA_DEVICE_MAX_CONNECTIONS").is_some_and(|value| value == "1"))
}
