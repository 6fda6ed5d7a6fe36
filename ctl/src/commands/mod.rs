//! One module for each command. A command checks its arguments, and puts the layers below together.

mod counters;
mod demo;
mod doctor;
mod list;
mod ncu;
mod nsys;
mod policy;
mod report;
mod run;
mod status;

use std::process::ExitCode;

use crate::base::{embedded, output};
use crate::cli::{self, Command};
use crate::launch::signals::ReceivedSignal;

pub fn execute(command: Command) -> ExitCode {
    let outcome = match command {
        Command::Ncu(arguments) => ncu::command(&arguments),
        Command::Counters(arguments) => counters::command(&arguments),
        Command::Nsys(arguments) => nsys::command(&arguments),
        Command::Run(arguments) => run::command(&arguments),
        Command::Report(arguments) => report::command(&arguments),
        Command::List(arguments) => list::command(&arguments),
        Command::Status(arguments) => status::command(&arguments),
        Command::Policy(action) => policy::command(&action),
        Command::Doctor(arguments) => doctor::command(&arguments),
        Command::Demo(arguments) => demo::command(&arguments),
        Command::DemoJob(arguments) => demo::gpu_job::command(&arguments),
        Command::PassGate(arguments) => ncu::pass_gate::command(&arguments),
        Command::LibPath { dir } => embedded::print_library_path(dir),
        Command::Completions { shell } => output::result(cli::completions(shell)).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        if let Some(signal) = error.downcast_ref::<ReceivedSignal>() {
            return signal.exit();
        }
        output::say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
