//! The `rangeshim` processes of one job, which talk through files in its run directory.

mod crew;
mod follow;
pub mod task;

pub use self::crew::{Crew, Ending};
