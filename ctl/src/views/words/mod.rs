//! The words and sentences that all output formats share.

pub mod calls;
pub mod causes;
pub mod conclusions;
pub mod counters;
pub mod flags;
mod names;
pub mod numbers;
pub mod problems;
pub mod steps;
pub mod verdicts;

pub use self::causes::next_steps;
pub use self::names::{Names, numbered, numbers_of};
