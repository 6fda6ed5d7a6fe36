//! Lets us delay each launch of the job by ncu.
//!
//! ncu launches the job anew for each replay pass, and tells nobody, but a job's nodes must launch together. So ncu is
//! given `rangeshim pass-gate FILE PID -- JOB` to launch. That creates FILE, and executes the job once we have removed
//! the file.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::process::Machine;

use crate::cli;

/// How often `rangeshim pass-gate` looks whether it may start the job that it is holding back.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Runs the hidden command `rangeshim pass-gate`, which ncu launches in place of the job. It creates `file`, waits
/// until the `rangeshim ncu` process with the pid `keeper` has removed that, and then executes `job`.
pub fn command(cli::PassGate { file, keeper, job }: &cli::PassGate) -> Result<ExitCode> {
    fs::write(file, "").with_context(|| format!("cannot write {}", file.display()))?;
    let here = Machine::this();
    while file.exists() {
        ensure!(here.runs(*keeper), "the rangeshim command that started ncu has gone");
        std::thread::sleep(POLL_INTERVAL);
    }
    let exec_error = Command::new(&job[0]).args(&job[1..]).exec();
    Err(exec_error).with_context(|| format!("could not start {}", job[0].display()))
}

/// Sees when ncu wants to launch the job, and decides when that launch goes on. It lives in the `rangeshim ncu`
/// process.
pub struct PassGate {
    folder: tempfile::TempDir,
    /// How many of ncu's launches of the job have been allowed to go on.
    pub admitted_launches: u32,
}

impl PassGate {
    pub fn new() -> Result<PassGate> {
        let folder = tempfile::Builder::new().prefix("rangeshim-gate-").tempdir()?;
        Ok(PassGate { folder, admitted_launches: 0 })
    }

    /// The file that exists while `rangeshim pass-gate` is holding back a launch of the job.
    fn waiting_file(&self) -> PathBuf {
        self.folder.path().join("waiting")
    }

    /// The `rangeshim pass-gate … --` to put in front of the job's command line, so that each launch of the job waits
    /// for [`PassGate::open`].
    pub fn argv(&self) -> Result<[OsString; 5]> {
        let program = std::env::current_exe()?;
        let own_pid = std::process::id().to_string();
        Ok([program.into(), "pass-gate".into(), self.waiting_file().into(), own_pid.into(), "--".into()])
    }

    pub fn has_a_launch_waiting(&self) -> bool {
        self.waiting_file().exists()
    }

    /// Lets the waiting launch of the job go on.
    pub fn open(&mut self) -> Result<()> {
        self.admitted_launches += 1;
        Ok(fs::remove_file(self.waiting_file())?)
    }
}
