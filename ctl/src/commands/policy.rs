//! `rangeshim policy`: writes and reads the file that `RANGESHIM_POLICY` names.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use rangeshim_protocol::policy_file::{self, Fault};
use rangeshim_protocol::{Mode, ModeVariables, Policy, Ranks, Selection, journal};

use crate::base::output;
use crate::cli::{Format, PolicyAction};
use crate::nvidia::cupti;
use crate::rundir;

pub fn command(action: &PolicyAction) -> Result<ExitCode> {
    match action {
        PolicyAction::Set { file, collect, explain: true, steps, .. } => {
            replace(file, &Policy { serial: journal::now(), ..super::explain::policy(*steps, collect.cupti()?)? })?;
        }
        PolicyAction::Set { file, choice, collect, time, .. } => {
            let metrics = collect.metrics()?.or(collect.each.then(|| collect.usual_metrics()).transpose()?);
            let mode = match metrics {
                _ if *time => Mode::Time,
                Some(metrics) => Mode::Counters { metrics, each: collect.each, cupti: collect.cupti()? },
                None => Mode::Markers,
            };
            let policy = Policy {
                select: choice.selection()?.unwrap_or_else(Selection::every_call),
                ranks: choice.ranks.clone().unwrap_or(if *time { Ranks::All } else { Ranks::default() }),
                marker: choice.marker.unwrap_or_default(),
                mode,
                serial: journal::now(),
            };
            ensure!(
                collect.cupti()?.is_none() || policy.mode.cupti().is_some(),
                "--cupti is of no use without --metrics or --explain"
            );
            super::run::check_timing(&policy)?;
            super::counters::check_each(&policy)?;
            cupti::check_metrics(&policy, false)?;
            replace(file, &policy)?;
        }
        // The file stays, because a job that is started with it would warn if it were gone.
        PolicyAction::Clear { file } => {
            ensure!(file.exists(), "there is no policy file {}", file.display());
            replace(file, &Policy::default())?;
        }
        PolicyAction::Show { file, format } => show(&policy_file::read(file)?, *format)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes the file by rename, so that a job reads either the old policy or the new one.
fn replace(file: &Path, policy: &Policy) -> Result<()> {
    match policy_file::read(file).map_err(|error| error.fault) {
        Err(Fault::Foreign) => {
            bail!("{} exists and is not a rangeshim policy file, so it is left alone", file.display())
        }
        Err(newer @ Fault::Newer(_)) => bail!("{} is left alone: {newer}", file.display()),
        Err(Fault::Io(error)) if error.kind() != ErrorKind::NotFound => {
            bail!("cannot read {}: {error}", file.display())
        }
        _ => {}
    }
    let write = || {
        // Through a symbolic link, not over it.
        let file = file.canonicalize().or_else(|_| std::path::absolute(file))?;
        let folder = file.parent().unwrap_or(&file);
        std::fs::create_dir_all(folder)?;
        let mut draft = rundir::draft_in(folder)?;
        draft.write_all(&policy_file::encode(policy)?)?;
        if let Ok(old) = file.metadata() {
            draft.as_file().set_permissions(old.permissions())?;
        }
        draft.as_file().sync_all()?;
        anyhow::Ok(draft.persist(&file).map_err(|failure| failure.error)?)
    };
    write().map(drop).with_context(|| format!("cannot write {}", file.display()))
}

fn show(policy: &Policy, format: Format) -> Result<()> {
    let cupti = output::cell(policy.mode.cupti().map(Path::display));
    let names = ["select", "ranks", "marker", "metrics", "cupti", "time", "explain", "each"].map(String::from);
    let ModeVariables { explain, time, metrics, each } = policy.mode.as_variables();
    let values = [
        policy.select.to_string(),
        policy.ranks.to_string(),
        policy.marker.to_string(),
        metrics,
        cupti,
        time,
        explain,
        each,
    ];
    match format {
        Format::Json => output::json(&names.into_iter().zip(values).collect::<BTreeMap<_, _>>()),
        Format::Csv => output::csv([names.to_vec(), values.to_vec()]),
        Format::Table => {
            let line = |(name, value): (String, String)| match value.as_str() {
                "" if name == "select" && !policy.mode.explains() => "select  (nothing)\n".into(),
                "" => String::new(),
                value => format!("{name:<8}{value}\n"),
            };
            output::result(names.into_iter().zip(values).map(line).collect::<String>())
        }
    }
}
