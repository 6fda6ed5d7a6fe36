//! How users type sizes, times and names, and how we print them.

pub mod duration;
pub mod size;
pub mod spelling;
