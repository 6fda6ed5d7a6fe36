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
    /// The offset, in a frame, of its array of local variables, which begins with the arguments.
    pub locals: usize,
    /// The offset, in a code object, of the 32-bit number of its positional arguments.
    pub argument_count: usize,
    /// The offset, in a code object, of the pointer to the tuple of the names of its local variables.
    pub local_names: usize,
    pub cells: Cells,
    /// The offset, in a tuple, of its first item.
    pub tuple_items: usize,
    pub dict_keys: DictKeys,
    /// The offset, in a `PyDictValues`, of its first value.
    pub dict_values: usize,
    pub attributes: Attributes,
    /// The offset, in a `PyHeapTypeObject`, of the pointer to the keys that the class's instances share.
    pub shared_keys: usize,
}

/// Where a frame keeps an argument that an inner function uses. Such an argument lives in a cell object.
pub enum Cells {
    /// The cells follow the frame's other local variables. The fields are the offsets, in a code object, of the 32-bit
    /// number of those variables and of the pointer to the tuple of the cells' names.
    AfterLocals { local_count: usize, names: usize },
    /// The cell takes the argument's place. The field is the offset, in a code object, of the pointer to a `bytes`
    /// object that has [`CELL_KIND`] set for each such variable.
    InPlace { kinds: usize },
}

/// The form of a `PyDictKeysObject`, which is a header, a hash table of indices, and then the entries.
pub enum DictKeys {
    /// The header holds the number of the hash table's slots. Every entry has a hash, a key and a value.
    Sized,
    /// The header holds the logarithm of the hash table's size in bytes. Entries whose keys are all strings have no
    /// hash.
    Logarithmic,
}

/// Where an instance of a Python class keeps its attributes. From 3.11 on, an instance has a dict only once something
/// asks for it. Until then it has just an array of values, whose keys its class holds.
pub enum Attributes {
    /// Always in a dict, whose pointer is at the offset that the class gives.
    Dict,
    /// Before the object are a pointer to the values and a pointer to the dict. One of them is null.
    TwoPointers,
    /// Before the object is one pointer. If it is odd, it points one byte before the values, and otherwise to the dict.
    TaggedPointer,
    /// Before the object is a pointer to the dict. If that is null, the values follow the object.
    Inline,
}

/// If the `owner` field of a CPython frame is at least this, the frame runs no Python code, and only marks where C code
/// called into the interpreter.
pub const FIRST_C_OWNER: u8 = 3;
/// From Python 3.14 on, these low bits of a frame's pointers to its code object and to its local variables are tag
/// bits, and must be masked off.
pub const POINTER_FLAGS: usize = 0b11;
pub const BYTES_PER_INSTRUCTION: usize = 2;

/// Each version after the first lists only what differs from the one before it.
pub const LAYOUTS: [Layout; 6] = [V3_10, V3_11, V3_12, V3_13, V3_14, V3_15];

const V3_10: Layout = Layout {
    version: "3.10.",
    to_frame: &[24],
    thread_id: 176,
    previous: 24,
    code: 32,
    instruction: 96,
    owner: None,
    file: 104,
    instructions: None,
    first_line: 40,
    line_table: 120,
    string_headers: [48, 72],
    locals: 352,
    argument_count: 16,
    local_names: 72,
    cells: Cells::AfterLocals { local_count: 28, names: 88 },
    tuple_items: 24,
    dict_keys: DictKeys::Sized,
    dict_values: 0,
    attributes: Attributes::Dict,
    shared_keys: 872,
};

const V3_11: Layout = Layout {
    version: "3.11.",
    to_frame: &[56, 8],
    thread_id: 152,
    previous: 48,
    instruction: 56,
    file: 112,
    instructions: Some(184),
    first_line: 72,
    line_table: 136,
    locals: 72,
    argument_count: 56,
    local_names: 96,
    cells: Cells::InPlace { kinds: 104 },
    dict_keys: DictKeys::Logarithmic,
    attributes: Attributes::TwoPointers,
    ..V3_10
};

const V3_12: Layout = Layout {
    version: "3.12.",
    to_frame: &[56, 0],
    thread_id: 136,
    previous: 8,
    code: 0,
    owner: Some(70),
    instructions: Some(192),
    first_line: 68,
    string_headers: [40, 56],
    argument_count: 52,
    attributes: Attributes::TaggedPointer,
    shared_keys: 880,
    ..V3_11
};

const V3_13: Layout = Layout {
    version: "3.13.",
    to_frame: &[72],
    thread_id: 152,
    instructions: Some(200),
    dict_values: 8,
    attributes: Attributes::Inline,
    ..V3_12
};

const V3_14: Layout =
    Layout { version: "3.14.", owner: Some(74), instructions: Some(208), locals: 80, tuple_items: 32, ..V3_13 };

const V3_15: Layout = Layout { version: "3.15.", thread_id: 176, shared_keys: 888, ..V3_14 };

/// The offset of `ob_type` in a `PyObject`, which is the same in every supported version of Python.
pub const TYPE_OFFSET: usize = 8;
/// The offset of `tp_name` in a `PyTypeObject`.
pub const TYPE_NAME_OFFSET: usize = 24;
/// The offset of `tp_basicsize` in a `PyTypeObject`.
pub const TYPE_SIZE_OFFSET: usize = 32;
/// The offset of `tp_flags` in a `PyTypeObject`.
pub const TYPE_FLAGS_OFFSET: usize = 168;
/// The offset of `tp_dictoffset` in a `PyTypeObject`.
pub const TYPE_DICT_OFFSET: usize = 288;
/// The offset of `tp_mro` in a `PyTypeObject`: the tuple of the class and all its base classes.
pub const TYPE_BASES_OFFSET: usize = 344;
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

/// The offset of `ob_size` in a tuple.
pub const TUPLE_LENGTH_OFFSET: usize = 16;
/// The offset of `ob_ref` in a cell.
pub const CELL_CONTENT_OFFSET: usize = 16;
/// CPython's `CO_FAST_CELL`.
pub const CELL_KIND: u8 = 0x40;

/// The offset of `ma_keys` in a dict. `ma_values` comes next, and is null if the values lie beside the keys.
pub const DICT_KEYS_OFFSET: usize = 32;
/// The offset of `ma_used` in a dict.
pub const DICT_LENGTH_OFFSET: usize = 16;
/// The pointer to an instance's managed dict lies this many bytes before the instance.
pub const MANAGED_DICT_DISTANCE: usize = 24;
/// With [`Attributes::TwoPointers`], the pointer to an instance's values lies this many bytes before the instance.
pub const MANAGED_VALUES_DISTANCE: usize = 32;
/// With [`Attributes::Inline`], the offset of the byte of a `PyDictValues` that is 0 once its values have moved out.
pub const VALUES_VALID_OFFSET: usize = 3;

/// CPython's `Py_TPFLAGS_INLINE_VALUES`.
pub const HAS_INLINE_VALUES: usize = 1 << 2;
/// CPython's `Py_TPFLAGS_MANAGED_DICT`.
pub const HAS_MANAGED_DICT: usize = 1 << 4;
/// CPython's `Py_TPFLAGS_DICT_SUBCLASS`.
pub const IS_DICT: usize = 1 << 29;
