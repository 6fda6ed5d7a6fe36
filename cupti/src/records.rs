//! Reads CUPTI's activity records. Later versions only add fields at the end of each.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use cudarc::cupti::sys;
use rangeshim_protocol::trace::{MOST_RECORDS, Trace, Work};

/// Values of `CUpti_ActivityKind`. They are plain numbers, because a newer CUPTI has more.
const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
/// Unlike `KERNEL`, it serialises nothing.
pub const CONCURRENT_KERNEL: u32 = 10;
const PEER_MEMCPY: u32 = 22;

pub const COPY_KINDS: [u32; 3] = [MEMCPY, MEMSET, PEER_MEMCPY];

/// A trace that is being filled.
pub struct Records {
    pub trace: Trace,
    /// CUPTI's time at the trace's start.
    cupti_start_time: u64,
    names: HashMap<CString, u32>,
}

impl Records {
    pub fn new(trace: Trace, cupti_start_time: u64) -> Records {
        Records { trace, cupti_start_time, names: HashMap::new() }
    }

    /// # Safety
    /// `record` must be one that `cuptiActivityGetNextRecord` has just given.
    pub unsafe fn add(&mut self, record: *const u32) {
        if self.trace.work.len() >= MOST_RECORDS {
            self.trace.dropped += 1;
            return;
        }
        macro_rules! work {
            ($type:ident) => {{
                let record = record.cast::<sys::$type>();
                let (device, stream, correlation) = ((*record).deviceId, (*record).streamId, (*record).correlationId);
                let times = self.relative_times((*record).start, (*record).end);
                times.map(|(start, end)| Work { start, end, device, stream, correlation, ..Work::default() })
            }};
        }
        // SAFETY: a record begins with its kind, which gives its type. Only fields that are numbers or names are read, and
        // a kernel's name is a C string that CUPTI keeps.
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

    /// `None` for work that had not ended when its record was taken.
    fn relative_times(&self, start: u64, end: u64) -> Option<(i64, i64)> {
        (start != 0 && start <= end).then(|| (start.wrapping_sub(self.cupti_start_time) as i64, end.wrapping_sub(self.cupti_start_time) as i64))
    }

    fn intern_name(&mut self, name: &CStr) -> u32 {
        self.names.get(name).copied().unwrap_or_else(|| {
            let number = self.trace.names.len() as u32;
            self.trace.names.push(name.to_string_lossy().into_owned());
            self.names.insert(name.into(), number);
            number
        })
    }
}
