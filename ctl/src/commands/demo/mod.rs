//! `rangeshim demo`: the product at work, on a GPU if there is one.

pub mod gpu_job;

use std::ffi::OsString;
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
use crate::rundir::{self, CommandName, Manifest, Owed, RunDir, RunResults, TimesWanted};
use crate::views;

pub const SELECTOR: &str = "op=reduce_scatter,skip=2";

pub fn command(demo: &cli::Demo) -> Result<ExitCode> {
    let select = demo.choice.selection()?.map_or_else(|| SELECTOR.parse(), Ok)?;
    let (ranks, marker) = (demo.choice.ranks.clone().unwrap_or_default(), demo.choice.marker.unwrap_or_default());
    let policy = Policy { select, ranks, marker, ..Policy::default() };
    if demo.profiler.ncu.is_some() {
        Ncu::find(demo.profiler.ncu.as_deref())?;
    }
    let ready = || machine::gpus().and_then(|_| machine::nccl()).and_then(|_| Ncu::find(demo.profiler.ncu.as_deref()));
    if !demo.stand_ins {
        match ready() {
            Ok(_) => return on_gpu(demo, policy),
            Err(missing) => output::say(format_args!("{missing:#}")),
        }
    }
    output::say("running the real library over CPU stand-ins for CUDA and NCCL");
    on_standins(demo, &policy)
}

fn start(demo: &cli::Demo, job: Vec<OsString>) -> cli::Start {
    cli::Start { out: demo.out.clone(), dry_run: demo.dry_run, stall_timeout: None, job }
}

fn on_gpu(demo: &cli::Demo, policy: Policy) -> Result<ExitCode> {
    output::say(format_args!("the demo is: rangeshim ncu --select {} -- rangeshim demo-job", policy.select));
    let choice = cli::Choice { select: vec![policy.select], ranks: Some(policy.ranks), marker: Some(policy.marker) };
    let start = start(demo, vec![std::env::current_exe()?.into(), "demo-job".into()]);
    let launch = cli::PolicyAndJob { choice, policy: None, start };
    ncu::command(&cli::Ncu { launch, nodes: cli::Nodes { count: Some(1) }, profiler: demo.profiler.clone() })
}

fn on_standins(demo: &cli::Demo, policy: &Policy) -> Result<ExitCode> {
    let program = embedded::standin_job()?;
    let (share, whole) = (cli::DEMO_ELEMENTS, 2 * cli::DEMO_ELEMENTS);
    let step = format!(
        "allgather:{share} reducescatter:{share} ( broadcast:{share}:0 broadcast:{share}:1 ) allreduce:{whole} "
    );
    let mut argv = vec![program.clone().into_os_string()];
    argv.extend(step.repeat(cli::DEMO_STEPS as usize).split_whitespace().map(OsString::from));
    let mut manifest = Manifest::new(CommandName::Demo, &argv[..1], policy, Owed::RANKS);
    manifest.stand_ins = true;
    let start = start(demo, argv);
    let mut launch = Launch::prepare(&start, Scope::Alone, manifest)?;
    // It comes before the job's own search path, and could lead to a real driver or NCCL.
    launch.job.set("LD_LIBRARY_PATH", program.parent().unwrap_or(&program));
    if launch.is_dry_run() {
        return launch.dry_run(|folder| [launch.job.with_policy(policy, folder)]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?.dir;
    let mut command = launch.job.with_policy(policy, &run.path).command();
    command.env_remove(vars::POLICY).env_remove(vars::RANK).env(vars::LOG, "off");
    let outcome = supervisor.run_captured(command, &mut StallGuard::for_profiler(&run.path, None))?;
    supervisor.check()?;
    ensure!(outcome.status.success(), "the stand-in job ended with status {}", outcome.code());
    if demo.profiler.format == Format::Table {
        output::result(format!("Selector {}, ranks {}\n\n{}\n\n", policy.select, policy.ranks, calls(&run)?))?;
    }
    views::conclude(&RunResults::load(&run.path, TimesWanted::Yes)?, demo.profiler.format)
}

/// Every call of the job, and on which rank it opened a range.
fn calls(run: &RunDir) -> Result<String> {
    let mut journals =
        rundir::journal_files(&run.path)?.iter().map(|path| journal::read(path)).collect::<Result<Vec<_>, _>>()?;
    journals.sort_by_key(|journal| journal.identity.rank);
    let mut table = output::table();
    table.set_header(
        ["call".to_owned()].into_iter().chain(journals.iter().map(|journal| format!("rank {}", journal.identity.rank))),
    );
    for recent in journals.iter().take(1).flat_map(|journal| &journal.recent) {
        let marked = |journal: &journal::Snapshot| {
            journal.ranges.iter().any(|range| range.call().is_some() && range.sequence == recent.sequence)
        };
        let marks = journals.iter().map(|journal| if marked(journal) { "RANGE" } else { "-" }.to_owned());
        table.add_row([recent.call.to_string()].into_iter().chain(marks));
    }
    Ok(table.trim_fmt())
}
