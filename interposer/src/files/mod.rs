//! A rank's files in the run directory, and what it reads there of other ranks.

pub mod claim;
pub mod origin;
pub mod peers;
pub mod size_limit;
pub mod store;
pub mod truncation;
pub mod watched;
