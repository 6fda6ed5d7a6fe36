//! Why a range cannot open or close where it should, and how that is put to the user.

use std::time::Duration;

use rangeshim_protocol::vars;

/// Why a match gets no range. A later match gets it instead.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// Another process acts as this rank.
    RankIsTaken,
    /// The back end has no use for this match, or has failed.
    Declined,
    NoDriver,
    NoContext,
    Capturing,
    /// Earlier NCCL work was still running after a wait of this length.
    GpuIsBusy(Duration),
    /// The match is one of NCCL's kernels, and its call has already launched another, after which nothing may wait
    /// (rule 4).
    NotFirstLaunch,
    /// The match's group was ended by `ncclGroupSimulateEnd`, which launches nothing.
    Simulated,
}

impl Refusal {
    /// Returns the reason for the user, or `None` if the code that refused has already said all that is needed.
    pub fn explanation(self) -> Option<String> {
        Some(match self {
            Refusal::RankIsTaken | Refusal::Declined => return None,
            Refusal::NoDriver => "the CUDA driver is not loaded".into(),
            Refusal::NoContext => "its stream has no CUDA context".into(),
            Refusal::Capturing => "a CUDA graph was being captured, which starting a profiler would break".into(),
            Refusal::GpuIsBusy(timeout) => format!(
                "earlier NCCL work had not ended after {timeout:?}, and starting the profiler would wait for it. It may \
                 need this thread to go on, as a posted receive does. If it is only slow, raise {}",
                vars::WAIT
            ),
            Refusal::NotFirstLaunch => "it was not the first launch of its NCCL call; select the call by op=".into(),
            Refusal::Simulated => "its group was only simulated".into(),
        })
    }
}

/// Why a range stays open past its last match. It closes at the next chance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delay {
    OtherThread,
    Capturing,
    GpuIsBusy,
    NotLaunched,
}

impl Delay {
    /// Returns the reason for the user, as a clause that follows "because".
    pub fn explanation(self) -> &'static str {
        match self {
            Delay::OtherThread => "NVTX ranges can end only on the thread where they began",
            Delay::Capturing => "a CUDA graph was being captured",
            Delay::GpuIsBusy => {
                "NCCL work was still running, and not every member is known to have enqueued it. It may need this thread \
                 to go on; if a peer is only late, raise RANGESHIM_WAIT"
            }
            Delay::NotLaunched => "a non-blocking communicator had not launched yet",
        }
    }
}

/// Why a range ends before its last match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EarlyEnd {
    /// The job has called `rangeshim_arm` or `rangeshim_disarm`.
    SelectionReplaced,
    /// The policy file has changed.
    PolicyReplaced,
    /// A larger communicator has given the rank a number that the policy does not choose.
    Renumbered,
    LastCommunicatorEnded,
    ContextEnded,
    Fault,
}

impl EarlyEnd {
    /// Returns the reason for the user, as a clause that follows "because".
    pub fn explanation(self) -> &'static str {
        match self {
            EarlyEnd::SelectionReplaced => "the selection was replaced",
            EarlyEnd::PolicyReplaced => "the policy was replaced",
            EarlyEnd::Renumbered => "a larger communicator gave its rank a number that is not chosen",
            EarlyEnd::LastCommunicatorEnded => "its rank's last communicator ended",
            EarlyEnd::ContextEnded => "its CUDA context ended",
            EarlyEnd::Fault => "of an internal fault",
        }
    }
}
