//! Parses the sizes, times and names that users type, and formats them for printing.

pub mod duration;
pub mod size;
pub mod spelling;
