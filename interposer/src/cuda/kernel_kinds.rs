//! Whether a launched handle is a `CUfunction` or a `CUkernel`.
//!
//! A launch accepts either type, and each type has its own driver call for the kernel's name. The driver refuses the
//! wrong type, so both calls can be tried. But Nsight Compute's range replay looks into the handle first, and crashes.
//! Under that tool we therefore note the type of each handle that the job is given, and ask for the name of no other
//! handle.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::base::profilers;
use crate::cuda::function::Function;

#[derive(Clone, Copy)]
pub enum HandleKind {
    Function,
    Kernel,
}

/// The type of each kernel handle that the job has been given, kept only under Nsight Compute. A forked child cannot
/// find this lock held and need it, because CUDA is of no use to a child once its parent has loaded a kernel.
static KINDS: Mutex<BTreeMap<usize, HandleKind>> = Mutex::new(BTreeMap::new());

/// Notes that the driver has given the job kernel `handles` of this `kind`.
pub fn note(handles: &[usize], kind: HandleKind) {
    if profilers::under_ncu() {
        KINDS.lock().extend(handles.iter().map(|handle| (*handle, kind)));
    }
}

/// Returns the types as which the driver may safely be asked about the handle `function`, in the order to try them.
pub fn kinds_of(function: Function) -> &'static [HandleKind] {
    if !profilers::under_ncu() {
        return &[HandleKind::Function, HandleKind::Kernel];
    }
    match KINDS.lock().get(&function.0) {
        Some(HandleKind::Function) => &[HandleKind::Function],
        Some(HandleKind::Kernel) => &[HandleKind::Kernel],
        None => &[],
    }
}
