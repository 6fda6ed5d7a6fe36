//! The hooks for the job's NVTX ranges.
//!
//! NVTX is compiled into each library that uses it, as a table of function pointers. At the library's first NVTX call,
//! it opens the file that `NVTX_INJECTION64_PATH` names, looks up `InitializeInjectionNvtx2` there with `dlsym`, and
//! lets that fill the table. Our `dlsym` answers with a hook:
//!
//! | The variable names | Our hook |
//! |---|---|
//! | A profiler's library | Lets the profiler fill the table, and then wraps its functions for ranges |
//! | This library | Fills in those functions alone. All others still do nothing |
//!
//! Some code asks NVTX whether a profiler is attached, and only then does its work. Python's `nvtx` package then keeps
//! every label's text for good, and raises errors for bad arguments. So unless the user has asked for layers as such,
//! NVTX's domains stay null and disabled, as they are without us.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::guard;
use crate::base::hash::fingerprint;
use crate::base::switches::FOLLOWING_LABELS;
use crate::control::startup;
use crate::loader::{Hook, hook, scope};
use crate::sites::{LONGEST_LABEL, Label, LabelKey, with_labels};
use crate::sources::labels::{close_nvtx, open_nvtx, register_nvtx_text};

type GetExportTable = unsafe extern "C" fn(id: u32) -> *const Callbacks;

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    /// Gives one module's table, which has a pointer to each of its function pointers, and the table's length.
    get_table: unsafe extern "C" fn(module: c_uint, table: *mut *const *mut usize, length: *mut c_uint) -> c_int,
}

/// `NVTX_ETID_CALLBACKS`.
const CALLBACKS: u32 = 1;
/// The modules of NVTX's functions without a domain, and with one.
const CORE: c_uint = 1;
const DOMAINS: c_uint = 5;

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    others: [u32; 7],
    message_type: c_int,
    message: usize,
}

/// Pointers that the job has passed to NVTX, each of which may be null. Only the hooks make these types, from the job's
/// own arguments.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct NarrowText(*const c_char);
#[derive(Clone, Copy)]
#[repr(transparent)]
struct WideText(*const u32);
#[derive(Clone, Copy)]
#[repr(transparent)]
struct AttributesPointer(*const Attributes);

impl NarrowText {
    fn text(self) -> Option<Label> {
        let start = Some(self.0).filter(|start| !start.is_null())?;
        // SAFETY: NVTX asks for a string that ends in a zero, and any profiler reads it likewise.
        let bytes = unsafe { std::slice::from_raw_parts(start.cast(), libc::strnlen(start, LONGEST_LABEL)) };
        Some(String::from_utf8_lossy(bytes).into())
    }
}

impl WideText {
    fn text(self) -> Option<Label> {
        let start = Some(self.0).filter(|start| !start.is_null())?;
        // SAFETY: NVTX asks for a string that ends in a zero, and nothing is read beyond that.
        let points = (0..LONGEST_LABEL).map(|at| unsafe { *start.add(at) }).take_while(|point| *point != 0);
        Some(String::from_iter(points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER))).into())
    }
}

impl AttributesPointer {
    fn text(self) -> Option<Label> {
        const NARROW: c_int = 1;
        const WIDE: c_int = 2;
        const REGISTERED: c_int = 3;
        let attributes = Some(self.0).filter(|attributes| !attributes.is_null())?;
        // SAFETY: NVTX asks for a structure that is valid up to its `size`.
        let attributes = unsafe { (usize::from((*attributes).size) >= size_of::<Attributes>()).then(|| &*attributes)? };
        match attributes.message_type {
            NARROW => NarrowText(attributes.message as _).text(),
            WIDE => WideText(attributes.message as _).text(),
            REGISTERED => with_labels(|labels| labels.registered(attributes.message)),
            _ => None,
        }
    }
}

/// What a push or a pop returns if no profiler is attached: `NVTX_NO_PUSH_POP_TRACKING`.
extern "C" fn no_tracking() -> isize {
    -2
}

/// Returns a new id for a range, or a handle for a registered text, as a profiler would.
extern "C" fn new_id() -> isize {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    LAST.fetch_add(1, Relaxed) as isize + 1
}

/// Returns a handle for the domain with this `name`. Equal names get equal handles, as they do from a profiler.
fn domain_handle(name: Option<Label>) -> usize {
    guard::contain(|| name.filter(|_| startup::wants_every_label()).map(|name| fingerprint(&name) as usize | 1))
        .flatten()
        .unwrap_or(0)
}

extern "C" fn create_narrow_domain(name: NarrowText) -> usize {
    domain_handle(name.text())
}

extern "C" fn create_wide_domain(name: WideText) -> usize {
    domain_handle(name.text())
}

/// One of NVTX's functions: its place in a library's tables, our hook for it, and what that forwards to if there is no
/// profiler. A C function may be given more arguments than it reads.
struct Function {
    module: c_uint,
    index: usize,
    hook: &'static Hook,
    without_profiler: fn() -> *const (),
}

macro_rules! define_hooks {
    ($($module:ident[$index:literal] or $without_profiler:ident: $name:ident $arguments:tt -> $result:ty;
        $(busy($busy:expr))? |$forward:ident| $body:expr;)*) => {
        static FUNCTIONS: &[Function] =
            &[$(Function { module: $module, index: $index, hook: &$name::HOOK, without_profiler: || $without_profiler as _ }),*];

        $(
            #[allow(non_snake_case, reason = "this is NVTX's name")]
            mod $name {
                use super::*;

                hook!($name $arguments -> $result; $(busy($busy))? |_, $forward| $body);
            }
        )*
    };
}

fn push(domain: usize, text: impl FnOnce() -> Option<Label>, forward: impl FnOnce() -> c_int) -> c_int {
    open_nvtx(LabelKey::Pushed { domain }, text);
    forward()
}

fn start(text: impl FnOnce() -> Option<Label>, forward: impl FnOnce() -> u64) -> u64 {
    let id = forward();
    open_nvtx(LabelKey::Started(id), text);
    id
}

fn close(key: LabelKey, forward: impl FnOnce() -> c_int) -> c_int {
    close_nvtx(key);
    forward()
}

fn register(text: impl FnOnce() -> Option<Label>, forward: impl FnOnce() -> usize) -> usize {
    let handle = forward();
    register_nvtx_text(handle, text);
    handle
}

define_hooks! {
    CORE[4] or new_id: nvtxRangeStartEx(label: AttributesPointer) -> u64;
        busy(&FOLLOWING_LABELS) |forward| start(|| label.text(), forward);
    CORE[5] or new_id: nvtxRangeStartA(label: NarrowText) -> u64;
        busy(&FOLLOWING_LABELS) |forward| start(|| label.text(), forward);
    CORE[6] or new_id: nvtxRangeStartW(label: WideText) -> u64;
        busy(&FOLLOWING_LABELS) |forward| start(|| label.text(), forward);
    CORE[7] or no_tracking: nvtxRangeEnd(id: u64) -> c_int;
        busy(&FOLLOWING_LABELS) |forward| close(LabelKey::Started(id), forward);
    CORE[8] or no_tracking: nvtxRangePushEx(label: AttributesPointer) -> c_int;
        busy(&FOLLOWING_LABELS) |forward| push(0, || label.text(), forward);
    CORE[9] or no_tracking: nvtxRangePushA(label: NarrowText) -> c_int;
        busy(&FOLLOWING_LABELS) |forward| push(0, || label.text(), forward);
    CORE[10] or no_tracking: nvtxRangePushW(label: WideText) -> c_int;
        busy(&FOLLOWING_LABELS) |forward| push(0, || label.text(), forward);
    CORE[11] or no_tracking: nvtxRangePop() -> c_int;
        busy(&FOLLOWING_LABELS) |forward| close(LabelKey::Pushed { domain: 0 }, forward);
    DOMAINS[2] or new_id: nvtxDomainRangeStartEx(domain: usize, label: AttributesPointer) -> u64;
        busy(&FOLLOWING_LABELS) |forward| start(|| label.text(), forward);
    DOMAINS[3] or no_tracking: nvtxDomainRangeEnd(domain: usize, id: u64) -> c_int;
        busy(&FOLLOWING_LABELS) |forward| close(LabelKey::Started(id), forward);
    DOMAINS[4] or no_tracking: nvtxDomainRangePushEx(domain: usize, label: AttributesPointer) -> c_int;
        busy(&FOLLOWING_LABELS) |forward| push(domain, || label.text(), forward);
    DOMAINS[5] or no_tracking: nvtxDomainRangePop(domain: usize) -> c_int;
        busy(&FOLLOWING_LABELS) |forward| close(LabelKey::Pushed { domain }, forward);
    DOMAINS[10] or new_id: nvtxDomainRegisterStringA(domain: usize, label: NarrowText) -> usize;
        |forward| register(|| label.text(), forward);
    DOMAINS[11] or new_id: nvtxDomainRegisterStringW(domain: usize, label: WideText) -> usize;
        |forward| register(|| label.text(), forward);
    DOMAINS[12] or create_narrow_domain: nvtxDomainCreateA(name: NarrowText) -> usize; |forward| forward();
    DOMAINS[13] or create_wide_domain: nvtxDomainCreateW(name: WideText) -> usize; |forward| forward();
}

hook!(InitializeInjectionNvtx2(get_export_table: GetExportTable) -> c_int; |_, forward| {
    // Our own NVTX labels are not the job's.
    if scope::is_ours(get_export_table as usize) {
        return forward();
    }
    // SAFETY: NVTX has passed its own function.
    let slots = guard::contain(|| unsafe { Slot::all(get_export_table) }).unwrap_or_default();
    let has_succeeded = forward();
    if has_succeeded != 0 {
        guard::contain(|| slots.iter().for_each(Slot::wrap));
    }
    has_succeeded
});

/// Returns what our `dlsym` gives NVTX for the function `name`, when NVTX has opened this library in place of a
/// profiler's.
pub fn initializer_without_profiler(name: &CStr) -> Option<usize> {
    extern "C" fn fill_in_nothing() -> c_int {
        1
    }
    /// NVTX calls this for each of its extensions. If it succeeds, `nvtxDomainIsEnabled` says yes from then on.
    extern "C" fn initialize_extension() -> c_int {
        guard::contain(startup::wants_every_label).unwrap_or(false).into()
    }
    match name.to_bytes() {
        b"InitializeInjectionNvtx2" => HOOK.thunk_for(fill_in_nothing as *const () as usize),
        b"InitializeInjectionNvtxExtension" => Some(initialize_extension as *const () as usize),
        _ => None,
    }
}

/// One function pointer in the NVTX table of one of the job's libraries.
struct Slot {
    function: &'static Function,
    pointer: *mut usize,
    /// The pointer's value before any profiler has filled the table.
    unfilled: usize,
}

impl Slot {
    /// Returns the slot of each of [`FUNCTIONS`] that this copy of NVTX has.
    ///
    /// # Safety
    /// `get_export_table` must be the argument that NVTX has passed to `InitializeInjectionNvtx2`.
    unsafe fn all(get_export_table: GetExportTable) -> Vec<Slot> {
        // SAFETY: the function returns null or a static table.
        let Some(callbacks) = (unsafe { get_export_table(CALLBACKS).as_ref() }) else { return Vec::new() };
        let slot_of = |function: &'static Function| {
            let mut table = std::ptr::null();
            let mut length = 0;
            // SAFETY: NVTX fills in a static table of `length` entries, each null or a pointer to a function pointer.
            unsafe {
                let has_table =
                    (callbacks.get_table)(function.module, &mut table, &mut length) != 0 && !table.is_null();
                let pointer = (has_table && function.index < length as usize).then(|| *table.add(function.index))?;
                Some(Slot { function, pointer, unfilled: *pointer.as_ref()? })
            }
        };
        FUNCTIONS.iter().filter_map(slot_of).collect()
    }

    /// Puts our hook into the slot. It forwards to the profiler's function, if a profiler has put one there.
    fn wrap(&self) {
        // SAFETY: the pointer is an aligned word in a static table of the library that is calling us.
        let slot = unsafe { AtomicUsize::from_ptr(self.pointer) };
        let real = match slot.load(Relaxed) {
            found if found == 0 || found == self.unfilled => (self.function.without_profiler)() as usize,
            of_the_profiler => of_the_profiler,
        };
        if let Some(thunk) = self.function.hook.thunk_for(real) {
            slot.store(thunk, Relaxed);
        }
    }
}
