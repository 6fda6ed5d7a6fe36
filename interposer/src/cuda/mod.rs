//! The library's own calls to the CUDA driver, to NVTX and to NCCL, and what it knows of their handles.

pub mod cupti;
pub mod driver;
mod function;
pub mod graph_driver;
pub mod kernel_arguments;
pub mod kernel_handles;
pub mod kernel_kinds;
pub mod kernel_skip_cache;
pub mod labels;
pub mod nccl;
