//! The calling thread's frames in CPython 3.10 to 3.14, read without the GIL.
//!
//! A thread's own frames cannot change while the thread is inside our hook. Python's functions for reading frames need
//! the GIL, so we read its structures directly, with `process_vm_readv`. An unexpected layout then gives no frames, and
//! no crash.

use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute;

use once_cell::race::OnceBox;
use rangeshim_protocol::Frame;

use crate::base::memory;
use crate::loader::scope;

const MOST_FRAMES: usize = 256;
const LONGEST_NAME: usize = 4096;

/// The byte offsets of the fields that we read in one CPython version's structures, taken from its headers. They are
/// the same on x86_64 and aarch64.
struct Layout {
    version: &'static str,
    /// The offsets of the chain of pointers that leads from a `PyThreadState` to its innermost frame.
    to_frame: &'static [usize],
    /// The offset, in a `PyThreadState`, of the thread's `pthread_t`.
    thread_id: usize,
    /// The offset, in a frame, of the pointer to the caller's frame.
    previous: usize,
    /// The offset, in a frame, of the pointer to its code object.
    code: usize,
    /// The offset, in a frame, of its current instruction: an index in 3.10, and a pointer in later versions.
    instruction: usize,
    /// The offset, in a frame, of the byte that says who owns the frame. See [`FIRST_C_OWNER`].
    owner: Option<usize>,
    /// The offset, in a code object, of the pointer to its file's name. The pointer to its function's name comes next.
    file: usize,
    /// The offset, in a code object, of its bytecode. It is `None` in 3.10, where frames hold an index and no pointer.
    instructions: Option<usize>,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`, after which a string's characters lie.
    string_headers: [usize; 2],
}

/// If the `owner` field of a CPython frame is at least this, the frame runs no Python code, and only marks where C code
/// called into the interpreter.
const FIRST_C_OWNER: u8 = 3;
/// From Python 3.14 on, these low bits of a frame's pointer to its code object are tag bits, and must be masked off.
const POINTER_FLAGS: usize = 0b11;
const BYTES_PER_INSTRUCTION: usize = 2;
const WORD: usize = size_of::<usize>();

#[rustfmt::skip]
const LAYOUTS: [Layout; 5] = [
    Layout { version: "3.10.", to_frame: &[24], thread_id: 176, previous: 24, code: 32, instruction: 96, owner: None, file: 104, instructions: None, string_headers: [48, 72] },
    Layout { version: "3.11.", to_frame: &[56, 8], thread_id: 152, previous: 48, code: 32, instruction: 56, owner: None, file: 112, instructions: Some(184), string_headers: [48, 72] },
    Layout { version: "3.12.", to_frame: &[56, 0], thread_id: 136, previous: 8, code: 0, instruction: 56, owner: Some(70), file: 112, instructions: Some(192), string_headers: [40, 56] },
    Layout { version: "3.13.", to_frame: &[72], thread_id: 152, previous: 8, code: 0, instruction: 56, owner: Some(70), file: 112, instructions: Some(200), string_headers: [40, 56] },
    Layout { version: "3.14.", to_frame: &[72], thread_id: 152, previous: 8, code: 0, instruction: 56, owner: Some(74), file: 112, instructions: Some(208), string_headers: [40, 56] },
];

/// The offset of `ob_type` in a `PyObject`, which is the same in every supported version of Python.
const TYPE_OFFSET: usize = 8;
/// The offset of `tp_name` in a `PyTypeObject`.
const TYPE_NAME_OFFSET: usize = 24;
/// The offset of a Python string's length, which counts characters.
const STRING_LENGTH_OFFSET: usize = 16;
/// The offset of a Python string's `state` bit field.
const STRING_STATE_OFFSET: usize = 32;

pub enum Interpreter {
    Absent,
    /// The process has a Python whose frames we cannot read: an unsupported version, or a free-threaded build.
    Unknown,
    Known(Python),
}

/// A loaded CPython of a supported version: the offsets of its structures' fields, and three of its functions that need
/// no GIL.
pub struct Python {
    layout: &'static Layout,
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    line_at: unsafe extern "C" fn(usize, c_int) -> c_int,
}

/// One frame of a Python stack, as raw addresses. The addresses of the file's and the function's names are included so
/// that the frame's hash differs from that of a freed code object which had the same address.
#[derive(Hash)]
pub struct RunningFrame {
    code: usize,
    /// The offset of the frame's current instruction in its bytecode, in bytes.
    instruction: usize,
    file: usize,
    function: usize,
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

/// Whether the memory at `object` holds a Python object whose type is called `name`.
fn has_type(object: usize, name: &CStr) -> bool {
    // This follows `object->ob_type->tp_name`. `memory` fails on a bad address instead of crashing.
    let Some(type_object) = memory::read_word(object.wrapping_add(TYPE_OFFSET)) else { return false };
    let Some(type_name) = memory::read_word(type_object.wrapping_add(TYPE_NAME_OFFSET)) else { return false };
    let mut found = vec![0; name.count_bytes() + 1];
    memory::read(type_name, &mut found) && found == name.to_bytes_with_nul()
}

impl Python {
    /// Returns the interpreter whose `Py_GetVersion` is at the address `get_version`, or `None` if its version or build
    /// is not supported.
    fn beside(get_version: usize) -> Option<Python> {
        type GetVersion = extern "C" fn() -> *const c_char;
        type IsInitialized = extern "C" fn() -> c_int;
        type ThreadState = extern "C" fn() -> usize;
        type LineAt = unsafe extern "C" fn(usize, c_int) -> c_int;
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
                line_at: transmute::<usize, LineAt>(function(c"PyCode_Addr2Line")?),
            })
        }
    }

    /// Returns the calling thread's Python frames, innermost first, or `None` if they cannot be read. The list is empty
    /// for a thread that runs no Python code.
    pub fn running_frames(&self) -> Option<Vec<RunningFrame>> {
        let layout = self.layout;
        let mut running = Vec::new();
        let mut frame = self.innermost_frame()?;
        // Work out how many bytes of each Python frame to copy: up to the last field that we use, which is
        // `instruction` or the one-byte `owner`. `layout` has the fields' offsets in this version of Python. Frames are
        // copied, and not read in place, so that a bad address gives an error and no crash.
        let bytes_needed = (layout.instruction + WORD).max(layout.owner.map_or(0, |offset| offset + 1));
        let mut frame_bytes = vec![0; bytes_needed];
        for _ in 0..MOST_FRAMES {
            if frame == 0 {
                break;
            }
            if !memory::read(frame, &mut frame_bytes) {
                return None;
            }
            // Step to the calling frame. Its address is 0 after the outermost frame.
            frame = word_at(&frame_bytes, layout.previous);
            // From Python 3.12 on, a frame's `owner` byte marks those frames that run no Python code, and only show
            // where C called into the interpreter.
            let is_entry_from_c = layout.owner.is_some_and(|offset| frame_bytes[offset] >= FIRST_C_OWNER);
            if !is_entry_from_c {
                running.push(self.decode_frame(&frame_bytes)?);
            }
        }
        // A stack deeper than `MOST_FRAMES` is cut short. If that leaves no frame, the result is `None`, since an empty
        // list would mean that the thread runs no Python code.
        let reached_outermost = frame == 0;
        (reached_outermost || !running.is_empty()).then_some(running)
    }

    /// Returns the address of the calling thread's innermost Python frame, or 0 if the thread has none. Returns `None`
    /// if the thread's `PyThreadState` does not have the expected layout.
    fn innermost_frame(&self) -> Option<usize> {
        // These call `Py_IsInitialized` and `PyGILState_GetThisThreadState`, neither of which needs the GIL.
        let state = if (self.is_initialized)() != 0 { (self.thread_state)() } else { 0 };
        if state == 0 {
            return Some(0);
        }
        // SAFETY: `pthread_self` has no preconditions.
        let this_thread = unsafe { libc::pthread_self() } as usize;
        // Check that this Python's structures are laid out as we expect: the thread state must hold this thread's
        // `pthread_t` at the expected offset.
        if memory::read_word(state + self.layout.thread_id)? != this_thread {
            return None;
        }
        // `to_frame` has the offsets of the chain of pointers that leads from the thread state to the frame.
        self.layout.to_frame.iter().try_fold(state, |address, offset| memory::read_word(address.wrapping_add(*offset)))
    }

    /// Picks out of `frame_bytes`, a copy of the first bytes of a Python frame, where that frame is: the address of its
    /// code object, its offset in the bytecode, and the addresses of the `str` objects that name its file and its
    /// function. Returns `None` if the code object cannot be read.
    fn decode_frame(&self, frame_bytes: &[u8]) -> Option<RunningFrame> {
        let layout = self.layout;
        // Read the frame's pointer to its code object. From Python 3.14 on, the pointer's low bits are tags, so they
        // are masked off.
        let code = word_at(frame_bytes, layout.code) & !POINTER_FLAGS;
        // In a code object, the pointer to the file's name is followed by the pointer to the function's name.
        let mut name_pointers = [0; 2 * WORD];
        if !memory::read(code.wrapping_add(layout.file), &mut name_pointers) {
            return None;
        }
        // Read the frame's current instruction, to turn it into a byte offset in the bytecode. From Python 3.11 on, a
        // frame holds a pointer into the bytecode, which lies inside the code object. In 3.10 it holds a 32-bit index.
        let pointer_or_index = word_at(frame_bytes, layout.instruction);
        let instruction = match layout.instructions {
            Some(bytecode_offset) => pointer_or_index.wrapping_sub(code).wrapping_sub(bytecode_offset),
            None => BYTES_PER_INSTRUCTION * (pointer_or_index as u32 as usize),
        };
        Some(RunningFrame {
            code,
            instruction,
            file: word_at(&name_pointers, 0),
            function: word_at(&name_pointers, WORD),
        })
    }

    /// Looks up the file, line and function of each frame, and leaves out frames that have no line. Returns `None` if
    /// any frame's names or code object cannot be read. `running` must be what [`Python::running_frames`] has just
    /// returned on this thread.
    pub fn resolve_frames(&self, running: &[RunningFrame]) -> Option<Vec<Frame>> {
        let mut frames = Vec::new();
        for &RunningFrame { code, instruction, file, function } in running {
            let file = self.read_string(file)?;
            let function = self.read_string(function)?;
            // `PyCode_Addr2Line` could crash on anything but a code object of a running interpreter.
            if !has_type(code, c"code") || (self.is_initialized)() == 0 {
                return None;
            }
            // Skip the shim frame that CPython puts around a call of `__init__`. It has no line, and is recognised by
            // having the same name for its file and its function.
            if file == function {
                continue;
            }
            // Convert the frame's byte offset in its bytecode to the `int` that `PyCode_Addr2Line` takes. That function
            // gives the line number, or a value below 1 if there is no line.
            let Ok(offset) = c_int::try_from(instruction) else { continue };
            // SAFETY: `code` is a code object, which a frame of this thread keeps alive. `PyCode_Addr2Line` needs no
            // GIL: it only reads the code object's line table, and Python itself calls it without the GIL after a
            // crash.
            if let Ok(line @ 1..) = u32::try_from(unsafe { (self.line_at)(code, offset) }) {
                frames.push(Frame { file, line: Some(line), function });
            }
        }
        Some(frames)
    }

    /// Returns the text of the Python `str` at the address `object`, cut to [`LONGEST_NAME`] characters. Returns `None`
    /// for anything but a compact string, whose characters follow its header.
    fn read_string(&self, object: usize) -> Option<String> {
        let length = memory::read_word(object.wrapping_add(STRING_LENGTH_OFFSET))?;
        // The bits of `state`, lowest first: interned (2), bytes per character (3), compact (1), ASCII (1).
        let state = memory::read_word(object.wrapping_add(STRING_STATE_OFFSET))?;
        let bytes_per_character = state >> 2 & 0b111;
        let is_compact = state >> 5 & 1 != 0;
        let is_ascii = state >> 6 & 1 != 0;
        if !has_type(object, c"str") || !is_compact || ![1, 2, 4].contains(&bytes_per_character) {
            return None;
        }
        let [ascii_header, unicode_header] = self.layout.string_headers;
        let header_size = if is_ascii { ascii_header } else { unicode_header };
        let mut bytes = vec![0; length.min(LONGEST_NAME) * bytes_per_character];
        if !memory::read(object + header_size, &mut bytes) {
            return None;
        }
        let little_endian = |unit: &[u8]| unit.iter().rev().fold(0, |point, byte| point << 8 | u32::from(*byte));
        let code_points = bytes.chunks(bytes_per_character).map(little_endian);
        Some(code_points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
    }
}
