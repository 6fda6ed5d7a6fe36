//! `rangeshim demo-job`: two real NCCL ranks, each in its own process, or with `--overlap` on its own thread.
//!
//! The command starts rank 0, which makes the communicator's id and starts rank 1 with it.

use std::ffi::c_char;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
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

/// How the three processes talk: the GPUs in use, and NCCL's unique id.
const GPUS: &str = "RANGESHIM_DEMO_GPUS";
const ID: &str = "RANGESHIM_DEMO_ID";

pub fn command(arguments: &cli::DemoJob) -> Result<ExitCode> {
    let Some(gpus) = vars::get(GPUS) else { return launch(arguments) };
    let gpus: usize = gpus.parse()?;
    if arguments.overlap {
        overlap(arguments)?;
    } else if let Some(id) = vars::get(ID) {
        let id: Vec<c_char> = serde_json::from_str(&id)?;
        let line = std::io::stdin().as_fd().try_clone_to_owned()?.into();
        work(1, gpus, Id::uninit(id.as_slice().try_into()?), arguments, line)?;
        return Ok(ExitCode::SUCCESS);
    } else {
        let id = Id::new().map_err(nccl_error)?;
        let (line, its_end) = UnixStream::pair()?;
        let mut peer = rank_process(1, gpus)?
            .stdin(OwnedFd::from(its_end))
            .env(ID, serde_json::to_string(&id.internal()[..])?)
            .spawn()?;
        // If rank 1 fails, rank 0 would wait for it for ever.
        let watcher = std::thread::spawn(move || {
            if !peer.wait().is_ok_and(|status| status.success()) {
                output::say("error: rank 1 of the built-in job failed");
                _ = process::kill_process(process::getpid(), Signal::KILL);
            }
        });
        work(0, gpus, id, arguments, line)?;
        watcher.join().map_err(|_| anyhow!("rank 1 was lost"))?;
    }
    output::result(format!("{} steps on 2 ranks gave the right results\n", arguments.steps))?;
    Ok(ExitCode::SUCCESS)
}

/// Both ranks, as threads of this process.
fn overlap(arguments: &cli::DemoJob) -> Result<()> {
    let version = cudarc::nccl::result::get_nccl_version().map_err(nccl_error)?;
    let (major, minor) = (version / 10_000, version / 100 % 100);
    ensure!(
        (major, minor) >= (2, 30),
        "--overlap needs NCCL 2.30 or later, and this is {major}.{minor}; put a newer one on LD_LIBRARY_PATH"
    );
    let (id, (line, its_end)) = (Id::new().map_err(nccl_error)?, UnixStream::pair()?);
    // If one rank fails, the other would wait for it for ever.
    let work_or_end = |rank, line| {
        if let Err(error) = work(rank, 1, id, arguments, line) {
            output::say(format_args!("error: {error:#}"));
            _ = process::kill_process(process::getpid(), Signal::KILL);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| work_or_end(1, its_end));
        work_or_end(0, line);
    });
    Ok(())
}

fn launch(arguments: &cli::DemoJob) -> Result<ExitCode> {
    let (gpus, nccl) = (machine::gpus()?.min(2), machine::nccl()?);
    // cudarc asks for `libnccl.so`, which only development packages have.
    let name = format!("nccl-{:08x}", crc32fast::hash(nccl.as_os_str().as_bytes()));
    let folder = embedded::with_private_folder(&name, |folder| {
        match std::os::unix::fs::symlink(&nccl, folder.join("libnccl.so")) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    })?;
    let users = vars::path("LD_LIBRARY_PATH");
    let search = std::env::join_paths([folder].into_iter().chain(users.iter().flat_map(std::env::split_paths)))?;
    let mut command = if arguments.overlap { job_process(1)? } else { rank_process(0, gpus as usize)? };
    if arguments.overlap {
        command.env("NCCL_MULTI_RANK_GPU_ENABLE", "1");
    }
    let status = command.env("LD_LIBRARY_PATH", search).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// This command again, in a process that runs one rank or both.
fn job_process(gpus: usize) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(GPUS, gpus.to_string());
    command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    signals::signal_when_we_end(&mut command, Signal::KILL);
    Ok(command)
}

fn rank_process(rank: usize, gpus: usize) -> Result<Command> {
    let mut command = job_process(gpus)?;
    command.env("WORLD_SIZE", "2").env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
    if gpus == 1 {
        // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        command.env("NCCL_HOSTID", format!("rangeshim-demo-{rank}"));
    }
    Ok(command)
}

fn nccl_error(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL returned {:?}; NCCL_DEBUG=WARN shows why", error.0)
}

/// `line` leads to the other rank.
fn work(rank: usize, gpus: usize, id: Id, job: &cli::DemoJob, mut line: UnixStream) -> Result<()> {
    let (steps, share) = (job.steps, job.elements as usize);
    let stream = CudaContext::new(rank % gpus).context("no CUDA context could be made")?.new_stream()?;
    let mine = stream.clone_htod(&vec![rank as f32 + 1.0; share])?;
    let (mut gathered, mut total) = (stream.alloc_zeros::<f32>(2 * share)?, stream.alloc_zeros::<f32>(2 * share)?);
    let mut reduced = stream.alloc_zeros::<f32>(share)?;
    let mut received = [stream.alloc_zeros::<f32>(share)?, stream.alloc_zeros::<f32>(share)?];
    // Only now, because the driver may wait for the whole GPU while it sets up the buffers.
    let comm = Comm::from_rank(stream.clone(), rank, 2, id).map_err(nccl_error)?;
    let mut step = || {
        comm.all_gather(&mine, &mut gathered)?;
        comm.reduce_scatter(&gathered, &mut reduced, &ReduceOp::Sum)?;
        group_start()?;
        for (root, buffer) in received.iter_mut().enumerate() {
            comm.broadcast(Some(&reduced), buffer, root as i32)?;
        }
        group_end()?;
        comm.all_reduce(&gathered, &mut total, &ReduceOp::Sum)
    };
    for _ in 0..steps {
        step().map_err(nccl_error)?;
        stream.synchronize()?;
    }
    // cudarc ends a communicator by aborting it, which would cut off what the peer has yet to receive.
    line.write_all(b".").and_then(|()| line.read_exact(&mut [0])).context("the other rank did not finish")?;
    let expected = [vec![2.0; share], vec![4.0; share]].concat();
    let broadcast = [stream.clone_dtoh(&received[0])?, stream.clone_dtoh(&received[1])?].concat();
    ensure!(
        steps == 0 || (stream.clone_dtoh(&total)? == expected && broadcast == expected),
        "rank {rank} got wrong results"
    );
    Ok(())
}
