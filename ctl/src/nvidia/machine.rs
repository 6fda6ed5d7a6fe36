//! Finds the CUDA driver, the GPUs and NCCL on this machine. The demo's built-in GPU job calls this module before it
//! uses the `cudarc` crate, which panics on a missing library.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use libloading::Library;

const CUDA_SUCCESS: c_int = 0;

/// The CUDA driver, loaded and initialised.
struct CudaDriver {
    library: &'static Library,
    /// The number of GPUs that the driver sees, which is at least 1.
    gpu_count: c_int,
}

impl CudaDriver {
    /// Loads and initialises the CUDA driver. Fails if there is none, or if it finds no GPU.
    fn load() -> Result<CudaDriver> {
        type Init = unsafe extern "C" fn(c_uint) -> c_int;
        type GetCount = unsafe extern "C" fn(&mut c_int) -> c_int;
        // SAFETY: the CUDA driver is made to be loaded with `dlopen`.
        let library = unsafe { Library::new("libcuda.so.1") }.ok().context("there is no CUDA driver here")?;
        // The library is leaked, because an initialised CUDA driver has threads and must never be unloaded.
        let library: &Library = Box::leak(Box::new(library));
        let mut gpu_count = 0;
        // SAFETY: `Init` and `GetCount` are the signatures of `cuInit` and `cuDeviceGetCount` in `cuda.h`.
        let result = unsafe {
            match library.get::<Init>("cuInit")?(0) {
                CUDA_SUCCESS => library.get::<GetCount>("cuDeviceGetCount")?(&mut gpu_count),
                failure => failure,
            }
        };
        ensure!(result == CUDA_SUCCESS && gpu_count > 0, "the CUDA driver finds no GPU (its answer was {result})");
        Ok(CudaDriver { library, gpu_count })
    }

    /// The newest CUDA version that the driver supports, such as `12.8`.
    fn cuda_version(&self) -> Result<String> {
        type GetVersion = unsafe extern "C" fn(&mut c_int) -> c_int;
        let mut version = 0;
        // SAFETY: `GetVersion` is the signature of `cuDriverGetVersion` in `cuda.h`.
        unsafe { self.library.get::<GetVersion>("cuDriverGetVersion")?(&mut version) };
        // The driver gives 1000 * major + 10 * minor.
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    /// Counts this machine's GPUs by the name of their model.
    fn gpus_by_model(&self) -> Result<BTreeMap<String, u32>> {
        type GetName = unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int;
        const LONGEST_NAME: usize = 255;
        // SAFETY: `GetName` is the signature of `cuDeviceGetName` in `cuda.h`.
        let get_name = unsafe { self.library.get::<GetName>("cuDeviceGetName")? };
        let mut counts = BTreeMap::new();
        for device in 0..self.gpu_count {
            let mut name = [0; LONGEST_NAME + 1];
            // SAFETY: `name` is one byte longer than the driver is told, so it always keeps a final zero.
            unsafe { get_name(name.as_mut_ptr(), LONGEST_NAME as c_int, device) };
            let model = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
            *counts.entry(model).or_default() += 1;
        }
        Ok(counts)
    }
}

/// Returns the number of GPUs on this machine. Fails if there is no CUDA driver, or no GPU.
pub fn gpus() -> Result<u32> {
    Ok(CudaDriver::load()?.gpu_count as u32)
}

/// Describes the GPUs and the driver for the user, as in `8 x NVIDIA H100; driver 570.86 for CUDA 12.8`.
pub fn describe() -> Result<String> {
    let driver = CudaDriver::load()?;
    let cuda_version = driver.cuda_version()?;
    let models: Vec<_> = driver.gpus_by_model()?.iter().map(|(name, count)| format!("{count} x {name}")).collect();
    // The kernel module's version ends in a newline. That is turned into a space, which separates the version from the
    // next word of our description. If the file is missing, there is then no stray space.
    let module_version = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default().replace('\n', " ");
    Ok(format!("{}; driver {module_version}for CUDA {cuda_version}", models.join(", ")))
}

/// Returns the path of the system's NCCL library, or else of the one that came with PyTorch.
pub fn nccl() -> Result<PathBuf> {
    system_nccl().or_else(wheel_nccl).context("there is no libnccl.so.2 on the library path, or in python3's packages")
}

/// Returns the path of the NCCL that the dynamic loader finds, by loading it and asking which file holds one of its
/// functions.
fn system_nccl() -> Option<PathBuf> {
    let mut found = std::mem::MaybeUninit::uninit();
    // SAFETY: NCCL starts nothing when it is loaded, so it can be loaded and unloaded here. `found` is read only after
    // `dladdr` has filled it, and the file name in it is copied while NCCL is still loaded.
    unsafe {
        let library = Library::new("libnccl.so.2").ok()?;
        let function = *library.get::<*const c_void>("ncclGetVersion").ok()?;
        if libc::dladdr(function, found.as_mut_ptr()) == 0 {
            return None;
        }
        let file_name = CStr::from_ptr(found.assume_init().dli_fname);
        std::path::absolute(OsStr::from_bytes(file_name.to_bytes())).ok()
    }
}

/// Returns the path of the NCCL that pip has installed for `python3`, as it does for PyTorch.
fn wheel_nccl() -> Option<PathBuf> {
    let folders = python_path(Path::new("python3")).ok()?.into_iter();
    folders.map(|folder| folder.join("nvidia/nccl/lib/libnccl.so.2")).find(|path| path.is_file())
}

/// Runs the interpreter `python`, and returns the absolute folders in which it looks for packages.
pub fn python_path(python: &Path) -> Result<Vec<PathBuf>> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new(python).args(["-c", script]).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", python.display()))?;
    let folders = output.stdout.split(|byte| *byte == b'\n').map(|line| PathBuf::from(OsStr::from_bytes(line)));
    Ok(folders.filter(|folder| folder.is_absolute()).collect())
}
