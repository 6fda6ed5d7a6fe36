//! The part of timing that is kept off the job's NCCL calls: reading finished CUDA events, saving their times, and
//! making spare events.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use rangeshim_protocol::note::NoteKind;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, Header};

use super::file::NewFile;
use super::lines::UnwrittenLines;
use super::{READ_EVERY, Timing};
use crate::cuda::driver::{Context, Driver};
use crate::files::origin;
use crate::state::rank::Rank;
use crate::sync::capture;

/// The background thread makes this many CUDA events whenever a rank has run out of them.
const EVENTS_AT_ONCE: usize = 4 * READ_EVERY;

impl Timing {
    /// Reads the CUDA events of the timed launches that the GPU has finished. With `ending_context`, it reads just
    /// those in that CUDA context, which may be about to end. A stream runs in order, so the launches behind an
    /// unfinished one are not queried.
    pub(super) fn read(&self, rank: &Rank, ending_context: Option<Context>) {
        let mut reader = self.reader.lock();
        // While the job is destroying a CUDA context, that context's events may vanish at any moment. Events may then
        // be read only by the destroying thread, which passes `ending_context` before it calls the driver.
        let events_may_vanish = ending_context.is_none() && rank.process.contexts_ending.load(SeqCst) != 0;
        if events_may_vanish || capture::any() || self.queue.lock().pending.is_empty() {
            return;
        }
        let Some(driver) = Driver::get() else { return };
        // The launches that wait to be read are moved out of the queue, so that its lock is free for the job's threads
        // while their CUDA events are queried. Unfinished ones are put back afterwards, ahead of any new ones.
        let waiting = std::mem::take(&mut self.queue.lock().pending);
        let mut unread = Vec::new();
        // In the default capture mode, a query from this thread would break a stream capture that another thread begins
        // meanwhile.
        driver.beside_captures(|| {
            for batches in waiting.chunk_by(|one, next| one.launched.context == next.launched.context) {
                let context = batches[0].launched.context;
                let mut busy_streams = Vec::new();
                if ending_context.is_some_and(|ending| ending != context) {
                    unread.extend_from_slice(batches);
                    continue;
                }
                driver.within(context, || {
                    for batch in batches {
                        if busy_streams.contains(&batch.launched.stream) {
                            unread.push(batch.clone());
                        } else if !reader.try_read(rank, driver, batch) {
                            busy_streams.push(batch.launched.stream);
                            unread.push(batch.clone());
                        }
                    }
                });
            }
        });
        let mut queue = self.queue.lock();
        unread.append(&mut queue.pending);
        queue.pending = unread;
        // The CUDA events that have been read can now time other launches.
        queue.spare.append(&mut reader.spare);
    }

    /// Reads the times of the launches that the GPU has finished, and appends each to the file for the user's request
    /// under which it was timed.
    pub(super) fn read_and_save(&self, rank: &Rank) {
        self.read(rank, None);
        let mut files = self.files.lock();
        let unwritten = self.reader.lock().take_unwritten();
        for lines in unwritten {
            if let Err(error) = files.append(lines.request.ordinal, &lines.bytes, || new_file(rank, &lines)) {
                stop_timing(rank, lines.request, &error);
            }
        }
    }

    /// Creates CUDA events for a context that has run out of them, unless enough used ones have been read and freed
    /// since.
    pub(super) fn make_events(&self, rank: &Rank) {
        // A thread of the job that destroys a CUDA context first raises `contexts_ending`, and then waits for this
        // lock. So once that count is seen to be 0, no context can end while the lock is held.
        let _reader = self.reader.lock();
        // No CUDA event is created while the job is in a call that may destroy a context, or is capturing a stream.
        if rank.process.contexts_ending.load(SeqCst) != 0 || capture::any() {
            return;
        }
        let Some(driver) = Driver::get() else { return };
        let mut queue = self.queue.lock();
        let Some(context) = queue.short_of_events.take() else { return };
        let missing = EVENTS_AT_ONCE.saturating_sub(queue.spare.iter().filter(|(of, _)| *of == context).count());
        drop(queue);
        let make = || (0..missing).map_while(|_| driver.new_timing_event()).map(|timer| (context, timer)).collect();
        let mut made: Vec<_> = driver.beside_captures(|| driver.within(context, make));
        self.queue.lock().spare.append(&mut made);
    }
}

/// Stops timing calls for the user's `request`, because writing its file of times has failed with `error`.
fn stop_timing(rank: &Rank, request: Request, error: &io::Error) {
    rank.stop_timing(request);
    let plan = rank.plan();
    // The file that could not be written may belong to an earlier request of the user's to time calls. The present
    // request is then unaffected, and the user is not warned.
    if plan.request == request {
        rank.note(NoteKind::TimingStopped, format!("timing has stopped, and the job runs on: {error}"));
    }
}

/// Returns the path and the header for a new file in which `rank` saves the measured times in `lines`.
fn new_file(rank: &Rank, lines: &UnwrittenLines) -> io::Result<NewFile> {
    let directory = rank.process.settings.directory.as_ref().ok_or(io::Error::other("RANGESHIM_DIR is not set"))?;
    let origin = origin::now();
    // The files of two requests can be made within one tick of the clock, so the time alone does not set them apart.
    let ending = format!("{}.{}", lines.request.ordinal, times::EXTENSION);
    let path = directory.join(times::FOLDER).join(origin::file_name(&origin, rank.slot, &ending));
    let header = Header {
        format: times::FORMAT,
        host: origin.host,
        pid: origin.pid,
        rank: rank.identity().rank,
        journal: Some(rank.journal().started()),
        request: Some(lines.request),
        began: lines.began,
    };
    Ok(NewFile { path, header })
}
