//! What timed launches, samples and traces say about a job: where its time went, who waited for whom, and what its
//! steps are.
//!
//! A large run does not fit in memory, so [`study()`] looks at each rank's [`Timed`] twice. The first look fills in an
//! overview of all ranks: their operations joined, one time axis, and the spans on it. The second look divides each
//! rank's spans into [`Parts`], from which the [`Cause`]s are found.

mod beyond_nccl;
mod causes;
mod clocks;
mod cover;
mod first_look;
mod graph_calls;
mod hidden;
mod host_lines;
mod host_samples;
mod host_waits;
mod joins;
mod kernels;
mod layers;
mod overview;
mod parts;
mod phases;
mod picture;
mod progress;
mod replay_times;
mod replays;
mod replicas;
mod second_look;
mod sends;
mod slow_ranks;
mod source;
mod spans;
mod step;
mod stragglers;
mod study;
#[cfg(test)]
mod tests;
mod timed;
mod timings;
mod traced;
mod unknown_waits;

pub use self::causes::{
    BlamedLine, Cause, CauseKind, GraphPhase, Idle, PhaseKind, PhaseTimes, RankPauses, SlowCause, Straggler,
    Unexplained, Watch,
};
pub use self::host_lines::{DataLoaderUse, HostLine};
pub use self::joins::Waiting;
pub use self::layers::{ExposedByLayer, ExposedLayers};
pub use self::overview::Overview;
pub use self::parts::Parts;
pub use self::picture::{SLICES, Slice};
pub use self::progress::{SeenSteps, WatchProgress};
pub use self::slow_ranks::CannotTell;
pub use self::source::{Recordings, TimedRanks};
pub use self::step::{ExplainedStep, Overlap, RankParts, StepSeries};
pub use self::study::{NoStep, TimesGap, TimesResult, study};
pub use self::timed::{Activity, Timed, TracedKernel};
pub use self::timings::{Bandwidth, LateRank, RankTiming, Timing, TimingFlag};
pub use self::traced::{Untraced, attach_trace};
pub use self::unknown_waits::WaitingKernel;
