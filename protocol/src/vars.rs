//! The environment variables that the library reads.

/// The variable that holds the selectors, which say what calls or kernels to profile.
pub const SELECT: &str = "RANGESHIM_SELECT";
/// The variable that says which ranks to profile, as in `0`, `1,4-6` or `all`.
pub const RANKS: &str = "RANGESHIM_RANKS";
/// The variable that says how a range to profile is shown to a profiler: `profiler`, `nvtx`, `both` or `none`.
pub const MARKER: &str = "RANGESHIM_MARKER";
/// The variable that lists the GPU counters that the job is to collect by itself.
pub const METRICS: &str = "RANGESHIM_METRICS";
/// The variable that asks for separate GPU counters for every distinct recurring NCCL call of the training step.
pub const EACH: &str = "RANGESHIM_EACH";
/// The variable that names the CUPTI library to load.
pub const CUPTI: &str = "RANGESHIM_CUPTI";
/// The variable that asks for the selected NCCL calls to be timed on the GPU, instead of getting profiler ranges.
pub const TIME: &str = "RANGESHIM_TIME";
/// The variable that says how many training steps to trace for `rangeshim explain`.
pub const EXPLAIN: &str = "RANGESHIM_EXPLAIN";
/// The variable that says how long `explain` watches the job.
pub const FOR: &str = "RANGESHIM_FOR";
/// The variable that names a policy file. Settings in other variables override the file's.
pub const POLICY: &str = "RANGESHIM_POLICY";
/// The variable that names the run directory, in which ranks write their journals and results.
pub const DIR: &str = "RANGESHIM_DIR";
/// The variable that says how many of a rank's latest calls its journal holds.
pub const CALLS: &str = "RANGESHIM_CALLS";
/// The variable that asks for every call's place in the job's code, and its NCCL protocol, to be recorded.
pub const SITES: &str = "RANGESHIM_SITES";
/// The variable that names further kernels that wait for peers.
pub const COMM_KERNELS: &str = "RANGESHIM_COMM_KERNELS";
/// The variable that says whether the library acts as NCCL's profiler plugin.
pub const PLUGIN: &str = "RANGESHIM_PLUGIN";
/// The variable that gives this process's rank number. It takes precedence over launchers' variables, such as `RANK`.
pub const RANK: &str = "RANGESHIM_RANK";
/// The variable that says how long the library waits for pending NCCL work before it starts or stops a profiler. The
/// wait is limited because another rank may never enqueue its side of that work.
pub const WAIT: &str = "RANGESHIM_WAIT";
/// The variable that sets how much the library prints: `off`, `warn`, `info` or `debug`.
pub const LOG: &str = "RANGESHIM_LOG";
/// NVTX's own variable, which names the library that gets a job's NVTX calls. Profilers set it. Where none has, it must
/// name our library for us to see the job's ranges.
pub const NVTX_INJECTION: &str = "NVTX_INJECTION64_PATH";

/// Returns the trimmed value of an environment variable. A blank value counts as unset, because launch scripts clear a
/// variable by making it blank.
pub fn get(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Returns the path in an environment variable, which need not be UTF-8. An empty variable counts as unset.
pub fn path(name: &str) -> Option<std::path::PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}
