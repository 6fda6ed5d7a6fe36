//! One module for each command. A command checks its arguments, and puts the layers below together.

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
        Command::PassGate(arguments) => ncu::pass_gate::command(arguments),
        Command::LibPath { dir } => embedded::print_library_path(dir.clone()),
        Command::Completions { shell } => output::result(cli::completions(*shell)).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        if let Some(signal) = error.downcast_ref::<ReceivedSignal>() {
            return signal.exit();
        }
        output::say(format_args!("error: {error:#}"));
        if let Some((start, nodes)) = waited_for(&command) {
            launch::announce_refusal(start, nodes, &format!("{error:#}"));
        }
        ExitCode::FAILURE
    })
}

/// The job of a command whose nodes may wait for each other.
fn waited_for(command: &Command) -> Option<(&cli::Start, &cli::Nodes)> {
    match command {
        Command::Ncu(it) => Some((&it.launch.start, &it.nodes)),
        Command::Counters(it) => Some((&it.launch.start, &it.nodes)),
        Command::Nsys(it) => Some((&it.launch.start, &it.nodes)),
        Command::List(it) => Some((&it.start, &it.nodes)),
        _ => None,
    }
}
