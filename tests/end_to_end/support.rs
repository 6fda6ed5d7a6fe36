//! A scratch folder to run things in, and ways to see what they did.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::{self, Snapshot};
use rustix::process::{self, Pid, Signal};

pub const RANGESHIM: &str = packaged(option_env!("PACKAGED_BINARY"), env!("CARGO_BIN_EXE_rangeshim"));
pub const LIBRARY: &str = packaged(option_env!("PACKAGED_LIBRARY"), concat!(env!("OUT_DIR"), "/librangeshim.so"));
pub const JOB: &str = concat!(env!("OUT_DIR"), "/standin-job");
pub const CUDA: &str = concat!(env!("OUT_DIR"), "/libcuda.so.1");
pub const NCCL: &str = concat!(env!("OUT_DIR"), "/libnccl.so.2");
pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// `ci/packages` runs these tests on the files that it has built with another linker.
const fn packaged(path: Option<&'static str>, otherwise: &'static str) -> &'static str {
    if let Some(path) = path { path } else { otherwise }
}

/// Long enough that only a deadlock reaches it.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Sandbox {
        Sandbox(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command with none of the variables of whoever runs the tests.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
        command.env("XDG_CACHE_HOME", self.path("cache")).env("STANDIN_TRACE", self.path("trace"));
        command.env("NVTX_INJECTION64_PATH", CUDA).current_dir(self.0.path());
        command
    }

    /// `program` under the library. `settings` are `NAME=value` words, less the `RANGESHIM_` of
    /// those in lower case.
    pub fn preloaded(&self, program: impl AsRef<OsStr>, settings: &str) -> Command {
        let mut command = self.command(program);
        command.env("LD_PRELOAD", LIBRARY);
        for (name, value) in settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
            let ours = name.starts_with(char::is_lowercase).then(|| format!("RANGESHIM_{}", name.to_uppercase()));
            command.env(ours.as_deref().unwrap_or(name), value);
        }
        command
    }

    /// Runs the stand-in job under the library, and expects it to succeed.
    pub fn job(&self, settings: &str, script: &str) -> Done {
        self.finish(self.preloaded(JOB, settings).args(script.split_whitespace())).succeeded()
    }

    /// The word `JOB` stands for the stand-in job, `RANK` for a script that runs one rank of it, and `FAKE`
    /// for the imitation of ncu.
    pub fn line(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut command = self.command(program);
        command.args(arguments.split_whitespace().map(|word| match word {
            "JOB" => JOB.into(),
            "FAKE" => fixture("ncu"),
            "RANK" => fixture("rank"),
            _ => PathBuf::from(word),
        }));
        command
    }

    pub fn rangeshim_command(&self, arguments: &str) -> Command {
        self.line(&format!("{RANGESHIM} {arguments}"))
    }

    pub fn rangeshim(&self, arguments: &str) -> Done {
        self.finish(&mut self.rangeshim_command(arguments))
    }

    pub fn start(&self, command: &mut Command) -> Running {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let [out, err] = ["out", "err"].map(|stream| self.path(&format!(".{stream}{number}")));
        command.stdin(Stdio::null()).stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap());
        // A shell starts background jobs with Ctrl-C ignored, and the tests may be one.
        // SAFETY: `signal` may be called between `fork` and `exec`.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGINT, libc::SIG_DFL))) };
        Running { child: command.process_group(0).spawn().unwrap(), out, err }
    }

    /// Runs a command to its end, with a fresh trace.
    pub fn finish(&self, command: &mut Command) -> Done {
        _ = fs::remove_file(self.path("trace"));
        self.start(command).wait()
    }

    /// Compiles a file of `tests/fixtures` to `product`, a library if that has `.so` in its name.
    pub fn compile(&self, source: &str, product: &str, flags: &[&str]) -> PathBuf {
        let mut command = self.command(env!("STANDIN_CC"));
        command.args(["-Wall", "-Werror", "-pthread", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-o", product]);
        command.args(["include", "ctl/standin"].map(|folder| format!("-I{REPOSITORY}/{folder}")));
        if product.contains(".so") {
            command.args(["-shared", "-fPIC", &format!("-Wl,-soname,{product}")]);
        }
        command.arg(fixture(source)).args(flags).args(["-ldl", concat!("-Wl,-rpath,", env!("OUT_DIR"))]);
        self.start(&mut command).wait().succeeded();
        self.path(product)
    }

    /// Compiles a program over an NCCL and a driver that do nothing.
    pub fn compile_over_nothing(&self, source: &str) -> PathBuf {
        self.compile("empty_driver.c", "libcuda.so.1", &["-Wl,-Bsymbolic"]);
        self.compile("empty_nccl.c", "libnccl.so.2", &[]);
        self.compile(source, "program", &["-O1", "-rdynamic", "libnccl.so.2", "libcuda.so.1"])
    }

    /// What the stand-ins saw of one process.
    pub fn trace(&self, process: u32) -> Vec<String> {
        let text = fs::read_to_string(self.path("trace")).unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.strip_prefix(&format!("{process} ")));
        lines.filter(|line| !line.starts_with("pid ")).map(String::from).collect()
    }

    /// A process's profiler starts and stops, with their GPUs.
    pub fn markers(&self, process: u32) -> Vec<String> {
        self.trace(process).into_iter().filter(|line| line.starts_with("st")).collect()
    }

    /// A process's launches by short name, with `[` and `]` for the profiler's start and stop.
    pub fn timeline(&self, process: u32) -> String {
        self.events(process, false)
    }

    /// The same, with `<` for each NVTX push and `>` for each pop.
    pub fn labelled_timeline(&self, process: u32) -> String {
        self.events(process, true)
    }

    fn events(&self, process: u32, labels: bool) -> String {
        let trace = self.trace(process);
        let events = trace.iter().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            ["launch", name, ..] => Some(name.trim_start_matches("ncclDevKernel_").trim_end_matches("_standin")),
            ["start", _] => Some("["),
            ["stop", _] => Some("]"),
            ["push", ..] if labels => Some("<"),
            ["pop"] if labels => Some(">"),
            ["pop", ..] if labels => Some("!"),
            _ => None,
        });
        events.collect::<Vec<_>>().join(" ")
    }

    /// How often the script `RANK` has been launched as this rank.
    pub fn launches(&self, rank: u32) -> usize {
        fs::read(self.path(&format!("launches-{rank}"))).unwrap_or_default().len()
    }

    #[track_caller]
    pub fn assert_no_rank_is_left(&self, folder: &str) {
        let pids: Vec<_> = self.journals(folder).iter().map(|journal| journal.origin.pid).collect();
        assert!(!pids.is_empty() && pids.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
    }

    /// The journals in a folder, by rank.
    pub fn journals(&self, folder: &str) -> Vec<Snapshot> {
        let files = fs::read_dir(self.path(folder)).into_iter().flatten().map(|entry| entry.unwrap().path());
        let files = files.filter(|path| path.extension().is_some_and(|extension| extension == journal::EXTENSION));
        let mut journals: Vec<_> = files.map(|path| journal::read(&path).unwrap()).collect();
        journals.sort_by_key(|journal| journal.identity.rank);
        journals
    }
}

/// Rank 0's timeline for a selector and a script of the stand-in job.
pub fn timeline(select: &str, script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.job(&format!("select={select}"), script);
    sandbox.timeline(0)
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(REPOSITORY).join("tests/fixtures").join(name)
}

/// A process that is ended, with its group, if a test fails while it runs.
pub struct Running {
    child: Child,
    out: PathBuf,
    err: PathBuf,
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn kill_group(&self) {
        self.signal_group(Signal::KILL);
    }

    pub fn signal_group(&self, signal: Signal) {
        _ = process::kill_process_group(Pid::from_child(&self.child), signal);
    }

    pub fn printed(&self) -> String {
        read(&self.out) + &read(&self.err)
    }

    pub fn wait_for(&self, text: &str) {
        eventually(|| self.printed().contains(text), || format!("{text:?} in {}", self.printed()));
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(mut self) -> Done {
        let err = self.err.clone();
        eventually(|| self.has_ended(), || format!("the process to end: {}", read(&err)));
        let status = self.child.wait().unwrap();
        Done { code: status.code().unwrap_or_else(|| -status.signal().unwrap()), out: read(&self.out), err: read(&err) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.kill_group();
            _ = self.child.wait();
        }
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()
}

pub fn eventually(mut holds: impl FnMut() -> bool, awaited: impl Fn() -> String) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {}", awaited());
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[derive(Debug, PartialEq)]
pub struct Done {
    /// Negative for a signal.
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Done {
    #[track_caller]
    pub fn succeeded(self) -> Done {
        assert_eq!(self.code, 0, "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn failed_with(self, cause: &str) -> Done {
        assert!(self.code > 0 && self.err.contains(cause), "expected {cause:?}, and got {}: {}", self.code, self.err);
        self
    }

    #[track_caller]
    pub fn said_once(self, text: &str) -> Done {
        assert_eq!(self.err.matches(text).count(), 1, "{text:?} in: {}", self.err);
        self
    }

    #[track_caller]
    pub fn said_nothing(self) -> Done {
        assert_eq!(self.err, "");
        self
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).unwrap()
    }
}
