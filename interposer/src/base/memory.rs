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

/// Fills each element of `targets` from the corresponding one of `addresses`, with one system call. Says whether all
/// could be read.
pub fn read_each<const LENGTH: usize>(addresses: &[usize], targets: &mut [[u8; LENGTH]]) -> bool {
    let bytes = targets.as_flattened_mut();
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let remote =
        Vec::from_iter(addresses.iter().map(|address| libc::iovec { iov_base: *address as _, iov_len: LENGTH }));
    // SAFETY: Linux writes only to `targets`, and stops at the first address that cannot be read.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, remote.as_ptr(), remote.len() as _, 0) };
    read == bytes.len() as isize
}

/// No page of memory is smaller than this, so a block of this size and alignment is either all readable or not at all.
const BLOCK: usize = 4096;

/// Reads many small, neighbouring pieces of memory with few system calls, by keeping the blocks that it has read.
#[derive(Default)]
pub struct BlockReader(Vec<(usize, Vec<u8>)>);

impl BlockReader {
    /// Fills `bytes` from `address`, as [`read`] does.
    pub fn read(&mut self, address: usize, bytes: &mut [u8]) -> bool {
        let offset = address % BLOCK;
        if offset + bytes.len() > BLOCK {
            return read(address, bytes);
        }
        let start = address - offset;
        let at = self.0.iter().rposition(|(known, _)| *known == start).unwrap_or(self.0.len());
        if at == self.0.len() {
            let mut block = vec![0; BLOCK];
            if !read(start, &mut block) {
                return false;
            }
            self.0.push((start, block));
        }
        bytes.copy_from_slice(&self.0[at].1[offset..offset + bytes.len()]);
        true
    }
}
