//! The words and sentences that all output formats share.

pub mod calls;
pub mod conclusions;
pub mod counters;
mod explain;
pub mod flags;
mod names;
pub mod numbers;
pub mod problems;
pub mod steps;
pub mod unseen;
pub mod verdicts;

pub use self::explain::{causes, next_steps, phases};
pub use self::names::{Names, numbered, numbers_of};
