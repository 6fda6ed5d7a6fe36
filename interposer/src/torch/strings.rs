//! Reads a `std::string` of libstdc++, in either of the two layouts that PyTorch's builds use.
//!
//! ```text
//! since C++11, and in wheels from PyTorch 2.7 on     | pointer | length | 16 bytes of room |
//! the older one                                      | pointer |
//!                                                        └► the characters; the length lies three words before them
//! ```

use crate::base::memory::{self, WORD};
use crate::sites::LONGEST_LABEL;

/// A string that claims to be longer than this is taken for something else.
const LONGEST_STRING: usize = 1 << 24;

#[derive(Clone, Copy)]
pub enum StringLayout {
    Cxx11,
    CopyOnWrite,
}

impl StringLayout {
    /// The address at which the length of the string at `string` lies, given the address of its `characters`.
    fn length_at(self, string: usize, characters: usize) -> usize {
        match self {
            StringLayout::Cxx11 => string.wrapping_add(WORD),
            StringLayout::CopyOnWrite => characters.wrapping_sub(3 * WORD),
        }
    }

    /// Returns the start of the string at `string`, or `None` if the memory there does not look like a string. This
    /// cannot crash, and takes several system calls.
    pub fn read_checked(self, string: usize) -> Option<String> {
        let characters = memory::read_word(string)?;
        let length = memory::read_word(self.length_at(string, characters)).filter(|it| *it <= LONGEST_STRING)?;
        let mut terminator = [1];
        let mut bytes = vec![0; length.min(LONGEST_LABEL)];
        let is_read =
            memory::read(characters.wrapping_add(length), &mut terminator) && memory::read(characters, &mut bytes);
        (is_read && terminator == [0]).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns the start of the string at `string`.
    ///
    /// # Safety
    /// `string` must be the address of a `std::string` of this layout, which no other thread changes.
    pub unsafe fn read(self, string: usize) -> String {
        // SAFETY: the caller vouches for the string, and so for the pointer and the length that it holds.
        let bytes = unsafe {
            let characters = *(string as *const usize);
            let length = *(self.length_at(string, characters) as *const usize);
            std::slice::from_raw_parts(characters as *const u8, length.min(LONGEST_LABEL))
        };
        String::from_utf8_lossy(bytes).into_owned()
    }
}
