//! The library's one thread. It is started only once there is a rank, and a policy file
//! to watch, a journal in a run directory or a back end that needs it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::base::log::{self, warn_once};
use crate::base::thread::Thread;
use crate::base::{guard, profilers};
use crate::control::policy;
use crate::control::policy_watch::Watcher;
use crate::control::pulse::{self, Pulse};
use crate::state::process::Process;

const COPY_EVERY: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(500);
/// Looks at the policy file that a whole job makes in a second, at most. More could slow a file server.
const LOOKS: u32 = 4000;

pub fn start(process: &'static Process) {
    let needed = process.settings.policy_file.is_some()
        || process.ranks().any(|rank| rank.store.shared || rank.plan().needs.ticks);
    if !needed || process.rank(0).is_none() || process.is_background_thread_claimed.swap(true, Relaxed) {
        return;
    }
    // Reading a variable on another thread could meet the job's `setenv`, so these read theirs now.
    log::debug(format_args!("starting the background thread"));
    _ = (profilers::under_ncu(), profilers::nsys_captures_by_nvtx());
    // With signals blocked, so that the job's handlers never run on our thread.
    let thread = std::thread::Builder::new().name("rangeshim".into());
    match log::without_signals(|| thread.spawn(move || guard::contain(|| run(process)))) {
        Ok(handle) => _ = process.background_thread.set(Box::new(handle.thread().clone())),
        Err(error) => warn_once!(
            "no thread could be started, so the policy file is not watched, journals are copied late, and the stall guard ends nothing: {error}"
        ),
    }
}

fn run(process: &'static Process) {
    let (mut watcher, mut copied) = (process.settings.policy_file.as_ref().map(Watcher::new), Instant::now());
    let (mut looked, mut pulse) = (copied, Pulse::new());
    while !guard::faulted() {
        let next_tick = Instant::now() + TICK;
        while let Some(left) = next_tick.checked_duration_since(Instant::now()) {
            let is_read = process.ranks().any(|rank| rank.store.shared);
            let nap = if is_read { left.min(pulse::INTERVAL) } else { left };
            std::thread::park_timeout(nap);
            pulse.beat(process);
            if process.is_tick_wanted.swap(false, Relaxed) || Instant::now() >= next_tick {
                tick_backends(process);
            }
        }
        let world_size = process.rank(0).and_then(|rank| rank.identity().world_size).unwrap_or(1);
        if looked.elapsed() >= (Duration::from_secs(world_size.into()) / LOOKS).min(COPY_EVERY) {
            looked = Instant::now();
            if let Some(watcher) = &mut watcher {
                watcher.look(process);
            }
        }
        // What an earlier policy had left open may have ended by now.
        policy::refresh_switches(process);
        process.ranks().for_each(|rank| rank.store.publish_if_filling());
        if copied.elapsed() >= COPY_EVERY {
            process.ranks().for_each(|rank| rank.store.publish());
            copied = Instant::now();
        }
    }
}

fn tick_backends(process: &Process) {
    for rank in process.ranks() {
        for backend in rank.backends {
            Thread::with(|thread| thread.in_driver.during(|| backend.tick(rank)));
        }
    }
}
