//! ncu launches the job for each pass without a word. With other nodes, a gate stands between the
//! two: `rangeshim pass-gate` leaves a file, and becomes the job once that file is taken away.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::process::Machine;

use crate::cli;

pub fn command(cli::PassGate { file, keeper, job }: &cli::PassGate) -> Result<ExitCode> {
    fs::write(file, "").with_context(|| format!("cannot write {}", file.display()))?;
    while file.exists() {
        ensure!(Machine::this().runs(*keeper), "the rangeshim command that started ncu has gone");
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(Command::new(&job[0]).args(&job[1..]).exec()).with_context(|| format!("could not start {}", job[0].display()))
}

pub struct Gate {
    folder: tempfile::TempDir,
    /// Launches that it has let through.
    pub passed: u32,
}

impl Gate {
    pub fn new() -> Result<Gate> {
        Ok(Gate { folder: tempfile::Builder::new().prefix("rangeshim-gate-").tempdir()?, passed: 0 })
    }

    fn file(&self) -> PathBuf {
        self.folder.path().join("waiting")
    }

    /// What goes in front of the job's arguments.
    pub fn words(&self) -> Result<[OsString; 5]> {
        let (program, keeper) = (std::env::current_exe()?, std::process::id().to_string());
        Ok([program.into(), "pass-gate".into(), self.file().into(), keeper.into(), "--".into()])
    }

    pub fn has_a_launch_waiting(&self) -> bool {
        self.file().exists()
    }

    pub fn open(&mut self) -> Result<()> {
        self.passed += 1;
        Ok(fs::remove_file(self.file())?)
    }
}
