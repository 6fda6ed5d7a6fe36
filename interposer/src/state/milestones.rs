//! The CUDA events that show whether a GPU is getting through its queue. A *milestone* is such an event, recorded just
//! before one of the job's launches. See [`crate::sync::milestones`].

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::Mutex;

use crate::cuda::driver::{Context, CudaEvent};

/// A context has at most this many events. The oldest is then recorded anew.
const MOST_EVENTS: usize = 256;

/// A round of milestones covers this many launches, which is more than the driver lets a host queue up.
const LAUNCHES_IN_A_ROUND: u32 = 1184;

#[derive(Clone, Copy, PartialEq)]
pub struct Milestone {
    pub context: Context,
    pub event: CudaEvent,
}

/// What is to be done at one launch.
#[derive(Debug, PartialEq)]
pub enum AtLaunch {
    RecordOne,
    Nothing,
    EndTheRound,
}

#[derive(Default)]
pub struct Milestones {
    launches_in_round: AtomicU32,
    /// All milestones, oldest first. The lock is for memory only.
    all: Mutex<VecDeque<Milestone>>,
    /// How often `all` has changed.
    changes: AtomicU64,
}

impl Milestones {
    pub fn begin_round(&self) {
        self.launches_in_round.store(0, Relaxed);
    }

    /// Counts a launch. Milestones thin out as a round goes on, so that a short queue of long kernels has one at each
    /// kernel, and a long queue has them from end to end. The three stretches below have 32, 32 and 64.
    pub fn count_launch(&self) -> AtLaunch {
        let earlier = self.launches_in_round.fetch_add(1, Relaxed);
        let spacing = match earlier {
            ..32 => 1,
            32..160 => 4,
            160..LAUNCHES_IN_A_ROUND => 16,
            _ => return AtLaunch::EndTheRound,
        };
        if earlier.is_multiple_of(spacing) { AtLaunch::RecordOne } else { AtLaunch::Nothing }
    }

    /// Takes out the oldest event of `context` for reuse, if that context has as many as it may.
    pub fn take_oldest(&self, context: Context) -> Option<CudaEvent> {
        let mut all = self.all.lock();
        if all.iter().filter(|milestone| milestone.context == context).count() < MOST_EVENTS {
            return None;
        }
        let oldest = all.iter().position(|milestone| milestone.context == context)?;
        Some(all.remove(oldest)?.event)
    }

    pub fn add(&self, milestone: Milestone) {
        self.all.lock().push_back(milestone);
        self.changes.fetch_add(1, Relaxed);
    }

    /// Drops the events of `context`, which has ended, so that they are never used again.
    pub fn forget_context(&self, context: Context) {
        self.all.lock().retain(|milestone| milestone.context != context);
        self.changes.fetch_add(1, Relaxed);
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn all(&self) -> Vec<Milestone> {
        self.all.lock().iter().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_has_128_milestones_and_the_first_launches_have_one_each() {
        let milestones = Milestones::default();
        let round = std::iter::repeat_with(|| milestones.count_launch());
        let round = Vec::from_iter(round.take_while(|action| *action != AtLaunch::EndTheRound));
        assert!(round[..32].iter().all(|action| *action == AtLaunch::RecordOne));
        assert_eq!(round.iter().filter(|action| **action == AtLaunch::RecordOne).count(), 128);
        milestones.begin_round();
        assert_eq!(milestones.count_launch(), AtLaunch::RecordOne);
    }
}
