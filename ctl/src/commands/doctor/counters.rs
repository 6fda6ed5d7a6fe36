//! Whether there is a CUPTI, whether this user may read the GPU's counters, and whether another tool has them.

use std::path::Path;

use procfs::process::Process;

use super::{Check, Verdict};

const CAP_SYS_ADMIN: u64 = 1 << 21;
/// Drivers from R565 on accept it in place of `CAP_SYS_ADMIN`.
const CAP_PERFMON: u64 = 1 << 38;

/// Programs that take the counters, and how to get those back.
const HOLDERS: [(&str, &str); 4] = [
    ("nv-hostengine", "pause DCGM with `dcgmi profile --pause`, and resume it afterwards"),
    ("dcgm-exporter", "have the exporter stopped, or its DCGM_FI_PROF_* fields turned off"),
    ("ncu", "wait for that profile to end"),
    ("nsys", "wait for that profile to end, if it samples GPU metrics"),
];

pub fn cupti(given: Option<&Path>) -> Check {
    match crate::nvidia::cupti::find(given) {
        Ok(cupti) => match cupti.check_driver() {
            Ok(()) => Check::new("cupti", Verdict::Ok, cupti.path.display()),
            Err(why) => Check::new("cupti", Verdict::Warning, format!("{}: {why}", cupti.path.display()))
                .fix("run this on a machine with a GPU, or name an older CUPTI"),
        },
        Err(error) if given.is_some() => {
            Check::new("cupti", Verdict::Failed, error).fix("name a libcupti.so or its folder")
        }
        Err(error) => Check::new("cupti", Verdict::Warning, error)
            .fix("only `counters` and `explain` need it, and a job may bring its own"),
    }
}

pub fn permission() -> Check {
    let parameters = std::fs::read_to_string("/proc/driver/nvidia/params").unwrap_or_default();
    let capabilities = Process::myself().and_then(|me| me.status()).map_or(0, |status| status.capeff);
    let contained = ["/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io"];
    judge(&parameters, capabilities, contained.iter().any(|sign| Path::new(sign).exists()))
}

fn judge(parameters: &str, capabilities: u64, in_container: bool) -> Check {
    let check = |status, found| Check::new("permission", status, found);
    let grant = match in_container {
        true => "start the container with --cap-add SYS_ADMIN (in Kubernetes, securityContext.capabilities.add)",
        false => {
            "run under sudo, or have `options nvidia NVreg_RestrictProfilingToAdminUsers=0` put in \
             /etc/modprobe.d and the machine restarted"
        }
    };
    match parameters.lines().find_map(|line| line.strip_prefix("RmProfilingAdminOnly:")).map(str::trim) {
        None => check(Verdict::Skipped, "the driver's settings cannot be read here"),
        Some("0") => check(Verdict::Ok, "every user may read the counters"),
        _ if capabilities & CAP_SYS_ADMIN != 0 => check(Verdict::Ok, "this process has CAP_SYS_ADMIN"),
        _ if capabilities & CAP_PERFMON != 0 => {
            check(Verdict::Warning, "this process has CAP_PERFMON, which only recent drivers accept").fix(grant)
        }
        _ => check(Verdict::Failed, "only administrators may read the counters").fix(grant),
    }
}

/// Nothing tells who holds the counters, so this names those who could.
pub fn holders() -> Check {
    let processes = procfs::process::all_processes().into_iter().flatten().filter_map(|one| one.ok()?.stat().ok());
    let (found, mut fixes): (Vec<_>, Vec<_>) = processes
        .filter_map(|stat| {
            let (name, fix) = HOLDERS.iter().find(|(name, _)| *name == stat.comm)?;
            Some((format!("{name} (pid {})", stat.pid), *fix))
        })
        .unzip();
    fixes.sort_unstable();
    fixes.dedup();
    match found.is_empty() {
        true => Check::new("counters", Verdict::Ok, "no other profiler and no DCGM is among the processes seen here"),
        false => Check::new("counters", Verdict::Warning, format!("they may be held by {}", found.join(", ")))
            .fix(fixes.join("; ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fix_fits_where_we_are() {
        let closed = "ResmanDebugLevel: 4\nRmProfilingAdminOnly: 1\n";
        assert_eq!(judge("RmProfilingAdminOnly: 0", 0, true).status, Verdict::Ok);
        assert_eq!(judge(closed, CAP_SYS_ADMIN, true).status, Verdict::Ok);
        assert_eq!(judge("", 0, true).status, Verdict::Skipped);
        for (in_container, fix) in [(true, "--cap-add SYS_ADMIN"), (false, "RestrictProfilingToAdminUsers=0")] {
            let check = judge(closed, !(CAP_SYS_ADMIN | CAP_PERFMON), in_container);
            assert!(check.status == Verdict::Failed && check.fix.unwrap().contains(fix));
        }
    }
}
