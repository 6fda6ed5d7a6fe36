//! Wraps two parts of NVIDIA's CUPTI library: its range profiler, which reads a GPU's hardware counters, and its
//! activity records, which trace kernels and copies. [`Cupti`] is the loaded library.
//!
//! A GPU can count only some metrics at once, so a set of metrics takes several *passes*. Each pass measures another
//! occurrence of the same collective.
//!
//! - [`Chip`] plans which metrics share which passes, and needs no GPU.
//! - [`Session`] holds a GPU's counters, and adds passes to the [`Partial`] result of a [`Configuration`].
//! - [`Tracer`] attaches CUPTI to record kernels and copies, and detaches it again.

/// Calls one of CUPTI's profiler functions, and returns its parameter structure, in which CUPTI writes its answers.
///
/// Each of those functions takes one structure that starts with its own size. `$last` names the structure's last field,
/// from which that size is worked out. Fields that are not given are zero. The caller vouches for any pointers.
macro_rules! call {
    ($cupti:expr, $function:ident($parameters:ident { $($field:ident: $value:expr),* } $last:ident)) => {{
        let mut parameters: cudarc::cupti::sys::$parameters = std::mem::zeroed();
        let last = std::mem::offset_of!(cudarc::cupti::sys::$parameters, $last);
        parameters.structSize = last + size_of_val(&parameters.$last);
        $(parameters.$field = $value;)*
        $cupti.call(stringify!($function), &mut parameters).map(|()| parameters)
    }};
}

mod activity;
mod activity_api;
mod buffers;
mod error;
mod handover;
mod host;
mod library;
mod metric_names;
mod plan;
mod records;
mod session;
mod subscription;

pub use activity::Tracer;
pub use activity_api::ActivityApi;
pub use buffers::{Give, Take};
pub use error::Error;
pub use handover::Successor;
pub use host::{Chip, Configuration};
pub use library::{Cupti, SearchPath, in_wheels};
pub use plan::Plan;
pub use session::{Partial, Session};
pub use subscription::HeldSubmissions;
