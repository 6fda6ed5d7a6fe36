//! Reads the profiled GPU's clock while a range is open. ncu gives a kernel's cycles, but not how long they took: where
//! processes share a GPU, even its own elapsed cycles leave out the others' turns.

use std::cell::LazyCell;
use std::path::Path;

use rangeshim_protocol::journal::{RangeState, Snapshot};

use crate::base::process_tree;
use crate::base::throttle::Throttle;
use crate::nvidia::clock::{ClockRange, Nvml};
use crate::rundir::{self, journals};

pub struct ClockWatch<'a> {
    folder: &'a Path,
    nvml: LazyCell<Option<Nvml>>,
    throttle: Throttle,
    pub seen: Option<ClockRange>,
}

impl ClockWatch<'_> {
    pub fn new(folder: &Path) -> ClockWatch<'_> {
        ClockWatch { folder, nvml: LazyCell::new(Nvml::open), throttle: Throttle::default(), seen: None }
    }

    /// The journal shows a range as open while ncu starts it, which takes about a second, so looks need not be frequent.
    pub fn look(&mut self) {
        let host = rundir::host();
        let read = |journal: Snapshot| {
            let is_in_range = journal.ranges.last().is_some_and(|range| range.state == RangeState::Open);
            if is_in_range
                && journal.origin.host == host
                && process_tree::is_alive(journal.origin.pid)
                && let Some(mhz) = journal.gpu.and_then(|gpu| self.nvml.as_ref()?.sm_clock_mhz(gpu))
            {
                self.seen = Some(ClockRange::with(self.seen, mhz));
            }
        };
        self.throttle.run(|| journals::each(self.folder, read));
    }
}
