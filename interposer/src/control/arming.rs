//! `rangeshim_arm` and `rangeshim_disarm`, by which the job itself changes what is selected.

use rangeshim_protocol::Selection;

use crate::base::thread::Thread;
use crate::control::{background, policy};
use crate::ranges;
use crate::state::backend::Release;
use crate::state::process::Process;

/// Puts the selectors in `select` into force. Then, on the calling thread, closes the profiler ranges and releases the
/// GPU counters that the previous selectors have left open.
pub fn arm(process: &'static Process, select: Selection) {
    // The selectors cannot be replaced while `explain` is running.
    if !policy::replace_selection(process, select) {
        return;
    }
    Thread::with(|thread| {
        for rank in process.ranks() {
            ranges::close_if_due(rank, thread, ranges::wait_limit(rank));
            rank.release_backends(thread, Release::PolicyReplaced);
        }
    });
    // With the old selectors' profiler ranges and counters gone, our hooks may have less to do, so the switches that
    // tell them are set again.
    policy::refresh_switches(process);
    // The new selectors may be the first to need the background thread.
    background::start(process);
}
