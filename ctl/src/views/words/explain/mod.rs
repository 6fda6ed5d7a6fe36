//! The words for the answer of `explain`.

pub mod causes;
pub mod next_steps;
pub mod phases;
