//! Asks NVML, the driver's management library, about a GPU's clock, its users and its links. No GPU setting is changed.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use libloading::Library;

const NVML_SUCCESS: c_int = 0;
const NVML_CLOCK_SM: c_int = 1;
const NVML_P2P_CAPS_INDEX_NVLINK: c_int = 2;
const NVML_P2P_STATUS_OK: c_int = 0;

/// `nvmlDevice_t`.
type Device = *mut c_void;

/// The NVIDIA Management Library, loaded and initialised.
pub struct Nvml(&'static Library);

impl Nvml {
    /// Loads and initialises NVML. Returns `None` if it is missing, or fails to start.
    pub fn open() -> Option<Nvml> {
        type Init = unsafe extern "C" fn() -> c_int;
        // SAFETY: NVML is made to be loaded with `dlopen`, and `Init` is the signature of `nvmlInit_v2` in `nvml.h`. An
        // initialised NVML may have threads, so it is leaked and never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libnvidia-ml.so.1").ok()?));
            let result = library.get::<Init>("nvmlInit_v2").ok()?();
            (result == NVML_SUCCESS).then_some(Nvml(library))
        }
    }

    /// Finds the GPU or the MIG instance with this UUID.
    fn device(&self, uuid: u128) -> Option<Device> {
        type GetHandle = unsafe extern "C" fn(*const c_char, &mut Device) -> c_int;
        ["GPU", "MIG"].into_iter().find_map(|kind| {
            let name = CString::new(uuid_text(kind, uuid)).ok()?;
            let mut device = std::ptr::null_mut();
            // SAFETY: `GetHandle` is the signature in `nvml.h`, and `name` is a C string.
            let result =
                unsafe { self.0.get::<GetHandle>("nvmlDeviceGetHandleByUUID").ok()?(name.as_ptr(), &mut device) };
            (result == NVML_SUCCESS).then_some(device)
        })
    }

    /// Finds the GPU with this UUID, or for a MIG instance the GPU that it is a part of.
    fn whole_gpu(&self, uuid: u128) -> Option<Device> {
        type GetParent = unsafe extern "C" fn(Device, &mut Device) -> c_int;
        let device = self.device(uuid)?;
        let mut parent = std::ptr::null_mut();
        // SAFETY: `GetParent` is the signature in `nvml.h`, and `device` is from NVML. The call fails for a whole GPU.
        let has_parent = unsafe {
            let get_parent = self.0.get::<GetParent>("nvmlDeviceGetDeviceHandleFromMigDeviceHandle");
            get_parent.is_ok_and(|get| get(device, &mut parent) == NVML_SUCCESS)
        };
        Some(if has_parent { parent } else { device })
    }

    /// Returns the current SM clock of the GPU with this UUID, or `None` if NVML cannot tell it.
    pub fn sm_clock_mhz(&self, gpu_uuid: u128) -> Option<u32> {
        type GetClock = unsafe extern "C" fn(Device, c_int, &mut c_uint) -> c_int;
        let device = self.whole_gpu(gpu_uuid)?;
        let mut mhz = 0;
        // SAFETY: `GetClock` is the signature in `nvml.h`, and `device` is from NVML.
        let result = unsafe { self.0.get::<GetClock>("nvmlDeviceGetClockInfo").ok()?(device, NVML_CLOCK_SM, &mut mhz) };
        (result == NVML_SUCCESS).then_some(mhz)
    }

    /// Returns the pids of the processes that compute on a GPU. Inside a container they may be the host's pids, and
    /// those of other containers may be left out.
    pub fn processes(&self, gpu_uuid: u128) -> Option<Vec<u32>> {
        /// `nvmlProcessInfo_t`.
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        struct ProcessInfo {
            pid: c_uint,
            used_memory: u64,
            instances: [c_uint; 2],
        }
        type GetProcesses = unsafe extern "C" fn(Device, &mut c_uint, *mut ProcessInfo) -> c_int;
        const MOST_PROCESSES: usize = 512;
        let device = self.device(gpu_uuid)?;
        // The list has twice the room that NVML is told of, in case a driver's structure is longer than ours.
        let mut list = vec![ProcessInfo::default(); 2 * MOST_PROCESSES];
        let mut count = MOST_PROCESSES as c_uint;
        // SAFETY: `GetProcesses` is the signature in `nvml.h`, `device` is from NVML, and `list` has room for `count`.
        let result = unsafe {
            let get_processes = self.0.get::<GetProcesses>("nvmlDeviceGetComputeRunningProcesses_v3").ok()?;
            get_processes(device, &mut count, list.as_mut_ptr())
        };
        (result == NVML_SUCCESS).then(|| list.iter().take(count as usize).map(|process| process.pid).collect())
    }

    /// Returns how many bytes of a GPU's memory are in use by all processes, without what the driver reserves.
    pub fn used_memory(&self, gpu_uuid: u128) -> Option<u64> {
        /// `nvmlMemory_v2_t`.
        #[derive(Default)]
        #[repr(C)]
        struct Memory {
            version: c_uint,
            total: u64,
            reserved: u64,
            free: u64,
            used: u64,
        }
        type GetMemory = unsafe extern "C" fn(Device, &mut Memory) -> c_int;
        let device = self.device(gpu_uuid)?;
        // NVML wants a structure's size in the low bits of `version`, and its version number in the top byte.
        let mut memory = Memory { version: 2 << 24 | size_of::<Memory>() as c_uint, ..Memory::default() };
        // SAFETY: `GetMemory` is the signature in `nvml.h`, and `device` is from NVML.
        let result = unsafe { self.0.get::<GetMemory>("nvmlDeviceGetMemoryInfo_v2").ok()?(device, &mut memory) };
        (result == NVML_SUCCESS).then_some(memory.used)
    }

    /// Whether two GPUs can reach each other's memory over NVLink, directly or through NVSwitches.
    pub fn have_nvlink_between(&self, one_uuid: u128, other_uuid: u128) -> Option<bool> {
        type GetStatus = unsafe extern "C" fn(Device, Device, c_int, &mut c_int) -> c_int;
        let one = self.device(one_uuid)?;
        let other = self.device(other_uuid)?;
        let mut status = 0;
        // SAFETY: `GetStatus` is the signature in `nvml.h`, and both devices are from NVML.
        let result = unsafe {
            self.0.get::<GetStatus>("nvmlDeviceGetP2PStatus").ok()?(one, other, NVML_P2P_CAPS_INDEX_NVLINK, &mut status)
        };
        (result == NVML_SUCCESS).then_some(status == NVML_P2P_STATUS_OK)
    }
}

/// Spells a UUID as NVML and `CUDA_VISIBLE_DEVICES` do: `GPU-01234567-89ab-cdef-0123-456789abcdef`. Its `kind` is `GPU`
/// or `MIG`.
pub fn uuid_text(kind: &str, uuid: u128) -> String {
    let digits = format!("{uuid:032x}");
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    format!("{kind}-{}", groups.join("-"))
}
