//! CUPTI's host half: what a kind of GPU can count. It needs no GPU.

use std::ffi::{CStr, CString, c_char};

use cudarc::cupti::sys::{CUpti_MetricType, CUpti_Profiler_Host_Object};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::{Cupti, Error};

/// CUPTI fails if two threads make host objects at once, as two ranks of one process would.
static ONE_THREAD: ReentrantMutex<()> = ReentrantMutex::new(());

/// A kind of GPU, as far as one machine lets it be seen.
pub struct Chip {
    pub(crate) cupti: &'static Cupti,
    name: CString,
    /// CUPTI's image of the counters that this GPU gives; without one, all are taken to exist.
    availability: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub(crate) enum MetricKind {
    Counter,
    Ratio,
    Throughput,
}

/// Metric names as an array of C strings.
pub(crate) struct MetricNames {
    pub pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl MetricNames {
    pub fn new(names: &[String]) -> MetricNames {
        let texts: Vec<_> = names.iter().map(|name| CString::new(name.as_str()).unwrap_or_default()).collect();
        MetricNames { pointers: texts.iter().map(|text| text.as_ptr()).collect(), _texts: texts }
    }
}

/// # Safety
/// `text` must be null or a C string.
pub(crate) unsafe fn copy_c_string(text: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

impl Chip {
    /// A chip by CUPTI's name for it, such as `GH100`.
    pub fn named(cupti: &'static Cupti, name: &str) -> Chip {
        Chip::new(cupti, name, None)
    }

    pub(crate) fn new(cupti: &'static Cupti, name: &str, availability: Option<Vec<u8>>) -> Chip {
        Chip { cupti, name: CString::new(name).unwrap_or_default(), availability }
    }

    /// The copy of CUPTI that answers for it.
    pub fn library(&self) -> &std::path::Path {
        &self.cupti.path
    }

    pub(crate) fn host(&self) -> Result<HostObject, Error> {
        let image = self.availability.as_ref().map_or(std::ptr::null(), Vec::as_ptr);
        let held = ONE_THREAD.lock();
        // SAFETY: the name and the image outlive the call. Type 0 is the range profiler.
        let made = unsafe {
            call!(self.cupti, cuptiProfilerHostInitialize(CUpti_Profiler_Host_Initialize_Params {
                pChipName: self.name.as_ptr(), pCounterAvailabilityImage: image
            } pHostObject))
        };
        Ok(HostObject { cupti: self.cupti, object: made?.pHostObject, _held: held })
    }
}

/// One of CUPTI's host objects. Each call below passes it, and otherwise only memory that outlives the call.
pub(crate) struct HostObject {
    cupti: &'static Cupti,
    object: *mut CUpti_Profiler_Host_Object,
    _held: ReentrantMutexGuard<'static, ()>,
}

impl HostObject {
    /// Every metric, without suffixes.
    pub fn base_metrics(&self) -> Result<Vec<(String, MetricKind)>, Error> {
        let kinds = [
            (MetricKind::Counter, CUpti_MetricType::CUPTI_METRIC_TYPE_COUNTER),
            (MetricKind::Ratio, CUpti_MetricType::CUPTI_METRIC_TYPE_RATIO),
            (MetricKind::Throughput, CUpti_MetricType::CUPTI_METRIC_TYPE_THROUGHPUT),
        ];
        let mut bases = Vec::new();
        for (kind, code) in kinds {
            // SAFETY: see `HostObject`. CUPTI answers with an array of that many C strings.
            unsafe {
                let found = call!(self.cupti, cuptiProfilerHostGetBaseMetrics(CUpti_Profiler_Host_GetBaseMetrics_Params {
                    pHostObject: self.object, metricType: code
                } numMetrics))?;
                bases.extend((0..found.numMetrics).map(|at| (copy_c_string(*found.ppMetricNames.add(at)), kind)));
            }
        }
        Ok(bases)
    }

    /// A metric's unit, in CUPTI's words. It fails for a name that is none.
    pub fn unit(&self, name: &str) -> Result<String, Error> {
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: see `HostObject`. The unit is a C string.
        unsafe {
            let found = call!(self.cupti, cuptiProfilerHostGetMetricProperties(CUpti_Profiler_Host_GetMetricProperties_Params {
                pHostObject: self.object, pMetricName: name.as_ptr()
            } metricType))?;
            Ok(copy_c_string(found.pDimUnit))
        }
    }

    /// The image that collects these metrics together, and its passes. This uses the object up: one
    /// that has refused a metric makes images that hang the job.
    pub fn configure(self, metrics: &[String]) -> Result<(Vec<u8>, u32), Error> {
        let mut names = MetricNames::new(metrics);
        // SAFETY: see `HostObject`. The image has the size that CUPTI has asked for.
        unsafe {
            call!(self.cupti, cuptiProfilerHostConfigAddMetrics(CUpti_Profiler_Host_ConfigAddMetrics_Params {
                pHostObject: self.object, ppMetricNames: names.pointers.as_mut_ptr(), numMetrics: metrics.len()
            } numMetrics))?;
            let size = call!(self.cupti, cuptiProfilerHostGetConfigImageSize(CUpti_Profiler_Host_GetConfigImageSize_Params {
                pHostObject: self.object
            } configImageSize))?;
            let mut image = vec![0; size.configImageSize];
            call!(self.cupti, cuptiProfilerHostGetConfigImage(CUpti_Profiler_Host_GetConfigImage_Params {
                pHostObject: self.object, configImageSize: image.len(), pConfigImage: image.as_mut_ptr()
            } pConfigImage))?;
            let passes = call!(self.cupti, cuptiProfilerHostGetNumOfPasses(CUpti_Profiler_Host_GetNumOfPasses_Params {
                configImageSize: image.len(), pConfigImage: image.as_mut_ptr()
            } numOfPasses))?;
            Ok((image, passes.numOfPasses as u32))
        }
    }

    /// The values of `metrics` in the first range of decoded counter data.
    pub fn evaluate(&self, data: &[u8], metrics: &[String]) -> Result<Vec<f64>, Error> {
        let (mut names, mut values) = (MetricNames::new(metrics), vec![f64::NAN; metrics.len()]);
        // SAFETY: see `HostObject`. There is a value for each name.
        unsafe {
            call!(self.cupti, cuptiProfilerHostEvaluateToGpuValues(CUpti_Profiler_Host_EvaluateToGpuValues_Params {
                pHostObject: self.object, pCounterDataImage: data.as_ptr(), counterDataImageSize: data.len(),
                ppMetricNames: names.pointers.as_mut_ptr(), numMetrics: metrics.len(), pMetricValues: values.as_mut_ptr()
            } pMetricValues))?;
        }
        Ok(values)
    }
}

impl Drop for HostObject {
    fn drop(&mut self) {
        // SAFETY: this is the object's last use.
        _ = unsafe {
            call!(self.cupti, cuptiProfilerHostDeinitialize(CUpti_Profiler_Host_Deinitialize_Params {
                pHostObject: self.object
            } pHostObject))
        };
    }
}
