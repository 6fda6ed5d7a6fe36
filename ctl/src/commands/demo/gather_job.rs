//! The hidden command `rangeshim gather-job`: the built-in job that `doctor` measures. It has any number of ranks,
//! which repeat one all-gather, so that it is known what they move. Each rank also says how long that took by its own
//! clock.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use cudarc::driver::CudaContext;
use cudarc::nccl::Comm;
use serde::{Deserialize, Serialize};

use super::ranks::{self, Placement, Rank, nccl_error};
use crate::base::output;
use crate::cli;

/// The line of JSON that each rank prints at its end.
#[derive(Deserialize, Serialize)]
pub struct OwnTime {
    pub rank: usize,
    /// The time on the host from before the first of the `--calls` until the GPU had finished the last.
    pub elapsed_ns: u64,
    /// The part of that time in which the host made the calls. Only then can the GPU have run out of work.
    pub calling_ns: u64,
}

/// Runs `rangeshim gather-job`. The process that `doctor` has started only starts this command again for the ranks.
pub fn command(arguments: &cli::GatherJob) -> Result<ExitCode> {
    let Some(placement) = Placement::inherited()? else {
        let placement = Placement { gpus: arguments.gpus.clone(), as_separate_hosts: arguments.as_separate_hosts };
        return ranks::launch(placement.rank_command(0)?);
    };
    placement.run_own_rank(|rank| run_calls(rank, arguments))?;
    Ok(ExitCode::SUCCESS)
}

/// Runs one rank: one all-gather in which NCCL makes its connections, and then the `--calls` that are timed.
fn run_calls(rank: Rank, job: &cli::GatherJob) -> Result<()> {
    let context = CudaContext::new(rank.gpu).context("no CUDA context could be made")?;
    // cudarc would record events of its own between the calls, to order the uses of a buffer across streams.
    // SAFETY: each buffer is used on one stream only, which is idle before the buffer is freed.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    // SAFETY: the buffers are never read by the host, and NCCL only copies their bytes, so they need no values.
    let (input, mut gathered) =
        unsafe { (stream.alloc::<u8>(job.bytes)?, stream.alloc::<u8>(rank.count * job.bytes)?) };
    let comm = Comm::from_rank(stream.clone(), rank.number, rank.count, rank.nccl_id).map_err(nccl_error)?;
    let mut own_time = OwnTime { rank: rank.number, elapsed_ns: 0, calling_ns: 0 };
    // Our library takes milliseconds to name a stack that it has not seen, in which the GPU would idle. So the first
    // call is made from the same place as the others, and `black_box` keeps the compiler from making two places of it.
    for &calls in std::hint::black_box([1, job.calls].as_slice()) {
        rank.meet()?;
        let start = Instant::now();
        for _ in 0..calls {
            comm.all_gather(&input, &mut gathered).map_err(nccl_error)?;
            if job.one_by_one {
                stream.synchronize()?;
                rank.meet()?;
            }
        }
        own_time.calling_ns = start.elapsed().as_nanos() as u64;
        stream.synchronize()?;
        own_time.elapsed_ns = start.elapsed().as_nanos() as u64;
    }
    // Dropping `comm` aborts the communicator, which would cut off whatever another rank has yet to receive.
    rank.meet()?;
    output::result(serde_json::to_string(&own_time)? + "\n")
}
