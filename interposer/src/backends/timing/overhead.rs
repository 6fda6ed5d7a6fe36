//! Finds the part of the time between two CUDA events in which no kernel ran, so that it can be taken off a measured
//! time.
//!
//! The events themselves take some time. And a GPU that is idle passes the first event at once, and then waits while
//! the host launches the kernel. Asking the driver whether the GPU was idle is slow, so that is done for only some
//! timed launches. For the others, idleness is inferred from how soon the GPU passed the start event after the host had
//! recorded it.
//!
//! ```text
//! host   records start   launches, for 4 µs   records end
//! GPU    passes start    idle, for 4 µs       kernel, 13.4 µs   passes end      20 µs between the events
//! ```
//!
//! Here 4 µs of idling and twice 1.3 µs for the events are taken off. Had the start event been queued for 3 µs behind
//! earlier work, only 1 µs of the launch would have been taken off.

use std::collections::VecDeque;

/// The driver is asked whether the GPU was idle for at most one timed launch in this time.
pub const ASK_EVERY_NS: u64 = 2_000_000;
/// A known offset between the host's and the GPU's clocks is trusted for at most this time, in which the clocks drift
/// apart by about a microsecond.
const COMPARABLE_NS: u64 = 50_000_000;
/// If a launch took this much longer than the quickest recent launch, the host may have been held up after the GPU had
/// the kernel. So the time beyond that is not counted as the GPU's idle time.
const UNUSUAL_NS: u64 = 3000;
/// No more than this is ever taken off a measured time for the GPU's wait for the launch. Under a tool that waits for
/// each kernel, every launch is long although the GPU is at work.
const LONGEST_LAUNCH_NS: u64 = 20_000;
/// The quickest launch, against which an unusually slow one is recognised, is sought among this many recent launches.
const LATEST: usize = 16;
/// No idle time is taken off the measured times of this many of a rank's first launches, which load code and so say
/// nothing of how long a launch usually takes.
const FIRST_LAUNCHES: usize = 3;

/// What the host saw of the launch of the first kernel of a timed NCCL call or group.
#[derive(Clone, Copy)]
pub struct HostLaunch {
    /// The host's time from recording the CUDA start event until the kernel's launch returned.
    pub took_ns: u64,
    /// Whether the GPU had passed the start event when the launch returned, or `None` if the driver was not asked.
    pub was_idle: Option<bool>,
}

#[derive(Default)]
pub struct Overhead {
    /// The least time that has been measured between two CUDA events with nothing between them.
    between_events_ns: Option<u64>,
    /// When the GPU was last known to be idle, and how far the GPU's clock was then ahead of the host's.
    idle: Option<(u64, i64)>,
    /// How long the latest timed kernel launches took on the host, newest first.
    launches_ns: VecDeque<u64>,
}

impl Overhead {
    /// Whether the rank's timed launch with the number `sample`, from 0, also measures the time between two CUDA events
    /// with nothing between them.
    pub fn is_measured_at(sample: u64) -> bool {
        // The first timed launches all get an extra CUDA event, to estimate an event's cost early. After that, extra
        // events are rare, and cost the job next to nothing.
        const FIRST_SAMPLES: u64 = 8;
        const LATER_EVERY: u64 = 256;
        sample < FIRST_SAMPLES || sample.is_multiple_of(LATER_EVERY)
    }

    pub fn note_empty_pair(&mut self, elapsed_ns: u64) {
        self.between_events_ns = Some(self.between_events_ns.map_or(elapsed_ns, |least| least.min(elapsed_ns)));
    }

    /// Forgets how the GPU's clock relates to the host's, because the GPU's times now count from another origin.
    pub fn forget_clock(&mut self) {
        self.idle = None;
    }

    /// Returns the part of `elapsed_ns`, the time between the CUDA events around a timed launch, in which no kernel
    /// ran. `recorded` is when the host recorded the start event, on its own clock. `passed` is when the GPU reached
    /// that event, on the GPU's clock.
    pub fn of(&mut self, elapsed_ns: u64, recorded: u64, passed: i64, launch: Option<HostLaunch>) -> u64 {
        // An idle GPU passes the start event at once, and then waits while the host launches the kernel. `launch` is
        // what the host saw of that launch, and `idle_ns` estimates the wait.
        let idle = launch.map_or(0, |launch| self.idle_ns(recorded, passed.wrapping_sub(recorded as i64), launch));
        // The GPU pays the cost of an event twice: from the first event to the kernel, and from the kernel to the
        // second event.
        let events = 2 * self.between_events_ns.unwrap_or(0);
        // The overhead is subtracted from the measured time, so it must be less than that. If it is not, the estimate
        // of the GPU's idling is left out, and if need be the cost of the CUDA events too.
        [idle + events, events].into_iter().find(|overhead| *overhead < elapsed_ns).unwrap_or(0)
    }

    /// Estimates how long the GPU sat idle after the start event, while the host spent `took_ns` launching the kernel.
    /// Returns 0 if the GPU was busy, or if that cannot be told.
    ///
    /// `lead` is the GPU's time of passing the start event, less the host's time of recording it (`recorded`). On an
    /// idle GPU that is just the offset of the two clocks (`idle_lead`). Any excess (`queued_ns`) is time for which the
    /// event waited behind earlier work. So a launch of 4 µs, with a `lead` 3 µs above `idle_lead`, gives 1 µs.
    fn idle_ns(&mut self, recorded: u64, lead: i64, HostLaunch { took_ns, was_idle }: HostLaunch) -> u64 {
        // The offset between the GPU's and the host's clocks (`self.idle`) is measured at launches that find the GPU
        // idle. The clocks drift apart, so an offset older than `COMPARABLE_NS` is forgotten.
        self.idle.take_if(|(when, _)| when.abs_diff(recorded) > COMPARABLE_NS);
        if was_idle == Some(true) {
            self.idle = Some((recorded, lead));
        }
        self.launches_ns.truncate(LATEST - 1);
        self.launches_ns.push_front(took_ns);
        // The GPU did not wait for this launch if the driver said that it was busy. No wait is estimated for a rank's
        // first launches either: they load code, and so say nothing of how long a launch usually takes.
        if self.launches_ns.len() <= FIRST_LAUNCHES || was_idle == Some(false) {
            return 0;
        }
        let Some((_, idle_lead)) = self.idle else { return 0 };
        let quickest_ns = self.launches_ns.iter().copied().min().unwrap_or(took_ns);
        let queued_ns = lead.saturating_sub(idle_lead).try_into().unwrap_or(0);
        // The GPU idled while the host launched the kernel, except for the time in which earlier work still ran ahead
        // of the start event (`queued_ns`). An unusually long launch is capped, since the host may have been delayed
        // after the GPU had the kernel.
        took_ns.min(quickest_ns + UNUSUAL_NS).min(LONGEST_LAUNCH_NS).saturating_sub(queued_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The overheads of 20 µs samples, each given as the microseconds at which its start was recorded, for which that
    /// was queued, and that its launch took; and the GPU's answer.
    fn overheads<const N: usize>(samples: [(u64, i64, u64, Option<bool>); N]) -> [u64; N] {
        let mut overhead = Overhead::default();
        for elapsed_ns in [1800, 1300, 2_400_000] {
            overhead.note_empty_pair(elapsed_ns);
        }
        for _ in 0..FIRST_LAUNCHES {
            assert_eq!(overhead.of(20_000, 0, 0, Some(HostLaunch { took_ns: 19_000, was_idle: None })), 2600);
        }
        samples.map(|(recorded, queued, took, was_idle)| {
            let launch = HostLaunch { took_ns: took * 1000, was_idle };
            overhead.of(20_000, recorded * 1000, (recorded as i64 + queued - 777) * 1000, Some(launch))
        })
    }

    #[test]
    fn a_launch_is_taken_off_as_far_as_the_gpu_waited_for_it() {
        let samples = [(0, 0, 4, Some(true)), (30, 0, 4, None), (60, 3, 4, None), (90, 500, 4, None)];
        assert_eq!(overheads(samples), [6600, 6600, 3600, 2600]);
    }

    #[test]
    fn only_the_events_are_taken_off_unless_the_gpu_was_lately_seen_idle() {
        let samples = [(0, 900, 4, Some(false)), (30, 900, 4, None), (5000, 0, 4, Some(true)), (99_000, 0, 4, None)];
        assert_eq!(overheads(samples), [2600, 2600, 6600, 2600]);
    }

    #[test]
    fn a_host_that_was_held_up_leaves_the_kernel_its_time() {
        assert_eq!(overheads([(0, 0, 4, Some(true)), (30, 0, 18, None)]), [6600, 9600]);
        assert_eq!(overheads([(0, 0, 19, Some(true))]), [2600]);
    }
}
