//! `rangeshim report`: what a run measured. Nothing here knows how the job was launched.

mod compare;
mod gather;
mod html;
mod judge;
mod model;
mod perfetto;
mod profiles;
pub mod readings;
mod render;
mod timings;
mod windows;

use std::process::ExitCode;

use anyhow::{Result, ensure};

pub use self::gather::NO_NCCL;
pub use self::model::Report;
use crate::base::output;
use crate::cli::{self, Format, ReportFormat};
use crate::rundir;

pub fn command(arguments: &cli::Report) -> Result<ExitCode> {
    let load = |run| Report::load(&std::path::absolute(run)?);
    let report = load(arguments.run.clone().map_or_else(rundir::latest, Ok)?)?;
    let other = arguments.compare.clone().map(load).transpose()?;
    let comparison = other.as_ref().map(|other| compare::Comparison::new(&report, other)).transpose()?;
    let format = match arguments.format {
        ReportFormat::Table => Format::Table,
        ReportFormat::Json => Format::Json,
        ReportFormat::Csv => Format::Csv,
        ReportFormat::Html => {
            return output::result(html::page(&report, comparison.as_ref())?).map(|()| verdict(&report));
        }
        ReportFormat::Perfetto => {
            ensure!(comparison.is_none(), "a trace shows one run, so it cannot --compare");
            return perfetto::print(&report).map(|()| verdict(&report));
        }
    };
    match comparison.zip(other.as_ref()) {
        Some((comparison, other)) => {
            comparison.print(format)?;
            other.errors.iter().for_each(|error| output::warn(format_args!("in {}: {error}", other.run.display())));
            Ok(verdict(&report))
        }
        None => conclude(&report, format),
    }
}

/// Prints a report, and fails if it is not the result that was asked for.
pub fn conclude(report: &Report, format: Format) -> Result<ExitCode> {
    match format {
        Format::Table => output::result(render::text(report))?,
        Format::Json => output::json(report)?,
        Format::Csv => output::csv(render::rows(report))?,
    }
    Ok(verdict(report))
}

fn verdict(report: &Report) -> ExitCode {
    report.warnings.iter().for_each(output::warn);
    report.errors.iter().for_each(|error| output::say(format_args!("error: {error}")));
    if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
