//! Turns the events of finished batches into lines for a rank's file of times.

use std::collections::HashMap;

use rangeshim_protocol::Call;
use rangeshim_protocol::times::{self, Extra, LaunchKind, Sample, WindowLaunch};

use super::batch::{Calls, Launched, Pending};
use super::overhead::Overhead;
use crate::cuda::driver::{Context, Driver, Timer};
use crate::state::backend::NcclWork;
use crate::state::rank::Rank;

/// Kinds that are remembered. A later one is described again each time.
const MOST_KINDS: usize = 4096;

#[derive(Default)]
pub struct EventReader {
    /// Lines that have yet to be written.
    pub lines: Vec<u8>,
    /// When the first sample was enqueued.
    pub began: Option<u64>,
    /// Events that are free again.
    pub spare: Vec<(Context, Timer)>,
    /// The number of the latest call that the GPU has been seen to finish for a trace.
    pub latest_call: u64,
    kinds: HashMap<LaunchKind, u32>,
    described: u32,
    overhead: Overhead,
    /// The latest sample's start. CUDA gives only the time between two events, and too coarsely over a long one.
    latest: Option<(Context, Timer, i64)>,
}

impl EventReader {
    /// Takes the time of a batch if the GPU is done with it, and says whether it is. Its context must be current.
    pub fn try_read(&mut self, rank: &Rank, driver: &Driver, batch: &Pending) -> bool {
        if !batch.launched.keeps_time {
            return self.try_read_mark(driver, batch);
        }
        let Launched { context, before_start, start, end, enqueued, host_launch, .. } = batch.launched;
        let elapsed = driver.elapsed(start, end);
        if elapsed.is_none() && !(driver.has_passed(start) && driver.has_passed(end)) {
            return false;
        }
        let began = *self.began.get_or_insert(enqueued);
        let previous = self.latest.filter(|(of, ..)| *of == context);
        let chained = previous.and_then(|(_, timer, at)| Some(at + driver.elapsed(timer, start)?));
        if chained.is_none() {
            self.overhead.forget_clock();
        }
        let at = chained.unwrap_or(enqueued.saturating_sub(began) as i64);
        if let Some((of, timer, _)) = self.latest.replace((context, start, at)) {
            self.spare.push((of, timer));
        }
        self.spare.push((context, end));
        if let Some(before_start) = before_start {
            if let Some(elapsed) = driver.elapsed(before_start, start).and_then(|time| time.try_into().ok()) {
                self.overhead.note_empty_pair(elapsed);
            }
            self.spare.push((context, before_start));
        }
        // The GPU may have finished since the first question.
        match elapsed.or_else(|| driver.elapsed(start, end)).and_then(|time| time.try_into().ok()) {
            Some(time) => {
                let overhead = self.overhead.of(time, enqueued, at, host_launch);
                let sample = Sample { start: at + overhead as i64, time: time - overhead, ..self.describe(batch) };
                times::append(&sample, &mut self.lines);
            }
            None => rank.journal().count_untimed(),
        }
        true
    }

    fn try_read_mark(&mut self, driver: &Driver, batch: &Pending) -> bool {
        let Launched { end: mark, enqueued, .. } = batch.launched;
        if !driver.has_passed(mark) {
            return false;
        }
        driver.destroy_timer(mark);
        let start = enqueued.saturating_sub(*self.began.get_or_insert(enqueued)) as i64;
        let mut sample = Sample { start, ..self.describe(batch) };
        sample.extra.get_or_insert_default().lacks_time = true;
        times::append(&sample, &mut self.lines);
        true
    }

    /// All of a batch's sample but its times.
    fn describe(&mut self, Pending { calls, traced, launched }: &Pending) -> Sample {
        let mut sample = self.sample_of(calls, Some(launched.work));
        if let Some(traced) = traced {
            let (Launched { thread, enqueued, returned, .. }, extra) =
                (*launched, sample.extra.get_or_insert_default());
            self.latest_call = self.latest_call.max(traced.number);
            extra.launch = Some(WindowLaunch { number: traced.number, thread, from: enqueued, to: returned });
            extra.first_size = calls.call.size.filter(|_| calls.count > 1);
            extra.parts = traced.parts.iter().map(|(_, calls)| self.sample_of(calls, None)).collect();
        }
        sample
    }

    fn sample_of(&mut self, calls: &Calls, work: Option<NcclWork>) -> Sample {
        let transfers: Vec<_> = calls.transfers.into_iter().flatten().collect();
        let extra = (!transfers.is_empty()).then(|| Box::new(Extra { transfers, ..Extra::default() }));
        let kind = self.number_of(kind_of(calls, work));
        Sample { kind, sequence: calls.sequence, size: calls.size, extra, ..Sample::default() }
    }

    /// The number by which samples refer to `kind`. A new kind gets a line.
    fn number_of(&mut self, kind: LaunchKind) -> u32 {
        if let Some(number) = self.kinds.get(&kind) {
            return *number;
        }
        times::append(&kind, &mut self.lines);
        if self.kinds.len() < MOST_KINDS {
            self.kinds.insert(kind, self.described);
        }
        self.described += 1;
        self.described - 1
    }

    /// `context` has ended, and its events with it.
    pub fn forget_context(&mut self, context: Context) {
        self.latest.take_if(|(of, ..)| *of == context);
    }
}

/// A part of a graph has no `work` of its own.
fn kind_of(calls: &Calls, work: Option<NcclWork>) -> LaunchKind {
    let (kernel, graph_kernels) = match work {
        Some(NcclWork::Kernel(name)) => (name.mangled.clone(), None),
        Some(NcclWork::Graph { kernels }) => (String::new(), Some(kernels)),
        None => (String::new(), None),
    };
    LaunchKind {
        call: Call { size: None, ..calls.call },
        comm_id: calls.comm_id,
        calls: calls.count,
        mixed: calls.is_mixed,
        uneven: calls.is_uneven,
        graph: graph_kernels.is_some(),
        graph_kernels: graph_kernels.unwrap_or(0),
        kernel,
        site: calls.site.cloned(),
        choice: calls.choice.cloned(),
    }
}
