//! Starts the library, gives it its ranks, and changes its policy while the job runs.

pub mod background;
pub mod policy_watch;
