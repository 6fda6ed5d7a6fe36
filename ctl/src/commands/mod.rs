//! One module for each command. A command checks its arguments, and leaves most of its work to `launch`, `rundir` and
//! `views`.

mod counters;
mod demo;
mod doctor;
mod explain;
mod list;
mod named_run;
mod ncu;
mod nsys;
mod policy;
mod report;
mod run;
mod status;

use std::process::ExitCode;

use crate::base::{embedded, output};
use crate::cli::{self, Command};
use crate::launch;
use crate::launch::signals::ReceivedSignal;

/// Runs a parsed command, and returns the exit code. An error is printed, and is also passed on to the job's other
/// nodes, which would otherwise wait for this one.
pub fn execute(command: Command) -> ExitCode {
    let outcome = match &command {
        Command::Explain(arguments) => explain::command(arguments),
        Command::Ncu(arguments) => ncu::command(arguments),
        Command::Counters(arguments) => counters::command(arguments),
        Command::Nsys(arguments) => nsys::command(arguments),
        Command::Run(arguments) => run::command(arguments),
        Command::Report(arguments) => report::command(arguments),
        Command::List(arguments) => list::command(arguments),
        Command::Status(arguments) => status::command(arguments),
        Command::Policy(action) => policy::command(action),
        Command::Doctor(arguments) => doctor::command(arguments),
        Command::Demo(arguments) => demo::command(arguments),
        Command::DemoJob(arguments) => demo::gpu_job::command(arguments),
        Command::GatherJob(arguments) => demo::gather_job::command(arguments),
        Command::PassGate(arguments) => ncu::pass_gate::command(arguments),
        Command::LibPath { dir } => embedded::print_library_path(dir.clone()),
        Command::Completions { shell } => output::result(cli::completions(*shell)).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        // A command that is interrupted by a signal such as Ctrl-C returns that as an error. We then exit without
        // printing an error message.
        if let Some(signal) = error.downcast_ref::<ReceivedSignal>() {
            return signal.exit();
        }
        output::say(format_args!("error: {error:#}"));
        if let Some((start, nodes)) = job_with_peers(&command) {
            launch::announce_refusal(start, nodes, &format!("{error:#}"));
        }
        ExitCode::FAILURE
    })
}

/// The job and the `--nodes` of `command`, if its `rangeshim` processes on several nodes may wait for each other.
fn job_with_peers(command: &Command) -> Option<(&cli::Start, &cli::Nodes)> {
    match command {
        Command::Ncu(ncu) => Some((&ncu.launch.start, &ncu.nodes)),
        Command::Counters(counters) => Some((&counters.launch.start, &counters.nodes)),
        Command::Nsys(nsys) => Some((&nsys.launch.start, &nsys.nodes)),
        Command::List(list) => Some((&list.start, &list.nodes)),
        _ => None,
    }
}
