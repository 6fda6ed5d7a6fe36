//! The errors of loading and calling CUPTI. Their messages give the fix where one is known.

use std::ffi::c_int;

// The values of `CUptiResult` for which our error messages give advice, named without the prefix `CUPTI_ERROR_`.
const NOT_COMPATIBLE: c_int = 14;
const NOT_INITIALIZED: c_int = 15;
const HARDWARE_BUSY: c_int = 26;
const VIRTUALIZED_DEVICE_NOT_SUPPORTED: c_int = 33;
const INSUFFICIENT_PRIVILEGES: c_int = 35;
const OLD_PROFILER_API_INITIALIZED: c_int = 36;
const MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: c_int = 39;
const VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES: c_int = 40;
const CONFIDENTIAL_COMPUTING_NOT_SUPPORTED: c_int = 41;
const CMP_DEVICE_NOT_SUPPORTED: c_int = 42;
const MIG_DEVICE_NOT_SUPPORTED: c_int = 43;
const SLI_DEVICE_NOT_SUPPORTED: c_int = 44;
const WSL_DEVICE_NOT_SUPPORTED: c_int = 45;
const INVALID_CHIP_NAME: c_int = 46;
const UNKNOWN: c_int = 999;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}{function} gave CUPTI error {code}", cause(*.code))]
    Call { function: &'static str, code: c_int },
    /// The user has asked for a metric that CUPTI does not know, or that this GPU cannot collect.
    #[error("{0}")]
    Metric(String),
    #[error("this CUPTI is 13.2 or later, which answers nothing without a working driver for CUDA 13")]
    NoDriver,
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Whether this error says that another tool has subscribed to CUPTI, or has attached another copy of CUPTI.
    pub fn is_other_subscriber(&self) -> bool {
        matches!(self, Error::Call { code: MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED, .. })
    }
}

/// Returns the likely cause of CUPTI's error `code` and its fix, to begin a message with. It is empty if none is known.
fn cause(code: c_int) -> &'static str {
    match code {
        INSUFFICIENT_PRIVILEGES | VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES => {
            "this user may not read the GPU's counters. Run as root, or have the nvidia module loaded with \
             NVreg_RestrictProfilingToAdminUsers=0; a container needs --cap-add SYS_ADMIN. "
        }
        HARDWARE_BUSY | OLD_PROFILER_API_INITIALIZED | MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED => {
            "another tool holds the GPU's counters or CUPTI. End ncu, nsys or torch.profiler, or pause DCGM with \
             `dcgmi profile --pause`. "
        }
        NOT_COMPATIBLE | NOT_INITIALIZED => {
            "this CUPTI does not work with this driver; name one that is no newer with --cupti. "
        }
        INVALID_CHIP_NAME => "this CUPTI does not know this GPU; name a newer one with --cupti. ",
        VIRTUALIZED_DEVICE_NOT_SUPPORTED
        | CONFIDENTIAL_COMPUTING_NOT_SUPPORTED
        | CMP_DEVICE_NOT_SUPPORTED
        | MIG_DEVICE_NOT_SUPPORTED
        | SLI_DEVICE_NOT_SUPPORTED
        | WSL_DEVICE_NOT_SUPPORTED => "this kind of GPU, or the way it is shared, has no counters for CUPTI. ",
        UNKNOWN => "another tool may hold the counters, or permission may be missing; see `rangeshim doctor`. ",
        _ => "",
    }
}
