//! Starts the ranks of a built-in job. The command starts itself again for each rank, and environment variables tell
//! the new process which rank it is:
//!
//! ```text
//! rangeshim demo-job       finds NCCL, and chooses the GPUs
//! └─ rank 0                has RANGESHIM_DEMO_GPUS; makes NCCL's unique id
//!    └─ each other rank    has RANGESHIM_DEMO_ID too, and a socket to rank 0 as its standard input
//! ```

use std::ffi::c_char;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow};
use cudarc::nccl::Id;
use cudarc::nccl::result::NcclError;
use rangeshim_protocol::vars;
use rustix::process::{self, Signal};

use super::environment;
use crate::base::{embedded, output};
use crate::launch::signals;
use crate::nvidia::machine;

/// The environment variable that tells a rank's process the job's [`Placement`], as JSON. It is not set in the parent
/// process, which the user starts.
const PLACEMENT_VARIABLE: &str = "RANGESHIM_DEMO_GPUS";
/// The variable in which rank 0 passes NCCL's unique id to the other ranks, as JSON.
const NCCL_ID_VARIABLE: &str = "RANGESHIM_DEMO_ID";

/// Where a job's ranks run.
#[derive(serde::Deserialize, serde::Serialize)]
pub struct Placement {
    /// The GPU of each rank, by CUDA's numbers.
    pub gpus: Vec<usize>,
    /// Whether NCCL is to believe that each rank is on a host of its own. It then sends all data through the host's
    /// memory and loopback sockets. Without this, it refuses two processes on one GPU.
    pub as_separate_hosts: bool,
}

impl Placement {
    /// The placement that this process was started with, or `None` in the process that the user has started.
    pub fn inherited() -> Result<Option<Placement>> {
        Ok(vars::get(PLACEMENT_VARIABLE).map(|json| serde_json::from_str(&json)).transpose()?)
    }

    /// The command that runs our own command line again, as a child process that runs ranks. The child's NCCL uses only
    /// the loopback network, and the child is killed when this process ends.
    pub fn worker_command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).env(PLACEMENT_VARIABLE, serde_json::to_string(self)?);
        environment::keep_apart(&mut command);
        signals::signal_when_we_end(&mut command, Signal::KILL);
        Ok(command)
    }

    /// The command that starts one rank, with the variables that torchrun would give it.
    pub fn rank_command(&self, rank: usize) -> Result<Command> {
        let mut command = self.worker_command()?;
        command.env("WORLD_SIZE", self.gpus.len().to_string());
        command.env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
        if self.as_separate_hosts {
            command.env("NCCL_HOSTID", format!("rangeshim-demo-{rank}"));
        }
        Ok(command)
    }

    /// Runs `work` as the rank that this process is. Rank 0 first starts the others, and afterwards waits for them.
    /// Returns the rank's number.
    pub fn run_own_rank(&self, work: impl FnOnce(Rank) -> Result<()>) -> Result<usize> {
        let Some(nccl_id_json) = vars::get(NCCL_ID_VARIABLE) else { return self.run_rank_0(work).map(|()| 0) };
        let number: usize = vars::get("RANK").context("RANK is not set")?.parse()?;
        let id_bytes: Vec<c_char> = serde_json::from_str(&nccl_id_json)?;
        let socket = std::io::stdin().as_fd().try_clone_to_owned()?.into();
        work(self.rank(number, Id::uninit(id_bytes.as_slice().try_into()?), vec![socket]))?;
        Ok(number)
    }

    fn run_rank_0(&self, work: impl FnOnce(Rank) -> Result<()>) -> Result<()> {
        let nccl_id = Id::new().map_err(nccl_error)?;
        let mut sockets = Vec::new();
        let mut watchers = Vec::new();
        for number in 1..self.gpus.len() {
            let (own_socket, peer_socket) = UnixStream::pair()?;
            sockets.push(own_socket);
            let mut peer = self
                .rank_command(number)?
                .stdin(OwnedFd::from(peer_socket))
                .env(NCCL_ID_VARIABLE, serde_json::to_string(&nccl_id.internal()[..])?)
                .spawn()?;
            // If a rank fails, rank 0 would wait for it in NCCL for ever. So this thread then kills rank 0, with which
            // the other ranks die.
            watchers.push(std::thread::spawn(move || {
                if !peer.wait().is_ok_and(|status| status.success()) {
                    output::say(format_args!("error: rank {number} of the built-in job failed"));
                    _ = process::kill_process(process::getpid(), Signal::KILL);
                }
            }));
        }
        work(self.rank(0, nccl_id, sockets))?;
        watchers.into_iter().try_for_each(|watcher| watcher.join().map_err(|_| anyhow!("a rank was lost")))
    }

    /// Describes rank `number`. The `sockets` of rank 0 lead to each other rank, and the one of another rank to rank 0.
    pub fn rank(&self, number: usize, nccl_id: Id, sockets: Vec<UnixStream>) -> Rank {
        Rank { number, count: self.gpus.len(), gpu: self.gpus[number], nccl_id, sockets }
    }
}

/// What one rank needs to join its job.
pub struct Rank {
    pub number: usize,
    /// How many ranks the job has.
    pub count: usize,
    pub gpu: usize,
    pub nccl_id: Id,
    sockets: Vec<UnixStream>,
}

impl Rank {
    /// Waits until all ranks have called this, without NCCL or the GPU. Rank 0 answers the others once it has heard
    /// from all of them.
    pub fn meet(&self) -> Result<()> {
        let hear = || self.sockets.iter().try_for_each(|mut socket| socket.read_exact(&mut [0]));
        let tell = || self.sockets.iter().try_for_each(|mut socket| socket.write_all(b"."));
        let outcome = if self.number == 0 { hear().and_then(|()| tell()) } else { tell().and_then(|()| hear()) };
        outcome.context("another rank did not finish")
    }
}

/// Runs the job's first `worker` with NCCL on its library path, and waits for that process to end.
pub fn launch(mut worker: Command) -> Result<ExitCode> {
    let nccl_folder = folder_with_link_to_nccl()?;
    let users_path = vars::path("LD_LIBRARY_PATH");
    let users_folders = users_path.iter().flat_map(std::env::split_paths);
    let library_path = std::env::join_paths([nccl_folder].into_iter().chain(users_folders))?;
    let status = worker.env("LD_LIBRARY_PATH", library_path).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A private folder in which `libnccl.so` is a link to this machine's NCCL. The cudarc crate loads NCCL by that name,
/// which only NCCL's development packages provide.
fn folder_with_link_to_nccl() -> Result<PathBuf> {
    let nccl = machine::nccl()?;
    // The folder is named for a hash of NCCL's path, so a link that an earlier run has left there leads to the same
    // NCCL.
    let folder_name = format!("nccl-{:08x}", crc32fast::hash(nccl.as_os_str().as_bytes()));
    embedded::with_private_folder(&folder_name, |folder| {
        match std::os::unix::fs::symlink(&nccl, folder.join("libnccl.so")) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    })
}

pub fn nccl_error(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL returned {:?}; NCCL_DEBUG=WARN shows why", error.0)
}
