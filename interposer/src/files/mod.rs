//! A rank's files in the run directory.

pub mod claim;
pub mod store;
pub mod truncation;
pub mod watched;
