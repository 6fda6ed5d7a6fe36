//! The clocks that journals are kept by.

/// The same as `journal::now`, in a third of the instructions. It makes no system call where the kernel has a vDSO clock.
#[inline(always)]
pub fn now() -> u64 {
    read(libc::CLOCK_REALTIME)
}

/// Nanoseconds since the machine booted. Nobody sets this clock.
pub fn uptime() -> u64 {
    read(libc::CLOCK_BOOTTIME)
}

#[inline(always)]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: both clocks above always exist, so the call fills `time`.
    let time = unsafe {
        libc::clock_gettime(clock, time.as_mut_ptr());
        time.assume_init()
    };
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}
