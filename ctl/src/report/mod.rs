//! What a run measured. `gather` fills in the `model` from a run directory, whose manifest says what is owed; `render`,
//! `html` and `perfetto` show it.

#[path = "../views/compare.rs"]
pub mod compare;
#[path = "../views/words/conclusions.rs"]
mod conclusions;
#[path = "../views/each.rs"]
mod each;
#[path = "../../../analysis/src/counters/figures/mod.rs"]
mod figures;
mod first_look;
#[path = "../views/words/flags.rs"]
mod flags;
#[path = "../../../analysis/src/report/journals.rs"]
mod gather;
#[path = "../views/html/mod.rs"]
pub mod html;
mod interpret;
#[path = "../../../analysis/src/counters/judge.rs"]
mod judge;
mod model;
#[path = "../../../analysis/src/counters/passes.rs"]
mod passes;
#[path = "../views/perfetto.rs"]
pub mod perfetto;
#[path = "../../../analysis/src/report/profiles.rs"]
mod profiles;
#[path = "../views/text/ranges.rs"]
mod range_text;
#[path = "../../../analysis/src/report/readings.rs"]
pub mod readings;
#[path = "../views/text/report.rs"]
mod render;
#[path = "../../../analysis/src/times/step.rs"]
mod step;
#[path = "../views/html/step.rs"]
mod step_html;
mod step_selectors;
#[path = "../views/text/step.rs"]
mod step_text;
#[path = "../../../analysis/src/times/study.rs"]
mod study;
#[path = "../rundir/times.rs"]
mod timed_files;
#[path = "../../../analysis/src/times/timings.rs"]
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
