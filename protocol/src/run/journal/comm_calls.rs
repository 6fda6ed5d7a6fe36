//! Records the NCCL calls that manage a communicator. They launch no kernel, but can block for ever, as
//! `ncclCommDestroy` does while a CUDA graph still holds the communicator.
//!
//! Each communicator's record keeps the latest such call in its word of flags:
//!
//! ```text
//! bit   63..32          31..28         27..8          7..4   3..2    1                0
//!       when it began   latest split   queue family   call   stage   held by a graph  ended
//! ```

use std::sync::atomic::Ordering::Relaxed;

use super::calls::CommSlot;
use super::layout::{COMM_ENDED, Journal};

/// An NCCL call that manages a communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CommCall {
    /// Any call that makes the communicator, other than `ncclCommSplit`.
    #[default]
    Init = 1,
    /// `ncclCommSplit`, which is recorded on the parent communicator.
    Split,
    WindowRegister,
    WindowDeregister,
    DevCommCreate,
    Suspend,
    Resume,
    Revoke,
    Finalize,
    Destroy,
    Abort,
}

impl CommCall {
    const ALL: [CommCall; 11] = {
        use CommCall::*;
        [
            Init,
            Split,
            WindowRegister,
            WindowDeregister,
            DevCommCreate,
            Suspend,
            Resume,
            Revoke,
            Finalize,
            Destroy,
            Abort,
        ]
    };

    /// The name of NCCL's function.
    pub fn function(self) -> &'static str {
        match self {
            CommCall::Init => "ncclCommInitRank",
            CommCall::Split => "ncclCommSplit",
            CommCall::WindowRegister => "ncclCommWindowRegister",
            CommCall::WindowDeregister => "ncclCommWindowDeregister",
            CommCall::DevCommCreate => "ncclDevCommCreate",
            CommCall::Suspend => "ncclCommSuspend",
            CommCall::Resume => "ncclCommResume",
            CommCall::Revoke => "ncclCommRevoke",
            CommCall::Finalize => "ncclCommFinalize",
            CommCall::Destroy => "ncclCommDestroy",
            CommCall::Abort => "ncclCommAbort",
        }
    }

    pub fn makes_a_communicator(self) -> bool {
        matches!(self, CommCall::Init | CommCall::Split)
    }

    /// Whether the call shuts the communicator down. NCCL then waits until every CUDA graph that has captured a call on
    /// the communicator is destroyed.
    pub fn is_teardown(self) -> bool {
        matches!(self, CommCall::Finalize | CommCall::Destroy | CommCall::Abort)
    }
}

/// How far a [`CommCall`] has got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallStage {
    /// A thread is inside NCCL's function.
    Inside = 1,
    /// The function has returned, and its work is left to `ncclGroupEnd` or to a thread of NCCL's. The job has not yet
    /// been told that the work is done.
    Deferred,
    Done,
}

/// The latest call that has managed a communicator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatestCommCall {
    pub call: CommCall,
    pub stage: CallStage,
    /// When the call began, on the clock of the rank's [`Pulse`](super::Pulse), to a tenth of a second.
    pub began_ns: u64,
    /// Whether, as a teardown began, a CUDA graph that had captured calls on the communicator still existed.
    pub is_held_by_a_graph: bool,
}

const HELD_BY_A_GRAPH: u64 = 2;
const STAGE_SHIFT: u32 = 2;
const STAGE_BITS: u64 = 3 << STAGE_SHIFT;
const CALL_SHIFT: u32 = 4;
const FAMILY_SHIFT: u32 = 8;
const FAMILY_BITS: u64 = 0xf_ffff << FAMILY_SHIFT;
const SPLIT_SHIFT: u32 = 28;
const LAST_SPLIT_NUMBER: u64 = 15;
const SPLIT_BITS: u64 = LAST_SPLIT_NUMBER << SPLIT_SHIFT;
const BEGAN_SHIFT: u32 = 32;
const BEGAN_UNIT_NS: u64 = 100_000_000;

/// Unpacks the latest call that has managed a communicator from the `flags` of its record.
pub(super) fn latest_in(flags: u64) -> Option<LatestCommCall> {
    let stages = [CallStage::Inside, CallStage::Deferred, CallStage::Done];
    Some(LatestCommCall {
        call: CommCall::ALL.into_iter().find(|call| *call as u64 == flags >> CALL_SHIFT & 15)?,
        stage: stages.into_iter().find(|stage| *stage as u64 == (flags & STAGE_BITS) >> STAGE_SHIFT)?,
        began_ns: (flags >> BEGAN_SHIFT) * BEGAN_UNIT_NS,
        is_held_by_a_graph: flags & HELD_BY_A_GRAPH != 0,
    })
}

/// Unpacks [`Communicator::queue_family`](super::Communicator::queue_family) from the `flags` of its record.
pub(super) fn queue_family_in(flags: u64) -> Option<u32> {
    (((flags & FAMILY_BITS) >> FAMILY_SHIFT) as u32).checked_sub(1)
}

/// Unpacks [`Communicator::latest_split`](super::Communicator::latest_split) from the `flags` of its record.
pub(super) fn latest_split_in(flags: u64) -> Option<u8> {
    Some(((flags & SPLIT_BITS) >> SPLIT_SHIFT) as u8).filter(|number| *number != 0)
}

impl Journal {
    /// Records `latest` as the latest call that manages a communicator.
    pub fn begin_comm_call(&self, slot: CommSlot, latest: LatestCommCall) {
        let packed = (latest.began_ns / BEGAN_UNIT_NS) << BEGAN_SHIFT
            | (latest.call as u64) << CALL_SHIFT
            | (latest.stage as u64) << STAGE_SHIFT
            | if latest.is_held_by_a_graph { HELD_BY_A_GRAPH } else { 0 };
        self.update_comm_flags(slot, |flags| Some(flags & (COMM_ENDED | FAMILY_BITS | SPLIT_BITS) | packed));
    }

    /// Records that `call` has reached `stage`, unless another thread has begun another call on the communicator since,
    /// as a watchdog does when it aborts.
    pub fn advance_comm_call(&self, slot: CommSlot, call: CommCall, stage: CallStage) {
        self.update_comm_flags(slot, |flags| {
            (latest_in(flags)?.call == call).then_some(flags & !STAGE_BITS | (stage as u64) << STAGE_SHIFT)
        });
    }

    /// Records that a communicator's kernels run in one queue with those of the communicator with the index `owner`.
    pub fn set_queue_family(&self, slot: CommSlot, owner: u32) {
        let packed = (u64::from(owner) + 1) << FAMILY_SHIFT;
        self.update_comm_flags(slot, |flags| (packed <= FAMILY_BITS).then_some(flags & !FAMILY_BITS | packed));
    }

    /// Records that the rank begins another `ncclCommSplit` of a communicator.
    pub fn count_split(&self, slot: CommSlot) {
        self.update_comm_flags(slot, |flags| {
            let next = u64::from(latest_split_in(flags).unwrap_or(0)) % LAST_SPLIT_NUMBER + 1;
            Some(flags & !SPLIT_BITS | next << SPLIT_SHIFT)
        });
    }

    fn update_comm_flags(&self, CommSlot(slot): CommSlot, change: impl Fn(u64) -> Option<u64>) {
        if let Some(record) = self.comms.get(slot) {
            _ = record.flags.fetch_update(Relaxed, Relaxed, change);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_is_read_back_beside_the_other_flags_and_an_abort_outlasts_the_call_that_it_frees() {
        let journal = Journal::in_memory(0).unwrap();
        let slot = journal.add_comm(0, 7, "");
        let read = || journal.snapshot().comms.remove(0);
        assert_eq!((read().latest_comm_call, read().queue_family), (None, None));
        journal.set_queue_family(slot, 0);
        journal.end_comm(slot);
        for call in CommCall::ALL {
            let is_held_by_a_graph = call.is_teardown();
            let latest = LatestCommCall { call, stage: CallStage::Inside, began_ns: 7_300_000_000, is_held_by_a_graph };
            journal.begin_comm_call(slot, latest);
            assert_eq!((read().latest_comm_call, read().queue_family, read().ended), (Some(latest), Some(0), true));
        }
        journal.advance_comm_call(slot, CommCall::Finalize, CallStage::Done);
        assert_eq!(read().latest_comm_call.unwrap().stage, CallStage::Inside);
        journal.advance_comm_call(slot, CommCall::Abort, CallStage::Done);
        assert_eq!(read().latest_comm_call.unwrap().stage, CallStage::Done);
    }

    #[test]
    fn splits_are_numbered_in_a_cycle_beside_the_other_flags() {
        let journal = Journal::in_memory(0).unwrap();
        let slot = journal.add_comm(0, 7, "");
        let read = || journal.snapshot().comms.remove(0);
        journal.set_queue_family(slot, 1_000_000);
        assert_eq!(read().latest_split, None);
        let latest = LatestCommCall {
            call: CommCall::Split,
            stage: CallStage::Deferred,
            began_ns: 0,
            is_held_by_a_graph: false,
        };
        for number in (1..=15).chain(1..=2) {
            journal.count_split(slot);
            journal.begin_comm_call(slot, latest);
            let comm = read();
            assert_eq!((comm.latest_split, comm.queue_family), (Some(number), Some(1_000_000)));
            assert_eq!(comm.latest_comm_call, Some(latest));
        }
    }
}
