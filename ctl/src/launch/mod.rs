//! Prepares, starts, watches and ends a job.

pub mod attend;
pub mod done_signal;
pub mod follow;
pub mod job;
pub mod peers;
pub mod remote_launchers;
pub mod stall;
pub mod supervise;
pub mod survey;
