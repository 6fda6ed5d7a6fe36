//! The frames of any thread in CPython 3.10 to 3.15, read without the GIL.
//!
//! Python's functions for reading frames need the GIL, so we copy its structures with `process_vm_readv`, which a
//! process may always use on itself. An unexpected layout then gives no frames, and no crash. A thread's own frames
//! cannot change while it is inside our hook. Another thread's can, and now and then that spoils one sample.

mod arguments;
mod dicts;
mod layout;
mod lines;
mod objects;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute;

use once_cell::race::OnceBox;
use rangeshim_protocol::Frame;

pub use self::arguments::ArgumentSlot;
pub use self::dicts::Table;
pub use self::layout::Layout;
use self::layout::*;
pub use self::objects::{inherits_from, is_alive, locate_string};
use crate::base::memory::{self, BlockReader, WORD};
use crate::loader::scope;

const MOST_FRAMES: usize = 256;
/// The search for the main thread passes at most this many others.
const MOST_THREADS: usize = 4096;

pub enum Interpreter {
    Absent,
    /// The process has a Python whose frames we cannot read: an unsupported version, or a free-threaded build.
    Unknown,
    Known(Python),
}

/// A loaded CPython of a supported version: the offsets of its structures' fields, and those of its functions that we
/// call. None of them needs the GIL.
pub struct Python {
    pub layout: &'static Layout,
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    main_interpreter: Option<extern "C" fn() -> usize>,
    newest_thread: Option<unsafe extern "C" fn(usize) -> usize>,
}

/// A thread that runs Python code, or has done so.
#[derive(Clone, Copy, PartialEq)]
pub struct PythonThread {
    /// The address of its `PyThreadState`, which may since have been freed.
    state: usize,
    /// Its `pthread_t`.
    id: usize,
}

/// One frame of a Python stack, as raw addresses. The addresses of the file's and the function's names are included so
/// that the frame's hash differs from that of a freed code object which had the same address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RunningFrame {
    code: usize,
    /// The offset of the frame's current instruction in its bytecode, in bytes.
    instruction: usize,
    file: usize,
    function: usize,
}

/// Identifies the code of a Python function. See [`RunningFrame`] for why it holds the addresses of the names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Code {
    object: usize,
    file: usize,
    function: usize,
}

/// One frame of the calling thread, whose arguments can be read.
pub struct OwnFrame {
    pub address: usize,
    pub code: Code,
}

impl Code {
    pub fn file(&self, layout: &Layout) -> Option<String> {
        objects::read_string(layout, self.file)
    }

    pub fn function(&self, layout: &Layout) -> Option<String> {
        objects::read_string(layout, self.function)
    }

    /// Returns where this code's frames keep the argument at `position`, if that argument is called `name`.
    pub fn argument(&self, layout: &Layout, position: usize, name: &str) -> Option<ArgumentSlot> {
        ArgumentSlot::find(layout, self.object, position, name)
    }
}

/// Returns the address of the type of each of `objects`, with one system call.
pub fn classes_of(objects: &[usize]) -> Option<Vec<usize>> {
    memory::read_word_of_each(objects, TYPE_OFFSET)
}

/// Returns which Python the process has loaded. This is looked up at the first call, and cached.
pub fn interpreter() -> &'static Interpreter {
    static FOUND: OnceBox<Interpreter> = OnceBox::new();
    FOUND.get_or_init(|| {
        let Some(version) = scope::function_anywhere(c"Py_GetVersion") else { return Box::new(Interpreter::Absent) };
        // Find Python's other functions in the object that has `Py_GetVersion`. The interpreter is `Unknown` if we
        // cannot read the frames of its version or build.
        Box::new(Python::beside(version).map_or(Interpreter::Unknown, Interpreter::Known))
    })
}

/// Returns the pointer-sized word at the offset `at` of `bytes`, or 0 if too few bytes are left.
fn word_at(bytes: &[u8], at: usize) -> usize {
    bytes[at..].first_chunk().copied().map_or(0, usize::from_ne_bytes)
}

impl Python {
    /// Returns the interpreter whose `Py_GetVersion` is at the address `get_version`, or `None` if its version or build
    /// is not supported.
    fn beside(get_version: usize) -> Option<Python> {
        type GetVersion = extern "C" fn() -> *const c_char;
        type IsInitialized = extern "C" fn() -> c_int;
        type ThreadState = extern "C" fn() -> usize;
        type MainInterpreter = extern "C" fn() -> usize;
        type NewestThread = unsafe extern "C" fn(usize) -> usize;
        let function = |name| scope::function_beside(name, get_version);
        // Only a free-threaded build exports this function, and its objects have another layout.
        let is_free_threaded = function(c"_Py_MergeZeroLocalRefcount").is_some();
        if is_free_threaded {
            return None;
        }
        // SAFETY: these are functions of Python's public interface, with its signatures. The version is a static C
        // string.
        unsafe {
            let version = CStr::from_ptr(transmute::<usize, GetVersion>(get_version)());
            Some(Python {
                // `LAYOUTS` has the offsets of the fields that we read, for each supported version.
                layout: LAYOUTS.iter().find(|layout| version.to_bytes().starts_with(layout.version.as_bytes()))?,
                is_initialized: transmute::<usize, IsInitialized>(function(c"Py_IsInitialized")?),
                thread_state: transmute::<usize, ThreadState>(function(c"PyGILState_GetThisThreadState")?),
                main_interpreter: function(c"PyInterpreterState_Main")
                    .map(|it| transmute::<usize, MainInterpreter>(it)),
                newest_thread: function(c"PyInterpreterState_ThreadHead")
                    .map(|it| transmute::<usize, NewestThread>(it)),
            })
        }
    }

    /// Returns the calling thread, if Python knows it.
    pub fn this_thread(&self) -> Option<PythonThread> {
        let state = if (self.is_initialized)() != 0 { (self.thread_state)() } else { 0 };
        // SAFETY: `pthread_self` has no preconditions.
        (state != 0).then(|| PythonThread { state, id: unsafe { libc::pthread_self() } as usize })
    }

    /// Returns Python's main thread, which is its oldest.
    pub fn main_thread(&self) -> Option<PythonThread> {
        let interpreter = if (self.is_initialized)() != 0 { self.main_interpreter?() } else { 0 };
        if interpreter == 0 {
            return None;
        }
        // SAFETY: the function reads one field of the main interpreter, which Python frees only at the end of its
        // finalisation, long after `Py_IsInitialized` has become false.
        let newest = unsafe { self.newest_thread?(interpreter) };
        let older = |state: &usize| memory::read_word(state.wrapping_add(OLDER_THREAD_OFFSET)).filter(|it| *it != 0);
        let state = std::iter::successors(Some(newest), older).take(MOST_THREADS).last()?;
        Some(PythonThread { state, id: memory::read_word(state.wrapping_add(self.layout.thread_id))? })
    }

    /// Returns the Python frames of `thread`, innermost first, or `None` if they cannot be read. The list is empty if
    /// the thread is running no Python code.
    pub fn running_frames(&self, thread: PythonThread) -> Option<Vec<RunningFrame>> {
        self.walk_frames(thread, &mut BlockReader::default(), |_| {})
    }

    /// Returns the Python frames of the calling thread, innermost first. `reader` is left with copies of the frames,
    /// from which their arguments can be read.
    pub fn own_frames(&self, reader: &mut BlockReader) -> Option<Vec<OwnFrame>> {
        let mut addresses = Vec::new();
        let running = self.walk_frames(self.this_thread()?, reader, |address| addresses.push(address))?;
        let own_frame = |(address, frame): (usize, RunningFrame)| OwnFrame {
            address,
            code: Code { object: frame.code, file: frame.file, function: frame.function },
        };
        Some(addresses.into_iter().zip(running).map(own_frame).collect())
    }

    /// Does the work of [`Python::running_frames`], and gives `note_address` the address of each frame that it returns.
    fn walk_frames(
        &self,
        thread: PythonThread,
        reader: &mut BlockReader,
        mut note_address: impl FnMut(usize),
    ) -> Option<Vec<RunningFrame>> {
        let layout = self.layout;
        let mut running = Vec::new();
        let mut frame = self.innermost_frame(thread, reader)?;
        // Each frame is copied up to the last field that we use, which is `instruction` or the one-byte `owner`.
        let bytes_needed = (layout.instruction + WORD).max(layout.owner.map_or(0, |offset| offset + 1));
        let mut frame_bytes = vec![0; bytes_needed];
        for _ in 0..MOST_FRAMES {
            if frame == 0 {
                break;
            }
            if !reader.read(frame, &mut frame_bytes) {
                return None;
            }
            // From Python 3.12 on, a frame's `owner` byte marks those frames that run no Python code, and only show
            // where C called into the interpreter.
            let is_entry_from_c = layout.owner.is_some_and(|offset| frame_bytes[offset] >= FIRST_C_OWNER);
            if !is_entry_from_c {
                running.push(self.decode_frame(&frame_bytes));
                note_address(frame);
            }
            // Step to the calling frame. Its address is 0 after the outermost frame.
            frame = word_at(&frame_bytes, layout.previous);
        }
        // A stack deeper than `MOST_FRAMES` is cut short. If that leaves no frame, the result is `None`, since an empty
        // list would mean that the thread runs no Python code.
        if frame != 0 && running.is_empty() {
            return None;
        }
        self.add_addresses_of_names(running)
    }

    /// Returns the address of the innermost Python frame of `thread`, or 0 if it has none. Returns `None` if its
    /// `PyThreadState` has been freed, or does not have the expected layout.
    fn innermost_frame(&self, thread: PythonThread, reader: &mut BlockReader) -> Option<usize> {
        let mut read_word = |address: usize, offset: usize| reader.read_word(address.wrapping_add(offset));
        if read_word(thread.state, self.layout.thread_id)? != thread.id {
            return None;
        }
        self.layout.to_frame.iter().try_fold(thread.state, |address, offset| read_word(address, *offset))
    }

    /// Picks the code object and the instruction out of `frame_bytes`, a copy of the first bytes of a Python frame.
    fn decode_frame(&self, frame_bytes: &[u8]) -> RunningFrame {
        let layout = self.layout;
        let code = word_at(frame_bytes, layout.code) & !POINTER_FLAGS;
        // From Python 3.11 on, a frame holds a pointer into the bytecode, which lies inside the code object. In 3.10 it
        // holds a 32-bit index.
        let pointer_or_index = word_at(frame_bytes, layout.instruction);
        let instruction = match layout.instructions {
            Some(bytecode_offset) => pointer_or_index.wrapping_sub(code).wrapping_sub(bytecode_offset),
            None => BYTES_PER_INSTRUCTION * (pointer_or_index as u32 as usize),
        };
        RunningFrame { code, instruction, file: 0, function: 0 }
    }

    /// Fills in the `file` and the `function` of each frame, from its code object.
    fn add_addresses_of_names(&self, mut running: Vec<RunningFrame>) -> Option<Vec<RunningFrame>> {
        // In a code object, the pointer to the file's name is followed by the pointer to the function's name.
        let addresses = Vec::from_iter(running.iter().map(|frame| frame.code.wrapping_add(self.layout.file)));
        let mut pointers = vec![[0; 2 * WORD]; running.len()];
        if !running.is_empty() && !memory::read_each(&addresses, &mut pointers) {
            return None;
        }
        for (frame, pointers) in running.iter_mut().zip(&pointers) {
            frame.file = word_at(pointers, 0);
            frame.function = word_at(pointers, WORD);
        }
        Some(running)
    }

    /// Looks up the file, line and function of a frame. Returns `None` if they cannot be read, and `Some(None)` for a
    /// frame that has no line, which stacks leave out.
    pub fn resolve(&self, &RunningFrame { code, instruction, file, function }: &RunningFrame) -> Option<Option<Frame>> {
        let layout = self.layout;
        let file = objects::read_string(layout, file)?;
        let function = objects::read_string(layout, function)?;
        if !objects::has_type(code, c"code") {
            return None;
        }
        // The shim frame that CPython puts around a call of `__init__` has the same name for its file and its function.
        if file == function {
            return Some(None);
        }
        let first_line = memory::read_word(code + layout.first_line)? as u32;
        let table = objects::read_bytes(memory::read_word(code + layout.line_table)?)?;
        let line = match layout.instructions {
            Some(_) => lines::in_locations(&table, first_line, instruction),
            None => lines::in_pairs(&table, first_line, instruction),
        };
        Some(line.map(|line| Frame { file, line: Some(line), function }))
    }
}
