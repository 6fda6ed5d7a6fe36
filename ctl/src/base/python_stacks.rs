//! The Python stacks of another process, read from outside without stopping it.

use std::io::ErrorKind;

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};

const NO_PERMISSION: &str = "no permission to read the process; run this as root, or with kernel.yama.ptrace_scope=0, \
                             or in a container with --cap-add SYS_PTRACE";

/// A name for each thread, with its frames from the innermost on. It is empty if the process runs no Python.
pub fn of(pid: u32) -> Result<Vec<(String, Vec<String>)>, String> {
    let config = Config { blocking: LockingStrategy::NonBlocking, full_filenames: true, ..Config::default() };
    let is_denied = |error: std::io::Error| error.kind() == ErrorKind::PermissionDenied;
    if std::fs::File::open(format!("/proc/{pid}/mem")).is_err_and(is_denied) {
        return Err(NO_PERMISSION.into());
    }
    let Ok(mut spy) = PythonSpy::new(pid as py_spy::Pid, &config) else { return Ok(Vec::new()) };
    // A thread that runs can change its stack under the reader.
    let mut attempts = std::iter::repeat_with(|| spy.get_stack_traces()).take(5);
    let traces = attempts.find_map(Result::ok).ok_or("its stacks changed each time that they were read")?;
    let thread = |trace: py_spy::StackTrace| {
        let frames = trace.frames.iter().map(|it| format!("{} ({}:{})", it.name, it.filename, it.line));
        (trace.thread_name.unwrap_or_else(|| "a thread".into()), frames.collect::<Vec<_>>())
    };
    // The interpreter lists its newest thread first.
    Ok(traces.into_iter().rev().map(thread).filter(|(_, frames)| !frames.is_empty()).collect())
}
