//! What went wrong, with the fix where one is known.

use std::ffi::c_int;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}{function} gave CUPTI error {code}", cause(*.code))]
    Call { function: &'static str, code: c_int },
    /// The user has asked for something that cannot be had.
    #[error("{0}")]
    Metric(String),
    #[error("this CUPTI is 13.2 or later, which answers nothing without a working driver for CUDA 13")]
    NoDriver,
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Whether CUPTI has refused because another tool is its subscriber, or has attached another copy of it.
    pub fn is_other_subscriber(&self) -> bool {
        matches!(self, Error::Call { code: 39, .. })
    }
}

fn cause(code: c_int) -> &'static str {
    match code {
        35 | 40 => {
            "this user may not read the GPU's counters. Run as root, or have the nvidia module loaded with \
             NVreg_RestrictProfilingToAdminUsers=0; a container needs --cap-add SYS_ADMIN. "
        }
        26 | 36 | 39 => {
            "another tool holds the GPU's counters or CUPTI. End ncu, nsys or torch.profiler, or pause DCGM with \
             `dcgmi profile --pause`. "
        }
        14 | 15 => "this CUPTI does not work with this driver; name one that is no newer with --cupti. ",
        46 => "this CUPTI does not know this GPU; name a newer one with --cupti. ",
        33 | 41..=45 => "this kind of GPU, or the way it is shared, has no counters for CUPTI. ",
        999 => "another tool may hold the counters, or permission may be missing; see `rangeshim doctor`. ",
        _ => "",
    }
}
