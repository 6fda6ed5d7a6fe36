//! Leaves CUPTI to the job's own profiler in the rare case that it could not be detached first.
//!
//! CUPTI then still holds buffers of ours, and goes on filling them for whoever registers next. A profiler throws such a
//! buffer away, as PyTorch's does, or frees it. So its records are first copied into buffers of the profiler's own.

use std::ffi::c_void;
use std::ops::Range;

use parking_lot::Mutex;

use crate::activity_api::ActivityApi;
use crate::buffers::{BUFFERS, Give, Take};

/// The job's own profiler.
#[derive(Clone, Copy)]
pub struct Successor {
    /// The address of the function with which it registers, which tells two CUPTIs apart.
    pub register: usize,
    pub give: Give,
    pub take: Take,
}

/// The CUPTI that a tracer has abandoned, and the profiler that has registered with it since.
static HANDOVER: Mutex<Option<(ActivityApi, Option<Successor>)>> = Mutex::new(None);

pub(crate) fn expect_successor(api: ActivityApi) {
    *HANDOVER.lock() = Some((api, None));
}

impl Successor {
    /// The callback that the profiler must register as its `take`. It is its own, unless a tracer was abandoned.
    ///
    /// # Safety
    /// Its callbacks must be such as `cuptiActivityRegisterCallbacks` takes.
    pub unsafe fn callback_to_register(self) -> Take {
        match &mut *HANDOVER.lock() {
            Some((_, current)) if current.is_none_or(|earlier| earlier.register == self.register) => {
                *current = Some(self);
                relay
            }
            _ => self.take,
        }
    }
}

/// # Safety
/// `buffer` must be null, or one of `size` bytes, of which CUPTI has filled `used`.
unsafe extern "C" fn relay(context: *mut c_void, stream: u32, buffer: *mut u8, size: usize, used: usize) {
    let Some((api, Some(successor))) = *HANDOVER.lock() else { return };
    if !BUFFERS.lock().has_lent(buffer) {
        // SAFETY: these are the arguments that CUPTI meant for this callback.
        return unsafe { (successor.take)(context, stream, buffer, size, used) };
    }
    // SAFETY: CUPTI has just returned the buffer.
    let records = unsafe { api.records_in(buffer, used) };
    let mut bounds: Vec<_> = records.map(|record| record as usize - buffer as usize).collect();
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
    BUFFERS.lock().take_back(buffer);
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
