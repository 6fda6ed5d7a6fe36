//! Has a C compiler check each [`Layout`] against the headers of its version of CPython. `ci/outside` runs this test.
//!
//! Python 3.10 installs no header for the keys of a dict, so only running `tests/fixtures/modules.py` checks those.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::layout::*;
use crate::base::memory::WORD;

const INCLUDES: &str = "
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_code.h>
#include <internal/pycore_dict.h>
#include <internal/pycore_frame.h>
#include <internal/pycore_object.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif
";

/// C source that compiles only if all of its assertions hold.
struct Assertions(String);

impl Assertions {
    fn equal(&mut self, expression: &str, value: usize) {
        self.0 += &format!("_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");\n");
    }

    fn offset(&mut self, structure: &str, field: &str, offset: usize) {
        self.equal(&format!("offsetof({structure}, {field})"), offset);
    }

    fn about_threads_and_frames(&mut self, layout: &Layout, minor: u32) {
        self.offset("PyThreadState", "thread_id", layout.thread_id);
        self.offset("PyThreadState", "next", OLDER_THREAD_OFFSET);
        let to_frame: &[_] = match minor {
            10 => &[("PyThreadState", "frame")],
            11 | 12 => &[("PyThreadState", "cframe"), ("_PyCFrame", "current_frame")],
            _ => &[("PyThreadState", "current_frame")],
        };
        assert_eq!(to_frame.len(), layout.to_frame.len());
        for ((structure, field), offset) in to_frame.iter().zip(layout.to_frame) {
            self.offset(structure, field, *offset);
        }
        let (frame, fields) = match minor {
            10 => ("PyFrameObject", ["f_back", "f_code", "f_lasti", "f_localsplus"]),
            11 | 12 => ("_PyInterpreterFrame", ["previous", "f_code", "prev_instr", "localsplus"]),
            _ => ("_PyInterpreterFrame", ["previous", "f_executable", "instr_ptr", "localsplus"]),
        };
        for (field, offset) in fields.iter().zip([layout.previous, layout.code, layout.instruction, layout.locals]) {
            self.offset(frame, field, offset);
        }
        if let Some(owner) = layout.owner {
            self.offset(frame, "owner", owner);
            self.equal("FRAME_OWNED_BY_FRAME_OBJECT + 1", FIRST_C_OWNER.into());
        }
    }

    fn about_code(&mut self, layout: &Layout) {
        let code = "PyCodeObject";
        self.offset(code, "co_filename", layout.file);
        self.offset(code, "co_name", layout.file + WORD);
        self.offset(code, "co_firstlineno", layout.first_line);
        self.offset(code, "co_linetable", layout.line_table);
        self.offset(code, "co_argcount", layout.argument_count);
        if let Some(instructions) = layout.instructions {
            self.offset(code, "co_code_adaptive", instructions);
        }
        match layout.cells {
            Cells::AfterLocals { local_count, names } => {
                self.offset(code, "co_varnames", layout.local_names);
                self.offset(code, "co_nlocals", local_count);
                self.offset(code, "co_cellvars", names);
            }
            Cells::InPlace { kinds } => {
                self.offset(code, "co_localsplusnames", layout.local_names);
                self.offset(code, "co_localspluskinds", kinds);
                self.equal("CO_FAST_CELL", CELL_KIND.into());
            }
        }
    }

    fn about_objects(&mut self, layout: &Layout) {
        self.offset("PyObject", "ob_type", TYPE_OFFSET);
        self.offset("PyTypeObject", "tp_name", TYPE_NAME_OFFSET);
        self.offset("PyTypeObject", "tp_basicsize", TYPE_SIZE_OFFSET);
        self.offset("PyTypeObject", "tp_flags", TYPE_FLAGS_OFFSET);
        self.offset("PyTypeObject", "tp_dictoffset", TYPE_DICT_OFFSET);
        self.offset("PyTypeObject", "tp_mro", TYPE_BASES_OFFSET);
        self.offset("PyASCIIObject", "length", STRING_LENGTH_OFFSET);
        self.offset("PyASCIIObject", "state", STRING_STATE_OFFSET);
        self.equal("sizeof(PyASCIIObject)", layout.string_headers[0]);
        self.equal("sizeof(PyCompactUnicodeObject)", layout.string_headers[1]);
        self.offset("PyBytesObject", "ob_base.ob_size", BYTES_LENGTH_OFFSET);
        self.offset("PyBytesObject", "ob_sval", BYTES_CONTENT_OFFSET);
        self.offset("PyTupleObject", "ob_base.ob_size", TUPLE_LENGTH_OFFSET);
        self.offset("PyTupleObject", "ob_item", layout.tuple_items);
        self.offset("PyCellObject", "ob_ref", CELL_CONTENT_OFFSET);
    }

    fn about_dicts(&mut self, layout: &Layout) {
        self.equal("Py_TPFLAGS_DICT_SUBCLASS", IS_DICT);
        self.offset("PyDictObject", "ma_used", DICT_LENGTH_OFFSET);
        self.offset("PyDictObject", "ma_keys", DICT_KEYS_OFFSET);
        self.offset("PyDictObject", "ma_values", DICT_KEYS_OFFSET + WORD);
        if let DictKeys::Logarithmic = layout.dict_keys {
            self.offset("PyDictKeysObject", "dk_log2_index_bytes", WORD + 1);
            self.offset("PyDictKeysObject", "dk_kind", WORD + 2);
            self.offset("PyDictKeysObject", "dk_nentries", 3 * WORD);
            self.offset("PyDictKeysObject", "dk_indices", 4 * WORD);
            self.offset("PyDictValues", "values", layout.dict_values);
            self.offset("PyHeapTypeObject", "ht_cached_keys", layout.shared_keys);
            self.equal("Py_TPFLAGS_MANAGED_DICT", HAS_MANAGED_DICT);
        }
        if let Attributes::Inline = layout.attributes {
            self.equal("Py_TPFLAGS_INLINE_VALUES", HAS_INLINE_VALUES);
            self.equal("-MANAGED_DICT_OFFSET", MANAGED_DICT_DISTANCE);
            self.offset("PyDictValues", "valid", VALUES_VALID_OFFSET);
        }
    }
}

/// Returns the folder with the headers of Python 3.`minor`, from the first of `KNOWN_PYTHONS` that has them.
fn headers_of(minor: u32) -> PathBuf {
    let pythons = std::env::var("KNOWN_PYTHONS").expect("ci/outside sets it");
    let beside = |python: &str| Path::new(python).with_file_name(format!("../include/python3.{minor}"));
    let found = pythons.split(':').map(beside).find(|folder| folder.join("Python.h").exists());
    found.unwrap_or_else(|| panic!("ci/outside must install Python 3.{minor}"))
}

#[test]
#[ignore = "needs Python"]
fn the_offsets_of_every_version_are_those_of_its_headers() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("offsets.c");
    for layout in &LAYOUTS {
        let minor = layout.version.split('.').nth(1).unwrap().parse().unwrap();
        let mut assertions = Assertions(INCLUDES.into());
        assertions.about_threads_and_frames(layout, minor);
        assertions.about_code(layout);
        assertions.about_objects(layout);
        assertions.about_dicts(layout);
        std::fs::write(&source, assertions.0).unwrap();
        let compiler = Command::new("cc").arg("-fsyntax-only").arg("-I").arg(headers_of(minor)).arg(&source).output();
        let compiler = compiler.unwrap();
        assert!(compiler.status.success(), "Python 3.{minor}: {}", String::from_utf8_lossy(&compiler.stderr));
    }
}
