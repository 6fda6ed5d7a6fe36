//! Whether a launched handle is a `CUfunction` or a `CUkernel`.
//!
//! A launch accepts either type, and each type has its own driver call for the kernel's name. The driver refuses a
//! handle of the wrong type, so normally both calls can be tried. But Nsight Compute's range replay looks into the
//! handle before the driver does, and crashes on the wrong type. Under that tool we therefore note the type of each
//! handle that the job is given, and never ask for the name of a handle whose type we do not know.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::base::profilers;
use crate::cuda::function::Function;

#[derive(Clone, Copy)]
pub enum HandleKind {
    Function,
    Kernel,
}

/// The type of each kernel handle that the job has been given, kept only under Nsight Compute. A forked child may
/// inherit this mutex locked, but never takes it: a child cannot use CUDA once its parent has loaded a kernel.
static KINDS: Mutex<BTreeMap<usize, HandleKind>> = Mutex::new(BTreeMap::new());

/// Notes that the driver has given the job kernel `handles` of this `kind`.
pub fn note(handles: &[usize], kind: HandleKind) {
    if profilers::under_ncu() {
        KINDS.lock().extend(handles.iter().map(|handle| (*handle, kind)));
    }
}

/// Returns the types that the handle `function` may have, in the order in which to try the driver's calls for its name.
/// Under Nsight Compute, where a wrong guess crashes, this is the known type alone, or none.
pub fn kinds_of(function: Function) -> &'static [HandleKind] {
    if !profilers::under_ncu() {
        return &[HandleKind::Function, HandleKind::Kernel];
    }
    // `KINDS` records whether the driver gave each handle to the job as a `CUfunction` or as a `CUkernel`.
    match KINDS.lock().get(&function.0) {
        Some(HandleKind::Function) => &[HandleKind::Function],
        Some(HandleKind::Kernel) => &[HandleKind::Kernel],
        None => &[],
    }
}
