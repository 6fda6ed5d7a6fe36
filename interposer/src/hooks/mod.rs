//! The C functions that this library exports or hands out in place of NCCL's, CUDA's, PyTorch's, NVTX's and libc's.
//! These modules only turn the C arguments into Rust values, and pass those to the module `sources`, which tracks what
//! the job does.

mod api;
mod collectives;
mod communicators;
mod cupti;
mod dlsym;
mod driver;
mod labels;
mod linked;
mod plugin;
mod signals;
