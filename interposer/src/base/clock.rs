//! Reads the clocks that give the timestamps in a rank's journal (its record of NCCL calls).

/// Returns the nanoseconds since the Unix epoch, as `journal::now` does, in a third of the instructions. No system call
/// is made if the kernel has a vDSO clock.
#[inline(always)]
pub fn now() -> u64 {
    read(libc::CLOCK_REALTIME)
}

/// Returns the nanoseconds since the machine booted. Unlike the time of day, this clock cannot be set.
pub fn uptime() -> u64 {
    read(libc::CLOCK_BOOTTIME)
}

/// Returns the time of `clock` in nanoseconds.
#[inline(always)]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: this module passes only CLOCK_REALTIME and CLOCK_BOOTTIME, which always exist, so the call fills `time`.
    let time = unsafe {
        libc::clock_gettime(clock, time.as_mut_ptr());
        time.assume_init()
    };
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}
