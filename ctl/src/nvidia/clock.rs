//! Reads the clock at which a GPU's SMs are running, from the driver's management library. It changes nothing.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use libloading::Library;
use serde::{Deserialize, Serialize};

/// The least and the greatest of several readings of a clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClockRange {
    pub least_mhz: u32,
    pub greatest_mhz: u32,
}

impl ClockRange {
    /// `range` with one more reading.
    pub fn with(range: Option<ClockRange>, mhz: u32) -> ClockRange {
        let ClockRange { least_mhz, greatest_mhz } = range.unwrap_or(ClockRange { least_mhz: mhz, greatest_mhz: mhz });
        ClockRange { least_mhz: least_mhz.min(mhz), greatest_mhz: greatest_mhz.max(mhz) }
    }

    /// The clock in cycles a nanosecond, unless it has varied by more than 5%.
    pub fn steady_ghz(self) -> Option<f64> {
        let (least, greatest) = (f64::from(self.least_mhz), f64::from(self.greatest_mhz));
        (least > 0.0 && greatest <= 1.05 * least).then_some((least + greatest) / 2000.0)
    }
}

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
