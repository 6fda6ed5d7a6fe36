//! A rank's files in the run directory.

pub mod claim;
pub mod origin;
pub mod size_limit;
pub mod store;
pub mod truncation;
pub mod watched;
