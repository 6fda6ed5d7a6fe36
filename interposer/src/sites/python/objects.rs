//! Reads Python's strings, bytes, tuples and classes without the GIL. An object that is not what it should be, or that
//! has been freed, gives `None` or wrong content, and never a crash.

use std::ffi::CStr;
use std::ops::Range;

use super::layout::*;
use crate::base::memory;

const LONGEST_NAME: usize = 4096;
const LONGEST_BYTES: usize = 1 << 20;
const LONGEST_TUPLE: usize = 1024;

/// Whether the memory at `object` holds a Python object whose type is called `name`.
pub fn has_type(object: usize, name: &CStr) -> bool {
    // `memory` fails on a bad address instead of crashing.
    memory::read_word(object.wrapping_add(TYPE_OFFSET)).is_some_and(|class| is_called(class, name))
}

/// Whether the memory at `class` holds a Python type that is called `name`.
fn is_called(class: usize, name: &CStr) -> bool {
    let Some(type_name) = memory::read_word(class.wrapping_add(TYPE_NAME_OFFSET)) else { return false };
    let mut found = vec![0; name.count_bytes() + 1];
    memory::read(type_name, &mut found) && found == name.to_bytes_with_nul()
}

/// Whether the Python type at `class`, or one of its base classes, is called `name`.
pub fn inherits_from(layout: &Layout, class: usize, name: &CStr) -> bool {
    let bases = memory::read_word(class.wrapping_add(TYPE_BASES_OFFSET)).and_then(|tuple| read_tuple(layout, tuple));
    bases.is_some_and(|bases| bases.iter().any(|base| is_called(*base, name)))
}

/// Whether anything still refers to the Python object at `object`. The count of references, which is an object's first
/// field, stays 0 from when the object is freed until its memory is used again.
pub fn is_alive(object: usize) -> bool {
    // From Python 3.14 on, only the lower half of the word is the count.
    memory::read_word(object).is_some_and(|count| count as u32 != 0)
}

/// Returns the addresses of the first [`LONGEST_TUPLE`] items of the tuple at the address `object`.
pub fn read_tuple(layout: &Layout, object: usize) -> Option<Vec<usize>> {
    let length = memory::read_word(object.wrapping_add(TUPLE_LENGTH_OFFSET))?;
    if !has_type(object, c"tuple") {
        return None;
    }
    memory::read_words(object + layout.tuple_items, length.min(LONGEST_TUPLE))
}

/// Returns the content of the `bytes` object at the address `object`.
pub fn read_bytes(object: usize) -> Option<Vec<u8>> {
    let length = memory::read_word(object.wrapping_add(BYTES_LENGTH_OFFSET))?;
    if !has_type(object, c"bytes") || length > LONGEST_BYTES {
        return None;
    }
    let mut bytes = vec![0; length];
    memory::read(object + BYTES_CONTENT_OFFSET, &mut bytes).then_some(bytes)
}

/// Returns the text of the Python `str` at the address `object`, cut to [`LONGEST_NAME`] characters. Returns `None`
/// for anything but a compact string, whose characters follow its header.
pub fn read_string(layout: &Layout, object: usize) -> Option<String> {
    locate_string(layout, object).map(|(text, _)| text)
}

/// Returns what [`read_string`] does, and the addresses of the characters with the null character that follows them.
pub fn locate_string(layout: &Layout, object: usize) -> Option<(String, Range<usize>)> {
    let length = memory::read_word(object.wrapping_add(STRING_LENGTH_OFFSET))?;
    // The bits of `state`, lowest first: interned (2), bytes per character (3), compact (1), ASCII (1).
    let state = memory::read_word(object.wrapping_add(STRING_STATE_OFFSET))?;
    let bytes_per_character = state >> 2 & 0b111;
    let is_compact = state >> 5 & 1 != 0;
    let is_ascii = state >> 6 & 1 != 0;
    if !has_type(object, c"str") || !is_compact || ![1, 2, 4].contains(&bytes_per_character) {
        return None;
    }
    let [ascii_header, unicode_header] = layout.string_headers;
    let start = object + if is_ascii { ascii_header } else { unicode_header };
    let mut bytes = vec![0; length.min(LONGEST_NAME) * bytes_per_character];
    if !memory::read(start, &mut bytes) {
        return None;
    }
    let little_endian = |unit: &[u8]| unit.iter().rev().fold(0, |point, byte| point << 8 | u32::from(*byte));
    let code_points = bytes.chunks(bytes_per_character).map(little_endian);
    let text = code_points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect();
    Some((text, start..start + bytes.len() + bytes_per_character))
}
