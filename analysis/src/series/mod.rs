//! A *series* is the operations that are "the same" from step to step. `rangeshim list` has a row for each series, and
//! so do tables of timings.
//!
//! Which operations of a rank make one series is decided in the `timeline` crate, since `--each` asks that inside the
//! job. This module names a series across ranks, says what is known of it, and makes the selector that picks it.

mod facts;
mod key;
pub mod listing;
pub mod selectors;
#[cfg(test)]
mod tests;

pub use self::facts::{CallFacts, SizeRange};
pub use self::key::{LaunchShape, SeriesKey};
