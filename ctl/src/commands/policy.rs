//! `rangeshim policy`: writes and reads the file that `RANGESHIM_POLICY` names, which tells a running job what to
//! measure.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use rangeshim_protocol::policy_file::{self, Fault};
use rangeshim_protocol::{Mode, ModeVariables, Policy, Ranks, Selection, WatchTime, journal};

use crate::base::{output, shell};
use crate::cli::{Choice, Collect, Format, PolicyAction};
use crate::nvidia::cupti;
use crate::rundir;

/// Runs `rangeshim policy set`, `clear` or `show`.
pub fn command(action: &PolicyAction) -> Result<ExitCode> {
    match action {
        PolicyAction::Set { file, collect, explain: true, steps, length, .. } => {
            let policy = super::explain::explain_policy(
                *steps,
                length.map_or(WatchTime::Usual, WatchTime::For),
                collect.cupti()?,
            )?;
            // A policy (what a running job is to measure) gets the present time as its serial number. So the job sees a
            // new request even if the user sets the same policy a second time.
            replace_policy_file(file, &Policy { serial: journal::now(), ..policy })?;
        }
        PolicyAction::Set { file, choice, collect, time, .. } => {
            let mode = if *time { Mode::Time } else { counters_or_markers(collect)? };
            let policy = policy_from_flags(choice, mode)?;
            check_policy(&policy, collect)?;
            replace_policy_file(file, &policy)?;
        }
        // `policy clear` writes a policy that measures nothing, instead of removing the file. A job that is started
        // with this file's path would warn if the file were missing.
        PolicyAction::Clear { file } => {
            ensure!(file.exists(), "there is no policy file {}; `rangeshim policy set` makes one", file.display());
            replace_policy_file(file, &Policy::default())?;
        }
        PolicyAction::Show { file, format } => print_policy(&policy_file::read(file)?, *format)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The library's mode: it collects counters if `--metrics` or `--each` is given, and otherwise only marks ranges for a
/// profiler.
fn counters_or_markers(collect: &Collect) -> Result<Mode> {
    let metrics = match collect.metrics()? {
        Some(metrics) => metrics,
        None if collect.each => collect.usual_metrics()?,
        None => return Ok(Mode::Markers),
    };
    Ok(Mode::Counters { metrics, each: collect.each, cupti: collect.cupti()? })
}

/// The policy that `--select`, `--ranks` and `--marker` ask for in this `mode`. Its serial number is the present time,
/// so that a running job can tell it from an equal policy that was set before.
fn policy_from_flags(choice: &Choice, mode: Mode) -> Result<Policy> {
    // Without `--ranks`, `--time` measures all ranks, because it compares them with each other. Collecting counters and
    // marking profiler ranges are done on rank 0 only.
    let default_ranks = if mode == Mode::Time { Ranks::All } else { Ranks::default() };
    Ok(Policy {
        select: choice.selection()?.unwrap_or_else(Selection::every_call),
        ranks: choice.ranks.clone().unwrap_or(default_ranks),
        marker: choice.marker.unwrap_or_default(),
        mode,
        serial: journal::now(),
    })
}

/// Refuses a policy whose selectors, metrics or `--cupti` do not fit its mode (marking ranges, counters or timing),
/// before any job reads it.
fn check_policy(policy: &Policy, collect: &Collect) -> Result<()> {
    ensure!(
        collect.cupti()?.is_none() || policy.mode.cupti().is_some(),
        "--cupti has no effect without --metrics or --explain"
    );
    super::run::check_selectors_for_timing(policy)?;
    super::counters::check_selectors_for_each(policy)?;
    let show_passes = false;
    cupti::check_metrics(policy, show_passes)
}

/// Writes `policy` to `file`. Fails if the existing `file` is no policy file, is from a newer rangeshim, or is
/// unreadable. It tells the user if `file` is new, because its name may then be mistyped.
fn replace_policy_file(file: &Path, policy: &Policy) -> Result<()> {
    let is_new = !file.exists();
    match policy_file::read(file).map_err(|error| error.fault) {
        Err(Fault::Foreign) => {
            bail!("{} exists and is not a rangeshim policy file, so it is left alone", file.display())
        }
        Err(newer @ Fault::Newer(_)) => bail!("{} is left alone: {newer}", file.display()),
        Err(Fault::Io(error)) if error.kind() != ErrorKind::NotFound => {
            bail!("cannot read {}: {error}", file.display())
        }
        // A missing file, a good policy file and a damaged one may all be written over.
        _ => {}
    }
    write_atomically(file, policy).with_context(|| format!("cannot write {}", file.display()))?;
    if is_new {
        output::say(format_args!(
            "created {}, which did not exist. If your job is already running, check that this is the file that it was \
             started with. Otherwise start it with `rangeshim run --policy {} -- JOB`",
            file.display(),
            shell::path(file)
        ));
    }
    Ok(())
}

/// Writes a temporary file and renames it to `file`, so that a running job reads either the old policy or the new one.
/// The old file's permissions are kept.
fn write_atomically(file: &Path, policy: &Policy) -> Result<()> {
    // If `file` is a symbolic link, its target is replaced, and the link stays.
    let file = file.canonicalize().or_else(|_| std::path::absolute(file))?;
    let folder = file.parent().unwrap_or(&file);
    std::fs::create_dir_all(folder)?;
    let mut draft = rundir::draft_in(folder)?;
    draft.write_all(&policy_file::encode(policy)?)?;
    if let Ok(old_metadata) = file.metadata() {
        draft.as_file().set_permissions(old_metadata.permissions())?;
    }
    draft.as_file().sync_all()?;
    draft.persist(&file).map_err(|failure| failure.error)?;
    Ok(())
}

/// Prints each setting of `policy` by its name. The table leaves out the settings that are empty.
fn print_policy(policy: &Policy, format: Format) -> Result<()> {
    let ModeVariables { explain, watch, time, metrics, each } = policy.mode.as_variables();
    let settings = [
        ("select", policy.select.to_string()),
        ("ranks", policy.ranks.to_string()),
        ("marker", policy.marker.to_string()),
        ("metrics", metrics),
        ("cupti", output::cell(policy.mode.cupti().map(Path::display))),
        ("time", time),
        ("explain", explain),
        ("each", each),
        ("for", watch),
    ];
    match format {
        Format::Json => output::json(&BTreeMap::from(settings)),
        Format::Csv => {
            let names = Vec::from_iter(settings.iter().map(|(name, _)| name.to_string()));
            let values = Vec::from_iter(settings.into_iter().map(|(_, value)| value));
            output::csv([names, values])
        }
        Format::Table => {
            let line = |(name, value): (&str, String)| match value.as_str() {
                // An empty `select` is printed, unlike other empty settings, because it means that nothing is measured.
                // The exception is the `explain` mode, which needs no selector.
                "" if name == "select" && !policy.mode.explains() => "select  (nothing)\n".into(),
                "" => String::new(),
                "1" if name == "explain" => "explain 1 traced step\n".into(),
                steps if name == "explain" => format!("explain {steps} traced steps\n"),
                _ if name == "time" || name == "each" => format!("{name:<8}yes\n"),
                value => format!("{name:<8}{value}\n"),
            };
            output::result(settings.into_iter().map(line).collect::<String>())
        }
    }
}
