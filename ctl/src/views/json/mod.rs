//! The types of `--format json`. Their field names are the keys, which are a public interface: see
//! `docs/reference/formats.md`.
//!
//! These types are kept apart from those of the analysis crate, so that the latter can change freely.

mod calls;
mod causes;
mod listing;
mod ranges;
mod report;
pub mod status;
mod step;
mod timings;
pub mod unseen;

pub use self::listing::ListingJson;
pub use self::report::ReportJson;
