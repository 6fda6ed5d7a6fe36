//! Traces the process's kernels and copies with CUPTI, for one window at a time. A window is a few training steps in
//! which `explain` traces all ranks.
//!
//! CUPTI is attached only while a window is open. Where that cannot be done safely, an empty trace is saved that says
//! why.

mod attachment;
mod launches;
mod search;
mod untraced;

use std::path::Path;
use std::time::Duration;

use rangeshim_cupti::ActivityApi;
use rangeshim_protocol::journal;
use rangeshim_protocol::trace::{self, Trace};

pub use self::attachment::{detach_if_unwanted, give_way};
pub use self::launches::{around_launch, kernels_launched};
use self::search::StandstillSearch;
pub use self::untraced::Untraced;
use crate::base::profilers;
use crate::cuda::cupti;
use crate::state::process::Process;

/// Loads the CUPTI library to trace with, or says why there can be no trace. Loading takes long, and attaches nothing
/// yet.
pub fn prepare(process: &Process, given: Option<&Path>) -> Result<ActivityApi, Untraced> {
    if profilers::under_ncu() || profilers::under_nsys() {
        return Err(Untraced::UnderNsight);
    }
    if attachment::is_used_by_job() {
        return Err(Untraced::JobUsesCupti);
    }
    Ok(ActivityApi::of(cupti::load(given, &process.settings.cupti_search)?)?)
}

/// One attempt to trace the process with CUPTI, from attaching CUPTI until the trace is collected.
pub struct TraceRecording {
    from: u64,
    stage: TraceStage,
}

enum TraceStage {
    Attaching(ActivityApi, StandstillSearch),
    Tracing,
    Ended(Result<Trace, Untraced>),
}

impl TraceRecording {
    /// Prepares a trace, which begins in [`TraceRecording::try_to_begin`]. `step` is about how long a training step
    /// takes.
    pub fn new(process: &Process, cupti: Result<ActivityApi, Untraced>, step: Duration) -> TraceRecording {
        let stage = match cupti {
            // CUPTI is attached only while the GPU is idle. `new_search` makes the schedule of tries to find such a
            // moment.
            Ok(api) => TraceStage::Attaching(api, attachment::new_search(process, step)),
            Err(why) => TraceStage::Ended(Err(why)),
        };
        TraceRecording { from: journal::now(), stage }
    }

    /// Tries to attach CUPTI, which may hold the job for a moment. Returns true once the trace has begun, or is sure
    /// never to.
    pub fn try_to_begin(&mut self, process: &Process) -> bool {
        if let TraceStage::Attaching(api, search) = &mut self.stage {
            match attachment::try_attach(process, *api, search) {
                None => return false,
                Some(Ok(())) => self.stage = TraceStage::Tracing,
                Some(Err(why)) => self.stage = TraceStage::Ended(Err(why)),
            }
        }
        true
    }

    /// Tries to detach CUPTI and collect the trace, which may hold the job's threads for a moment. Returns true once
    /// [`TraceRecording::finish`] has nothing left to wait for.
    pub fn try_to_end(&mut self, process: &Process) -> bool {
        if let TraceStage::Tracing = self.stage {
            let Some(outcome) = attachment::try_detach(process) else { return false };
            self.stage = TraceStage::Ended(outcome);
        }
        true
    }

    /// Returns the trace, or an empty trace that says why there is none. Only a process that is exiting may call this
    /// before [`TraceRecording::try_to_end`] has returned true.
    pub fn finish(self, process: &Process) -> Trace {
        let outcome = match self.stage {
            TraceStage::Attaching(..) => Err(Untraced::WindowClosedFirst),
            TraceStage::Tracing => attachment::detach_at_exit(process),
            TraceStage::Ended(outcome) => outcome,
        };
        let with_providers = |trace: Trace| {
            let is_of_a_provider = |at: &u32| process.kernel_name(&trace.names[*at as usize]).0.family.is_some();
            Trace { of_providers: (0..trace.names.len() as u32).filter(is_of_a_provider).collect(), ..trace }
        };
        outcome.map(with_providers).unwrap_or_else(|why| Trace {
            format: trace::FORMAT,
            from: self.from,
            to: journal::now(),
            unavailable: Some(why.to_string()),
            ..Trace::default()
        })
    }
}
