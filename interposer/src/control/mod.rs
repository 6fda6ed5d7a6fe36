//! Starts the library, gives it its ranks, and changes its policy while the job runs.

pub mod background;
pub mod membership;
mod other_plugins;
pub mod plugin_slot;
pub mod policy;
pub mod policy_watch;
mod pulse;
pub mod startup;
