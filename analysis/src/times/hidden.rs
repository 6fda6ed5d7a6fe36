//! Estimates which part of each untraced NCCL kernel ran beside compute, from how the same series did in the trace.
//!
//! Compute that was launched beside a collective lasts as long as it lasts, however late the peers are. So only the
//! beginning of a long kernel is taken to be hidden:
//!
//! ```text
//! traced     |==compute==|
//!            |..NCCL..|              up to 8 ms of this series were hidden
//! untraced   |..NCCL.......................|   8 ms are hidden, and the rest is exposed
//! ```

use std::ops::Range;

use rangeshim_protocol::times::Sample;

use super::cover::Cover;

/// The hidden parts of the untraced ones among `launches`, which are of one series. `compute` is when traced kernels
/// ran.
pub fn estimate<'a>(launches: &'a [&Sample], compute: &Cover) -> impl Iterator<Item = Range<i64>> + use<'a> {
    let traced = || launches.iter().filter(|sample| sample.launch().is_some());
    let hidden_ns = |sample: &&Sample| compute.within(&(sample.start..sample.end()));
    let most_ns = traced().map(hidden_ns).max().unwrap_or(0);
    // Some launches of a series are hidden and others are not. This share makes the estimate right for the trace
    // itself.
    let possible_ns: f64 = traced().map(|sample| sample.time.min(most_ns) as f64).sum();
    let share = traced().map(|sample| hidden_ns(sample) as f64).sum::<f64>() / possible_ns.max(1.0);
    let untraced = launches.iter().filter(move |sample| most_ns != 0 && sample.launch().is_none());
    untraced.map(move |it| it.start..it.start.saturating_add((it.time.min(most_ns) as f64 * share) as i64))
}
