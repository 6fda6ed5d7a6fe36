//! What a run measured. `gather` fills in the `model` from a run directory, whose manifest says what is owed; `render`,
//! `html` and `perfetto` show it.

pub mod compare;
mod conclusions;
mod each;
mod figures;
mod first_look;
mod flags;
mod gather;
pub mod html;
mod interpret;
mod judge;
mod model;
mod passes;
pub mod perfetto;
mod profiles;
mod range_text;
pub mod readings;
mod render;
mod step;
mod step_html;
mod step_selectors;
mod step_text;
mod study;
mod timed_files;
mod timings;
mod windows;

use std::process::ExitCode;

use anyhow::Result;

pub use self::gather::NO_NCCL;
pub use self::model::Report;
use crate::base::output;
use crate::cli::Format;

/// Prints a report, and fails if it is not the result that was asked for.
pub fn conclude(report: &Report, format: Format) -> Result<ExitCode> {
    match format {
        Format::Table => output::result(render::text(report))?,
        Format::Json => output::json(report)?,
        Format::Csv => output::csv(render::rows(report))?,
    }
    Ok(verdict(report))
}

/// Prints the warnings and errors of a report, and fails if it has errors.
pub fn verdict(report: &Report) -> ExitCode {
    report.warnings.iter().for_each(output::warn);
    report.errors.iter().for_each(|error| output::say(format_args!("error: {error}")));
    if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
