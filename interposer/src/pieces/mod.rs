//! Cuts a CUDA graph into pieces that run one after another, so that a profiler range can hold one of them alone.
//!
//! The job's executable graph cannot be taken apart, and PyTorch destroys the graph that it was made from. So we keep a
//! [`copy`] of that graph. [`units`] tells which of its kernels belong to which calls, [`study`] reads what kind of
//! work each node is, and [`cuts`] decides where the graph can be cut without harm. `sources::replays` launches the
//! pieces.

mod compute;
pub mod copy;
pub mod cuts;
pub mod obstacle;
pub mod study;
pub mod units;
