//! What the hooks see during one pass: its calls, its kernels, and how long those take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::Call;
use rangeshim_protocol::journal::Kernel;

use crate::base::hash::fingerprint;
use crate::cuda::driver::{Context, Driver, Timer};
use crate::state::backend::KernelLaunch;
use crate::state::event::Event;

/// Kernel names that a reading keeps.
const MOST_NAMES: usize = 32;

#[derive(Default)]
pub struct PassRecorder {
    recording: Mutex<Option<Recording>>,
    /// A pair for each context. They are never destroyed, because another thread may be about to record on one.
    timers: Mutex<Vec<(Context, [Timer; 2])>>,
    /// The parts of a [`CallSums`] over all calls so far, and over those before the latest batch.
    sums: [AtomicU64; 2],
    sums_before_batch: [AtomicU64; 2],
}

/// Wrapping sums over a rank's calls. The difference between two describes the calls in between, in any order.
#[derive(Clone, Copy, Default)]
pub struct CallSums {
    pub fingerprint: u64,
    pub bytes: u64,
}

impl CallSums {
    fn load([fingerprint, bytes]: &[AtomicU64; 2]) -> CallSums {
        CallSums { fingerprint: fingerprint.load(Relaxed), bytes: bytes.load(Relaxed) }
    }

    pub fn since(self, earlier: CallSums) -> CallSums {
        CallSums {
            fingerprint: self.fingerprint.wrapping_sub(earlier.fingerprint),
            bytes: self.bytes.wrapping_sub(earlier.bytes),
        }
    }
}

pub struct Recording {
    context: Context,
    timers: Option<[Timer; 2]>,
    has_started: bool,
    pub kernels: Vec<Kernel>,
    pub launches: u64,
    /// Of the kernels' names and grids, in whatever order threads have launched them.
    pub fingerprint: u64,
    /// Over all calls up to the end of the pass.
    pub sums: CallSums,
}

impl PassRecorder {
    pub fn add_call(&self, call: &Call, is_first_of_batch: bool) {
        for (at, part) in [fingerprint(call), call.size.unwrap_or(0)].into_iter().enumerate() {
            let before = self.sums[at].fetch_add(part, Relaxed);
            if is_first_of_batch {
                self.sums_before_batch[at].store(before, Relaxed);
            }
        }
    }

    /// The sums before a pass that starts at `event`. A call's pass holds its whole batch, which is counted by now.
    pub fn calls_before(&self, event: Event) -> CallSums {
        CallSums::load(if matches!(event, Event::Call { .. }) { &self.sums_before_batch } else { &self.sums })
    }

    /// `context` must be current.
    pub fn start(&self, driver: &Driver, context: Context) {
        let mut timers = self.timers.lock().iter().find(|(of, _)| *of == context).map(|(_, timers)| *timers);
        if timers.is_none()
            && let (Some(start), Some(end)) = (driver.new_timer(), driver.new_timer())
        {
            self.timers.lock().push((context, [start, end]));
            timers = Some([start, end]);
        }
        let (kernels, sums) = (Vec::new(), CallSums::default());
        *self.recording.lock() =
            Some(Recording { context, timers, has_started: false, kernels, launches: 0, fingerprint: 0, sums });
    }

    pub fn stop(&self) -> Option<Recording> {
        let recording = self.recording.lock().take()?;
        Some(Recording { sums: CallSums::load(&self.sums), ..recording })
    }

    /// `context` has ended, and its events with it.
    pub fn forget_context(&self, context: Context) {
        self.timers.lock().retain(|(of, _)| *of != context);
        self.recording.lock().take_if(|recording| recording.context == context);
    }

    /// Starts the clock at the pass's first kernel, and returns the event that is to follow each.
    pub fn before_kernel(&self, launch: &KernelLaunch) -> Option<Timer> {
        let mut slot = self.recording.lock();
        let recording = slot.as_mut().filter(|recording| recording.context == launch.context)?;
        recording.fingerprint = recording.fingerprint.wrapping_add(fingerprint(launch.grid));
        let (had_started, [start, end]) = (std::mem::replace(&mut recording.has_started, true), recording.timers?);
        drop(slot);
        if !had_started {
            launch.driver.record(start, launch.stream);
        }
        Some(end)
    }

    pub fn add_kernel(&self, name: &str) {
        let mut slot = self.recording.lock();
        let Some(recording) = slot.as_mut() else { return };
        recording.launches += 1;
        recording.fingerprint = recording.fingerprint.wrapping_add(fingerprint(name));
        match recording.kernels.iter().position(|kernel| kernel.name == name) {
            Some(at) => recording.kernels[at].launches += 1,
            None if recording.kernels.len() < MOST_NAMES => {
                recording.kernels.push(Kernel { name: name.into(), launches: 1 })
            }
            None => {}
        }
    }
}

impl Recording {
    /// From the start of the pass's first kernel to the end of its last, for which this waits.
    pub fn time_ns(&self, driver: &Driver) -> Option<u64> {
        self.timers.filter(|_| self.has_started).and_then(|[start, end]| driver.time_between(start, end))
    }
}
