//! What a profiler sees of a range: NVTX labels, and the profiler's start and stop.

use rangeshim_protocol::{Marker, Policy};

use crate::base::guard;
use crate::base::profilers::{nsys_captures_by_nvtx, under_ncu};
use crate::base::thread::{Thread, ThreadId};
use crate::cuda::driver::{Context, Driver, Failure};

/// The outer NVTX range, which `--nvtx-include rangeshim/` selects.
const OUTER: &str = "rangeshim";

/// Whether a policy's markers wait for the GPU. NVTX ranges do under Nsight Compute, and where they
/// open and close a window of Nsight Systems; otherwise waiting would only disturb the timeline.
pub fn synchronise(policy: &Policy) -> bool {
    let by_nvtx = || policy.marker.uses_nvtx() && (under_ncu() || nsys_captures_by_nvtx());
    !policy.select.is_empty()
        && !policy.time
        && (policy.marker.uses_profiler() || !policy.metrics.is_empty() || by_nvtx())
}

/// Runs `launch` inside an NVTX range that names its calls. nsys drops the labels that were pushed
/// before its window opened, and those name only the first call anyway.
pub fn name_launch<T>(label: Option<String>, launch: impl FnOnce() -> T) -> T {
    let pushed = label.and_then(|label| guard::contain(|| nvtx::range_push!("{label}")));
    let result = launch();
    pushed.map(|_| guard::contain(|| nvtx::range_pop!()));
    result
}

/// The markers of an open range.
#[derive(Clone, Copy)]
pub struct Markers {
    driver: &'static Driver,
    pub context: Context,
    marker: Marker,
    /// The thread whose NVTX stack holds the labels. No other can pop them.
    labelled_on: Option<ThreadId>,
}

impl Markers {
    /// Labels come first: Nsight Compute names a range by what is pushed when the profiler starts.
    pub fn start(
        driver: &'static Driver,
        context: Context,
        marker: Marker,
        label: &str,
        thread: &Thread,
    ) -> (Markers, Result<(), Failure>) {
        let started = driver.within(context, || {
            if marker.uses_nvtx() {
                nvtx::range_push!("{OUTER}");
                nvtx::range_push!("{label}");
            }
            if marker.uses_profiler() { thread.in_driver.during(|| driver.start_profiler()) } else { Ok(()) }
        });
        (Markers { driver, context, marker, labelled_on: marker.uses_nvtx().then(|| thread.id()) }, started)
    }

    /// After a span's opening call. Where the profiler marks the span, the labels end here, so that
    /// it may go on to another thread, and so that they do not tangle with the job's own.
    pub fn end_label(self, thread: &Thread) -> Markers {
        if self.marker.uses_profiler() { self.pop(thread) } else { self }
    }

    pub fn can_stop_on(&self, thread: &Thread) -> bool {
        self.marker.uses_profiler() || self.labelled_on.is_none_or(|owner| owner == thread.id())
    }

    pub fn stop(self, thread: &Thread) -> Result<(), Failure> {
        self.driver.within(self.context, || {
            let stopped = if self.marker.uses_profiler() {
                thread.in_driver.during(|| self.driver.stop_profiler())
            } else {
                Ok(())
            };
            self.pop(thread);
            stopped
        })
    }

    fn pop(mut self, thread: &Thread) -> Markers {
        if self.labelled_on.take_if(|owner| *owner == thread.id()).is_some() {
            nvtx::range_pop!();
            nvtx::range_pop!();
        }
        self
    }
}
