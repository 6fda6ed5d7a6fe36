//! Profiled ranges, and what their hardware counters mean, for `rangeshim ncu` and `rangeshim counters` alike.
//!
//! A [`MeasuredRange`] holds what was recorded. [`judge()`] makes a [`JudgedRange`] of it, which adds the doubts about
//! the numbers, the kernel's own time, derived numbers ("figures") and conclusions ("findings").

mod doubts;
mod evidence;
pub mod figures;
mod judge;
mod metric;
mod nvlink;
mod passes;
mod range;
mod summaries;
#[cfg(test)]
mod tests;

pub use self::doubts::{NoGpuWork, NoResult, RangeFlag, RangeNote};
pub use self::judge::{JudgedRange, Rate, judge};
pub use self::metric::{ClockRange, Metric};
pub use self::nvlink::NvlinkBytes;
pub use self::passes::range_of_reading;
pub use self::range::{CounterPasses, LatePeer, LaunchedKernel, MeasuredRange, MetricSource, NcuPasses};
pub use self::summaries::{Spread, Summary, summaries};
