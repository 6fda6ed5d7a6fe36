//! Follows what the job does. Each module handles one kind of activity, such as NCCL calls, kernel launches or graph
//! replays, and tries it against the user's selectors.

pub mod app;
pub mod calls;
pub mod captures;
pub mod choices;
pub mod comm_calls;
pub mod communicators;
pub mod contexts;
pub mod exchanges;
pub mod executables;
pub mod graphs;
mod journaling;
pub mod kernels;
pub mod labels;
mod probes;
pub mod providers;
pub mod replays;
pub mod streams;
mod withdrawals;
