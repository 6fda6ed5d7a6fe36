//! Starts the library, makes the state for each NCCL rank in the process, and changes the policy (what is selected, and
//! what is done with it) while the job runs.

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
