//! The types of `--format json`. Their field names are the keys, which are a public interface: see `docs/formats.md`.
//!
//! They are apart from the analysis's own types, so that those can change freely.

mod calls;
mod listing;
mod ranges;
mod report;
pub mod status;
mod step;
mod timings;

pub use self::listing::ListingJson;
pub use self::report::ReportJson;
