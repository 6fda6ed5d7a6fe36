//! Reads CUPTI's activity records into a trace. One struct for each kind of record serves all versions of CUPTI, since
//! later versions only add fields at the end.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use cudarc::cupti::sys;
use rangeshim_protocol::trace::{MOST_RECORDS, Trace, Work};

// Values of `CUpti_ActivityKind`. They are plain numbers because a newer CUPTI may give values that an enum would lack.
const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
/// The activity kind that records kernels and lets them overlap. CUPTI's plain `KERNEL` kind would serialise them.
pub const CONCURRENT_KERNEL: u32 = 10;
const PEER_MEMCPY: u32 = 22;

/// The activity kinds that record copies and memsets.
pub const COPY_KINDS: [u32; 3] = [MEMCPY, MEMSET, PEER_MEMCPY];

/// A trace that is being built from CUPTI's activity records.
pub struct Records {
    pub trace: Trace,
    /// The time on CUPTI's clock when the trace began. Times in the trace count from there.
    cupti_start_time: u64,
    /// The index in `trace.names` of each kernel name that has been seen.
    names: HashMap<CString, u32>,
}

impl Records {
    pub fn new(trace: Trace, cupti_start_time: u64) -> Records {
        Records { trace, cupti_start_time, names: HashMap::new() }
    }

    /// Adds the kernel, copy or memset that `record` describes to the trace. If the trace is full, the record is only
    /// counted as dropped.
    ///
    /// # Safety
    /// `record` must be one that `cuptiActivityGetNextRecord` has just given.
    pub unsafe fn add(&mut self, record: *const u32) {
        if self.trace.work.len() >= MOST_RECORDS {
            self.trace.dropped += 1;
            return;
        }
        // Reads the fields that every type of record has, under the same names but at different offsets.
        macro_rules! work {
            ($type:ident) => {{
                let record = record.cast::<sys::$type>();
                let device = (*record).deviceId;
                let stream = (*record).streamId;
                let correlation = (*record).correlationId;
                // The times become nanoseconds since the trace began. They are `None` for work that had not ended when
                // its record was flushed, and such work is left out.
                let times = self.relative_times((*record).start, (*record).end);
                times.map(|(start, end)| Work { start, end, device, stream, correlation, ..Work::default() })
            }};
        }
        // SAFETY: a record begins with its kind, which gives its type. Only fields that are numbers or names are read,
        // and a kernel's name is a C string that CUPTI keeps.
        let work = unsafe {
            match *record {
                CONCURRENT_KERNEL => work!(CUpti_ActivityKernel9).map(|work| {
                    let kernel = record.cast::<sys::CUpti_ActivityKernel9>();
                    let name = if (*kernel).name.is_null() { c"" } else { CStr::from_ptr((*kernel).name) };
                    let grid = [(*kernel).gridX, (*kernel).gridY, (*kernel).gridZ];
                    let blocks = grid.into_iter().fold(1, |blocks: u64, side| blocks.saturating_mul(side as u64));
                    Work { name: Some(self.intern_name(name)), blocks, node: (*kernel).graphNodeId, ..work }
                }),
                MEMCPY => work!(CUpti_ActivityMemcpy5),
                MEMSET => work!(CUpti_ActivityMemset4),
                PEER_MEMCPY => work!(CUpti_ActivityMemcpyPtoP4),
                _ => None,
            }
        };
        self.trace.work.extend(work);
    }

    /// Converts a record's `start` and `end` to nanoseconds since the trace began. Returns `None` for work that had not
    /// ended when its record was flushed.
    fn relative_times(&self, start: u64, end: u64) -> Option<(i64, i64)> {
        let since_trace_began = |time: u64| time.wrapping_sub(self.cupti_start_time) as i64;
        let has_ended = start != 0 && start <= end;
        has_ended.then(|| (since_trace_began(start), since_trace_began(end)))
    }

    /// Returns the index of a kernel's `name` in the trace's list of names, and adds the name there if it is new.
    fn intern_name(&mut self, name: &CStr) -> u32 {
        self.names.get(name).copied().unwrap_or_else(|| {
            let number = self.trace.names.len() as u32;
            self.trace.names.push(name.to_string_lossy().into_owned());
            self.names.insert(name.into(), number);
            number
        })
    }
}
