//! Checks whether there is a CUPTI, whether this user may read the GPU's counters, and whether another tool
//! may be using them.

use std::path::Path;

use procfs::process::Process;

use super::check::{Check, Verdict};

/// The bit in a process's Linux capabilities that lets it read GPU counters where only administrators may.
const CAP_SYS_ADMIN: u64 = 1 << 21;
/// The bit of a Linux capability that NVIDIA's drivers from R565 on accept for counters, in place of `CAP_SYS_ADMIN`.
const CAP_PERFMON: u64 = 1 << 38;

/// Programs that can hold a GPU's counters, each with the advice on how to get the counters back from it.
const COUNTER_USERS: [(&str, &str); 4] = [
    ("nv-hostengine", "pause DCGM with `dcgmi profile --pause`, and resume it afterwards"),
    ("dcgm-exporter", "have the exporter stopped, or its DCGM_FI_PROF_* fields turned off"),
    ("ncu", "wait for that profile to end"),
    ("nsys", "wait for that profile to end, if it samples GPU metrics"),
];

/// One of these paths exists inside a container of Docker, Podman or Kubernetes.
const SIGNS_OF_A_CONTAINER: [&str; 3] = ["/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io"];

/// Where this process runs, which decides how it can be given permission to read counters.
#[derive(Clone, Copy)]
enum Environment {
    Host,
    Container,
}

/// Checks that a CUPTI can be found and works with this driver. A missing CUPTI is just a warning, unless the user has
/// named one with `given_path`.
pub fn check_cupti(given_path: Option<&Path>) -> Check {
    match crate::nvidia::cupti::find(given_path) {
        Ok(cupti) => match cupti.check_driver() {
            Ok(()) => Check::new("cupti", Verdict::Ok, cupti.path.display()),
            Err(why) => Check::new("cupti", Verdict::Warning, format!("{}: {why}", cupti.path.display()))
                .with_fix("run this on a machine with a GPU, or name an older CUPTI"),
        },
        Err(error) if given_path.is_some() => {
            Check::new("cupti", Verdict::Failed, error).with_fix("name a libcupti.so or its folder")
        }
        Err(error) => Check::new("cupti", Verdict::Warning, error)
            .with_fix("only `counters` and `explain` need it, and a job may bring its own"),
    }
}

/// Checks whether the driver's settings and this process's capabilities allow it to read the GPU's counters.
pub fn check_permission() -> Check {
    let driver_parameters = std::fs::read_to_string("/proc/driver/nvidia/params").unwrap_or_default();
    let capabilities = Process::myself().and_then(|process| process.status()).map_or(0, |status| status.capeff);
    let is_in_container = SIGNS_OF_A_CONTAINER.iter().any(|sign| Path::new(sign).exists());
    let environment = if is_in_container { Environment::Container } else { Environment::Host };
    judge_permission(&driver_parameters, capabilities, environment)
}

/// Decides whether a process with these Linux `capabilities` may read GPU counters, and if not, how it can be allowed
/// to. `driver_parameters` is the text of `/proc/driver/nvidia/params`.
fn judge_permission(driver_parameters: &str, capabilities: u64, environment: Environment) -> Check {
    let check = |status, found| Check::new("permission", status, found);
    let how_to_allow = match environment {
        Environment::Container => {
            "start the container with --cap-add SYS_ADMIN (in Kubernetes, securityContext.capabilities.add)"
        }
        Environment::Host => {
            "run under sudo, or have `options nvidia NVreg_RestrictProfilingToAdminUsers=0` put in \
             /etc/modprobe.d and the machine restarted"
        }
    };
    // This setting of the driver is 0 if all users may read counters. With any other value they need a capability.
    let admin_only = driver_parameters.lines().find_map(|line| line.strip_prefix("RmProfilingAdminOnly:"));
    match admin_only.map(str::trim) {
        None => check(Verdict::Skipped, "the driver's settings cannot be read here"),
        Some("0") => check(Verdict::Ok, "every user may read the counters"),
        _ if capabilities & CAP_SYS_ADMIN != 0 => check(Verdict::Ok, "this process has CAP_SYS_ADMIN"),
        _ if capabilities & CAP_PERFMON != 0 => {
            check(Verdict::Warning, "this process has CAP_PERFMON, which only recent drivers accept")
                .with_fix(how_to_allow)
        }
        _ => check(Verdict::Failed, "only administrators may read the counters").with_fix(how_to_allow),
    }
}

/// Warns of running programs, such as DCGM, that may hold the GPU's counters. The driver does not say who holds them,
/// so this goes by the names of processes.
pub fn check_other_users() -> Check {
    let processes = procfs::process::all_processes().into_iter().flatten();
    let mut suspects = Vec::new();
    let mut fixes = Vec::new();
    for stat in processes.filter_map(|process| process.ok()?.stat().ok()) {
        if let Some((name, fix)) = COUNTER_USERS.iter().find(|(name, _)| *name == stat.comm) {
            suspects.push(format!("{name} (pid {})", stat.pid));
            fixes.push(*fix);
        }
    }
    if suspects.is_empty() {
        return Check::new("counters", Verdict::Ok, "no other profiler and no DCGM is among the processes seen here");
    }
    fixes.sort_unstable();
    fixes.dedup();
    Check::new("counters", Verdict::Warning, format!("the GPU's counters may be held by {}", suspects.join(", ")))
        .with_fix(fixes.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fix_fits_where_we_are() {
        let closed = "ResmanDebugLevel: 4\nRmProfilingAdminOnly: 1\n";
        assert_eq!(judge_permission("RmProfilingAdminOnly: 0", 0, Environment::Container).status, Verdict::Ok);
        assert_eq!(judge_permission(closed, CAP_SYS_ADMIN, Environment::Container).status, Verdict::Ok);
        assert_eq!(judge_permission("", 0, Environment::Container).status, Verdict::Skipped);
        for (environment, fix) in
            [(Environment::Container, "--cap-add SYS_ADMIN"), (Environment::Host, "RestrictProfilingToAdminUsers=0")]
        {
            let check = judge_permission(closed, !(CAP_SYS_ADMIN | CAP_PERFMON), environment);
            assert!(check.status == Verdict::Failed && check.fix.unwrap().contains(fix));
        }
    }
}
