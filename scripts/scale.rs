//! `cargo bench --bench scale`: how `report` and `status` fare on the generated run directories of
//! 1,000 and of 10,000 ranks, of a long run, and of real runs of `explain` that are copied to 1,000 ranks. It needs no
//! GPU, and 7 GB under `target/`. With the argument `explain`, it measures only the last.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use rangeshim_protocol::hosts::HostRecord;
use rangeshim_protocol::journal::{Details, Identity, Journal, Origin, Pause, Streams};
use rangeshim_protocol::times::{self, Header, LaunchKind, Sample};
use rangeshim_protocol::trace::{self, Window};
use rangeshim_protocol::{Call, Dtype, Op, Site, files};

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
    let mut journal = begin_journal(rank, world)?;
    let (host, mut lines) = (host_of(rank), Vec::new());
    journal.set_selection(&"count=all".parse().map_err(std::io::Error::other)?);
    journal.count_timed(0);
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
                        inside: None,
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
                    layer: None,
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
    save_rank(run, rank, &mut journal, &lines)
}

fn host_of(rank: u32) -> String {
    format!("node{}", rank / 8)
}

fn begin_journal(rank: u32, world: u32) -> std::io::Result<Box<Journal>> {
    let journal = Journal::in_memory(Journal::DEFAULT_CALLS).ok_or(std::io::ErrorKind::OutOfMemory)?;
    journal.begin(&Origin { host: host_of(rank), pid: rank, program: "python".into(), started: 1, original: None });
    let identity = Identity { rank, local_rank: rank % 8, world_size: Some(world), source: "RANK".into() };
    journal.set_identity(&identity, true);
    journal.set_gpu(u128::from(rank) + 1);
    Ok(journal)
}

/// Writes a rank's journal, and the `lines` of its file of times.
fn save_rank(run: &Path, rank: u32, journal: &mut Journal, lines: &[u8]) -> std::io::Result<()> {
    let name = format!("{}-{rank}-0-1", host_of(rank));
    fs::write(run.join(format!("{name}.journal")), journal.bytes())?;
    fs::write(run.join(times::FOLDER).join(format!("{name}.{}", times::EXTENSION)), lines)
}

/// The runs in `tests/real-runs` that have the largest trace, the most timed calls, and the most kernels of FSDP.
const REAL_RUNS: [&str; 3] = ["lightning_ddp-item", "jax_sharded-none", "titan-none"];
const COPIED_RANKS: u32 = 1000;

/// Makes a run of [`COPIED_RANKS`] ranks in `run`, which take turns at the times and traces of the two in `real`.
fn copy_ranks(real: &Path, run: &Path) -> std::io::Result<()> {
    let window: Window = trace::read(&real.join(trace::FOLDER).join(trace::CURRENT))?;
    let [real_traces, traces] = [real, run].map(|folder| folder.join(trace::FOLDER));
    fs::create_dir_all(run.join(times::FOLDER))?;
    window.post(&traces, u64::MAX)?;
    for (first, file) in (0..).zip(files::with_extension(&real.join(times::FOLDER), times::EXTENSION)?) {
        let header = times::read_header(&file)?.ok_or(std::io::ErrorKind::UnexpectedEof)?;
        let mut comms = BTreeMap::new();
        times::read(&file, &mut HostRecord::default(), &mut Vec::new(), &mut |_, kinds, sample| {
            let kind = &kinds[sample.kind as usize];
            comms.insert(kind.comm_id, Call { nranks: COPIED_RANKS, ..kind.call });
        })?;
        let text = fs::read_to_string(&file)?.replace("\"nranks\":2,", &format!("\"nranks\":{COPIED_RANKS},"));
        let after_the_header = text.split_once('\n').map_or("", |(_, rest)| rest);
        for rank in (first..COPIED_RANKS).step_by(2) {
            let mut journal = begin_journal(rank, COPIED_RANKS)?;
            for (id, call) in &comms {
                journal.set_comm_shape(journal.add_comm(call.comm, *id, ""), COPIED_RANKS, rank);
                journal.tally(call);
            }
            let (host, mut lines) = (host_of(rank), Vec::new());
            fs::copy(window.trace_in(&real_traces, &header.host, header.pid), window.trace_in(&traces, &host, rank))?;
            times::append(&Header { host, pid: rank, rank, journal: Some(1), ..header.clone() }, &mut lines);
            lines.extend(after_the_header.bytes());
            save_rank(run, rank, &mut journal, &lines)?;
        }
    }
    Ok(())
}

/// Reports on each of the [`REAL_RUNS`] with its ranks copied, and returns whether all meet the goal.
fn measure_explain() -> std::io::Result<bool> {
    let mut met = true;
    for name in REAL_RUNS {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let archive = format!("{}/../tests/real-runs/{name}.tar.gz", env!("CARGO_MANIFEST_DIR"));
        assert!(Command::new("tar").args(["-xzf", &archive]).current_dir(&folder).status()?.success());
        let run = folder.path().join("copied");
        copy_ranks(&folder.path().join(name), &run)?;
        rustix::fs::sync();
        let printed =
            Command::new(env!("CARGO_BIN_EXE_rangeshim")).args(["report", "--format", "json"]).arg(&run).output()?;
        let report: serde_json::Value = serde_json::from_slice(&printed.stdout)?;
        assert_eq!(report["step"]["ranks"].as_array().map(Vec::len), Some(COPIED_RANKS as usize));
        let (seconds, peak) = measure(&["report"], &run)?;
        println!("report of explain on {COPIED_RANKS} ranks of {name}: {seconds:.2} s and {peak} MiB");
        met &= seconds < MOST_SECONDS && peak < MOST_MIB;
    }
    Ok(met)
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
    let mut met = measure_explain()?;
    if std::env::args().any(|argument| argument == "explain") {
        return Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let generate = |world: u32| {
        let run = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        fs::create_dir(run.path().join(times::FOLDER))?;
        (0..world).try_for_each(|rank| write_rank(run.path(), rank, world)).map(|()| run)
    };
    let runs = [generate(1000)?, generate(10_000)?];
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
