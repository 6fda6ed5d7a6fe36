//! The C functions that this library exports or hands out in place of NCCL's, CUDA's and libc's. These modules only
//! turn arguments into values, and pass them to `sources`.

mod api;
mod collectives;
mod communicators;
mod cupti;
mod dlsym;
mod driver;
mod linked;
mod plugin;
mod signals;
