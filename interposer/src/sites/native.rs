//! The native stack, for a thread that has no Python frame.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;

use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSymbol, ReadCache, SymbolKind};
use rangeshim_protocol::{Frame, KernelName};

use crate::base::forks;
use crate::loader::scope;

/// At most this many native frames are read, which is enough to get past PyTorch's dispatcher.
const MOST_FRAMES: usize = 48;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Returns the return addresses on the calling thread's stack, innermost first, without those inside this library.
pub fn return_addresses() -> Vec<usize> {
    const GO_ON: c_int = 0;
    const STOP: c_int = 5;
    /// The unwinder's callback: adds one frame's return address to the vector `addresses`, and stops once that is full.
    unsafe extern "C" fn visit(frame: *mut c_void, addresses: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a valid frame.
        let address = unsafe { _Unwind_GetIP(frame) };
        // SAFETY: `addresses` is the vector that `return_addresses` has passed to the unwinder.
        let addresses = unsafe { &mut *addresses.cast::<Vec<usize>>() };
        addresses.push(address);
        if addresses.len() < MOST_FRAMES { GO_ON } else { STOP }
    }
    let mut addresses = Vec::<usize>::with_capacity(MOST_FRAMES);
    // The unwinder takes the loader's lock, which a child that was forked meanwhile would find held for ever.
    // SAFETY: `visit` has the signature that the unwinder expects, and `addresses` outlives the call.
    forks::without_forks(|| unsafe { _Unwind_Backtrace(visit, (&raw mut addresses).cast()) });
    addresses.retain(|address| *address != 0 && !scope::is_ours(*address));
    addresses
}

/// Returns the file and the function in which `return_address` lies. Returns `None` for a function that its library
/// does not export, or that has been stripped from the program.
pub fn frame(return_address: usize) -> Option<Frame> {
    // Step back into the call instruction: if the call ends its function, the return address lies in the next function.
    let address = return_address - 1;
    // SAFETY: `Dl_info` is plain data. Its names are null or C strings, which stay valid because they belong to a
    // loaded object whose code is on this thread's stack.
    let (file, exported) = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address as _, &mut info);
        let text =
            |name: *const libc::c_char| (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned());
        (text(info.dli_fname)?, text(info.dli_sname))
    };
    // `dladdr` knows only exported functions. For any other address in the program, the symbol table in the program's
    // file is searched.
    let mangled = exported.or_else(|| function_in_program(scope::offset_in_program(address)? as u64))?;
    // `KernelName` is used only to demangle the C++ name.
    Some(Frame { file, line: None, function: KernelName::new(&mangled).demangled })
}

/// Returns the mangled name of the program's function at `offset`. A program exports few of its functions, so the name
/// comes from the symbol table in the program's file.
fn function_in_program(offset: u64) -> Option<String> {
    let file = ReadCache::new(File::open("/proc/self/exe").ok()?);
    let program = ElfFile64::<NativeEndian, _>::parse(&file).ok()?;
    let mut functions = program.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
    let function = functions.find(|symbol| offset >= symbol.address() && offset - symbol.address() < symbol.size())?;
    function.name().ok().map(String::from)
}
