//! `rangeshim demo-job`: two real NCCL ranks, each in its own process, or with `--overlap` on its own thread.

use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaContext;
use cudarc::nccl::{Comm, Id, ReduceOp, group_end, group_start};
use rustix::process::{self, Signal};

use super::environment;
use super::ranks::{self, Placement, Rank, nccl_error};
use crate::base::output;
use crate::cli;
use crate::nvidia::machine;

const RANK_COUNT: usize = 2;

/// Runs `rangeshim demo-job`, a built-in job of two ranks. The process that the user has started only starts this
/// command again for the ranks, and waits.
pub fn command(arguments: &cli::DemoJob) -> Result<ExitCode> {
    let Some(placement) = Placement::inherited()? else { return launch_ranks(arguments) };
    if arguments.overlap {
        run_both_ranks_as_threads(&placement, arguments)?;
    } else if placement.run_own_rank(|rank| run_steps(rank, arguments))? != 0 {
        // The closing message is left to rank 0.
        return Ok(ExitCode::SUCCESS);
    }
    output::result(format!("{} steps on 2 ranks gave the right results\n", arguments.steps))?;
    Ok(ExitCode::SUCCESS)
}

/// Starts the process of rank 0, or with `--overlap` that of both ranks, and waits for that process to end.
fn launch_ranks(arguments: &cli::DemoJob) -> Result<ExitCode> {
    let has_one_gpu = machine::gpus()? == 1;
    let mut worker = if arguments.overlap {
        let mut worker = Placement { gpus: vec![0, 0], as_separate_hosts: false }.worker_command()?;
        // Without this variable, NCCL refuses two ranks on one GPU.
        worker.env("NCCL_MULTI_RANK_GPU_ENABLE", "1");
        worker
    } else {
        let gpus = if has_one_gpu { vec![0, 0] } else { vec![0, 1] };
        Placement { gpus, as_separate_hosts: has_one_gpu }.rank_command(0)?
    };
    if arguments.plain {
        worker.envs(environment::plain_ring("LL,Simple"));
    }
    ranks::launch(worker)
}

/// Runs both ranks as threads of this process on one GPU, so that their kernels overlap. That needs NCCL 2.30 or later.
fn run_both_ranks_as_threads(placement: &Placement, arguments: &cli::DemoJob) -> Result<()> {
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
    // If one rank fails, the other would wait for it in NCCL for ever, so a failure kills the process.
    let run_or_die = |rank, socket| {
        if let Err(error) = run_steps(placement.rank(rank, nccl_id, vec![socket]), arguments) {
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

/// Runs one rank of the built-in job: joins the communicator, runs the steps, and checks what the collectives have
/// computed. With one element for each rank, a step computes:
///
/// ```text
///                  rank 0   rank 1
/// input            1        2
/// all-gather       1 2      1 2
/// reduce-scatter   2        4        of the gathered values
/// two broadcasts   2 4      2 4      of the reduced value, from each rank, in one group
/// all-reduce       2 4      2 4      of the gathered values
/// ```
fn run_steps(rank: Rank, job: &cli::DemoJob) -> Result<()> {
    let elements = job.elements as usize;
    let stream = CudaContext::new(rank.gpu).context("no CUDA context could be made")?.new_stream()?;
    let input = stream.clone_htod(&vec![rank.number as f32 + 1.0; elements])?;
    let mut gathered = stream.alloc_zeros::<f32>(RANK_COUNT * elements)?;
    let mut all_reduced = stream.alloc_zeros::<f32>(RANK_COUNT * elements)?;
    let mut reduced = stream.alloc_zeros::<f32>(elements)?;
    let mut from_each_root = [stream.alloc_zeros::<f32>(elements)?, stream.alloc_zeros::<f32>(elements)?];
    // All GPU buffers are allocated before the communicator is made, because an allocation may wait for the whole GPU
    // to go idle. Later on, the other rank's NCCL kernel could be running there, waiting for this rank.
    let comm = Comm::from_rank(stream.clone(), rank.number, RANK_COUNT, rank.nccl_id).map_err(nccl_error)?;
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
    rank.meet()?;

    let expected = [vec![2.0; elements], vec![4.0; elements]].concat();
    let broadcast = [stream.clone_dtoh(&from_each_root[0])?, stream.clone_dtoh(&from_each_root[1])?].concat();
    ensure!(
        job.steps == 0 || (stream.clone_dtoh(&all_reduced)? == expected && broadcast == expected),
        "rank {} got wrong results",
        rank.number
    );
    Ok(())
}
