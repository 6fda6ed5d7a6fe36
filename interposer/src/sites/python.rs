//! The calling thread's frames in CPython 3.10 to 3.14, read without the GIL.
//!
//! A thread's own frames cannot change while it is inside our hook. Python's functions for them need the GIL, so its
//! structures are read instead, through the kernel: a layout other than the expected one gives no frames, and no fault.

use std::ffi::{CStr, c_char, c_int};

use once_cell::race::OnceBox;
use rangeshim_protocol::Frame;

use crate::base::memory;
use crate::loader::scope;

const MOST_FRAMES: usize = 256;
const LONGEST_NAME: usize = 4096;

/// Offsets in one version's structures, from its headers. They are the same on x86_64 and aarch64.
struct Layout {
    version: &'static str,
    /// The pointers that lead from a `PyThreadState` to its innermost frame.
    to_frame: &'static [usize],
    thread_id: usize,
    /// In a frame: its caller, its code object, and its place in that.
    previous: usize,
    code: usize,
    instruction: usize,
    /// In a frame, the byte that is 3 or more if it only marks an entry from C.
    owner: Option<usize>,
    /// In a code object: its file's name, which its function's follows, and its instructions if a frame points into those.
    file: usize,
    instructions: Option<usize>,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`, after which a string's characters lie.
    string_headers: [usize; 2],
}

#[rustfmt::skip]
const LAYOUTS: [Layout; 5] = [
    Layout { version: "3.10.", to_frame: &[24], thread_id: 176, previous: 24, code: 32, instruction: 96, owner: None, file: 104, instructions: None, string_headers: [48, 72] },
    Layout { version: "3.11.", to_frame: &[56, 8], thread_id: 152, previous: 48, code: 32, instruction: 56, owner: None, file: 112, instructions: Some(184), string_headers: [48, 72] },
    Layout { version: "3.12.", to_frame: &[56, 0], thread_id: 136, previous: 8, code: 0, instruction: 56, owner: Some(70), file: 112, instructions: Some(192), string_headers: [40, 56] },
    Layout { version: "3.13.", to_frame: &[72], thread_id: 152, previous: 8, code: 0, instruction: 56, owner: Some(70), file: 112, instructions: Some(200), string_headers: [40, 56] },
    Layout { version: "3.14.", to_frame: &[72], thread_id: 152, previous: 8, code: 0, instruction: 56, owner: Some(74), file: 112, instructions: Some(208), string_headers: [40, 56] },
];

/// In every version: an object's type, a type's name, and a string's length and flags.
const TYPE_OFFSET: usize = 8;
const TYPE_NAME_OFFSET: usize = 24;
const STRING_LENGTH_OFFSET: usize = 16;
const STRING_STATE_OFFSET: usize = 32;

pub enum Interpreter {
    Absent,
    /// Another version, or a free-threaded build.
    Unknown,
    Known(Python),
}

/// None of these functions needs the GIL.
pub struct Python {
    layout: &'static Layout,
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    line_at: unsafe extern "C" fn(usize, c_int) -> c_int,
}

/// A frame that is running. Its names tell it from code that had the same address earlier.
#[derive(Hash)]
pub struct RunningFrame {
    code: usize,
    /// In bytes.
    instruction: usize,
    file: usize,
    function: usize,
}

pub fn interpreter() -> &'static Interpreter {
    static FOUND: OnceBox<Interpreter> = OnceBox::new();
    FOUND.get_or_init(|| {
        let Some(version) = scope::function_anywhere(c"Py_GetVersion") else { return Box::new(Interpreter::Absent) };
        Box::new(Python::beside(version).map_or(Interpreter::Unknown, Interpreter::Known))
    })
}

fn word_at(bytes: &[u8], at: usize) -> usize {
    bytes[at..].first_chunk().copied().map_or(0, usize::from_ne_bytes)
}

fn has_type(object: usize, name: &CStr) -> bool {
    let mut found = vec![0; name.count_bytes() + 1];
    let address = memory::read_word(object.wrapping_add(TYPE_OFFSET))
        .and_then(|it| memory::read_word(it.wrapping_add(TYPE_NAME_OFFSET)));
    address.is_some_and(|address| memory::read(address, &mut found)) && found == name.to_bytes_with_nul()
}

impl Python {
    /// The interpreter whose `Py_GetVersion` is at this address.
    fn beside(version: usize) -> Option<Python> {
        let is_free_threaded = scope::function_beside(c"_Py_MergeZeroLocalRefcount", version).is_some();
        let function = |name| scope::function_beside(name, version).filter(|_| !is_free_threaded);
        // SAFETY: these are functions of Python's public interface, with its signatures. The version is a static C string.
        unsafe {
            let text = CStr::from_ptr(std::mem::transmute::<usize, extern "C" fn() -> *const c_char>(version)());
            Some(Python {
                layout: LAYOUTS.iter().find(|layout| text.to_bytes().starts_with(layout.version.as_bytes()))?,
                is_initialized: std::mem::transmute::<usize, extern "C" fn() -> c_int>(function(c"Py_IsInitialized")?),
                thread_state: std::mem::transmute::<usize, extern "C" fn() -> usize>(function(
                    c"PyGILState_GetThisThreadState",
                )?),
                line_at: std::mem::transmute::<usize, unsafe extern "C" fn(usize, c_int) -> c_int>(function(
                    c"PyCode_Addr2Line",
                )?),
            })
        }
    }

    /// This thread's frames, innermost first; `None` if they cannot be read.
    pub fn running_frames(&self) -> Option<Vec<RunningFrame>> {
        let (layout, mut running) = (self.layout, Vec::new());
        let state = if (self.is_initialized)() != 0 { (self.thread_state)() } else { 0 };
        if state == 0 {
            return Some(running);
        }
        // SAFETY: `pthread_self` has no preconditions.
        if memory::read_word(state + layout.thread_id)? != unsafe { libc::pthread_self() } as usize {
            return None;
        }
        let mut frame =
            layout.to_frame.iter().try_fold(state, |at, offset| memory::read_word(at.wrapping_add(*offset)))?;
        let mut bytes = vec![0; (layout.instruction + 8).max(layout.owner.map_or(0, |at| at + 1))];
        for _ in 0..MOST_FRAMES {
            if frame == 0 {
                break;
            }
            memory::read(frame, &mut bytes).then_some(())?;
            frame = word_at(&bytes, layout.previous);
            if layout.owner.is_some_and(|at| bytes[at] >= 3) {
                continue;
            }
            // From 3.14 on, the low bits of the pointer are flags.
            let (code, place, mut names) =
                (word_at(&bytes, layout.code) & !3, word_at(&bytes, layout.instruction), [0; 16]);
            memory::read(code.wrapping_add(layout.file), &mut names).then_some(())?;
            let instruction = match layout.instructions {
                Some(start) => place.wrapping_sub(code).wrapping_sub(start),
                None => 2 * (place as u32 as usize),
            };
            running.push(RunningFrame { code, instruction, file: word_at(&names, 0), function: word_at(&names, 8) });
        }
        (frame == 0 || !running.is_empty()).then_some(running)
    }

    /// The names and lines of what [`Python::running_frames`] has just given on this thread.
    pub fn resolve_frames(&self, running: &[RunningFrame]) -> Option<Vec<Frame>> {
        let mut frames = Vec::new();
        for &RunningFrame { code, instruction, file, function } in running {
            let (file, function) = (self.read_string(file)?, self.read_string(function)?);
            if !has_type(code, c"code") || (self.is_initialized)() == 0 {
                return None;
            }
            // Python's own frames around a constructor have no line.
            let Some(offset) = c_int::try_from(instruction).ok().filter(|_| file != function) else { continue };
            // SAFETY: it is a code object, which a frame of this thread keeps alive. The function only reads its
            // table of lines, and Python calls it without the GIL too, to print a stack after a crash.
            if let Ok(line @ 1..) = u32::try_from(unsafe { (self.line_at)(code, offset) }) {
                frames.push(Frame { file, line: Some(line), function });
            }
        }
        Some(frames)
    }

    fn read_string(&self, object: usize) -> Option<String> {
        let (length, state) = (
            memory::read_word(object.wrapping_add(STRING_LENGTH_OFFSET))?,
            memory::read_word(object.wrapping_add(STRING_STATE_OFFSET))?,
        );
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state >> 5 & 1 != 0, state >> 6 & 1 != 0);
        if !has_type(object, c"str") || !is_compact || ![1, 2, 4].contains(&width) {
            return None;
        }
        let mut bytes = vec![0; length.min(LONGEST_NAME) * width];
        memory::read(object + self.layout.string_headers[usize::from(!is_ascii)], &mut bytes).then_some(())?;
        let points =
            bytes.chunks(width).map(|unit| unit.iter().rev().fold(0, |point, byte| point << 8 | u32::from(*byte)));
        Some(points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
    }
}
