//! How calls reach our hooks, and how the hooks find the functions that they stand in for.

pub mod dlsym;
mod objects;
pub mod scope;
mod shortcuts;
pub mod signal_functions;
pub mod stubs;
mod thunks;
mod trampoline;

pub use shortcuts::{Shortcuts, close_shortcuts};
pub(crate) use thunks::hook;
pub use thunks::{ALWAYS, Hook};
pub use trampoline::Route;
pub(crate) use trampoline::trampoline;
