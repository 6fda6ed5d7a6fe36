//! Finds functions in the loaded objects, and works out which definition of a function a caller would have reached if
//! this library were not loaded.

use std::ffi::{CStr, OsStr, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::dlsym;
use super::objects::{self, LoadedObject};

/// Returns the function that the dynamic linker would have bound `name` to, for the code at `caller`, if we did not
/// export that name. If several libraries have the function, one in the global scope is preferred, then one in the
/// caller's local scope, and then the one that was loaded first.
pub fn linked_target(name: &CStr, caller: usize) -> Option<usize> {
    let mut found = Vec::new();
    // Objects are visited in load order, and only those after this library are candidates.
    let mut past_us = false;
    objects::for_each(|object| {
        if past_us {
            found.extend(object.function(name));
        }
        past_us |= object.addresses().contains(&our_address());
    });
    match found[..] {
        // If only one library has the function, use it without asking `dlsym`, which would discard any message that the
        // job has yet to fetch from `dlerror`.
        [only] => Some(only),
        _ => {
            // Search the global scope with `dlsym(RTLD_NEXT, name)`. A miss sets `dlerror`, which is cleared so that
            // the job does not see it.
            let global = dlsym::after_us(name);
            dlsym::clear_error();
            global.or_else(|| in_local_scope(name, caller)).or(found.first().copied())
        }
    }
}

/// Returns the address of the function `name` in the loaded object that contains `address`.
pub fn function_beside(name: &CStr, address: usize) -> Option<usize> {
    in_object_at(address, |object| object.function(name))
}

/// Returns the address of the variable `name` in the loaded object that contains `address`.
pub fn variable_beside(name: &CStr, address: usize) -> Option<usize> {
    in_object_at(address, |object| object.variable(name))
}

/// Returns what `find` finds in the loaded object that contains `address`.
fn in_object_at<T>(address: usize, find: impl Fn(&LoadedObject) -> Option<T>) -> Option<T> {
    let mut found = None;
    objects::for_each(|object| {
        if object.addresses().contains(&address) {
            found = find(object);
        }
    });
    found
}

/// Returns the address of the function `name` in the first loaded object that exports it, whether or not that object is
/// in the global scope.
pub fn function_anywhere(name: &CStr) -> Option<usize> {
    let mut found = None;
    objects::for_each(|object| found = found.or_else(|| object.function(name)));
    found
}

/// Returns the path of a library that exports `name` and was loaded before ours. Calls to `name` then never reach our
/// hook.
pub fn library_ahead_with(name: &CStr) -> Option<PathBuf> {
    let mut found = None;
    let mut past_us = false;
    objects::for_each(|object| {
        past_us |= object.addresses().contains(&our_address());
        // The loader gives the program itself an empty path.
        let is_program = object.path().is_empty();
        if !past_us && found.is_none() && !is_program && object.function(name).is_some() {
            found = Some(PathBuf::from(OsStr::from_bytes(object.path())));
        }
    });
    found
}

/// Converts `address` to the address that the program's ELF file uses for the same place. Returns `None` for an address
/// outside the program, as in a library.
pub fn offset_in_program(address: usize) -> Option<usize> {
    let mut program = None;
    // Keep the address range and load offset of the first loaded object, which is always the program.
    objects::for_each(|object| _ = program.get_or_insert_with(|| (object.addresses(), object.bias())));
    let (addresses, bias) = program?;
    addresses.contains(&address).then(|| address - bias)
}

/// Returns the path of the loaded library that contains `address`.
pub fn path_of(address: usize) -> Option<PathBuf> {
    in_object_at(address, |object| Some(PathBuf::from(OsStr::from_bytes(object.path()))))
}

pub fn own_path() -> Option<PathBuf> {
    path_of(our_address())
}

/// Returns the path of each loaded library, and an empty path for the program.
pub fn loaded_paths() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    objects::for_each(|object| paths.push(PathBuf::from(OsStr::from_bytes(object.path()))));
    paths
}

/// One loaded object, as a node in the graph of `DT_NEEDED` dependencies.
struct LinkedObject {
    names: Vec<Vec<u8>>,
    needed: Vec<Vec<u8>>,
    /// The address of the function that is being sought, if this object exports it.
    function: Option<usize>,
}

/// Finds the function `name` among the libraries that `dlopen(RTLD_LOCAL)` loaded together with the code at `caller`.
/// The caller's own dependencies are searched first, and then those of every object that depends on the caller.
///
/// ```text
/// plugin.so ──needs──► helper.so     The caller is in helper.so, which needs nothing that has the function.
///     └──────needs──► libnccl.so     plugin.so needs helper.so, so its libnccl.so is found in the second search.
/// ```
pub fn in_local_scope(name: &CStr, caller: usize) -> Option<usize> {
    let mut linked = Vec::new();
    let mut callers_index = None;
    objects::for_each(|object| {
        if callers_index.is_none() && object.addresses().contains(&caller) {
            callers_index = Some(linked.len());
        }
        let is_this_library = object.addresses().contains(&our_address());
        let function = if is_this_library { None } else { object.function(name) };
        linked.push(LinkedObject { names: object.names(), needed: object.needed(), function });
    });
    let callers_index = callers_index?;
    // Whether the loaded object `linked[from]` depends directly on `linked[to]`, by naming it in a `DT_NEEDED` entry.
    let needs = |from: usize, to: usize| linked[from].needed.iter().any(|name| linked[to].names.contains(name));
    let find_in_dependencies = |roots: Vec<usize>| {
        let dependencies = breadth_first(roots, linked.len(), &needs);
        dependencies.into_iter().find_map(|index| linked[index].function)
    };
    find_in_dependencies(vec![callers_index]).or_else(|| {
        // Following the edges backwards gives every object that depends on the caller.
        let dependents = breadth_first(vec![callers_index], linked.len(), &|from, to| needs(to, from));
        find_in_dependencies(dependents)
    })
}

/// Returns `roots` and every node that can be reached from them, nearest first. The graph's nodes are `0..node_count`,
/// and `has_edge(from, to)` gives its edges.
fn breadth_first(roots: Vec<usize>, node_count: usize, has_edge: &dyn Fn(usize, usize) -> bool) -> Vec<usize> {
    let mut reached = roots;
    let mut next = 0;
    while let Some(&from) = reached.get(next) {
        let new: Vec<_> = (0..node_count).filter(|to| has_edge(from, *to) && !reached.contains(to)).collect();
        reached.extend(new);
        next += 1;
    }
    reached
}

/// Whether the first definition that `dlsym(RTLD_NEXT, name)` would find for the code at `caller` is our own export.
pub fn next_is_ours(name: &CStr, caller: usize) -> bool {
    // Imitate `RTLD_NEXT`: go through the objects in load order, and find the first one after the caller's that exports
    // `name`.
    let mut past_caller = false;
    let mut first_is_ours = None;
    objects::for_each(|object| {
        if past_caller && first_is_ours.is_none() && object.function(name).is_some() {
            first_is_ours = Some(object.addresses().contains(&our_address()));
        }
        past_caller |= object.addresses().contains(&caller);
    });
    first_is_ours == Some(true)
}

/// Returns the addresses of the loaded object that contains `address`. The range is empty if no object does, as for
/// code that was generated at run time.
pub fn object_extent(address: usize) -> Range<usize> {
    in_object_at(address, |object| Some(object.addresses())).unwrap_or(0..0)
}

/// Whether `handle` is what `dlopen` returns for this library.
///
/// # Safety
/// `handle` must be valid for `dlsym`.
pub unsafe fn is_our_handle(handle: *mut c_void) -> bool {
    /// The start of `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        bias: usize,
        name: usize,
        dynamic_section: usize,
    }
    if handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT {
        return false;
    }
    let mut map: *const LinkMap = std::ptr::null();
    // SAFETY: the handle has come from `dlopen`, and `dlinfo` then gives the loader's record of its object.
    unsafe {
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0 && is_ours((*map).dynamic_section)
    }
}

/// Whether `address` lies inside this library, as all entry points of our hooks do. The library's bounds are looked up
/// at the first call.
pub fn is_ours(address: usize) -> bool {
    static START: AtomicUsize = AtomicUsize::new(0);
    static END: AtomicUsize = AtomicUsize::new(0);
    // `END` is stored last, so a thread that sees it set also sees `START`.
    if END.load(Acquire) == 0 {
        let ours = object_extent(our_address());
        START.store(ours.start, Release);
        END.store(ours.end, Release);
    }
    (START.load(Acquire)..END.load(Acquire)).contains(&address)
}

/// Returns some address inside this library.
fn our_address() -> usize {
    our_address as *const () as usize
}
