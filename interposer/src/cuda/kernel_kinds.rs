//! Whether a launched handle is a `CUfunction` or a `CUkernel`.
//!
//! Launches take either, and each has its own call for its name. The driver refuses the wrong one,
//! so both can be tried; but Nsight Compute's range replay looks into the handle first, and crashes.
//! Under that tool we note what the job was given, and ask about no other handle.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::base::profilers;
use crate::cuda::function::Function;

#[derive(Clone, Copy)]
pub enum HandleKind {
    Function,
    Kernel,
}

/// A forked child never gets here: CUDA is of no use to it once its parent has loaded a kernel.
static KINDS: Mutex<BTreeMap<usize, HandleKind>> = Mutex::new(BTreeMap::new());

/// The driver has given the job `handles` of this `kind`.
pub fn note(handles: &[usize], kind: HandleKind) {
    if profilers::under_ncu() {
        KINDS.lock().extend(handles.iter().map(|handle| (*handle, kind)));
    }
}

/// What a handle may safely be taken for, in the order to try.
pub fn kinds_of(function: Function) -> &'static [HandleKind] {
    match profilers::under_ncu().then(|| KINDS.lock().get(&function.0).copied()) {
        None => &[HandleKind::Function, HandleKind::Kernel],
        Some(Some(HandleKind::Function)) => &[HandleKind::Function],
        Some(Some(HandleKind::Kernel)) => &[HandleKind::Kernel],
        Some(None) => &[],
    }
}
