//! A rank's files in the run directory.

pub mod claim;
pub mod store;
mod truncation;
pub mod watched;
