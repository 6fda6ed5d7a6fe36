//! Reads memory of this process that may not be mapped. The kernel does the reading, so it cannot fault.

/// Fills `bytes` from `address`, and says whether all of them could be read.
pub fn read(address: usize, bytes: &mut [u8]) -> bool {
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as _, iov_len: bytes.len() };
    // SAFETY: the kernel writes to `bytes` alone, and checks the other address.
    unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) == bytes.len() as isize }
}

pub fn read_word(address: usize) -> Option<usize> {
    let mut bytes = [0; size_of::<usize>()];
    read(address, &mut bytes).then(|| usize::from_ne_bytes(bytes))
}
