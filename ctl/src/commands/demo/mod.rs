//! `rangeshim demo`: profiles a collective of a built-in two-rank job. Without a GPU it shows the library at work on
//! *stand-ins*, which are CPU imitations of the CUDA driver, NCCL and a job.

pub mod environment;
pub mod gather_job;
pub mod gpu_job;
mod ranks;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::{Policy, journal, vars};

use crate::base::{embedded, output};
use crate::cli::{self, Format};
use crate::commands::ncu;
use crate::launch::stall::StallGuard;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope};
use crate::nvidia::machine;
use crate::nvidia::ncu::Ncu;
use crate::rundir::{self, CommandName, Manifest, RunDir, RunResults, TimesWanted};
use crate::views;

/// The collective of the built-in job that is profiled by default: the reduce-scatter of its third step.
pub const SELECTOR: &str = "op=reduce_scatter,skip=2";
/// The arguments of `rangeshim` for the built-in job, as `demo` and `doctor` run it.
pub const JOB: [&str; 2] = ["demo-job", "--plain"];

/// Runs `rangeshim demo`: profiles the built-in job under ncu if this machine has a GPU, NCCL and ncu. Otherwise it
/// runs our library over CPU imitations of CUDA and NCCL.
pub fn command(demo: &cli::Demo) -> Result<ExitCode> {
    let policy = Policy {
        select: demo.choice.selection()?.map_or_else(|| SELECTOR.parse(), Ok)?,
        ranks: demo.choice.ranks.clone().unwrap_or_default(),
        marker: demo.choice.marker.unwrap_or_default(),
        ..Policy::default()
    };
    let given_ncu = demo.profiler.ncu.as_deref();
    if given_ncu.is_some() {
        // If the user has given `--ncu` and no ncu is at that path, fail now. Otherwise the demo would go on as on a
        // machine without ncu, and run on CPU imitations of CUDA and NCCL.
        Ncu::find(given_ncu)?;
    }
    // `--stand-ins` asks for the CPU imitations even on a machine that has a GPU.
    if !demo.stand_ins {
        match check_gpu_nccl_and_ncu(given_ncu) {
            Ok(()) => return run_on_gpu(demo, policy),
            Err(missing) => output::say(format_args!("{missing:#}")),
        }
    }
    output::say("running the real library over CPU stand-ins for CUDA and NCCL");
    run_on_stand_ins(demo, &policy)
}

/// Checks that this machine has a GPU, NCCL and ncu. The error names the first that is missing.
fn check_gpu_nccl_and_ncu(given_ncu: Option<&Path>) -> Result<()> {
    machine::gpus()?;
    machine::nccl()?;
    Ncu::find(given_ncu)?;
    Ok(())
}

/// The arguments for launching `job`, with the demo's `--out` and `--dry-run`.
fn start_arguments(demo: &cli::Demo, job: Vec<OsString>) -> cli::Start {
    cli::Start { out: demo.out.clone(), dry_run: demo.dry_run, stall_timeout: None, comm_kernels: Vec::new(), job }
}

/// Does what `rangeshim ncu --select … -- rangeshim demo-job` does, with the selectors, ranks and marker of `policy`.
fn run_on_gpu(demo: &cli::Demo, policy: Policy) -> Result<ExitCode> {
    output::say(format_args!("the demo is: rangeshim ncu --select {} -- rangeshim {}", policy.select, JOB.join(" ")));
    let choice = cli::Choice { select: vec![policy.select], ranks: Some(policy.ranks), marker: Some(policy.marker) };
    let mut job = vec![std::env::current_exe()?.into()];
    job.extend(JOB.map(OsString::from));
    let start = start_arguments(demo, job);
    let launch = cli::PolicyAndJob { choice, policy: None, start };
    ncu::command(&cli::Ncu { launch, nodes: cli::Nodes { count: Some(1) }, profiler: demo.profiler.clone() })
}

/// Runs our real library in a job that imitates CUDA and NCCL on the CPU (the *stand-in* job). Prints which calls got a
/// profiler range, and then the report.
fn run_on_stand_ins(demo: &cli::Demo, policy: &Policy) -> Result<ExitCode> {
    let program = embedded::standin_job()?;
    let argv = stand_in_argv(&program);
    // The run's `run.json` records only the program, and not its arguments, which are a long list of NCCL calls to
    // make.
    let mut manifest = Manifest::new(CommandName::Demo, &argv[..1], policy);
    manifest.stand_ins = true;
    let start = start_arguments(demo, argv);
    let mut launch = Launch::prepare(&start, Scope::Alone, manifest)?;
    // The program must load our imitations of the driver and NCCL. The user's LD_LIBRARY_PATH would come before the
    // program's own search path, and could lead to the real ones.
    launch.job.set("LD_LIBRARY_PATH", program.parent().unwrap_or(&program));
    if launch.is_dry_run() {
        return launch.dry_run(|run_path| [launch.job.with_policy(policy, run_path)]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?.dir;
    let mut command = launch.job.with_policy(policy, &run.path).command();
    // A policy file or a rank number from the user's environment must not change what the demo shows.
    command.env_remove(vars::POLICY).env_remove(vars::RANK).env(vars::LOG, "off");
    let outcome = supervisor.run_captured(command, &mut StallGuard::for_profiler(&run.path, None))?;
    supervisor.check()?;
    ensure!(outcome.status.success(), "the stand-in job ended with status {}", outcome.code());
    if demo.profiler.format == Format::Table {
        let calls = table_of_calls(&run)?;
        output::result(format!("Selector {}, ranks {}\n\n{calls}\n\n", policy.select, policy.ranks))?;
    }
    views::conclude(&RunResults::load(&run.path, TimesWanted::Yes)?, demo.profiler.format)
}

/// The command line on which the CPU imitation of a job, `program`, makes the same NCCL calls as `rangeshim demo-job`.
/// Each argument is a call, as `OP:ELEMENTS[:ROOT]`, and parentheses make a group.
fn stand_in_argv(program: &Path) -> Vec<OsString> {
    let per_rank = cli::DEMO_ELEMENTS;
    let of_both = 2 * cli::DEMO_ELEMENTS;
    let step = format!(
        "allgather:{per_rank} reducescatter:{per_rank} ( broadcast:{per_rank}:0 broadcast:{per_rank}:1 ) \
         allreduce:{of_both} "
    );
    let mut argv = vec![program.into()];
    argv.extend(step.repeat(cli::DEMO_STEPS as usize).split_whitespace().map(OsString::from));
    argv
}

/// A table with a row for each NCCL call of the job and a column for each rank. It says `RANGE` where a call opened a
/// profiler range.
fn table_of_calls(run: &RunDir) -> Result<String> {
    let journal_files = rundir::journal_files(&run.path)?;
    let mut journals = journal_files.iter().map(|path| journal::read(path)).collect::<Result<Vec<_>, _>>()?;
    journals.sort_by_key(|journal| journal.identity.rank);
    let mut table = output::table();
    let rank_headings = journals.iter().map(|journal| format!("rank {}", journal.identity.rank));
    table.set_header(["call".to_owned()].into_iter().chain(rank_headings));
    // The table has a row for each NCCL call. All ranks make the same calls, so they are read from the first rank's
    // journal (its record of calls).
    for logged in journals.first().into_iter().flat_map(|journal| &journal.recent) {
        let has_range_here = |journal: &journal::Snapshot| {
            // A profiler range records the sequence number of the NCCL call that opened it. The demo job has only one
            // communicator, so that number identifies the call.
            journal.ranges.iter().any(|range| range.call().is_some() && range.sequence == logged.sequence)
        };
        let marks = journals.iter().map(|journal| if has_range_here(journal) { "RANGE" } else { "-" }.to_owned());
        table.add_row([logged.call.to_string()].into_iter().chain(marks));
    }
    Ok(table.trim_fmt())
}
