//! Results as text for a terminal.

mod listing;
mod ranges;
mod report;
mod status;
mod step;
mod tables;
mod timings;

pub use self::listing::listing;
pub use self::report::report;
pub use self::status::{Depth, stack, status};
