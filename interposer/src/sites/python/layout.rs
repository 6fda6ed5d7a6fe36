//! Where CPython 3.10 to 3.15 keep the fields that we read.

/// The byte offsets of the fields that we read in one CPython version's structures, taken from its headers. They are
/// the same on x86_64 and aarch64.
pub struct Layout {
    pub version: &'static str,
    /// The offsets of the chain of pointers that leads from a `PyThreadState` to its innermost frame.
    pub to_frame: &'static [usize],
    /// The offset, in a `PyThreadState`, of the thread's `pthread_t`.
    pub thread_id: usize,
    /// The offset, in a frame, of the pointer to the caller's frame.
    pub previous: usize,
    /// The offset, in a frame, of the pointer to its code object.
    pub code: usize,
    /// The offset, in a frame, of its current instruction: an index in 3.10, and a pointer in later versions.
    pub instruction: usize,
    /// The offset, in a frame, of the byte that says who owns the frame. See [`FIRST_C_OWNER`].
    pub owner: Option<usize>,
    /// The offset, in a code object, of the pointer to its file's name. The pointer to its function's name comes next.
    pub file: usize,
    /// The offset, in a code object, of its bytecode. It is `None` in 3.10, where frames hold an index and no pointer.
    pub instructions: Option<usize>,
    /// The offset, in a code object, of the number of its first line.
    pub first_line: usize,
    /// The offset, in a code object, of the pointer to its table of lines.
    pub line_table: usize,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`, after which a string's characters lie.
    pub string_headers: [usize; 2],
}

/// If the `owner` field of a CPython frame is at least this, the frame runs no Python code, and only marks where C code
/// called into the interpreter.
pub const FIRST_C_OWNER: u8 = 3;
/// From Python 3.14 on, these low bits of a frame's pointer to its code object are tag bits, and must be masked off.
pub const POINTER_FLAGS: usize = 0b11;
pub const BYTES_PER_INSTRUCTION: usize = 2;
pub const WORD: usize = size_of::<usize>();

#[rustfmt::skip]
pub const LAYOUTS: [Layout; 6] = [
    Layout { version: "3.10.", to_frame: &[24], thread_id: 176, previous: 24, code: 32, instruction: 96, owner: None, file: 104, instructions: None, first_line: 40, line_table: 120, string_headers: [48, 72] },
    Layout { version: "3.11.", to_frame: &[56, 8], thread_id: 152, previous: 48, code: 32, instruction: 56, owner: None, file: 112, instructions: Some(184), first_line: 72, line_table: 136, string_headers: [48, 72] },
    Layout { version: "3.12.", to_frame: &[56, 0], thread_id: 136, previous: 8, code: 0, instruction: 56, owner: Some(70), file: 112, instructions: Some(192), first_line: 68, line_table: 136, string_headers: [40, 56] },
    Layout { version: "3.13.", to_frame: &[72], thread_id: 152, previous: 8, code: 0, instruction: 56, owner: Some(70), file: 112, instructions: Some(200), first_line: 68, line_table: 136, string_headers: [40, 56] },
    Layout { version: "3.14.", to_frame: &[72], thread_id: 152, previous: 8, code: 0, instruction: 56, owner: Some(74), file: 112, instructions: Some(208), first_line: 68, line_table: 136, string_headers: [40, 56] },
    Layout { version: "3.15.", to_frame: &[72], thread_id: 176, previous: 8, code: 0, instruction: 56, owner: Some(74), file: 112, instructions: Some(208), first_line: 68, line_table: 136, string_headers: [40, 56] },
];

/// The offset of `ob_type` in a `PyObject`, which is the same in every supported version of Python.
pub const TYPE_OFFSET: usize = 8;
/// The offset of `tp_name` in a `PyTypeObject`.
pub const TYPE_NAME_OFFSET: usize = 24;
/// The offset of a Python string's length, which counts characters.
pub const STRING_LENGTH_OFFSET: usize = 16;
/// The offset of a Python string's `state` bit field.
pub const STRING_STATE_OFFSET: usize = 32;

/// The offset of `ob_size` in a `bytes` object.
pub const BYTES_LENGTH_OFFSET: usize = 16;
/// The offset of the content of a `bytes` object.
pub const BYTES_CONTENT_OFFSET: usize = 32;
/// The offset, in a `PyThreadState`, of the pointer to the state of the next older thread.
pub const OLDER_THREAD_OFFSET: usize = 8;
