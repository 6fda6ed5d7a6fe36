//! The library's start, and what it does after a panic of its own, at a fork and at the process's exit.
//!
//! The environment is read at the first hooked call and not at load, because launchers set it late.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use once_cell::race::{OnceBool, OnceBox};
use rangeshim_cupti::SearchPath;
use rangeshim_protocol::journal::Journal;
use rangeshim_protocol::{CommKernels, InputError, Mode, Overrides, Policy, Switch, duration, policy_file, vars};

use crate::base::switches::WatchedNames;
use crate::base::thread::Thread;
use crate::base::{forks, guard, log, switches};
use crate::control::policy;
use crate::cuda::driver::{Driver, Function};
use crate::cuda::kernel_skip_cache::{self, CacheEntry};
use crate::state::backend::Release;
use crate::state::comm;
use crate::state::process::{self, PolicyFile, Process, Settings};
use crate::state::refusal::EarlyEnd;
use crate::sync::{capture, gate, standstill};
use crate::{ranges, sites};

/// By default we wait this long for running NCCL work to end, before a profiler range opens or closes. It is this long
/// because a collective takes 4 s under ncu when its ranks share one GPU.
const DEFAULT_WAIT: Duration = Duration::from_secs(10);

/// Returns the state of this process, and starts the library if this is the first call.
pub fn process() -> &'static Process {
    Process::existing().unwrap_or_else(start)
}

/// Returns the state of this process to a hook of the CUDA driver, and starts the library only if the environment has
/// selectors. A job can launch kernels long before it makes a communicator, or never make one. So without selectors
/// this returns `None`, and the environment is read again later.
pub fn process_if_selecting() -> Option<&'static Process> {
    if let Some(process) = Process::existing() {
        return Some(process);
    }
    if !Policy::from_environment().is_ok_and(|policy| policy.select.is_empty()) {
        return Some(process());
    }
    // Our hooks start out examining every kernel launch, so that the job's first launch comes here to read the
    // environment. No selectors are set, so later launches need be examined only if there is a journal to keep.
    switches::set_watched_names(WatchedNames { all: false, of_providers: vars::path(vars::DIR).is_some() });
    // Another thread may have just started the library, with a policy that needs our hooks to examine each kernel
    // launch. We may have turned that off again by mistake, so recompute from the policy which hooks are active.
    if let Some(process) = Process::existing() {
        policy::refresh_switches(process);
    }
    None
}

/// Returns the state of this process to the hook that launches the kernel `function`. If there is a journal to keep, a
/// kernel that communicates starts the library, as a communicator does. Any other is not looked at again until then.
pub fn process_for_launch(function: Function) -> Option<&'static Process> {
    static USERS_KERNELS: OnceBox<CommKernels> = OnceBox::new();
    let cache_entry = CacheEntry::of(function);
    // The environment is read at the first launch, and not again for each new kernel.
    let started = if switches::watching_providers() { Process::existing() } else { process_if_selecting() };
    if started.is_some() || !switches::watching_providers() || function.0 == 0 {
        return started;
    }
    let users_kernels = USERS_KERNELS
        .get_or_init(|| Box::new(vars::get(vars::COMM_KERNELS).and_then(|text| text.parse().ok()).unwrap_or_default()));
    let is_of_a_provider = |name: Option<&str>| name.is_some_and(|name| users_kernels.name_of(name).family.is_some());
    if !cache_entry.is_skippable() && Driver::get()?.with_kernel_name(function, is_of_a_provider) {
        return Some(process());
    }
    cache_entry.mark_skippable();
    None
}

/// Decides from the environment whether to follow the job's labels, if it opens one before the library has started. A
/// job's first collective, which starts the library, may already lie inside some.
pub fn decide_on_labels() {
    switches::decide_on_labels(|| {
        forks::in_each_child(reset_after_fork);
        environment_wants_sites() || Policy::from_environment().is_ok_and(|policy| policy.asks_anything())
    });
}

/// Whether the user has asked for layers as such, with `list` or a `layer=` term, and not only for something that shows
/// them. The first answer is kept.
pub fn wants_every_label() -> bool {
    static ANSWER: OnceBool = OnceBool::new();
    ANSWER.get_or_init(|| match Process::existing() {
        Some(process) => process.settings.sites || process.policy().select.has_layers(),
        None => environment_wants_sites() || Policy::from_environment().is_ok_and(|policy| policy.select.has_layers()),
    })
}

fn environment_wants_sites() -> bool {
    vars::get(vars::SITES).is_some_and(|text| matches!(text.parse(), Ok(Switch(true))))
}

/// Reads the environment and the policy, and makes the `Process`. If two threads race to do so, both get the winner's.
#[cold]
fn start() -> &'static Process {
    forks::in_each_child(reset_after_fork);
    guard::after_fault(close_ranges_after_fault);
    let absolute = |name| vars::path(name).map(|path| std::path::absolute(&path).unwrap_or(path));
    let directory = absolute(vars::DIR);
    let file = absolute(vars::POLICY);
    let FirstPolicy { policy, error, policy_file } = read_first_policy(file, directory.as_deref());
    let switch = |name| setting(name, str::parse).map(|Switch(on)| on);
    let settings = Settings {
        sites: directory.is_some() && switch(vars::SITES) == Some(true),
        directory,
        policy_file,
        timeout: setting(vars::WAIT, duration::parse).unwrap_or(DEFAULT_WAIT),
        calls: setting(vars::CALLS, Journal::parse_capacity).unwrap_or(Journal::DEFAULT_CALLS),
        plugin: switch(vars::PLUGIN),
        comm_kernels: setting(vars::COMM_KERNELS, str::parse).unwrap_or_default(),
        cupti_search: SearchPath::from_environment(),
    };
    match Process::create(settings, policy) {
        Ok(process) => {
            install_handlers();
            warn_of_settings(process, error);
            policy::refresh_switches(process);
            // Kernels may have been found skippable before there were selectors to try them against.
            kernel_skip_cache::forget_all();
            process
        }
        Err(earlier) => earlier,
    }
}

/// The policy with which the process starts.
struct FirstPolicy {
    policy: Policy,
    /// Set if the user must be told that the policy file or a variable is bad.
    error: Option<String>,
    /// Set if the file is to be watched for later policies.
    policy_file: Option<PolicyFile>,
}

/// Makes the policy that the process starts with, from the policy `file`, if there is one, and the environment
/// variables that override it. If either is invalid, nothing is selected. The result also has the `error` to warn of,
/// if any, and the `policy_file` to watch for later policies. `directory` is the run directory.
fn read_first_policy(file: Option<PathBuf>, directory: Option<&Path>) -> FirstPolicy {
    let first = file.as_deref().map_or(Ok(Policy::default()), policy_file::read).map_err(|error| error.to_string());
    let variables = Overrides::default().or_variables().map_err(|error| error.to_string());
    // While the policy file is missing or empty, the environment variables alone make the policy.
    let is_unwritten = file.as_deref().is_some_and(policy_file::is_unwritten);
    let base = if is_unwritten { Ok(Policy::default()) } else { first.clone() };
    // An empty policy file needs no warning. Nor does a missing one if there is a run directory: the file is then
    // watched, and `PolicyWatcher` warns of it once for the whole job.
    let file_needs_no_warning = is_unwritten && (directory.is_some() || file.as_deref().is_some_and(Path::exists));
    // Apply the environment variables on top of the file's policy. If the file is missing but the variables ask for a
    // measurement by themselves, the user is not warned of the file.
    let (policy, error) = match base.and_then(|base| Ok(base.overridden(variables.clone()?))) {
        Ok(policy) if policy.asks_anything() || file_needs_no_warning => (policy, None),
        Ok(policy) => (policy, first.clone().err()),
        Err(error) => (Policy::default(), Some(error)),
    };
    // The policy file is watched for changes only if two things hold. There must be a run directory, where ranks agree
    // at which collective a new policy starts. And the environment variables, which override every policy read from the
    // file, must be valid.
    let policy_file = match (file, directory, variables) {
        (Some(file), Some(directory), Ok(variables)) => {
            Some(PolicyFile { file, directory: directory.into(), first, variables })
        }
        _ => None,
    };
    FirstPolicy { policy, error, policy_file }
}

/// Returns the value of the variable `name`. A value that does not parse is warned of, and counts as unset.
fn setting<T>(name: &str, parse: impl Fn(&str) -> Result<T, InputError>) -> Option<T> {
    parse(&vars::get(name)?).inspect_err(|error| log::warn(format_args!("{name}: {error}"))).ok()
}

/// Installs the panic hook and the exit handler, once. A forked child that starts the library again has inherited them.
fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    // A child that was forked half-way through would take the handlers for installed, and lack them.
    forks::without_forks(|| {
        if !INSTALLED.swap(true, Relaxed) {
            guard::quieten_panics();
            forks::register_exit_handler(at_exit);
            // Handlers run in reverse order, so the status is in the journals before those are closed.
            forks::register_exit_status_handler(note_exit_status);
        }
    });
}

/// Warns of `error`, a mistake in the policy that the process starts with, and of environment variables that do nothing
/// without another one.
fn warn_of_settings(process: &Process, error: Option<String>) {
    let policy = process.policy();
    let is_watched = process.settings.policy_file.is_some();
    if let Some(error) = error {
        let until = if is_watched { ", until that file is written" } else { "" };
        log::warn(format_args!("{error}. The job runs on without profiling{until}"));
    }
    let asked = match policy.mode {
        Mode::Markers => return,
        Mode::Explain { .. } if process.settings.directory.is_some() => return,
        Mode::Explain { .. } => return log::warn(format_args!("{} does nothing without {}", vars::EXPLAIN, vars::DIR)),
        Mode::Counters { .. } => vars::METRICS,
        Mode::Time => vars::TIME,
    };
    if policy.select.is_empty() && !is_watched {
        log::warn(format_args!("{asked} does nothing without {}; `count=all` selects every call", vars::SELECT));
    }
}

/// Ends every rank's profiler range early, after this library's own code has panicked.
fn close_ranges_after_fault() {
    for rank in process::all_ranks() {
        Thread::with(|thread| ranges::cut_short(rank, thread, EarlyEnd::Fault));
    }
}

/// Makes a forked child forget its parent's state. It only stores to atomics, as is safe in the child of a threaded
/// process.
fn reset_after_fork() {
    sites::reset_labels_after_fork();
    // Drop the pointer to the parent's `Process` (this library's state), since the parent's other threads may have held
    // its locks at the fork. `abandon` returns false if the parent had none, and nothing else then needs a reset.
    if Process::abandon() {
        switches::reset_after_fork();
        comm::reset_after_fork();
        kernel_skip_cache::forget_all();
        capture::reset_after_fork();
        gate::reset_after_fork();
        standstill::reset_after_fork();
    }
}

/// Records in each rank's journal that the job has called `exit` with a `status` other than 0.
extern "C" fn note_exit_status(status: c_int, _: *mut c_void) {
    if status != 0 {
        process::all_ranks().for_each(|rank| rank.journal().note_failure());
    }
}

/// Runs when the job calls `exit`: has each rank's back ends save their results, and closes each rank's journal.
extern "C" fn at_exit() {
    // Our background thread may be querying a CUDA stream, and the driver's exit handlers may free what such a query
    // uses. The thread holds `pause_lock` during a query, so wait up to a second for that lock.
    if let Some(process) = Process::existing() {
        process.is_exiting.store(true, SeqCst);
        drop(process.pause_lock.try_read_recursive_for(Duration::from_secs(1)));
    }
    for rank in process::all_ranks() {
        guard::contain(|| Thread::with(|thread| rank.release_backends(thread, Release::Exit)));
        guard::contain(|| rank.finish());
    }
}
