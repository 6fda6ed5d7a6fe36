//! The words and sentences that all output formats share.

pub mod calls;
pub mod causes;
pub mod conclusions;
pub mod counters;
pub mod flags;
mod names;
pub mod next_steps;
pub mod numbers;
pub mod problems;
pub mod steps;
pub mod verdicts;

pub use self::names::{Names, numbered, numbers_of};
