//! What timed launches and traces say about a job: who waited for whom, where its step's time went, and who slows it.
//!
//! A large run does not fit in memory, so each rank's [`Timed`](timed::Timed) is looked at twice. The first look fills in the
//! [`Overview`](overview::Overview) of all ranks. The second divides the rank's steps into [`parts`], from which
//! [`stragglers`] are found.

mod clocks;
mod cover;
pub mod joins;
pub mod kernels;
pub mod overview;
pub mod parts;
mod sends;
pub mod stragglers;
#[cfg(test)]
mod tests;
pub mod timed;
pub mod traced;
