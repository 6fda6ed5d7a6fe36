//! Describes this process, for the headers and the names of its files.

use std::fs;

use rangeshim_protocol::journal::{self, Origin};

/// Describes this process for the header of a file that it is about to make. `started` is the present time, in
/// nanoseconds since the Unix epoch.
pub fn now() -> Origin {
    // Slashes are replaced because the host's name becomes part of file names.
    let line = |path: &str| fs::read_to_string(path).map_or("unknown".into(), |text| text.trim().replace('/', "_"));
    Origin {
        host: line("/proc/sys/kernel/hostname"),
        pid: std::process::id(),
        program: line("/proc/self/comm"),
        started: journal::now(),
        // `original` is the path of the node-local file from which a file on a network file system is copied. The
        // caller sets it if that applies.
        original: None,
    }
}

/// Returns a name that no other file in the run directory has. `number` tells apart the files that one process makes at
/// one time.
pub fn file_name(origin: &Origin, number: usize, extension: &str) -> String {
    format!("{}-{}-{number}-{:x}.{extension}", origin.host, origin.pid, origin.started)
}
