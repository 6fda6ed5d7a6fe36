//! A command to launch, and the environment that puts the library into it.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use rangeshim_protocol::journal::Journal;
use rangeshim_protocol::{ModeVariables, Policy, Switch, duration, vars};

use super::program_check::check_program;
use super::signals;
use crate::base::{embedded, output};

/// An argument vector, with the variables that are set for it.
#[derive(Clone)]
pub struct Job {
    pub argv: Vec<OsString>,
    variables: Vec<(&'static str, OsString)>,
}

impl Job {
    /// Without the library.
    pub fn plain(argv: &[OsString]) -> Result<Job> {
        check_program(&argv[0])?;
        Ok(Job { argv: argv.to_vec(), variables: Vec::new() })
    }

    /// Checks that the program can be started, and puts the library in front of `LD_PRELOAD`. It
    /// must be first: a `dlsym` hook ahead of ours could go straight to glibc.
    pub fn preloaded(argv: &[OsString]) -> Result<Job> {
        check_program(&argv[0])?;
        if let Some(rank) = vars::get(vars::RANK).filter(|rank| rank.parse::<u32>().is_err()) {
            bail!("{}: `{rank}` is not a rank", vars::RANK);
        }
        vars::get(vars::WAIT).map(|text| duration::parse(&text)).transpose().context(vars::WAIT)?;
        vars::get(vars::CALLS).map(|text| Journal::parse_capacity(&text)).transpose().context(vars::CALLS)?;
        for name in [vars::SITES, vars::PLUGIN] {
            vars::get(name).map(|text| text.parse::<Switch>()).transpose().context(name)?;
        }
        let (library, users) = (embedded::library()?, std::env::var_os("LD_PRELOAD").unwrap_or_default());
        // A second copy of the library would give each call two ranges.
        let is_ours = |entry: &[u8]| Path::new(OsStr::from_bytes(entry)).file_name() == library.file_name();
        let kept =
            users.as_bytes().split(|byte| b": ".contains(byte)).filter(|entry| !entry.is_empty() && !is_ours(entry));
        let entries: Vec<_> = std::iter::once(library.as_os_str().as_bytes()).chain(kept).collect();
        Ok(Job { argv: argv.to_vec(), variables: vec![("LD_PRELOAD", OsString::from_vec(entries.join(&b':')))] })
    }

    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) -> &mut Job {
        self.variables.push((name, value.into()));
        self
    }

    /// Sets every part of a policy, so that none comes from the environment or a policy file.
    fn set_policy(&mut self, policy: &Policy) -> &mut Job {
        self.set(vars::SELECT, policy.select.to_string())
            .set(vars::RANKS, policy.ranks.to_string())
            .set(vars::MARKER, policy.marker.to_string());
        if let Some(path) = policy.mode.cupti() {
            self.set(vars::CUPTI, path);
        }
        let ModeVariables { explain, time, metrics, each } = policy.mode.as_variables();
        for (name, value) in [
            (vars::METRICS, metrics),
            (vars::EACH, each),
            (vars::TIME, time),
            (vars::EXPLAIN, explain),
            (vars::POLICY, String::new()),
        ] {
            // Blank counts as unset, so it is needed only to hide a variable of the user's.
            if !value.is_empty() || vars::get(name).is_some() {
                self.set(name, value);
            }
        }
        self
    }

    /// A copy of this job that follows `policy`, and keeps its journals in `folder`.
    pub fn with_policy(&self, policy: &Policy, folder: &Path) -> Job {
        let mut job = self.clone();
        job.set_policy(policy).set(vars::DIR, folder);
        job
    }

    /// Has its journals hold three steps of 10,000 calls, unless the user has chosen their length.
    pub fn keeping_a_long_step(mut self) -> Job {
        if vars::get(vars::CALLS).is_none() {
            self.set(vars::CALLS, (1 << 15).to_string());
        }
        self
    }

    /// The variables that are set for it, less blank ones.
    pub fn variables(&self) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
        self.variables
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (*name, value.to_string_lossy()))
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.argv[0]);
        command.args(&self.argv[1..]).envs(self.variables.iter().cloned());
        signals::pass_on_sigpipe(&mut command);
        command
    }

    /// Prints a line that a shell runs to the same effect.
    pub fn print(&self) -> Result<()> {
        let mut words = Vec::new();
        for (name, value) in &self.variables {
            words.push([name.as_bytes(), b"=", &quote(value)?].concat());
        }
        for argument in &self.argv {
            words.push(quote(argument)?);
        }
        output::result([words.join(&b' '), b"\n".to_vec()].concat())
    }
}

fn quote(word: &OsStr) -> Result<Vec<u8>> {
    Ok(shlex::bytes::try_quote(word.as_bytes())?.into_owned())
}
