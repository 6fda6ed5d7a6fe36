//! Words for what a profiler has measured in a range.

pub mod figures;
pub mod ranges;
