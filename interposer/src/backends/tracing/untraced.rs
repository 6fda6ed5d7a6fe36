//! The reasons for which `explain` can fail to get a CUPTI trace of a process.

/// Why a process has no CUPTI trace of the training steps that `explain` chose. The user reads these sentences.
#[derive(Clone, thiserror::Error, Debug)]
pub enum Untraced {
    #[error("the job runs under Nsight, which is already using CUPTI")]
    UnderNsight,
    #[error("the job uses CUPTI itself, as torch.profiler does")]
    JobUsesCupti,
    #[error("another tool is attached to the job through CUPTI")]
    OtherSubscriber,
    #[error("the driver is older than CUDA 12.5, and cannot tell when it is safe to detach CUPTI")]
    OldDriver,
    #[error(
        "CUPTI can be detached safely only while the GPU is idle, and no such moment came. A receive that stays posted \
         has that effect, and so has a kernel that never ends"
    )]
    NoStandstill,
    #[error("the time for tracing ran out before there was a safe moment to attach CUPTI")]
    WindowClosedFirst,
    #[error("the job exited while its GPU was still at work")]
    ExitedWhileBusy,
    #[error("{0}")]
    Cupti(String),
}

impl From<rangeshim_cupti::Error> for Untraced {
    fn from(error: rangeshim_cupti::Error) -> Untraced {
        if error.is_other_subscriber() { Untraced::OtherSubscriber } else { Untraced::Cupti(error.to_string()) }
    }
}
