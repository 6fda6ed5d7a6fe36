//! Offers this library to NCCL as its profiler plugin, if a policy asks for that and the job has no other. NCCL loads
//! only one profiler plugin.
//!
//! NCCL opens the library that `NCCL_PROFILER_PLUGIN` names, and asks `dlsym` for the plugin's symbol in it. We export
//! no such symbol, since that would hide a plugin which is linked into the job. Our `dlsym` hook answers instead. The
//! variable is set only until NCCL has read it, so that the job's children do not inherit it.

use std::ffi::{CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::base::{environment, forks, log, profilers};
use crate::control::other_plugins::{self, VARIABLE};
use crate::cuda::nccl;
use crate::loader::{dlsym, scope};
use crate::state::comm;
use crate::state::process::Process;

/// The oldest version of NCCL that accepts our profiler plugin: 2.27.0.
const OLDEST_NCCL: i32 = 22_700;
/// NCCL truncates a plugin's path that is longer than this.
const LONGEST_PATH: usize = 254;

/// The `dlopen` handle of this library, or 0 until the library has been offered as a plugin.
static OWN_HANDLE: AtomicUsize = AtomicUsize::new(0);

pub fn is_offered() -> bool {
    OWN_HANDLE.load(Relaxed) != 0
}

pub fn is_offered_as(handle: *mut c_void) -> bool {
    !handle.is_null() && OWN_HANDLE.load(Acquire) == handle as usize
}

fn own_path() -> Option<PathBuf> {
    scope::own_path().filter(|path| path.as_os_str().len() <= LONGEST_PATH)
}

/// Offers this library as the profiler plugin of the NCCL at `nccl_address`, which is about to make a communicator.
/// NCCL looks for a plugin only while it has no other communicator.
pub fn offer(process: &Process, nccl_address: usize) {
    // Unless the user has decided, this library offers itself as NCCL's profiler plugin in two cases: if call sites are
    // recorded, or if the policy asks for any measurement and the job is not under Nsight Systems.
    let by_default = process.settings.sites || (process.policy().asks_anything() && !profilers::under_nsys());
    let is_wanted = process.settings.directory.is_some() && process.settings.plugin.unwrap_or(by_default);
    // `comm::generation` is `Some` while any communicator is alive.
    if !is_wanted || comm::generation().is_some() || nccl::version(nccl_address) < Some(OLDEST_NCCL) {
        return;
    }
    // If the variable `NCCL_PROFILER_PLUGIN` already names this library, the offer has been made.
    let Some(own) = own_path().filter(|own| std::env::var_os(VARIABLE).is_none_or(|named| named != *own)) else {
        return;
    };
    if let Some(other) = other_plugins::find(nccl_address) {
        return log::info(format_args!("NCCL's profiler plugin is left to {other}"));
    }
    // This library exports no plugin symbol. Our `dlsym` hook answers instead when NCCL asks for one, and recognises
    // that lookup by this library's `dlopen` handle, which is stored here.
    let Ok(path) = CString::new(own.as_os_str().as_bytes()) else { return };
    // SAFETY: the path is a C string, and with RTLD_NOLOAD nothing is loaded.
    let handle = forks::without_forks(|| unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) });
    OWN_HANDLE.store(handle as usize, Release);
    dlsym::clear_error();
    environment::replace(VARIABLE, Some(own.as_os_str()));
}

/// Removes `NCCL_PROFILER_PLUGIN` from the environment if we set it, now that NCCL has loaded the plugin, so that child
/// processes do not inherit it.
pub fn withdraw_variable() {
    if std::env::var_os(VARIABLE).is_some_and(|named| own_path().is_some_and(|own| named == own)) {
        environment::replace(VARIABLE, None);
    }
}
