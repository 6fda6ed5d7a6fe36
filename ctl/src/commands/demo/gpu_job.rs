//! `rangeshim demo-job`: two real NCCL ranks, each in its own process, or with `--overlap` on its own thread.
//!
//! The command starts itself again for each rank, and environment variables tell the new process which rank it is:
//!
//! ```text
//! rangeshim demo-job       finds NCCL and counts the GPUs
//! └─ rank 0                has RANGESHIM_DEMO_GPUS; makes NCCL's unique id
//!    └─ rank 1             has RANGESHIM_DEMO_ID too
//! ```

use std::ffi::c_char;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::CudaContext;
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id, ReduceOp, group_end, group_start};
use rangeshim_protocol::vars;
use rustix::process::{self, Signal};

use crate::base::{embedded, output};
use crate::cli;
use crate::launch::signals;
use crate::nvidia::machine;

/// The environment variable that tells a rank's process how many GPUs the job uses. It is not set in the parent
/// process, which the user starts.
const GPU_COUNT_VARIABLE: &str = "RANGESHIM_DEMO_GPUS";
/// The variable in which rank 0 passes NCCL's unique id to rank 1, as JSON.
const NCCL_ID_VARIABLE: &str = "RANGESHIM_DEMO_ID";

const RANK_COUNT: usize = 2;

/// Runs `rangeshim demo-job`, a built-in job of two ranks. The program starts itself again for the ranks, and
/// environment variables tell each process its part:
///
/// - No GPU count: the process that the user started, which only starts rank 0's process and waits for it.
/// - A GPU count and `--overlap`: both ranks, as threads.
/// - A GPU count and NCCL's unique id: rank 1, which leaves the closing message to rank 0.
/// - A GPU count alone: rank 0, which makes the id and starts rank 1.
pub fn command(arguments: &cli::DemoJob) -> Result<ExitCode> {
    let Some(gpu_count) = vars::get(GPU_COUNT_VARIABLE) else { return launch_ranks(arguments) };
    let gpu_count: usize = gpu_count.parse()?;
    if arguments.overlap {
        run_both_ranks_as_threads(arguments)?;
    } else if let Some(nccl_id_json) = vars::get(NCCL_ID_VARIABLE) {
        run_rank_1(gpu_count, &nccl_id_json, arguments)?;
        return Ok(ExitCode::SUCCESS);
    } else {
        run_rank_0(gpu_count, arguments)?;
    }
    output::result(format!("{} steps on 2 ranks gave the right results\n", arguments.steps))?;
    Ok(ExitCode::SUCCESS)
}

/// Makes NCCL's unique id, starts the process of rank 1 with it, and runs rank 0 in this process.
fn run_rank_0(gpu_count: usize, arguments: &cli::DemoJob) -> Result<()> {
    let nccl_id = Id::new().map_err(nccl_error)?;
    // The two ranks use this socket pair for a barrier after their last step. Rank 1's process gets one socket as its
    // standard input.
    let (own_socket, peer_socket) = UnixStream::pair()?;
    let mut peer = rank_command(1, gpu_count)?
        .stdin(OwnedFd::from(peer_socket))
        .env(NCCL_ID_VARIABLE, serde_json::to_string(&nccl_id.internal()[..])?)
        .spawn()?;
    // If rank 1 fails, rank 0 would wait for it in NCCL for ever, so this thread then kills rank 0.
    let peer_watcher = std::thread::spawn(move || {
        if !peer.wait().is_ok_and(|status| status.success()) {
            output::say("error: rank 1 of the built-in job failed");
            _ = process::kill_process(process::getpid(), Signal::KILL);
        }
    });
    run_steps(0, gpu_count, nccl_id, arguments, own_socket)?;
    peer_watcher.join().map_err(|_| anyhow!("rank 1 was lost"))
}

/// Runs rank 1 in this process, whose standard input is a socket to rank 0.
fn run_rank_1(gpu_count: usize, nccl_id_json: &str, arguments: &cli::DemoJob) -> Result<()> {
    let id_bytes: Vec<c_char> = serde_json::from_str(nccl_id_json)?;
    let socket = std::io::stdin().as_fd().try_clone_to_owned()?.into();
    run_steps(1, gpu_count, Id::uninit(id_bytes.as_slice().try_into()?), arguments, socket)
}

/// Runs both ranks as threads of this process on one GPU, so that their kernels overlap. That needs NCCL 2.30 or later.
fn run_both_ranks_as_threads(arguments: &cli::DemoJob) -> Result<()> {
    // NCCL gives its version as one number, such as 23004 for 2.30.4.
    let version = cudarc::nccl::result::get_nccl_version().map_err(nccl_error)?;
    let major = version / 10_000;
    let minor = version / 100 % 100;
    ensure!(
        (major, minor) >= (2, 30),
        "--overlap needs NCCL 2.30 or later, and this is {major}.{minor}; put a newer one on LD_LIBRARY_PATH"
    );
    let nccl_id = Id::new().map_err(nccl_error)?;
    let (socket_of_rank_0, socket_of_rank_1) = UnixStream::pair()?;
    let gpu_count = 1;
    // If one rank fails, the other would wait for it in NCCL for ever, so a failure kills the process.
    let run_or_die = |rank, socket| {
        if let Err(error) = run_steps(rank, gpu_count, nccl_id, arguments, socket) {
            output::say(format_args!("error: {error:#}"));
            _ = process::kill_process(process::getpid(), Signal::KILL);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run_or_die(1, socket_of_rank_1));
        run_or_die(0, socket_of_rank_0);
    });
    Ok(())
}

/// Starts the process of rank 0, or with `--overlap` that of both ranks, with NCCL on its library path, and waits for
/// that process to end.
fn launch_ranks(arguments: &cli::DemoJob) -> Result<ExitCode> {
    let gpu_count = (machine::gpus()? as usize).min(RANK_COUNT);
    let nccl_folder = folder_with_link_to_nccl()?;
    let users_path = vars::path("LD_LIBRARY_PATH");
    let users_folders = users_path.iter().flat_map(std::env::split_paths);
    let library_path = std::env::join_paths([nccl_folder].into_iter().chain(users_folders))?;
    let mut command = if arguments.overlap { worker_command(1)? } else { rank_command(0, gpu_count)? };
    if arguments.overlap {
        // Without this variable, NCCL refuses two ranks on one GPU.
        command.env("NCCL_MULTI_RANK_GPU_ENABLE", "1");
    }
    let status = command.env("LD_LIBRARY_PATH", library_path).status()?;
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

/// The command that runs `rangeshim demo-job` again, as a child process that runs ranks on `gpu_count` GPUs. The
/// child's NCCL uses only the loopback network, and the child is killed when this process ends.
fn worker_command(gpu_count: usize) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(GPU_COUNT_VARIABLE, gpu_count.to_string());
    command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    signals::signal_when_we_end(&mut command, Signal::KILL);
    Ok(command)
}

/// The command that starts one rank of the built-in job, with the variables that torchrun would give that rank.
fn rank_command(rank: usize, gpu_count: usize) -> Result<Command> {
    let mut command = worker_command(gpu_count)?;
    command.env("WORLD_SIZE", RANK_COUNT.to_string()).env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
    if gpu_count == 1 {
        // NCCL refuses two ranks on one GPU. Giving each rank its own host id makes NCCL believe that they are on
        // different hosts, which avoids that check.
        command.env("NCCL_HOSTID", format!("rangeshim-demo-{rank}"));
    }
    Ok(command)
}

fn nccl_error(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL returned {:?}; NCCL_DEBUG=WARN shows why", error.0)
}

/// Runs one rank of the built-in job: joins the communicator, runs the steps, and checks what the collectives have
/// computed. `peer_socket` leads to the other rank. With one element for each rank, a step computes:
///
/// ```text
///                  rank 0   rank 1
/// input            1        2
/// all-gather       1 2      1 2
/// reduce-scatter   2        4        of the gathered values
/// two broadcasts   2 4      2 4      of the reduced value, from each rank, in one group
/// all-reduce       2 4      2 4      of the gathered values
/// ```
fn run_steps(
    rank: usize,
    gpu_count: usize,
    nccl_id: Id,
    job: &cli::DemoJob,
    mut peer_socket: UnixStream,
) -> Result<()> {
    let elements = job.elements as usize;
    let stream = CudaContext::new(rank % gpu_count).context("no CUDA context could be made")?.new_stream()?;
    let input = stream.clone_htod(&vec![rank as f32 + 1.0; elements])?;
    let mut gathered = stream.alloc_zeros::<f32>(RANK_COUNT * elements)?;
    let mut all_reduced = stream.alloc_zeros::<f32>(RANK_COUNT * elements)?;
    let mut reduced = stream.alloc_zeros::<f32>(elements)?;
    let mut from_each_root = [stream.alloc_zeros::<f32>(elements)?, stream.alloc_zeros::<f32>(elements)?];
    // All GPU buffers are allocated before the communicator is made, because an allocation may wait for the whole GPU
    // to go idle. Later on, the other rank's NCCL kernel could be running there, waiting for this rank.
    let comm = Comm::from_rank(stream.clone(), rank, RANK_COUNT, nccl_id).map_err(nccl_error)?;
    let mut enqueue_step = || {
        comm.all_gather(&input, &mut gathered)?;
        comm.reduce_scatter(&gathered, &mut reduced, &ReduceOp::Sum)?;
        group_start()?;
        for (root, buffer) in from_each_root.iter_mut().enumerate() {
            comm.broadcast(Some(&reduced), buffer, root as i32)?;
        }
        group_end()?;
        comm.all_reduce(&gathered, &mut all_reduced, &ReduceOp::Sum)
    };
    for _ in 0..job.steps {
        enqueue_step().map_err(nccl_error)?;
        stream.synchronize()?;
    }
    // Dropping `comm` aborts the communicator, which would cut off whatever the other rank has yet to receive.
    wait_for_the_other_rank(&mut peer_socket).context("the other rank did not finish")?;

    let expected = [vec![2.0; elements], vec![4.0; elements]].concat();
    let broadcast = [stream.clone_dtoh(&from_each_root[0])?, stream.clone_dtoh(&from_each_root[1])?].concat();
    ensure!(
        job.steps == 0 || (stream.clone_dtoh(&all_reduced)? == expected && broadcast == expected),
        "rank {rank} got wrong results"
    );
    Ok(())
}

/// A barrier between the two ranks, which neither passes before both have run all their steps. It is needed because
/// cudarc ends a communicator by aborting it, which would cut off what the other rank has yet to receive.
fn wait_for_the_other_rank(peer_socket: &mut UnixStream) -> std::io::Result<()> {
    peer_socket.write_all(b".")?;
    peer_socket.read_exact(&mut [0])
}
