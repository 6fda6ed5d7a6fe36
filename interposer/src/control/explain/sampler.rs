//! The thread that samples a process's ranks while `explain` watches them.
//!
//! The job's threads are never stopped or signalled. For each sample, this thread:
//!
//! 1. asks to hear of the job's next launch, which tells it the threads and streams that launch work;
//! 2. waits for half a millisecond, and so learns whether the host is launching now;
//! 3. reads each rank's Python stack, and asks the driver whether the rank's own streams are idle.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rangeshim_protocol::hosts::{self, HostState};
use rangeshim_protocol::request::Request;
use rangeshim_protocol::times;

use crate::base::log::warn_once;
use crate::base::thread::Thread;
use crate::base::{clock, guard, profilers, switches};
use crate::sites::StackSampler;
use crate::state::backend::SeenHost;
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::sync::stream_queries;

/// A host counts as launching if it makes a launch within this time.
const LAUNCH_WAIT: Duration = Duration::from_micros(500);

/// The thread samples for as long as this lives.
pub struct Sampler {
    must_stop: Arc<AtomicBool>,
}

impl Sampler {
    /// Starts the thread. It inherits the blocked signals of the background thread, which calls this.
    pub fn start(process: &'static Process, request: Request) -> Sampler {
        let must_stop = Arc::new(AtomicBool::new(false));
        let own_flag = must_stop.clone();
        let thread = std::thread::Builder::new().name("rangeshim-sampler".into());
        if let Err(error) = thread.spawn(move || guard::contain(|| run(process, request, &own_flag))) {
            warn_once!("no thread could be started, so explain cannot say what the CPU is doing: {error}");
        }
        Sampler { must_stop }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.must_stop.store(true, Relaxed);
    }
}

fn run(process: &Process, request: Request, must_stop: &AtomicBool) {
    let mut stacks = StackSampler::default();
    let random = RandomState::new();
    // How many calls each rank had captured into CUDA graphs at its previous sample, by the rank's slot.
    let mut captured_calls = BTreeMap::new();
    switches::set_only_nccl_has_launched(true);
    for number in 0u64.. {
        // The times between samples vary by up to a half, so that the samples cannot keep step with the job.
        let share = 0.5 + (random.hash_one(number) % 1000) as f64 / 1000.0;
        rest(process, hosts::INTERVAL.mul_f64(share) - LAUNCH_WAIT);
        if must_stop.load(Relaxed) || process.is_exiting.load(SeqCst) || guard::faulted() {
            break;
        }
        switches::set_probed(true);
        std::thread::sleep(LAUNCH_WAIT);
        let is_launching = !switches::is_probed();
        for rank in process.ranks() {
            let captured = rank.journal().captured_calls();
            let has_captured = captured_calls.insert(rank.slot, captured).is_some_and(|earlier| earlier != captured);
            sample(rank, request, &mut stacks, HostState { is_launching, has_captured, ..HostState::default() });
        }
    }
    switches::set_probed(false);
    switches::set_only_nccl_has_launched(false);
}

/// Sleeps for `time`. If calls are timed by polling their events, as they are with one hardware queue, it polls
/// meanwhile.
fn rest(process: &Process, time: Duration) {
    if !profilers::has_one_queue() {
        return std::thread::sleep(time);
    }
    let end = Instant::now() + time;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        for rank in process.ranks() {
            Thread::with(|thread| thread.in_driver.during(|| rank.backends.gpu_progress.poll(rank)));
        }
        std::thread::sleep(left.min(times::POLL_INTERVAL));
    }
}

/// Whether `rank` has no work on its GPU other than NCCL's, if that can be told.
fn is_gpu_idle(rank: &Rank) -> Option<bool> {
    let streams = &rank.launchers.streams;
    // A trace tells more exactly when the GPU is idle, and a query would disturb ncu.
    if switches::tracing() || profilers::under_ncu() {
        None
    } else if streams.all().next().is_some() {
        stream_queries::are_idle(rank.process, streams)
    } else {
        switches::only_nccl_has_launched().then_some(true)
    }
}

/// Takes a sample of `rank`. `known` is the part of its state that the caller has found out.
fn sample(rank: &Rank, request: Request, stacks: &mut StackSampler, known: HostState) {
    let launchers = &rank.launchers;
    let time = clock::now();
    let native_stack = launchers.native_stack.lock().take();
    let frames = match native_stack {
        Some(stack) => stack.frames.iter().collect(),
        None => stacks.sample(&launchers.busy_threads()),
    };
    let is_gpu_idle = is_gpu_idle(rank);
    let state = HostState { is_gpu_idle, is_stack_of_a_launch: native_stack.is_some(), ..known };
    rank.backends.gpu_progress.add_host_sample(request, &SeenHost { time, frames: &frames, state });
}
