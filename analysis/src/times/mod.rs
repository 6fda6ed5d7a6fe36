//! What timed launches and traces say about a job: who waited for whom, where its step's time went, and who slows it.
//!
//! A large run does not fit in memory, so [`study()`] looks at each rank's [`Timed`] twice. The first look fills in an
//! overview of all ranks: their operations joined, one time axis, and the steps on it. The second look divides each
//! rank's steps into [`Parts`], from which the stragglers are found.

mod boundaries;
mod clocks;
mod cover;
mod first_look;
mod joins;
mod kernels;
mod overview;
mod parts;
mod picture;
mod sends;
mod source;
mod step;
mod stragglers;
mod study;
#[cfg(test)]
mod tests;
mod timed;
mod timings;
mod traced;

pub use self::joins::Waiting;
pub use self::overview::Overview;
pub use self::parts::Parts;
pub use self::picture::{SLICES, Slice};
pub use self::source::{Recordings, TimedRanks};
pub use self::step::{ExplainedStep, Overlap, RankParts, StepSeries};
pub use self::stragglers::{RankPauses, SlowCause, Straggler};
pub use self::study::{CannotTell, NoStep, TimesGap, TimesResult, study};
pub use self::timed::{Activity, Timed, TracedKernel};
pub use self::timings::{Bandwidth, LateRank, RankTiming, Timing, TimingFlag};
pub use self::traced::{Untraced, attach_trace};
