//! The heartbeat that the library writes in a rank's journal, and its record of what the rank is doing while it makes
//! no NCCL calls.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::layout::Journal;

/// When a rank was first and last known to run. Its times are nanoseconds since its machine booted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pulse {
    /// Identifies the machine whose uptime clock gave the times of the rank's heartbeats. Times from different machines
    /// cannot be compared.
    pub clock: u64,
    /// How often the job has been restarted: by Slurm in the high 16 bits, and by `torchrun` in the low 16.
    pub restarts: u32,
    pub first_ns: u64,
    pub latest_ns: u64,
    /// The state in which the library found the rank while it made no NCCL call. It is `None` if the rank has made a
    /// call since.
    pub pause: Option<Pause>,
    /// Whether NCCL has told the rank that its connection to another rank is lost. A rank that then ends is a victim of
    /// that loss.
    pub has_lost_a_peer: bool,
    /// Whether the process has exited with a status other than 0. Formats 1 and 2 do not tell.
    pub has_failed: bool,
}

impl Pulse {
    /// The time between two heartbeats in a rank's journal. It is short enough to show which rank crashed first, even
    /// if the launcher killed the other ranks soon after.
    pub const INTERVAL_NS: u64 = 25_000_000;
}

/// A period in which a rank has made no NCCL call, and what the rank was doing in it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pause {
    pub length: Duration,
    /// Whether a thread of the rank's process is inside a call that launches NCCL's work.
    pub is_inside_nccl: bool,
    /// Whether the job has asked NCCL about a non-blocking communicator in the last second or so, and was told that its
    /// work is still in progress. A poll from before this pause began does not count.
    pub is_polling: bool,
    pub streams: Streams,
    /// Whether the rank's process has launched a kernel in the last second or so, or its GPU has lately got to a kernel
    /// that was waiting in its queue.
    pub launches_kernels: bool,
    /// How many of the library's periodic checks have found such a kernel while one of the process's ranks was making
    /// no NCCL calls. The count wraps. By comparing two values, a reader notices launches even if it reads the journal
    /// too seldom to see the short-lived flag `launches_kernels`.
    pub launches_found: u16,
    /// Whether a thread was still inside NCCL, or the rank's CUDA streams were still busy, after [`Pause::LONG`]
    /// without a new NCCL call. This stays set even if an abort of NCCL's work then frees the thread and the streams.
    pub was_held_long: bool,
    /// Whether the rank's GPU has work left although the rank's `streams` are idle and it launches nothing. A kernel
    /// that we do not know may be waiting for peers there.
    pub has_other_gpu_work: bool,
}

impl Pause {
    /// A rank that makes no new NCCL call for this long may be hung. A host thread that has merely run ahead of its GPU
    /// also stops making calls, but not for this long.
    pub const LONG: Duration = Duration::from_secs(3);
}

/// Whether the streams on which a rank has called NCCL have work left.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Streams {
    #[default]
    Unknown,
    Idle,
    Busy,
}

/// A communicator that a rank is making: the rank has entered NCCL's call, which has not returned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Joining {
    /// The id of the new communicator, or for a split the id of its parent. Format 1 has 0 here and in `nranks`.
    pub id: u64,
    /// How many ranks must take part in making the communicator.
    pub nranks: u32,
    pub is_split: bool,
}

const FOUND: u64 = 1;
const INSIDE: u64 = 2;
const LAUNCHES: u64 = 4;
const HELD_LONG: u64 = 8;
const STREAMS_SHIFT: u32 = 4;
const OTHER_GPU_WORK: u64 = 64;
const POLLING: u64 = 128;
const MILLISECONDS_SHIFT: u32 = 8;
const MOST_MILLISECONDS: u64 = (1 << 40) - 1;
const LAUNCHES_FOUND_SHIFT: u32 = 48;

const LOST_A_PEER: u32 = 1;
const FAILED: u32 = 2;

impl Journal {
    /// Writes the rank's first heartbeat, with the id of the machine whose uptime `now_ns` is.
    ///
    /// `restarts` tells how often Slurm or `torchrun` has restarted the job.
    pub fn begin_pulse(&self, machine: u64, restarts: u32, now_ns: u64) {
        let pulse = &self.header.pulse;
        pulse.restarts.store(restarts, Relaxed);
        pulse.first.store(now_ns, Relaxed);
        pulse.latest.store(now_ns, Relaxed);
        // Readers load the machine's id before the times of the rank's heartbeats. Storing it last ensures that a
        // reader who sees the id also sees those times.
        pulse.machine.store(machine, Release);
    }

    pub fn beat(&self, now_ns: u64) {
        self.header.pulse.latest.store(now_ns, Relaxed);
    }

    /// Records that NCCL has told the rank that its connection to another rank is lost.
    pub fn note_lost_peer(&self) {
        self.header.pulse.signs_of_failure.fetch_or(LOST_A_PEER, Relaxed);
    }

    /// Records that the rank's process is exiting with a status other than 0.
    pub fn note_failure(&self) {
        self.header.pulse.signs_of_failure.fetch_or(FAILED, Relaxed);
    }

    /// A count that grows whenever the rank makes an NCCL call or a communicator, [ends a pause](Journal::end_pause), or
    /// NCCL launches a kernel outside any call that the library saw.
    pub fn activity(&self) -> u64 {
        let (header, pulse) = (&self.header, &self.header.pulse);
        let counts = [&header.calls, &header.captured, &header.comms, &pulse.other_activity, &pulse.nccl_launches];
        counts.into_iter().fold(0, |sum, count| sum.wrapping_add(count.load(Relaxed)))
    }

    /// Records the state of a rank that is making no NCCL calls. Readers take `pause` as current only for as long as
    /// [`Journal::activity`] still returns `activity`.
    pub fn set_pause(&self, activity: u64, pause: Pause) {
        let flags = [
            (INSIDE, pause.is_inside_nccl),
            (POLLING, pause.is_polling),
            (LAUNCHES, pause.launches_kernels),
            (HELD_LONG, pause.was_held_long),
            (OTHER_GPU_WORK, pause.has_other_gpu_work),
        ];
        // Combine the flags that are true into one bit set. `FOUND` is always in it, so that readers can tell a
        // recorded pause in the rank's NCCL calls from the zeros of a new journal.
        let flags = flags.into_iter().filter(|(_, holds)| *holds).fold(FOUND, |all, (flag, _)| all | flag);
        // Pack how long the rank has made no NCCL call, and what it is doing meanwhile, into one atomic word, so that a
        // reader never sees a mix of two updates.
        let word = flags
            | (pause.streams as u64) << STREAMS_SHIFT
            | (pause.length.as_millis() as u64).min(MOST_MILLISECONDS) << MILLISECONDS_SHIFT
            | u64::from(pause.launches_found) << LAUNCHES_FOUND_SHIFT;
        self.header.pulse.pause.store(word, Relaxed);
        self.header.pulse.pause_at.store(activity, Release);
    }

    /// Tells readers that any recorded [`Pause`] is over, although the rank has launched nothing.
    pub fn end_pause(&self) {
        self.header.pulse.other_activity.fetch_add(1, Relaxed);
    }

    /// Records that the rank has entered a call that makes a communicator, or with `None` that the call has returned.
    pub fn set_joining(&self, joining: Option<Joining>) {
        let pulse = &self.header.pulse;
        let Joining { id, nranks, is_split } = joining.unwrap_or_default();
        self.end_pause();
        pulse.joining_id.store(id, Relaxed);
        // Describe the call that makes a communicator in one word. The high half is how many ranks take part, bit 1 is
        // set if the call splits another communicator, and bit 0 is set until the call has returned.
        let word = u64::from(nranks) << 32 | u64::from(is_split) << 1 | u64::from(joining.is_some());
        self.header.joining.store(word, Release);
    }

    /// Counts an NCCL kernel that was launched outside any NCCL call that the library saw.
    pub fn count_nccl_launch(&self) {
        self.header.pulse.nccl_launches.fetch_add(1, Relaxed);
    }

    /// Returns the communicator that the rank is making, or `None` if it is in no NCCL call that makes one.
    pub(super) fn read_joining(&self) -> Option<Joining> {
        let word = self.header.joining.load(Acquire);
        let id = self.header.pulse.joining_id.load(Relaxed);
        (word & 1 != 0).then_some(Joining { id, nranks: (word >> 32) as u32, is_split: word & 2 != 0 })
    }

    /// Unpacks the rank's heartbeat. The recorded [`Pause`] is included only if the rank has had no NCCL activity
    /// since.
    pub(super) fn read_pulse(&self) -> Pulse {
        let pulse = &self.header.pulse;
        let clock = pulse.machine.load(Acquire);
        // A recorded pause in the rank's NCCL calls is over once the rank's count of NCCL activity has changed.
        // `pause_at` is what that count was when the pause was recorded.
        let pause_goes_on = pulse.pause_at.load(Acquire) == self.activity();
        let word = pulse.pause.load(Relaxed);
        let streams = [Streams::Idle, Streams::Busy].into_iter().find(|it| *it as u64 == word >> STREAMS_SHIFT & 3);
        Pulse {
            clock,
            restarts: pulse.restarts.load(Relaxed),
            first_ns: pulse.first.load(Relaxed),
            latest_ns: pulse.latest.load(Relaxed),
            // The bit `FOUND` is clear until a first pause in the rank's NCCL calls has been recorded.
            pause: (pause_goes_on && word & FOUND != 0).then_some(Pause {
                length: Duration::from_millis(word >> MILLISECONDS_SHIFT & MOST_MILLISECONDS),
                is_inside_nccl: word & INSIDE != 0,
                is_polling: word & POLLING != 0,
                streams: streams.unwrap_or_default(),
                launches_kernels: word & LAUNCHES != 0,
                launches_found: (word >> LAUNCHES_FOUND_SHIFT) as u16,
                was_held_long: word & HELD_LONG != 0,
                has_other_gpu_work: word & OTHER_GPU_WORK != 0,
            }),
            has_lost_a_peer: pulse.signs_of_failure.load(Relaxed) & LOST_A_PEER != 0,
            has_failed: pulse.signs_of_failure.load(Relaxed) & FAILED != 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_read_back_until_the_rank_does_something() {
        let journal = Journal::in_memory(0).unwrap();
        assert_eq!(journal.snapshot().pulse, Pulse::default());
        journal.begin_pulse(7, 2, 100);
        journal.beat(300);
        let length = Duration::from_millis(1234);
        let pause = Pause {
            length,
            is_inside_nccl: true,
            is_polling: true,
            streams: Streams::Busy,
            launches_kernels: false,
            launches_found: u16::MAX,
            was_held_long: true,
            has_other_gpu_work: true,
        };
        journal.set_pause(journal.activity(), pause);
        journal.note_lost_peer();
        journal.note_failure();
        let pulse = Pulse {
            clock: 7,
            restarts: 2,
            first_ns: 100,
            latest_ns: 300,
            pause: Some(pause),
            has_lost_a_peer: true,
            has_failed: true,
        };
        assert_eq!(journal.snapshot().pulse, pulse);

        let joining = Some(Joining { id: 9, nranks: 4, is_split: true });
        journal.set_joining(joining);
        let snapshot = journal.snapshot();
        assert_eq!((snapshot.pulse, snapshot.joining), (Pulse { pause: None, ..pulse }, joining));
    }
}
