//! CUPTI's range profiler, which takes one pass for each occurrence of a collective, and its activity records.
//!
//! [`Cupti`] is the loaded library. [`Chip`] plans which metrics share which passes, and needs no
//! GPU. [`Session`] holds a GPU's counters, and adds passes to the [`Partial`] result of a [`Configuration`].
//! [`Tracer`] attaches CUPTI to record kernels and copies, and detaches it again.

/// Calls a CUPTI function, all of which take one structure that starts with its own size, and
/// returns that structure. `$last` is its last field; fields that are not given are zero.
/// The caller vouches for the pointers in it.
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
mod plan;
mod records;
mod session;
mod subscription;

pub use activity::Tracer;
pub use activity_api::ActivityApi;
pub use buffers::{Give, Take};
pub use error::Error;
pub use handover::Successor;
pub use host::Chip;
pub use library::{Cupti, SearchPath, in_wheels};
pub use plan::{Configuration, Plan};
pub use session::{Partial, Session};
pub use subscription::HeldSubmissions;
