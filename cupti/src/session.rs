//! Wraps CUPTI's target API, which reads a real GPU's counters. Every call here needs the GPU's context to be current.
//!
//! A set of metrics that needs two passes of counter collection is collected over two occurrences of one collective:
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

/// CUPTI is given room for this many profiled ranges in a pass of counter collection, although we push only one. An
/// unexpected second range then shows in the data, which we refuse.
const ROOM_FOR_RANGES: usize = 2;

/// Which counters CUPTI is asked about when we ask for its counter availability image.
#[derive(PartialEq)]
enum CounterScope {
    Context,
    /// Device-level counters are included as well as those of the context. This needs CUDA 13.1.
    ContextAndDevice,
}

/// Asks CUPTI for its counter availability image, which says what the current GPU can count on this machine. `scope`
/// says whether it covers device-level counters too, or only those of a context.
fn availability_image(cupti: &Cupti, scope: CounterScope) -> Result<Vec<u8>, Error> {
    let with_device_level_counters = scope == CounterScope::ContextAndDevice;
    // A CUPTI before 13.1 does not know the structure's last field, the one-byte `with_device_level_counters`. So the
    // `size` that we declare for the structure includes that byte only if it is true.
    let size_before_13_1 = std::mem::offset_of!(AvailabilityQuery, with_device_level_counters);
    let size = size_before_13_1 + usize::from(with_device_level_counters);
    let image = std::ptr::null_mut();
    let mut query = AvailabilityQuery { size, private: 0, context: 0, length: 0, image, with_device_level_counters };
    // SAFETY: `query` has the layout that CUPTI expects. The first call gives the length of the availability image, and
    // the second fills a buffer of that length.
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
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            call!(cupti, cuptiProfilerInitialize(CUpti_Profiler_Initialize_Params {} pPriv))?;
            let found = call!(cupti, cuptiDeviceGetChipName(CUpti_Device_GetChipName_Params {
                deviceIndex: device as usize
            } pChipName))?;
            host::copy_c_string(found.pChipName)
        };
        // An availability image is CUPTI's record of which counters can be read. From CUDA 13.1 on it can cover
        // device-level counters too. If asking for those fails, the context's counters alone are used.
        let knows_device_counters = cupti.version >= Some(CUDA_13_1);
        if knows_device_counters && let Ok(widest) = availability_image(cupti, CounterScope::ContextAndDevice) {
            return Ok(Chip::new(cupti, &name, Some(widest)));
        }
        let availability = availability_image(cupti, CounterScope::Context)?;
        Ok(Chip::new(cupti, &name, Some(availability)))
    }
}

/// Which of a configuration's passes of counter collection is meant, as CUPTI's `passIndex` and `targetNestingLevel`.
#[derive(Clone, Copy, Default)]
struct PassPosition {
    index: usize,
    nesting_level: u16,
}

/// The counts that have been collected so far for one [`Configuration`], a set of metrics that may need several
/// collection passes. A `Partial` never changes, and can outlive its [`Session`]. Each pass makes a new `Partial`, so
/// the caller can undo a bad pass by keeping the previous one.
pub struct Partial {
    /// A number that no other `Partial` in this process has.
    id: u64,
    /// CUPTI's counter data image.
    data: Vec<u8>,
    next_pass: PassPosition,
    /// Whether all passes of counter collection that the [`Configuration`] needs are done, so that its metrics have
    /// values.
    pub is_whole: bool,
}

impl Partial {
    fn new(data: Vec<u8>, next_pass: PassPosition, is_whole: bool) -> Partial {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Partial { id: MADE.fetch_add(1, Relaxed), data, next_pass, is_whole }
    }

    /// Computes the value of each metric of `configuration`. All its passes of counter collection must be done, as
    /// `is_whole` tells.
    pub fn values(&self, chip: &Chip, configuration: &Configuration) -> Result<Vec<f64>, Error> {
        // SAFETY: the pointer and the size are those of `self.data`, which outlives the call.
        let held = unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            call!(chip.cupti, cuptiRangeProfilerGetCounterDataInfo(CUpti_RangeProfiler_GetCounterDataInfo_Params {
                pCounterDataImage: self.data.as_ptr(), counterDataImageSize: self.data.len()
            } numTotalRanges))?
        };
        // Every pass of counter collection pushes the same single CUPTI range, so the data must hold exactly one.
        match held.numTotalRanges {
            1 => chip.host()?.evaluate(&self.data, &configuration.metrics),
            held => Err(Error::Other(format!("CUPTI kept {held} ranges, of the one made"))),
        }
    }
}

/// Has exclusive use of a GPU's counters to collect one [`Configuration`], pass by pass, and releases them when
/// dropped.
///
/// A session can only add passes to the counts that its own last pass produced. To take a pass again, or to collect
/// another configuration, a new session is needed, although its first pass is slow to start. A session cannot be
/// reconfigured because, with CUPTI 13.0, a second `cuptiRangeProfilerSetConfig` on one profiler object ends the job.
pub struct Session {
    cupti: &'static Cupti,
    /// The address of CUPTI's range profiler object, which lives until the session is dropped.
    object: usize,
    /// CUPTI's configuration image, which says what to count. CUPTI has a pointer to it for as long as the session
    /// lives.
    configuration: Vec<u8>,
    /// The counter data image, into which CUPTI decodes the counts of each pass of counter collection.
    data: Vec<u8>,
    /// The id of the [`Partial`] that this session's latest [`Session::end_pass`] returned.
    latest: Option<u64>,
}

impl Session {
    /// Takes the GPU's counters to collect `configuration`, a set of metrics that may need several passes (runs of the
    /// measured work). If `earlier` holds the counts of some of those passes already, the session goes on with the next
    /// pass.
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
        // SAFETY: the caller vouches for the context. The session owns the configuration image and the counter data
        // image, so they outlive CUPTI's use of them.
        unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            let enabled = call!(cupti, cuptiRangeProfilerEnable(CUpti_RangeProfiler_Enable_Params {
                ctx: context as _
            } pRangeProfilerObject))?;
            let object = enabled.pRangeProfilerObject;
            let image = configuration.image.clone();
            // The `Session` is built before the remaining CUPTI calls, so that dropping it releases the GPU's counters
            // if one of them fails.
            let mut session =
                Session { cupti, object: object as usize, configuration: image, data: Vec::new(), latest: None };
            session.data = match earlier {
                Some(partial) => partial.data.clone(),
                None => session.blank_data_image(configuration)?,
            };
            // In CUPTI's user-range and user-replay modes, we mark the range ourselves, and CUPTI replays nothing. Each
            // pass of counter collection therefore measures another occurrence of the collective.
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

    /// Makes an empty counter data image, with room for the metrics of `configuration`. CUPTI decodes the counts of
    /// each pass into this buffer.
    fn blank_data_image(&self, configuration: &Configuration) -> Result<Vec<u8>, Error> {
        let object = self.object as _;
        let mut names = MetricNames::new(&configuration.metrics);
        // SAFETY: the profiler object is live, the names outlive the call, and `data` has the size that CUPTI asked
        // for.
        unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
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

    /// Whether this session's next pass of counter collection would add to the counts in `partial`. That is so if the
    /// session's latest pass returned `partial`.
    pub fn continues(&self, partial: &Partial) -> bool {
        self.latest == Some(partial.id)
    }

    /// Starts the GPU's counters and pushes a CUPTI range. The GPU work from now until [`Session::end_pass`] is
    /// measured.
    pub fn begin_pass(&mut self) -> Result<(), Error> {
        // SAFETY: the session keeps alive CUPTI's profiler object, and the configuration and data images that it points
        // to.
        unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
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

    /// Pops CUPTI's range, stops the counters and decodes their data. Returns the counts of this pass of counter
    /// collection together with those of the earlier ones.
    pub fn end_pass(&mut self) -> Result<Partial, Error> {
        // SAFETY: the session keeps alive CUPTI's profiler object, and the configuration and data images that it points
        // to.
        let popped = unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            call!(self.cupti, cuptiRangeProfilerPopRange(CUpti_RangeProfiler_PopRange_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))
        };
        // The counters are stopped even if `cuptiRangeProfilerPopRange` has failed.
        let stopped = self.stop();
        let stopped = popped.and(stopped)?;
        // SAFETY: the session keeps alive CUPTI's profiler object, and the configuration and data images that it points
        // to.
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
        // CUPTI's counter data is copied, because the next pass of counter collection adds to it in place. If that pass
        // proves unusable, the caller can go back to this copy.
        let partial = Partial::new(self.data.clone(), next_pass, is_whole);
        // The session's next pass of counter collection can add only to these counts. Their id is kept so that
        // `Session::continues` can tell whether a caller's counts are these.
        self.latest = Some(partial.id);
        Ok(partial)
    }

    /// Stops the GPU's counters. CUPTI's answer says which pass of counter collection comes next, and whether all are
    /// done.
    fn stop(&mut self) -> Result<CUpti_RangeProfiler_Stop_Params, Error> {
        // SAFETY: the session keeps alive CUPTI's profiler object, and the configuration and data images that it points
        // to.
        unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            call!(self.cupti, cuptiRangeProfilerStop(CUpti_RangeProfiler_Stop_Params {
                pRangeProfilerObject: self.object as _
            } isAllPassSubmitted))
        }
    }
}

impl Drop for Session {
    /// Disables CUPTI's range profiler, which releases the GPU's counters.
    fn drop(&mut self) {
        // SAFETY: CUPTI's profiler object is still live, and is never used again.
        _ = unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            call!(self.cupti, cuptiRangeProfilerDisable(CUpti_RangeProfiler_Disable_Params {
                pRangeProfilerObject: self.object as _
            } pRangeProfilerObject))
        };
    }
}
