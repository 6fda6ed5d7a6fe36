//! Reads the clock at which a GPU's SMs are running, from the driver's management library. It changes nothing.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use libloading::Library;

pub struct Nvml(&'static Library);

impl Nvml {
    pub fn open() -> Option<Nvml> {
        // SAFETY: NVML is made to be loaded like this, and the signature is that of `nvml.h`. Once it is initialised
        // it may have threads, so it is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libnvidia-ml.so.1").ok()?));
            (library.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").ok()?() == 0).then_some(Nvml(library))
        }
    }

    pub fn sm_clock_mhz(&self, gpu: u128) -> Option<u32> {
        type Find = unsafe extern "C" fn(*const c_char, &mut *mut c_void) -> c_int;
        type Read = unsafe extern "C" fn(*mut c_void, c_int, &mut c_uint) -> c_int;
        const SM_CLOCK: c_int = 1;
        let digits = format!("{gpu:032x}");
        let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]);
        let (name, mut device, mut mhz) =
            (CString::new(format!("GPU-{}", parts.join("-"))).ok()?, std::ptr::null_mut(), 0);
        // SAFETY: the signatures are those of `nvml.h`, and the device is used only if NVML has found it.
        let is_read = unsafe {
            self.0.get::<Find>("nvmlDeviceGetHandleByUUID").ok()?(name.as_ptr(), &mut device) == 0
                && self.0.get::<Read>("nvmlDeviceGetClockInfo").ok()?(device, SM_CLOCK, &mut mhz) == 0
        };
        is_read.then_some(mhz)
    }
}
