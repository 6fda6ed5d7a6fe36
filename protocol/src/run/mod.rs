//! The files that ranks write in a run directory, and that `rangeshim` commands read. A run directory holds the
//! journals and results of one command.

pub mod files;
mod format2;
pub mod hosts;
pub mod journal;
pub mod life;
pub mod note;
pub mod pace;
pub mod process;
pub mod reading;
pub mod request;
pub mod silence;
pub mod times;
pub mod trace;
