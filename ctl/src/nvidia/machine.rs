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

    /// Describes the GPU with this `index`, without making a context on it.
    fn gpu(&self, index: c_int) -> Result<Gpu> {
        type GetName = unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int;
        type GetAttribute = unsafe extern "C" fn(&mut c_int, c_int, c_int) -> c_int;
        const LONGEST_NAME: usize = 255;
        const COMPUTE_MODE: c_int = 20;
        const USES_HOST_PAGE_TABLES: c_int = 100;
        let mut name = [0; LONGEST_NAME + 1];
        let mut uses_host_page_tables = 0;
        let mut compute_mode = 0;
        // SAFETY: `GetName` and `GetAttribute` are the signatures in `cuda.h`. `name` is one byte longer than the
        // driver is told, so it always keeps a final zero.
        unsafe {
            self.library.get::<GetName>("cuDeviceGetName")?(name.as_mut_ptr(), LONGEST_NAME as c_int, index);
            let get_attribute = self.library.get::<GetAttribute>("cuDeviceGetAttribute")?;
            get_attribute(&mut uses_host_page_tables, USES_HOST_PAGE_TABLES, index);
            get_attribute(&mut compute_mode, COMPUTE_MODE, index);
        }
        let model = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
        // For a MIG instance, the first version of the function gives the UUID of the whole GPU.
        let whole_uuid = self.uuid("cuDeviceGetUuid", index);
        let uuid = self.uuid("cuDeviceGetUuid_v2", index).or(whole_uuid);
        let is_mig = uuid != whole_uuid || model.contains(" MIG ");
        Ok(Gpu {
            index: index as usize,
            model,
            uuid,
            is_mig,
            is_coherent_with_host: uses_host_page_tables != 0,
            compute_mode: ComputeMode::of(compute_mode),
        })
    }

    /// Calls `function`, which must be a version of `cuDeviceGetUuid`.
    fn uuid(&self, function: &str, index: c_int) -> Option<u128> {
        type GetUuid = unsafe extern "C" fn(&mut [u8; 16], c_int) -> c_int;
        let mut uuid = [0; 16];
        // SAFETY: `GetUuid` is the signature of both versions in `cuda.h`.
        let result = unsafe { self.library.get::<GetUuid>(function).ok()?(&mut uuid, index) };
        (result == CUDA_SUCCESS).then_some(u128::from_be_bytes(uuid))
    }
}

/// A GPU, or a MIG instance, that CUDA shows to this process.
#[derive(Clone, Default)]
pub struct Gpu {
    /// CUDA's number for it, which follows `CUDA_VISIBLE_DEVICES`.
    pub index: usize,
    pub model: String,
    pub uuid: Option<u128>,
    pub is_mig: bool,
    /// Whether it reaches the host's memory over a coherent link and not over PCIe, as beside a Grace CPU.
    pub is_coherent_with_host: bool,
    pub compute_mode: ComputeMode,
}

/// How many processes a GPU admits at once: any number, one or none.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ComputeMode {
    #[default]
    Default,
    ExclusiveProcess,
    Prohibited,
}

impl ComputeMode {
    /// Reads a `CUcomputemode` of `cuda.h`.
    fn of(number: c_int) -> ComputeMode {
        match number {
            0 => ComputeMode::Default,
            2 => ComputeMode::Prohibited,
            _ => ComputeMode::ExclusiveProcess,
        }
    }
}

/// The CUDA driver and its GPUs.
#[derive(Default)]
pub struct Inventory {
    /// The version of the kernel module, as `570.86`.
    pub driver_version: Option<String>,
    /// The newest CUDA version that the driver supports, as `12.8`.
    pub cuda_version: String,
    pub gpus: Vec<Gpu>,
}

impl Inventory {
    /// Asks the driver. Fails if there is none, or no GPU.
    pub fn take() -> Result<Inventory> {
        let driver = CudaDriver::load()?;
        Ok(Inventory {
            driver_version: std::fs::read_to_string("/sys/module/nvidia/version").ok().map(|text| text.trim().into()),
            cuda_version: driver.cuda_version()?,
            gpus: (0..driver.gpu_count).map(|index| driver.gpu(index)).collect::<Result<_>>()?,
        })
    }

    /// Describes the GPUs and the driver for the user, as in `8 x NVIDIA H100; driver 570.86 for CUDA 12.8`.
    pub fn describe(&self) -> String {
        let mut counts = BTreeMap::<&str, u32>::new();
        for gpu in &self.gpus {
            *counts.entry(&gpu.model).or_default() += 1;
        }
        let models = Vec::from_iter(counts.iter().map(|(model, count)| format!("{count} x {model}")));
        let version = self.driver_version.as_ref().map_or(String::new(), |version| format!(" {version}"));
        format!("{}; driver{version} for CUDA {}", models.join(", "), self.cuda_version)
    }
}

/// Returns the number of GPUs on this machine. Fails if there is no CUDA driver, or no GPU.
pub fn gpus() -> Result<u32> {
    Ok(CudaDriver::load()?.gpu_count as u32)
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
