//! Describes this process, for the headers and the names of its files.

use std::fs;

use rangeshim_protocol::journal::{self, Origin};

/// Describes this process for the header of a file that it is about to make. `started` is the present time.
pub fn now() -> Origin {
    let line = |path: &str| fs::read_to_string(path).map_or("unknown".into(), |text| text.trim().replace('/', "_"));
    Origin {
        host: line("/proc/sys/kernel/hostname"),
        pid: std::process::id(),
        program: line("/proc/self/comm"),
        started: journal::now(),
        original: None,
    }
}

/// Returns a name that no other file in the run directory has. `number` tells apart the files that one process makes at
/// one time.
pub fn file_name(origin: &Origin, number: usize, extension: &str) -> String {
    format!("{}-{}-{number}-{:x}.{extension}", origin.host, origin.pid, origin.started)
}
