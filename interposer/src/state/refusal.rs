//! The reasons why a profiler range cannot open or close where it should, and the messages that tell the user.

use std::time::Duration;

use rangeshim_protocol::vars;

use crate::pieces::obstacle::Obstacle;

/// Why no profiler range could open at a selector match. A later match gets the range instead.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// Another process has the same rank number, and holds the file lock that lets only one of them be profiled.
    RankIsTaken,
    /// The measuring back end does not need a range at this selector match, or has failed.
    Declined,
    NoDriver,
    NoContext,
    Capturing,
    /// Earlier NCCL work was still running after a wait of this length.
    GpuIsBusy(Duration),
    /// The selector matched one of NCCL's kernels, but the NCCL call has already launched another kernel. Opening a
    /// range may wait, and nothing may wait once NCCL has begun launching (rule 4).
    NotFirstLaunch,
    /// The selected call's NCCL group was ended by `ncclGroupSimulateEnd`, which launches nothing.
    Simulated,
    /// The match is in a CUDA graph that is being replayed in pieces, and cannot be cut out of it.
    NotCut(Obstacle),
}

impl Refusal {
    /// Returns the text that tells the user why no range opened, or `None` if the code that refused the range has
    /// already said all that is needed.
    pub fn explanation(self) -> Option<String> {
        Some(match self {
            Refusal::RankIsTaken | Refusal::Declined => return None,
            Refusal::NoDriver => "the CUDA driver is not loaded".into(),
            Refusal::NoContext => "its stream has no CUDA context".into(),
            Refusal::Capturing => "a CUDA graph was being captured, which starting a profiler would break".into(),
            Refusal::GpuIsBusy(timeout) => format!(
                "earlier GPU work had not ended after {timeout:?}, and starting the profiler would wait for it. That \
                 work may be waiting for this thread, as a posted receive does. If it is only slow, raise {}",
                vars::WAIT
            ),
            Refusal::NotFirstLaunch => "it was not the first launch of its NCCL call; select the call by op=".into(),
            Refusal::Simulated => "its group was only simulated".into(),
            Refusal::NotCut(obstacle) => format!(
                "it cannot be cut out of its CUDA graph, because {}. Add whole_graph to the selector to profile the \
                 whole replay",
                obstacle.explanation()
            ),
        })
    }
}

/// Why a profiler range stays open past its last selector match. It closes as soon as it can.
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
                "NCCL work was still running, and not every rank is known to have enqueued it. That work may be \
                 waiting for this thread; if a peer is only late, raise RANGESHIM_WAIT"
            }
            Delay::NotLaunched => "a non-blocking communicator had not launched yet",
        }
    }
}

/// Why a profiler range ends before its last selector match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EarlyEnd {
    /// The job has called `rangeshim_arm` or `rangeshim_disarm`.
    SelectionReplaced,
    /// The user has changed the policy file, which says what to measure.
    PolicyReplaced,
    /// A larger communicator has changed the rank's number to one that the user did not ask to profile.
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
