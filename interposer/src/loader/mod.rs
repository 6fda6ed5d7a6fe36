//! How calls reach our hooks, and how the hooks find the functions that they stand in for.

pub mod answers;
pub mod dlsym;
pub mod hooked;
pub mod indirect_result;
mod objects;
pub mod scope;
pub mod shortcuts;
pub mod signal_functions;
pub mod stubs;
pub mod thunks;
mod trampoline;

pub use hooked::{ALWAYS_BUSY, Hook};
pub use shortcuts::close_shortcuts;
pub(crate) use thunks::hook;
pub use trampoline::Route;
pub(crate) use trampoline::trampoline;
