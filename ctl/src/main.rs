//! The `rangeshim` binary.

use std::process::ExitCode;

use clap::Parser;
use rangeshim_ctl::cli::Cli;

fn main() -> ExitCode {
    rangeshim_ctl::commands::execute(Cli::parse().command)
}
