//! Reads Python's strings and bytes without the GIL. An object that is not what it should be, or that has been freed,
//! gives `None` or wrong content, and never a crash.

use std::ffi::CStr;

use super::layout::*;
use crate::base::memory;

const LONGEST_NAME: usize = 4096;
const LONGEST_BYTES: usize = 1 << 20;

/// Whether the memory at `object` holds a Python object whose type is called `name`.
pub fn has_type(object: usize, name: &CStr) -> bool {
    // This follows `object->ob_type->tp_name`. `memory` fails on a bad address instead of crashing.
    let Some(type_object) = memory::read_word(object.wrapping_add(TYPE_OFFSET)) else { return false };
    let Some(type_name) = memory::read_word(type_object.wrapping_add(TYPE_NAME_OFFSET)) else { return false };
    let mut found = vec![0; name.count_bytes() + 1];
    memory::read(type_name, &mut found) && found == name.to_bytes_with_nul()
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
    let header_size = if is_ascii { ascii_header } else { unicode_header };
    let mut bytes = vec![0; length.min(LONGEST_NAME) * bytes_per_character];
    if !memory::read(object + header_size, &mut bytes) {
        return None;
    }
    let little_endian = |unit: &[u8]| unit.iter().rev().fold(0, |point, byte| point << 8 | u32::from(*byte));
    let code_points = bytes.chunks(bytes_per_character).map(little_endian);
    Some(code_points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
}
