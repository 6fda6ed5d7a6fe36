//! The user's job as a command line, with the environment variables that preload our library into it and configure
//! that.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use rangeshim_protocol::journal::Journal;
use rangeshim_protocol::{CommKernels, ModeVariables, Policy, Switch, duration, vars};

use super::program_check::check_program;
use super::signals;
use crate::base::{embedded, output};

/// The capacity, in NCCL calls, that a rank's journal file needs to hold three training steps of 10,000 calls each.
const CALLS_FOR_A_LONG_STEP: usize = 1 << 15;

/// A job's command line, with the environment variables that `rangeshim` adds for it.
#[derive(Clone)]
pub struct Job {
    pub argv: Vec<OsString>,
    variables: Vec<(&'static str, OsString)>,
    /// The path of our library, if the job preloads it.
    library: Option<PathBuf>,
}

impl Job {
    /// Returns a job that runs `argv` without our preloaded library. Fails if the program cannot be started.
    pub fn plain(argv: &[OsString]) -> Result<Job> {
        check_program(&argv[0])?;
        Ok(Job { argv: argv.to_vec(), variables: Vec::new(), library: None })
    }

    /// Returns a job that runs `argv` with the library in `LD_PRELOAD`. Fails if the program cannot be started, or if
    /// one of the user's `RANGESHIM_*` variables has a bad value.
    pub fn preloaded(argv: &[OsString]) -> Result<Job> {
        check_program(&argv[0])?;
        check_inherited_variables()?;
        let library = embedded::library()?;
        Ok(Job { argv: argv.to_vec(), variables: vec![("LD_PRELOAD", preload_list(&library))], library: Some(library) })
    }

    /// Sets an environment variable for the job.
    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) -> &mut Job {
        self.variables.push((name, value.into()));
        self
    }

    /// Sets the environment variables that tell our preloaded library what to profile. Every setting in `policy` is
    /// passed, so that the library takes none from the user's environment or from a policy file.
    fn set_policy(&mut self, policy: &Policy) -> &mut Job {
        self.set(vars::SELECT, policy.select.to_string())
            .set(vars::RANKS, policy.ranks.to_string())
            .set(vars::MARKER, policy.marker.to_string());
        if let Some(path) = policy.mode.cupti() {
            self.set(vars::CUPTI, path);
        }
        // A policy's mode says what our library measures, such as GPU counters, the times of NCCL calls, or a kernel
        // trace. This gives the values of the environment variables that select the mode. Those of the other modes are
        // empty.
        let ModeVariables { explain, watch, time, metrics, each } = policy.mode.as_variables();
        for (name, value) in [
            (vars::METRICS, metrics),
            (vars::EACH, each),
            (vars::TIME, time),
            (vars::EXPLAIN, explain),
            (vars::FOR, watch),
            // `RANGESHIM_POLICY` names a file of profiling settings. It is blanked, so that our library takes its
            // settings only from the variables that we set here.
            (vars::POLICY, String::new()),
        ] {
            // An empty value tells our library to ignore a variable that the job would inherit from the user's
            // environment. If the user has not set that variable, the empty value is not needed.
            if !value.is_empty() || vars::get(name).is_some() {
                self.set(name, value);
            }
        }
        self
    }

    /// Returns a copy of this job that profiles what `policy` says, and whose ranks write their journal files in
    /// `folder`.
    pub fn with_policy(&self, policy: &Policy, folder: &Path) -> Job {
        let mut job = self.clone();
        job.set_policy(policy).set(vars::DIR, folder);
        if policy.asks_anything() { job.following_nvtx() } else { job }
    }

    /// Has NVTX pass the job's ranges to our library, from which that learns the layers of calls. If the user's
    /// environment names a profiler for that, it stays, and the library listens in. So it does under ncu and nsys,
    /// which replace the variable's value with their own.
    pub fn following_nvtx(mut self) -> Job {
        if let Some(library) = self.library.clone().filter(|_| std::env::var_os(vars::NVTX_INJECTION).is_none()) {
            self.set(vars::NVTX_INJECTION, library);
        }
        self
    }

    /// Makes each rank's journal file hold three training steps of 10,000 NCCL calls, unless the user has set its
    /// capacity.
    pub fn keeping_a_long_step(mut self) -> Job {
        if vars::get(vars::CALLS).is_none() {
            self.set(vars::CALLS, CALLS_FOR_A_LONG_STEP.to_string());
        }
        self
    }

    /// The environment variables that `rangeshim` adds for this job, without the blank ones.
    pub fn variables(&self) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
        self.variables
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (*name, value.to_string_lossy()))
    }

    /// Returns the command that starts the job, with the environment variables that `rangeshim` adds for it.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.argv[0]);
        command.args(&self.argv[1..]).envs(self.variables.iter().cloned());
        // Rust resets SIGPIPE in a child process. If we were started with that signal ignored, the job must ignore it
        // too.
        signals::pass_on_sigpipe(&mut command);
        command
    }

    /// Prints the job's variables and arguments as one line that can be pasted into a shell.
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

/// Fails if a `RANGESHIM_*` variable that the job inherits from the user has a value that our preloaded library cannot
/// parse.
fn check_inherited_variables() -> Result<()> {
    if let Some(rank) = vars::get(vars::RANK)
        && rank.parse::<u32>().is_err()
    {
        bail!("{}: `{rank}` is not a rank", vars::RANK);
    }
    if let Some(text) = vars::get(vars::WAIT) {
        duration::parse(&text).context(vars::WAIT)?;
    }
    if let Some(text) = vars::get(vars::CALLS) {
        Journal::parse_capacity(&text).context(vars::CALLS)?;
    }
    if let Some(text) = vars::get(vars::COMM_KERNELS) {
        text.parse::<CommKernels>().context(vars::COMM_KERNELS)?;
    }
    for name in [vars::SITES, vars::PLUGIN] {
        if let Some(text) = vars::get(name) {
            text.parse::<Switch>().context(name)?;
        }
    }
    Ok(())
}

/// Returns the job's `LD_PRELOAD`: our `library`, and then the user's own entries. Ours must be first, because another
/// library's `dlsym` hook ahead of it could call glibc's directly, and so bypass our own `dlsym` hook.
fn preload_list(library: &Path) -> OsString {
    let inherited = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let inherited_entries = inherited.as_bytes().split(|byte| b": ".contains(byte));
    // The user's entries for our library are dropped, since a second copy would give each NCCL call two profiler
    // ranges.
    let is_our_library = |entry: &[u8]| Path::new(OsStr::from_bytes(entry)).file_name() == library.file_name();
    let mut entries = vec![library.as_os_str().as_bytes()];
    entries.extend(inherited_entries.filter(|entry| !entry.is_empty() && !is_our_library(entry)));
    OsString::from_vec(entries.join(&b':'))
}

fn quote(word: &OsStr) -> Result<Vec<u8>> {
    Ok(shlex::bytes::try_quote(word.as_bytes())?.into_owned())
}
