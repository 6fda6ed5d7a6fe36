//! What a name would mean to a caller if this library were not loaded.

use std::ffi::{CStr, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{dlsym, objects};

/// The function that a call to `name`, linked into the code at `caller`, was meant for.
pub fn linked_target(name: &CStr, caller: usize) -> Option<usize> {
    let (mut found, mut past_us) = (Vec::new(), false);
    objects::for_each(|object| {
        if past_us {
            found.extend(object.function(name));
        }
        past_us |= object.addresses().contains(&our_address());
    });
    match found[..] {
        [only] => Some(only),
        _ => {
            let global = dlsym::after_us(name);
            dlsym::clear_error();
            global.or_else(|| in_local_scope(name, caller)).or(found.first().copied())
        }
    }
}

/// `name` in the object that holds `address`.
pub fn function_beside(name: &CStr, address: usize) -> Option<usize> {
    let mut found = None;
    objects::for_each(|object| {
        if object.addresses().contains(&address) {
            found = object.function(name);
        }
    });
    found
}

/// `name` in the first object that has it, whether or not that is in the global scope.
pub fn function_anywhere(name: &CStr) -> Option<usize> {
    let mut found = None;
    objects::for_each(|object| found = found.or_else(|| object.function(name)));
    found
}

/// The file of a library that has `name` and comes before this one, so that calls never get here.
pub fn library_ahead_with(name: &CStr) -> Option<PathBuf> {
    let (mut found, mut past_us) = (None, false);
    objects::for_each(|object| {
        past_us |= object.addresses().contains(&our_address());
        if !past_us && found.is_none() && !object.path().is_empty() && object.function(name).is_some() {
            found = Some(PathBuf::from(OsStr::from_bytes(object.path())));
        }
    });
    found
}

/// What `address` is in the program's file, if it lies in the program.
pub fn offset_in_program(address: usize) -> Option<usize> {
    let mut program = None;
    objects::for_each(|object| _ = program.get_or_insert_with(|| (object.addresses(), object.bias())));
    program.filter(|(addresses, _)| addresses.contains(&address)).map(|(_, bias)| address - bias)
}

/// The file of the library that holds `address`.
pub fn path_of(address: usize) -> Option<PathBuf> {
    let mut found = None;
    objects::for_each(|object| {
        if object.addresses().contains(&address) {
            found = Some(PathBuf::from(OsStr::from_bytes(object.path())));
        }
    });
    found
}

pub fn own_path() -> Option<PathBuf> {
    path_of(our_address())
}

/// The files of the loaded libraries.
pub fn loaded_paths() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    objects::for_each(|object| paths.push(PathBuf::from(OsStr::from_bytes(object.path()))));
    paths
}

/// `name` among the libraries that came with the code at `caller` through `dlopen(RTLD_LOCAL)`:
/// those that it needs, and those that are needed by whatever needs it.
pub fn in_local_scope(name: &CStr, caller: usize) -> Option<usize> {
    struct Node {
        names: Vec<Vec<u8>>,
        needed: Vec<Vec<u8>>,
        function: Option<usize>,
    }
    let (mut nodes, mut start) = (Vec::new(), None);
    objects::for_each(|object| {
        start = start.or(object.addresses().contains(&caller).then_some(nodes.len()));
        let function = object.function(name).filter(|_| !object.addresses().contains(&our_address()));
        nodes.push(Node { names: object.names(), needed: object.needed(), function });
    });
    let needs = |from: usize, to: usize| nodes[from].needed.iter().any(|name| nodes[to].names.contains(name));
    let reach = |mut reached: Vec<usize>, edge: &dyn Fn(usize, usize) -> bool| {
        let mut next = 0;
        while let Some(&from) = reached.get(next) {
            let new: Vec<_> = (0..nodes.len()).filter(|to| edge(from, *to) && !reached.contains(to)).collect();
            reached.extend(new);
            next += 1;
        }
        reached
    };
    let first_in = |roots: Vec<usize>| reach(roots, &needs).into_iter().find_map(|node| nodes[node].function);
    let start = start?;
    first_in(vec![start]).or_else(|| first_in(reach(vec![start], &|from, to| needs(to, from))))
}

/// Whether `dlsym(RTLD_NEXT, name)` from the code at `caller` would stop at our export.
pub fn next_is_ours(name: &CStr, caller: usize) -> bool {
    let (mut past_caller, mut answer) = (false, None);
    objects::for_each(|object| {
        if past_caller && answer.is_none() {
            answer = object.function(name).map(|_| object.addresses().contains(&our_address()));
        }
        past_caller |= object.addresses().contains(&caller);
    });
    answer == Some(true)
}

/// The addresses of the object that holds `address`; empty for generated code.
pub fn object_extent(address: usize) -> Range<usize> {
    let mut extent = 0..0;
    objects::for_each(|object| {
        if object.addresses().contains(&address) {
            extent = object.addresses();
        }
    });
    extent
}

/// Whether `address` is one of our exports or thunks.
pub fn is_ours(address: usize) -> bool {
    static START: AtomicUsize = AtomicUsize::new(0);
    static END: AtomicUsize = AtomicUsize::new(0);
    if END.load(Acquire) == 0 {
        let ours = object_extent(our_address());
        START.store(ours.start, Release);
        END.store(ours.end, Release);
    }
    (START.load(Acquire)..END.load(Acquire)).contains(&address)
}

fn our_address() -> usize {
    our_address as *const () as usize
}
