//! Tells the sampler of `rangeshim explain` which threads and streams launch a rank's kernels. The sampler asks to hear
//! of one launch for each sample, and of the first that is not NCCL's, so all other launches keep their fast path.

use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::cuda::driver::{DeviceStream, Driver, Stream};
use crate::sites;
use crate::state::process::Process;
use crate::sync::capture;

/// Notes this thread and `stream`, on which it is about to launch, if the sampler has asked for that.
#[inline]
pub fn answer(thread: &Thread, stream: Stream) {
    let is_first_own = !thread.in_nccl.is_set() && switches::take_first_own_launch();
    if (switches::take_probe() || is_first_own) && !capture::any() {
        guard::contain(|| note_launch(thread, stream));
    }
}

#[cold]
fn note_launch(thread: &Thread, stream: Stream) -> Option<()> {
    let process = Process::existing()?;
    let driver = Driver::get()?;
    let place = DeviceStream { stream, device: driver.current_device()? };
    // A thread that has made communicators for some of the ranks on its GPU launches for those alone.
    let on_this_gpu = || process.ranks().filter(|rank| rank.device == place.device);
    let is_its_own = |slot: usize| thread.made_comms_for.get() & 1 << slot != 0;
    let has_its_own = on_this_gpu().any(|rank| is_its_own(rank.slot));
    for rank in on_this_gpu().filter(|rank| !has_its_own || is_its_own(rank.slot)) {
        let launchers = &rank.launchers;
        // NCCL's kernels are timed, so the streams that have nothing else need not be asked whether they are busy.
        if !thread.in_nccl.is_set() && !launchers.streams.has(place) {
            launchers.streams.add(place, if stream.is_default() { None } else { driver.context_of(stream) });
        }
        if let Some(python_thread) = sites::python_thread() {
            launchers.count_launch_by(python_thread);
        } else if sites::is_all_native() {
            let stack = process.stacks.current();
            *launchers.native_stack.lock() = stack;
        }
    }
    Some(())
}
