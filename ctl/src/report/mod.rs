//! `rangeshim report`: what a run measured. Nothing here knows how the job was launched.

mod gather;
pub mod journals;
mod model;
pub mod readings;
mod render;
mod timings;

use std::process::ExitCode;

use anyhow::Result;

pub use self::gather::NO_NCCL;
pub use self::model::Report;
use crate::cli::{self, Format};
use crate::{output, rundir};

pub fn command(arguments: &cli::Report) -> Result<ExitCode> {
    let run = arguments.run.clone().map_or_else(rundir::latest, Ok)?;
    conclude(&Report::load(&std::path::absolute(run)?)?, arguments.format)
}

/// Prints a report, and fails if it is not the result that was asked for.
pub fn conclude(report: &Report, format: Format) -> Result<ExitCode> {
    match format {
        Format::Table => output::result(render::text(report))?,
        Format::Json => output::json(report)?,
        Format::Csv => output::csv(render::rows(report))?,
    }
    report.warnings.iter().for_each(output::warn);
    report.errors.iter().for_each(|error| output::say(format_args!("error: {error}")));
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
