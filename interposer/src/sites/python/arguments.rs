//! Finds the arguments of a running Python function in its frame.

use super::layout::*;
use super::objects;
use crate::base::memory::{self, BlockReader, WORD};

/// Where the frames of one function keep one of its arguments.
#[derive(Clone, Copy)]
pub struct ArgumentSlot {
    /// The offset, in a frame, of the pointer to the argument or to its cell.
    offset: usize,
    is_cell: bool,
}

impl ArgumentSlot {
    /// Returns the slot of the argument at `position` of the code object at `code`, if that argument is called `name`.
    pub(super) fn find(layout: &Layout, code: usize, position: usize, name: &str) -> Option<ArgumentSlot> {
        if !objects::has_type(code, c"code") {
            return None;
        }
        let field = |offset: usize| memory::read_word(code + offset);
        let count = |offset: usize| Some(field(offset)? as u32 as usize);
        let names = |offset: usize| objects::read_tuple(layout, field(offset)?);
        let is_name = |string: &usize| objects::read_string(layout, *string).as_deref() == Some(name);
        if position >= count(layout.argument_count)? || !is_name(names(layout.local_names)?.get(position)?) {
            return None;
        }
        let slot = |index: usize, is_cell| ArgumentSlot { offset: layout.locals + index * WORD, is_cell };
        Some(match layout.cells {
            Cells::AfterLocals { local_count, names: cell_names } => {
                match names(cell_names)?.iter().position(is_name) {
                    Some(cell) => slot(count(local_count)? + cell, true),
                    None => slot(position, false),
                }
            }
            Cells::InPlace { kinds } => {
                let kinds = objects::read_bytes(field(kinds)?)?;
                slot(position, kinds.get(position)? & CELL_KIND != 0)
            }
        })
    }

    /// Returns the address of the argument in the calling thread's frame at `frame`. Returns `None` if the function has
    /// deleted the variable.
    pub fn read(&self, frame: usize, reader: &mut BlockReader) -> Option<usize> {
        let mut object = reader.read_word(frame.wrapping_add(self.offset))? & !POINTER_FLAGS;
        if self.is_cell {
            object = memory::read_word(object.wrapping_add(CELL_CONTENT_OFFSET))?;
        }
        (object != 0).then_some(object)
    }
}
