//! Where events come from. Each module follows one kind of activity of the job, and counts it against the selectors.

pub mod app;
pub mod calls;
pub mod captures;
pub mod choices;
pub mod communicators;
pub mod contexts;
pub mod exchanges;
pub mod graphs;
pub mod kernels;
pub mod replays;
pub mod streams;
