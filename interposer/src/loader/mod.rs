//! How calls reach our hooks, and how the hooks find the functions that they stand in for.

mod dlsym;
mod objects;
pub mod scope;
mod thunks;
mod trampoline;

pub use dlsym::lookup;
pub use objects::{after_fork_in_child, after_fork_in_parent, before_fork};
pub use thunks::Hook;
pub(crate) use thunks::hook;
pub use trampoline::Route;
pub(crate) use trampoline::trampoline;
