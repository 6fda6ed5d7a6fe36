//! The library's two lasting threads. The background thread is started only once the process has a rank, and also a
//! policy file to watch, a journal in a run directory or a back end that needs periodic work. Once there is such a
//! journal, it starts the pulse thread, which writes a heartbeat there.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::Pulse;
use rangeshim_protocol::pace;

use crate::base::log::{self, warn_once};
use crate::base::{clock, guard, profilers, signals};
use crate::control::pauses::{self, Pauses};
use crate::control::policy_watch::PolicyWatcher;
use crate::control::{explain, policy};
use crate::state::process::Process;

const TICK: Duration = Duration::from_millis(500);

/// Starts the background thread, if the process needs one and has none yet.
pub fn start(process: &'static Process) {
    // The background thread is needed to watch a policy file, to update a rank's journal that other processes read
    // (`shared`), or for periodic work such as reading CUDA events (`ticks`).
    let needed = process.settings.policy_file.is_some()
        || process.ranks().any(|rank| rank.store.shared || rank.plan().needs.ticks);
    // The background thread starts only once the process has a rank, and the swap lets just one caller start it.
    if !needed || process.rank(0).is_none() || process.is_background_thread_claimed.swap(true, Relaxed) {
        return;
    }
    // Reading an environment variable on the new thread could race with the job's `setenv`. So the logger and the
    // checks for profilers are each called here, which makes them read and cache their variables.
    log::debug(format_args!("starting the background thread"));
    _ = (
        profilers::under_ncu(),
        profilers::under_nsys(),
        profilers::nsys_captures_by_nvtx(),
        profilers::has_one_queue(),
    );
    // The thread starts with signals blocked, so that the job's handlers never run on it.
    let thread = std::thread::Builder::new().name("rangeshim".into());
    match signals::blocked(|| thread.spawn(move || guard::contain(|| run(process)))) {
        Ok(handle) => _ = process.background_thread.set(Box::new(handle.thread().clone())),
        Err(error) => warn_once!(
            "no thread could be started, so the policy file is not watched, journals are copied late, and the stall guard ends nothing: {error}"
        ),
    }
}

/// The background thread's loop. Many times a second it serves `explain` and looks for ranks that have stopped making
/// calls. Twice a second it runs the back ends' periodic work. At intervals that depend on the job's size, it reads the
/// policy file, and copies the ranks' journals to a run directory on a network file system.
fn run(process: &'static Process) {
    let mut watcher = process.settings.policy_file.as_ref().map(PolicyWatcher::new);
    let mut copied = Instant::now();
    let mut looked = copied;
    let mut pauses = Pauses::new();
    let mut has_pulse = false;
    let first_request = process.request();
    // The loop ends for good if this library's code has panicked on any thread.
    while !guard::faulted() {
        let next_tick = Instant::now() + TICK;
        while let Some(left) = next_tick.checked_duration_since(Instant::now()) {
            let has_journal_file = process.ranks().any(|rank| rank.store.shared);
            // The pulse thread writes a heartbeat in each rank's journal, by which other processes tell that the rank
            // is alive. So it is started only once some journal is in a file that they can read.
            if has_journal_file && !has_pulse {
                has_pulse =
                    std::thread::Builder::new().name("rangeshim-pulse".into()).spawn(|| keep_pulse(process)).is_ok();
            }
            // Do the next piece of work for `rangeshim explain`, and learn how soon it must run again (`None` if it is
            // idle). If the user's request is still the process's first, the job is being explained from its start.
            let next_look_for_explain = explain::look(process, process.request() == first_request);
            // The thread sleeps until `explain` must run again, or, if that is idle, until the next check for ranks
            // that have stopped making NCCL calls. The sleep is cut short when the twice-a-second periodic work is due.
            let next_look = next_look_for_explain.or(has_journal_file.then_some(pauses::LOOK_EVERY));
            std::thread::park_timeout(next_look.map_or(left, |wait| wait.min(left)));
            pauses.look_if_due(process);
            // The measuring back ends do their periodic work, such as reading CUDA events, twice a second. One that
            // needs it sooner sets `is_tick_wanted` and unparks this thread.
            if process.is_tick_wanted.swap(false, Relaxed) || Instant::now() >= next_tick {
                process.tick_backends();
            }
        }
        if looked.elapsed() >= pace::poll_interval(process.world_size()) {
            looked = Instant::now();
            if let Some(watcher) = &mut watcher {
                watcher.look(process);
            }
        }
        // A profiler range or a CUPTI session that an earlier policy left open may have ended by now. So the global
        // switches that tell our hooks whether to do more than forward each call are recomputed.
        policy::refresh_switches(process);
        // On a network file system, the run directory gets periodic copies of the ranks' journals. This makes a copy
        // ahead of schedule, if a long journal's ring buffer might otherwise overwrite calls that have not been copied.
        process.ranks().for_each(|rank| rank.store.publish_if_filling());
        if copied.elapsed() >= pace::copy_interval(process.world_size()) {
            process.ranks().for_each(|rank| rank.store.publish());
            copied = Instant::now();
        }
    }
}

/// Writes the time in each rank's journal 40 times a second, as a sign of life. This has a thread of its own because
/// the driver or a file server can block the background thread, and the rank would then seem to have died. All
/// processes of a machine write at the same moments.
fn keep_pulse(process: &Process) {
    loop {
        std::thread::sleep(Duration::from_nanos(Pulse::INTERVAL_NS - clock::uptime() % Pulse::INTERVAL_NS));
        process.ranks().for_each(|rank| rank.journal().beat(clock::uptime()));
    }
}
