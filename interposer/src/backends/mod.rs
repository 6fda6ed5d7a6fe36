//! What is done with a selected event. Each mode of the policy has one back end.

pub mod counters;
pub mod markers;
pub mod timing;
