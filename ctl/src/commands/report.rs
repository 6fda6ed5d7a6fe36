//! `rangeshim report`: prints what a run measured, alone or beside another run.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_analysis::report::Severity;

use super::named_run;
use crate::base::output;
use crate::cli::{self, Format, ReportFormat};
use crate::rundir::{RunResults, TimesWanted};
use crate::views::words::problems;
use crate::views::{self, Comparison, html, perfetto};

/// Runs `rangeshim report`: reads a run directory, and prints its results in the chosen format. With `--compare` it
/// prints them beside those of a second run. The exit code says whether the first run has errors.
pub fn command(arguments: &cli::Report) -> Result<ExitCode> {
    let load = |run: &Path| RunResults::load(&std::path::absolute(run)?, TimesWanted::Yes);
    let results = load(&named_run::or_latest(arguments.run.as_deref())?)?;
    // If a job is requeued with the same `--out NAME`, its new results go to a folder such as `NAME-2`. Warn if the
    // user has asked for a report on `NAME` and such a folder exists.
    if arguments.compare.is_none() {
        named_run::warn_of_a_later_attempt(arguments.run.as_deref());
    }
    let other_results = arguments.compare.as_deref().map(load).transpose()?;
    let comparison = other_results.as_ref().map(|other| Comparison::new(&results, other)).transpose()?;
    // Only `rangeshim report` has the HTML and Perfetto formats, so this match prints those itself. The other formats
    // are printed after it.
    let format = match arguments.format {
        ReportFormat::Table => Format::Table,
        ReportFormat::Json => Format::Json,
        ReportFormat::Csv => Format::Csv,
        ReportFormat::Html => {
            output::result(html::page(&results, comparison.as_ref())?)?;
            return Ok(views::print_problems(&results.report));
        }
        ReportFormat::Perfetto => {
            ensure!(
                comparison.is_none(),
                "--format perfetto shows one run, so it cannot go with --compare; use table, html, json or csv"
            );
            perfetto::print(&results)?;
            return Ok(views::print_problems(&results.report));
        }
    };
    let Some((comparison, other)) = comparison.zip(other_results) else { return views::conclude(&results, format) };
    comparison.print(format)?;
    for error in problems::sentences(&other.report, Severity::Error) {
        output::warn(format_args!("in {}: {error}", other.path.display()));
    }
    Ok(views::print_problems(&results.report))
}
