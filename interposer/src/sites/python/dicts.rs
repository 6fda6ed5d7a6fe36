//! Reads Python's dicts, and the attributes of instances, without the GIL.
//!
//! Another thread may change or free a dict meanwhile. So the pointers that lead to an entry are added to a [`Trail`],
//! and the caller trusts the entry only while that is unchanged.

use super::layout::*;
use super::objects;
use crate::base::memory::{self, Trail, WORD};

/// Only this many entries of a dict are looked at.
const MOST_ENTRIES: usize = 1 << 16;
/// Only this many attributes of an instance are looked at.
const MOST_ATTRIBUTES: usize = 256;

/// Pointers that lie at equal distances in memory.
#[derive(Clone, Copy)]
struct Column {
    start: usize,
    words_apart: usize,
}

impl Column {
    fn address(&self, index: usize) -> usize {
        self.start.wrapping_add(index * self.words_apart * WORD)
    }

    fn read(&self, count: usize) -> Option<Vec<usize>> {
        let Some(last) = count.checked_sub(1) else { return Some(Vec::new()) };
        let words = memory::read_words(self.start, last * self.words_apart + 1)?;
        Some(words.into_iter().step_by(self.words_apart).collect())
    }
}

/// The entries of a dict, or the attributes of an instance, in the order in which they were added. An entry that has
/// been deleted keeps its index, and has a null value.
pub struct Table {
    keys: Column,
    values: Column,
    length: usize,
}

impl Table {
    /// Returns the entries of the object at `dict`, which may be of a subclass of `dict` such as `OrderedDict`.
    pub fn of_dict(layout: &Layout, dict: usize, trail: &mut Trail) -> Option<Table> {
        let class = memory::read_word(dict.wrapping_add(TYPE_OFFSET))?;
        if memory::read_word(class.wrapping_add(TYPE_FLAGS_OFFSET))? & IS_DICT == 0 {
            return None;
        }
        let keys = trail.read_word(dict + DICT_KEYS_OFFSET)?;
        let values = trail.read_word(dict + DICT_KEYS_OFFSET + WORD)?;
        Table::of_keys(layout, keys, values, trail)
    }

    /// Returns the number of items in the dict at `dict`.
    pub fn count_items(dict: usize, trail: &mut Trail) -> Option<usize> {
        trail.read_word(dict.wrapping_add(DICT_LENGTH_OFFSET))
    }

    /// Returns the address of the attribute `name` of the instance at `object`. Attributes of its class are not found.
    pub fn attribute(layout: &Layout, object: usize, name: &str, trail: &mut Trail) -> Option<usize> {
        let table = Table::of_instance(layout, object, trail)?;
        let keys = table.keys.read(table.length.min(MOST_ATTRIBUTES))?;
        // Comparing the keys' lengths first, which takes one system call for all of them, leaves few to be read.
        let (indices, keys): (Vec<_>, Vec<_>) = keys.into_iter().enumerate().filter(|(_, key)| *key != 0).unzip();
        let lengths = memory::read_word_of_each(&keys, STRING_LENGTH_OFFSET)?;
        let is_name =
            |at: &usize| lengths[*at] == name.len() && objects::read_string(layout, keys[*at]).as_deref() == Some(name);
        let found = (0..keys.len()).find(is_name)?;
        let (key, value) = table.entry(indices[found], trail)?;
        (key == keys[found]).then_some(value)
    }

    /// Returns the address of each entry's value.
    pub fn values(&self) -> Option<Vec<usize>> {
        self.values.read(self.length.min(MOST_ENTRIES))
    }

    /// Returns the addresses of the key and of the value of the entry at `index`, unless it has been deleted.
    pub fn entry(&self, index: usize, trail: &mut Trail) -> Option<(usize, usize)> {
        if index >= self.length {
            return None;
        }
        let key = trail.read_word(self.keys.address(index))?;
        let value = trail.read_word(self.values.address(index))?;
        (value != 0).then_some((key, value))
    }

    /// Returns the attributes of the instance at `object`. [`Attributes`] describes where they can be.
    fn of_instance(layout: &Layout, object: usize, trail: &mut Trail) -> Option<Table> {
        let class = trail.read_word(object.wrapping_add(TYPE_OFFSET))?;
        let class_field = |offset: usize| memory::read_word(class.wrapping_add(offset));
        let flags = class_field(TYPE_FLAGS_OFFSET)?;
        if flags & HAS_MANAGED_DICT == 0 {
            let offset = class_field(TYPE_DICT_OFFSET).filter(|offset| *offset as isize > 0)?;
            return Table::of_dict(layout, trail.read_word(object.wrapping_add(offset))?, trail);
        }
        let pointer = trail.read_word(object.wrapping_sub(MANAGED_DICT_DISTANCE))?;
        let values = match layout.attributes {
            Attributes::TwoPointers if pointer == 0 => trail.read_word(object.wrapping_sub(MANAGED_VALUES_DISTANCE))?,
            Attributes::TaggedPointer if pointer & 1 != 0 => pointer.wrapping_add(1),
            Attributes::Inline if pointer == 0 && flags & HAS_INLINE_VALUES != 0 => {
                let values = object.wrapping_add(class_field(TYPE_SIZE_OFFSET)?);
                let mut is_valid = [0];
                trail.read(values.wrapping_add(VALUES_VALID_OFFSET), &mut is_valid)?;
                if is_valid == [0] { 0 } else { values }
            }
            _ => return Table::of_dict(layout, pointer, trail),
        };
        if values == 0 {
            return None;
        }
        Table::of_keys(layout, class_field(layout.shared_keys)?, values, trail)
    }

    /// Returns the entries of the `PyDictKeysObject` at `keys`. `values` is the address of their `PyDictValues`, or 0
    /// if each value follows its key.
    fn of_keys(layout: &Layout, keys: usize, values: usize, trail: &mut Trail) -> Option<Table> {
        // The header begins with a count of references, which the fields that give the object's form follow. Its last
        // word is the number of entries. That stays out of the trail, because adding an entry moves no other.
        let form = keys.wrapping_add(WORD);
        let (header_bytes, index_bytes, has_hashes) = match layout.dict_keys {
            DictKeys::Sized => {
                let slots = trail.read_word(form)?;
                let bytes_per_index = match slots {
                    ..=0xff => 1,
                    0x100..=0xffff => 2,
                    _ => 4,
                };
                (5 * WORD, slots.checked_mul(bytes_per_index)?, true)
            }
            DictKeys::Logarithmic => {
                const KEYS_OF_ANY_TYPE: u8 = 0;
                let mut bytes = [0; 3];
                trail.read(form, &mut bytes)?;
                let [_, log_of_index_bytes, kind] = bytes;
                (4 * WORD, 1usize.checked_shl(log_of_index_bytes.into())?, kind == KEYS_OF_ANY_TYPE)
            }
        };
        let indices = keys.wrapping_add(header_bytes);
        let length = memory::read_word(indices.wrapping_sub(WORD))?;
        let entries = indices.wrapping_add(index_bytes);
        let keys = match has_hashes {
            true => Column { start: entries.wrapping_add(WORD), words_apart: 3 },
            false => Column { start: entries, words_apart: 2 },
        };
        let values = match values {
            0 => Column { start: keys.start.wrapping_add(WORD), ..keys },
            _ => Column { start: values.wrapping_add(layout.dict_values), words_apart: 1 },
        };
        Some(Table { keys, values, length })
    }
}
