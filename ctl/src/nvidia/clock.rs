//! Reads the clock frequency of a GPU's SMs from NVML, the driver's management library. No GPU setting is changed.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use libloading::Library;

const NVML_SUCCESS: c_int = 0;
const NVML_CLOCK_SM: c_int = 1;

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

    /// Returns the current SM clock of the GPU with this UUID, or `None` if NVML cannot tell it.
    pub fn sm_clock_mhz(&self, gpu_uuid: u128) -> Option<u32> {
        type GetHandle = unsafe extern "C" fn(*const c_char, &mut *mut c_void) -> c_int;
        type GetClock = unsafe extern "C" fn(*mut c_void, c_int, &mut c_uint) -> c_int;
        let name = CString::new(uuid_text(gpu_uuid)).ok()?;
        let mut device = std::ptr::null_mut();
        let mut mhz = 0;
        // SAFETY: `GetHandle` and `GetClock` are the signatures in `nvml.h`, and `device` is used only if NVML has set
        // it.
        let is_read = unsafe {
            self.0.get::<GetHandle>("nvmlDeviceGetHandleByUUID").ok()?(name.as_ptr(), &mut device) == NVML_SUCCESS
                && self.0.get::<GetClock>("nvmlDeviceGetClockInfo").ok()?(device, NVML_CLOCK_SM, &mut mhz)
                    == NVML_SUCCESS
        };
        is_read.then_some(mhz)
    }
}

/// Spells a GPU's UUID as NVML does: `GPU-01234567-89ab-cdef-0123-456789abcdef`.
fn uuid_text(uuid: u128) -> String {
    let digits = format!("{uuid:032x}");
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    format!("GPU-{}", groups.join("-"))
}
