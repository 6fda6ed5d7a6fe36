//! The demo's job over the stand-ins: a script of two ranks, one of which is slow on purpose.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rangeshim_protocol::vars;

use crate::base::{embedded, shell};

/// The file of a demo's run directory that sets the variables with which the user can run the job again.
pub const VARIABLES_FILE: &str = "stand-ins.sh";

/// The only variables of the user's that the demo's own commands get. Any other could be one of rangeshim's or of a
/// launcher's, and change what the demo shows.
const INHERITED_VARIABLES: [&str; 6] = ["PATH", "HOME", "XDG_CACHE_HOME", "TMPDIR", "PYTHONHOME", embedded::LIB_DIR];

/// This program succeeds in a Python that can run `train.py`, and whose stacks the library can read.
const PYTHON_PROBE: &str = "import ctypes, sys; \
    sys.exit(not (sys.implementation.name == 'cpython' and (3, 10) <= sys.version_info[:2] <= (3, 15)))";

pub struct StandInJob {
    /// The folder into which the stand-ins and the scripts have been unpacked.
    folder: PathBuf,
    /// Whether the job is the Python script. Only Python's stacks have lines, so the C program is second best.
    pub is_python: bool,
}

impl StandInJob {
    pub fn unpack() -> Result<StandInJob> {
        let mut job = StandInJob { folder: embedded::stand_ins()?, is_python: false };
        let mut probe = job.command("python3");
        probe.args(["-c", PYTHON_PROBE]).stdout(Stdio::null()).stderr(Stdio::null());
        job.is_python = probe.status().is_ok_and(|status| status.success());
        Ok(job)
    }

    pub fn script(&self) -> &'static str {
        if self.is_python { embedded::DEMO_PYTHON_SCRIPT } else { embedded::DEMO_SHELL_SCRIPT }
    }

    /// The job's command line, for a working directory that has its script.
    pub fn words(&self) -> [&'static str; 2] {
        [if self.is_python { "python3" } else { "/bin/sh" }, self.script()]
    }

    /// The job's command line for any working directory, with the number of `steps` to make.
    pub fn argv(&self, steps: u32) -> Vec<OsString> {
        let [interpreter, script] = self.words();
        vec![interpreter.into(), self.folder.join(script).into(), steps.to_string().into()]
    }

    /// The variables that make the job and `rangeshim` use the stand-ins.
    pub fn variables(&self) -> [(&'static str, OsString); 3] {
        // The stand-ins must come before a real driver or NCCL. The user's folders stay, since Python may need them.
        let mut search_path = self.folder.clone().into_os_string();
        if let Some(inherited) = std::env::var_os("LD_LIBRARY_PATH").filter(|folders| !folders.is_empty()) {
            search_path.extend([":".into(), inherited]);
        }
        [
            (embedded::STAND_INS_VARIABLE, self.folder.clone().into()),
            (vars::CUPTI, self.folder.join(embedded::STAND_IN_CUPTI).into()),
            ("LD_LIBRARY_PATH", search_path),
        ]
    }

    /// A command for `program` that has the job's variables, and hardly any of the user's.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        let inherited = INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.env_clear().envs(inherited).envs(self.variables()).stdin(Stdio::null());
        command
    }

    /// Puts the script and [`VARIABLES_FILE`] in `run`, where the user can read them and repeat the demo's commands.
    pub fn copy_to(&self, run: &Path) -> Result<()> {
        let export =
            |(name, value): (&str, OsString)| format!("export {name}={}\n", shell::quote(value.as_encoded_bytes()));
        let copy = || {
            std::fs::write(run.join(self.script()), std::fs::read(self.folder.join(self.script()))?)?;
            std::fs::write(run.join(VARIABLES_FILE), String::from_iter(self.variables().map(export)))
        };
        copy().with_context(|| format!("cannot write the demo's job to {}", run.display()))
    }
}
