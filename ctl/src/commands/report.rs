//! `rangeshim report`: prints what a run measured, alone or beside another run.

use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::base::output;
use crate::cli::{self, Format, ReportFormat};
use crate::report::{Report, compare, conclude, html, perfetto, verdict};
use crate::rundir;

pub fn command(arguments: &cli::Report) -> Result<ExitCode> {
    let load = |run| Report::load(&std::path::absolute(run)?);
    let report = load(arguments.run.clone().map_or_else(rundir::latest, Ok)?)?;
    if arguments.compare.is_none()
        && let Some(note) = arguments.run.as_deref().and_then(rundir::later_attempt)
    {
        output::warn(note);
    }
    let other = arguments.compare.clone().map(load).transpose()?;
    let comparison = other.as_ref().map(|other| compare::Comparison::new(&report, other)).transpose()?;
    let format = match arguments.format {
        ReportFormat::Table => Format::Table,
        ReportFormat::Json => Format::Json,
        ReportFormat::Csv => Format::Csv,
        ReportFormat::Html => {
            output::result(html::page(&report, comparison.as_ref())?)?;
            return Ok(verdict(&report));
        }
        ReportFormat::Perfetto => {
            ensure!(comparison.is_none(), "a trace shows one run, so it cannot --compare");
            perfetto::print(&report)?;
            return Ok(verdict(&report));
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
