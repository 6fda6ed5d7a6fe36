//! Shows the analysis's results: as text, JSON, CSV, an HTML page or a Perfetto trace. Every sentence about a result is
//! made here.

mod compare;
pub mod csv;
mod each;
pub mod html;
pub mod json;
pub mod perfetto;
pub mod text;
pub mod words;

use std::process::ExitCode;

use anyhow::Result;
use rangeshim_analysis::report::{Report, Severity};

pub use self::compare::Comparison;
use crate::base::output;
use crate::cli::Format;
use crate::rundir::RunResults;

/// Prints a run's results and then its warnings and errors, and returns the exit code.
pub fn conclude(results: &RunResults, format: Format) -> Result<ExitCode> {
    match format {
        Format::Table => output::result(text::report(results))?,
        Format::Json => output::json(&json::ReportJson::of(results))?,
        Format::Csv => output::csv(csv::report(results))?,
    }
    Ok(print_problems(&results.report))
}

/// Prints the warnings and errors of `report`, and returns the exit code.
pub fn print_problems(report: &Report) -> ExitCode {
    words::problems::sentences(report, Severity::Warning).iter().for_each(output::warn);
    for error in words::problems::sentences(report, Severity::Error) {
        output::say(format_args!("error: {error}"));
    }
    if report.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
