//! Whether this machine can run the built-in GPU job. cudarc panics on a missing library, so this
//! is asked first.

use std::ffi::{CStr, OsStr, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use libloading::Library;

/// The number of GPUs, which is at least 1.
pub fn gpus() -> Result<u32> {
    let mut count: c_int = 0;
    // SAFETY: the driver is made to be loaded like this, and both signatures are those of `cuda.h`.
    let result = unsafe {
        // An initialised driver has threads, and must never be unloaded.
        let driver = Box::leak(Box::new(Library::new("libcuda.so.1").ok().context("there is no CUDA driver here")?));
        match driver.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit")?(0) {
            0 => driver.get::<unsafe extern "C" fn(&mut c_int) -> c_int>("cuDeviceGetCount")?(&mut count),
            failure => failure,
        }
    };
    ensure!(result == 0 && count > 0, "the CUDA driver finds no GPU (its answer was {result})");
    Ok(count as u32)
}

/// The system's NCCL, or else the one that came with PyTorch.
pub fn nccl() -> Result<PathBuf> {
    system_nccl().or_else(wheel_nccl).context("there is no libnccl.so.2 on the library path, or in python3's packages")
}

fn system_nccl() -> Option<PathBuf> {
    let mut found = std::mem::MaybeUninit::uninit();
    // SAFETY: NCCL starts nothing when it is loaded. `found` is read only after `dladdr` has filled
    // it, and the name in it is copied while the library is still open.
    unsafe {
        let library = Library::new("libnccl.so.2").ok()?;
        let function = *library.get::<*const c_void>("ncclGetVersion").ok()?;
        (libc::dladdr(function, found.as_mut_ptr()) != 0).then_some(())?;
        std::path::absolute(OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes())).ok()
    }
}

fn wheel_nccl() -> Option<PathBuf> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new("python3").args(["-c", script]).stdin(Stdio::null()).output().ok()?;
    let folders = output.stdout.split(|byte| *byte == b'\n').map(|line| PathBuf::from(OsStr::from_bytes(line)));
    folders.map(|folder| folder.join("nvidia/nccl/lib/libnccl.so.2")).find(|path| path.is_absolute() && path.is_file())
}
