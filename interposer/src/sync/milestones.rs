//! Tells a GPU that is working through its queue from one that is stuck.
//!
//! A host can queue minutes of work at once and then only wait. Its streams are busy and it launches nothing, just as
//! in a hang. The driver does not say how far a stream has got, so a process that keeps a journal leaves *milestones*
//! in its streams: events without a time, each just before a launch.
//!
//! ```text
//! stream   m1 kernel m2 kernel m3 allreduce m4 kernel
//!                    ^ reached at one look   ^ reached at the next: the GPU is working
//! ```
//!
//! A milestone is reached once the earlier work of its stream has ended, so it can hold up nothing but the early start
//! of a programmatic dependent launch. A round of at most 128 milestones begins each second, and is spread over the
//! next 1,184 launches. Those are counted here, and later launches keep their fast path.

use std::time::{Duration, Instant};

use rangeshim_protocol::journal::Pause;

use crate::base::thread::Thread;
use crate::base::{guard, profilers, switches};
use crate::cuda::driver::{Context, CudaEvent, Driver, Stream};
use crate::state::milestones::{AtLaunch, Milestone};
use crate::state::process::Process;
use crate::sync::{capture, stream_queries};

pub const ROUND_EVERY: Duration = Duration::from_secs(1);

/// Has the job's next launches leave milestones, unless those would show up in a profile.
pub fn begin_round(process: &Process) {
    let is_profiled = profilers::under_ncu() || profilers::under_nsys();
    if !is_profiled && Driver::get().is_some_and(Driver::can_record_events) {
        process.milestones.begin_round();
        switches::set_leaving_milestones(true);
    }
}

/// Records a milestone on `stream` if one is due. This thread is about to launch a kernel or a graph there.
#[inline]
pub fn before_launch(thread: &Thread, stream: Stream) {
    if switches::leaving_milestones() {
        guard::contain(|| count_launch(thread, stream));
    }
}

#[cold]
fn count_launch(thread: &Thread, stream: Stream) -> Option<()> {
    let milestones = &Process::existing()?.milestones;
    let is_measured = switches::measuring() || switches::window_is_open();
    match milestones.count_launch() {
        AtLaunch::EndTheRound => switches::set_leaving_milestones(false),
        AtLaunch::RecordOne if !is_measured && !capture::any() => {
            let driver = Driver::get()?;
            let context = driver.current_context()?;
            thread.in_driver.during(|| {
                let event = milestones.take_oldest(context).or_else(|| new_event_in(driver, context))?;
                // The driver refuses a stream of another context. The event then reads as reached.
                driver.record(event, stream);
                milestones.add(Milestone { context, event });
                Some(())
            });
        }
        AtLaunch::RecordOne | AtLaunch::Nothing => {}
    }
    Some(())
}

/// Makes an event in `context`, the current one, if that is a primary context. We do not see the end of every other
/// kind, such as a green context, and might go on using its events.
fn new_event_in(driver: &Driver, context: Context) -> Option<CudaEvent> {
    (driver.primary_context(driver.current_device()?)? == context).then(|| driver.new_untimed_event())?
}

/// Follows the GPU's way through the milestones, while the process launches nothing.
#[derive(Default)]
pub struct QueueWatch {
    /// The value of `Milestones::changes` for which `ahead` holds.
    changes: u64,
    /// The milestones that the GPU had not reached at the last look.
    ahead: Vec<Milestone>,
    /// When the GPU was last seen to reach a milestone, or else when `ahead` was made.
    last_advance: Option<Instant>,
    longest_gap: Duration,
}

impl QueueWatch {
    /// Asks the driver about the milestones. Returns whether the GPU has reached one since the last look.
    pub fn look(&mut self, process: &Process) -> bool {
        if self.ahead.is_empty() && self.changes == process.milestones.changes() {
            return false;
        }
        // The list is checked while no context can end, so that it has no event of a context that is gone.
        let has_advanced = stream_queries::while_asking_is_safe(process, |driver| {
            let changes = process.milestones.changes();
            let is_new = changes != self.changes;
            if is_new {
                *self = QueueWatch { changes, ahead: process.milestones.all(), ..QueueWatch::default() };
            }
            let count_before = self.ahead.len();
            self.ahead.retain(|Milestone { context, event }| {
                !stream_queries::may_ask(process) || !driver.within(*context, || driver.has_passed(*event))
            });
            if is_new && !self.ahead.is_empty() {
                self.last_advance = Some(Instant::now());
            }
            Some(!is_new && self.ahead.len() < count_before)
        });
        let has_advanced = has_advanced == Some(true);
        if has_advanced && let Some(before) = self.last_advance.replace(Instant::now()) {
            self.longest_gap = self.longest_gap.max(before.elapsed());
        }
        has_advanced
    }

    /// Whether the GPU has reached a milestone so lately that it may be on its way to the next.
    pub fn is_working(&self) -> bool {
        self.last_advance.is_some_and(|when| when.elapsed() < Pause::LONG.max(2 * self.longest_gap))
    }
}
