//! What the journals of a job say about it. Nothing here starts a process or prints.

pub mod facts;
pub mod hangs;
pub mod listing;
pub mod model;
mod selectors;
pub mod status;
pub mod times;
