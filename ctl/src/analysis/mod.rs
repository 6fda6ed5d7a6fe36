//! What the journals of a job say about it. Nothing here starts a process or prints.

#[path = "../../../analysis/src/series/facts.rs"]
pub mod facts;
#[path = "../../../analysis/src/hangs/mod.rs"]
pub mod hangs;
#[path = "../../../analysis/src/series/listing.rs"]
pub mod listing;
pub mod model;
#[path = "../../../analysis/src/series/selectors.rs"]
mod selectors;
pub mod status;
#[path = "../../../analysis/src/times/mod.rs"]
pub mod times;
