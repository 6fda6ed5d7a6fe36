//! The `rangeshim` processes of one job, which talk through files in its run directory.

mod crew;
mod follow;
mod signpost;
pub mod task;

pub use self::crew::{Crew, Ending};
pub use self::signpost::Signpost;
