//! The C functions that we stand in for. These modules only turn arguments into values.

mod api;
mod collectives;
mod communicators;
mod driver;
mod linked;

use std::ffi::CStr;

pub use collectives::ENTRY_POINTS;

use crate::loader::Hook;

/// The hook for an exact symbol name. A prefix is not enough: `cudnnCreate` starts with `cu` too.
pub fn by_symbol(name: &CStr) -> Option<&'static Hook> {
    let tables: &[&[&Hook]] = match name.to_bytes() {
        [b'n', b'c', b'c', b'l', ..] => &[collectives::HOOKS, communicators::HOOKS],
        [b'c', b'u', ..] => &[driver::HOOKS],
        _ => return None,
    };
    tables.iter().copied().flatten().copied().find(|hook| hook.name == name)
}

/// Has NCCL's exports work out anew where their calls go. It only stores to atomics.
pub fn close_shortcuts() {
    collectives::HOOKS.iter().chain(communicators::HOOKS).for_each(|hook| hook.shortcuts.close());
}
