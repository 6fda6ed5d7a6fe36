//! A file of a run directory is large, and most changes to its bytes are caught at once. So an input is a list of
//! damage to a sound one: each piece is 3 bytes that choose one of its numbers, and 8 that give the new value.

use std::ops::Range;

pub struct Sound {
    bytes: Vec<u8>,
    is_text: bool,
    /// The runs of digits of a text, or the words that are not zero.
    numbers: Vec<Range<usize>>,
}

impl Sound {
    pub fn read(file: &str) -> Sound {
        let (bytes, is_text) = (std::fs::read(file).expect("a file"), !file.ends_with(".journal"));
        let (mut numbers, mut end) = (Vec::new(), 0);
        let mut add = |part: &[u8], is_number: bool| {
            numbers.extend(is_number.then_some(end..end + part.len()));
            end += part.len();
        };
        if is_text {
            bytes
                .chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit())
                .for_each(|run| add(run, run[0].is_ascii_digit()));
        } else {
            bytes.chunks_exact(8).for_each(|word| add(word, word != [0; 8]));
        }
        Sound { bytes, is_text, numbers }
    }

    pub fn with(&self, damage: &[u8]) -> Vec<u8> {
        let change = |piece: &[u8]| {
            let choice = u32::from_le_bytes([piece[0], piece[1], piece[2], 0]) as usize;
            let number = self.numbers.get(choice / 2 % self.numbers.len().max(1))?.clone();
            let value = u64::from_le_bytes(piece[3..].try_into().ok()?);
            let any_word = choice / 2 * 8 % self.bytes.len();
            Some(match (self.is_text, choice.is_multiple_of(2)) {
                (true, true) => (number, value.to_string().into_bytes()),
                (true, false) => (number, (value >> (value % 64)).to_string().into_bytes()),
                (false, true) => (number, piece[3..].into()),
                (false, false) => (any_word..any_word + 8, piece[3..].into()),
            })
        };
        let (mut changes, mut bytes) = (Vec::from_iter(damage.chunks_exact(11).filter_map(change)), self.bytes.clone());
        changes.sort_by_key(|(place, _)| std::cmp::Reverse(place.start));
        changes.dedup_by_key(|(place, _)| place.start);
        changes.into_iter().for_each(|(place, value)| _ = bytes.splice(place, value));
        bytes
    }
}
