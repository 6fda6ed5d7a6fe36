//! Wraps CUPTI's target API, which reads a real GPU's counters. Every call here needs the GPU's context to be current.
//!
//! A configuration of two passes is collected over two occurrences of one collective:
//!
//! ```text
//! Session::open
//! begin_pass   the first occurrence runs    end_pass   gives a Partial that is not whole
//! begin_pass   the second occurrence runs   end_pass   gives a whole Partial, whose values can be read
//! ```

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

/// CUPTI's API version in CUDA 13.1, the first that can be asked about device-level counters.
const CUDA_13_1: u32 = 130_100;

/// CUPTI is given room for this many ranges in a pass. Only one is made, and data that holds any more is refused.
const ROOM_FOR_RANGES: usize = 2;

/// The counters that a question about availability covers.
#[derive(PartialEq)]
enum CounterScope {
    Context,
    /// The counters of the whole device are included too. This needs CUDA 13.1.
    ContextAndDevice,
}

/// Asks CUPTI for its counter availability image, which says what the current GPU can count on this machine.
fn availability_image(cupti: &Cupti, scope: CounterScope) -> Result<Vec<u8>, Error> {
    let with_device_level_counters = scope == CounterScope::ContextAndDevice;
    // The structure's size covers its last field only if that is set, since an older CUPTI does not know the field.
    let size_before_13_1 = std::mem::offset_of!(AvailabilityQuery, with_device_level_counters);
    let size = size_before_13_1 + usize::from(with_device_level_counters);
    let image = std::ptr::null_mut();
    let mut query = AvailabilityQuery { size, private: 0, context: 0, length: 0, image, with_device_level_counters };
    // SAFETY: the query has CUPTI's layout. The first call gives the length, and the second fills an image of that
    // length.
    unsafe {
        cupti.call("cuptiProfilerGetCounterAvailability", &mut query)?;
        let mut image = vec![0; query.length];
        query.image = image.as_mut_ptr();
        cupti.call("cuptiProfilerGetCounterAvailability", &mut query).map(|()| image)
    }
}

impl Chip {
    /// Identifies the chip of the GPU `device`, and the counters that can be read on it here. No [`Session`] may be
    /// open on that GPU.
    pub fn of(cupti: &'static Cupti, device: c_int) -> Result<Chip, Error> {
        // SAFETY: neither call is given a pointer, and the chip's name that CUPTI answers with is a C string.
        let name = unsafe {
            call!(cupti, cuptiProfilerInitialize(CUpti_Profiler_Initialize_Params {} pPriv))?;
            let found = call!(cupti, cuptiDeviceGetChipName(CUpti_Device_GetChipName_Params {
                deviceIndex: device as usize
            } pChipName))?;
            host::copy_c_string(found.pChipName)
        };
        let knows_device_counters = cupti.version >= Some(CUDA_13_1);
        if knows_device_counters && let Ok(widest) = availability_image(cupti, CounterScope::ContextAndDevice) {
            return Ok(Chip::new(cupti, &name, Some(widest)));
        }
        let availability = availability_image(cupti, CounterScope::Context)?;
        Ok(Chip::new(cupti, &name, Some(availability)))
    }
}

/// The position of a pass within a configuration, in CUPTI's own numbers.
#[derive(Clone, Copy, Default)]
struct PassPosition {
    index: usize,
    nesting_level: u16,
}

/// What the passes of one configuration have counted so far. A partial result outlasts sessions, and never changes:
/// each pass makes a new one, so a bad pass is forgotten by keeping the old.
pub struct Partial {
    /// A number that no other partial result in this process has.
    id: u64,
    /// CUPTI's counter data image.
    data: Vec<u8>,
    next_pass: PassPosition,
    /// Whether all the configuration's passes are done, so that its metrics have values.
    pub is_whole: bool,
}

impl Partial {
    fn new(data: Vec<u8>, next_pass: PassPosition, is_whole: bool) -> Partial {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Partial { id: MADE.fetch_add(1, Relaxed), data, next_pass, is_whole }
    }

    /// Computes the value of each metric of `configuration`. All its passes must be done, as `is_whole` tells.
    pub fn values(&self, chip: &Chip, configuration: &Configuration) -> Result<Vec<f64>, Error> {
        // SAFETY: the pointer and the size are those of `self.data`, which outlives the call.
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

/// Holds a GPU's counters for the passes of one configuration, and releases them when dropped.
///
/// Any other configuration or partial result needs a new session, although a session's first pass is slow to start.
/// With CUPTI 13.0, a second `cuptiRangeProfilerSetConfig` on one profiler object ends the job.
pub struct Session {
    cupti: &'static Cupti,
    /// The address of CUPTI's range profiler object, which lives until the session is dropped.
    object: usize,
    /// The configuration image. CUPTI has a pointer to it for as long as the session lives.
    configuration: Vec<u8>,
    /// The counter data image, into which CUPTI decodes each pass.
    data: Vec<u8>,
    /// The id of the [`Partial`] result that this session's latest pass has made.
    latest: Option<u64>,
}

impl Session {
    /// Takes the GPU's counters to collect `configuration`. If `earlier` holds some of its passes already, the session
    /// goes on with the next one.
    ///
    /// # Safety
    /// `context` must be the current `CUcontext`.
    pub unsafe fn open(
        chip: &Chip,
        context: usize,
        configuration: &Configuration,
        earlier: Option<&Partial>,
    ) -> Result<Session, Error> {
        let cupti = chip.cupti;
        let next_pass = earlier.map(|partial| partial.next_pass).unwrap_or_default();
        // SAFETY: the caller vouches for the context. The session owns both images, so they outlive CUPTI's use of
        // them.
        unsafe {
            let enabled = call!(cupti, cuptiRangeProfilerEnable(CUpti_RangeProfiler_Enable_Params {
                ctx: context as _
            } pRangeProfilerObject))?;
            let object = enabled.pRangeProfilerObject;
            let image = configuration.image.clone();
            // The session is made at once, so that dropping it releases the counters if a later call fails.
            let mut session =
                Session { cupti, object: object as usize, configuration: image, data: Vec::new(), latest: None };
            session.data = match earlier {
                Some(partial) => partial.data.clone(),
                None => session.blank_data_image(configuration)?,
            };
            call!(cupti, cuptiRangeProfilerSetConfig(CUpti_RangeProfiler_SetConfig_Params {
                pRangeProfilerObject: object,
                configSize: session.configuration.len(), pConfig: session.configuration.as_ptr(),
                counterDataImageSize: session.data.len(), pCounterDataImage: session.data.as_mut_ptr(),
                range: CUpti_ProfilerRange::CUPTI_UserRange, replayMode: CUpti_ProfilerReplayMode::CUPTI_UserReplay,
                maxRangesPerPass: ROOM_FOR_RANGES, numNestingLevels: 1, minNestingLevel: 1,
                passIndex: next_pass.index, targetNestingLevel: next_pass.nesting_level
            } targetNestingLevel))?;
            Ok(session)
        }
    }

    /// Makes an empty counter data image, with room for the metrics of `configuration`.
    fn blank_data_image(&self, configuration: &Configuration) -> Result<Vec<u8>, Error> {
        let object = self.object as _;
        let mut names = MetricNames::new(&configuration.metrics);
        // SAFETY: the profiler object is live, the names outlive the call, and `data` has the size that CUPTI asked
        // for.
        unsafe {
            let size = call!(self.cupti, cuptiRangeProfilerGetCounterDataSize(CUpti_RangeProfiler_GetCounterDataSize_Params {
                pRangeProfilerObject: object, pMetricNames: names.pointers.as_mut_ptr(), numMetrics: names.pointers.len(),
                maxNumOfRanges: ROOM_FOR_RANGES, maxNumRangeTreeNodes: ROOM_FOR_RANGES as u32
            } counterDataSize))?;
            let mut data = vec![0; size.counterDataSize];
            call!(self.cupti, cuptiRangeProfilerCounterDataImageInitialize(CUpti_RangeProfiler_CounterDataImage_Initialize_Params {
                pRangeProfilerObject: object, counterDataSize: data.len(), pCounterData: data.as_mut_ptr()
            } pCounterData))?;
            Ok(data)
        }
    }

    /// Whether this session's next pass would add to `partial`, which is so if its latest pass made that result.
    pub fn continues(&self, partial: &Partial) -> bool {
        self.latest == Some(partial.id)
    }

    /// Starts the GPU's counters and opens a range. The GPU work from now until [`Session::end_pass`] is measured.
    pub fn begin_pass(&mut self) -> Result<(), Error> {
        // SAFETY: CUPTI's profiler object and both images live as long as the session.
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

    /// Closes the range, stops the counters and decodes their data. Returns what all passes so far have counted.
    pub fn end_pass(&mut self) -> Result<Partial, Error> {
        // SAFETY: CUPTI's profiler object and both images live as long as the session.
        let popped = unsafe {
            call!(self.cupti, cuptiRangeProfilerPopRange(CUpti_RangeProfiler_PopRange_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))
        };
        // The counters are stopped even if the range could not be closed.
        let stopped = self.stop();
        let stopped = popped.and(stopped)?;
        // SAFETY: CUPTI's profiler object and both images live as long as the session.
        let decoded = unsafe {
            call!(self.cupti, cuptiRangeProfilerDecodeData(CUpti_RangeProfiler_DecodeData_Params {
                pRangeProfilerObject: self.object as _
            } numOfRangeDropped))?
        };
        if decoded.numOfRangeDropped != 0 {
            return Err(Error::Other("CUPTI dropped the range of a pass".into()));
        }
        let next_pass = PassPosition { index: stopped.passIndex, nesting_level: stopped.targetNestingLevel as u16 };
        let is_whole = stopped.isAllPassSubmitted != 0;
        let partial = Partial::new(self.data.clone(), next_pass, is_whole);
        self.latest = Some(partial.id);
        Ok(partial)
    }

    /// Stops the GPU's counters. CUPTI's answer says which pass comes next, and whether all are done.
    fn stop(&mut self) -> Result<CUpti_RangeProfiler_Stop_Params, Error> {
        // SAFETY: CUPTI's profiler object and both images live as long as the session.
        unsafe {
            call!(self.cupti, cuptiRangeProfilerStop(CUpti_RangeProfiler_Stop_Params {
                pRangeProfilerObject: self.object as _
            } isAllPassSubmitted))
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: CUPTI's profiler object is still live, and is never used again.
        _ = unsafe {
            call!(self.cupti, cuptiRangeProfilerDisable(CUpti_RangeProfiler_Disable_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))
        };
    }
}
