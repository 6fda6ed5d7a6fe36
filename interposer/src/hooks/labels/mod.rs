//! The hooks by which we learn of the labels that the job opens.

pub mod nvtx;
pub mod torch;
