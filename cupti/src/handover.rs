//! Leaves CUPTI's activity records to the profiler that registers after us.
//!
//! CUPTI can hold buffers of ours after a trace's last flush, and goes on filling them for whoever registers next. A profiler
//! throws such a buffer away, as PyTorch's does, or frees it. So its records are first copied into buffers of its own.

use std::ffi::c_void;
use std::ops::Range;

use parking_lot::Mutex;

use crate::buffers::{BUFFERS, Give, NextRecord, Take};

/// The job's own profiler.
#[derive(Clone, Copy)]
pub struct Successor {
    /// The address of the function with which it registers, which tells two CUPTIs apart.
    pub register: usize,
    pub give: Give,
    pub take: Take,
}

static SUCCESSOR: Mutex<Option<(Successor, NextRecord)>> = Mutex::new(None);

impl Successor {
    pub(crate) fn has_come() -> bool {
        SUCCESSOR.lock().is_some()
    }

    /// The callback to register in place of its `take`. `next` walks the buffers of the CUPTI that we have traced with.
    pub(crate) fn follow(self, next: NextRecord) -> Take {
        let mut current = SUCCESSOR.lock();
        if current.is_some_and(|(earlier, _)| earlier.register != self.register) {
            return self.take;
        }
        *current = Some((self, next));
        relay
    }
}

/// # Safety
/// `buffer` must be null, or one of `size` bytes, of which CUPTI has filled `used`.
unsafe extern "C" fn relay(context: *mut c_void, stream: u32, buffer: *mut u8, size: usize, used: usize) {
    let Some((successor, next)) = *SUCCESSOR.lock() else { return };
    if !BUFFERS.lock().has_made(buffer as usize) {
        // SAFETY: these are the arguments that CUPTI meant for this callback.
        return unsafe { (successor.take)(context, stream, buffer, size, used) };
    }
    let (mut bounds, mut record) = (Vec::new(), std::ptr::null());
    // SAFETY: CUPTI's own function walks the buffer, and gives each record in turn.
    while unsafe { next(buffer, used, &mut record) } == 0 {
        bounds.push(record as usize - buffer as usize);
    }
    bounds.push(used);
    let mut left = &bounds[..];
    while left.len() > 1 {
        let (mut theirs, mut room, mut most_records) = (std::ptr::null_mut(), 0, 0);
        // SAFETY: the profiler has registered this callback, and all three can be written.
        unsafe { (successor.give)(&mut theirs, &mut room, &mut most_records) };
        if theirs.is_null() {
            break;
        }
        let part = split_off(&mut left, room);
        // SAFETY: `part` lies in our buffer, and theirs has room for it. A record has no pointer into its own buffer.
        unsafe {
            theirs.copy_from_nonoverlapping(buffer.add(part.start), part.len());
            (successor.take)(context, stream, theirs, room, part.len());
        }
    }
    BUFFERS.lock().take_back(buffer as usize, size);
}

/// Takes the first records that fit in `room` bytes. `bounds` has where each starts, and where the last ends.
/// A record that does not fit by itself is dropped.
fn split_off(bounds: &mut &[usize], room: usize) -> Range<usize> {
    let fitting = bounds.partition_point(|bound| bound - bounds[0] <= room) - 1;
    let part = bounds[0]..bounds[fitting];
    *bounds = &bounds[fitting.max(1)..];
    part
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_split_between_buffers_whole_and_in_order() {
        let parts = |room| {
            let mut bounds = &[0, 40, 80, 200, 240][..];
            Vec::from_iter(std::iter::from_fn(|| (bounds.len() > 1).then(|| split_off(&mut bounds, room))))
        };
        assert_eq!(parts(160), [0..80, 80..240]);
        assert_eq!(parts(159), [0..80, 80..200, 200..240]);
        assert_eq!(parts(80), [0..80, 80..80, 200..240]);
    }
}
