//! CUPTI's target half: a real GPU's counters. All of it needs the GPU's context to be current.

use std::ffi::c_int;

use cudarc::cupti::sys::{CUpti_ProfilerRange, CUpti_ProfilerReplayMode};

use crate::host::{self, Names};
use crate::{Chip, Configuration, Cupti, Error};

/// `CUpti_Profiler_GetCounterAvailability_Params`, with the field that CUDA 13.1 added.
#[repr(C)]
struct Availability {
    size: usize,
    private: usize,
    context: usize,
    length: usize,
    image: *mut u8,
    with_device_level_counters: bool,
}

const CUDA_13_1: u32 = 130_100;

impl Chip {
    /// The chip of a GPU, with the counters that it gives here. No session may be open on that GPU.
    pub fn of(cupti: &'static Cupti, device: c_int) -> Result<Chip, Error> {
        // SAFETY: neither call takes a pointer, and the name is a C string.
        let name = unsafe {
            call!(cupti, cuptiProfilerInitialize(CUpti_Profiler_Initialize_Params {} pPriv))?;
            let found = call!(cupti, cuptiDeviceGetChipName(CUpti_Device_GetChipName_Params {
                deviceIndex: device as usize
            } pChipName))?;
            host::string(found.pChipName)
        };
        let availability = |with_device_level_counters: bool| {
            let size = std::mem::offset_of!(Availability, with_device_level_counters)
                + usize::from(with_device_level_counters);
            let image = std::ptr::null_mut();
            let mut query = Availability { size, private: 0, context: 0, length: 0, image, with_device_level_counters };
            // SAFETY: the first call gives the length, and the second fills an image of that length.
            unsafe {
                cupti.call("cuptiProfilerGetCounterAvailability", &mut query)?;
                let mut image = vec![0; query.length];
                query.image = image.as_mut_ptr();
                cupti.call("cuptiProfilerGetCounterAvailability", &mut query).map(|()| image)
            }
        };
        let widest = (cupti.version >= CUDA_13_1).then(|| availability(true).ok()).flatten();
        Ok(Chip::new(cupti, &name, Some(widest.map_or_else(|| availability(false), Ok)?)))
    }
}

/// A GPU's counters, held for the passes of one configuration and released when this is dropped.
/// Each call below passes CUPTI's object, which lives until then, as do the two images.
pub struct Session {
    cupti: &'static Cupti,
    object: usize,
    configuration: Vec<u8>,
    data: Vec<u8>,
}

impl Session {
    /// # Safety
    /// `context` must be the current `CUcontext`.
    pub unsafe fn open(chip: &Chip, context: usize, configuration: &Configuration) -> Result<Session, Error> {
        let (cupti, mut names) = (chip.cupti, Names::new(&configuration.metrics));
        // SAFETY: see `Session`. The caller vouches for the context, and the data image has the size
        // that CUPTI has asked for.
        unsafe {
            let enabled = call!(cupti, cuptiRangeProfilerEnable(CUpti_RangeProfiler_Enable_Params {
                ctx: context as _
            } pRangeProfilerObject))?;
            let (object, image) = (enabled.pRangeProfilerObject, configuration.image.clone());
            let mut session = Session { cupti, object: object as usize, configuration: image, data: Vec::new() };
            let size = call!(cupti, cuptiRangeProfilerGetCounterDataSize(CUpti_RangeProfiler_GetCounterDataSize_Params {
                pRangeProfilerObject: object, pMetricNames: names.pointers.as_mut_ptr(), numMetrics: names.pointers.len(),
                maxNumOfRanges: 2, maxNumRangeTreeNodes: 2
            } counterDataSize))?;
            session.data = vec![0; size.counterDataSize];
            call!(cupti, cuptiRangeProfilerCounterDataImageInitialize(CUpti_RangeProfiler_CounterDataImage_Initialize_Params {
                pRangeProfilerObject: object, counterDataSize: session.data.len(), pCounterData: session.data.as_mut_ptr()
            } pCounterData))?;
            call!(cupti, cuptiRangeProfilerSetConfig(CUpti_RangeProfiler_SetConfig_Params {
                pRangeProfilerObject: object,
                configSize: session.configuration.len(), pConfig: session.configuration.as_ptr(),
                counterDataImageSize: session.data.len(), pCounterDataImage: session.data.as_mut_ptr(),
                range: CUpti_ProfilerRange::CUPTI_UserRange, replayMode: CUpti_ProfilerReplayMode::CUPTI_UserReplay,
                maxRangesPerPass: 2, numNestingLevels: 1, minNestingLevel: 1
            } targetNestingLevel))?;
            Ok(session)
        }
    }

    pub fn begin_pass(&mut self) -> Result<(), Error> {
        // SAFETY: see `Session`.
        unsafe {
            call!(self.cupti, cuptiRangeProfilerStart(CUpti_RangeProfiler_Start_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))?;
            let pushed = call!(self.cupti, cuptiRangeProfilerPushRange(CUpti_RangeProfiler_PushRange_Params {
                pRangeProfilerObject: self.object as _, pRangeName: c"rangeshim".as_ptr()
            } pRangeName));
            if pushed.is_err() {
                _ = self.stop();
            }
            pushed.map(drop)
        }
    }

    /// Says whether this was the last pass.
    pub fn end_pass(&mut self) -> Result<bool, Error> {
        // SAFETY: see `Session`.
        let popped = unsafe {
            call!(self.cupti, cuptiRangeProfilerPopRange(CUpti_RangeProfiler_PopRange_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))
        };
        popped.and(self.stop())
    }

    fn stop(&mut self) -> Result<bool, Error> {
        // SAFETY: see `Session`.
        let stopped = unsafe {
            call!(self.cupti, cuptiRangeProfilerStop(CUpti_RangeProfiler_Stop_Params {
                pRangeProfilerObject: self.object as _
            } isAllPassSubmitted))
        };
        Ok(stopped?.isAllPassSubmitted != 0)
    }

    /// After the last pass, the value of each of the configuration's metrics.
    pub fn finish(self, chip: &Chip, configuration: &Configuration) -> Result<Vec<f64>, Error> {
        // SAFETY: see `Session`.
        let (decoded, held) = unsafe {
            let decoded = call!(self.cupti, cuptiRangeProfilerDecodeData(CUpti_RangeProfiler_DecodeData_Params {
                pRangeProfilerObject: self.object as _
            } numOfRangeDropped))?;
            let held = call!(self.cupti, cuptiRangeProfilerGetCounterDataInfo(CUpti_RangeProfiler_GetCounterDataInfo_Params {
                pCounterDataImage: self.data.as_ptr(), counterDataImageSize: self.data.len()
            } numTotalRanges))?;
            (decoded, held)
        };
        match (held.numTotalRanges, decoded.numOfRangeDropped) {
            (1, 0) => chip.host()?.evaluate(&self.data, &configuration.metrics),
            (held, dropped) => {
                Err(Error::Other(format!("CUPTI kept {held} ranges and dropped {dropped}, of the one made")))
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: this is the object's last use.
        _ = unsafe {
            call!(self.cupti, cuptiRangeProfilerDisable(CUpti_RangeProfiler_Disable_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))
        };
    }
}
