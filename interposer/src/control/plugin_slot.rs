//! Offers this library to NCCL as its profiler plugin, if a policy asks for that and nobody else wants the slot.
//!
//! NCCL opens the library that a variable names, and asks `dlsym` for the plugin in it. We export none, since that
//! would hide a plugin which is linked into the job. Our `dlsym` answers instead.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use rangeshim_protocol::vars;

use crate::base::{log, profilers};
use crate::loader::{dlsym, scope};
use crate::state::process::Process;

const VARIABLE: &str = "NCCL_PROFILER_PLUGIN";
const DEFAULT_PLUGIN: &str = "libnccl-profiler.so";
/// NCCL cuts a longer path short.
const LONGEST_PATH: usize = 254;

/// What `dlopen` gives for this library, once it has been offered.
static OWN_HANDLE: AtomicUsize = AtomicUsize::new(0);

pub fn is_offered() -> bool {
    OWN_HANDLE.load(Relaxed) != 0
}

pub fn is_offered_as(handle: *mut c_void) -> bool {
    !handle.is_null() && OWN_HANDLE.load(Acquire) == handle as usize
}

/// The NCCL at `nccl_address` is about to make a communicator. It looks for a plugin only at its first.
pub fn offer(process: &Process, nccl_address: usize) {
    let by_default = process.settings.sites || !(process.policy().select.is_empty() || profilers::under_nsys());
    if process.settings.directory.is_none() || !process.settings.plugin.unwrap_or(by_default) {
        return;
    }
    // Threads that come at once all do this, since none may wait for another that needs the dynamic loader's lock.
    if process.has_tried_plugin.load(Acquire) {
        return;
    }
    if let Some(own) = scope::own_path().filter(|path| path.as_os_str().len() <= LONGEST_PATH) {
        match other_claim(&own, nccl_address) {
            Some(other) => log::info(format_args!("NCCL's profiler plugin is left to {other}")),
            None => {
                OWN_HANDLE.store(open(own.as_os_str().as_bytes()).map_or(0, |handle| handle as usize), Release);
                if std::env::var_os(VARIABLE).is_none() {
                    add_variable(&[VARIABLE.as_bytes(), b"=", own.as_os_str().as_bytes()].concat());
                }
            }
        }
        dlsym::clear_error();
    }
    process.has_tried_plugin.store(true, Release);
}

/// Whatever else would have the slot, by each of the ways in which NCCL looks.
fn other_claim(own: &Path, nccl_address: usize) -> Option<String> {
    if let Some(named) = std::env::var_os(VARIABLE) {
        return (named != own).then(|| format!("{VARIABLE}={}", named.display()));
    }
    let own_file = vars::path("NCCL_CONF_FILE").or_else(|| Some(vars::path("HOME")?.join(".nccl.conf")));
    let files = own_file.into_iter().chain([PathBuf::from("/etc/nccl.conf")]);
    let files: Vec<_> = files.filter_map(|file| std::fs::read(file).ok()).collect();
    let setting = |name: &str| {
        let mut lines = files.iter().flat_map(|file| file.split(|byte| *byte == b'\n'));
        let in_file = lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        vars::get(name).or(in_file.map(|value| String::from_utf8_lossy(value).trim().to_owned()))
    };
    // A plugin for NCCL's settings could name any profiler.
    if let Some(name) = [VARIABLE, "NCCL_ENV_PLUGIN"].into_iter().find(|name| setting(name).is_some()) {
        return Some(name.into());
    }
    let folder = scope::path_of(nccl_address).and_then(|path| Some(path.parent()?.to_owned())).unwrap_or_default();
    let find = |name: &str| open(name.as_bytes()).or_else(|| open(folder.join(name).as_os_str().as_bytes()));
    if let Some(name) = [DEFAULT_PLUGIN, "libnccl-env.so"].into_iter().find(|name| find(name).is_some()) {
        return Some(name.into());
    }
    let networks = setting("NCCL_NET_PLUGIN").unwrap_or("libnccl-net.so".into());
    let mut names = networks
        .split(',')
        .filter(|name| !name.is_empty())
        .flat_map(|name| [name.into(), format!("libnccl-net-{name}.so")]);
    names.find(|name| find(name).is_some_and(has_profiler))
}

/// Opens a library as NCCL is about to, and leaves it open.
fn open(name: &[u8]) -> Option<*mut c_void> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name is a C string.
    Some(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) }).filter(|handle| !handle.is_null())
}

fn has_profiler(library: *mut c_void) -> bool {
    // SAFETY: the handle is from `open`.
    let has = |name: &CStr| unsafe { dlsym::lookup(library, name) } != 0;
    (1..=16).any(|version| CString::new(format!("ncclProfiler_v{version}")).is_ok_and(|name| has(&name)))
}

/// `setenv` frees the old list of variables, which another thread may be reading. This leaves it in place.
fn add_variable(entry: &[u8]) {
    unsafe extern "C" {
        static environ: AtomicPtr<*const c_char>;
    }
    let Ok(entry) = CString::new(entry) else { return };
    // SAFETY: `environ` is null or a list of C strings that ends with null. The new list is the same, and never freed.
    unsafe {
        let old = environ.load(Relaxed);
        let known = (0..).map_while(|at| old.as_ref().map(|_| *old.add(at)).filter(|entry| !entry.is_null()));
        let new: Vec<_> = known.chain([entry.into_raw().cast_const(), std::ptr::null()]).collect();
        environ.store(new.leak().as_mut_ptr(), Release);
    }
}
