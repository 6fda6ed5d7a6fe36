//! NCCL's variables for the built-in jobs. A user's shell is set up for their real job: with `NCCL_NET=IB` a job on
//! loopback sockets cannot start, and with `NCCL_COMM_ID` it would call the real job's rank 0.
//!
//! Variables that describe the machine, such as `NCCL_TOPO_FILE` and `NCCL_P2P_DISABLE`, are kept. A variable is set
//! and not removed where it has a neutral value, since only that also overrides NCCL's configuration files.

use std::process::Command;

/// These keep a job on this machine's loopback network.
const LOOPBACK: [(&str, &str); 6] = [
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_OOB_NET_ENABLE", "0"),
    // NCCL's RAS service listens on a fixed port, which a real job may be about to take.
    ("NCCL_RAS_ENABLE", "0"),
];

/// These name the addresses and files of another job.
const OF_ANOTHER_JOB: [&str; 5] =
    ["NCCL_COMM_ID", "NCCL_SOCKET_FAMILY", "NCCL_GRAPH_FILE", "NCCL_GRAPH_DUMP_FILE", "NCCL_TOPO_DUMP_FILE"];

/// These make NCCL run a plain ring, which every collective has on every machine.
const PLAIN_RING: [(&str, &str); 4] =
    [("NCCL_ALGO", "Ring"), ("NCCL_NVLS_ENABLE", "0"), ("NCCL_MNNVL_ENABLE", "0"), ("NCCL_TUNER_PLUGIN", "none")];

/// Keeps the ranks that `command` starts away from the network, and from the addresses and files of other jobs.
pub fn keep_apart(command: &mut Command) {
    command.envs(LOOPBACK);
    for name in OF_ANOTHER_JOB {
        command.env_remove(name);
    }
}

/// The variables that hold NCCL to a ring in one of `protocols`, which is a value for `NCCL_PROTO`.
pub fn plain_ring(protocols: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    PLAIN_RING.into_iter().chain([("NCCL_PROTO", protocols)])
}
