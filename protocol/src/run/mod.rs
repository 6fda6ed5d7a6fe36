//! The files that ranks write in a run directory, and that commands read.

pub mod files;
pub mod journal;
pub mod pace;
pub mod reading;
pub mod silence;
pub mod times;
pub mod trace;
