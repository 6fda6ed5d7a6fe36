//! The `rangeshim` command. It embeds the library, starts jobs under it, and reads what they left.

mod analysis;
mod base;
mod cli;
mod commands;
mod launch;
mod nvidia;
mod report;
mod rundir;

use std::process::ExitCode;

use clap::Parser;

use crate::analysis::status;
use crate::base::{embedded, output};
use crate::cli::Command;
use crate::commands::{counters, demo, doctor, list, ncu, nsys, policy, run};
use crate::launch::supervise;

fn main() -> ExitCode {
    let outcome = match cli::Cli::parse().command {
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
        Command::PassGate(arguments) => ncu::gate::command(&arguments),
        Command::LibPath { dir } => embedded::print_library_path(dir),
        Command::Completions { shell } => output::result(cli::completions(shell)).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        if let Some(signal) = error.downcast_ref::<supervise::ReceivedSignal>() {
            return signal.exit();
        }
        output::say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
