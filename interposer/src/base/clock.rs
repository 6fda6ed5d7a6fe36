//! The time of day, for the path of a call that is not selected.

/// The same as `journal::now`, in a third of the instructions. It makes no system call where the kernel has a vDSO clock.
#[inline(always)]
pub fn now() -> u64 {
    let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: this clock always exists, so the call fills `time`.
    let time = unsafe {
        libc::clock_gettime(libc::CLOCK_REALTIME, time.as_mut_ptr());
        time.assume_init()
    };
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}
