//! Hands CUPTI over to the job's own profiler, in the rare case that we could not detach CUPTI before that profiler
//! starts.
//!
//! CUPTI then still holds activity buffers of ours, and goes on filling them for whoever registers buffer callbacks
//! next. A profiler that is given a buffer it did not allocate either ignores it, as PyTorch's does, or frees it. So we
//! copy the records from our buffers into the profiler's own, and give it those.

use std::ffi::c_void;
use std::ops::Range;

use parking_lot::Mutex;

use crate::activity_api::ActivityApi;
use crate::buffers::{BUFFERS, Give, Take};

/// The job's own profiler, such as PyTorch's, which is registering its buffer callbacks with CUPTI after our tracer.
#[derive(Clone, Copy)]
pub struct Successor {
    /// The address of the `cuptiActivityRegisterCallbacks` that the profiler calls. It tells which copy of CUPTI the
    /// profiler uses, if the process has several.
    pub register: usize,
    pub give: Give,
    pub take: Take,
}

/// A CUPTI that our tracer has left attached, and that may still hold buffers of ours.
#[derive(Clone, Copy)]
struct Handover {
    api: ActivityApi,
    /// The job's own profiler, once it has registered its buffer callbacks with the CUPTI that we left attached.
    successor: Option<Successor>,
}

/// Set once our tracing has ended without detaching CUPTI, which must then be handed over to the job's own profiler.
static HANDOVER: Mutex<Option<Handover>> = Mutex::new(None);

/// Records that our tracing has ended without detaching CUPTI. The next profiler that registers buffer callbacks with
/// CUPTI will be given the records that CUPTI still writes into our buffers.
pub(crate) fn expect_successor(api: ActivityApi) {
    *HANDOVER.lock() = Some(Handover { api, successor: None });
}

impl Successor {
    /// Returns the callback that CUPTI is to call with completed buffers for `self`, the job's own profiler. Normally
    /// that is the callback that the profiler asked for, `self.take`. But if our tracer left CUPTI attached, CUPTI
    /// still holds buffers of ours, which the profiler would ignore or free. The result is then our function `relay`,
    /// which gives the profiler copies of the records in those buffers.
    ///
    /// # Safety
    /// `give` and `take` must be valid arguments for `cuptiActivityRegisterCallbacks`.
    pub unsafe fn callback_to_register(self) -> Take {
        // `HANDOVER` is `Some` only if our tracing has ended without detaching CUPTI. CUPTI then goes on filling our
        // activity buffers, and `HANDOVER` remembers which of the job's own profilers is to get those records.
        let mut handover = HANDOVER.lock();
        let Some(Handover { successor, .. }) = &mut *handover else { return self.take };
        // A process can have several copies of CUPTI, told apart by `register`, the address of their
        // `cuptiActivityRegisterCallbacks`. We can relay activity records to only one of the job's profilers, so a
        // later profiler that uses another copy keeps its own callback.
        let is_with_another_cupti = successor.is_some_and(|earlier| earlier.register != self.register);
        if is_with_another_cupti {
            return self.take;
        }
        *successor = Some(self);
        relay
    }

    /// Gives `self`, the job's own profiler, copies of the activity records in our `buffer`. As CUPTI would, this gets
    /// empty buffers from the profiler's `give` callback, fills them, and passes them to its `take` callback. If `give`
    /// has no more buffers, the remaining records are lost.
    ///
    /// `bounds` has the offset at which each record starts, and then the offset at which the last ends.
    ///
    /// # Safety
    /// `bounds` must ascend and lie within `buffer`, and the profiler's callbacks must be valid.
    unsafe fn deliver_copies(self, context: *mut c_void, stream: u32, buffer: *mut u8, mut bounds: &[usize]) {
        while bounds.len() > 1 {
            let mut their_buffer = std::ptr::null_mut();
            let mut room = 0;
            let mut most_records = 0;
            // SAFETY: `give` is the callback for empty buffers that the job's own profiler has registered with CUPTI,
            // and all three arguments can be written.
            unsafe { (self.give)(&mut their_buffer, &mut room, &mut most_records) };
            if their_buffer.is_null() {
                break;
            }
            // This takes as many whole activity records off the front of `bounds` as fit in the profiler's buffer of
            // `room` bytes.
            let byte_range = split_off(&mut bounds, room);
            // SAFETY: `byte_range` lies in our buffer, and the profiler's buffer has room for it. An activity record
            // stays valid when copied, since it has no pointer into its own buffer.
            unsafe {
                their_buffer.copy_from_nonoverlapping(buffer.add(byte_range.start), byte_range.len());
                (self.take)(context, stream, their_buffer, room, byte_range.len());
            }
        }
    }
}

/// CUPTI calls this with each completed buffer, in place of the callback of the job's own profiler. That profiler's own
/// buffers are passed straight on to it. If the buffer is one of ours, the profiler gets only copies of its records.
///
/// # Safety
/// `buffer` must be null, or a buffer of `size` bytes of which CUPTI has filled `used`.
unsafe extern "C" fn relay(context: *mut c_void, stream: u32, buffer: *mut u8, size: usize, used: usize) {
    // `successor` holds the buffer callbacks of the job's own profiler, such as PyTorch's. It is set before this
    // function is registered with CUPTI.
    let Some(Handover { api, successor: Some(successor) }) = *HANDOVER.lock() else { return };
    if !BUFFERS.lock().has_lent(buffer) {
        // SAFETY: the buffer belongs to the job's own profiler, and its callback gets CUPTI's arguments unchanged.
        return unsafe { (successor.take)(context, stream, buffer, size, used) };
    }
    // SAFETY: CUPTI has just returned the buffer, with `used` bytes filled.
    let records = unsafe { api.records_in(buffer, used) };
    // `bounds` gets the offset at which each record starts, and then the offset at which the last ends.
    let mut bounds: Vec<_> = records.map(|record| record as usize - buffer as usize).collect();
    bounds.push(used);
    // SAFETY: `bounds` has the offsets of the records in `buffer`, and the callbacks are those that the job's profiler
    // has registered.
    unsafe { successor.deliver_copies(context, stream, buffer, &bounds) };
    BUFFERS.lock().take_back(buffer);
}

/// Takes as many whole records as fit in `room` bytes off the front of `bounds`, and returns their range of bytes.
/// `bounds` has the offset at which each record starts, and then the offset at which the last ends.
///
/// ```text
/// bounds           room   returns   bounds afterwards
/// 0, 40, 80, 200   100    0..80     80, 200
/// 80, 200          100    80..80    200                 a record that does not fit by itself is dropped
/// ```
fn split_off(bounds: &mut &[usize], room: usize) -> Range<usize> {
    let fitting_records = bounds.partition_point(|bound| bound - bounds[0] <= room) - 1;
    let part = bounds[0]..bounds[fitting_records];
    *bounds = &bounds[fitting_records.max(1)..];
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
