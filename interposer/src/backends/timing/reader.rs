//! Reads the CUDA events of batches that the GPU has finished.
//!
//! CUDA gives only the time between two events, and too coarsely over a long stretch. So each sample's start is found from
//! the start of the sample before it, in a chain that begins anew with each request and each context:
//!
//! ```text
//! sample   enqueued, by the host   from the previous start event   start in the file
//! 0        1,000,000                                               0
//! 1        1,000,400               5,000                           5,000
//! 2        1,000,900               7,000                           12,000
//! ```

use std::collections::BTreeMap;

use super::batch::{BatchLaunch, PendingBatch};
use super::file::MOST_FILES;
use super::lines::{RequestLines, UnwrittenLines};
use super::overhead::Overhead;
use crate::cuda::driver::{Context, CudaEvent, Driver};
use crate::state::rank::Rank;

#[derive(Default)]
pub struct EventReader {
    /// The events that have been read, and can be recorded again.
    pub spare: Vec<(Context, CudaEvent)>,
    /// The journal's number for the latest call that the GPU has been seen to finish in a window of `explain`.
    pub latest_call: u64,
    /// What has been read for the latest requests, by their ordinals.
    requests: BTreeMap<u64, RequestTimes>,
    overhead: Overhead,
    /// The ordinal of the request whose sample was read last. `overhead` knows the GPU's clock by that request's chain.
    latest_ordinal: u64,
}

struct RequestTimes {
    lines: RequestLines,
    latest: Option<ChainLink>,
}

/// The start of a request's latest sample.
#[derive(Clone, Copy)]
struct ChainLink {
    context: Context,
    event: CudaEvent,
    /// When the GPU passed `event`, in nanoseconds after the request's first sample.
    passed: i64,
}

impl EventReader {
    /// Takes the time of `batch` if the GPU has finished it, and returns whether it has. Its context must be current.
    pub fn try_read(&mut self, rank: &Rank, driver: &Driver, batch: &PendingBatch) -> bool {
        let is_finished = if batch.launched.keeps_time {
            self.try_read_events(rank, driver, batch)
        } else {
            self.try_read_mark(driver, batch)
        };
        if is_finished && let Some(traced) = &batch.traced {
            self.latest_call = self.latest_call.max(traced.number);
        }
        is_finished
    }

    /// Reads the events around `batch`, adds its sample, and frees the events. Returns false if the GPU has yet to pass
    /// them.
    fn try_read_events(&mut self, rank: &Rank, driver: &Driver, batch: &PendingBatch) -> bool {
        let BatchLaunch { context, before_start, start, end, enqueued, host_launch, .. } = batch.launched;
        let elapsed = driver.elapsed(start, end);
        if elapsed.is_none() && !(driver.has_passed(start) && driver.has_passed(end)) {
            return false;
        }
        let passed = self.extend_chain(driver, batch);
        self.spare.push((context, end));
        if let Some(before_start) = before_start {
            if let Some(elapsed) = driver.elapsed(before_start, start).and_then(|time| time.try_into().ok()) {
                self.overhead.note_empty_pair(elapsed);
            }
            self.spare.push((context, before_start));
        }
        // The GPU may have finished only after `elapsed` was asked for.
        match elapsed.or_else(|| driver.elapsed(start, end)).and_then(|time| time.try_into().ok()) {
            Some(time) => {
                let overhead = self.overhead.of(time, enqueued, passed, host_launch);
                self.times_of(batch).lines.add(batch, passed + overhead as i64, Some(time - overhead));
            }
            None => rank.journal().count_untimed(),
        }
        true
    }

    /// Returns when the GPU passed the start event of `batch`, in nanoseconds after its request's first sample. CUDA
    /// gives only times between events, so this is measured from the previous sample's start event, which this batch's
    /// event then replaces. Without a previous event in the same context, the host's time of enqueuing is used.
    fn extend_chain(&mut self, driver: &Driver, batch: &PendingBatch) -> i64 {
        let BatchLaunch { context, start, enqueued, .. } = batch.launched;
        let times = self.times_of(batch);
        let previous = times.latest.filter(|link| link.context == context);
        let chained = previous.and_then(|link| Some(link.passed + driver.elapsed(link.event, start)?));
        let passed = chained.unwrap_or(enqueued.saturating_sub(times.lines.began) as i64);
        if let Some(replaced) = times.latest.replace(ChainLink { context, event: start, passed }) {
            self.spare.push((replaced.context, replaced.event));
        }
        if chained.is_none() || self.latest_ordinal != batch.request.ordinal {
            self.overhead.forget_clock();
        }
        self.latest_ordinal = batch.request.ordinal;
        passed
    }

    /// Handles a batch whose one CUDA event has timing disabled. If the GPU has passed that event, adds a sample
    /// without a time and destroys the event. Returns false if the GPU has yet to pass it.
    fn try_read_mark(&mut self, driver: &Driver, batch: &PendingBatch) -> bool {
        let BatchLaunch { end: mark, enqueued, .. } = batch.launched;
        if !driver.has_passed(mark) {
            return false;
        }
        driver.destroy_event(mark);
        let lines = &mut self.times_of(batch).lines;
        lines.add(batch, enqueued.saturating_sub(lines.began) as i64, None);
        true
    }

    /// Returns what has been read for the request that timed `batch`.
    fn times_of(&mut self, batch: &PendingBatch) -> &mut RequestTimes {
        let first = || RequestTimes { lines: RequestLines::new(batch.request, batch.launched.enqueued), latest: None };
        self.requests.entry(batch.request.ordinal).or_insert_with(first)
    }

    /// Takes the lines that have yet to be written, oldest request first. Requests that are too old to keep their files
    /// are forgotten.
    pub fn take_unwritten(&mut self) -> Vec<UnwrittenLines> {
        while self.requests.len() > MOST_FILES
            && let Some((_, oldest)) = self.requests.pop_first()
        {
            self.spare.extend(oldest.latest.map(|link| (link.context, link.event)));
        }
        self.requests.values_mut().filter_map(|times| times.lines.take_unwritten()).collect()
    }

    /// Forgets the events of `context`, which have ended with it.
    pub fn forget_context(&mut self, context: Context) {
        self.spare.retain(|(owner, _)| *owner != context);
        for times in self.requests.values_mut() {
            times.latest.take_if(|link| link.context == context);
        }
    }
}
