//! Times selected NCCL calls with CUDA events around their kernels. The job's threads record the events. The background
//! thread creates them ahead of time, and reads them once the GPU has passed them. Nothing here ever waits for the GPU.

mod batch;
mod bursts;
mod calls;
mod copy_engines;
mod file;
mod kernels;
mod lines;
mod overhead;
mod queue;
mod reader;
mod saving;

use parking_lot::Mutex;
use rangeshim_protocol::request::Request;

use self::bursts::Bursts;
use self::file::TimesFiles;
use self::queue::BatchQueue;
use self::reader::EventReader;
use crate::base::thread::Thread;
use crate::cuda::driver::{CudaEvent, Driver};
use crate::state::backend::{Backlog, GpuMeter, GpuProgress, KernelLaunch, Release, SeenHost};
use crate::state::plan::{Needs, Plan};
use crate::state::rank::Rank;
use crate::sync::nonblocking;

/// The background thread is woken whenever this many more timed launches wait for their CUDA events to be read, so that
/// the events can soon be reused.
const READ_EVERY: usize = 256;

pub fn needs() -> Needs {
    Needs { exchanges: true, every_call: true, deferred_kernels: true, ticks: true, ..Needs::default() }
}

/// One rank's state for timing NCCL calls. A thread that takes several of these locks takes them in the order of the
/// fields.
#[derive(Default)]
pub struct Timing {
    /// The rank's files of times. The lock is held across writes, which may be slow.
    files: Mutex<TimesFiles>,
    /// Reads finished CUDA events. Its lock is held across calls to the driver, none of which waits for the GPU.
    reader: Mutex<EventReader>,
    queue: Mutex<BatchQueue>,
    bursts: Mutex<Bursts>,
}

impl GpuMeter for Timing {
    fn before_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<CudaEvent> {
        self.start_timing_kernel(rank, thread, launch)
    }

    fn after_kernel(&self, driver: &Driver, end: CudaEvent, returned: u64) {
        self.note_launch_returned(driver, end, returned);
    }

    /// Does the periodic work of timing: stops expecting more kernels for old calls on non-blocking communicators,
    /// saves the times of the work that the GPU has finished, and creates spare CUDA events.
    fn tick(&self, rank: &Rank) {
        // Old calls on non-blocking communicators are assumed to have had all their kernels, and are queued to have
        // their CUDA events read. That must wait while NCCL's thread is inside a kernel launch, since that kernel's end
        // event has yet to be recorded.
        if !nonblocking::is_launching() {
            self.queue.lock().complete_old(rank);
        }
        self.read_and_save(rank);
        self.make_events(rank);
    }

    /// Reads and saves the times that can still be had, before a context, the rank's last communicator or the process
    /// ends. CUDA events that have ended with their context are forgotten.
    fn release(&self, rank: &Rank, why: Release) {
        // Timed calls on a non-blocking communicator are kept open in case NCCL launches more kernels for them. This
        // may be the last chance to read their CUDA events, so they are closed and queued for reading.
        if matches!(why, Release::LastCommunicatorEnded | Release::ContextWillEnd(_) | Release::Exit) {
            self.queue.lock().complete_returned(rank, |_| true);
        }
        match why {
            // These two need no CUDA events read. A context that is about to be destroyed has its events read at
            // `ContextMayEnd`, which always follows `ContextWillEnd`.
            Release::PolicyReplaced | Release::ContextWillEnd(_) => {}
            Release::LastCommunicatorEnded => self.read_and_save(rank),
            Release::ContextMayEnd(context) => self.read(rank, Some(context)),
            Release::ContextEnded(context) => {
                self.reader.lock().forget_context(context);
                self.queue.lock().forget(rank, |of| of == context);
            }
            Release::Exit => {
                self.read_and_save(rank);
                // The CUDA driver's exit handlers may run next, so all events are given up, and launches that are still
                // unread count as untimed. The background thread holds this lock while it creates or reads events.
                let _no_event_is_being_made = self.reader.lock();
                self.queue.lock().forget(rank, |_| true);
            }
        }
    }

    /// Always false: timing keeps no reference to a `Plan` (the rank's state for one policy), only a copy of its
    /// `Request`.
    fn holds_plan(&self, _: &Plan) -> bool {
        false
    }

    /// Always false: CUDA events can be given up without waiting for the GPU.
    fn holds_gpu(&self) -> bool {
        false
    }
}

impl GpuProgress for Timing {
    fn poll(&self, rank: &Rank) {
        self.read(rank, None);
    }

    fn add_host_sample(&self, request: Request, seen: &SeenHost) {
        self.reader.lock().add_host_sample(request, seen);
    }

    fn backlog(&self) -> Option<Backlog> {
        let backlog = self.reader.lock().backlog;
        (self.launches_queued() != 0).then_some(backlog)
    }

    fn launches_queued(&self) -> usize {
        self.queue.lock().pending.len()
    }
}
