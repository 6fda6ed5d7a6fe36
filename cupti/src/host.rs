//! Wraps CUPTI's host API, which needs no GPU. It lists a chip's metrics, divides them among passes of counter
//! collection, and computes their values from the collected counts.

use std::ffi::{CStr, CString, c_char};

use cudarc::cupti::sys::{CUpti_MetricType, CUpti_Profiler_Host_Object};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::{Cupti, Error};

/// Held while a [`HostObject`] lives. CUPTI fails if two threads make such objects at once, as two ranks of one process
/// would.
static ONE_THREAD: ReentrantMutex<()> = ReentrantMutex::new(());

/// A model of GPU, such as GH100, with the counters that may be read on this machine. It works out how to collect
/// metrics, and computes their values from the counts.
pub struct Chip {
    pub(crate) cupti: &'static Cupti,
    name: CString,
    /// CUPTI's counter availability image, which says what this GPU can count on this machine. If `None`, all counters
    /// are assumed to be available.
    availability: Option<Vec<u8>>,
}

/// Metrics that CUPTI collects together, over one or more passes of counter collection. No metric has a value until all
/// those passes are done.
pub struct Configuration {
    pub metrics: Vec<String>,
    pub passes: u32,
    /// CUPTI's configuration image, which tells the GPU what to count in each pass.
    pub(crate) image: Vec<u8>,
}

/// CUPTI's type for a metric, which decides the suffixes that its name can take.
#[derive(Clone, Copy)]
pub(crate) enum MetricKind {
    Counter,
    Ratio,
    Throughput,
}

/// A metric that a chip has, named without any suffix, as in `dram__bytes_read`.
pub(crate) struct BaseMetric {
    pub name: String,
    pub kind: MetricKind,
}

/// Metric names as an array of C strings, the form in which CUPTI takes them.
pub(crate) struct MetricNames {
    pub pointers: Vec<*const c_char>,
    /// Owns the strings that `pointers` point to.
    _texts: Vec<CString>,
}

impl MetricNames {
    pub fn new(names: &[String]) -> MetricNames {
        let texts: Vec<_> = names.iter().map(|name| CString::new(name.as_str()).unwrap_or_default()).collect();
        MetricNames { pointers: texts.iter().map(|text| text.as_ptr()).collect(), _texts: texts }
    }
}

/// Copies a C string that CUPTI has given. A null pointer gives an empty string.
///
/// # Safety
/// `text` must be null or a C string.
pub(crate) unsafe fn copy_c_string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: `text` is not null, so the caller vouches that it is a C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

impl Chip {
    /// Makes a chip from CUPTI's name for it, such as `GH100`. No GPU is asked, so all its counters are assumed
    /// readable.
    pub fn named(cupti: &'static Cupti, name: &str) -> Chip {
        Chip::new(cupti, name, None)
    }

    pub(crate) fn new(cupti: &'static Cupti, name: &str, availability: Option<Vec<u8>>) -> Chip {
        Chip { cupti, name: CString::new(name).unwrap_or_default(), availability }
    }

    /// Returns the path of the CUPTI library that is used for this chip.
    pub fn library(&self) -> &std::path::Path {
        &self.cupti.path
    }

    /// Makes a `CUpti_Profiler_Host_Object` for this chip. Other threads that want one wait until the result is
    /// dropped.
    pub(crate) fn host(&self) -> Result<HostObject, Error> {
        // The availability image says which counters can be read on this machine. Null means all of them.
        let image = self.availability.as_ref().map_or(std::ptr::null(), Vec::as_ptr);
        // CUPTI fails if two threads make a `CUpti_Profiler_Host_Object` at once. The object that this function returns
        // holds the lock until it is dropped.
        let held = ONE_THREAD.lock();
        // `call!` zeroes CUPTI's parameter structure, sets the given fields, makes the call, and returns the structure.
        // The name after the braces is its last field, from which `structSize` is worked out.
        // SAFETY: the chip's name and its counter availability image outlive the call. The field `profilerType` is left
        // 0, which means the range profiler.
        let made = unsafe {
            call!(self.cupti, cuptiProfilerHostInitialize(CUpti_Profiler_Host_Initialize_Params {
                pChipName: self.name.as_ptr(), pCounterAvailabilityImage: image
            } pHostObject))
        };
        Ok(HostObject { cupti: self.cupti, object: made?.pHostObject, _held: held })
    }
}

/// A `CUpti_Profiler_Host_Object`, which answers questions about one chip's metrics. CUPTI's object stays valid until
/// this wrapper is dropped.
pub(crate) struct HostObject {
    cupti: &'static Cupti,
    object: *mut CUpti_Profiler_Host_Object,
    _held: ReentrantMutexGuard<'static, ()>,
}

impl HostObject {
    /// Lists every metric that the chip has, by its name without suffixes.
    pub fn base_metrics(&self) -> Result<Vec<BaseMetric>, Error> {
        let kinds = [
            (MetricKind::Counter, CUpti_MetricType::CUPTI_METRIC_TYPE_COUNTER),
            (MetricKind::Ratio, CUpti_MetricType::CUPTI_METRIC_TYPE_RATIO),
            (MetricKind::Throughput, CUpti_MetricType::CUPTI_METRIC_TYPE_THROUGHPUT),
        ];
        let mut bases = Vec::new();
        for (kind, code) in kinds {
            // SAFETY: the host object is live, and CUPTI answers with an array of `numMetrics` C strings.
            unsafe {
                // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
                let found = call!(self.cupti, cuptiProfilerHostGetBaseMetrics(CUpti_Profiler_Host_GetBaseMetrics_Params {
                    pHostObject: self.object, metricType: code
                } numMetrics))?;
                let names = (0..found.numMetrics).map(|at| copy_c_string(*found.ppMetricNames.add(at)));
                bases.extend(names.map(|name| BaseMetric { name, kind }));
            }
        }
        Ok(bases)
    }

    /// Returns the unit of the metric `name`, as CUPTI spells it. Fails if CUPTI knows no such metric.
    pub fn unit(&self, name: &str) -> Result<String, Error> {
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: the host object is live, `name` outlives the call, and the unit that CUPTI gives is a C string.
        unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            let found = call!(self.cupti, cuptiProfilerHostGetMetricProperties(CUpti_Profiler_Host_GetMetricProperties_Params {
                pHostObject: self.object, pMetricName: name.as_ptr()
            } metricType))?;
            Ok(copy_c_string(found.pDimUnit))
        }
    }

    /// Makes CUPTI's configuration for collecting `metrics` together. Fails if CUPTI refuses to combine them. The
    /// result has the configuration image, which tells the GPU what to count, and the number of passes (runs of the
    /// measured work) that the metrics need.
    ///
    /// This consumes the host object so that it cannot be reused: once a host object has refused a metric, the
    /// configurations that it makes hang the job.
    pub fn configure(self, metrics: Vec<String>) -> Result<Configuration, Error> {
        let mut names = MetricNames::new(&metrics);
        // SAFETY: the host object is live, the names outlive the calls, and the image has the size that CUPTI asked
        // for.
        unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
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
            Ok(Configuration { metrics, passes: passes.numOfPasses as u32, image })
        }
    }

    /// Computes the value of each of `metrics` from the first profiled range in `data`, which is CUPTI's decoded
    /// counter data image.
    pub fn evaluate(&self, data: &[u8], metrics: &[String]) -> Result<Vec<f64>, Error> {
        let mut names = MetricNames::new(metrics);
        let mut values = vec![f64::NAN; metrics.len()];
        // SAFETY: the host object is live, `data` and the names outlive the call, and `values` has room for each
        // metric.
        unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            call!(self.cupti, cuptiProfilerHostEvaluateToGpuValues(CUpti_Profiler_Host_EvaluateToGpuValues_Params {
                pHostObject: self.object, pCounterDataImage: data.as_ptr(), counterDataImageSize: data.len(),
                ppMetricNames: names.pointers.as_mut_ptr(), numMetrics: metrics.len(), pMetricValues: values.as_mut_ptr()
            } pMetricValues))?;
        }
        Ok(values)
    }
}

impl Drop for HostObject {
    /// Frees CUPTI's host object.
    fn drop(&mut self) {
        // SAFETY: the host object is live, and is never used again.
        _ = unsafe {
            // In `call!`, the name after the braces is the structure's last field, which gives `structSize`.
            call!(self.cupti, cuptiProfilerHostDeinitialize(CUpti_Profiler_Host_Deinitialize_Params {
                pHostObject: self.object
            } pHostObject))
        };
    }
}
