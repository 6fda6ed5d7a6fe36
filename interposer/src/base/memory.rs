//! Reads memory of this process that may not be mapped. Linux does the reading, so a bad address gives an error and no
//! crash.

/// Fills `bytes` from `address`, and says whether all of them could be read. The address is in this process. Linux does
/// the copying, so that a bad address gives an error and not a `SIGSEGV`.
pub fn read(address: usize, bytes: &mut [u8]) -> bool {
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as _, iov_len: bytes.len() };
    // SAFETY: Linux writes only to `bytes`, and returns an error if `address` cannot be read.
    unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) == bytes.len() as isize }
}

/// Returns the pointer-sized word at `address`, or `None` if that memory cannot be read.
pub fn read_word(address: usize) -> Option<usize> {
    let mut bytes = [0; size_of::<usize>()];
    read(address, &mut bytes).then(|| usize::from_ne_bytes(bytes))
}
