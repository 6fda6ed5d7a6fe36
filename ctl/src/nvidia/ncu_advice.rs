//! What to do about ncu's usual errors.

/// ncu's usual errors, each as a part of its message and our advice for it. The first entry that matches is used.
const FIXES: [(&str, &str); 9] = [
    // The ncu releases of 2023 have one message for both a missing permission and counters that are in use.
    (
        "unavailable or the user does not have permission",
        "run as root, or have the nvidia module loaded with NVreg_RestrictProfilingToAdminUsers=0; a container needs \
         --cap-add SYS_ADMIN. If you may read counters, end other profilers, and pause DCGM with `dcgmi profile --pause`",
    ),
    ("Counters on the target vGPU", "have profiling turned on for this virtual GPU in its hypervisor"),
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

/// Formats an error message of ncu's for the user, with a line of advice if the error is a known one.
pub fn explain(error: &str) -> String {
    match FIXES.iter().find(|(sign, _)| error.contains(sign)) {
        Some((_, fix)) => format!("ncu: {error}\n  {fix}"),
        None => format!("ncu: {error}"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_releases_words_for_a_missing_permission_get_its_fix() {
        let denied = "user does not have permission to access NVIDIA GPU Performance Counters";
        let of_2023 = format!("Profiling failed because a driver resource was unavailable or the {denied}.");
        for error in [of_2023, format!("ERR_NVGPUCTRPERM - The {denied} on the target device 0.")] {
            assert!(super::explain(&error).contains("NVreg_RestrictProfilingToAdminUsers=0"), "{error}");
        }
    }
}
