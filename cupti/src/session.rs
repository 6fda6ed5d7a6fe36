//! CUPTI's target half: a real GPU's counters. All of it needs the GPU's context to be current.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::cupti::sys::{CUpti_ProfilerRange, CUpti_ProfilerReplayMode, CUpti_RangeProfiler_Stop_Params};

use crate::host::{self, MetricNames};
use crate::{Chip, Configuration, Cupti, Error};

/// `CUpti_Profiler_GetCounterAvailability_Params`, with the field that CUDA 13.1 added.
#[repr(C)]
struct AvailabilityQuery {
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
            host::copy_c_string(found.pChipName)
        };
        let availability = |with_device_level_counters: bool| {
            let size = std::mem::offset_of!(AvailabilityQuery, with_device_level_counters)
                + usize::from(with_device_level_counters);
            let image = std::ptr::null_mut();
            let mut query = AvailabilityQuery { size, private: 0, context: 0, length: 0, image, with_device_level_counters };
            // SAFETY: the first call gives the length, and the second fills an image of that length.
            unsafe {
                cupti.call("cuptiProfilerGetCounterAvailability", &mut query)?;
                let mut image = vec![0; query.length];
                query.image = image.as_mut_ptr();
                cupti.call("cuptiProfilerGetCounterAvailability", &mut query).map(|()| image)
            }
        };
        let widest = (cupti.version >= Some(CUDA_13_1)).then(|| availability(true).ok()).flatten();
        Ok(Chip::new(cupti, &name, Some(widest.map_or_else(|| availability(false), Ok)?)))
    }
}

/// What the passes of one configuration have counted so far. It outlasts sessions, and never changes: a pass makes a
/// new one, so a bad pass is forgotten by keeping the old.
pub struct Partial {
    id: u64,
    data: Vec<u8>,
    /// CUPTI's numbers for the next pass.
    next: (usize, u16),
    pub is_whole: bool,
}

impl Partial {
    fn new(data: Vec<u8>, next: (usize, u16), is_whole: bool) -> Partial {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Partial { id: MADE.fetch_add(1, Relaxed), data, next, is_whole }
    }

    /// Once it is whole, the value of each of the configuration's metrics.
    pub fn values(&self, chip: &Chip, configuration: &Configuration) -> Result<Vec<f64>, Error> {
        // SAFETY: the image has this length.
        let held = unsafe {
            call!(chip.cupti, cuptiRangeProfilerGetCounterDataInfo(CUpti_RangeProfiler_GetCounterDataInfo_Params {
                pCounterDataImage: self.data.as_ptr(), counterDataImageSize: self.data.len()
            } numTotalRanges))?
        };
        match held.numTotalRanges {
            1 => chip.host()?.evaluate(&self.data, &configuration.metrics),
            held => Err(Error::Other(format!("CUPTI kept {held} ranges, of the one made"))),
        }
    }
}

/// A GPU's counters, held for passes of one configuration and released when this is dropped. Each call below passes
/// CUPTI's object, which lives until then, as do the two images.
///
/// Other passes need another session, although its first pass takes long to start: with CUPTI 13.0, a second `SetConfig`
/// on one object ends the job.
pub struct Session {
    cupti: &'static Cupti,
    object: usize,
    configuration: Vec<u8>,
    data: Vec<u8>,
    /// The result of its latest pass.
    latest: Option<u64>,
}

impl Session {
    /// Goes on from `earlier` passes, if there are any.
    ///
    /// # Safety
    /// `context` must be the current `CUcontext`.
    pub unsafe fn open(
        chip: &Chip,
        context: usize,
        configuration: &Configuration,
        earlier: Option<&Partial>,
    ) -> Result<Session, Error> {
        let (cupti, (pass, nesting)) = (chip.cupti, earlier.map_or((0, 0), |partial| partial.next));
        // SAFETY: see `Session`. The caller vouches for the context.
        unsafe {
            let enabled = call!(cupti, cuptiRangeProfilerEnable(CUpti_RangeProfiler_Enable_Params {
                ctx: context as _
            } pRangeProfilerObject))?;
            let (object, image) = (enabled.pRangeProfilerObject, configuration.image.clone());
            let mut session =
                Session { cupti, object: object as usize, configuration: image, data: Vec::new(), latest: None };
            session.data = earlier.map_or_else(|| session.blank_data_image(configuration), |partial| Ok(partial.data.clone()))?;
            call!(cupti, cuptiRangeProfilerSetConfig(CUpti_RangeProfiler_SetConfig_Params {
                pRangeProfilerObject: object,
                configSize: session.configuration.len(), pConfig: session.configuration.as_ptr(),
                counterDataImageSize: session.data.len(), pCounterDataImage: session.data.as_mut_ptr(),
                range: CUpti_ProfilerRange::CUPTI_UserRange, replayMode: CUpti_ProfilerReplayMode::CUPTI_UserReplay,
                maxRangesPerPass: 2, numNestingLevels: 1, minNestingLevel: 1, passIndex: pass, targetNestingLevel: nesting
            } targetNestingLevel))?;
            Ok(session)
        }
    }

    /// The data of no passes.
    fn blank_data_image(&self, configuration: &Configuration) -> Result<Vec<u8>, Error> {
        let (object, mut names) = (self.object as _, MetricNames::new(&configuration.metrics));
        // SAFETY: see `Session`. The data image has the size that CUPTI has asked for.
        unsafe {
            let size = call!(self.cupti, cuptiRangeProfilerGetCounterDataSize(CUpti_RangeProfiler_GetCounterDataSize_Params {
                pRangeProfilerObject: object, pMetricNames: names.pointers.as_mut_ptr(), numMetrics: names.pointers.len(),
                maxNumOfRanges: 2, maxNumRangeTreeNodes: 2
            } counterDataSize))?;
            let mut data = vec![0; size.counterDataSize];
            call!(self.cupti, cuptiRangeProfilerCounterDataImageInitialize(CUpti_RangeProfiler_CounterDataImage_Initialize_Params {
                pRangeProfilerObject: object, counterDataSize: data.len(), pCounterData: data.as_mut_ptr()
            } pCounterData))?;
            Ok(data)
        }
    }

    /// Whether its next pass would add to `partial`.
    pub fn continues(&self, partial: &Partial) -> bool {
        self.latest == Some(partial.id)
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

    /// What its passes and the earlier ones have counted.
    pub fn end_pass(&mut self) -> Result<Partial, Error> {
        // SAFETY: see `Session`.
        let popped = unsafe {
            call!(self.cupti, cuptiRangeProfilerPopRange(CUpti_RangeProfiler_PopRange_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))
        };
        let stopped = popped.and(self.stop())?;
        // SAFETY: see `Session`.
        let decoded = unsafe {
            call!(self.cupti, cuptiRangeProfilerDecodeData(CUpti_RangeProfiler_DecodeData_Params {
                pRangeProfilerObject: self.object as _
            } numOfRangeDropped))?
        };
        if decoded.numOfRangeDropped != 0 {
            return Err(Error::Other("CUPTI dropped the range of a pass".into()));
        }
        let next = (stopped.passIndex, stopped.targetNestingLevel as u16);
        let partial = Partial::new(self.data.clone(), next, stopped.isAllPassSubmitted != 0);
        self.latest = Some(partial.id);
        Ok(partial)
    }

    fn stop(&mut self) -> Result<CUpti_RangeProfiler_Stop_Params, Error> {
        // SAFETY: see `Session`.
        unsafe {
            call!(self.cupti, cuptiRangeProfilerStop(CUpti_RangeProfiler_Stop_Params {
                pRangeProfilerObject: self.object as _
            } isAllPassSubmitted))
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
