//! Reads the CUDA events around the timed NCCL calls and groups that the GPU has finished. Each gives one "sample".
//!
//! CUDA gives only the time between two events, and too coarsely if they are far apart. So each sample's start is found
//! from the start of the sample before it, in a chain that begins anew with each request to time calls and each CUDA
//! context:
//!
//! ```text
//! sample   enqueued, by the host   from the previous start event   start in the file
//! 0        1,000,000                                               0
//! 1        1,000,400               5,000                           5,000
//! 2        1,000,900               7,000                           12,000
//! ```

use std::collections::{BTreeMap, HashMap};

use rangeshim_protocol::request::Request;

use super::batch::{BatchLaunch, PendingBatch};
use super::file::MOST_FILES;
use super::lines::{RequestLines, UnwrittenLines};
use super::overhead::Overhead;
use crate::base::clock;
use crate::cuda::driver::{Context, CudaEvent, Driver};
use crate::state::backend::Backlog;
use crate::state::backend::SeenHost;
use crate::state::rank::Rank;

#[derive(Default)]
pub struct EventReader {
    /// The CUDA events that have been read, and can be recorded again.
    pub spare: Vec<(Context, CudaEvent)>,
    /// How far the GPU has been seen to get.
    pub backlog: Backlog,
    /// The times that have been read for each of the user's latest requests to time calls, by the request's ordinal.
    requests: BTreeMap<u64, RequestTimes>,
    /// For the start event of each polled launch that is under way, the time of day at which it was first seen passed.
    polled_starts: HashMap<CudaEvent, u64>,
    overhead: Overhead,
    /// The ordinal of the user's timing request for which a time was read last. Each request counts GPU times from its
    /// own origin, so the offset between the host's and the GPU's clocks, which `overhead` keeps, holds only for this
    /// request.
    latest_ordinal: u64,
}

struct RequestTimes {
    lines: RequestLines,
    latest: Option<ChainLink>,
}

/// The start event of the latest timed launch, from which the next launch's start is measured.
#[derive(Clone, Copy)]
struct ChainLink {
    context: Context,
    event: CudaEvent,
    /// When the GPU passed `event`, in nanoseconds after the first launch that was timed for the same request of the
    /// user's.
    passed: i64,
}

impl EventReader {
    /// Reads the time of the launched NCCL calls in `batch` if the GPU has finished them, and returns whether it has.
    /// Their CUDA context must be current.
    pub fn try_read(&mut self, rank: &Rank, driver: &Driver, batch: &PendingBatch) -> bool {
        let is_finished = if batch.launched.keeps_time {
            self.try_read_events(rank, driver, batch)
        } else {
            self.try_poll_events(driver, batch)
        };
        if is_finished {
            let traced_call = batch.traced.as_ref().map_or(0, |traced| traced.number);
            self.backlog.finished += 1;
            self.backlog.latest_traced_call = self.backlog.latest_traced_call.max(traced_call);
        }
        is_finished
    }

    /// Reads the CUDA events around the NCCL calls in `batch`, adds the measured time to the lines to be saved, and
    /// frees the events. Returns false if the GPU has yet to pass the events.
    fn try_read_events(&mut self, rank: &Rank, driver: &Driver, batch: &PendingBatch) -> bool {
        let BatchLaunch { context, before_start, start, end, enqueued, host_launch, .. } = batch.launched;
        let elapsed = driver.elapsed(start, end);
        if elapsed.is_none() && !(driver.has_passed(start) && driver.has_passed(end)) {
            return false;
        }
        // Find when the GPU reached this launch's start event. `extend_chain` keeps that event, to measure the next
        // launch's start from it, so it must not be returned to the pool of spare events here.
        let passed = self.extend_chain(driver, batch);
        self.spare.push((context, end));
        // A few launches have an extra CUDA event just before the start event. Nothing ran between the two, so the time
        // between them is the overhead of an event, which is subtracted from measured times.
        if let Some(before_start) = before_start {
            if let Some(elapsed) = driver.elapsed(before_start, start).and_then(|time| time.try_into().ok()) {
                self.overhead.note_empty_pair(elapsed);
            }
            self.spare.push((context, before_start));
        }
        // The first query of the time between the two CUDA events fails if the GPU had not yet reached them. It has by
        // now, so a failed query is repeated.
        match elapsed.or_else(|| driver.elapsed(start, end)).and_then(|time| time.try_into().ok()) {
            Some(time) => {
                // Part of the time between the two CUDA events is not the kernel's: the events' own cost, and the GPU's
                // wait for the launch. That part is taken off the duration and added to the start time.
                let overhead = self.overhead.of(time, enqueued, passed, host_launch);
                self.times_of(batch).lines.add(batch, passed + overhead as i64, time - overhead);
            }
            None => rank.journal().count_untimed(),
        }
        true
    }

    /// Returns when the GPU passed the start event of `batch`, in nanoseconds after the first timed launch in the same
    /// file of times. CUDA gives only times between events, so this is measured from the previous timed launch's start
    /// event, which this one's then replaces. Without a previous event in the same context, the host's time of
    /// enqueuing is used.
    fn extend_chain(&mut self, driver: &Driver, batch: &PendingBatch) -> i64 {
        let BatchLaunch { context, start, enqueued, .. } = batch.launched;
        let times = self.times_of(batch);
        let previous = times.latest.filter(|link| link.context == context);
        let chained = previous.and_then(|link| Some(link.passed + driver.elapsed(link.event, start)?));
        let passed = chained.unwrap_or(enqueued.saturating_sub(times.lines.began) as i64);
        if let Some(replaced) = times.latest.replace(ChainLink { context, event: start, passed }) {
            self.spare.push((replaced.context, replaced.event));
        }
        // To estimate the GPU's idle time, `overhead` keeps the offset between host times and GPU start times. That
        // offset is void once the start times count from a new origin: if this one could not be measured from the
        // previous launch's event, or is for another timing request (`ordinal`) than the last.
        if chained.is_none() || self.latest_ordinal != batch.request.ordinal {
            self.overhead.forget_clock();
        }
        self.latest_ordinal = batch.request.ordinal;
        passed
    }

    /// Polls the events around NCCL calls that have timing disabled. Once the GPU has passed both, this records the
    /// times at which it was first seen past each, and destroys them. Returns false until then.
    fn try_poll_events(&mut self, driver: &Driver, batch: &PendingBatch) -> bool {
        let BatchLaunch { start, end, .. } = batch.launched;
        let now = clock::now();
        if !self.polled_starts.contains_key(&start) && !driver.has_passed(start) {
            return false;
        }
        let started = *self.polled_starts.entry(start).or_insert(now);
        if !driver.has_passed(end) {
            return false;
        }
        self.polled_starts.remove(&start);
        driver.destroy_event(start);
        driver.destroy_event(end);
        let lines = &mut self.times_of(batch).lines;
        lines.add(batch, started.wrapping_sub(lines.began) as i64, now.saturating_sub(started));
        true
    }

    /// Adds a sample of the host to the file of `request`. Samples from before its first timed launch are dropped.
    pub fn add_host_sample(&mut self, request: Request, seen: &SeenHost) {
        if let Some(times) = self.requests.get_mut(&request.ordinal) {
            times.lines.add_host_sample(seen);
        }
    }

    /// Returns the times read so far for the user's request under which the NCCL calls in `batch` were timed.
    fn times_of(&mut self, batch: &PendingBatch) -> &mut RequestTimes {
        let first = || RequestTimes { lines: RequestLines::new(batch.request, batch.launched.enqueued), latest: None };
        self.requests.entry(batch.request.ordinal).or_insert_with(first)
    }

    /// Takes the lines of measured times that have yet to be written, those of the user's oldest request first. A
    /// request is forgotten once it is so old that its file is not kept.
    pub fn take_unwritten(&mut self) -> Vec<UnwrittenLines> {
        while self.requests.len() > MOST_FILES
            && let Some((_, oldest)) = self.requests.pop_first()
        {
            // A timing request keeps its last launch's start event, to measure the next launch's start from it. This
            // request is being forgotten, so that CUDA event returns to the pool.
            self.spare.extend(oldest.latest.map(|link| (link.context, link.event)));
        }
        self.requests.values_mut().filter_map(|times| times.lines.take_unwritten()).collect()
    }

    /// Forgets the CUDA events of `context`, which were destroyed with it.
    pub fn forget_context(&mut self, context: Context) {
        self.spare.retain(|(owner, _)| *owner != context);
        self.polled_starts.clear();
        for times in self.requests.values_mut() {
            times.latest.take_if(|link| link.context == context);
        }
    }
}
