//! What to do about ncu's usual errors.

/// A part of ncu's message, and the fix.
const FIXES: [(&str, &str); 7] = [
    (
        "driver resource was unavailable",
        "only one tool can hold a GPU's counters: end other profilers, pause DCGM with `dcgmi profile --pause`, and check \
         your permission to read counters",
    ),
    (
        "ERR_NVGPUCTRPERM",
        "run as root, or have the nvidia module loaded with NVreg_RestrictProfilingToAdminUsers=0; a container needs \
         --cap-add SYS_ADMIN",
    ),
    (
        "failed to connect to the CUDA driver",
        "check that `nvidia-smi` works here, and that no CUDA `stubs` folder is on LD_LIBRARY_PATH",
    ),
    (
        "driver is not compatible",
        "this ncu is newer than the driver; name an older one with --ncu, or update the driver",
    ),
    ("lock file", "another user's ncu has left its lock file behind; set TMPDIR to a folder of your own"),
    ("Unable to access the following", "this GPU does not give those metrics here; leave them out, or use a preset"),
    (
        "application returned an error code",
        "the job failed, or was ended because of an error above; its output is above too",
    ),
];

/// ncu's error, with the fix if one is known.
pub fn explain(error: &str) -> String {
    match FIXES.iter().find(|(sign, _)| error.contains(sign)) {
        Some((_, fix)) => format!("ncu: {error}\n  {fix}"),
        None => format!("ncu: {error}"),
    }
}
