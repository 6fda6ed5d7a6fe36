//! Finds the moments at which a profiler can start or stop without causing a deadlock or invalidating a CUDA stream
//! capture.

pub mod capture;
pub mod common_start;
mod enqueued;
pub mod gate;
mod gpu_work;
pub mod milestones;
pub mod nonblocking;
pub mod siblings;
pub mod slow_work;
pub mod standstill;
pub mod stream_queries;
