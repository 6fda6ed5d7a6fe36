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
    // The old selectors' profiler ranges and counter sessions may have just ended. So the global switches that tell our
    // hooks whether to do more than forward each call are recomputed.
    policy::refresh_switches(process);
    // The new selectors may be the first to need the background thread.
    background::start(process);
}
