//! What the launch hooks see during one pass: its kernels, and how long they take.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::journal::Kernel;

use crate::base::guard;
use crate::base::hash::fingerprint;
use crate::cuda::driver::{Context, Driver, Grid, Stream, Timer};
use crate::state::process::Process;
use crate::sync::capture;

/// Passes under way in this process.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Kernel names that a reading keeps.
const NAMES: usize = 32;

#[derive(Default)]
pub struct PassRecorder {
    recording: Mutex<Option<Recording>>,
    /// Never destroyed, because another thread may be about to record on one.
    timers: Mutex<Vec<(Context, [Timer; 2])>>,
}

pub struct Recording {
    context: Context,
    timers: Option<[Timer; 2]>,
    started: bool,
    pub kernels: Vec<Kernel>,
    pub launches: u64,
    pub calls: u64,
    /// Of the kernels' names and grids, in whatever order threads have launched them.
    pub fingerprint: u64,
    /// The range failed, or did not end where it should.
    pub is_unsound: bool,
}

impl PassRecorder {
    /// `context` must be current.
    pub fn start(&self, driver: &Driver, context: Context) {
        let known = self.timers.lock().iter().find(|(of, _)| *of == context).map(|(_, timers)| *timers);
        let make = || Some([driver.new_timer()?, driver.new_timer()?]);
        let timers = known.or_else(|| make().inspect(|timers| self.timers.lock().push((context, *timers))));
        let (kernels, launches, calls, fingerprint) = (Vec::new(), 0, 0, 0);
        *self.recording.lock() = Some(Recording {
            context,
            timers,
            started: false,
            kernels,
            launches,
            calls,
            fingerprint,
            is_unsound: false,
        });
        RUNNING.fetch_add(1, Relaxed);
    }

    pub fn stop(&self) -> Option<Recording> {
        self.recording.lock().take().inspect(|_| _ = RUNNING.fetch_sub(1, Relaxed))
    }

    /// The job may now reset its device, which destroys events unseen.
    pub fn forget_timers(&self) {
        self.timers.lock().clear();
    }

    pub fn edit(&self, change: impl FnOnce(&mut Recording)) {
        self.recording.lock().as_mut().map(change);
    }

    pub fn add_kernel(&self, name: &str) {
        self.edit(|recording| {
            recording.launches += 1;
            recording.fingerprint = recording.fingerprint.wrapping_add(fingerprint(name));
            match recording.kernels.iter().position(|kernel| kernel.name == name) {
                Some(at) => recording.kernels[at].launches += 1,
                None if recording.kernels.len() < NAMES => {
                    recording.kernels.push(Kernel { name: name.into(), launches: 1 })
                }
                None => {}
            }
        });
    }
}

impl Recording {
    /// This waits for the last kernel.
    pub fn time_ns(&self, driver: &Driver) -> Option<u64> {
        self.timers.filter(|_| self.started).and_then(|[start, end]| driver.time_between(start, end))
    }
}

/// Forwards a launch, between the timers of the pass that it belongs to. Recording one never waits (rule 4).
pub fn timed<T>(stream: Stream, grid: Grid, forward: impl FnOnce() -> T) -> T {
    let before = || {
        let driver = Driver::get().filter(|_| !capture::records(stream))?;
        let context = driver.context_of(stream)?;
        let (first, [start, end]) = Process::existing()?.ranks().find_map(|rank| {
            let mut recording = rank.collector.recorder.recording.lock();
            let recording = recording.as_mut().filter(|recording| recording.context == context)?;
            recording.fingerprint = recording.fingerprint.wrapping_add(fingerprint(grid));
            Some((!std::mem::replace(&mut recording.started, true), recording.timers?))
        })?;
        if first {
            driver.record(start, stream);
        }
        Some((driver, end))
    };
    let after = (RUNNING.load(Relaxed) != 0).then(|| guard::contain(before)).flatten().flatten();
    let result = forward();
    after.map(|(driver, end)| guard::contain(|| driver.record(end, stream)));
    result
}
