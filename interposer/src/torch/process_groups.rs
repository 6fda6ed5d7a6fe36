//! Asks PyTorch for the description of the process group whose collective the calling thread is in, such as `mesh_tp`.
//! Most versions of PyTorch give NCCL no name for a communicator, so this is the only way to learn it.
//!
//! For the length of each collective, PyTorch's NCCL back end keeps a `ParamCommsDebugInfo` in a thread-local list,
//! whether or not a profiler is on. That object begins with the group's description. Outside PyTorch's collectives the
//! list has none, so a communicator that another library has made never gets a description.

use std::ffi::CStr;
use std::mem::transmute;
use std::ops::RangeInclusive;

use once_cell::race::OnceBox;

use super::strings::StringLayout;
use crate::base::memory::{self, WORD};
use crate::loader::scope;

/// We call a function of PyTorch's here, so only the versions whose headers have been read are asked.
const KNOWN_VERSIONS: RangeInclusive<(u32, u32)> = (2, 4)..=(2, 16);

/// `c10::ThreadLocalDebugInfo::get(DebugInfoKind)`, which returns the thread's object of that kind, or null.
const GET_DEBUG_INFO: &CStr = c"_ZN3c1020ThreadLocalDebugInfo3getENS_13DebugInfoKindE";
/// `DebugInfoKind::PARAM_COMMS_INFO`, in the versions where that is a variable.
const KIND_AS_VARIABLE: &CStr = c"_ZN3c1013DebugInfoKind16PARAM_COMMS_INFOE";
/// `DebugInfoKind::PARAM_COMMS_INFO`, in the versions where that belongs to an enum.
const KIND_AS_NUMBER: usize = 4;
/// `c10::get_backtrace`, by the name that it has only if it returns a string of the C++11 layout.
const SIGN_OF_CXX11_STRINGS: &CStr = c"_ZN3c1013get_backtraceB5cxx11Emmb";
/// The name by which C++'s run-time type information knows `torch::ParamCommsDebugInfo`.
const TYPE_NAME: &CStr = c"N5torch19ParamCommsDebugInfoE";
/// The description follows the pointer to the object's virtual functions.
const DESCRIPTION_OFFSET: usize = WORD;
/// PyTorch's description of a group for which the job has given none.
const NO_DESCRIPTION: &str = "undefined";

/// What PyTorch says of the process group of the collective that is under way.
pub struct ProcessGroup {
    pub description: Option<String>,
}

struct DebugInfoList {
    get: extern "C" fn(kind: usize) -> usize,
    kind: usize,
    strings: StringLayout,
}

/// Returns the process group whose collective this thread is making, or `None` if it is not inside one of PyTorch's.
pub fn of_this_thread() -> Option<ProcessGroup> {
    static LIST: OnceBox<Option<DebugInfoList>> = OnceBox::new();
    let list = LIST.get_or_init(|| Box::new(DebugInfoList::find())).as_ref()?;
    let info = (list.get)(list.kind);
    if info == 0 {
        return None;
    }
    let description = if has_the_type(info) { list.strings.read_checked(info + DESCRIPTION_OFFSET) } else { None };
    Some(ProcessGroup { description: description.filter(|text| !text.is_empty() && text != NO_DESCRIPTION) })
}

impl DebugInfoList {
    fn find() -> Option<DebugInfoList> {
        let get = scope::function_anywhere(GET_DEBUG_INFO)?;
        // The function is in `torch/lib/libc10.so`, and the version in `torch/version.py`.
        let version_file = scope::path_of(get)?.parent()?.join("../version.py");
        if !KNOWN_VERSIONS.contains(&version_in(&std::fs::read_to_string(version_file).ok()?)?) {
            return None;
        }
        let kind = scope::variable_beside(KIND_AS_VARIABLE, get).map_or(Some(KIND_AS_NUMBER), memory::read_word)?;
        let has_cxx11_strings = scope::function_beside(SIGN_OF_CXX11_STRINGS, get).is_some();
        Some(DebugInfoList {
            // SAFETY: in each known version, the function takes its kind in one register, only walks a thread-local
            // list, and throws nothing. Python never unloads the library.
            get: unsafe { transmute::<usize, extern "C" fn(usize) -> usize>(get) },
            kind,
            strings: if has_cxx11_strings { StringLayout::Cxx11 } else { StringLayout::CopyOnWrite },
        })
    }
}

/// Returns the major and the minor version from the text of `torch/version.py`.
fn version_in(source: &str) -> Option<(u32, u32)> {
    let quoted = source.lines().find_map(|line| line.strip_prefix("__version__ = "))?;
    let mut parts = quoted.trim_start_matches(['\'', '"']).split('.').map(|part| part.parse().ok());
    parts.next()?.zip(parts.next()?)
}

/// Whether the C++ object at `object` is a `ParamCommsDebugInfo`. The word before its table of virtual functions points
/// to its `type_info`, whose second word points to the type's name.
fn has_the_type(object: usize) -> bool {
    let type_info = memory::read_word(object).and_then(|table| memory::read_word(table.wrapping_sub(WORD)));
    let name = type_info.and_then(|type_info| memory::read_word(type_info.wrapping_add(WORD)));
    let mut found = [0; TYPE_NAME.count_bytes() + 1];
    name.is_some_and(|name| memory::read(name, &mut found)) && found == TYPE_NAME.to_bytes_with_nul()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read_from_a_release_and_from_a_build_of_nvidias() {
        assert_eq!(version_in("__all__ = ['__version__']\n__version__ = '2.11.0+cu130'\n"), Some((2, 11)));
        assert_eq!(version_in("__version__ = \"2.8.0a0+5228986c39.nv25.06\"\n"), Some((2, 8)));
        assert_eq!(version_in("version = 3"), None);
    }
}
