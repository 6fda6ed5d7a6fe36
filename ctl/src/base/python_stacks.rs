//! The Python stacks of another process, read from outside without stopping it.

use std::io::ErrorKind;

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};

const NO_PERMISSION: &str = "no permission to read the process; run this as root, or with kernel.yama.ptrace_scope=0, \
                             or in a container with --cap-add SYS_PTRACE";

/// How many times we try to read a process's stacks. A try can fail, because a running thread changes its stack
/// meanwhile.
const READ_ATTEMPTS: usize = 5;

pub struct PythonThread {
    pub name: String,
    /// The thread's stack, as [`python_frames`](super::python_frames) describes it.
    pub frames: Vec<String>,
}

/// Returns each thread of process `pid` that runs Python, with the main thread first. The list is
/// empty if the process runs no Python. An error is a message for the user.
pub fn of(pid: u32) -> Result<Vec<PythonThread>, String> {
    let config = Config { blocking: LockingStrategy::NonBlocking, full_filenames: true, ..Config::default() };
    let is_denied = |error: std::io::Error| error.kind() == ErrorKind::PermissionDenied;
    // A failure of `PythonSpy::new` below is taken to mean that the process runs no Python. So a lack of permission is
    // ruled out first, by opening the process's memory, which needs the same right to trace it.
    if std::fs::File::open(format!("/proc/{pid}/mem")).is_err_and(is_denied) {
        return Err(NO_PERMISSION.into());
    }
    let Ok(mut spy) = PythonSpy::new(pid as py_spy::Pid, &config) else { return Ok(Vec::new()) };
    let mut attempts = std::iter::repeat_with(|| spy.get_stack_traces()).take(READ_ATTEMPTS);
    let traces = attempts.find_map(Result::ok).ok_or("its stacks changed each time that they were read")?;
    let name_and_frames = |trace: py_spy::StackTrace| {
        let frames = trace.frames.iter().map(|frame| format!("{} ({}:{})", frame.name, frame.filename, frame.line));
        PythonThread { frames: frames.collect(), name: trace.thread_name.unwrap_or_else(|| "a thread".into()) }
    };
    // The Python interpreter lists its newest thread first, so reversing the list puts the oldest first.
    Ok(traces.into_iter().rev().map(name_and_frames).filter(|thread| !thread.frames.is_empty()).collect())
}
