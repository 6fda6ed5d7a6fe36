//! Starts the library, gives it its ranks, and changes its policy while the job runs.

pub mod arming;
pub mod background;
mod explain;
pub mod membership;
mod other_plugins;
mod pauses;
pub mod plugin_slot;
pub mod policy;
pub mod policy_watch;
pub mod startup;
