//! Times chosen calls with CUDA events around their kernels. The job's threads only record events;
//! the background thread reads them once the GPU has got that far. Nothing here ever waits for the GPU.

mod batch;
mod file;
mod reader;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rangeshim_protocol::journal;
use rangeshim_protocol::times::MOST_PENDING;

use self::batch::{Calls, Launched};
use self::file::TimesFile;
use self::reader::EventReader;
use crate::base::switches::{self, Reason};
use crate::base::thread::{Thread, ThreadId};
use crate::cuda::driver::{Context, Driver, Timer};
use crate::state::backend::{Backend, KernelLaunch, Needs, Release, SeenCall};
use crate::state::rank::Rank;
use crate::sync::capture;

pub fn needs() -> Needs {
    Needs { calls: true, every_call: true, ticks: true, ..Needs::default() }
}

/// The locks are taken in this order.
#[derive(Default)]
pub struct Timing {
    /// Held across writes, which may be slow.
    file: Mutex<TimesFile>,
    /// Held across questions to the driver, which never wait.
    reader: Mutex<EventReader>,
    batches: Mutex<Batches>,
}

#[derive(Default)]
struct Batches {
    /// For each thread, the batch that it is putting together or launching.
    open: Vec<OpenBatch>,
    /// Batches that have been launched, and wait to be read.
    pending: VecDeque<(Calls, Launched)>,
    spare: Vec<(Context, Timer)>,
}

#[derive(Clone, Copy)]
struct OpenBatch {
    thread: ThreadId,
    calls: Calls,
    /// Whether it is chosen and between `before_batch` and `after_batch`.
    is_launching: bool,
    launched: Option<Launched>,
}

impl Batches {
    fn of(&mut self, thread: &Thread) -> Option<&mut OpenBatch> {
        self.open.iter_mut().find(|batch| batch.thread == thread.id())
    }

    fn take_spare(&mut self, context: Context) -> Option<Timer> {
        let at = self.spare.iter().rposition(|(of, _)| *of == context)?;
        Some(self.spare.swap_remove(at).1)
    }
}

impl Timing {
    /// Reads the batches that the GPU has finished: those of one context that may be about to end, or else all.
    fn read(&self, rank: &Rank, only: Option<Context>) {
        let mut reader = self.reader.lock();
        let events_may_vanish = only.is_none() && rank.process.contexts_ending.load(SeqCst) != 0;
        if events_may_vanish || capture::any() || self.batches.lock().pending.is_empty() {
            return;
        }
        let Some(driver) = Driver::get() else { return };
        let (waiting, mut left) = (std::mem::take(&mut self.batches.lock().pending), VecDeque::new());
        // A capture that begins meanwhile would be broken by a question from any thread in the usual mode.
        driver.beside_captures(|| {
            for (calls, launched) in waiting {
                let is_wanted = only.is_none_or(|context| context == launched.context);
                if !(is_wanted && reader.try_read(rank, driver, &calls, &launched)) {
                    left.push_back((calls, launched));
                }
            }
        });
        let mut batches = self.batches.lock();
        left.append(&mut batches.pending);
        batches.pending = left;
        batches.spare.append(&mut reader.spare);
    }

    fn read_and_save(&self, rank: &Rank) {
        self.read(rank, None);
        let mut file = self.file.lock();
        let mut reader = self.reader.lock();
        let (lines, began) = (std::mem::take(&mut reader.lines), reader.began.unwrap_or(0));
        drop(reader);
        file.append(rank, &lines, began);
    }

    /// Gives up the events of the contexts that are `gone`, and counts the batches that had them as untimed.
    fn forget(&self, rank: &Rank, gone: impl Fn(Context) -> bool) {
        let mut batches = self.batches.lock();
        let before = batches.pending.len();
        batches.pending.retain(|(_, launched)| !gone(launched.context));
        for _ in batches.pending.len()..before {
            rank.journal().count_untimed();
        }
        batches.spare.retain(|(of, _)| !gone(*of));
    }
}

impl Backend for Timing {
    fn call(&self, thread: &Thread, &SeenCall { comm, plan, call, sequence, is_countable, .. }: &SeenCall) {
        if !is_countable {
            return;
        }
        let (rank, mut is_chosen) = (comm.rank, false);
        for cursor in plan.cursors.iter().filter(|cursor| cursor.selector.matches(&call)) {
            rank.journal().count_match(cursor.index);
            if cursor.count_and_pick() && rank.is_chosen() {
                rank.journal().count_timed(cursor.index);
                is_chosen = true;
            }
        }
        let (calls, mut batches) = (Calls::one(call, comm.id, sequence, is_chosen), self.batches.lock());
        match batches.of(thread) {
            Some(batch) => batch.calls = batch.calls.and(calls),
            None => batches.open.push(OpenBatch { thread: thread.id(), calls, is_launching: false, launched: None }),
        }
    }

    fn before_batch(&self, _: &Rank, thread: &Thread, _: u64) {
        if let Some(batch) = self.batches.lock().of(thread).filter(|batch| batch.calls.is_chosen) {
            batch.is_launching = true;
            switches::watch_launches(Reason::Measuring);
        }
    }

    fn after_batch(&self, rank: &Rank, thread: &Thread) {
        let mut batches = self.batches.lock();
        let Some(at) = batches.open.iter().position(|batch| batch.thread == thread.id()) else { return };
        let OpenBatch { calls, launched, is_launching, .. } = batches.open.swap_remove(at);
        if is_launching {
            switches::unwatch_launches(Reason::Measuring);
            match launched {
                Some(launched) => batches.pending.push_back((calls, launched)),
                None => rank.journal().count_untimed(),
            }
        }
    }

    /// The start is recorded before a batch's first kernel, and the end again after each.
    fn before_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<Timer> {
        let (&KernelLaunch { driver, context, stream, .. }, work) = (launch, launch.work?);
        let mut batches = self.batches.lock();
        let batch = *batches.of(thread).filter(|batch| batch.is_launching)?;
        if let Some(launched) = batch.launched {
            return (launched.context == context).then_some(launched.end);
        }
        let has_room = batches.pending.len() < MOST_PENDING;
        drop(batches);
        let is_ours = || driver.within(context, || driver.current_device()) == Some(rank.device);
        if !has_room || (rank.process.has_several_ranks() && !is_ours()) {
            return None;
        }
        let take = || {
            let spare = self.batches.lock().take_spare(context);
            spare.or_else(|| driver.within(context, || driver.new_timer()))
        };
        let (start, end, enqueued) = (take()?, take()?, journal::now());
        // An event that could not be recorded would still hold the time of its last use.
        if !driver.record(start, stream) {
            return None;
        }
        self.batches.lock().of(thread)?.launched = Some(Launched { work, enqueued, context, start, end });
        Some(end)
    }

    fn tick(&self, rank: &Rank) {
        self.read_and_save(rank);
    }

    fn release(&self, rank: &Rank, why: Release) {
        match why {
            Release::PolicyReplaced | Release::ContextWillEnd(_) => {}
            Release::LastCommunicatorEnded => self.read_and_save(rank),
            Release::ContextMayEnd(context) => self.read(rank, Some(context)),
            Release::ContextEnded(context) => {
                self.reader.lock().forget_context(context);
                self.forget(rank, |of| of == context);
            }
            Release::Exit => {
                self.read_and_save(rank);
                self.forget(rank, |_| true);
            }
        }
    }
}
