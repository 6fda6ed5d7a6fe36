//! `cargo bench --bench scale`: how `report` and `status` fare on the generated run directories of
//! 1,000 and of 10,000 ranks, and of a long run. It needs no GPU, and 7 GB under `target/`.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::{Details, Identity, Journal, Origin, Pause, Streams};
use rangeshim_protocol::times::{self, Header, LaunchKind, Sample};
use rangeshim_protocol::{Call, Dtype, Op, Site};

const MOST_SECONDS: f64 = 10.0;
const MOST_MIB: i64 = 1024;
const MOST_RATIO: f64 = 12.0;

/// Each rank's calls, which fill its ring, and how many of them it has timed.
const CALLS: u64 = 2500;
const TIMED: u64 = 240;

/// The calls of each rank in the long run, which are all timed.
const LONG_RUN: u64 = 2_000_000;

/// The rank that has stopped before its last calls, and for which all others wait.
const CULPRIT: u32 = 77;

/// A rank of a job with three crossed groups: 8 neighbours, every 8th of 200 ranks, and every 200th of all.
/// Eight ranks are in all three together, and make the long run.
fn write_rank(run: &Path, rank: u32, world: u32) -> std::io::Result<()> {
    let mut journal = Journal::in_memory(Journal::DEFAULT_CALLS).ok_or(std::io::ErrorKind::OutOfMemory)?;
    let (host, mut lines) = (format!("node{}", rank / 8), Vec::new());
    journal.begin(&Origin { host: host.clone(), pid: rank, program: "python".into(), started: 1, original: None });
    journal
        .set_identity(&Identity { rank, local_rank: rank % 8, world_size: Some(world), source: "RANK".into() }, true);
    journal.set_selection(&"count=all".parse().map_err(std::io::Error::other)?);
    journal.count_timed(0);
    journal.set_gpu(u128::from(rank) + 1);
    journal.begin_pulse(2, 0, 1);
    let comms = [
        (100_000 + u64::from(rank % 200), world / 200, rank / 200),
        (1000 + u64::from(rank / 8), 8, rank % 8),
        (10_000 + u64::from(rank / 200 * 8 + rank % 8), 25, rank % 200 / 8),
    ];
    let (comms, calls, timed) = match world {
        8 => ([1, 2, 3].map(|id| (id, 8, rank)), LONG_RUN, LONG_RUN),
        _ => (comms, CALLS, TIMED),
    };
    let name = format!("{host}-{rank}-0-1");
    let slots = [0, 1, 2].map(|index| journal.add_comm(index, comms[index as usize].0, ""));
    for (slot, (_, nranks, place)) in slots.into_iter().zip(comms) {
        journal.set_comm_shape(slot, nranks, place);
    }
    times::append(
        &Header { format: times::FORMAT, host, pid: rank, rank, journal: Some(1), request: None, began: 1 },
        &mut lines,
    );
    for number in 0..if rank == CULPRIT { calls - 12 } else { calls } {
        let (kind, comm) = (number % 12, number as usize % 3);
        let (op, (comm_id, nranks, _)) = ([Op::AllGather, Op::AllReduce, Op::ReduceScatter][comm], comms[comm]);
        let call = Call {
            op,
            size: Some(1 << (16 + kind)),
            dtype: Dtype::from_nccl(9),
            comm: comm as u32,
            nranks,
            peer: None,
        };
        journal.tally(&call);
        journal.log_call(
            slots[comm],
            &call,
            number / 3,
            &Details { time: 1 + number * 9_000_000, ..Details::default() },
        );
        if number == kind {
            times::append(
                &LaunchKind {
                    call: call.without_size(),
                    comm_id,
                    calls: 1,
                    mixed: false,
                    uneven: false,
                    graph: false,
                    graph_kernels: 0,
                    kernel: "ncclDevKernel".into(),
                    site: Some(Site {
                        file: "/home/run/train.py".into(),
                        line: Some(42),
                        function: "step".into(),
                        via: None,
                    }),
                    choice: None,
                    polled: false,
                    thread: 0,
                },
                &mut lines,
            );
        }
        if number < timed {
            let waited = if rank == 7 { 0 } else { 300_000 + u64::from(rank) };
            times::append(
                &Sample {
                    kind: kind as u32,
                    sequence: number / 3,
                    start: number as i64 * 9_000_000 - waited as i64,
                    time: (2000 << kind) + waited,
                    size: call.size,
                    extra: None,
                },
                &mut lines,
            );
        }
    }
    let streams = if rank == CULPRIT { Streams::Idle } else { Streams::Busy };
    journal.set_pause(journal.activity(), Pause { length: Duration::from_secs(9), streams, ..Pause::default() });
    fs::write(run.join(format!("{name}.journal")), journal.bytes())?;
    fs::write(run.join(times::FOLDER).join(format!("{name}.{}", times::EXTENSION)), lines)
}

/// The seconds and the peak MiB of one command.
fn measure(arguments: &[&str], run: &Path) -> std::io::Result<(f64, i64)> {
    let start = Instant::now();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rangeshim"));
    let pid = command.args(arguments).arg(run).stdout(Stdio::null()).spawn()?.id();
    // SAFETY: `rusage` is plain data, and both it and `status` are valid to write.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed());
        libc::wait4(pid as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    assert_eq!(status, 0, "rangeshim {arguments:?} failed");
    Ok((start.elapsed().as_secs_f64(), usage.ru_maxrss >> 10))
}

fn main() -> std::io::Result<ExitCode> {
    let generate = |world: u32| {
        let run = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        fs::create_dir(run.path().join(times::FOLDER))?;
        (0..world).try_for_each(|rank| write_rank(run.path(), rank, world)).map(|()| run)
    };
    let (runs, mut met) = ([generate(1000)?, generate(10_000)?], true);
    // Writing those out would otherwise compete with the first commands.
    rustix::fs::sync();
    let status = Command::new(env!("CARGO_BIN_EXE_rangeshim"))
        .args(["status", "--format", "json"])
        .arg(runs[1].path())
        .output()?;
    let verdicts = serde_json::from_slice::<serde_json::Value>(&status.stdout)?["verdicts"].take();
    let found: Vec<_> = verdicts
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| (it["culprits"].clone(), it["waiting"].as_array().map(Vec::len)))
        .collect();
    assert_eq!(found, [(serde_json::json!([CULPRIT]), Some(9999))]);
    println!("{:24}{:>14}{:>14}{:>8}{:>10}", "best of 7", "1,000 ranks", "10,000 ranks", "ratio", "peak");
    for arguments in [&["status"][..], &["report"], &["report", "--format", "json"], &["report", "--format", "html"]] {
        let mut best = [(f64::MAX, 0); 2];
        for (at, run) in runs.iter().enumerate().cycle().take(14) {
            let (seconds, peak) = measure(arguments, run.path())?;
            best[at] = (best[at].0.min(seconds), best[at].1.max(peak));
        }
        let [(small, _), (large, peak)] = best;
        println!("{:24}{small:>12.2} s{large:>12.2} s{:>8.1}{peak:>6} MiB", arguments.join(" "), large / small);
        met &= large < MOST_SECONDS && peak < MOST_MIB && large / small <= MOST_RATIO;
    }
    let long_run = generate(8)?;
    let (seconds, peak) = measure(&["report"], long_run.path())?;
    println!("report of 8 ranks with {LONG_RUN} timed calls each: {seconds:.2} s and {peak} MiB");
    met &= seconds < MOST_SECONDS;
    println!(
        "The goal of under {MOST_SECONDS} s, under {MOST_MIB} MiB and a ratio of {MOST_RATIO} at most is {}.",
        if met { "met" } else { "MISSED" }
    );
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
