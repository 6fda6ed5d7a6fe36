//! Whether this machine can run the built-in GPU job. cudarc panics on a missing library, so this
//! is asked first.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use libloading::Library;

/// The initialised driver, and its number of GPUs, which is at least 1.
fn driver() -> Result<(&'static Library, c_int)> {
    let mut count: c_int = 0;
    // SAFETY: the driver is made to be loaded like this, and both signatures are those of `cuda.h`.
    let (driver, result) = unsafe {
        // An initialised driver has threads, and must never be unloaded.
        let driver = Box::leak(Box::new(Library::new("libcuda.so.1").ok().context("there is no CUDA driver here")?));
        match driver.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit")?(0) {
            0 => (&*driver, driver.get::<unsafe extern "C" fn(&mut c_int) -> c_int>("cuDeviceGetCount")?(&mut count)),
            failure => (&*driver, failure),
        }
    };
    ensure!(result == 0 && count > 0, "the CUDA driver finds no GPU (its answer was {result})");
    Ok((driver, count))
}

pub fn gpus() -> Result<u32> {
    driver().map(|(_, count)| count as u32)
}

/// The GPUs and the driver, in words.
pub fn describe() -> Result<String> {
    let ((driver, count), mut version, mut models) = (driver()?, 0, BTreeMap::<_, u32>::new());
    // SAFETY: the signatures are those of `cuda.h`, and each name has room for its final zero.
    unsafe {
        driver.get::<unsafe extern "C" fn(&mut c_int) -> c_int>("cuDriverGetVersion")?(&mut version);
        let get_name = driver.get::<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>("cuDeviceGetName")?;
        for device in 0..count {
            let mut name = [0; 256];
            get_name(name.as_mut_ptr(), 255, device);
            *models.entry(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned()).or_default() += 1;
        }
    }
    let models: Vec<_> = models.iter().map(|(name, count)| format!("{count} x {name}")).collect();
    let module =
        std::fs::read_to_string("/sys/module/nvidia/version").map_or(String::new(), |text| text.replace('\n', " "));
    Ok(format!("{}; driver {module}for CUDA {}.{}", models.join(", "), version / 1000, version % 1000 / 10))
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
    let folders = python_path(Path::new("python3")).ok()?.into_iter();
    folders.map(|folder| folder.join("nvidia/nccl/lib/libnccl.so.2")).find(|path| path.is_file())
}

/// The folders in which a Python looks for packages.
pub fn python_path(python: &Path) -> Result<Vec<PathBuf>> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new(python).args(["-c", script]).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", python.display()))?;
    let folders = output.stdout.split(|byte| *byte == b'\n').map(|line| PathBuf::from(OsStr::from_bytes(line)));
    Ok(folders.filter(|folder| folder.is_absolute()).collect())
}
