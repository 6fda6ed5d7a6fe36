//! The *policy*: which NCCL calls or kernels the preloaded library is to profile, on which ranks, and how.

mod comm_kernels;
pub mod file;
mod file_version1;
mod marker;
pub mod metrics;
mod mode;
mod parts;
mod ranks;
mod selector;

pub use self::comm_kernels::CommKernels;
pub use self::marker::Marker;
pub use self::metrics::Metrics;
pub use self::mode::{Mode, ModeVariables, StepCount, Switch, WatchTime};
pub use self::parts::{Overrides, Policy};
pub use self::ranks::Ranks;
pub use self::selector::{Selection, Selector, Target};
