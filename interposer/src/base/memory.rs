//! Reads memory of this process that may not be mapped. Linux does the reading, so a bad address gives an error and no
//! crash.

/// The size of a pointer, in bytes.
pub const WORD: usize = size_of::<usize>();
/// Linux takes at most this many pieces of memory in one system call.
const MOST_PIECES: usize = libc::UIO_MAXIOV as usize;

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
    let mut bytes = [0; WORD];
    read(address, &mut bytes).then(|| usize::from_ne_bytes(bytes))
}

/// Returns the `count` pointer-sized words that begin at `address`.
pub fn read_words(address: usize, count: usize) -> Option<Vec<usize>> {
    let mut words = vec![[0; WORD]; count];
    read(address, words.as_flattened_mut()).then(|| words.into_iter().map(usize::from_ne_bytes).collect())
}

/// Returns the word at `offset` from each of `addresses`, or `None` if any cannot be read.
pub fn read_word_of_each(addresses: &[usize], offset: usize) -> Option<Vec<usize>> {
    let addresses = Vec::from_iter(addresses.iter().map(|address| address.wrapping_add(offset)));
    let mut words = vec![[0; WORD]; addresses.len()];
    read_each(&addresses, &mut words).then(|| words.into_iter().map(usize::from_ne_bytes).collect())
}

/// Fills each element of `targets` from the corresponding one of `addresses`, with few system calls. Says whether all
/// could be read.
pub fn read_each<const LENGTH: usize>(addresses: &[usize], targets: &mut [[u8; LENGTH]]) -> bool {
    let pieces = Vec::from_iter(addresses.iter().map(|address| Piece { address: *address, length: LENGTH }));
    gather(&pieces, targets.as_flattened_mut())
}

#[derive(Clone, Copy)]
struct Piece {
    address: usize,
    length: usize,
}

/// Fills `bytes` with the content of `pieces`, one after another, and says whether all could be read. It makes one
/// system call for every [`MOST_PIECES`] pieces.
fn gather(pieces: &[Piece], mut bytes: &mut [u8]) -> bool {
    for pieces in pieces.chunks(MOST_PIECES) {
        let Some(part) = bytes.split_off_mut(..pieces.iter().map(|piece| piece.length).sum()) else { return false };
        let local = libc::iovec { iov_base: part.as_mut_ptr().cast(), iov_len: part.len() };
        let remote =
            Vec::from_iter(pieces.iter().map(|it| libc::iovec { iov_base: it.address as _, iov_len: it.length }));
        // SAFETY: Linux writes only to `part`, and stops at the first address that cannot be read.
        let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, remote.as_ptr(), remote.len() as _, 0) };
        if read != part.len() as isize {
            return false;
        }
    }
    bytes.is_empty()
}

/// The pieces of memory that a conclusion was drawn from, with their content. While the content stays the same the
/// conclusion holds, and checking that is much cheaper than following the pointers again.
#[derive(Clone, Default)]
pub struct Trail {
    pieces: Vec<Piece>,
    content: Vec<u8>,
}

impl Trail {
    /// Fills `bytes` from `address`, and adds them to the trail.
    pub fn read(&mut self, address: usize, bytes: &mut [u8]) -> Option<()> {
        if !read(address, bytes) {
            return None;
        }
        match self.pieces.last_mut() {
            Some(last) if last.address + last.length == address => last.length += bytes.len(),
            _ => self.pieces.push(Piece { address, length: bytes.len() }),
        }
        self.content.extend_from_slice(bytes);
        Some(())
    }

    /// Returns the pointer-sized word at `address`, and adds it to the trail.
    pub fn read_word(&mut self, address: usize) -> Option<usize> {
        let mut bytes = [0; WORD];
        self.read(address, &mut bytes)?;
        Some(usize::from_ne_bytes(bytes))
    }

    pub fn extend(&mut self, other: &Trail) {
        self.pieces.extend_from_slice(&other.pieces);
        self.content.extend_from_slice(&other.content);
    }

    /// Whether all of the trail's memory still has the content that was read from it.
    pub fn is_unchanged(&self) -> bool {
        let mut now = vec![0; self.content.len()];
        gather(&self.pieces, &mut now) && now == self.content
    }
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

    /// Returns the pointer-sized word at `address`, as [`read_word`] does.
    pub fn read_word(&mut self, address: usize) -> Option<usize> {
        let mut bytes = [0; WORD];
        self.read(address, &mut bytes).then(|| usize::from_ne_bytes(bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn a_trail_of_more_pieces_than_one_system_call_takes_notices_a_change_only_in_what_it_read() {
        let words = Vec::from_iter((0..4 * MOST_PIECES).map(AtomicUsize::new));
        let mut trail = Trail::default();
        for (at, word) in words.iter().enumerate().step_by(2) {
            assert_eq!(trail.read_word(word.as_ptr() as usize), Some(at));
        }
        assert_eq!(trail.read_word(usize::MAX - 3), None);
        words[1].store(0, SeqCst);
        assert!(trail.is_unchanged());
        words[words.len() - 2].store(0, SeqCst);
        assert!(!trail.is_unchanged());
    }
}
