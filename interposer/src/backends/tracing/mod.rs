//! Traces the process's kernels and copies with CUPTI, for one window of `explain` at a time.
//!
//! CUPTI is attached only while a window is open. Where that cannot be done safely, the window has no trace, and says why.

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
pub use self::launches::around_launch;
use self::search::Search;
pub use self::untraced::Untraced;
use crate::base::profilers;
use crate::cuda::cupti;
use crate::state::process::Process;

/// The CUPTI to trace with. Loading one takes long, and attaches nothing.
pub fn prepare(process: &Process, given: Option<&Path>) -> Result<ActivityApi, Untraced> {
    if profilers::under_ncu() || profilers::under_nsys() {
        return Err(Untraced::UnderNsight);
    }
    if attachment::is_used_by_job() {
        return Err(Untraced::JobUsesCupti);
    }
    Ok(ActivityApi::of(cupti::load(given, &process.settings.cupti_search)?)?)
}

/// A stretch of time for which the process is traced, if it can be.
pub struct Recording {
    from: u64,
    stage: Stage,
}

enum Stage {
    Attaching(ActivityApi, Search),
    Tracing,
    Ended(Result<Trace, Untraced>),
}

impl Recording {
    /// `step` is about how long a step of the job takes.
    pub fn new(process: &Process, cupti: Result<ActivityApi, Untraced>, step: Duration) -> Recording {
        let stage = match cupti {
            Ok(api) => Stage::Attaching(api, attachment::new_search(process, step)),
            Err(why) => Stage::Ended(Err(why)),
        };
        Recording { from: journal::now(), stage }
    }

    /// May hold the job for a moment. Returns true once the trace has begun, or it is sure that there will be none.
    pub fn try_to_begin(&mut self, process: &Process) -> bool {
        if let Stage::Attaching(api, search) = &mut self.stage {
            match attachment::try_attach(process, *api, search) {
                None => return false,
                Some(Ok(())) => self.stage = Stage::Tracing,
                Some(Err(why)) => self.stage = Stage::Ended(Err(why)),
            }
        }
        true
    }

    /// May hold the job for a moment. Returns true once [`Recording::finish`] has nothing left to wait for.
    pub fn try_to_end(&mut self, process: &Process) -> bool {
        if let Stage::Tracing = self.stage {
            let Some(outcome) = attachment::try_detach(process) else { return false };
            self.stage = Stage::Ended(outcome);
        }
        true
    }

    /// Only a process that is exiting may call this before [`Recording::try_to_end`] has returned true.
    pub fn finish(self, process: &Process) -> Trace {
        let outcome = match self.stage {
            Stage::Attaching(..) => Err(Untraced::WindowClosedFirst),
            Stage::Tracing => attachment::detach_at_exit(process),
            Stage::Ended(outcome) => outcome,
        };
        outcome.unwrap_or_else(|why| Trace {
            format: trace::FORMAT,
            from: self.from,
            to: journal::now(),
            unavailable: Some(why.to_string()),
            ..Trace::default()
        })
    }
}
